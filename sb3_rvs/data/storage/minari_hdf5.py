"""Reading and writing the episodes in Minari's hdf5 file."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_rvs.common.trees import Tree, iter_leaves, nest_paths
from sb3_rvs.data.storage.checksums import compute_tree_checksum, make_corruption_error
from sb3_rvs.data.storage.memory import check_available_space, get_byte_count, release_pages

if TYPE_CHECKING:
    from h5py import File, Group, h5g, h5t

_ARRAYS = ("observations", "actions", "rewards", "terminations", "truncations")
# Each episode is read once. By default, HDF5's metadata cache would grow to hundreds of megabytes.
METADATA_CACHE_BYTES = 1 << 18
# Upper bounds on HDF5's overhead for each component of an entry's path, and for a file.
ENTRY_BYTES, FILE_BYTES = 1 << 10, 1 << 16
FILE_NAME = "main_data.hdf5"
_STRING_DTYPE = np.dtype(object, metadata={"vlen": str})


class _EpisodeReader:
    """A reader for one file. It uses h5py's low-level API, which takes a third of the time of the high-level one."""

    def __init__(self) -> None:
        import h5py

        self._h5py = h5py
        self._dtypes: list[tuple[h5t.TypeID, np.dtype, h5t.TypeID]] = []  # (file type, NumPy dtype, memory type)

    def read_tree(self, parent: h5g.GroupID, name: bytes) -> Tree:
        h5py = self._h5py
        node = h5py.h5o.open(parent, name)
        if isinstance(node, h5py.h5g.GroupID):
            return {key.decode(): self.read_tree(node, key) for key in node}
        file_type = node.get_type()
        if not (types := next((entry for entry in self._dtypes if entry[0].equal(file_type)), None)):
            self._dtypes.append(types := (file_type, node.dtype, h5py.h5t.py_create(node.dtype)))
        if types[1].kind not in "biuf" or not (shape := node.shape):
            return h5py.Dataset(node)[()]
        check_available_space(get_byte_count(array := np.empty(shape, types[1])))
        node.read(h5py.h5s.ALL, h5py.h5s.ALL, array, types[2])
        return array

    def read_attributes(self, group: h5g.GroupID) -> dict[str, Tree]:
        names: list[bytes] = []
        self._h5py.h5a.iterate(group, names.append)
        selected = [name.decode() for name in names if name == b"seed" or name.startswith(b"options")]
        attributes = nest_paths({name: self._h5py.Group(group).attrs[name] for name in selected})
        return attributes | ({"seed": int(attributes["seed"])} if "seed" in attributes else {})


class _EpisodeWriter:
    """A writer for one file. It uses h5py's low-level API for numbers, and the high-level one for all other values."""

    def __init__(self) -> None:
        import h5py

        self._h5py = h5py
        self._scalar_space = h5py.h5s.create(h5py.h5s.SCALAR)
        self._dataset_settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        self._dataset_settings.set_obj_track_times(False)
        self._get_type = cache(partial(h5py.h5t.py_create, logical=True))

    def write_array(self, group: Group, path: str, array: np.ndarray) -> None:
        h5py = self._h5py
        if array.dtype.kind not in "biuf" or not array.ndim or not path.isidentifier():
            group.create_dataset(path, data=array)
            return
        data_type, space = self._get_type(array.dtype), h5py.h5s.create_simple(array.shape)
        stored = h5py.h5d.create(group.id, path.encode(), data_type, space, self._dataset_settings)
        stored.write(h5py.h5s.ALL, h5py.h5s.ALL, np.ascontiguousarray(array), data_type)

    def write_attribute(self, group: Group, name: str, value: object) -> None:
        if name not in ("id", "total_steps"):
            group.attrs[name] = value
            return
        data_type = self._get_type((array := np.array(value, np.int64)).dtype)
        self._h5py.h5a.create(group.id, name.encode(), data_type, self._scalar_space).write(array, data_type)


def read_hdf5_episodes(
    directory: Path, indices: Iterable[int], checksums: Sequence[Sequence[int]] = ()
) -> Iterator[tuple[dict[str, Tree], dict[str, Tree]]]:
    """Yield the arrays and the attributes (``seed``, ``options``) of each episode, as Minari's reader would.

    :param checksums: For each of the file's first episodes, the expected checksums of its arrays and, optionally,
        of its attributes.
    """
    import h5py

    reader = _EpisodeReader()
    with h5py.File(directory / FILE_NAME, "r") as file:
        config = file.id.get_mdc_config()
        config.set_initial_size = True
        config.min_size = config.initial_size = config.max_size = METADATA_CACHE_BYTES
        file.id.set_mdc_config(config)
        for index in indices:
            group = h5py.h5o.open(file.id, f"episode_{index}".encode())
            arrays = {name: reader.read_tree(group, name.encode()) for name in _ARRAYS}
            arrays["infos"] = reader.read_tree(group, b"infos") if group.links.exists(b"infos") else None
            episode = arrays, reader.read_attributes(group)
            for tree, expected in zip(episode, checksums[index] if index < len(checksums) else (), strict=False):
                if compute_tree_checksum(tree) != expected:
                    raise make_corruption_error(f"episode {index} in {FILE_NAME}")
            yield episode


