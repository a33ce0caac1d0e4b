"""Observations are arrays, tensors or (nested) dicts of them. These helpers treat all alike."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

type Tree = Any


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply ``function`` to each leaf of ``tree`` and the matching leaves of ``others``."""
    if isinstance(tree, np.ndarray) or not isinstance(tree, Mapping):  # The ndarray check is faster.
        return function(tree, *others)
    if not others:
        return {key: tree_map(function, part) for key, part in tree.items()}
    return {key: tree_map(function, tree[key], *[other[key] for other in others]) for key in tree}


def iter_leaves(tree: Tree, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its path, such as ``observations/achieved_goal``. Works on Dict spaces too."""
    if isinstance(tree, Mapping | spaces.Dict):
        for key, value in tree.items():
            yield from iter_leaves(value, f"{name}/{key}")
    else:
        yield name, tree


def take_rows(tree: Tree, index: Any) -> Tree:
    """Index the rows of every leaf."""
    return tree_map(lambda leaf: leaf[index], tree)


def concatenate(trees: Sequence[Tree]) -> Tree:
    """Concatenate trees of one structure along their first axis."""
    return tree_map(lambda *parts: np.concatenate(parts), *trees)


def stack(trees: Sequence[Tree]) -> Tree:
    """Stack trees of one structure along a new first axis."""
    if isinstance(trees[0], Mapping):
        return {key: stack([tree[key] for tree in trees]) for key in trees[0]}
    return np.array(trees)


def flatten_nested(observation: Tree) -> Tree:
    """Turn each dict inside a dict observation into one vector, joined in the order of its sorted keys."""
    if not isinstance(observation, Mapping):
        return observation
    entries = dict(observation)
    for key, value in observation.items():
        if isinstance(value, Mapping):
            entries[key] = np.concatenate([leaf for _, leaf in sorted(iter_leaves(value))], axis=-1)
    return entries


def flatten_nested_space(space: spaces.Space) -> spaces.Space:
    """The space of :func:`flatten_nested`'s results."""
    if not isinstance(space, spaces.Dict):
        return space
    entries = dict(space.spaces)
    for key, value in space.items():
        if isinstance(value, spaces.Dict):
            parts = [leaf for _, leaf in sorted(iter_leaves(value))]
            if not all(isinstance(part, spaces.Box) and len(part.shape) == 1 for part in parts):
                raise ValueError(f"The nested observation '{key}' may hold only vectors, but is {value}.")
            entries[key] = spaces.flatten_space(spaces.Tuple(parts))
    return spaces.Dict(list(entries.items()))


def nest_paths(steps: Mapping[str, Any]) -> dict[str, Any]:
    """Convert keys with slashes to nested dicts, and drop the top-level values that are None."""
    nested: dict[str, Any] = {}
    for path, values in steps.items():
        *parents, name = path.split("/")
        node = nested
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = values
    return {name: values for name, values in nested.items() if values is not None}
