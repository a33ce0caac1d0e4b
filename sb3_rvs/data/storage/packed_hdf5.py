"""The packed layout: one hdf5 array per field for all episodes. Minari's layout has one per field and episode."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sb3_rvs.common.trees import Tree, iter_leaves, nest_paths, tree_map
from sb3_rvs.data.storage.memory import copy_array, iter_row_slices, release_pages
from sb3_rvs.data.storage.minari_hdf5 import FILE_NAME, create_preallocated_file, estimate_bytes, iter_paths

if TYPE_CHECKING:
    import h5py

#: The value of ``data_format`` in metadata.json. Minari does not know it, and so never appends to the file.
PACKED_FORMAT = "sb3_rvs_packed"
_STEP_FIELDS = ("actions", "rewards", "terminations", "truncations")
_FLAG_FIELDS = ("final_observation_missing", "episode_partial", "episode_end_unknown")
_ARRAY_FIELDS = ("observations", *_STEP_FIELDS, "episode_lengths", *_FLAG_FIELDS)


def write_packed_fields(directory: Path, fields: Mapping[str, Tree]) -> None:
    """Write the arrays and the ``episode_extras`` among the ``fields`` of an ``OfflineDataset``, in chunks."""
    arrays = {path: array for name in _ARRAY_FIELDS for path, array in iter_leaves(fields[name], name)}
    for index, column in enumerate(_pack_extras(fields["episode_extras"])):
        arrays |= {f"extras/{index}/{name}": array for name, array in column.items()}
    with create_preallocated_file(directory, sum(estimate_bytes(*entry) for entry in arrays.items())) as file:
        for path, array in arrays.items():
            stored = file.create_dataset(path, array.shape, array.dtype)
            for rows in iter_row_slices(array):
                stored[rows] = array[rows]
                release_pages(array)


def read_packed_fields(directory: Path) -> dict[str, Tree]:
    """Return the fields that :func:`write_packed_fields` wrote."""
    import h5py

    with h5py.File(directory / FILE_NAME, "r") as file:
        fields = {name: tree_map(copy_array, file[name]) for name in _ARRAY_FIELDS}
        _check_row_counts(fields)
        extras: list[dict[str, Tree]] = [{} for _ in fields["episode_lengths"]]
        for column in file.get("extras", {}).values():
            path = column["path"][0].decode()
            for index, value in zip(column["episodes"][()].tolist(), _unpack_values(column), strict=True):
                extras[index][path] = value
    return fields | {"episode_extras": [nest_paths(entry) for entry in extras]}


def _check_row_counts(fields: Mapping[str, Tree]) -> None:
    episode_count, step_count = len(fields["episode_lengths"]), int(fields["episode_lengths"].sum())
    expected = dict.fromkeys(_STEP_FIELDS, step_count) | dict.fromkeys(_FLAG_FIELDS, episode_count)
    for name, row_count in (expected | {"observations": step_count + episode_count}).items():
        for path, array in iter_leaves(fields[name], name):
            if len(array) != row_count:
                raise ValueError(f"'{path}' has {len(array)} rows, but 'episode_lengths' requires {row_count}.")


def _pack_extras(episode_extras: Sequence[Mapping[str, Tree]]) -> Iterator[dict[str, np.ndarray]]:
    """Yield one column for each group of leaves that have the same path, dtype and row shape.

    A column has its ``path``, the indices of its ``episodes``, and their concatenated ``values`` or UTF-8 ``text``.
    It also has each episode's number of rows in ``row_counts``, unless the leaves are scalars.
    """
    groups: dict[tuple, dict[int, np.ndarray]] = defaultdict(dict)
    for index, extras in enumerate(episode_extras):
        for path, array in _iter_extra_arrays(extras):
            dtype = array.dtype.kind if array.dtype.kind in "SU" else array.dtype.str
            groups[path, dtype, array.ndim, array.shape[1:]][index] = array
    for (path, _, ndim, _), parts in groups.items():
        column = {"path": np.array([path.encode()]), "episodes": np.array(list(parts))}
        if ndim:
            column["row_counts"] = np.array([len(part) for part in parts.values()])
        values = np.concatenate(list(parts.values())) if ndim else np.array(list(parts.values()))
        if values.dtype.kind not in "biufcSU":
            raise ValueError(f"Cannot save '{path}', which has dtype {values.dtype}. Convert it to numbers or strings.")
        yield column | ({"text": np.strings.encode(values)} if values.dtype.kind == "U" else {"values": values})


def _iter_extra_arrays(extras: Mapping[str, Tree]) -> Iterator[tuple[str, np.ndarray]]:
    for name, tree in extras.items():
        if tree is not None:
            for path, leaf in iter_paths(tree, name) if name == "infos" else iter_leaves(tree, name):
                if leaf is not None:
                    array = np.asarray(leaf)
                    yield path, np.array(array.tolist()) if array.dtype.hasobject else array


def _unpack_values(column: h5py.Group) -> list[Tree]:
    """Return one scalar or array for each episode of ``column``."""
    values = np.strings.decode(copy_array(column["text"])) if "text" in column else copy_array(column["values"])
    if "row_counts" not in column:
        return values.tolist()
    ends = np.cumsum(column["row_counts"][()]).tolist()
    return [values[start:end] for start, end in zip([0, *ends], ends, strict=False)]
