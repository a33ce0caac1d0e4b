"""The table of control tasks. Each task is a domain with a reward function."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from sb3_rvs.envs.control import rewards


class Domain(NamedTuple):
    """A MuJoCo model. A dataset of one of its tasks can be relabeled for its other tasks."""

    name: str
    entry_point: str
    time_limit: int = 1000


class Task(NamedTuple):
    """A reward function on a domain. ``target`` is the goal position of a reaching task, and otherwise None."""

    domain: Domain
    reward: Callable[[np.ndarray, np.ndarray], np.ndarray]
    target: tuple[float, ...] | None = None


WALKER = Domain("walker", "sb3_rvs.envs.control.planar:WalkerEnv")
CHEETAH = Domain("cheetah", "sb3_rvs.envs.control.planar:CheetahEnv")
CARTPOLE = Domain("cartpole", "sb3_rvs.envs.control.cartpole:CartpoleEnv")
MAZE = Domain("point-mass maze", "sb3_rvs.envs.control.maze:MazeEnv")
JACO = Domain("Jaco", "sb3_rvs.envs.control.jaco:JacoEnv", time_limit=250)

_CORNERS = {"TopLeft": (-1, 1), "TopRight": (1, 1), "BottomLeft": (-1, -1), "BottomRight": (1, -1)}


def _make_reach_tasks(prefix: str, domain: Domain, reward: Callable, offset: float, *height: float) -> dict[str, Task]:
    """Return one task per corner, with the target at ``(±offset, ±offset, *height)``."""
    targets = {prefix + corner: (offset * x, offset * y, *height) for corner, (x, y) in _CORNERS.items()}
    return {name: Task(domain, partial(reward, target=target), target) for name, target in targets.items()}


_TASKS_BY_NAME = {
    "WalkerStand": Task(WALKER, rewards.compute_walker_stand),
    "WalkerWalk": Task(WALKER, partial(rewards.compute_walker_move, target=1)),
    "WalkerRun": Task(WALKER, partial(rewards.compute_walker_move, target=8)),
    "WalkerFlip": Task(WALKER, partial(rewards.compute_walker_move, target=5, feature_index=3)),
    "CheetahRun": Task(CHEETAH, partial(rewards.compute_cheetah_run, target_velocity=10)),
    "CheetahRunBackward": Task(CHEETAH, partial(rewards.compute_cheetah_run, target_velocity=-10)),
    "CartpoleSwingup": Task(CARTPOLE, rewards.compute_cartpole_swingup),
    **_make_reach_tasks("PointMassMaze", MAZE, rewards.compute_maze_reach, 0.15),
    **_make_reach_tasks("JacoReach", JACO, rewards.compute_jaco_reach, 0.09, 0.001),
}
TASKS = {f"sb3_rvs/{name}-v0": task for name, task in _TASKS_BY_NAME.items()}
