"""Download of Minari datasets, with recovery from interrupted downloads."""

import json
import shutil
import warnings
from collections import deque
from contextlib import suppress
from itertools import count
from pathlib import Path

import minari
from filelock import FileLock
from minari.dataset.minari_storage import MinariStorage
from minari.storage.datasets_root_dir import get_dataset_path

from sb3_rvs.common.extras import import_optional
from sb3_rvs.data.storage.memory import CHUNK_BYTES
from sb3_rvs.data.storage.packed_hdf5 import PACKED_FORMAT

LOCK_NAME = ".sb3_rvs-download.lock"


class UnknownDatasetError(FileNotFoundError, ValueError):
    """The source is neither an existing path nor the id of an available dataset."""


def ensure_downloaded(dataset_id: str) -> None:
    """Download ``dataset_id`` into Minari's root directory, unless a complete copy exists."""
    directory = get_dataset_path(dataset_id)
    if (read_error := _find_read_error(directory / "data")) is None:
        return
    import_optional("huggingface_hub", "download", f"Downloading the dataset {dataset_id}")
    existed = directory.exists()
    try:
        with FileLock(get_dataset_path() / LOCK_NAME):
            if _find_read_error(directory / "data"):  # A parallel process may have finished the download.
                _download_with_backup(dataset_id, directory)
    except Exception as error:  # Each remote raises the exceptions of its own client.
        if existed:
            raise ValueError(
                f"The dataset in {directory} is incomplete or corrupted ({read_error}), and downloading it failed "
                f"({error}). Its files are unchanged. Retry, restore them from a backup, or move them elsewhere."
            ) from error
        raise UnknownDatasetError(
            f"Unknown dataset '{dataset_id}': it is not a path, it is not in {directory.parent}, "
            f"and Minari could not download it ({error}). Check the id and the connection, and retry."
        ) from error


def _find_read_error(data_directory: Path) -> str | None:
    """Return Minari's error for a missing or truncated file, or None if there is no such file."""
    try:
        metadata = MinariStorage.read_raw_metadata(data_directory)
        has_spaces = {"observation_space", "action_space"} <= metadata.keys()  # Else Minari creates the environment.
        if has_spaces and metadata["data_format"] != PACKED_FORMAT:
            storage, indices = MinariStorage.read(data_directory), range(metadata["total_episodes"])
            if metadata["data_format"] == "hdf5":  # HDF5 checks the length of the single file when opening it.
                indices = indices[:0]
            deque(storage.get_episodes(indices), maxlen=0)
            deque(storage.get_episode_metadata(indices), maxlen=0)
    except PermissionError, BlockingIOError, ImportError:  # BlockingIOError means that a writer has the file open.
        pass  # A download would not help, and the reader reports the error.
    except Exception as error:  # Each storage format raises the exceptions of its own library.
        return str(error) or repr(error)
    return None


def _download_with_backup(dataset_id: str, directory: Path) -> None:
    """Rename ``directory`` to a backup, because Minari skips existing ones, and download. Restore it on failure."""
    if directory.is_symlink() or directory.is_file():
        raise ValueError("the download would replace a file or a symbolic link")
    prefix = f".{directory.name}.before-download-"
    backups = sorted(directory.parent.glob(f"{prefix}*"))  # A killed process may have left backups.
    if directory.exists():
        backups.append(directory.rename(_find_unused_path(directory.parent, prefix)))
    try:
        minari.download_dataset(dataset_id)
        if any(_is_other_dataset(backup, directory) for backup in backups):
            raise ValueError("the published dataset has the same id but other metadata")
    except BaseException:
        if backups:
            shutil.rmtree(directory, ignore_errors=True)  # Only this call has written to it.
            backups[-1].rename(directory)
        raise
    for backup in backups:
        _merge_backup(backup, directory)


def _find_unused_path(parent: Path, prefix: str) -> Path:
    return next(path for number in count(1) if not (path := parent / f"{prefix}{number}").exists())


def _is_other_dataset(backup: Path, directory: Path) -> bool:
    with suppress(OSError, ValueError):
        previous, downloaded = (json.loads((path / "data/metadata.json").read_bytes()) for path in (backup, directory))
        return previous != downloaded
    return False


def _merge_backup(backup: Path, directory: Path) -> None:
    """Move the entries of ``backup`` into ``directory``, and delete only those that duplicate its content."""
    for entry in list(backup.iterdir()):
        if not (directory / entry.name).exists(follow_symlinks=False):
            entry.rename(directory / entry.name)
    if _is_prefix(backup, directory):
        shutil.rmtree(backup)
    else:
        preserved_path = backup.rename(_find_unused_path(directory, "before-download-"))
        message = f"{directory} held files that differ from the download. They are now in {preserved_path}."
        warnings.warn(message, stacklevel=1)


def _is_prefix(partial: Path, complete: Path) -> bool:
    """Return whether each file at or under ``partial`` is a prefix of its counterpart under ``complete``."""
    if partial.is_dir():
        return all(_is_prefix(entry, complete / entry.name) for entry in partial.iterdir())
    if not (partial.is_file() and complete.is_file()):
        return False
    with partial.open("rb") as partial_file, complete.open("rb") as complete_file:
        chunks = iter(lambda: partial_file.read(CHUNK_BYTES), b"")
        return all(chunk == complete_file.read(len(chunk)) for chunk in chunks)
