"""Interpretation of the text in a table: column names, numbers and markers of missing values."""

import re

BOOLEAN_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0, "on": 1, "off": 0}
#: The markers of a missing value in a column of numbers, in lowercase.
MISSING_WORDS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-", "?"})
#: The character that stands for bytes that could not be decoded.
REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_SPACES = "'\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE} "
_MINUS = str.maketrans({"\N{MINUS SIGN}": "-"})
# The thousands separators for each decimal mark.
_THOUSANDS_SEPARATORS = {".": "," + _SPACES, ",": "." + _SPACES}
_GROUPED = {
    mark: re.compile(rf"^[-+]?[1-9]\d?\d?([{chars}]\d{{3}})+\b") for mark, chars in _THOUSANDS_SEPARATORS.items()
}
_NUMBER = {mark: re.compile(rf"[-+]?(\d+[{mark}]?\d*|[{mark}]\d+)(e[-+]?\d+)?") for mark in _THOUSANDS_SEPARATORS}


def normalize_column_name(name: object) -> str:
    """Return ``name`` in lowercase, with underscores as separators, and without NumPy's header prefix ``#``.

    The minus sign in a name such as ``allowed_-1`` is kept.
    """
    text = str(name).strip().lstrip("#").strip().casefold()
    return re.sub(r"(?:[\s_]|(?<!_)-|-(?!\d))+", "_", text)


def parse_number(text: str, decimal: str | None) -> float | None:
    """Return the number in ``text``, or None. Thousands separators are accepted only if ``decimal`` is given."""
    text = text.strip().casefold().translate(_MINUS)
    if decimal:
        text = _GROUPED[decimal].sub(lambda digits: re.sub(r"[^-\d]", "", digits[0]), text)
    if not _NUMBER[decimal or "."].fullmatch(text):
        return BOOLEAN_WORDS.get(text)
    return int(text) if text.lstrip("+-").isdigit() and len(text) < 19 else float(text.replace(",", "."))
