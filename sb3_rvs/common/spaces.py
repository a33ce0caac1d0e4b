"""Inferring spaces from arrays, and fitting arrays to spaces."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from gymnasium import spaces

from sb3_rvs.common.trees import Tree, flatten_nested, iter_leaves

SUPPORTED_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
# Integer actions are discrete if each column is within the first limit on its range or the second on unique values.
MAX_DISCRETE_RANGE, MAX_DISTINCT_ACTIONS = 256, 20
# Logged actions may exceed a bound by this fraction of the range, which allows for rounding errors.
BOUND_TOLERANCE = 0.01


class HasSpaces(Protocol):
    """An environment, a ``VecEnv`` or a model."""

    observation_space: spaces.Space
    action_space: spaces.Space


def infer_observation_space(observations: Tree) -> spaces.Space:
    """Return an unbounded Box for each array, or an image space if its rows are three-dimensional uint8 arrays."""
    if isinstance(observations, Mapping):
        return spaces.Dict({key: infer_observation_space(value) for key, value in observations.items()})
    # One integer per step comes from a Discrete space, and one float from a Box of shape (1,).
    shape = observations.shape[1:] or ((1,) if observations.dtype.kind == "f" else ())
    if observations.dtype == np.uint8 and len(shape) == 3:
        return spaces.Box(0, 255, shape, np.uint8)
    return spaces.Box(-np.inf, np.inf, shape, np.float32 if np.can_cast(observations.dtype, np.float32) else np.float64)


def infer_action_space(actions: np.ndarray, discrete: bool | None = None) -> spaces.Space:
    """Return a space over the logged range. By default, it is discrete only for integer dtypes with few values."""
    rows = actions.reshape(len(actions), *(actions.shape[1:] or (1,)))
    low, high = rows.min(axis=0), rows.max(axis=0)
    if discrete is None:
        discrete = actions.dtype.kind != "f" and all(
            int(column.max()) - int(column.min()) < MAX_DISCRETE_RANGE or len(np.unique(column)) <= MAX_DISTINCT_ACTIONS
            for column in rows.reshape(len(rows), -1).T
        )
    if not discrete:
        dtype = np.float32 if np.can_cast(actions.dtype, np.float32) else np.float64
        return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)
    start = low.astype(np.int64)
    counts = high.astype(np.int64) - start + 1
    if counts.size == 1:
        return spaces.Discrete(int(counts.item()), start=start.item())
    return spaces.MultiDiscrete(counts, start=start)


def get_discrete_ranges(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """Return the first value and the number of values of each dimension of a discrete space, as flat arrays."""
    if isinstance(space, spaces.Discrete):
        return np.array([space.start], np.int64), np.array([space.n], np.int64)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start.astype(np.int64).ravel(), space.nvec.astype(np.int64).ravel()
    size = spaces.flatdim(space)
    return np.zeros(size, np.int64), np.full(size, 2, np.int64)


def get_bounds(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bound of each dimension, as flat arrays."""
    if isinstance(space, spaces.Box):
        return space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
    start, counts = get_discrete_ranges(space)
    return start, start + counts - 1


def _check_supported(space: spaces.Space, name: str) -> None:
    if not isinstance(space, SUPPORTED_SPACES):
        raise ValueError(
            f"'{name}' has the unsupported space {space}. Use Box, Discrete, MultiDiscrete, MultiBinary or, for "
            "observations, a Dict of them. Gymnasium's FlattenObservation turns a Tuple into a Box."
        )


def check_spaces(env: HasSpaces) -> None:
    """Raise ``ValueError`` if ``env`` has an observation or action space that no algorithm supports."""
    for name, space in [*iter_leaves(env.observation_space, "observations"), ("actions", env.action_space)]:
        _check_supported(space, name)


def fit_to_space(values: Tree, space: spaces.Space, name: str) -> Tree:
    """Reshape the rows of ``values`` to ``space`` without changing a value, or raise ``ValueError`` on a mismatch."""
    if isinstance(space, spaces.Dict) or isinstance(values, Mapping):
        found = sorted(values) if isinstance(values, Mapping) else "one array"
        expected = sorted(space.spaces) if isinstance(space, spaces.Dict) else "one array"
        if not isinstance(space, spaces.Dict) or found != expected:
            raise ValueError(f"'{name}' does not match its space: the data has {found}, the space {expected}.")
        return {key: fit_to_space(values[key], part, f"{name}/{key}") for key, part in space.items()}
    _check_supported(space, name)
    assert space.shape is not None
    shape = values.shape[1:]
    if values.dtype == np.uint8 and len(shape) == 3 and shape != space.shape:
        for axes in ((0, 3, 1, 2), (0, 2, 3, 1)):  # SB3 uses channels-first images, environments channels-last.
            if values.transpose(axes).shape[1:] == space.shape:
                return values.transpose(axes)
    if [n for n in shape if n != 1] != [n for n in space.shape if n != 1]:
        raise ValueError(f"'{name}' does not match its space: rows have shape {shape}, but {space} has {space.shape}.")
    values = values.reshape(len(values), *space.shape)
    if isinstance(space, spaces.Box):
        return values
    if values.dtype.kind == "f" and (non_integers := values[values % 1 != 0]).size:
        raise ValueError(f"'{name}' does not match its space: {space} needs integers, not {non_integers[0]}.")
    check_in_bounds(values, space, name)
    return values.astype(space.dtype, copy=False)


