"""The per-episode work of ``OfflineDataset.map``: calling the function, validating its results and updating spaces."""

import copy
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from gymnasium import spaces

from sb3_rvs.common.spaces import check_in_bounds, fit_to_space, infer_observation_space
from sb3_rvs.common.trees import Tree, iter_leaves
from sb3_rvs.data import validation
from sb3_rvs.data.columns import ACTION_COLUMNS_KEY, ACTION_VALUES_KEY, COLUMN_GROUPS_KEY, COLUMNS_KEY, ENCODING_KEY
from sb3_rvs.data.episodes import DECISION_INFOS, Episode


def map_episodes(
    sources: Iterable[Episode], function: Callable[[Episode], Episode | None], action_space: spaces.Space | None
) -> tuple[list[Episode], Episode, bool]:
    """Apply ``function`` to a copy of each episode, and validate the results.

    :param action_space: The declared space that the new actions must fit, unless their shape has changed.
    :return: The new episodes, the source of the first one, and whether any reward has changed.
    """
    if not callable(function):
        raise ValueError(f"map needs a function of an episode, not a {type(function).__name__}.")
    episodes: list[Episode] = []
    has_new_rewards = False
    for index, source in enumerate(sources):
        try:
            result = function(copy.deepcopy(source))
        except Exception as error:
            error.add_note(f"The function passed to map raised this error on episode {index}.")
            raise
        if result is None:
            continue
        with validation.add_error_context(f"map's result for episode {index}"):
            result = _validate_result(result, source)
            arrays = {"observations": result.observations, "actions": result.actions}
            if not episodes:
                first_name, first_arrays, first_source = f"the result for episode {index}", arrays, source
            validation.check_row_shapes(arrays, first_arrays, first_name)
            if action_space is not None and result.actions.shape[1:] == source.actions.shape[1:]:
                _check_actions(result.actions, action_space)
            episodes.append(_drop_stale_infos(result, source))
        if len(result) == len(source):
            has_new_rewards |= not np.array_equal(result.rewards, source.rewards)
        else:
            has_new_rewards |= not np.isin(result.rewards, source.rewards).all()
    if not episodes:
        raise ValueError("The dataset is empty: the function passed to map returned None for every episode.")
    return episodes, first_source, has_new_rewards


def find_stale_layout_keys(result: Episode, source: Episode) -> list[str]:
    """Return the metadata keys whose column names apply to ``source`` but not to ``result``."""
    fields = {COLUMNS_KEY: "observations", COLUMN_GROUPS_KEY: "observations", ACTION_COLUMNS_KEY: "actions"}
    fields |= {ENCODING_KEY: "observations", ACTION_VALUES_KEY: "actions"}
    keys = [key for key, name in fields.items() if _have_different_columns(result[name], source[name])]
    return [*keys, ACTION_VALUES_KEY] if result.actions.dtype.kind == "f" else keys


def filter_camera_sizes(sizes: Mapping[str, list[int]], result: Episode, source: Episode) -> dict[str, list[int]]:
    """Return the ``sizes`` of the cameras whose frames are unchanged. Resizing a raw frame reproduces only those."""
    new, old = ({path[1:]: rows for path, rows in iter_leaves(x.observations)} for x in (result, source))
    # The function may have selected or reordered the steps.
    keys = [key for key in sizes if key in new and key in old and any(np.array_equal(new[key][0], x) for x in old[key])]
    return {key: sizes[key] for key in keys}


def have_same_flags(result: Episode, source: Episode) -> bool:
    """Return whether both episodes have action masks, with the same number of flags."""
    new, old = ((episode.infos or {}).get("action_masks") for episode in (result, source))
    return new is not None and old is not None and np.shape(new)[1:] == np.shape(old)[1:]


