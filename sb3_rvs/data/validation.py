"""Validation of logged arrays, with errors that name the field and the cause."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tokenize import TokenError

import numpy as np

from sb3_rvs.common.trees import Tree, iter_leaves

_LFS_POINTER = b"version https://git-lfs"
MAX_PROBABILITY = 1 + 1e-6  # This allows for the rounding of a float32 softmax.


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert errors that occur while reading ``path`` into a ``ValueError`` that names it."""
    try:
        yield
    except PermissionError:
        raise
    except (EOFError, KeyError, OSError, RuntimeError, TokenError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        is_described = isinstance(error, ValueError) and not isinstance(error, OSError)
        cause = str(error) if is_described else f"it is truncated, corrupted or in another format ({error})."
        with suppress(OSError), path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                cause = "it is a Git LFS pointer, not the data. Fetch it with 'git lfs pull'."
        raise ValueError(f"Cannot read {path}: {cause}") from error


@contextmanager
def add_error_context(context: str) -> Iterator[None]:
    """Prefix the message of any ``ValueError`` with ``context``, such as ``"episode 3"``."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In {context}: {error}") from error


def as_array(values: object, name: str) -> np.ndarray:
    """Convert ``values`` to a numeric array with one row per step. ``name`` identifies it in errors."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        if hasattr(values, "dtype"):  # An on-disk array could not be read.
            raise
        raise ValueError(f"'{name}' has rows of different shapes: {error}") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(f"'{name}' must contain numbers, but has dtype {array.dtype}.")
    if array.ndim == 0:
        raise ValueError(f"'{name}' must have one row per step, but is a single value.")
    return array


def as_numbers(values: Tree, name: str) -> Tree:
    """Apply :func:`as_array` to each leaf of ``values``, and raise ``ValueError`` on NaN or infinity."""
    if isinstance(values, Mapping):
        if not values:
            raise ValueError(f"'{name}' is an empty dict.")
        return {key: as_numbers(value, f"{name}/{key}") for key, value in values.items()}
    array = as_array(values, name)
    # NaN propagates to the minimum and the maximum, so this check allocates no mask.
    if array.dtype.kind == "f" and array.size and not (math.isfinite(array.min()) and math.isfinite(array.max())):
        invalid = np.argwhere(~np.isfinite(array))
        kind = "NaN" if np.isnan(array[tuple(invalid[0])]) else "an infinite value"
        column = f", column {invalid[0][1]}" if array.ndim == 2 else ""
        raise ValueError(
            f"'{name}' contains {kind} at row {invalid[0][0]}{column} ({len(invalid)} not finite in total). "
            "Repair or remove those rows."
        )
    return array


def as_column(values: object, name: str) -> np.ndarray:
    """Convert ``values`` of shape ``(N,)`` or ``(N, 1)`` to a vector of finite numbers."""
    array = as_numbers(values, name)
    if isinstance(array, dict) or array.size != len(array):
        raise ValueError(f"'{name}' must have one value per step, but has shape {np.shape(array)}.")
    return array.reshape(-1)


def as_flags(values: object, name: str) -> np.ndarray:
    """Convert one 0 or 1 per step, of any numeric dtype, to a boolean vector."""
    column = as_column(values, name)
    flags = column.astype(bool, copy=False)
    if (invalid := np.flatnonzero(flags != column)).size:
        raise ValueError(f"'{name}' must contain only 0 and 1, but row {invalid[0]} is {column[invalid[0]]}.")
    return flags


def as_masks(values: object) -> np.ndarray:
    """Convert several flags per step, of any numeric dtype, to a boolean array with one flat row per step."""
    array = as_array(values, "action_masks")
    rows = array.reshape(len(array), math.prod(array.shape[1:]))
    masks = rows.astype(bool, copy=False)
    if rows.dtype != bool and (invalid := np.flatnonzero((masks != rows).any(axis=1))).size:
        raise ValueError(f"'action_masks' must contain only 0 and 1, but row {invalid[0]} is {rows[invalid[0]]}.")
    return masks


def find_invalid_propensity(propensities: np.ndarray, is_discrete: bool) -> tuple[int, str] | None:
    """Return the first row whose value is no probability (or density) of a logged action, with the cause."""
    if not (rows := np.flatnonzero((propensities <= 0) | (is_discrete & (propensities > MAX_PROBABILITY)))).size:
        return None
    expected = "the probability of the logged action, in (0, 1]" if is_discrete else "a probability or density above 0"
    remedy = "Convert percentages and log-probabilities, or omit 'propensities'."
    return int(rows[0]), f"a propensity must be {expected}, not {propensities[rows[0]]:g}. {remedy}"


def check_row_counts(fields: Mapping[str, Tree], expected: int, reason: str) -> None:
    """Raise ``ValueError`` if an array does not have ``expected`` rows. ``reason`` explains that number."""
    for field, tree in fields.items():
        for name, array in iter_leaves(tree, field):
            row_count = array.shape[0] if getattr(array, "shape", None) else len(array)  # zarr has no len().
            if row_count != expected:
                raise ValueError(f"Lengths differ: '{name}' has {row_count} rows, but {reason}.")


def get_row_shapes(fields: Mapping[str, Tree]) -> dict[str, tuple[int, ...]]:
    """Return the shape of one row of each array, keyed by the array's path."""
    return {name: np.shape(array)[1:] for field, tree in fields.items() for name, array in iter_leaves(tree, field)}


def check_row_shapes(fields: Mapping[str, Tree], other_fields: Mapping[str, Tree], other: str) -> None:
    """Raise ``ValueError`` if ``fields`` differ in keys or row shapes from those of the episode or file ``other``."""
    shapes, expected = get_row_shapes(fields), get_row_shapes(other_fields)
    if unmatched_keys := shapes.keys() ^ expected.keys():
        raise ValueError(f"Of this one and {other}, only one has '{min(unmatched_keys)}'.")
    for name, shape in shapes.items():
        if shape != expected[name]:
            raise ValueError(f"'{name}' has rows of shape {shape}, but {other} has {expected[name]}.")
