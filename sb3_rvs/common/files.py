"""Atomic writes of files and directories, and fingerprints that detect their modification."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to ``target`` if the block succeeds."""
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".staging-", dir=target.parent) as directory:
        temporary_path = Path(directory, target.name)
        yield temporary_path
        for path in filter(Path.is_file, Path(directory).rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        temporary_path.replace(target)


def compute_fingerprint(path: Path, linked_files: Iterable[str] = ()) -> str:
    """Return a digest of the names, sizes and modification times of a file, or of all files in a directory.

    :param linked_files: Further files to include. Relative paths start at ``path``, or at its parent if it is a file.
    """
    own = sorted(filter(Path.is_file, [path, *path.rglob("*", recurse_symlinks=True)]))
    files, base = [(file.relative_to(path).as_posix(), file) for file in own], path if path.is_dir() else path.parent
    files += [(name, base / name) for name in linked_files if (base / name).is_file()]
    stats = [(name, status.st_size, status.st_mtime_ns) for name, file in files for status in [file.stat()]]
    return hashlib.sha256(repr(stats).encode()).hexdigest()
