"""PointMaze with a bounded start-to-goal distance: short for training data, and long to evaluate stitching."""

from typing import SupportsFloat

import gymnasium as gym
import numpy as np

from sb3_rvs.common.shortest_paths import find_shortest_paths
from sb3_rvs.common.trees import Tree
from sb3_rvs.envs.lookup import import_robotics


class Trips(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Sample a start and a goal with a path of ``shortest`` to ``longest`` cells. Truncate the episode on success."""

    def __init__(self, env: gym.Env, shortest: int, longest: float) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, shortest=shortest, longest=longest)
        super().__init__(env)
        maze = env.get_wrapper_attr("maze")
        self._cells = np.argwhere(np.array(maze.maze_map, object) != 1)
        self._cell_centers = np.array([maze.cell_rowcol_to_xy(cell) for cell in self._cells])
        is_adjacent = np.abs(self._cells[:, None] - self._cells).sum(axis=2) == 1
        lengths, self._next_cells = find_shortest_paths(np.where(is_adjacent, 1.0, np.inf))
        self._start_goal_pairs = np.argwhere((shortest <= lengths) & (lengths <= longest) & np.isfinite(lengths))
        if not len(self._start_goal_pairs):
            raise ValueError(f"The maze has no path with a length between shortest={shortest} and longest={longest}.")

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Tree, dict[str, object]]:
        if seed is not None:
            self.env.reset(seed=seed)
        start, goal = self._cells[self.np_random.choice(self._start_goal_pairs)]
        return self.env.reset(options={"reset_cell": start, "goal_cell": goal} | (options or {}))

    def step(self, action: np.ndarray) -> tuple[Tree, SupportsFloat, bool, bool, dict[str, object]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated or info["success"], info | {"is_success": info["success"]}

    def compute_expert_action(self, observation: Tree) -> np.ndarray:
        """Return the action of a PD controller that targets the next cell on the shortest path to the goal."""
        position, velocity = np.split(observation["observation"], 2)
        endpoints = np.array([position, observation["desired_goal"]])
        offsets = self._cell_centers - endpoints[:, None]
        cell, goal_cell = np.square(offsets).sum(axis=2).argmin(axis=1)
        next_cell = self._next_cells[cell, goal_cell]
        return 10 * ((endpoints[1] if next_cell == goal_cell else self._cell_centers[next_cell]) - position) - velocity


def make_trips(maze: str, shortest: int, longest: float = np.inf, **kwargs: object) -> gym.Env:
    """Create a PointMaze with the map named ``maze``, such as ``"MEDIUM_MAZE"``, wrapped in :class:`Trips`."""
    import_robotics()
    from gymnasium_robotics.envs.maze import PointMazeEnv, maps

    return Trips(PointMazeEnv(getattr(maps, maze), **kwargs), shortest, longest)
