"""Validation of arguments."""

import math
from collections.abc import Callable, Iterable

import numpy as np

MAX_DEPTH = 32


def check_options(options: Iterable[str], source: str, *known: str) -> None:
    """Raise ``ValueError`` if ``options`` has a ``load_dataset`` option that is not ``known`` for ``source``."""
    if unknown := [name for name in options if name not in known]:
        hint = f"Its options are: {', '.join(known)}" if known else "It has no options of its own"
        raise ValueError(f"'{unknown[0]}' is not an option for {source}. {hint}.")


def check_count(value: object, name: str, minimum: int = 1) -> int:
    """Return ``value`` as an int, or raise ``ValueError`` if it is not an integer of at least ``minimum``."""
    if not isinstance(value, int | float | np.integer) or not value >= minimum or value % 1:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def check_bool_or_auto(value: object, name: str) -> None:
    """Raise ``ValueError`` unless ``value`` is ``"auto"``, True or False."""
    if value not in ("auto", True, False):
        raise ValueError(f"{name} must be 'auto', True or False, not {value!r}.")


def check_range(value: object, name: str, low: float, high: float) -> float:
    """Return ``value`` as a float, or raise ``ValueError`` if it is not a number in ``[low, high]``."""
    if not isinstance(value, int | float | np.number) or not low <= value <= high:
        raise ValueError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")
    return float(value)


def _get_items(value: object) -> Iterable[object]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()


def check_structure(
    root: object, name: str, max_values: float = math.inf, get_children: Callable[..., Iterable] = _get_items
) -> None:
    """Raise ``ValueError`` if ``root`` is nested deeper than ``MAX_DEPTH`` or has more than ``max_values`` values.

    A value with several references, such as a YAML anchor, counts once per reference.
    """
    level, value_count = [root], 1
    for _ in range(MAX_DEPTH):
        parents, level = level, []
        for parent in parents:
            level.extend(get_children(parent))
            if value_count + len(level) > max_values:
                raise ValueError(f"{name} expands to more than {max_values:,} values. Use fewer values or aliases.")
        if not level:
            return
        value_count += len(level)
    raise make_depth_error(name)


def make_depth_error(name: str) -> ValueError:
    """Return the error for a structure that is nested deeper than ``MAX_DEPTH``."""
    return ValueError(f"{name} is nested more than {MAX_DEPTH} levels deep. Remove the extra levels.")
