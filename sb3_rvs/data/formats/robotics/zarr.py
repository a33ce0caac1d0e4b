"""Reader for Diffusion Policy's zarr stores: concatenated episodes under ``data``, and ``meta/episode_ends``."""

import json
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_rvs.common.extras import import_optional
from sb3_rvs.common.trees import take_rows
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.demonstrations import Demonstration, Keys, from_demonstrations, is_low_dimensional
from sb3_rvs.data.formats.robotics.cameras import CameraReader
from sb3_rvs.data.storage import memory
from sb3_rvs.data.validation import as_column, check_row_counts, wrap_read_errors

if TYPE_CHECKING:
    import zarr
    from zarr.abc.store import Store

_ENDS_PATH = "meta/episode_ends"
_METADATA_FILE = r"/(?:\.zarray|zarr\.json)"
# A store declares its codecs, which can include pickle. These codecs only compress, checksum or rearrange numbers.
_SAFE_CODEC = re.compile(
    r"(numcodecs\.)?(adler32|astype|bitround|blosc|bytes|bz2|crc32c?|delta|fixedscaleoffset|fletcher32|gzip|lz4|lzma"
    r"|packbits|quantize|sharding_indexed|shuffle|transpose|zlib|zstd)|imagecodecs_(jpeg|jpeg2k|jpegxl|png)"
)


def is_zarr(path: Path) -> bool:
    if path.is_file():
        return path.suffix.lower() == ".zip"
    return path.suffix == ".zarr" or any((path / name).exists() for name in (".zgroup", "zarr.json", _ENDS_PATH))


def read_zarr(
    path: Path, cameras: CameraReader, observation_keys: Keys = None, allow_missing_chunks: bool = False
) -> OfflineDataset:
    """Read the store ``path``, which is a directory or a zip file.

    :param allow_missing_chunks: Read a missing chunk as the array's fill value instead of raising ``ValueError``.
    """
    with wrap_read_errors(path):
        root, files = _list_files(path)
    storage = import_optional("zarr", "zarr", f"Reading {path}").storage
    store = storage.LocalStore(path, read_only=True) if path.is_dir() else storage.ZipStore(path, mode="r")
    with wrap_read_errors(path), store:

        def open_checked(name: str) -> zarr.Array:
            array = _open_array(store, root, name)
            if not (_may_be_image(array) or cameras.should_resize(array)):
                memory.check_available_space(memory.get_byte_count(array))
            if not allow_missing_chunks:
                _check_chunks(array, name, files)
            return array

        names = sorted(match[1] for file in files if (match := re.fullmatch(f"data/([^/]+){_METADATA_FILE}", file)))
        if "action" not in names:
            raise ValueError(f"It has no 'data/action'. Under 'data' it has: {', '.join(names) or 'nothing'}.")
        names.remove("action")
        uses_all_cameras = cameras.is_enabled and observation_keys is None
        camera_names = [name for name in names if uses_all_cameras and _is_camera(path, root, f"data/{name}")]
        keys = cameras.select_keys(observation_keys, names, ["state"] if "state" in names else [], camera_names)
        observations = {key: _load_observations(open_checked(f"data/{key}"), key, cameras) for key in keys}
        actions = memory.copy_array(open_checked("data/action"))
        ends = as_column(open_checked(_ENDS_PATH)[...], _ENDS_PATH)
        boundaries = np.append(0, ends).astype(np.int64)
        if (is_invalid := (np.diff(boundaries) < 0) | (boundaries[1:] != ends)).any():
            index = is_invalid.argmax()
            raise ValueError(f"'{_ENDS_PATH}' must be nondecreasing integers, but entry {index} is {ends[index]}.")
        row_count = int(boundaries[-1])
        check_row_counts({"data": observations | {"action": actions}}, row_count, f"'{_ENDS_PATH}' ends at {row_count}")
        return from_demonstrations(
            Demonstration(f"episode {index}", take_rows(observations, slice(start, end)), actions[start:end])
            for index, (start, end) in enumerate(pairwise(boundaries))
        )


