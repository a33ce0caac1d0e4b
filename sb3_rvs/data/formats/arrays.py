"""Readers for mappings, npz files and hdf5 files of flat arrays with one row per step, as in D4RL."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.lib import format as npy

from sb3_rvs.common.extras import import_optional
from sb3_rvs.common.trees import Tree, iter_leaves, nest_paths
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.steps import SplitOn
from sb3_rvs.data.steps.fields import FIELD_NAMES
from sb3_rvs.data.steps.layouts import is_single_episode, read_episodes, read_log
from sb3_rvs.data.steps.names import ArrayKeys, rename_arrays
from sb3_rvs.data.storage.memory import check_available_space, copy_array, get_byte_count
from sb3_rvs.data.validation import wrap_read_errors

if TYPE_CHECKING:
    import h5py

# Each episode needs one more observation row. If the mean episode is shorter than this, that requires a second copy.
SHORT_EPISODE_LENGTH = 8


def is_hdf5(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() in (".h5", ".hdf5")


def is_npz(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".npz"


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Open ``path`` read-only, and add it to the message of any read error."""
    with wrap_read_errors(path), import_optional("h5py", "hdf5", f"Reading {path}").File(path, "r") as file:
        yield file


@contextmanager
def open_npz(path: Path) -> Iterator[dict[str, _NpzArray]]:
    """Yield the arrays in ``path`` without reading them, and add ``path`` to the message of any read error."""
    with wrap_read_errors(path), zipfile.ZipFile(path) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        yield {name: _NpzArray(name, archive.open(f"{name}.npy")) for name in names}


def read_mapping(
    arrays: Mapping[str, Tree], time_limit: int | None, split_on: SplitOn = "auto", keys: ArrayKeys = None
) -> OfflineDataset:
    return read_log(rename_arrays(arrays, keys), time_limit, split_on)


def read_hdf5(path: Path, time_limit: int | None, split_on: SplitOn = "auto", keys: ArrayKeys = None) -> OfflineDataset:
    with open_hdf5(path) as file:
        names: list[str] = []
        file.visit(names.append)
        arrays = {name: file[name] for name in names if hasattr(file[name], "shape")}
        return _read_arrays(rename_arrays(arrays, keys), time_limit, split_on)


def read_npz(path: Path, time_limit: int | None, split_on: SplitOn = "auto", keys: ArrayKeys = None) -> OfflineDataset:
    with open_npz(path) as arrays:
        if is_single_episode(steps := rename_arrays(arrays, keys)):
            return read_episodes([("its episode", steps)], time_limit, split_on)
        return _read_arrays(steps, time_limit, split_on)


def _read_arrays(steps: Mapping[str, Tree], time_limit: int | None, split_on: SplitOn) -> OfflineDataset:
    """Load the required arrays among the on-disk ``steps``, after checking that there is enough free space."""
    stored = {path[1:]: array for path, array in iter_leaves(steps)}
    fields = {name: name.split("/")[0] for name in stored}
    numeric = {name for name, array in stored.items() if array.shape and array.dtype.kind in "biuf"}
    check_available_space(sum(get_byte_count(stored[n]) for n in numeric if fields[n] in {*FIELD_NAMES, "infos"}))
    arrays = dict(stored)
    for name, array in stored.items():
        if name in numeric and fields[name] in FIELD_NAMES:
            spare_rows = array.shape[0] // SHORT_EPISODE_LENGTH if fields[name] == "observations" else 0
            arrays[name] = copy_array(array, spare_rows)
        elif name not in numeric and fields[name] in {*FIELD_NAMES, "discrete_action"}:
            arrays[name] = array[()]
    return read_log(nest_paths(arrays), time_limit, split_on, reuse_arrays=True)


class _NpzArray:
    """An array in an npz file whose rows are read on demand."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self._name, self._file = name, file
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self.shape, self._is_fortran_order, self.dtype = read_header(file)
        self._start = file.tell()
        self.chunks = (max(self.shape[0], 1),) if self._is_fortran_order else None

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        check_available_space(get_byte_count(self))
        return np.array(self[()], dtype)  # The bytes that were read are immutable.

    def __getitem__(self, rows: slice | tuple[()]) -> np.ndarray:
        if self.dtype.hasobject:
            raise ValueError(f"'{self._name}' has dtype object, and pickles are never loaded.")
        shape = (rows.stop - rows.start, *self.shape[1:]) if rows else self.shape
        row_bytes, byte_count = (math.prod(sizes) * self.dtype.itemsize for sizes in (shape[1:], shape))
        self._file.seek(self._start + (rows.start * row_bytes if rows else 0))
        if len(data := self._file.read(byte_count)) < byte_count:
            raise EOFError(f"'{self._name}' is truncated")
        return np.frombuffer(data, self.dtype).reshape(shape, order="F" if self._is_fortran_order else "C")