@contextmanager
def create_preallocated_file(directory: Path, n_bytes: int) -> Iterator[File]:
    """Create the hdf5 file with disk space for ``n_bytes`` of entries, because HDF5 crashes if the disk fills up."""
    import h5py

    with (directory / FILE_NAME).open("wb", buffering=0) as raw_file:
        _preallocate(raw_file.fileno(), FILE_BYTES)  # Otherwise even closing the empty file could fail.
        # Since format 1.8, HDF5 has checksums for its own object headers and indices.
        with h5py.File(directory / FILE_NAME, "w", track_order=True, libver=("v108", "v108")) as file:
            file.flush()
            _preallocate(raw_file.fileno(), FILE_BYTES + n_bytes)
            yield file
            file.flush()
            raw_file.truncate(file.id.get_filesize())


def write_hdf5_episodes(directory: Path, dataset: Any) -> list[list[int]]:
    """Write the episodes of an ``OfflineDataset``, and return the ``checksums`` for :func:`read_hdf5_episodes`."""
    reader, writer, checksums = _EpisodeReader(), _EpisodeWriter(), []
    entries = (entry for episode in dataset for part in _get_entries(vars(episode)) for entry in part.items())
    with create_preallocated_file(directory, sum(estimate_bytes(*entry) for entry in entries)) as file:
        for index, episode in enumerate(dataset):
            group, (arrays, attributes) = file.create_group(f"episode_{index}"), _get_entries(vars(episode))
            for name, value in (attributes | {"id": index}).items():
                writer.write_attribute(group, name, value)
            if episode.infos is not None:
                group.create_group("infos")
            for name, values in arrays.items():
                writer.write_array(group, name, values)
            # HDF5 converts strings, tuples and scalars, so infos and attributes are checksummed as they read back.
            infos = None if episode.infos is None else reader.read_tree(group.id, b"infos")
            stored_arrays = {name: episode[name] for name in _ARRAYS} | {"infos": infos}
            stored_attributes = reader.read_attributes(group.id) if len(attributes) > 1 else {}
            checksums.append([compute_tree_checksum(stored_arrays), compute_tree_checksum(stored_attributes)])
            for array in arrays.values():
                if array.ndim == 4:  # Only images are large enough to justify a system call per episode.
                    release_pages(array)
    return checksums


def has_strings(episode_extras: Iterable[Tree]) -> bool:
    """Return whether the extras contain variable-length strings. HDF5 can hang on a corrupted heap of those."""
    return any(np.asarray(x).dtype.kind in "OSU" for extras in episode_extras for _, x in iter_paths(extras, ""))


def _preallocate(descriptor: int, n_bytes: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, n_bytes)


def _get_entries(episode: dict[str, Tree]) -> tuple[dict[str, np.ndarray], dict[str, Tree]]:
    """Return the HDF5 datasets and attributes for the fields of an episode, keyed by path."""
    arrays = {path: np.asarray(leaf) for name in (*_ARRAYS, "infos") for path, leaf in iter_paths(episode[name], name)}
    arrays |= {path: array.astype(_STRING_DTYPE) for path, array in arrays.items() if array.dtype.kind in "UO"}
    attributes = [("seed", episode["seed"]), ("total_steps", len(episode["actions"]))]
    return arrays, {path: x for path, x in (*attributes, *iter_leaves(episode["options"], "options")) if x is not None}


def iter_paths(tree: Tree, path: str) -> Iterator[tuple[str, Tree]]:
    """Yield leaves like :func:`iter_leaves`, but skip None and expand tuples, which Minari stores as groups."""
    for name, leaf in iter_leaves(tree, path):
        if isinstance(leaf, tuple):
            yield from iter_paths({f"_index_{index}": part for index, part in enumerate(leaf)}, name)
        elif leaf is not None:
            yield name, leaf


def estimate_bytes(path: str, values: object) -> int:
    """Return an upper bound on the size of an entry in the file."""
    array = np.asarray(values)
    string_bytes = sum(4 * len(str(item)) + 64 for item in array.flat) if array.dtype.kind in "UO" else 0
    return array.nbytes + string_bytes + ENTRY_BYTES * (1 + path.count("/"))