def _list_files(path: Path) -> tuple[str, set[str]]:
    """Return the store's root, which may be a directory inside a zip file, and the file paths relative to it."""
    if path.is_dir():
        walk = os.walk(path, followlinks=True)
        files = [(Path(parent) / name).relative_to(path).as_posix() for parent, _, names in walk for name in names]
    else:
        with zipfile.ZipFile(path) as archive:
            files = archive.namelist()
    roots = {match[1] for file in files if (match := re.fullmatch(f"(.*/|){_ENDS_PATH}{_METADATA_FILE}", file))}
    if not roots:
        raise ValueError(f"It is not a Diffusion Policy zarr store: it has no '{_ENDS_PATH}'.")
    if len(roots) > 1:
        raise ValueError(f"It contains several zarr stores ({', '.join(sorted(roots))}). Extract it, and load one.")
    (root,) = roots
    return root, {file.removeprefix(root) for file in files if file.startswith(root)}


def _open_array(store: Store, root: str, name: str) -> zarr.Array:
    """Open the array ``name`` if its codecs are safe. Other arrays stay closed, as their codecs may be missing."""
    import zarr

    try:
        array = zarr.open_array(store, path=root + name, mode="r")
    except (TypeError, ValueError) as error:
        raise ValueError(f"'{name}' is corrupted, or is not a numeric array with a known codec ({error}).") from error
    for codec in _iter_codecs(array.metadata.to_dict()):
        if not _SAFE_CODEC.fullmatch(codec):
            raise ValueError(f"'{name}' is stored with the unsupported codec '{codec}'. Pickles are never loaded.")
    if not array.shape:
        raise ValueError(f"'{name}' must have one row per step, but is a single value.")
    return array


def _iter_codecs(metadata: dict[str, Any]) -> Iterator[str]:
    for key in ("compressor", "filters", "codecs", "index_codecs"):
        entry = metadata.get(key) or ()
        for codec in [entry] if isinstance(entry, dict) else entry:
            yield codec.get("id") or codec["name"]
            yield from _iter_codecs(codec.get("configuration", {}))


def _check_chunks(array: zarr.Array, name: str, files: set[str]) -> None:
    grid = [-(-size // chunk) for size, chunk in zip(array.shape, array.shards or array.chunks, strict=True)]
    expected = (f"{name}/{array.metadata.encode_chunk_key(index)}" for index in np.ndindex(*grid))
    if missing := next((file for file in expected if file not in files), None):
        raise ValueError(
            f"The chunk '{missing}' is missing, so its rows would read as {array.fill_value}. Copy the store again. "
            "If its writer omitted chunks that contain only that value, as zarr 3 does, pass allow_missing_chunks=True."
        )


def _may_be_image(array: zarr.Array) -> bool:
    return array.ndim == 4 and array.shape[-1] == 3 and array.dtype.kind == "f"


def _is_camera(path: Path, root: str, name: str) -> bool:
    """Return whether the array ``name`` has the shape of color frames. It stays closed, as its codec may be missing."""
    directory = (path if path.is_dir() else zipfile.Path(path)) / f"{root}{name}"
    file = next(file for file in (directory / "zarr.json", directory / ".zarray") if file.exists())
    shape = json.loads(file.read_bytes()).get("shape", ())
    return len(shape) == 4 and 3 in (shape[1], shape[3]) and not is_low_dimensional(sorted(shape[1:])[1:])


def _load_observations(array: zarr.Array, key: str, cameras: CameraReader) -> np.ndarray | zarr.Array:
    """Load ``array`` unless it is large. Convert float images with integer values, such as PushT's, to uint8."""
    if _may_be_image(array):
        with suppress(_NotPixelsError):
            if cameras.is_enabled:
                return cameras.stack(key, chain.from_iterable(_iter_pixel_chunks(array)))
            pixels = memory.allocate_array(array.shape, np.dtype(np.uint8))
            for rows, chunk in zip(memory.iter_row_slices(array), _iter_pixel_chunks(array), strict=True):
                pixels[rows] = chunk
            return pixels
        memory.check_available_space(memory.get_byte_count(array))
        return array
    if cameras.should_resize(array):
        return cameras.resize(key, array)
    return memory.copy_array(array) if memory.get_byte_count(array) < memory.UNCHECKED_BYTES else array


class _NotPixelsError(Exception):
    """A float array has a value that is not an integer from 0 to 255."""


def _iter_pixel_chunks(array: zarr.Array) -> Iterator[np.ndarray]:
    for rows in memory.iter_row_slices(array):
        floats = np.asarray(array[rows])
        with np.errstate(invalid="ignore"):
            pixels = floats.astype(np.uint8)
        if not np.array_equal(pixels, floats):
            raise _NotPixelsError
        yield pixels
