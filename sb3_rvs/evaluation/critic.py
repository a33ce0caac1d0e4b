"""The critic of fitted Q evaluation (Le et al., 2019), which fits Q to the next actions of a given policy."""

from dataclasses import replace

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.logger import Logger

from sb3_rvs.algorithms.critic import CriticLearner
from sb3_rvs.buffers.batches import EncodedBatch, Loss
from sb3_rvs.buffers.tensors import gather
from sb3_rvs.buffers.transition import TransitionBuffer, TransitionSamples
from sb3_rvs.common.types import Kwargs
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.evaluation.logged_returns import MAX_LENGTH_FACTOR
from sb3_rvs.evaluation.policy_actions import split_rows
from sb3_rvs.evaluation.vectors import Vectorizer


class PolicyTransitions(TransitionBuffer):
    """Transitions whose next actions are a policy's.

    :param policy_actions: The policy's action at each row of the observations.
    :param horizon: If given, each sample has a random number of remaining steps up to it, which is encoded in the last
        column of its actions.
    :param steps: The steps to sample from. By default, all.
    """

    def __init__(
        self,
        dataset: OfflineDataset,
        device: th.device,
        policy_actions: np.ndarray,
        horizon: int | None = None,
        steps: np.ndarray | None = None,
        n_steps: int = 1,
        gamma: float = 0.99,
    ) -> None:
        super().__init__(dataset, device, n_steps, gamma)
        self.policy_actions, self.horizon = self.to_device(policy_actions), horizon
        self._steps = self.to_device(np.arange(self.buffer_size) if steps is None else steps)
        discount_sums = np.append(0, np.cumsum(gamma ** np.arange(horizon or 1)))
        self._time_codes = self.to_device((discount_sums / discount_sums[-1]).astype(np.float32))

    def _get_next_actions(self, next_steps: th.Tensor, next_rows: th.Tensor) -> th.Tensor:
        return gather(self.policy_actions, next_rows)

    def encode_time(self, actions: th.Tensor, remaining: th.Tensor) -> th.Tensor:
        """Return ``actions`` with the code of the ``remaining`` steps in their last column."""
        return th.cat([actions[:, :-1], self._time_codes[remaining, None]], dim=1) if self.horizon else actions

    def sample(  # type: ignore[override]
        self, batch_size: int, env: object = None, generator: th.Generator | None = None
    ) -> TransitionSamples:
        samples = self.get_windows(self._steps[self.sample_integers(len(self._steps), batch_size, generator)])
        if not self.horizon:
            return samples
        remaining = self.sample_integers(self.horizon, batch_size, generator)  # after this step
        return samples._replace(
            actions=self.encode_time(samples.actions, remaining + 1),
            next_actions=self.encode_time(samples.next_actions, remaining),
            dones=th.maximum(samples.dones, (remaining == 0).float()[:, None]),
        )


class PolicyCritic(CriticLearner):
    """Create it with :func:`make_critic`."""

    replay_buffer: PolicyTransitions

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed only torch's CPU generator, which the caller has forked."""
        th.default_generator.manual_seed(self._data_seed)

    def _infer_policy_arguments(self) -> Kwargs:
        return {"n_critics": 1}

    def _critic_loss(self, batch: EncodedBatch) -> Loss:
        with th.no_grad():
            next_values = self.policy.critic_target(batch.next_features, batch.next_actions).mean(dim=0)
        q_values = self.policy.critic(batch.features, batch.actions)
        return self._compute_td_error(q_values, batch, next_values.clamp(*self._value_bounds)), {}

    def fit_values(self, n_updates: int) -> None:
        buffer = self.replay_buffer
        assert self.reward_scale
        # These bounds hold for every policy's return. Without them, Q can diverge on out-of-distribution actions.
        rewards = self.reward_scale * np.array([buffer.step_rewards.min(), buffer.step_rewards.max()])
        length = min(1 / (1 - self.gamma), buffer.horizon or np.inf)
        if self.gamma == _MAX_GAMMA:
            length = min(length, MAX_LENGTH_FACTOR * buffer.dataset.horizon)
        extremes = np.append(rewards * length, rewards if buffer.horizon or buffer.dataset.terminations.any() else [])
        self._value_bounds = float(extremes.min()), float(extremes.max())
        self.set_logger(Logger(None, []))
        self.learn(n_updates, log_interval=None)

    @th.no_grad()
    def predict_values(
        self, rows: np.ndarray, remaining: np.ndarray | int = 0, steps: np.ndarray | None = None
    ) -> np.ndarray:
        """Return Q at ``rows`` of the observations, for the policy's actions or the logged actions of ``steps``."""
        buffer, values = self.replay_buffer, []
        assert self.reward_scale
        table, indices = (buffer.policy_actions, rows) if steps is None else (buffer.actions, steps)
        columns = np.stack(np.broadcast_arrays(rows, indices, remaining), axis=1)
        for chunk in split_rows(columns, buffer.dataset.observations):
            chunk_rows, chunk_indices, chunk_remaining = buffer.to_device(chunk).unbind(dim=1)
            actions = buffer.encode_time(gather(table, chunk_indices), chunk_remaining)
            values.append(self.policy.q_values(buffer.get_observations(chunk_rows), actions).mean(dim=0))
        return th.cat(values).clamp(*self._value_bounds).numpy(force=True).astype(np.float64) / self.reward_scale


# The learners accept gamma=1 only with terminal steps. In float32, this is 1.
_MAX_GAMMA = 1 - 1e-9


def make_critic(
    data: OfflineDataset,
    policy_actions: np.ndarray,
    gamma: float,
    horizon: int | None = None,
    steps: np.ndarray | None = None,
    **settings: object,
) -> PolicyCritic:
    """Return an unfitted critic. See :class:`PolicyTransitions` for the arguments, and :class:`CriticLearner`."""
    encode = Vectorizer(data.action_space, data.actions)
    actions, policy_actions = (encode(values).numpy() for values in (data.actions, policy_actions))
    low, high = actions.min(axis=0), actions.max(axis=0)
    low, high = np.minimum(low, policy_actions.min(axis=0)), np.maximum(high, policy_actions.max(axis=0))
    if horizon:
        actions, policy_actions = (np.pad(values, ((0, 0), (0, 1))) for values in (actions, policy_actions))
        low, high = np.append(low, np.float32(0)), np.append(high, np.float32(1))
    extras: list[Kwargs] = [{} for _ in data.episode_extras]  # Masks fit only the discrete actions.
    data = replace(data, actions=actions, action_space=spaces.Box(low, high), episode_extras=extras, metadata={})
    arguments: Kwargs = settings | {
        "gamma": min(gamma, _MAX_GAMMA),
        "hindsight": False,
        "replay_buffer_class": PolicyTransitions,
        "replay_buffer_kwargs": {"policy_actions": policy_actions, "horizon": horizon, "steps": steps},
    }
    with th.random.fork_rng(devices=[]):
        return PolicyCritic("MlpPolicy", None, data, **arguments)