def _validate_result(result: object, source: Episode) -> Episode:
    if not isinstance(result, Episode):
        raise ValueError(f"It is a {type(result).__name__}. Return episode.replace(...), or None to drop the episode.")
    observations, actions = (validation.as_numbers(result[name], name) for name in ("observations", "actions"))
    if isinstance(actions, dict) or not len(actions):
        raise ValueError("'actions' must be one array with at least one row. Return None to drop the episode.")
    steps = {name: validation.as_flags(result[name], name) for name in ("terminations", "truncations")}
    steps["rewards"] = validation.as_column(result.rewards, "rewards")
    reason = f"there are {len(actions)} actions"
    validation.check_row_counts(steps, len(actions), reason)
    validation.check_row_counts({"observations": observations}, len(actions) + 1, f"{reason}, which need one more")
    result = result.replace(observations=observations, actions=actions, **steps)
    if all(np.array_equal(result[name], source[name]) for name in ("terminations", "truncations")):
        return result
    # Cropping, padding or reversing the steps has moved the flags, which belong on the last step. The exception
    # is a log such as AntMaze, whose goal steps are terminal although the episode continues.
    is_last = np.arange(len(result)) == len(result) - 1
    terminations = result.terminations & (is_last | source.terminations[:-1].any())
    truncations = is_last & (result.truncations | ~terminations)
    is_same_end = terminations[-1] == source.terminations[-1] and result.truncations[-1] == source.truncations[-1]
    end_unknown = result.end_unknown and is_same_end
    return result.replace(terminations=terminations, truncations=truncations, end_unknown=end_unknown)


def _check_actions(actions: np.ndarray, space: spaces.Space) -> None:
    try:
        check_in_bounds(fit_to_space(actions, space, "actions"), space, "actions")
    except ValueError as error:
        remedy = "To infer a new space, map dataclasses.replace(dataset, spaces_inferred=True)."
        raise ValueError(f"{error} The dataset declares that space. {remedy}") from error


def _have_different_columns(new: Tree, old: Tree) -> bool:
    """Return whether column names no longer apply: the shape has changed, or columns have been reordered."""
    if validation.get_row_shapes({"": new}) != validation.get_row_shapes({"": old}):
        return True
    if isinstance(new, dict):
        return any(_have_different_columns(new[key], old[key]) for key in new)
    is_comparable = new.ndim == 2 and new.shape == old.shape
    return is_comparable and not np.array_equal(new, old) and np.array_equal(np.sort(new), np.sort(old))


def update_observation_space(space: spaces.Space | None, old: Tree, new: Tree) -> spaces.Space:
    """Return the space of the ``new`` observations. Each array keeps its space unless its shape or kind has changed."""
    if isinstance(new, dict) and isinstance(space, spaces.Dict):
        subspaces = space.spaces
        return spaces.Dict({key: update_observation_space(subspaces.get(key), old.get(key), new[key]) for key in new})
    are_arrays = isinstance(new, np.ndarray) and isinstance(old, np.ndarray)
    if space is not None and are_arrays and (new.shape[1:], new.dtype.kind) == (old.shape[1:], old.dtype.kind):
        return space
    return infer_observation_space(new)


def _drop_stale_infos(result: Episode, source: Episode) -> Episode:
    """Remove the infos that still describe the steps of ``source``. A stale physics state would give wrong rewards."""
    infos = dict(result.infos or {})
    unchanged = {name for name in infos if _are_equal(infos[name], (source.infos or {}).get(name))}
    if len(result) != len(source):
        if names := sorted(unchanged.intersection(DECISION_INFOS)):
            raise ValueError(
                f"It has {len(result)} steps instead of {len(source)}, but infos['{names[0]}'] is unchanged. Select "
                "the same steps from it, or pass infos=None to episode.replace."
            )
        if infos and _are_equal(infos, source.infos):
            return result.replace(infos=None)
    stale: set[str] = set()
    if unchanged and not _are_equal(result.actions, source.actions):
        stale = unchanged & {"physics", "propensities"}
    elif "physics" in unchanged and not _are_equal(result.observations, source.observations):
        stale = {"physics"}
    return result.replace(infos={name: infos[name] for name in infos if name not in stale} or None) if stale else result


def _are_equal(first: Tree, second: Tree) -> bool:
    left, right = dict(iter_leaves(first)), dict(iter_leaves(second))
    return left.keys() == right.keys() and all(np.array_equal(left[name], right[name]) for name in left)
