"""A corrupted dataset, cache or journal never loads with wrong values."""

import json
import tracemalloc

import h5py
import minari
import numpy as np
import pytest
from helpers import ReachEnv, make_log
from minari.data_collector import EpisodeBuffer

from sb3_rvs import EpisodeRecorder, collect, load_dataset
from sb3_rvs.data.formats.journal import MAGIC


@pytest.fixture
def data_directory(tmp_path):
    data = load_dataset(make_log((2, 3), **{"infos/row": np.arange(5) + 0.125}), time_limit=3)
    data.episode_extras[1] |= {"seed": 7, "options": {"cell": np.array([1, 2])}}
    data.save(tmp_path / "saved")
    return tmp_path / "saved/data"


def flip_bit(path, offset, bit=0):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1 << bit
    path.write_bytes(content)


def replace_bytes(path, old, new):
    content = path.read_bytes()
    assert old in content
    path.write_bytes(content.replace(old, new))


def get_contents(data):
    details = data.metadata, data.has_rewards, data.partial, data.spaces_inferred, data.action_space
    return [vars(episode) for episode in data], details, data.observation_space


def append_episode(data_directory):
    episode = EpisodeBuffer(
        observations=np.zeros((2, 2), "f4"),
        actions=np.zeros((1, 1), "f4"),
        rewards=[9.0],
        terminations=[True],
        truncations=[False],
    )
    minari.MinariDataset(data_directory).update_dataset_from_buffer([episode])


@pytest.mark.parametrize("kind", ["dataset", "cache", "packed"])
def test_random_bit_flips_raise_or_change_nothing(kind, data_directory, tmp_path):
    load_dataset(data_directory).save(tmp_path / "packed", layout="packed")
    expected = get_contents(load_dataset(data_directory, cache=tmp_path / "cache"))
    directory = {"dataset": data_directory, "cache": tmp_path / "cache", "packed": tmp_path / "packed/data"}[kind]
    rng = np.random.default_rng(0)
    for path in sorted(directory.iterdir()):
        for offset in rng.integers(path.stat().st_size, size=30 if kind == "dataset" else 5):
            flip_bit(path, offset, bit := int(rng.integers(8)))
            try:
                np.testing.assert_equal(get_contents(load_dataset(directory)), expected)
            except ValueError as error:
                assert str(directory) in str(error)
            flip_bit(path, offset, bit)


@pytest.mark.parametrize("is_appended", [False, True])
@pytest.mark.parametrize("name", ["observations", "actions", "rewards", "terminations", "truncations", "infos/row"])
def test_changed_array_raises_only_for_views_that_contain_it(name, is_appended, data_directory):
    if is_appended:
        append_episode(data_directory)
    with h5py.File(data_directory / "main_data.hdf5") as file:
        offset = file["episode_1"][name].id.get_offset()
    flip_bit(data_directory / "main_data.hdf5", offset)
    for source in (data_directory, minari.MinariDataset(data_directory, np.array([1]))):
        with pytest.raises(ValueError, match=r"saved.*episode 1 .* checksum.*backup"):
            load_dataset(source)
    assert load_dataset(minari.MinariDataset(data_directory, np.array([0]))).rewards.tolist() == [1, 2]


@pytest.mark.parametrize(
    "change",
    [
        lambda group: group.move("infos/row", "infos/rov"),
        lambda group: group.pop("infos"),
        lambda group: group.create_dataset("rewards", data=group.pop("rewards")[()].view("i8")),
        lambda group: group.attrs.modify("seed", 6),
        lambda group: group.attrs.pop("options/cell"),
    ],
    ids=["key", "group", "dtype", "seed", "options"],
)
def test_changed_structure_raises(change, data_directory):
    with h5py.File(data_directory / "main_data.hdf5", "a") as file:
        change(file["episode_1"])
    with pytest.raises(ValueError, match=r"episode 1 .* checksum"):
        load_dataset(data_directory)


@pytest.mark.parametrize(
    ("old", "new", "is_immutable"),
    [
        (b'"time_limit": 3', b'"time_limit": 7', False),
        (b'"total_episodes": ', b'"total_episodes": -', True),
        (b'"partial": [', b'"partiam": [', True),
        (b'"sb3_rvs"', b'"sb2_rvs"', True),
        (b"float32", b"float64", True),
    ],
)
def test_changed_metadata_raises(old, new, is_immutable, data_directory):
    storage = minari.MinariDataset(data_directory).storage
    for _ in range(1 + is_immutable):
        replace_bytes(data_directory / "metadata.json", old, new)
        with pytest.raises(ValueError, match=r"metadata\.json does not match its checksum"):
            load_dataset(data_directory)
        replace_bytes(data_directory / "metadata.json", new, old)
        storage.update_metadata({"description": "updated"})


