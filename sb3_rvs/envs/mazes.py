"""The start and goal cells on which Minari's D4RL maze datasets are evaluated."""

from typing import cast

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from sb3_rvs.common.trees import Tree
from sb3_rvs.envs.lookup import import_robotics

# The (row, column) of the start and of the goal, by the shape of the maze map: open, U, medium and large.
# Minari's evaluation map for the U AntMaze has different walls than its data, so this is the pair that umaze-v1 logs.
_CELLS = {(5, 7): (None, (2, 3)), (5, 5): ((3, 1), (1, 1)), (8, 8): ((1, 1), (6, 6)), (9, 12): ((1, 1), (7, 9))}


class EvaluationCells(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Reset a gymnasium-robotics maze to Minari's goal cell and, for AntMaze, to its start cell.

    PointMaze starts in a random cell. The ``options`` of ``reset`` override both cells.
    """

    def __init__(self, env: gym.Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        maze = env.get_wrapper_attr("maze")
        if (shape := (maze.map_length, maze.map_width)) not in _CELLS:
            raise ValueError(f"Minari has no maze_map of shape {shape}. Remove the EvaluationCells wrapper.")
        start_cell, goal_cell = _CELLS[shape]
        self._options = {"reset_cell": start_cell if env.has_wrapper_attr("ant_env") else None, "goal_cell": goal_cell}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Tree, dict[str, object]]:
        return self.env.reset(seed=seed, options=self._options | (options or {}))


def make_evaluation_maze(base_id: str, **kwargs: object) -> gym.Env:
    """Create the gymnasium-robotics environment ``base_id``, wrapped in :class:`EvaluationCells`."""
    import_robotics()
    spec = gym.spec(base_id)
    return EvaluationCells(cast(gym.Env, load_env_creator(str(spec.entry_point))(**spec.kwargs | kwargs)))
