"""A replay buffer with intrinsic rewards, for stock SB3 agents and for :class:`ExplorationAgent`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_rvs.checkpoints.migrations import register_pickled_modules
from sb3_rvs.common.checks import check_count
from sb3_rvs.common.types import Kwargs
from sb3_rvs.exploration.rewards import IntrinsicReward, find_reward
from sb3_rvs.exploration.rewards.base import Steps
from sb3_rvs.training.optimization import step_optimizer

register_pickled_modules()


class IntrinsicRewardBuffer(NStepReplayBuffer):
    """Each ``sample`` trains an explorer's module once, and returns its rewards in place of the stored ones.

    Pass it to TD3, SAC or TQC as ``replay_buffer_class``, and these as ``replay_buffer_kwargs``.

    :param explorer: A name such as ``"rnd"``, an :class:`IntrinsicReward` class, or None for no intrinsic reward.
    :param reward_kwargs: The arguments of its module.
    :param task_weight: The coefficient of the environment's reward, which is added to the intrinsic reward.
    :param n_steps: The number of steps per sample. Its intrinsic reward is one value, from its first and last state.
    :param gamma: The agent's discount factor, which is required if ``n_steps`` is above 1.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *args: Any,
        explorer: str | type[IntrinsicReward] | None = "rnd",
        reward_kwargs: Kwargs | None = None,
        task_weight: float = 0.0,
        n_steps: int = 1,
        gamma: float | None = None,
        **kwargs: Any,
    ) -> None:
        if not (isinstance(observation_space, spaces.Box) and isinstance(action_space, spaces.Box)):
            raise ValueError(
                f"IntrinsicRewardBuffer needs Box spaces, not {observation_space} and {action_space}. "
                "Gymnasium's FlattenObservation turns observations into a Box."
            )
        if check_count(n_steps, "n_steps") > 1 and gamma is None:
            raise ValueError("With n_steps above 1, also pass the agent's gamma in replay_buffer_kwargs.")
        super().__init__(buffer_size, observation_space, action_space, *args, n_steps=n_steps, **kwargs)
        self.gamma, self._knows_gamma = 0.99 if gamma is None else gamma, gamma is not None
        self.task_weight, self.n_states = task_weight, spaces.flatdim(observation_space)
        self.reward: IntrinsicReward | None = None
        self._skills = None if explorer is None else find_reward(explorer).get_skills(reward_kwargs)
        self.n_states -= self._skills.size if self._skills else 0
        if self.n_states < 1:
            raise self._make_skill_error()
        if explorer is not None:
            reward = find_reward(explorer)(self.n_states, spaces.flatdim(action_space), **reward_kwargs or {})
            self.reward = reward.to(self.device)
            self.optimizer = self.reward.make_optimizer()

    def _make_skill_error(self) -> ValueError:
        return ValueError(f"The observations do not end in {self._skills}. Wrap the environment in that SkillWrapper.")

    def add(self, obs: np.ndarray, *args: Any, **kwargs: Any) -> None:
        if self._skills and abs(np.square(obs.reshape(len(obs), -1)[:, self.n_states :]).sum(axis=1) - 1).max() > 1e-3:
            raise self._make_skill_error()
        super().add(obs, *args, **kwargs)

    def sample_windows(self, batch_size: int) -> ReplayBufferSamples:
        """Sample with the stored rewards. The next observation gets the skill of the first."""
        samples = super().sample(batch_size)
        if self._skills:
            samples.next_observations[:, self.n_states :] = samples.observations[:, self.n_states :]
        return samples

    def compute_rewards(
        self, samples: ReplayBufferSamples, minimize: Callable[[th.Tensor, th.optim.Optimizer], None] = step_optimizer
    ) -> th.Tensor:
        """Train the module on a batch of :meth:`sample_windows`, and return the batch's rewards."""
        rewards = self.task_weight * samples.rewards
        if self.reward is None:
            return rewards
        if self.reward.state_moments.mean.device != rewards.device:  # load_replay_buffer has changed the device
            self.reward.to(rewards.device)
            self.optimizer.load_state_dict(self.optimizer.state_dict())
        inputs, next_inputs = (rows.flatten(1).float() for rows in (samples.observations, samples.next_observations))
        size = self.n_states
        steps = Steps(inputs[:, :size], samples.actions.float(), next_inputs[:, :size], inputs[:, size:])
        with th.enable_grad():
            loss, intrinsic = self.reward(steps)
            minimize(loss, self.optimizer)
        if self.reward.normalize:  # Half of these rewards are negative, so termination must not avoid them.
            discount = min(self.gamma**self.n_steps, 0.999)
            rewards += samples.dones * (intrinsic.min() * discount / (1 - discount))
        return rewards + intrinsic[:, None]

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
        samples = self.sample_windows(batch_size)
        rewards = self.compute_rewards(samples)
        if env is not None:  # after the rewards, because the module must see unnormalized skills
            for name in ("observations", "next_observations"):
                normalized = np.asarray(env.normalize_obs(getattr(samples, name).cpu().numpy()))
                samples = samples._replace(**{name: self.to_torch(normalized)})
        return samples._replace(rewards=rewards, discounts=samples.discounts if self._knows_gamma else None)
