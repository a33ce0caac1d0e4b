"""A dataset cache of memory-mapped .npy files, for datasets that do not fit in memory."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from sb3_rvs.common.files import write_atomically
from sb3_rvs.common.json_codec import decode, encode
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.storage import memory
from sb3_rvs.data.storage.checksums import verify_file_checksums, write_file_checksums
from sb3_rvs.data.storage.minari_writer import FORMAT_VERSION, check_version
from sb3_rvs.data.validation import wrap_read_errors

INDEX_NAME, EXTRAS_NAME = "sb3_rvs_cache.json", "extras.npy"
ALIGNMENT = 16
MAX_HEADER_BYTES = 1024


def is_cache(directory: Path) -> bool:
    return (directory / INDEX_NAME).is_file()


def open_or_build_cache(
    read: Callable[[], OfflineDataset],
    directory: Path,
    get_origin: Callable[[Sequence[str]], str | None],
    time_limit: int | None,
) -> OfflineDataset:
    """Open the cache in ``directory``. If it does not exist, first build it from ``read()``.

    :param get_origin: Returns a fingerprint of the source, its options and its ``linked_files``. It detects staleness.
    """
    if not is_cache(directory):
        if directory.is_mount() or (directory.exists() and (directory.is_file() or any(directory.iterdir()))):
            raise ValueError(f"{directory} already exists and is not a cache. Choose a new path, or one inside it.")
        with memory.wrap_disk_full_errors(directory.parent):
            directory.parent.mkdir(parents=True, exist_ok=True)
        with memory.use_memmap_directory(directory.parent), memory.wrap_disk_full_errors(directory.parent):
            dataset = read()
            try:
                index = json.loads(_write_cache(dataset, directory, get_origin(dataset.linked_files), time_limit))
                return _open_cache(directory, index, time_limit)
            except OSError:
                if not is_cache(directory):  # Otherwise, a parallel process has just built the cache.
                    raise
    index = _read_index(directory)
    if index["origin"] is None or index["origin"] != get_origin(index["linked_files"]):
        raise ValueError(
            f"The cache {directory} may be stale: its source or options have changed, or its source is not a file. "
            "Delete it or choose a new directory. To use it anyway, pass it as the source."
        )
    return _open_cache(directory, index, time_limit)


def read_cache(directory: Path, time_limit: int | None) -> OfflineDataset:
    """Open the cache in ``directory`` without its source. ``time_limit`` defaults to the value it was built with."""
    index = _read_index(directory)
    time_limit = time_limit or index["time_limit"]
    dataset = _open_cache(directory, index, time_limit)
    dataset.metadata |= {"time_limit": time_limit} if time_limit else {}
    return dataset


def _read_index(directory: Path) -> dict[str, Any]:
    """Read the index file, and verify the checksums of all files in ``directory``."""
    with wrap_read_errors(directory / INDEX_NAME):
        index = json.loads((directory / INDEX_NAME).read_bytes())
        check_version(index["format_version"])
        index.setdefault("linked_files", [])
        index = {name: index[name] for name in ("origin", "linked_files", "time_limit", "needs_time_limit", "fields")}
    with wrap_read_errors(directory):
        verify_file_checksums(directory)
    return index


def _write_cache(dataset: OfflineDataset, directory: Path, origin: str | None, time_limit: int | None) -> str:
    """Write one file per array of ``dataset`` and one for all ``episode_extras``. Return the index as JSON."""
    extras, byte_count = memory.GrowableArray(np.empty(0, np.uint8)), 0

    def save_to_file(array: np.ndarray) -> dict[str, object]:
        name = f"{len(list(temporary_path.iterdir()))}.npy"
        _save_array(temporary_path / name, array)
        return {":file:": name}

    def append_to_extras(array: np.ndarray) -> dict[str, object]:
        nonlocal byte_count
        if array.dtype.hasobject:
            return {":objects:": encode(array.tolist(), append_to_extras)}
        data = array.tobytes()
        data += bytes(-len(data) % ALIGNMENT)
        extras.append(np.frombuffer(data, np.uint8), EXTRAS_NAME)
        byte_count += len(data)
        return {":extra:": [byte_count - len(data), array.dtype.str, array.shape]}

    with write_atomically(directory) as temporary_path:
        temporary_path.mkdir()
        values = {field.name: getattr(dataset, field.name) for field in dataclasses.fields(dataset)}
        fields = {"episode_extras": encode(values.pop("episode_extras"), append_to_extras)}
        fields |= {name: encode(value, save_to_file) for name, value in values.items() if name != "cache"}
        append_to_extras(np.zeros(1))  # An empty file cannot be memory-mapped.
        _save_array(temporary_path / EXTRAS_NAME, extras.finish())
        index: dict[str, object] = {"format_version": FORMAT_VERSION, "origin": origin, "fields": fields}
        index |= {"time_limit": time_limit, "needs_time_limit": dataset.needs_time_limit}
        index |= {"linked_files": dataset.linked_files}
        (temporary_path / INDEX_NAME).write_text(text := json.dumps(index))
        write_file_checksums(temporary_path)
    return text


def _save_array(path: Path, array: np.ndarray) -> None:
    """Write an .npy file into reserved space, because ``np.save`` reports a full disk without an ``errno``."""
    memory.check_available_space(memory.get_byte_count(array))
    with path.open("wb") as file:
        memory.reserve_disk_space(file, memory.get_byte_count(array) + MAX_HEADER_BYTES)
        if array.nbytes <= memory.CHUNK_BYTES:
            np.save(file, array)
        else:
            header = {"descr": npy.dtype_to_descr(array.dtype), "fortran_order": False, "shape": array.shape}
            npy.write_array_header_1_0(file, header)
            for chunk in memory.iter_chunks(array):
                file.write(chunk.data)
        file.truncate()


def _open_cache(directory: Path, index: dict[str, Any], time_limit: int | None) -> OfflineDataset:
    """Memory-map the files in ``directory`` as a read-only dataset."""
    if index["needs_time_limit"] and index["time_limit"] != time_limit:
        raise ValueError(
            f"The log in the cache {directory} has no timeout flags and was split with the time limit "
            f"{index['time_limit']}, not {time_limit}. Build a new cache with this env or time_limit."
        )

    def load_memmap(name: str) -> np.ndarray:
        return np.asarray(np.load(directory / Path(name).name, mmap_mode="r"))

    def decode_array(value: dict) -> object:
        match value:
            case {":file:": name}:
                return load_memmap(name)
            case {":extra:": [start, dtype, shape]}:
                return np.frombuffer(extras, dtype, int(np.prod(shape)), start).reshape(shape)
            case {":objects:": items}:
                return np.array(items, object)
        return value

    with wrap_read_errors(directory / INDEX_NAME):
        extras = load_memmap(EXTRAS_NAME)
        return OfflineDataset(**decode(index["fields"], decode_array), cache=directory)
