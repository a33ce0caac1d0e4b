"""The append-only journal that stores a recording's episodes until they are converted to a Minari dataset.

``MAGIC`` is followed by records, each prefixed with its length and CRC-32: a JSON header, then one npz per episode.
"""

import io
import json
import mmap
import os
import re
import struct
import uuid
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock, Timeout
from minari.serialization import deserialize_space, serialize_space

from sb3_rvs.common.files import write_atomically
from sb3_rvs.common.spaces import HasSpaces
from sb3_rvs.common.trees import iter_leaves, nest_paths
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.episodes import STEP_FIELDS, Episode
from sb3_rvs.data.storage import minari_writer
from sb3_rvs.data.storage.minari_writer import FORMAT_VERSION, DatasetExistsError, check_version, is_interrupted
from sb3_rvs.data.validation import wrap_read_errors

JOURNAL_NAME, LOCK_NAME = "episodes.journal", ".lock"
_INTERNAL_NAME = re.compile(r"\.lock|\.staging-.*|interrupted-\d+")
MAGIC = b"sb3_rvs journal\n"
_FRAME = struct.Struct("<QI")
_NPZ_MAGIC = b"PK\x03\x04"


class Journal:
    """A writer of episodes into the directory ``path``, which is not modified before the first episode.

    An interrupted recording in that directory is moved to the subdirectory ``interrupted-<n>``.
    """

    def __init__(self, path: str | os.PathLike, env: HasSpaces, metadata: dict[str, object]) -> None:
        self.directory = minari_writer.check_can_write(path, env.observation_space)
        self._spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        self._metadata = metadata
        self._path = self.directory / JOURNAL_NAME
        self._lock = FileLock(self.directory / LOCK_NAME, timeout=0, thread_local=False)
        self._run_id = uuid.uuid4().hex
        # The unwritten blocks and the number of written bytes share an attribute, so that updates are atomic.
        self._state: tuple[tuple[OfflineDataset, ...], int] = (), 0
        if self._find_interrupted_files():
            self._acquire_lock()
            self.close()

    def _find_interrupted_files(self) -> list[Path]:
        """Return the files of an interrupted recording. Raise ``DatasetExistsError`` if there are other files."""
        entries = self.directory.iterdir() if self.directory.is_dir() else ()
        paths = [path for path in entries if not _INTERNAL_NAME.fullmatch(path.name)]
        if self.directory.is_file() or not all(path == self._path or is_interrupted(path) for path in paths):
            raise DatasetExistsError(f"{self.directory} already exists. Choose another path, or delete it first.")
        return paths

    def _acquire_lock(self) -> None:
        try:
            self._lock.acquire()
        except Timeout:
            raise DatasetExistsError(f"{self.directory} already exists and is locked by another recording.") from None

    def close(self) -> None:
        """Release the lock on the directory."""
        if self._lock.is_locked:
            self._lock.release(force=True)
            (self.directory / LOCK_NAME).unlink(missing_ok=True)

    def enqueue(self, blocks: Sequence[OfflineDataset]) -> None:
        """Add ``blocks`` to those that the next :meth:`flush` writes."""
        self._state = (*self._state[0], *blocks), self._state[1]

    def flush(self) -> None:
        """Append the blocks that have not been written yet, overwriting the bytes of any failed write."""
        blocks, byte_count = self._state
        for index, block in enumerate(blocks):
            records = b"".join(_frame_record(_encode_episode(episode)) for episode in block)
            if byte_count:
                with self._reopen() as file:
                    file.seek(byte_count)
                    byte_count += file.write(records)
            else:
                byte_count = self._create(records)
            self._state = blocks[index + 1 :], byte_count

    def _create(self, records: bytes) -> int:
        header = {"run": self._run_id, "format_version": FORMAT_VERSION, "metadata": self._metadata}
        header |= {name: serialize_space(space, to_string=False) for name, space in self._spaces.items()}
        self.directory.mkdir(parents=True, exist_ok=True)
        self._acquire_lock()
        if interrupted_files := self._find_interrupted_files():
            backup = next(path for n in count(1) if not (path := self.directory / f"interrupted-{n}").exists())
            if self.directory / "data" in interrupted_files:  # Minari would list interrupted-<n>/data as a dataset.
                (self.directory / "data").rename(backup)
            if self._path in interrupted_files:
                backup.mkdir(exist_ok=True)
                self._path.rename(backup / JOURNAL_NAME)
            warnings.warn(f"{self.directory} had an unfinished recording, which is now in {backup}.", stacklevel=1)
        with write_atomically(self._path) as temporary_path:
            return temporary_path.write_bytes(MAGIC + _frame_record(json.dumps(header).encode()) + records)

    @contextmanager
    def _reopen(self) -> Iterator[BinaryIO]:
        with self._path.open("r+b") as file:
            if self._run_id.encode() not in file.read(100):  # The directory was deleted and reused.
                raise DatasetExistsError(f"{self.directory} now belongs to another recording.")
            yield file

    def finish(self, dataset: OfflineDataset) -> None:
        """Write ``dataset`` atomically in Minari's format, then delete the journal."""
        with self._reopen(), write_atomically(self.directory / "data") as temporary_path:
            minari_writer.write_storage(dataset, temporary_path, self.directory, recorded_here=True)
        self._path.unlink(missing_ok=True)


