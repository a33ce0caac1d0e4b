"""Allocation of large arrays: in memory or, for a cache and for camera frames, in memory-mapped temporary files."""

import errno
import io
import math
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil

# Large arrays are processed in chunks of about this many bytes, which avoids a second copy.
CHUNK_BYTES = 1 << 21
# Smaller allocations are not checked, and a GrowableArray checks the free space at this interval.
UNCHECKED_BYTES = 1 << 25
OUT_OF_MEMORY_HINT = (
    "Train from the disk: load_dataset(source, cache='new_directory'), or sb3-rvs inspect SOURCE --cache DIR."
)

_memmap_directory: ContextVar[Path | None] = ContextVar("memmap_directory", default=None)


@contextmanager
def use_memmap_directory(directory: Path | None) -> Iterator[None]:
    """Back large arrays with temporary files in ``directory``. This has no effect if it is None or read-only."""
    with _memmap_directory.set(directory if directory and os.access(directory, os.W_OK) else _memmap_directory.get()):
        yield


def find_frame_directory(row_shape: tuple[int, ...], dtype: np.dtype) -> Path | None:
    """Return the temporary directory if these rows are images and it has more free space than the memory has."""
    if dtype != np.uint8 or len(row_shape) != 3:
        return None
    # On many Linux systems, /tmp is in memory and /var/tmp is on a disk.
    directory = "/var/tmp" if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()
    return Path(directory) if shutil.disk_usage(directory).free > get_available_memory() else None


def release_pages(array: np.ndarray) -> None:
    """Remove a memory-mapped array's pages from the process's resident memory. Its values remain in its file."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    is_shared = isinstance(array, np.memmap) and array.mode != "c"  # Copy-on-write pages exist only in memory.
    if is_shared and isinstance(array.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        array.base.madvise(mmap.MADV_DONTNEED)


def get_available_memory() -> int:
    """Return the number of bytes that this process can still allocate, within its container's limit."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # psutil ignores cgroup limits.
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return free


def check_available_space(n_bytes: int) -> None:
    """Raise ``ValueError`` if ``n_bytes`` exceeds the free memory, or the free disk space when a cache is in use."""
    if n_bytes < UNCHECKED_BYTES:
        return
    requirement = f"The data needs another {n_bytes / 1e9:.3g} GB"
    if (directory := _memmap_directory.get()) is not None:
        if n_bytes > (free := shutil.disk_usage(directory).free):
            raise ValueError(
                f"{requirement}, but the cache's disk has {free / 1e9:.3g} GB free, in {directory}. "
                "Choose another disk with cache=."
            )
        return
    if n_bytes > (free := get_available_memory()):
        raise ValueError(f"{requirement} of memory, but {free / 1e9:.3g} GB is free. {OUT_OF_MEMORY_HINT}")
    try:
        np.empty(n_bytes, np.uint8)  # This reserves address space without writing to it.
    except MemoryError as error:
        cause = f"{requirement} of memory, which exceeds this process's limit."
        raise ValueError(f"{cause} {OUT_OF_MEMORY_HINT}") from error


@contextmanager
def wrap_disk_full_errors(directory: Path | None) -> Iterator[None]:
    """Raise ``ValueError`` with a remedy if a write into ``directory`` exceeds the free space, a quota or a limit."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise ValueError(
            f"The data does not fit on the cache's disk, in {directory} ({error.strerror}). "
            "Choose another disk with cache=, or free some space: building a cache needs twice the size of the data."
        ) from error


def reserve_disk_space(file: IO[bytes], n_bytes: int) -> None:
    """Allocate the blocks of an empty file. On a full disk, writing to a memory-mapped sparse file causes SIGBUS."""
    try:
        os.posix_fallocate(file.fileno(), 0, n_bytes)
    except (AttributeError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
        for start in range(0, n_bytes, CHUNK_BYTES):  # The platform or the file system lacks posix_fallocate.
            file.write(bytes(min(CHUNK_BYTES, n_bytes - start)))
        file.seek(0)


def get_byte_count(array: Any) -> int:
    """Return the size in bytes of a NumPy array or an on-disk array, without reading it."""
    return math.prod(array.shape) * array.dtype.itemsize


def iter_row_slices(array: Any) -> Iterator[slice]:
    """Yield row slices of about ``CHUNK_BYTES`` that cover ``array``, aligned to its storage chunks if it has any."""
    n_rows, chunk_rows = array.shape[0], (getattr(array, "chunks", None) or (1,))[0]
    step = chunk_rows * max(1, CHUNK_BYTES * n_rows // max(get_byte_count(array) * chunk_rows, 1))
    return (slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step))


def iter_chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yield contiguous chunks of rows. Of a memory-mapped array, only the current chunk is resident."""
    for rows in iter_row_slices(array):
        yield np.ascontiguousarray(array[rows])
        release_pages(array)


