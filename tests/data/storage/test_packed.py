"""The packed layout, which ``save`` uses for many episodes."""

import json
import shutil
import tracemalloc
from dataclasses import replace
from pathlib import Path

import h5py
import minari
import numpy as np
import pytest
from helpers import have_same_data, make_log

from sb3_rvs import load_dataset
from sb3_rvs.cli.main import main
from sb3_rvs.data.storage.minari_writer import MIN_PACKED_EPISODES

FIXTURE = Path(__file__).parents[2] / "fixtures/dataset-format-2/packed"


def make_dataset():
    """Return the dataset in ``FIXTURE``, which has a value in every optional field."""
    log = make_log((2, 3, 1), terminated=[True, False, False], next_observations=None)
    observations = {"state": log["observations"], "camera": np.arange(72, dtype=np.uint8).reshape(6, 2, 2, 3)}
    data = load_dataset(log | {"observations": observations, "propensities": np.arange(1, 7) / 8}, time_limit=3)
    data.episode_extras[0]["infos"] |= {"note": np.array(["née", "b"]), "deep": {"pose": np.ones((3, 2), "f4")}}
    data.episode_extras[1] |= {"seed": 2**63 + 5, "options": {"level": "easy", "cell": np.array([1, 2])}}
    data.episode_extras[2]["infos"] |= {"deep": {"pose": np.ones((2, 5), "i2")}, "empty": np.zeros(0), "count": 3}
    data.episode_extras[2]["seed"] = 7
    data.episode_end_unknown[2] = data.episode_partial[2] = True
    data.metadata |= {"author": ["A"], "camera_sizes": {"camera": [4, 4]}}
    return replace(data, partial=True)


def assert_equal_datasets(actual, expected):
    assert have_same_data(actual, expected)
    np.testing.assert_equal([vars(episode) for episode in actual], [vars(episode) for episode in expected])
    for name in ("metadata", "partial", "spaces_inferred"):
        assert getattr(actual, name) == getattr(expected, name)
    assert actual[2].infos["deep"]["pose"].dtype == np.int16 and actual.observations["camera"].dtype == np.uint8


def get_data_format(directory):
    return json.loads((directory / "data/metadata.json").read_text())["data_format"]


def test_packed_dataset_keeps_every_field(tmp_path):
    make_dataset().save(tmp_path / "packed", layout="packed")
    for source, cache in ((FIXTURE, None), (tmp_path / "packed", None), (tmp_path / "packed", tmp_path / "cache")):
        assert_equal_datasets(load_dataset(source, cache=cache), load_dataset(make_dataset(), time_limit=3))
    assert list(load_dataset(FIXTURE, observation_keys="state").observations) == ["state"]


def test_many_episodes_are_packed_by_default(tmp_path):
    rows = np.arange(3 * MIN_PACKED_EPISODES)
    log = {"observations": np.ones((len(rows), 8), "f4"), "actions": np.ones((len(rows), 2), "f4")}
    (data := load_dataset(log | {"timeouts": rows % 3 == 2})).save(tmp_path / "saved")
    disk_size = sum(path.stat().st_size for path in (tmp_path / "saved/data").iterdir())
    assert disk_size < 2 * sum(array.nbytes for array in log.values())
    assert have_same_data(load_dataset(tmp_path / "saved"), data)


def test_minari_reads_small_datasets_its_root_and_converted_datasets(tmp_path, minari_root, monkeypatch):
    monkeypatch.setattr("sb3_rvs.data.storage.minari_writer.MIN_PACKED_EPISODES", 3)
    (data := load_dataset(make_log())).save(tmp_path / "packed")
    assert get_data_format(tmp_path / "packed") == "sb3_rvs_packed"
    with pytest.raises(KeyError, match="sb3_rvs_packed"):
        minari.MinariDataset(tmp_path / "packed/data")
    data.select([0, 1]).save(tmp_path / "small")
    data.save(minari_root / "mine/log-v0")
    assert main(["convert", str(tmp_path / "packed"), str(tmp_path / "converted")]) == 0
    for directory in (tmp_path / "small", minari_root / "mine/log-v0", tmp_path / "converted"):
        assert minari.MinariDataset(directory / "data")[1].rewards.tolist() == [6, 7, 8]


def test_packed_dataset_in_minari_root_is_not_downloaded(minari_root):
    shutil.copytree(FIXTURE, minari_root / "mine/packed-v0")
    with pytest.raises(ValueError, match="observation_keys names 'other'") as error:
        load_dataset("mine/packed-v0", observation_keys="other")
    assert "download" not in str(error.value).rpartition("packed-v0")[2]


def test_edited_packed_dataset_raises(tmp_path):
    directory = shutil.copytree(FIXTURE, tmp_path / "packed") / "data"
    with h5py.File(directory / "main_data.hdf5", "a") as file:
        file["episode_lengths"][0] = 1
    with pytest.raises(ValueError, match="does not match its checksum"):
        load_dataset(directory)
    (directory / "sb3_rvs.checksums").unlink()
    with pytest.raises(ValueError, match="has 6 rows, but 'episode_lengths' requires 5"):
        load_dataset(directory)


def test_invalid_layout_or_infos_leave_no_directory(tmp_path):
    with pytest.raises(ValueError, match="layout must be"):
        make_dataset().save(tmp_path / "saved", layout="flat")
    (data := make_dataset()).episode_extras[0]["infos"]["objects"] = [object(), object()]
    with pytest.raises(ValueError, match="Cannot save 'infos/objects'"):
        data.save(tmp_path / "saved", layout="packed")
    assert not list(tmp_path.glob("*saved")) and not list(tmp_path.glob(".staging*"))


@pytest.mark.parametrize("layout", ["minari", "packed"])
def test_memory_mapped_images_are_saved_losslessly_in_chunks(layout, tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_rvs.data.storage.checksums.CHUNK_BYTES", 1 << 16)
    images = np.random.default_rng(0).integers(256, size=(600, 32, 32, 3), dtype=np.uint8)
    data = load_dataset(make_log([50] * 12, observations=images, next_observations=None), cache=tmp_path / "cache")
    data.metadata["camera_sizes"] = {"observations": [64, 64]}
    data.select([0]).save(tmp_path / "first", layout)  # This imports the modules that save needs.
    tracemalloc.start()
    try:
        data.save(tmp_path / "saved", layout)
        assert tracemalloc.get_traced_memory()[1] < images.nbytes / 2
    finally:
        tracemalloc.stop()
    assert have_same_data(saved := load_dataset(tmp_path / "saved"), data) and saved.metadata == data.metadata
