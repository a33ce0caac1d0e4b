"""Observation history: the window in the ``state`` of ``predict``, and the features of a window."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Unpack, cast

import numpy as np
import torch as th
from gymnasium import spaces
from torch.nn import functional as F

from sb3_rvs.buffers.base import OfflineBuffer
from sb3_rvs.buffers.batches import EncoderInputs, PolicyInputs
from sb3_rvs.common.checks import check_count
from sb3_rvs.common.trees import Tree, iter_leaves, take_rows, tree_map
from sb3_rvs.common.types import State
from sb3_rvs.networks.encoder import CLIP, concatenate_features
from sb3_rvs.networks.normalizer import Normalizer
from sb3_rvs.policies.encoding import EncoderKwargs, EncoderPolicy

# Statistics come from batches of FIT_BATCH_SIZE samples, or of fewer if those would exceed MAX_BATCH_VALUES, as
# images do. The limit on the number of samples is lower in that case.
FIT_BATCH_SIZE, MAX_BATCH_VALUES, MAX_FIT_SAMPLES, MAX_IMAGE_FIT_SAMPLES = 512, 1 << 19, 1 << 16, 1 << 14
# The features of all samples are held at once, so wide ones come from as few as MIN_FIT_SAMPLES.
MAX_FEATURE_VALUES, MIN_FIT_SAMPLES = 1 << 24, 2048


class HistoryKwargs(EncoderKwargs, total=False):
    history: int
    image_history: bool


class HistoryPolicy(EncoderPolicy):
    """Encodes a window of observations as the current features and their standardized difference at each earlier step.

    :param history: Set by the algorithm. Above 1, every method but ``predict`` takes windows, oldest frame first.
    :param image_history: False encodes only the current images, and keeps the history of the other inputs.
    :param kwargs: See :class:`EncoderPolicy`.
    """

    feature_limits: th.Tensor
    _has_feature_scale = False
    #: The state that ``predict`` returned last, for callers that continue an episode without passing it.
    _last_state: State | None = None

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        history: int = 1,
        image_history: bool = True,
        **kwargs: Unpack[EncoderKwargs],
    ) -> None:
        super().__init__(observation_space, action_space, **kwargs)
        self.history = check_count(history, "history")
        if not image_history and (self.has_extractor or not self.encoder.vector_dim):
            raise ValueError("image_history=False needs inputs other than images, and no features_extractor_class.")
        self._frame_dim = self.n_features
        self._difference_dim = self.n_features if image_history else self.encoder.vector_dim
        self.n_features += (self.history - 1) * self._difference_dim
        self.has_encoder_weights = any(True for _ in self.parameters())
        if self.history > 1:
            self.time_axis = (self.history,)
            self._add_feature_scale()

    def _add_feature_scale(self) -> None:
        self._has_feature_scale, self.feature_scale = True, Normalizer(self.n_features)
        self.register_buffer("feature_limits", th.full((self.n_features,), th.inf))

    # Statistics

    def _sample_for_fit(self, buffer: OfflineBuffer, count: int, generator: th.Generator) -> Any:
        return buffer.sample(count, generator=generator)

    def _get_fit_batch_size(self, buffer: OfflineBuffer) -> int:
        row_values = self.history * sum(rows[0].numel() for _, rows in iter_leaves(buffer.observations))
        return min(FIT_BATCH_SIZE, 1 + MAX_BATCH_VALUES // row_values)

    def _iter_fit_samples(self, buffer: OfflineBuffer, max_count: int = MAX_FIT_SAMPLES) -> Iterator[Any]:
        generator, batch_size = th.Generator(buffer.device).manual_seed(0), self._get_fit_batch_size(buffer)
        max_count = max_count if batch_size == FIT_BATCH_SIZE else min(max_count, MAX_IMAGE_FIT_SAMPLES)
        for _ in range(min(max_count // batch_size, 1 + 8 * buffer.size() // batch_size)):
            yield self._sample_for_fit(buffer, batch_size, generator)

    @th.no_grad()
    def _sample_features(self, buffer: OfflineBuffer) -> th.Tensor:
        """Return the features of samples, with zeros in place of learned ones, so that no CNN runs."""
        batches = self._iter_fit_samples(buffer, max(MAX_FEATURE_VALUES // self.n_features, MIN_FIT_SAMPLES))
        windows = (self._prepare_frames(x.observations, getattr(x, "outcomes", None)) for x in batches)
        if not self.has_encoder_weights:
            return th.cat(list(map(self._encode_frames, windows)))
        padding = (0, self._frame_dim - self.encoder.vector_dim)
        return th.cat([self._join_frames([F.pad(x["vector"], padding) for x in frames.values()]) for frames in windows])

    def _fit_feature_scale(self, buffer: OfflineBuffer) -> None:
        """Fit the scale of the features, after the encoder."""
        if not (self._has_feature_scale and self.normalize):
            return
        if self.has_encoder_weights and (self.history == 1 or not self.encoder.vector_dim):
            return
        # The encoder has standardized the current observation, and learned features keep changing.
        is_vector = th.arange(self._frame_dim, device=buffer.device) < self.encoder.vector_dim
        is_learned = ~is_vector & self.has_encoder_weights
        is_unscaled = th.cat([is_vector | is_learned, is_learned[: self._difference_dim].repeat(self.history - 1)])
        self.feature_scale.fit([self._sample_features(buffer)])
        self.feature_scale.disable_columns(is_unscaled)
        self.feature_limits.masked_fill_(~is_unscaled, CLIP)

    def fit_constant_inputs(self, buffer: OfflineBuffer) -> None:
        super().fit_constant_inputs(buffer)
        if self._has_feature_scale and not self.feature_scale.std.all():
            self.set_training_mode(False)  # The next update restores the mode and the engine's noise generator.
            self.feature_scale.fit_constant_columns([self._sample_features(buffer)])

    def get_input_gain(self) -> float:
        return max(1.0, self.feature_scale.inverse_std.max().item()) if self._has_feature_scale else 1.0

    # Features

    def _prepare_frames(self, frames: Tree, outcomes: Tree) -> dict[int, EncoderInputs]:
        return {age: self._prepare_inputs(get_frame(frames, -1 - age), outcomes) for age in range(self.history)}

    def _prepare_observations(self, observations: Tree, outcomes: Tree = None) -> PolicyInputs:
        """Return the inputs of :meth:`encode_inputs` for a buffer's observations."""
        if not self.time_axis:
            return self._prepare_inputs(observations, outcomes)
        self._check_windows(observations)
        return self._prepare_frames(observations, outcomes)

    def _encode_frames(self, frames: dict[int, EncoderInputs]) -> th.Tensor:
        encode = super().encode_inputs if self.time_axis else self.encode_inputs
        is_whole = self._difference_dim == self._frame_dim
        return self._join_frames([encode(x) if is_whole or age == 0 else x["vector"] for age, x in frames.items()])

    def _join_frames(self, features: list[th.Tensor]) -> th.Tensor:
        """Return the current features and their difference at each earlier step, which needs its own scale."""
        parts = (
            features if self._difference_dim == self._frame_dim else [x[:, : self._difference_dim] for x in features]
        )
        return concatenate_features([features[0], *(later - earlier for later, earlier in pairwise(parts))])

    def _compute_features(self, frames: dict[int, EncoderInputs]) -> th.Tensor:
        return self.feature_scale(self._encode_frames(frames)).clamp(-self.feature_limits, self.feature_limits)

    def encode_inputs(self, inputs: PolicyInputs) -> th.Tensor:
        if self.time_axis:
            return self._compute_features(cast("dict[int, EncoderInputs]", inputs))
        return super().encode_inputs(cast("EncoderInputs", inputs))

    def encode_observations(self, observations: Tree) -> th.Tensor:
        if not self.time_axis:
            return super().encode_observations(observations)
        self._check_windows(observations)
        outcomes = self._get_condition(get_frame(observations, -1))
        return self._compute_features(self._prepare_frames(observations, outcomes))

    def _encode_numpy(self, batch: Tree, outcome: np.ndarray | None = None) -> np.ndarray | None:
        return None if self.time_axis else super()._encode_numpy(batch, outcome)

    # Acting

    def _check_windows(self, windows: Tree) -> None:
        found = dict(iter_leaves(windows))
        for name, space in iter_leaves(self.observation_space):
            if (shape := tuple(found[name].shape[1:])) != (expected := (self.history, *space.shape)):
                raise ValueError(
                    f"With history={self.history}, each row of 'observations{name}' must be a window of the shape "
                    f"{expected}, oldest first, not {shape}. Only predict takes single observations. A custom buffer "
                    "gets windows from get_observations."
                )

    def _as_tensor_batch(self, observations: Tree) -> Tree:
        """Convert a batch of inputs of :meth:`encode_observations` to tensors. Arrays are treated as by ``predict``."""
        if not self.time_axis and not isinstance(next(iter_leaves(observations))[1], th.Tensor):
            observations, _ = self._check_observation(observations)
        return self._to_tensors(observations)

    def _update_history(self, batch: Tree, state: State | None, episode_start: np.ndarray | None) -> tuple[Tree, State]:
        if state is None and episode_start is not None and not np.all(episode_start) and self._last_state is not None:
            # sb3-contrib's maskable evaluate_policy discards the state.
            state = self._last_state if len(self._last_state[0]) == np.size(episode_start) else None
        frames, _ = update_observation_history(batch, self.history, state, episode_start)
        self._last_state = tuple(rows for _, rows in iter_leaves(frames))
        return frames, self._last_state


