"""CRC-32 checksums of saved datasets and caches, stored in a separate file that Minari and older releases ignore."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from sb3_rvs.common.trees import Tree, iter_leaves
from sb3_rvs.data.storage.memory import CHUNK_BYTES

CHECKSUMS_NAME, METADATA_NAME = "sb3_rvs.checksums", "metadata.json"
# Minari drops this JSON whitespace when it rewrites metadata.json, which distinguishes an update from corruption.
_UNMODIFIED_PREFIX = b" "
# The metadata that Minari never changes once it is set.
_IMMUTABLE_KEYS = {"sb3_rvs", "observation_space", "action_space", "env_spec", "data_format", "jpeg_encoding"}


def make_corruption_error(subject: str) -> ValueError:
    return ValueError(
        f"{subject} does not match its checksum, so the data is corrupted. Restore it from a backup, or delete the "
        f"directory and create it again. If you edited it deliberately, delete its {CHECKSUMS_NAME} file."
    )


def compute_tree_checksum(tree: Tree) -> int:
    """Return a checksum of the paths, dtypes, shapes and values of all leaves, independent of key order."""
    checksum = 0
    for path, leaf in sorted(iter_leaves(tree)):
        array = np.asarray(leaf, order="C")
        checksum = zlib.crc32(f"{path} {array.dtype.str} {array.shape}".encode(), checksum)
        if array.dtype.hasobject:  # The leaf contains strings or None.
            checksum = zlib.crc32(ascii(array.tolist()).encode(), checksum)
        else:
            checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return checksum


def _compute_file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _compute_metadata_checksums(metadata: dict[str, object]) -> dict[str, int]:
    """Return one checksum per key except ``dataset_id``, which changes when a dataset moves inside Minari's root."""
    keys = metadata.keys() - {"dataset_id"}
    return {key: zlib.crc32(json.dumps(metadata[key], sort_keys=True).encode()) for key in sorted(keys)}


def _read_checksums(directory: Path, *sections: str) -> list[Any] | None:
    """Return these sections of the checksum file, or None if ``directory`` has no such file."""
    try:
        checksums = json.loads((directory / CHECKSUMS_NAME).read_bytes())
        return [checksums[section] for section in sections]
    except FileNotFoundError:
        return None
    except (KeyError, ValueError) as error:
        raise make_corruption_error(CHECKSUMS_NAME) from error


def write_file_checksums(directory: Path) -> None:
    """Store a checksum for each file in ``directory``."""
    files = {path.name: _compute_file_checksum(path) for path in sorted(directory.iterdir())}
    (directory / CHECKSUMS_NAME).write_text(json.dumps({"files": files}))


def verify_file_checksums(directory: Path) -> None:
    """Raise ``ValueError`` if a file does not match its stored checksum. Memory use is constant."""
    [files] = _read_checksums(directory, "files") or [{}]
    for name, expected in files.items():
        if not (path := directory / Path(name).name).is_file() or _compute_file_checksum(path) != expected:
            raise make_corruption_error(name)


def write_dataset_checksums(directory: Path, episode_checksums: list[list[int]], whole_files: list[Path]) -> None:
    """Store the checksums of a Minari ``data`` directory whose metadata.json is final.

    :param whole_files: Files to verify before they are parsed, for as long as Minari has not written to them.
    """
    content = (directory / METADATA_NAME).read_bytes()
    (directory / METADATA_NAME).write_bytes(_UNMODIFIED_PREFIX + content)
    checksums = {
        "metadata": _compute_metadata_checksums(json.loads(content)),
        "files": {path.name: [path.stat().st_size, _compute_file_checksum(path)] for path in whole_files},
        "episodes": episode_checksums,
    }
    (directory / CHECKSUMS_NAME).write_text(json.dumps(checksums))


def verify_dataset_metadata(directory: Path) -> list[list[int]]:
    """Verify the metadata.json of a Minari ``data`` directory, and return the expected checksums of its episodes.

    Each episode has one checksum for its arrays and one for its attributes. After Minari has updated the dataset,
    whatever Minari can change is not verified: the attributes, and metadata other than ``_IMMUTABLE_KEYS``.
    """
    if (sections := _read_checksums(directory, "metadata", "files", "episodes")) is None:
        return []
    expected, files, episode_checksums = sections
    content = (directory / METADATA_NAME).read_bytes()
    actual = _compute_metadata_checksums(metadata := json.loads(content))
    is_unmodified = content.startswith(_UNMODIFIED_PREFIX)
    for key in sorted(expected.keys() | actual.keys() if is_unmodified else expected.keys() & _IMMUTABLE_KEYS):
        if actual.get(key) != expected.get(key):
            raise make_corruption_error(f"'{key}' in {METADATA_NAME}")
    if metadata["total_episodes"] < len(episode_checksums):
        raise make_corruption_error(f"'total_episodes' in {METADATA_NAME}")
    if not is_unmodified:
        return [checksums[:1] for checksums in episode_checksums]
    for name, (size, checksum) in files.items():
        # An append that was interrupted changes the size but not metadata.json.
        if (path := directory / Path(name).name).stat().st_size == size and _compute_file_checksum(path) != checksum:
            raise make_corruption_error(name)
    return episode_checksums
