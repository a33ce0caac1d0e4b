"""Reader for SB3's replay buffers."""

import sys
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces

from sb3_rvs.common.trees import take_rows
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.episodes import Episode
from sb3_rvs.data.steps import read_steps

if TYPE_CHECKING:
    from stable_baselines3.common.buffers import ReplayBuffer


def is_replay_buffer(source: object) -> bool:
    """Return whether ``source`` is a ``ReplayBuffer``, without importing SB3 and torch."""
    module = sys.modules.get("stable_baselines3.common.buffers")
    return module is not None and isinstance(source, module.ReplayBuffer)


def read_replay_buffer(
    buffer: ReplayBuffer, time_limit: int | None, scaled_actions: bool | None = None
) -> OfflineDataset:
    """Read the transitions of each environment in ``buffer``, oldest first.

    :param scaled_actions: Whether Box actions are scaled to [-1, 1], as SB3's algorithms store them. The default is
        True unless an action is outside that range.
    """
    size = buffer.buffer_size
    order = np.arange(buffer.pos, buffer.pos + size) % size if buffer.full else np.arange(buffer.pos)
    if buffer.optimize_memory_usage and buffer.full:
        order = order[1:]  # The newest next observation has overwritten the oldest observation.
    if not len(order):
        raise ValueError("The dataset is empty: nothing has been added to the replay buffer.")

    actions, space = buffer.actions[order], buffer.action_space
    if isinstance(space, spaces.Box) and space.is_bounded():
        if scaled_actions is None:
            scaled_actions = bool(np.abs(actions).max() <= 1 + 1e-6)
        if scaled_actions:
            low, high = space.low.ravel(), space.high.ravel()
            actions = (high + low) / 2 + actions * (high - low) / 2

    episodes: list[Episode] = []
    for env_index in range(buffer.n_envs):
        rows = order, env_index
        dones, timeouts = buffer.dones[rows] > 0, buffer.timeouts[rows] > 0
        steps = {
            "observations": take_rows(buffer.observations, rows),
            "actions": actions[:, env_index].reshape(len(order), *(space.shape or ())),
            "rewards": buffer.rewards[rows],
            "dones": dones,
            "timeouts": dones & timeouts if buffer.handle_timeout_termination else None,
        }
        if not buffer.optimize_memory_usage:  # In that mode, a reset overwrites each final observation.
            steps["next_observations"] = take_rows(buffer.next_observations, rows)
        first, *others = read_steps(steps, time_limit, split_on="flags", extra_ends=np.zeros_like(dones))
        episodes += [first.replace(partial=first.partial or buffer.full), *others]  # Its start may be overwritten.
    return OfflineDataset.from_episodes(episodes, buffer.observation_space, space)