def test_dataset_loads_after_minari_updates(data_directory):
    append_episode(data_directory)
    storage = minari.MinariDataset(data_directory).storage
    storage.update_metadata({"ref_max_score": 2.0, "time_limit": 9, "author": {"A", "B"}})
    storage.update_episode_metadata([{"seed": 8, "rewards_sum": 12}], [1])
    data = load_dataset(data_directory)
    assert data.episode_returns.tolist() == [3, 12, 9] and data.time_limit == 9 and data[1].seed == 8
    assert load_dataset(minari.MinariDataset(storage, np.array([2, 0]))).episode_returns.tolist() == [9, 3]


def test_edited_dataset_loads_without_its_checksum_file(data_directory):
    replace_bytes(data_directory / "metadata.json", b'"saved-v0"', b'"moved-v0"')
    assert load_dataset(data_directory).time_limit == 3
    replace_bytes(data_directory / "metadata.json", b'"time_limit": 3', b'"time_limit": 7')
    (data_directory / "sb3_rvs.checksums").unlink()
    assert load_dataset(data_directory).time_limit == 7


def test_values_that_hdf5_converts_verify(tmp_path):
    data = collect(ReachEnv(), "random", 25, seed=0)
    infos = {"text": ["é", "b"], "pair": (np.ones(2, ">f2"), 3), "a//b": np.zeros((0, 2)), "none": None, "empty": {}}
    options = {"bytes": b"x", "names": ["a", "b"], "flag": True, "deep": {"nan": np.nan}}
    data.episode_extras = [{"infos": infos, "seed": 2**63 + 5, "options": options}, {"infos": {}, "options": {}}]
    data.actions = np.asfortranarray(data.actions)
    data.save(tmp_path / "saved")
    np.testing.assert_array_equal(load_dataset(tmp_path / "saved").actions, data.actions)
    hdf5_path = tmp_path / "saved/data/main_data.hdf5"
    flip_bit(hdf5_path, hdf5_path.read_bytes().index(b"GCOL") + 15)  # in the string heap, which HDF5 does not check
    with pytest.raises(ValueError, match=r": main_data\.hdf5 does not match its checksum"):
        load_dataset(tmp_path / "saved")


def test_every_cache_file_is_verified(data_directory, tmp_path):
    load_dataset(data_directory, cache=(cache := tmp_path / "cache"))
    for path in cache.glob("*.npy"):
        flip_bit(path, -1)
        with pytest.raises(ValueError, match=rf"{path.name} does not match its checksum.*delete the directory"):
            load_dataset(data_directory, cache=cache)
        flip_bit(path, -1)
    index = json.loads((index_path := cache / "sb3_rvs_cache.json").read_text())
    index_path.write_text(json.dumps(index | {"time_limit": 4}))
    with pytest.raises(ValueError, match="json does not match its checksum"):
        load_dataset(cache)


def test_cache_is_verified_in_constant_memory(tmp_path, monkeypatch):
    log = make_log((100,), observations=np.zeros((100, 10_000), "f4"), next_observations=None)
    load_dataset(log, cache=tmp_path / "cache")
    monkeypatch.setattr("sb3_rvs.data.storage.checksums.CHUNK_BYTES", 1 << 16)
    peaks = []
    for _ in range(2):  # One load may include the growth of an interpreter-wide table, such as the interned strings.
        tracemalloc.start()
        try:
            load_dataset(tmp_path / "cache")
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert min(peaks) < log["observations"].nbytes / 2


@pytest.mark.parametrize("offset", [0, 7, 8, 12, 300, -1], ids=["length", "huge", "crc", "magic", "body", "last"])
def test_corrupted_journal_record_keeps_later_episodes(offset, tmp_path):
    recorder, path, ends = EpisodeRecorder(ReachEnv(), tmp_path), tmp_path / "episodes.journal", []
    for _ in range(4):
        recorder.reset()
        for _ in range(20):
            recorder.step(recorder.action_space.sample())
        ends.append(path.stat().st_size)
    flip_bit(path, ends[offset < 0] + offset)
    with pytest.warns(UserWarning, match=f"corrupted in bytes {ends[0]} to {ends[1]}"):
        np.testing.assert_array_equal(load_dataset(path).actions, recorder.dataset().select([0, 2, 3]).actions)
    flip_bit(path, len(MAGIC) + 20)
    with pytest.raises(ValueError, match="header is truncated or corrupted"):
        load_dataset(path)
