"""Action chunking: a history of observations in, a sequence of actions out. A subclass provides the decoder."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, Unpack

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_rvs.buffers.base import OfflineBuffer
from sb3_rvs.buffers.batches import ChunkBatch, Loss
from sb3_rvs.buffers.chunk import ActionChunkBuffer, ChunkSamples
from sb3_rvs.common.checks import check_count, check_range
from sb3_rvs.common.trees import Tree, tree_map
from sb3_rvs.common.types import State
from sb3_rvs.networks.action_reference import ActionReference, Columns
from sb3_rvs.networks.atoms_head import ChunkDecoder, select_candidates
from sb3_rvs.networks.mlp import ActivationFactory, get_hidden_matrices, make_residual_mlp
from sb3_rvs.networks.normalizer import Normalizer
from sb3_rvs.policies.action_queue import QUEUE_ARRAY_COUNT, pop_next_action
from sb3_rvs.policies.conditioned import ConditionedKwargs, ConditionedPolicy
from sb3_rvs.policies.history import FIT_BATCH_SIZE, get_frame, update_observation_history


class ChunkPolicyKwargs(ConditionedKwargs, total=False):
    horizon: int
    n_action_steps: int
    stall_tolerance: float
    relative_to: Columns | None
    origin_noise: float
    net_arch: Sequence[int]
    activation_fn: ActivationFactory
    dropout: float
    weight_decay: float


class ChunkPolicy(ConditionedPolicy[ChunkBatch]):
    """Holds relative actions and the action queue, for Box actions with any bounds.

    The parameters from ``horizon`` to ``origin_noise`` are set by :class:`ChunkLearner`.

    :param net_arch: The inner width of each residual block of two layers. The first is also the width between blocks.
    :param activation_fn: The activation inside each block.
    :param dropout: The dropout probability after that activation.
    :param weight_decay: Passed to the optimizer if that is AdamW, the default, or :class:`Muon`.
    :param kwargs: See :class:`EncoderPolicy`. Features of an extractor without weights are standardized.
    """

    #: Whether the decoder builds the residual blocks itself, from ``_block_arguments``, and so gets the raw features.
    _decoder_has_blocks: ClassVar[bool] = False

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        *,
        horizon: int = 16,
        n_action_steps: int = 4,
        stall_tolerance: float = 0.0,
        relative_to: Columns | None = None,
        origin_noise: float = 0.0,
        net_arch: Sequence[int] = (256, 256, 256),
        activation_fn: ActivationFactory = nn.ReLU,
        dropout: float = 0.1,
        weight_decay: float = 0.1,
        **kwargs: Unpack[ConditionedKwargs],
    ) -> None:
        self.arguments["optimizer_class"] = kwargs.setdefault("optimizer_class", th.optim.AdamW)
        super().__init__(observation_space, action_space, **kwargs)
        self.horizon = check_count(horizon, "horizon")
        self.set_replanning(n_action_steps, stall_tolerance)
        self.action_dim = spaces.flatdim(action_space)
        self.action_reference = ActionReference(relative_to, origin_noise, observation_space, self.action_dim)
        if not self.time_axis:
            self._add_feature_scale()
        self.chunk_scale = Normalizer(self.horizon * self.action_dim)
        self._block_arguments = net_arch, activation_fn, dropout
        widths = () if self._decoder_has_blocks else net_arch
        self.mlp, hidden_dim = make_residual_mlp(self.n_features, widths, activation_fn, dropout)
        self.head = self._make_decoder(hidden_dim, self.horizon * self.action_dim)
        if issubclass(self.optimizer_class, th.optim.AdamW):
            self.optimizer_kwargs = {"weight_decay": weight_decay} | self.optimizer_kwargs
        hidden = dict.fromkeys(get_hidden_matrices(self))  # a parameter group of their own, for Muon
        others = [parameter for parameter in self.parameters() if parameter not in hidden]
        groups: list[dict] = [{"params": others}, {"params": list(hidden), "hidden_matrices": True}]
        self.optimizer = self._make_optimizer(groups, lr_schedule(1))

    @abstractmethod
    def _make_decoder(self, feature_dim: int, chunk_size: int) -> ChunkDecoder:
        """Return the module that maps hidden features to candidate chunks."""

    def set_replanning(self, n_action_steps: int, stall_tolerance: float) -> None:
        """Change when ``predict`` starts a new chunk."""
        if check_count(n_action_steps, "n_action_steps") > self.horizon:
            raise ValueError(f"n_action_steps ({n_action_steps}) cannot be more than the horizon ({self.horizon}).")
        self.stall_tolerance = check_range(stall_tolerance, "stall_tolerance", 0, 1)
        self.n_action_steps = int(n_action_steps)
        self.arguments |= {"n_action_steps": n_action_steps, "stall_tolerance": stall_tolerance}

    @th.no_grad()
    def fit(self, buffer: ActionChunkBuffer) -> None:
        self._fit_inputs(buffer if buffer.labels is None else buffer.labels)
        if self.normalize:
            self.chunk_scale.fit([th.cat([self._get_relative_chunks(x) for x in self._iter_fit_samples(buffer)])])
        self._fit_feature_scale(buffer)

    def _sample_for_fit(self, buffer: OfflineBuffer, count: int, generator: th.Generator) -> ChunkSamples:
        self.action_reference.noise.generator = generator
        return self._add_reference_noise(super()._sample_for_fit(buffer, count, generator))

    def _find_out_of_range_actions(self, buffer: OfflineBuffer) -> Iterator[th.Tensor]:
        assert isinstance(buffer, ActionChunkBuffer)
        generator, batch_size = th.Generator(buffer.device).manual_seed(0), self._get_fit_batch_size(buffer)
        for _ in range(FIT_BATCH_SIZE // batch_size):
            samples = buffer.sample(batch_size, generator=generator)
            yield self.chunk_scale.find_constant_column_mismatches(self._get_relative_chunks(samples))

    def prepare(self, samples: ChunkSamples) -> ChunkBatch:
        samples = self._add_reference_noise(samples) if self.training else samples
        frames = self._prepare_frames(samples.observations, samples.outcomes)
        weights = samples.is_logged / (samples.is_logged.sum(dim=1, keepdim=True) * self.action_dim)
        return ChunkBatch(
            frames=frames if self.has_encoder_weights else {},
            features=None if self.has_encoder_weights else self._compute_features(frames),
            targets=self.chunk_scale(self._get_relative_chunks(samples)),
            weights=weights.repeat_interleave(self.action_dim, dim=1),
        )

    def _add_reference_noise(self, samples: ChunkSamples) -> ChunkSamples:
        return samples._replace(observations=self.action_reference.add_noise(samples.observations))

    def _get_relative_chunks(self, samples: ChunkSamples) -> th.Tensor:
        actions = samples.actions.reshape(len(samples.actions), self.horizon, -1).to(self.chunk_scale.mean.dtype)
        return (actions - self.action_reference(get_frame(samples.observations, -1))[:, None]).flatten(1)

    def compute_loss(self, batch: ChunkBatch) -> Loss:
        features = self._compute_features(batch.frames) if batch.features is None else batch.features
        return self.head.compute_loss(self.mlp(features), batch.targets, batch.weights)

    def _compute_hidden(self, frames: Tree) -> th.Tensor:
        outcomes = self._get_condition(get_frame(frames, -1))
        return self.mlp(self._compute_features(self._prepare_frames(frames, outcomes)))

    def _restore_units(self, chunks: th.Tensor, frames: Tree) -> th.Tensor:
        """Convert a decoder's chunks of shape (B, candidate, chunk_size) to absolute actions."""
        chunks = self.chunk_scale.unnormalize(chunks).unflatten(2, (self.horizon, self.action_dim))
        return chunks + self.action_reference(get_frame(frames, -1))[:, None, None]

    def compute_candidates(self, frames: Tree) -> tuple[th.Tensor, th.Tensor]:
        """Return chunks of shape (B, candidate, horizon, A) in the environment's units, and their probabilities."""
        chunks, probabilities = self.head(self._compute_hidden(frames))
        return self._restore_units(chunks, frames), probabilities

    def _compute_chunks(self, frames: Tree, deterministic: bool) -> th.Tensor:
        if not deterministic:
            return self._restore_units(self.head.sample(self._compute_hidden(frames))[:, None], frames)[:, 0]
        chunks, probabilities = self.compute_candidates(frames)
        return select_candidates(chunks, probabilities.argmax(dim=1))

    def forward(self, observations: Tree, deterministic: bool = False) -> th.Tensor:
        """Return the first flat action of a chunk for each raw observation, as if it began an episode."""
        frames = tree_map(lambda rows: th.stack([rows] * self.history, dim=1), observations)
        return self._compute_chunks(frames, deterministic)[:, 0]

    def predict(
        self,
        observation: Tree,
        state: State | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, State]:
        """Return the next action of each environment's chunk, and the ``state`` that holds the queue and history."""

        def plan_chunks(frames: Tree) -> np.ndarray:
            with th.inference_mode():
                return self._convert_actions(self._compute_chunks(self._to_tensors(frames), deterministic))

        batch, is_batch = self._check_observation(observation)
        if action_masks is not None:
            raise ValueError(f"action_masks needs discrete actions, not {self.action_space}.")
        frames, starts = self._get_frames(batch, state, episode_start)
        actions, state = pop_next_action(plan_chunks, frames, starts, state, self.n_action_steps, self.stall_tolerance)
        return (actions if is_batch else actions[0]), state

    def _get_frames(
        self, batch: Tree, state: State | None, episode_start: np.ndarray | None
    ) -> tuple[Tree, np.ndarray]:
        return update_observation_history(batch, self.history, state, episode_start, QUEUE_ARRAY_COUNT)

    def graph_outputs(self, observations: Tree) -> dict[str, th.Tensor]:
        frames = observations if self.time_axis else tree_map(lambda rows: rows[:, None], observations)
        chunks, probabilities = self.compute_candidates(frames)
        chunk = select_candidates(chunks, probabilities.argmax(dim=1))[:, : self.n_action_steps]
        return {"action": chunk[:, 0], "chunk": chunk, "atoms": chunks, "confidences": probabilities}