def check_in_bounds(values: np.ndarray, space: spaces.Space, name: str) -> None:
    """Raise ``ValueError`` if ``values`` are outside ``space``. A Box allows ``BOUND_TOLERANCE``."""
    if not len(values):
        return
    low, high = get_bounds(space)
    rows = values.reshape(len(values), -1)
    minima, maxima = rows.min(axis=0), rows.max(axis=0)
    span = high - low
    tolerance = BOUND_TOLERANCE * np.where(np.isfinite(span), span, 0) if isinstance(space, spaces.Box) else 0
    if (outside := np.flatnonzero((minima < low - tolerance) | (maxima > high + tolerance))).size:
        i = outside[0]
        raise ValueError(
            f"'{name}' does not match its space: column {i} ranges from {minima[i]:g} to {maxima[i]:g}, outside the "
            f"bounds [{low[i]:g}, {high[i]:g}] of {space}. If the environment clips them, clip them first."
        )


def have_same_range(first: spaces.Space, second: spaces.Space) -> bool:
    """Return whether two action spaces have the same shape and bounds, ignoring their dtypes."""
    if isinstance(first, spaces.Box) != isinstance(second, spaces.Box) or first.shape != second.shape:
        return False
    return np.allclose(get_bounds(first), get_bounds(second))


def check_spaces_compatible(model: HasSpaces, env: HasSpaces, exact_actions: bool) -> None:
    """Raise ``ValueError`` if the spaces of ``model`` are incompatible with those of ``env``.

    :param exact_actions: False if the model's action space was inferred from a log, and so may be narrower.
    """
    model_space, env_space = model.observation_space, env.observation_space
    expected, actual = dict(iter_leaves(model_space)), dict(iter_leaves(env_space))
    if expected.keys() != actual.keys() or not all(
        subspace.shape == actual[name].shape if isinstance(subspace, spaces.Box) else subspace == actual[name]
        for name, subspace in expected.items()
    ):
        raise ValueError(f"The model's observation space {model_space} does not match {env_space}.")
    model_space, env_space = model.action_space, env.action_space
    if not have_same_range(model_space, env_space):
        if exact_actions or type(model_space) is not type(env_space) or model_space.shape != env_space.shape:
            raise ValueError(f"The model's action space {model_space} does not match {env_space}.")
        check_in_bounds(np.array(get_bounds(model_space)), env_space, "the model's actions")


def require_box_actions(space: spaces.Space, learner: str) -> None:
    """Raise ``ValueError`` if ``space`` is not a Box. ``learner`` names the algorithm in the message."""
    if not isinstance(space, spaces.Box):
        raise ValueError(
            f"{learner} needs Box actions, not {space}. IQL, CQL, BCQ, RvS and BC learn discrete ones. If a log's "
            "integer actions are continuous quantities, pass discrete=False or a Box as action_space= to load_dataset."
        )


def widen_box(inferred: spaces.Space, other: spaces.Space) -> spaces.Space:
    """Return the smallest Box that contains both spaces, or ``inferred`` if they are not Boxes of one shape."""
    if not (isinstance(inferred, spaces.Box) and isinstance(other, spaces.Box) and inferred.shape == other.shape):
        return inferred
    low, high = np.minimum(inferred.low, other.low), np.maximum(inferred.high, other.high)
    return spaces.Box(low, high, dtype=low.dtype.type)


def as_batch(value: Tree, space: spaces.Space, name: str) -> tuple[Tree, bool]:
    """Validate one element of ``space`` or a batch of them. Return a batch, and whether ``value`` already was one."""
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or not space.keys() <= value.keys():
            found = f"the keys {list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
            raise ValueError(f"'{name}' must be a dict with the keys {list(space)}, not {found}.")
        value = flatten_nested(value)
        parts = {key: as_batch(value[key], part, f"{name}/{key}") for key, part in space.items()}
        sizes = {key: len(batch) for key, (batch, _) in parts.items()}
        if len(set(sizes.values())) > 1:
            raise ValueError(f"The entries of '{name}' are batches of different sizes: {sizes}.")
        return {key: batch for key, (batch, _) in parts.items()}, all(flag for _, flag in parts.values())

    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"'{name}' must be an array of numbers in {space}, not {value!r}.")
    if np.count_nonzero(np.isfinite(array)) < array.size:  # This is faster than all().
        raise ValueError(f"'{name}' contains NaN or an infinite value.")
    if array.shape == space.shape and isinstance(space, spaces.Box):
        return array[None], False
    is_batch = array.ndim > len(space.shape or ()) or (space.shape == (1,) and array.size > 1)
    batch = array if is_batch else array[None]
    if batch.shape[1:] != space.shape or not isinstance(space, spaces.Box):
        batch = fit_to_space(batch, space, name)
    return batch, is_batch