def allocate_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an uninitialized array. If it is memory-mapped, its disk space is reserved."""
    n_bytes, directory = math.prod(shape) * dtype.itemsize, _memmap_directory.get()
    if directory is None and n_bytes > UNCHECKED_BYTES:
        directory = find_frame_directory(shape[1:], dtype)
    with use_memmap_directory(directory):
        check_available_space(n_bytes)
    if directory is None or not n_bytes:
        return np.empty(shape, dtype)
    with wrap_disk_full_errors(directory), tempfile.TemporaryFile(dir=directory) as file:
        reserve_disk_space(file, n_bytes)
        return np.memmap(file, dtype, "r+", shape=shape)


def copy_array(source: Any, spare_rows: int = 0) -> np.ndarray:
    """Copy a NumPy array or an on-disk array. :func:`insert_rows` can grow the copy in place by ``spare_rows``."""
    n_rows = source.shape[0]
    copy = allocate_array((n_rows + spare_rows, *source.shape[1:]), source.dtype)
    for rows in iter_row_slices(source):
        copy[rows] = source[rows]
    return np.asarray(copy)[:n_rows]


def insert_rows(rows: np.ndarray, positions: np.ndarray, values: np.ndarray, in_place: bool) -> np.ndarray:
    """Insert ``values`` into ``rows`` like ``np.insert`` along the first axis. ``positions`` must be ascending.

    :param in_place: Whether ``rows`` comes from :func:`copy_array` and may be overwritten.
    """
    shape, dtype = (len(rows) + len(values), *rows.shape[1:]), np.result_type(rows, values)
    can_reuse = in_place and dtype == rows.dtype and rows.base is not None and len(np.asarray(rows.base)) >= shape[0]
    result = np.asarray(rows.base)[: shape[0]].reshape(shape) if can_reuse else allocate_array(shape, dtype)
    for chunk in reversed(list(iter_row_slices(rows))):
        sources = np.arange(chunk.start, chunk.stop)
        result[sources + np.searchsorted(positions, sources, "right")] = rows[chunk].copy()
    result[positions + np.arange(len(values))] = values
    return result


def gather_rows(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return ``array[indices]``. Images that exceed ``UNCHECKED_BYTES`` are copied in chunks to a temporary file."""
    if (row_bytes := array[:1].nbytes) * len(indices) <= UNCHECKED_BYTES:
        result = array[indices]
        release_pages(array)
        return result
    rows = GrowableArray(array, len(indices))
    for start in range(0, len(indices), step := max(1, CHUNK_BYTES // row_bytes)):
        rows.append(array[indices[start : start + step]], "rows")
        release_pages(array)
    return rows.finish()


def compute_in_chunks(function: Callable[[np.ndarray], np.ndarray], count: int, dtype: np.dtype | type) -> np.ndarray:
    """Compute the elementwise ``function(np.arange(count))`` in chunks, which keeps temporary arrays small."""
    result = np.empty(count, dtype)
    for start in range(0, count, step := CHUNK_BYTES // 32):
        result[start : start + step] = function(np.arange(start, min(start + step, count)))
    return result


class GrowableArray:
    """An array to which rows can be appended. Concatenating a list of arrays would need twice the memory.

    Images move to a temporary file when they exceed ``UNCHECKED_BYTES``.

    :param expected_rows: The initial capacity. Growing beyond it may fragment the process's memory.
    """

    def __init__(self, first: np.ndarray, expected_rows: int = 0) -> None:
        self._reset(first.dtype, first.shape[1:], expected_rows * first[:1].nbytes)

    def _reset(self, dtype: np.dtype, row_shape: tuple[int, ...], n_bytes: int = 0) -> None:
        self._dtype, self._row_shape, self._n_rows, self._checked_bytes = dtype, row_shape, 0, UNCHECKED_BYTES
        self._directory = _memmap_directory.get()
        if self._directory is None and n_bytes > UNCHECKED_BYTES:
            self._directory = find_frame_directory(row_shape, dtype)
        self._file = self._open_file() if self._directory else io.BytesIO(bytes(n_bytes))

    def _open_file(self) -> IO[bytes]:
        with wrap_disk_full_errors(self._directory):  # The file is unbuffered, so closing it cannot fail.
            return tempfile.TemporaryFile(buffering=0, dir=self._directory)

    def _check_growth(self) -> None:
        """Move images from memory to a file, and check that there is space for the next rows."""
        if isinstance(buffer := self._file, io.BytesIO):
            self._directory = find_frame_directory(self._row_shape, self._dtype)
            if self._directory:
                self._file = self._open_file()
                self._write(buffer.getbuffer()[: buffer.tell()])
        with use_memmap_directory(self._directory):
            check_available_space(2 * UNCHECKED_BYTES)
        self._checked_bytes = self._file.tell() + UNCHECKED_BYTES

    def _write(self, content: memoryview) -> None:
        with wrap_disk_full_errors(self._directory) if self._directory else nullcontext():
            while content:  # An unbuffered write may be partial.
                content = content[self._file.write(content) :]

    def append(self, rows: np.ndarray, name: str) -> None:
        if rows.shape[1:] != self._row_shape:
            raise ValueError(f"'{name}' differs in shape between episodes: {self._row_shape} and {rows.shape[1:]}.")
        if rows.dtype != self._dtype and (promoted := np.result_type(self._dtype, rows)) != self._dtype:
            previous_rows = self.finish()
            self._reset(promoted, self._row_shape)
            self.append(previous_rows, name)
        for chunk in [rows] if rows.nbytes <= CHUNK_BYTES else iter_chunks(rows):
            self._write(np.ascontiguousarray(chunk, self._dtype).reshape(-1).view(np.uint8).data)
            if self._file.tell() > self._checked_bytes:
                self._check_growth()
        self._n_rows += len(rows)

    def finish(self) -> np.ndarray:
        shape = self._n_rows, *self._row_shape
        if isinstance(self._file, io.BytesIO):
            self._file.truncate()
            return np.frombuffer(self._file.getbuffer(), self._dtype).reshape(shape)
        with self._file as file:
            return np.memmap(file, self._dtype, "r+", shape=shape)
