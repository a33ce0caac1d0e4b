"""Saving is atomic if the process is killed or exceeds a file size limit. ``test_recording.py`` covers collecting."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import have_same_data, have_same_weights, make_log, make_small_model

from sb3_rvs import RvS, load_dataset

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGXFSZ"), reason="needs a limit on file sizes")

# With this signal's default action, the process is killed without cleanup at the first write past the limit.
SCRIPT = """
import resource, signal, sys
sys.path.append({tests!r})
from helpers import make_log, make_small_model
from sb3_rvs import load_dataset
saveable = {expression}
signal.signal(signal.SIGXFSZ, signal.{action})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
try:
    saveable.save(sys.argv[1])
except OSError as error:
    print(error)
"""
FAILURE_MODES = pytest.mark.parametrize("is_killed", [True, False], ids=["killed", "disk full"])


def save_with_file_size_limit(expression, path, is_killed, limit):
    script = SCRIPT.format(
        limit=limit,
        tests=str(Path(__file__).parents[2]),
        expression=expression,
        action="SIG_DFL" if is_killed else "SIG_IGN",
    )
    result = subprocess.run([sys.executable, "-B", "-c", script, path], capture_output=True, text=True)
    assert result.returncode == (-signal.SIGXFSZ if is_killed else 0), result.stderr
    assert is_killed or "File too large" in result.stdout
    assert len(list(path.parent.glob(".staging-*"))) == is_killed


@FAILURE_MODES
def test_failed_model_save_keeps_old_file_and_retry_succeeds(is_killed, tmp_path):
    old, new, path = make_small_model().learn(1), make_small_model().learn(2), tmp_path / "model.zip"
    old.save(path)
    save_with_file_size_limit("make_small_model().learn(2)", path, is_killed, 20_000)
    assert have_same_weights(RvS.load(path), old)
    new.save(path)
    assert have_same_weights(RvS.load(path), new)


@FAILURE_MODES
def test_failed_dataset_save_leaves_no_dataset_and_retry_succeeds(is_killed, tmp_path):
    data, path = load_dataset(make_log([50] * 40)), tmp_path / "second"
    data.save(tmp_path / "first")
    save_with_file_size_limit(f"load_dataset({str(tmp_path / 'first')!r})", path, is_killed, 100_000)
    with pytest.raises(FileNotFoundError):
        load_dataset(path)
    data.save(path)
    assert have_same_data(load_dataset(path), data) and have_same_data(load_dataset(tmp_path / "first"), data)


@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="needs posix_fallocate")
@pytest.mark.parametrize("lengths", [[1] * 300, [5000]])
def test_preallocated_space_suffices_and_excess_is_released(lengths, tmp_path, monkeypatch):
    data, preallocated_sizes = load_dataset(make_log(lengths)), []
    for extras, n in zip(data.episode_extras, lengths, strict=True):
        infos = {"a": {"b": (np.ones(n), np.ones((n, 2)))}, "note": ["née" * 9] * n}
        extras |= {"infos": infos, "seed": 7, "options": {"c": {"d": "e"}}}
    monkeypatch.setattr(
        "os.posix_fallocate", lambda file, _, size: preallocated_sizes.append(size) or os.ftruncate(file, size)
    )
    data.save(tmp_path / "data")
    assert (
        max(preallocated_sizes) / 8 < (tmp_path / "data/data/main_data.hdf5").stat().st_size < max(preallocated_sizes)
    )
    last = load_dataset(tmp_path / "data")[-1]
    assert last.infos["note"][0].decode() == "née" * 9 and (last.seed, last.options) == (7, {"c": {"d": "e"}})
