"""A full disk raises ``ValueError``. A sparse memory-mapped file would cause SIGBUS instead."""

import errno
import os

import numpy as np
import pytest
from helpers import make_log

from sb3_rvs import load_dataset
from sb3_rvs.data.storage.memory import allocate_array, use_memmap_directory

resource = pytest.importorskip("resource")


def make_failing_call(error_number):
    def raise_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    return raise_error


@pytest.mark.parametrize("fallocate", ["native", "missing", "unsupported"])
def test_memory_mapped_array_is_not_sparse(fallocate, tmp_path, monkeypatch):
    if fallocate == "missing":
        monkeypatch.delattr("os.posix_fallocate", raising=False)
    elif fallocate == "unsupported":
        monkeypatch.setattr("os.posix_fallocate", make_failing_call(errno.EOPNOTSUPP), raising=False)
    monkeypatch.setattr("numpy.memmap", lambda file, *_, **__: os.fstat(file.fileno()))
    with use_memmap_directory(tmp_path):
        status = allocate_array((100_000,), np.dtype("u1"))
    assert status.st_blocks * 512 >= status.st_size == 100_000


@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EDQUOT])
@pytest.mark.parametrize("name", ["log.npz", "saved"])
def test_failed_reservation_raises_for_small_cache(name, error_number, tmp_path, monkeypatch):
    np.savez(tmp_path / "log.npz", **make_log())
    load_dataset(make_log()).save(tmp_path / "saved")
    monkeypatch.setattr("os.posix_fallocate", make_failing_call(error_number), raising=False)
    with pytest.raises(ValueError, match=r"does not fit on the cache's disk.*Choose another disk"):
        load_dataset(tmp_path / name, cache=tmp_path / "disk/cache")
    assert not list((tmp_path / "disk").iterdir())


def test_failed_write_of_temporary_copy_raises(tmp_path):
    data = load_dataset(make_log((500, 500)), cache=tmp_path / "cache")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(ValueError, match="Choose another disk"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
        try:
            data.select([1])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load_dataset(tmp_path / "cache").select([1]).n_transitions == 500
