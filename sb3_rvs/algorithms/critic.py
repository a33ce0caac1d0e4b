"""The base of learners that fit Q functions by temporal differences, with or without an actor."""

import math
import warnings
from abc import abstractmethod
from numbers import Real
from typing import ClassVar, Unpack, cast

import numpy as np
import torch as th
from gymnasium import spaces
from torch.nn import functional as F

from sb3_rvs.buffers.base import OfflineBuffer
from sb3_rvs.buffers.batches import EncodedBatch, Loss, TransitionBatch
from sb3_rvs.buffers.goal import has_goals
from sb3_rvs.buffers.hindsight import HindsightBuffer
from sb3_rvs.buffers.transition import TransitionBuffer, is_bandit_log
from sb3_rvs.common.spaces import require_box_actions
from sb3_rvs.common.types import DatasetSource, EnvSource, Kwargs, Names
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.envs.control.tasks import TASKS
from sb3_rvs.policies.q_function import QPolicy
from sb3_rvs.training.algorithm import Buffers, OfflineAlgorithm, OfflineKwargs
from sb3_rvs.training.engine import UpdateEngine, set_noise_generator
from sb3_rvs.training.model import make_policy_aliases
from sb3_rvs.training.optimization import polyak_update

# Rewards whose root mean square is below this count as zero.
MIN_REWARD = 1e-12
# The logged Q values are means over this many fixed samples, or over one batch if a CNN encodes them.
DIAGNOSTIC_SAMPLES = 1024


class CriticKwargs(OfflineKwargs, total=False):
    gamma: float
    tau: float | None
    n_steps: int
    reward_scale: float | None
    hindsight: bool | None


