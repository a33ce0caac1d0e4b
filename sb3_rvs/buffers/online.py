"""SB3's replay buffers for online fine-tuning. SB3 pickles these classes by path."""

from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from sb3_rvs.common.trees import Tree, iter_leaves, tree_map

# A return is reported for each group of whole episodes with at least this many steps, so short episodes are averaged.
MIN_GROUP_STEPS = 200
# Longer episodes are split, so that a task without episode ends also reports returns.
MAX_EPISODE_STEPS = 1000
# A batch has at most one extra online row per this many stored ones, so that the first few are not overfitted.
ONLINE_ROWS_PER_SAMPLE = 8


class ReturnTracker:
    """Sums the rewards of each environment's episodes, and appends their group means to ``unread_returns``."""

    def __init__(self, env_count: int) -> None:
        self.unread_returns: list[float] = []
        self._returns, self._lengths = np.zeros(env_count), np.zeros(env_count, dtype=np.int64)
        self._group_returns: list[float] = []
        self._group_steps = 0
        self._expected_observations: Tree = None

    def add(self, observations: Tree, next_observations: Tree, rewards: np.ndarray, dones: np.ndarray) -> None:
        """Count one step of each environment. An episode that a reset interrupted is discarded."""
        if self._expected_observations is not None:
            for _, is_equal in iter_leaves(tree_map(np.equal, observations, self._expected_observations)):
                is_continued = is_equal.reshape(len(rewards), -1).all(axis=1)
                self._returns *= is_continued
                self._lengths *= is_continued
        self._expected_observations = tree_map(np.array, next_observations)
        self._returns += rewards
        self._lengths += 1
        for index in np.flatnonzero(np.logical_or(dones, self._lengths >= MAX_EPISODE_STEPS)):
            self._group_returns.append(self._returns[index])
            self._group_steps += int(self._lengths[index])
            self._returns[index] = self._lengths[index] = 0
            if self._group_steps >= MIN_GROUP_STEPS:
                self.unread_returns.append(float(np.mean(self._group_returns)))
                self._group_returns, self._group_steps = [], 0


class OnlineReplayBuffer(ReplayBuffer):
    """Draws up to half of each batch from online steps, and reports the returns of online episodes.

    SB3 gives a policy no reference to its buffer, so the returns are attached to the sampled observations. See
    :func:`pop_returns`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        #: False while logged steps are added.
        self.is_online = True
        self.online_row_count, self.tracker = 0, ReturnTracker(self.n_envs)

    def add(self, obs: Tree, next_obs: Tree, action: Tree, reward: Tree, done: Tree, infos: list[dict]) -> None:
        if self.is_online:
            self.online_row_count += 1
            self.tracker.add(obs, next_obs, reward, done)
        super().add(obs, next_obs, action, reward, done, infos)

    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> Any:
        if 0 < self.online_row_count < self.size() / 2:
            count = min(len(batch_inds) // 2, self.online_row_count * self.n_envs // ONLINE_ROWS_PER_SAMPLE)
            online_indices = (self.pos - 1 - np.random.randint(self.online_row_count, size=count)) % self.buffer_size
            batch_inds = np.concatenate([online_indices, batch_inds[count:]])
        samples = super()._get_samples(batch_inds, env)
        for _, leaf in iter_leaves(samples.observations):
            leaf.unread_returns = self.tracker.unread_returns
        return samples


class OnlineDictReplayBuffer(OnlineReplayBuffer, DictReplayBuffer):
    """:class:`OnlineReplayBuffer` for Dict observations."""


class OnlineNStepReplayBuffer(OnlineReplayBuffer, NStepReplayBuffer):
    """:class:`OnlineReplayBuffer` with n-step returns."""


def pop_returns(observations: Tree) -> list[float] | None:
    """Remove and return the unread returns of the buffer that sampled ``observations``. Other buffers give None."""
    unread_returns = getattr(next(iter_leaves(observations))[1], "unread_returns", None)
    if unread_returns is None:
        return None
    returns = unread_returns.copy()
    unread_returns.clear()
    return returns
