"""The encoding of a table's observation columns, which may have categories and missing cells."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypedDict

import numpy as np
from gymnasium import spaces

from sb3_rvs.common.spaces import infer_observation_space
from sb3_rvs.common.trees import Tree
from sb3_rvs.data.columns import COLUMN_GROUPS_KEY, COLUMNS_KEY, ENCODING_KEY, Layout, Metadata, get_column_order
from sb3_rvs.data.columns.values import (
    Value,
    extend_values,
    find_codes,
    format_values,
    has_text,
    list_values,
    make_array,
)

#: The entries of an encoded observation. A dict of columns has its own keys instead of the first.
NUMBERS, CATEGORIES, MISSING = "numbers", "categories", "missing"
#: The decoded value of the reserved code.
UNKNOWN = "(unknown)"

#: The raw values of each column, with shape ``(row_count, width)``. A missing cell is NaN, or None among text.
type Cells = Mapping[str, np.ndarray]


class ImageColumn(TypedDict):
    """The name of a column of image paths, and the ``[height, width]`` at which they were read."""

    column: str
    size: list[int]


@dataclass(frozen=True)
class ObservationEncoding:
    """The conversion between raw columns and observations.

    Without categories and missing cells, an observation is the concatenated columns. Otherwise it is a dict of the
    numeric columns, one code per categorical column, and one indicator per numeric column that has missing cells.

    :param groups: The layout of the raw columns for each key of the observation.
    :param is_flat: Whether the columns were given as one list, so that ``groups`` has only the key ``NUMBERS``.
    :param categories: The values of each categorical column. The code after the last one is for ``aliases``.
    :param fill_values: For each numeric column with missing cells, the numbers that replace such a cell.
    :param aliases: The values from later tables that have a column's reserved code.
    :param images: The source of each image entry. These are not in ``groups``, and are never encoded.
    """

    groups: Mapping[str, Layout]
    is_flat: bool
    categories: Mapping[str, list[Value]] = field(default_factory=dict)
    fill_values: Mapping[str, list[float]] = field(default_factory=dict)
    aliases: Mapping[str, list[Value]] = field(default_factory=dict, compare=False)
    images: Mapping[str, ImageColumn] = field(default_factory=dict, compare=False)

    @classmethod
    def from_metadata(cls, metadata: Metadata) -> Self | None:
        """Return the encoding in a dataset's ``metadata``, or None unless it names the columns of a flat dict."""
        layout, stored = metadata.get(COLUMNS_KEY), metadata.get(ENCODING_KEY) or {}
        groups = metadata.get(COLUMN_GROUPS_KEY) or {}
        if is_flat := bool(layout or (stored.get("images") and not groups)):
            groups = {NUMBERS: layout or {}}
        if not groups or any(isinstance(span, Mapping) for part in groups.values() for span in part.values()):
            return None
        return cls(groups, is_flat, **stored)

    def update_metadata(self, metadata: Metadata) -> dict[str, Tree]:
        """Return a copy of ``metadata`` that stores this encoding."""
        result = {k: x for k, x in metadata.items() if k not in (COLUMNS_KEY, COLUMN_GROUPS_KEY, ENCODING_KEY)}
        result |= {COLUMNS_KEY: self.groups[NUMBERS]} if self.is_flat else {COLUMN_GROUPS_KEY: self.groups}
        stored: Tree = {"categories": self.categories, "fill_values": self.fill_values, "aliases": self.aliases}
        if self.is_identity and not (self.images and self.is_flat):  # predict takes the observation space's values.
            return result
        return result | {ENCODING_KEY: stored | ({"images": self.images} if self.images else {})}

    @property
    def is_identity(self) -> bool:
        return not (self.categories or self.fill_values)

    @property
    def identity(self) -> ObservationEncoding:
        """The encoding that only concatenates the same columns."""
        return ObservationEncoding(self.groups, self.is_flat, images=self.images)

    @property
    def widths(self) -> dict[str, int]:
        """The number of values in a cell of each column, in the order of the columns."""
        return {n: part[n][1] - part[n][0] for part in self.groups.values() for n in get_column_order(part)}

    @property
    def entries(self) -> dict[str, list[str]]:
        """The columns in each entry of an encoded observation."""
        numeric = {k: [n for n in get_column_order(x) if n not in self.categories] for k, x in self.groups.items()}
        added = {CATEGORIES: sorted(self.categories), MISSING: sorted(self.fill_values)}
        return {key: names for part in (numeric, added) for key, names in part.items() if names}

    def get_codes(self, name: str) -> dict[Value, int]:
        """Return the code of each value of the categorical column ``name``, including its aliases."""
        values = self.categories[name]
        return {value: code for code, value in enumerate(values)} | dict.fromkeys(
            self.aliases.get(name, ()), len(values)
        )

    def extend(self, cells: Cells, categories: Mapping[str, Sequence[Value]]) -> Self:
        """Return an encoding that also covers ``cells``, and the given values of each column in ``categories``."""
        merged, fill_values = {}, {}
        for name, values in cells.items():
            if name in self.categories or name in categories:
                new = [*categories.get(name, ()), *list_values(values.ravel().tolist())]
                merged[name] = extend_values(self.categories.get(name, []), new)
            elif name in self.fill_values:
                fill_values[name] = self.fill_values[name]
            elif (is_missing := _find_missing(values)).any():
                present = np.zeros_like(values) if is_missing.all() else values[~is_missing]
                fill_values[name] = np.median(present, axis=0).tolist()
        if (merged or fill_values) and (keys := self.groups.keys() & {CATEGORIES, MISSING}):
            raise ValueError(f"The observation key '{min(keys)}' is reserved for encoded columns. Rename it.")
        return replace(self, categories=merged, fill_values=fill_values, aliases={})

    def add_aliases(self, cells: Cells) -> Self:
        """Return an encoding that gives the new categories in ``cells`` the reserved code, with a warning."""
        aliases = dict(self.aliases)
        for name, values in self.categories.items():
            is_new = find_codes(cells[name], [*values, *aliases.get(name, ())]) < 0
            if new := list_values(cells[name][is_new].tolist()):
                warnings.warn(
                    f"The column '{name}' has {format_values(new)}, which the model's first dataset lacks. All such "
                    "values share one code, and predict accepts them only after the model has learned from them.",
                    stacklevel=1,
                )
                aliases[name] = [*aliases.get(name, ()), *new]
        return replace(self, aliases=aliases)

    def encode(self, cells: Cells) -> Tree:
        """Return a batch of observations, or raise ``ValueError`` for a cell that this encoding cannot represent."""
        observations = {}
        for key, names in self.entries.items():
            if key in self.groups:
                parts = [self._encode_numbers(name, cells[name]) for name in names]
            elif key == CATEGORIES:
                parts = [self._encode_categories(name, cells[name]) for name in names]
            else:
                parts = [_find_missing(cells[name])[:, None].astype(np.int8) for name in names]
            observations[key] = np.hstack(parts)
        return observations[NUMBERS] if self.is_flat and self.is_identity and not self.images else observations

    def _encode_numbers(self, name: str, values: np.ndarray) -> np.ndarray:
        if values.dtype.hasobject:
            if has_text(distinct := list_values(values.ravel().tolist())):
                raise ValueError(
                    f"The column '{name}' has text ({format_values(distinct, 3)}), but the model, the environment or "
                    "the declared space takes a number there. Replace the text with numbers, or omit env=."
                )
            values = values.astype(np.float64)
        if not (is_missing := _find_missing(values)).any():
            return values
        if name not in self.fill_values:
            raise ValueError(
                f"The column '{name}' is empty in row {is_missing.argmax()} ({is_missing.sum()} such rows). Only a "
                "model that was created without env=, from a table with empty cells in that column, takes them. "
                "Fill them in."
            )
        return np.where(is_missing[:, None], np.array(self.fill_values[name], values.dtype), values)

    def _encode_categories(self, name: str, cells: np.ndarray) -> np.ndarray:
        values = self.categories[name]
        return find_categories(name, cells, [*values, *self.aliases.get(name, ())]).clip(max=len(values))

    def decode(self, observations: Tree) -> dict[str, np.ndarray]:
        """Return the raw columns of a batch of ``observations``."""
        entries = observations if isinstance(observations, Mapping) else {NUMBERS: observations}
        cells: dict[str, np.ndarray] = {}
        widths = self.widths
        for key, names in self.entries.items():
            rows = np.reshape(entries[key], (len(entries[key]), -1))
            if key in self.groups:
                cells |= zip(names, np.hsplit(rows, np.cumsum([widths[n] for n in names])[:-1]), strict=True)
                continue
            for name, column in zip(names, rows.T.astype(np.int64)[:, :, None], strict=True):
                if key == MISSING:
                    cells[name] = np.where(column, np.nan, cells[name])
                elif (column < len(values := self.categories[name])).all():
                    cells[name] = make_array(values)[column]
                else:
                    cells[name] = np.array([*values, UNKNOWN], object)[column]
        return {name: cells[name] for name in widths}

    def make_space(self, observations: Tree) -> spaces.Space:
        """Return the space of the encoded ``observations``."""
        space = infer_observation_space(observations)
        if isinstance(space, spaces.Dict) and self.categories:
            space[CATEGORIES] = spaces.MultiDiscrete([len(self.categories[n]) + 1 for n in sorted(self.categories)])
        if isinstance(space, spaces.Dict) and self.fill_values:
            space[MISSING] = spaces.MultiBinary(len(self.fill_values))
        return space


def _find_missing(values: np.ndarray) -> np.ndarray:
    """Return a mask of the rows whose cell is missing."""
    if values.dtype.kind in "biu":
        return np.zeros(len(values), dtype=bool)
    return np.isnan(values.astype(np.float64, copy=False)).all(axis=1)


def find_categories(name: str, cells: np.ndarray, values: Sequence[Value]) -> np.ndarray:
    """Return the index in ``values`` of each cell of the column ``name``, or raise ``ValueError`` if one has none."""
    indices = find_codes(cells, values)
    if new := list_values(cells[indices < 0].tolist()):
        raise ValueError(
            f"The column '{name}' has {format_values(new)}, which the model's data lacks. Use one of "
            f"{format_values(values)}, or train on data that includes it."
        )
    return indices
