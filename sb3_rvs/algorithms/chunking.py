"""The base of learners that predict chunks of actions. A subclass chooses the decoder."""

from typing import Any, ClassVar, Unpack

from sb3_rvs.algorithms.conditioned import Conditioned, ConditionedKwargs
from sb3_rvs.buffers.base import OfflineBuffer, OutcomeBuffer
from sb3_rvs.buffers.batches import ChunkBatch
from sb3_rvs.buffers.chunk import ActionChunkBuffer
from sb3_rvs.common.checks import check_count
from sb3_rvs.common.spaces import require_box_actions
from sb3_rvs.common.types import DatasetSource, EnvSource, Kwargs, Names
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.networks.action_reference import Columns
from sb3_rvs.policies.chunking import ChunkPolicy
from sb3_rvs.policies.muon import Muon
from sb3_rvs.training.algorithm import SearchSpace

_REPLANNING_SETTINGS = ("n_action_steps", "stall_tolerance")
MUON_LEARNING_RATE = 3e-3


class ChunkKwargs(ConditionedKwargs, total=False):
    horizon: int
    n_action_steps: int | None
    stall_tolerance: float
    relative_to: Columns | None
    origin_noise: float


class ChunkLearner(Conditioned[ChunkBatch]):
    """Clones sequences of Box actions, and executes the first steps of each before it plans again.

    :param horizon: The number of actions per chunk.
    :param n_action_steps: The number of actions to execute per chunk. By default, a quarter of ``horizon``.
    :param stall_tolerance: Keep the old chunk if a new one differs from it by less than this fraction of its own
        movement. Otherwise a chunk that starts with a pause can restart forever.
    :param relative_to: For each action dimension, the observation column that it is measured from, or None.
        For Dict observations, ``{key: columns}``.
    :param origin_noise: The standard deviation of training noise on those columns, in their own units. The targets do
        not move, so the policy learns to return to the demonstrated path.
    :param kwargs: See :class:`Conditioned`. By default, the policy is not conditioned.
    """

    policy: ChunkPolicy
    search_space: ClassVar[SearchSpace] = {
        "learning_rate": (3e-4, 5e-3),
        "horizon": [8, 16, 32],
        "n_action_steps": [1, 2, 4, 8],
        "history": [1, 2],
    }
    #: The settings that are also arguments of the policy.
    _policy_settings: ClassVar[Names] = (*_REPLANNING_SETTINGS, "horizon", "relative_to", "origin_noise")
    _fixed_settings: ClassVar[Names] = (*Conditioned._fixed_settings, "horizon", "relative_to")
    _load_only_settings: ClassVar[Names] = (*Conditioned._load_only_settings, "origin_noise")
    _buffer_bases = (ActionChunkBuffer, OutcomeBuffer)
    _initial_learning_rate = 2e-3

    def __init__(
        self,
        policy: str | type[ChunkPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        horizon: int = 16,
        n_action_steps: int | None = None,
        stall_tolerance: float = 0.25,
        relative_to: Columns | None = None,
        origin_noise: float = 0.0,
        **kwargs: Unpack[ConditionedKwargs],
    ) -> None:
        self.horizon, self.n_action_steps = check_count(horizon, "horizon"), n_action_steps
        self.stall_tolerance, self.relative_to, self.origin_noise = stall_tolerance, relative_to, origin_noise
        super().__init__(policy, env, dataset, **kwargs)

    def _setup_model(self) -> None:
        if self.n_action_steps is None:  # from the constructor or from load
            self.n_action_steps = max(1, self.horizon // 4)
        super()._setup_model()

    def _infer_policy_arguments(self) -> Kwargs:
        """Choose Muon for the built-in image encoder, which it trains in far fewer steps than AdamW does."""
        is_built_in = self.policy_kwargs.get("image_encoder", "spatial_softmax") == "spatial_softmax"
        uses_muon = self._has_images() and is_built_in and not self.policy_kwargs.get("features_extractor_class")
        uses_muon &= self.cuda_graph is not True  # which needs Adam
        return super()._infer_policy_arguments() | ({"optimizer_class": Muon} if uses_muon else {})

    def _get_initial_learning_rate(self) -> float:
        is_inferred = "optimizer_class" not in self.policy_kwargs
        uses_muon = is_inferred and self._policy_defaults.get("optimizer_class") is Muon
        return MUON_LEARNING_RATE if uses_muon else super()._get_initial_learning_rate()

    def _change_setting(self, name: str, value: Any) -> None:
        if name in _REPLANNING_SETTINGS:
            self.policy.set_replanning(**{key: getattr(self, key) for key in _REPLANNING_SETTINGS} | {name: value})
        super()._change_setting(name, value)

    def _get_policy_settings(self) -> Kwargs:
        if names := [name for name in self._policy_settings if name in self.policy_kwargs]:
            raise ValueError(f"Pass {names} to {type(self).__name__} itself, not in policy_kwargs.")
        return {name: getattr(self, name) for name in self._policy_settings}

    def _make_buffer(self, dataset: OfflineDataset) -> OfflineBuffer:
        require_box_actions(self.action_space, type(self).__name__)
        custom_class, arguments = self.replay_buffer_class, self.replay_buffer_kwargs
        is_chunk_class = custom_class is not None and issubclass(custom_class, ActionChunkBuffer)
        if names := sorted(arguments.keys() & ({"history"} if self.conditioning else {"history", "horizon"})):
            raise ValueError(f"Pass {names} to {type(self).__name__} itself, not in replay_buffer_kwargs.")
        if self.conditioning:
            arguments = {"labels": self._make_outcome_buffer(dataset, None if is_chunk_class else custom_class)}
        arguments = {"horizon": self.horizon, "history": self.history} | arguments
        return self._instantiate_buffer((is_chunk_class and custom_class) or ActionChunkBuffer, dataset, arguments)
