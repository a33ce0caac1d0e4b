"""LeRobot's task indices, which each dataset assigns to its instructions in its own order."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from gymnasium import spaces

from sb3_rvs.common.trees import Tree
from sb3_rvs.data.columns import COLUMNS_KEY, Metadata
from sb3_rvs.data.columns.values import format_values

#: The observation key, and the metadata key for the instruction of each of its values. An unknown one is empty.
TASK_INDEX, TASKS_KEY = "task_index", "tasks"
#: A model's record of the task indices that it has trained on. A dataset may list further ones.
TRAINED_TASKS_KEY = "trained_tasks"


def check_tasks_trained(observation: Tree, trained: Sequence[int]) -> None:
    """Raise ``ValueError`` if ``observation`` has a task index for which the network's weights are still random."""
    if isinstance(observation, Mapping) and (others := np.setdiff1d(observation.get(TASK_INDEX, []), trained)).size:
        raise ValueError(f"The model was trained on {TASK_INDEX} {list(trained)}, but not on {others.tolist()}.")


def merge_tasks(parts: Iterable[Metadata]) -> list[str]:
    """Return the first part's instructions, followed by the new ones of the other ``parts``."""
    merged: list[str] = []
    for tasks in (metadata.get(TASKS_KEY, []) for metadata in parts):
        merged += [task for task in tasks if task not in merged]
    return merged


def convert_tasks(observations: Tree, space: spaces.Space, metadata: Metadata, tasks: Sequence[str]) -> dict[str, Tree]:
    """Renumber ``task_index`` so that it indexes ``tasks``, and return the fields of the dataset that change."""
    own, layout = metadata.get(TASKS_KEY), metadata.get(COLUMNS_KEY) or {}
    is_entry = isinstance(space, spaces.Dict) and TASK_INDEX in space.spaces
    if not (own and tasks and (is_entry or TASK_INDEX in layout)) or own == tasks:
        return {}
    indices = observations[TASK_INDEX] if is_entry else observations[:, layout[TASK_INDEX][0]]
    lookup = np.zeros(len(own), indices.dtype)
    for index in map(int, np.unique(indices)):
        if not own[index] or own[index] not in tasks:
            raise ValueError(
                f"Here, {TASK_INDEX} {index} is {repr(own[index]) if own[index] else 'an unnamed task'}, which is not "
                f"among the earlier tasks, {format_values(tasks)}. Train a new model on first.join(second), which "
                f"needs the instructions in each 'meta' directory, or omit '{TASK_INDEX}' from observation_keys."
            )
        lookup[index] = index if own[index] in tasks[index : index + 1] else tasks.index(own[index])
    renumbered = lookup[indices.astype(np.int64)]
    if isinstance(space, spaces.Dict):
        observations = observations | {TASK_INDEX: renumbered}
        if isinstance(entry := space[TASK_INDEX], spaces.Discrete) and entry.n < len(tasks):
            space = spaces.Dict(dict(space) | {TASK_INDEX: spaces.Discrete(len(tasks))})
    else:
        observations = observations.copy()
        observations[:, layout[TASK_INDEX][0]] = renumbered
    return {"observations": observations, "observation_space": space, "metadata": {**metadata, TASKS_KEY: list(tasks)}}
