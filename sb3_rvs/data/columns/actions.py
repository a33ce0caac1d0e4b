"""Discrete actions that a log writes as text or as numbers with gaps, and their consecutive codes."""

import re
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from sb3_rvs.common.spaces import get_discrete_ranges
from sb3_rvs.common.text import BOOLEAN_WORDS, normalize_column_name, parse_number
from sb3_rvs.data.columns.values import Value, as_value, find_codes, format_values, has_text, list_values, make_array

#: For each action dimension, the logged value of each code.
type ActionValues = Sequence[Sequence[Value]]


def list_space_values(space: spaces.Space) -> ActionValues:
    """Return the values of each dimension of a discrete ``space``."""
    starts, counts = get_discrete_ranges(space)
    return [range(start, start + count) for start, count in zip(starts.tolist(), counts.tolist(), strict=True)]


def list_logged_values(actions: np.ndarray) -> list[list[Value]]:
    """Return the distinct values of each dimension of a batch of ``actions``."""
    return [list_values(column) for column in actions.reshape(len(actions), -1).T.tolist()]


def are_consecutive(values: ActionValues) -> bool:
    """Return whether the values of every dimension are consecutive integers, which need no codes."""
    return all(isinstance(x[0], int) and list(x) == list(range(x[0], x[0] + len(x))) for x in values)


def replace_boolean_words(values: ActionValues) -> list[list[Value]]:
    """Return ``values`` with 0 and 1 instead of words such as no and yes."""
    return [[BOOLEAN_WORDS.get(x.casefold(), x) if isinstance(x, str) else x for x in part] for part in values]


def make_action_space(values: ActionValues) -> spaces.Space:
    """Return the space of the values themselves if they are consecutive, and otherwise that of their codes."""
    starts = np.array([part[0] if are_consecutive(values) else 0 for part in values], np.int64)
    if len(values) == 1:
        return spaces.Discrete(len(values[0]), start=int(starts[0]))
    return spaces.MultiDiscrete(list(map(len, values)), start=starts)


def encode_actions(actions: np.ndarray, values: ActionValues) -> np.ndarray:
    """Return the codes of logged ``actions``, or raise ``ValueError`` for one that is not among ``values``."""
    if len(values) > 1 and actions.shape[-1:] != (len(values),):
        raise ValueError(f"Each action must have {len(values)} values, but the actions have shape {actions.shape}.")
    columns = actions.reshape(-1, len(values)).T
    codes = [find_codes(column, part) for column, part in zip(columns, values, strict=True)]
    for column, part, indices in zip(columns, values, codes, strict=True):
        if new := list_values(column[indices < 0].tolist()):
            raise ValueError(
                f"The actions include {format_values(new)}, but the known actions are {format_values(part)}. To add "
                "actions, train a new model on the joined datasets."
            )
    return np.stack(codes, axis=1).reshape(actions.shape)


def decode_actions(codes: np.ndarray, values: ActionValues) -> np.ndarray:
    """Return the logged values of ``codes``, in the same shape. Text has the dtype ``object``."""
    columns = codes.reshape(-1, len(values)).T.astype(np.int64)
    parts = [make_array(part)[column] for column, part in zip(columns, values, strict=True)]
    return np.stack(parts, axis=1).reshape(codes.shape)


def convert_masks(masks: np.ndarray, values: ActionValues, new_values: ActionValues) -> np.ndarray:
    """Rearrange the flags of ``masks`` from ``values`` to ``new_values``. An action without a flag is invalid."""
    parts, indices = np.split(masks, np.cumsum(list(map(len, values)))[:-1], axis=-1), []
    for flags, old, new in zip(parts, values, new_values, strict=True):
        codes = find_codes(np.array(new, object), old)
        indices.append(flags[..., codes] & (codes >= 0))
    return np.concatenate(indices, axis=-1)


def match_mask_names(names: Sequence[str], values: Sequence[Value]) -> list[Value] | None:
    """Return the action that each normalized column name spells, or None unless they include all of ``values``.

    The names must differ only in the action, as ``allowed_0`` and ``allowed_4`` do.
    """
    labels = {normalize_column_name(f"x_{value}")[2:]: value for value in values}
    first = re.compile(f"(?={re.escape(label := next(iter(labels)))})")
    affixes = {(n[: match.start()], n[match.start() + len(label) :]) for n in names for match in first.finditer(n)}
    for prefix, suffix in sorted(affixes):
        if not all(name.startswith(prefix) and name.endswith(suffix) for name in names):
            continue
        parts = [name.removeprefix(prefix).removesuffix(suffix) for name in names]
        found = [labels.get(x, x) if has_text(values) else as_value(parse_number(x, None)) for x in parts]
        if None not in found and len(set(found)) == len(found) and set(found) >= set(values):
            return found
    return None
