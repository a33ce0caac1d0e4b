"""The rules that decide which columns of a table hold categories."""

import re
from collections.abc import Collection, Iterable

import numpy as np

from sb3_rvs.common.text import BOOLEAN_WORDS, MISSING_WORDS
from sb3_rvs.data.columns.values import Value, format_values, list_values

# A text column holds numbers with errors, and no categories, if this fraction of its cells resemble numbers.
MIN_NUMERIC_FRACTION = 0.2
SAMPLE_SIZE = 1000
# Each category is one input of the network, and one float in each row of a batch.
MAX_INFERRED_CATEGORIES, MAX_DECLARED_CATEGORIES = 1000, 10_000
# More values than this are categories only if each occurs twice on average.
MAX_UNIQUE_CATEGORIES = 50
# A network separates this many state ids even if it gets them as one number.
MAX_NUMERIC_STATES = 10
_NUMERIC_TEXT = re.compile(
    r"\[.*|#.+[!?]|[-+]?inf(inity)?"  # a list, a spreadsheet's error, or infinity
    r"|[-+\N{MINUS SIGN}]?[$€£]?\s?[-+.,]?\d[\d.,'\s]*(e[-+]?\d+)?(\s?[%$€£]|\s?°\w?|\s[a-z/]{1,4})?"  # with any unit
    r"|\d+([-/.]\d+[-/.]|:)\d.*"  # a date or a time
)
_ID_LABEL = re.compile(r".*([\W_](?i:id)|[a-z]I[dD])")
_STATE_NAME = re.compile(r"state(_?(index|idx|number|no))?")


def is_text(cells: Iterable[object]) -> bool:
    """Return whether ``cells``, a sample of a column, are words, as opposed to numbers that are stored as text."""
    words = [word for cell in cells if (word := str(cell).strip().casefold()) not in MISSING_WORDS]
    numeric_count = sum(1 for word in words if _NUMERIC_TEXT.fullmatch(word.replace("\n", " ")))
    return numeric_count < MIN_NUMERIC_FRACTION * len(words) and not BOOLEAN_WORDS.keys() >= set(words)


def are_boolean_words(cells: Iterable[object]) -> bool:
    """Return whether all ``cells`` are words such as yes and no."""
    return all(isinstance(cell, str) and cell.strip().casefold() in BOOLEAN_WORDS for cell in cells)


def get_sample(cells: np.ndarray) -> np.ndarray:
    """Return evenly spaced rows of ``cells``."""
    return cells[:: 1 + len(cells) // SAMPLE_SIZE]


def is_id_column(cells: np.ndarray, label: str, observation_names: Collection[str]) -> bool:
    """Return whether a numeric column is named like an id, and has whole numbers that repeat."""
    is_state = len(observation_names) == 1 and bool(_STATE_NAME.fullmatch(min(observation_names)))
    if cells.shape[1] > 1 or not (is_state or _ID_LABEL.fullmatch(label)):
        return False
    values = np.unique(cells[~np.isnan(cells)])
    has_enough = len(values) > (MAX_NUMERIC_STATES if is_state else 0)
    return has_enough and not (values.astype(np.float64) % 1).any() and _are_few(len(values), len(cells))


def list_categories(cells: np.ndarray, label: str, is_declared: bool) -> list[Value]:
    """Return the values of a categorical column, or raise ``ValueError`` if it has too many to learn from."""
    values = list_values(cells.ravel().tolist())
    if len(values) > MAX_DECLARED_CATEGORIES or not (is_declared or _are_few(len(values), len(cells))):
        remedy = "" if len(values) > MAX_DECLARED_CATEGORIES else ", or list it under 'categories' in columns="
        raise ValueError(
            f"The column '{label}' has {len(values)} distinct values in {len(cells)} rows, such as "
            f"{format_values(values[:2])}. Free text and unique ids are no categories. Omit the column, merge its "
            f"rare values{remedy}."
        )
    if (
        not is_declared
        and not is_text(sample := get_sample(cells[np.not_equal(cells, None)]))
        and sample.dtype == object
    ):
        raise ValueError(
            f"The column '{label}' has numbers in some files and text in others. Correct it, or list it under "
            "'categories' in columns=."
        )
    return values


def _are_few(value_count: int, row_count: int) -> bool:
    return value_count <= min(max(MAX_UNIQUE_CATEGORIES, row_count / 2), MAX_INFERRED_CATEGORIES)