def read_journal(path: Path) -> OfflineDataset:
    """Read the episodes of a recording that was killed or is still running."""
    with wrap_read_errors(path):
        records = _iter_records(path)
        header = json.loads(next(records))
        check_version(header["format_version"])
        stored_spaces = deserialize_space(header["observation_space"]), deserialize_space(header["action_space"])
        episodes = [_decode_episode(record) for record in records]
        return OfflineDataset.from_episodes(episodes, *stored_spaces, metadata=header["metadata"], partial=True)


def _frame_record(record: bytes) -> bytes:
    return _FRAME.pack(len(record), zlib.crc32(record)) + record


def _iter_records(path: Path) -> Iterator[bytes]:
    """Yield the header and then every intact episode record, with a warning for each corrupted byte range."""
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise EOFError("it has no header")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if not _read_record(content, offset := len(MAGIC)):
                raise ValueError("its header is truncated or corrupted. Restore it from a backup, or record again.")
            while offset < len(content):
                if record := _read_record(content, offset):
                    yield record
                    offset += _FRAME.size + len(record)
                    continue
                start, offset = offset, _find_next_record(content, offset)
                if offset == len(content):
                    problem = f"is truncated or corrupted, so its last {offset - start} bytes are skipped."
                else:
                    problem = f"is corrupted in bytes {start} to {offset}. The episodes in that range are skipped."
                warnings.warn(f"{path} {problem}", stacklevel=1)


def _read_record(content: mmap.mmap, offset: int) -> bytes | None:
    """Return the record whose frame starts at ``offset``, or None if it is truncated or corrupted."""
    if (start := offset + _FRAME.size) > len(content):
        return None
    length, checksum = _FRAME.unpack_from(content, offset)
    record = content[start : start + length] if length <= len(content) - start else b""
    return record if record and zlib.crc32(record) == checksum else None


def _find_next_record(content: mmap.mmap, offset: int) -> int:
    """Return the offset of the first intact episode record after ``offset``, or else the size of the file."""
    start = offset + _FRAME.size  # The length field of a corrupted frame is unreliable.
    while (start := content.find(_NPZ_MAGIC, start + 1)) >= 0:
        if _read_record(content, start - _FRAME.size):
            return start - _FRAME.size
    return len(content)


def _encode_episode(episode: Episode) -> bytes:
    names = ("observations", *STEP_FIELDS, "partial", "infos")
    arrays = {key: array for name in names for key, array in iter_leaves(episode[name], name) if array is not None}
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def _decode_episode(record: bytes) -> Episode:
    with np.lib.npyio.NpzFile(io.BytesIO(record), allow_pickle=False) as archive:
        fields = nest_paths(archive)
    return Episode(partial=bool(fields.pop("partial")), **fields)