def get_frame(frames: Tree, index: int) -> Tree:
    """Return one frame of each window."""
    return take_rows(frames, (slice(None), index))


def update_observation_history(
    batch: Tree, history: int, state: State | None, episode_start: np.ndarray | None, offset: int = 0
) -> tuple[Tree, np.ndarray]:
    """Return each environment's latest observations, oldest first, and whether its episode has just begun.

    :param offset: The number of arrays in ``state`` before those of the previous window.
    """
    arrays = [rows for _, rows in iter_leaves(batch)]
    count = len(arrays[0])
    repeated = tree_map(lambda rows: np.repeat(rows[:, None], history, axis=1), batch)
    if state is None:
        return repeated, np.ones(count, dtype=bool)
    shapes = [frames.shape for _, frames in iter_leaves(repeated)]
    if not isinstance(state, tuple | list) or list(map(np.shape, state[offset:])) != shapes:
        raise ValueError(
            f"state must be what this policy's predict last returned for the same {count} environment(s), or None."
        )
    starts = np.zeros(count, dtype=bool) if episode_start is None else np.asarray(episode_start, dtype=bool).ravel()
    if len(starts) != count:
        raise ValueError(f"episode_start has {len(starts)} entries, but there are {count} observations.")
    earlier = iter(state[offset:])

    def shift_frames(frames: np.ndarray) -> np.ndarray:
        before = next(earlier)
        frames = frames.astype(np.result_type(frames, before), copy=False)
        frames[~starts, :-1] = before[~starts, 1:]
        return frames

    return (tree_map(shift_frames, repeated) if history > 1 else repeated), starts
