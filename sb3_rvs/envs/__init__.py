"""Gymnasium environments and wrappers. Importing this package loads no simulator."""

from itertools import product

import gymnasium as gym

from sb3_rvs.envs.control.tasks import TASKS
from sb3_rvs.envs.goals import GOAL_TASKS, TIME_LIMIT

_MAZE_TIME_LIMITS = {"Medium": 600, "Large": 800}
# Bounds on the length of the shortest path from the start to the goal, in cells.
_GOAL_DISTANCES = {"Short": {"shortest": 1, "longest": 1}, "Far": {"shortest": 7}}
# gymnasium-robotics' mazes for which Minari has a dataset, with their time limits.
_EVALUATION_MAZES = {"AntMaze_UMaze-v4": 700, "AntMaze_Medium-v4": 1000, "AntMaze_Large-v4": 1000} | {
    f"PointMaze_{maze}{reward}-v3": limit
    for maze, limit in ({"Open": 300, "UMaze": 300} | _MAZE_TIME_LIMITS).items()
    for reward in ("", "Dense")
}
# The subtasks that Minari's three Kitchen datasets are scored on, in the order of their demonstrations.
_KITCHEN_SUBTASKS = {
    **dict.fromkeys(("", "Complete", "Partial"), ("microwave", "kettle", "light switch", "slide cabinet")),
    "Mixed": ("microwave", "kettle", "bottom burner", "light switch"),
}


def register_tasks() -> None:
    """Register the ``sb3_rvs/...`` environment ids with Gymnasium."""
    for name, task in TASKS.items():
        gym.register(name, task.domain.entry_point, max_episode_steps=task.domain.time_limit, kwargs={"task": name})
    # ManiSkill's own time limit of 100 steps is shorter than its demonstrations.
    gym.register("sb3_rvs/PegInsertionSide-v0", "sb3_rvs.envs.maniskill:make_peg_insertion", max_episode_steps=300)
    for name, entry in GOAL_TASKS.items():
        gym.register(name, entry.entry_point, max_episode_steps=TIME_LIMIT)
    for (maze, limit), (variant, bounds) in product(_MAZE_TIME_LIMITS.items(), _GOAL_DISTANCES.items()):
        name, kwargs = f"sb3_rvs/PointMaze{maze}{variant}-v0", {"maze": f"{maze.upper()}_MAZE", **bounds}
        gym.register(name, "sb3_rvs.envs.trips:make_trips", max_episode_steps=limit, kwargs=kwargs)
    for base_id, limit in _EVALUATION_MAZES.items():
        name, kwargs = f"sb3_rvs/{base_id.partition('-')[0].replace('_', '')}Eval-v0", {"base_id": base_id}
        gym.register(name, "sb3_rvs.envs.mazes:make_evaluation_maze", max_episode_steps=limit, kwargs=kwargs)
    # RL Zoo passes no arguments to its evaluation environment, so each command mode has its own id.
    for (variant, subtasks), command in product(_KITCHEN_SUBTASKS.items(), ("", "One", "Random", "Dynamic")):
        name = f"sb3_rvs/Kitchen{variant}{command}-v0"
        kwargs = {"tasks_to_complete": list(subtasks), "command": command.lower() or "all"}
        # The time limits, rewards and termination with which Minari's datasets were recorded.
        limit = 450 if variant in ("Partial", "Mixed") else 280
        kwargs |= {"remove_task_when_completed": False, "terminate_on_tasks_completed": False}
        gym.register(name, "sb3_rvs.envs.kitchen:make_kitchen", max_episode_steps=limit, kwargs=kwargs)
