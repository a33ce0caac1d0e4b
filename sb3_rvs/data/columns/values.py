"""The values of a categorical column, and their conversion to and from integer codes."""

from collections.abc import Iterable, Sequence
from unicodedata import normalize

import numpy as np

from sb3_rvs.common.text import BOOLEAN_WORDS, parse_number

#: A category or a discrete action, as the log wrote it. None is a missing cell.
type Value = str | int | float | None


def as_value(cell: object) -> Value:
    """Return ``cell`` in canonical form: text without surrounding spaces, an int if it is whole, or None if empty."""
    match cell.item() if isinstance(cell, np.generic) else cell:
        case str(text):
            return text.strip() or None
        case int(number):
            return int(number)
        case float(number):
            return None if number != number else int(number) if number.is_integer() else number
    return None if cell is None else str(cell)


def list_values(cells: Iterable[object]) -> list[Value]:
    """Return the distinct values of ``cells`` in ascending order, with None last. If one is text, all become text.

    Of the spellings that differ only in Unicode normalization, one is returned: the shortest.
    """
    values = {as_value(cell) for cell in set(cells)}
    present = [value for value in values if value is not None]
    if any(isinstance(value, str) for value in present):
        texts = sorted(map(str, present), key=lambda text: (len(text), text), reverse=True)
        return [*sorted({normalize("NFC", text): text for text in texts}.values()), *values & {None}]
    return [*sorted(present), *values & {None}]


def extend_values(values: Sequence[Value], cells: Sequence[object]) -> list[Value]:
    """Return the sorted union of ``values`` and ``cells``."""
    codes = find_codes(np.array(cells, object), values)
    return list_values([*values, *(cell for cell, code in zip(cells, codes, strict=True) if code < 0)])


def find_codes(cells: np.ndarray, values: Sequence[Value]) -> np.ndarray:
    """Return the index of each cell in ``values``, or -1 if it is not among them.

    A number also matches the text that spells it, as 7 matches ``"007"``, because readers differ in which they return.
    Text that is not among ``values`` matches a spelling that differs only in Unicode normalization.
    """
    items, indices = cells.ravel().tolist(), {value: index for index, value in enumerate(values)}
    codes = {item: indices.get(as_value(item), -1) for item in set(items)}
    if unmatched := [item for item, code in codes.items() if code < 0]:
        spelled: dict[Value, int] = {}
        for index, value in enumerate(values):
            if isinstance(value, str) and (number := parse_number(value, None)) is not None:
                spelled[number] = -1 if number in spelled else index
        composed = {normalize("NFC", value): index for value, index in indices.items() if isinstance(value, str)}
        for item in unmatched:
            if not isinstance(value := as_value(item), str):
                codes[item] = spelled.get(value, -1)
            elif (text := normalize("NFC", value)) in composed:
                codes[item] = composed[text]
            elif (number := parse_number(value, None)) is not None:
                codes[item] = indices.get(number, spelled.get(number, -1) if value.casefold() in BOOLEAN_WORDS else -1)
    return np.fromiter(map(codes.__getitem__, items), np.int64, len(items)).reshape(cells.shape)


def has_text(values: Iterable[Value]) -> bool:
    return any(isinstance(value, str) for value in values)


def make_array(values: Sequence[Value]) -> np.ndarray:
    """Return ``values`` as an array of objects if one is text, and otherwise of numbers, with NaN for None."""
    return np.array(values, object if has_text(values) else np.float64 if None in values else None)


def format_values(values: Sequence[Value], limit: int = 10) -> str:
    """Return the first ``limit`` values for a message."""
    names = ["an empty cell" if value is None else repr(value) for value in values[:limit]]
    return ", ".join(names) + (f" and {len(values) - limit} more" if len(values) > limit else "")