class CriticLearner(OfflineAlgorithm[TransitionBatch]):
    """Each timestep updates the critics and their target networks.

    :param gamma: The discount factor. 1 needs episodes that terminate.
    :param tau: The coefficient of the Polyak update. By default 0.01, or 0.05 for discrete actions.
    :param n_steps: The number of logged rewards to sum before bootstrapping.
    :param reward_scale: Multiplies the rewards. By default it gives them a root mean square of 1.
    :param hindsight: Learn from hindsight goals, not from the logged goals and rewards. By default True on a goal
        environment whose data has not been relabeled.
    :param kwargs: See :class:`OfflineAlgorithm`.
    """

    policy: QPolicy
    policy_aliases = make_policy_aliases(QPolicy)
    search_space = OfflineAlgorithm.search_space | {
        "learning_rate": (1e-4, 3e-3),
        "gamma": [0.98, 0.99, 0.995, 0.999],
        "tau": [0.005, 0.01, 0.02, 0.05],
        "n_steps": [1, 3, 5],
    }
    _initial_learning_rate = 1e-3
    _load_only_settings = (*OfflineAlgorithm._load_only_settings, "hindsight")
    _buffer_settings = (*OfflineAlgorithm._buffer_settings, "gamma", "n_steps")
    _count_settings: ClassVar[Names] = ("n_steps",)
    _fraction_settings: ClassVar[Names] = ("gamma", "tau")
    _state_attributes: ClassVar[dict[str, str]] = {"reward_sources": "_reward_sources"}
    #: The control task ids, or ``"function"``, that the rewards of all datasets so far came from.
    _reward_sources: tuple[str, ...] = ()

    def __init__(
        self,
        policy: str | type[QPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        gamma: float = 0.99,
        tau: float | None = None,
        n_steps: int = 1,
        reward_scale: float | None = None,
        hindsight: bool | None = None,
        **kwargs: Unpack[OfflineKwargs],
    ) -> None:
        self.gamma, self.tau, self.n_steps = gamma, cast(float, tau), n_steps  # _infer_settings replaces None
        self.reward_scale, self.hindsight = reward_scale, hindsight
        super().__init__(policy, env, dataset, **kwargs)

    @abstractmethod
    def _critic_loss(self, batch: EncodedBatch) -> Loss:
        """Return the loss of every network but the actor, and its terms."""

    def _check_settings(self) -> None:
        super()._check_settings()
        if not isinstance(self.reward_scale, Real) or not 0 < float(self.reward_scale) < math.inf:
            raise ValueError(f"reward_scale must be above 0, not {self.reward_scale!r}.")

    def _change_setting(self, name: str, value: object) -> None:
        if name in self._buffer_settings and name in self.replay_buffer_kwargs:
            raise ValueError(f"replay_buffer_kwargs overrides {name}. Pass {name} to {type(self).__name__} itself.")
        super()._change_setting(name, value)

    def _infer_settings(self, dataset: OfflineDataset) -> Kwargs:
        hindsight, scale = self.hindsight, self.reward_scale
        if hindsight is None:
            hindsight = has_goals(self.observation_space) and "relabeled" not in dataset.metadata
        if scale is None:
            uses_logged_rewards = not issubclass(self._get_buffer_class(hindsight), HindsightBuffer)
            rewards = np.add(dataset.rewards, self.replay_buffer_kwargs.get("reward_shift", 0), dtype=np.float64)
            rms = float(np.linalg.norm(rewards) / np.sqrt(len(rewards)))
            scale = 1 / rms if uses_logged_rewards and rms >= MIN_REWARD else 1.0
        # With discrete actions, a TD target cannot leave the logged actions, so values can propagate faster.
        tau = 0.01 if isinstance(self.action_space, spaces.Box) else 0.05
        return {"hindsight": hindsight, "reward_scale": scale, "tau": tau if self.tau is None else self.tau}

    def _get_buffer_class(self, hindsight: bool | None) -> type[TransitionBuffer]:
        cls = self.replay_buffer_class or (HindsightBuffer if hindsight else TransitionBuffer)
        if not issubclass(cls, TransitionBuffer):
            raise ValueError(f"replay_buffer_class must derive from TransitionBuffer, but is {cls}.")
        if issubclass(cls, HindsightBuffer) and "reward_shift" in self.replay_buffer_kwargs:
            raise ValueError("Hindsight goals ignore the logged rewards. To shift those, pass hindsight=False.")
        return cls

    def _check_action_space(self) -> None:
        """Raise ``ValueError`` if the learner does not support ``action_space``."""
        require_box_actions(self.action_space, type(self).__name__)

    def _set_data(self, dataset: OfflineDataset, buffers: Buffers) -> None:
        super()._set_data(dataset, buffers)
        if source := dataset.metadata.get("relabeled") or (dataset.env_id in TASKS and dataset.env_id):
            self._reward_sources = tuple(sorted({*self._reward_sources, source}))

    def _make_buffers(self, dataset: OfflineDataset) -> Buffers:
        self._check_action_space()
        buffers = super()._make_buffers(dataset)
        if getattr(buffers[0], "gamma", None) == 1 and not (dataset.terminations.any() or is_bandit_log(dataset)):
            raise ValueError(
                "gamma=1 needs episodes that terminate, but all of these are truncated, so their values have no limit. "
                "Pass a gamma below 1 or, if the episodes do end there, mark their last steps as terminal."
            )
        return buffers

    def _make_buffer(self, dataset: OfflineDataset) -> OfflineBuffer:
        arguments = {"n_steps": self.n_steps, "gamma": self.gamma} | self.replay_buffer_kwargs
        buffer = self._instantiate_buffer(self._get_buffer_class(self.hindsight), dataset, arguments)
        if max(buffer.step_rewards.max(), -buffer.step_rewards.min()) < MIN_REWARD:
            warnings.warn("The data earns no reward on this task, so there is nothing to learn.", stacklevel=2)
        return buffer

    def _encode_batch(self, batch: TransitionBatch) -> EncodedBatch:
        """Encode the observations and scale the rewards, once for all losses of an update."""
        assert self.reward_scale is not None
        with th.no_grad():
            next_features = self.policy.encode_inputs(batch.next_inputs)
        fields: Kwargs = vars(batch) | {"rewards": batch.rewards * self.reward_scale}
        return EncodedBatch(**fields, features=self.policy.encode_inputs(batch.inputs), next_features=next_features)

    @staticmethod
    def _compute_td_error(q_values: th.Tensor, batch: EncodedBatch, next_values: th.Tensor) -> th.Tensor:
        """Return the sum over the critics of the mean squared error to ``rewards + discounts * next_values``."""
        targets = th.addcmul(batch.rewards, batch.discounts, next_values)
        return F.mse_loss(q_values, targets.expand_as(q_values), reduction="sum") / len(targets)

    def _loss(self, batch: TransitionBatch) -> Loss:
        return self._critic_loss(self._encode_batch(batch))

    def _update(self, engine: UpdateEngine[TransitionBatch], batch: TransitionBatch) -> None:
        engine.minimize("critic_loss", self._loss(batch), self.policy.optimizer)
        polyak_update(self.policy.critic_target, self.policy.critic, self.tau)

    def _estimate_values(self, batch: EncodedBatch) -> th.Tensor | None:
        """Return Q of the logged actions and of the policy's, with shape (2, B), or None if it does not act."""

    @th.no_grad()
    def _compute_diagnostics(self) -> dict[str, float]:
        """Return mean Q values and the returns of the data, in the units of the logged rewards."""
        buffer, policy = self.replay_buffer, self.policy
        assert isinstance(buffer, TransitionBuffer) and self.reward_scale
        policy.set_training_mode(False)
        set_noise_generator(generator := th.Generator(self.device).manual_seed(0), policy)
        count = min(DIAGNOSTIC_SAMPLES, self.batch_size) if policy.has_encoder_weights else DIAGNOSTIC_SAMPLES
        batch = self._encode_batch(policy.prepare(buffer.sample(count, generator=generator)))
        if (q_values := self._estimate_values(batch)) is None:
            return {}
        q_data, q_policy = (q_values.mean(dim=1) / self.reward_scale).tolist()
        return {"q_data": q_data, "q_policy": q_policy, **buffer.reference_returns}

    def _get_critic_scale(self, action_space: spaces.Space, env_id: str | None) -> float | None:
        has_other_rewards = self.hindsight or self.replay_buffer_class or self.replay_buffer_kwargs.get("reward_shift")
        return None if has_other_rewards or set(self._reward_sources) - {env_id} else self.reward_scale
