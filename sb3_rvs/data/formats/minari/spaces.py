"""Conversion of the spaces that Minari stores to those that the algorithms support: Tuples, and a choice of keys."""

from collections.abc import Callable, Iterator

import numpy as np
from gymnasium import spaces

from sb3_rvs.common.spaces import SUPPORTED_SPACES, fit_to_space, get_discrete_ranges
from sb3_rvs.common.trees import Tree
from sb3_rvs.data.demonstrations import Keys, select_keys

#: A space, and the function that converts an episode's stored rows to it.
type Conversion = tuple[spaces.Space, Callable[[Tree], Tree]]


def plan_observation_conversion(space: spaces.Space, observation_keys: Keys) -> Conversion:
    """Keep the entries in ``observation_keys``, by default all, and convert each Tuple.

    The keys of a Tuple are its indices. It becomes the Box of Gymnasium's ``FlattenObservation``, or a Dict if it
    contains an image.
    """
    leaves = dict(_iter_subspaces(space))
    if observation_keys is not None and "" in leaves:
        raise ValueError(f"observation_keys needs a Dict or Tuple observation space, but the dataset has {space}.")
    keys = list(leaves) if observation_keys is None else select_keys(observation_keys, leaves, ())
    supported = [key for key in keys if isinstance(leaves[key], SUPPORTED_SPACES)]
    if unsupported := [key for key in keys if key not in supported]:
        subject = f"The observation '{unsupported[0]}'" if unsupported[0] else "The observation"
        remedy = f"To leave it out, pass observation_keys={supported}." if supported else "Convert it to numbers."
        raise ValueError(f"{subject} has the unsupported space {type(leaves[unsupported[0]]).__name__}. {remedy}")
    return _plan_conversion(space, "", keys)


def plan_action_conversion(space: spaces.Space) -> Conversion:
    """Convert a Tuple of Boxes to one Box, and a Tuple of discrete spaces to a MultiDiscrete."""
    if isinstance(space, SUPPORTED_SPACES):
        return space, _keep_rows
    if isinstance(space, spaces.Tuple) and all(isinstance(part, SUPPORTED_SPACES) for part in space):
        are_boxes = [isinstance(part, spaces.Box) for part in space]
        if all(are_boxes):
            return spaces.flatten_space(space), _concatenate_columns
        if not any(are_boxes):
            starts, counts = np.hstack([get_discrete_ranges(part) for part in space])
            return spaces.MultiDiscrete(counts, start=starts), _concatenate_columns
    raise ValueError(
        f"'actions' has the unsupported space {space}. Use Box, Discrete, MultiDiscrete, MultiBinary, or a Tuple of "
        "only Boxes or only discrete spaces."
    )


def _get_children(space: spaces.Space) -> dict[str | int, spaces.Space]:
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space))
    return dict(space.items()) if isinstance(space, spaces.Dict) else {}


def _iter_subspaces(space: spaces.Space, path: str = "") -> Iterator[tuple[str, spaces.Space]]:
    """Yield each leaf of nested Dict and Tuple spaces with its path, such as ``sensors/0``."""
    if not (children := _get_children(space)):
        yield path.removeprefix("/"), space
    for key, child in children.items():
        yield from _iter_subspaces(child, f"{path}/{key}")


def _plan_conversion(space: spaces.Space, path: str, keys: list[str]) -> Conversion:
    """Return the conversion of the subspace at ``path`` that keeps only the leaves whose paths are in ``keys``."""
    if not (children := _get_children(space)):
        return space, _keep_rows
    plans = {
        key: _plan_conversion(child, f"{path}/{key}", keys)
        for key, child in children.items()
        if any(name in keys for name, _ in _iter_subspaces(child, f"{path}/{key}"))
    }
    selected = spaces.Dict([(str(key), subspace) for key, (subspace, _) in plans.items()])
    if selected == space:
        return space, _keep_rows

    def convert(rows: Tree) -> Tree:
        return {str(key): convert_child(rows[key]) for key, (_, convert_child) in plans.items()}

    if isinstance(space, spaces.Dict) or any(len(leaf.shape or ()) > 2 for _, leaf in _iter_subspaces(selected)):
        return selected, convert
    flat_space = spaces.flatten_space(selected)
    return flat_space, lambda rows: _flatten_rows(convert(rows), selected).astype(flat_space.dtype, copy=False)


def _keep_rows(rows: Tree) -> Tree:
    return rows


def _concatenate_columns(parts: Tree) -> np.ndarray:
    return np.hstack([np.reshape(part, (len(part), -1)) for part in parts])


def _flatten_rows(rows: Tree, space: spaces.Space) -> np.ndarray:
    """Apply Gymnasium's ``flatten`` to each row, which encodes discrete values as one-hot vectors."""
    if isinstance(space, spaces.Dict):
        return _concatenate_columns([_flatten_rows(rows[key], part) for key, part in space.items()])
    rows = fit_to_space(np.asarray(rows), space, "observations").reshape(len(rows), -1)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return rows
    ranges = zip(rows.T, *get_discrete_ranges(space), strict=True)
    return np.hstack([column[:, None] == np.arange(start, start + count) for column, start, count in ranges])
