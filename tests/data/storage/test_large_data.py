"""Memory use: reading in chunks, errors for data that does not fit, and training from an on-disk cache."""

import dataclasses
import errno
import gc
import io
import os
import shutil
import sys
import tracemalloc
import zipfile

import h5py
import minari
import numpy as np
import pytest
from helpers import (
    OBSERVATION_SPACES,
    VECTOR,
    NoiseEnv,
    ReachEnv,
    have_same_weights,
    make_log,
    make_small_model,
    run_python,
)
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_rvs import BC, OfflineDataset, collect, load_dataset, relabel
from sb3_rvs.algorithms.registry import ALGORITHMS
from sb3_rvs.cli.main import main
from sb3_rvs.data.storage.memory import GrowableArray, copy_array, insert_rows


def write_log(path, log):
    if path.suffix == ".npz":
        np.savez_compressed(path, **log)
    elif path.suffix == ".hdf5":
        with h5py.File(path, "w") as file:
            file.update(log)
    else:
        load_dataset(log).save(path)
    return path


def assert_datasets_equal(first, second):
    def get_contents(dataset):
        return {
            name: value
            for name, value in vars(dataset).items()
            if name not in ("cache", "step_episodes", "needs_time_limit", "action_type_inferred", "linked_files")
        }

    np.testing.assert_equal(get_contents(first), get_contents(second))


def make_random_log(n_steps, length=1000):
    rng = np.random.default_rng(0)
    return {
        "observations": rng.random((n_steps, 17), np.float32),
        "actions": rng.random((n_steps, 6), np.float32),
        "rewards": rng.random(n_steps, np.float32),
        "timeouts": np.arange(n_steps) % length == length - 1,
    }


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("sb3_rvs.data.storage.memory.CHUNK_BYTES", 96)


@pytest.mark.parametrize("spare_rows", [0, 40])
@pytest.mark.parametrize("seed", range(5))
def test_insert_rows_matches_numpy_in_chunks_and_in_place(seed, spare_rows, small_chunks):
    rng = np.random.default_rng(seed)
    rows, positions = rng.random((40, 3)), np.flatnonzero(rng.random(41) < 0.3)
    values, copied = rng.random((len(positions), 3)), copy_array(rows, spare_rows)
    result = insert_rows(copied, positions, values, in_place=True)
    np.testing.assert_array_equal(result, np.insert(rows, positions, values, axis=0))
    assert np.shares_memory(result, copied) == bool(spare_rows)


def test_growable_array_promotes_dtype_like_concatenate():
    parts = [np.int8([[1]]), np.float32([[0.1], [2]]), np.float64([[0.1]]), np.array([[True]])]
    array = GrowableArray(parts[0])
    for part in parts:
        array.append(part, "rewards")
    np.testing.assert_array_equal(array.finish(), np.concatenate(parts), strict=True)


@pytest.mark.parametrize("name", ["log.hdf5", "log.npz"])
@pytest.mark.parametrize("lengths", [(30, 11, 20), (1, 2, 1, 1, 3)])
def test_chunk_size_does_not_change_loaded_data(name, lengths, tmp_path, request):
    log = make_log(lengths, **{"infos/row": np.arange(sum(lengths))})
    log["actions"] = np.asfortranarray(np.hstack([log["actions"], -log["actions"]]))
    expected = load_dataset(log)
    request.getfixturevalue("small_chunks")
    assert_datasets_equal(load_dataset(write_log(tmp_path / name, log)), expected)


@pytest.mark.parametrize("name", ["log.hdf5", "log.npz", "minari"])
def test_peak_memory_of_loading_and_buffers_is_close_to_data_size(name, tmp_path):
    log = make_random_log(300_000)
    size, path = sum(array.nbytes for array in log.values()), write_log(tmp_path / name, log)
    make_small_model(ALGORITHMS["iql"])  # Finish the lazy imports before tracing.
    tracemalloc.start()
    try:
        data = load_dataset(path)
        for algo in ("rvs_g", "rvs_r", "iql"):
            make_small_model(ALGORITHMS[algo], None, data)
            gc.collect()
        assert size < tracemalloc.get_traced_memory()[1] < 1.6 * size
    finally:
        tracemalloc.stop()


def test_hdf5_reader_matches_minari(tmp_path):
    data = collect(NoiseEnv(OBSERVATION_SPACES["dict"], VECTOR), "random", 10, seed=0)
    infos = {"note": ["a", "b"], "deep": {"rows": np.arange(6, dtype=">i2"), "flag": np.ones(6, bool)}, "one": 3.5}
    data.episode_extras[1] = {"infos": infos, "seed": 2**63 + 5, "options": {"start": {"cell": np.array([1, 2])}}}
    data.save(tmp_path / "data")
    loaded, minari_dataset = load_dataset(tmp_path / "data"), minari.MinariDataset(tmp_path / "data/data")
    for name in ("observations", "actions", "rewards", "terminations", "truncations"):
        np.testing.assert_equal(
            [episode[name] for episode in loaded], [getattr(episode, name) for episode in minari_dataset]
        )
    np.testing.assert_equal(loaded.episode_extras[1], data.episode_extras[1] | {"infos": minari_dataset[1].infos})
    assert_datasets_equal(load_dataset(tmp_path / "data", cache=tmp_path / "cache"), loaded)


@pytest.mark.parametrize("name", ["log.hdf5", "log.npz", "minari"])
def test_cache_matches_source(name, tmp_path):
    source = write_log(tmp_path / name, make_log(**{"infos/row": np.arange(12)}))
    built = load_dataset(source, cache=tmp_path / "cache")
    for data in (built, load_dataset(source, cache=tmp_path / "cache"), load_dataset(tmp_path / "cache")):
        assert_datasets_equal(data, load_dataset(source))
        assert not data.observations.flags.writeable
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(["cache", name])
    assert_datasets_equal(built.select([2, 0]), load_dataset(source).select([2, 0]))


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.filterwarnings("error::UserWarning")
def test_training_from_a_cache_gives_the_same_weights(algo, tmp_path):
    data = collect(ReachEnv(), "random", 60, seed=0)
    mapped = load_dataset(data, cache=tmp_path / "cache")
    models = [
        make_small_model(ALGORITHMS[algo], None, source, validation_fraction=0.3).learn(4) for source in (data, mapped)
    ]
    assert have_same_weights(*models)
    model = make_small_model(ALGORITHMS[algo], None, mapped, device="cpu")
    assert model.replay_buffer.observations["observation"].data_ptr() == mapped.observations["observation"].ctypes.data


def test_cache_can_be_relabeled_and_saved(tmp_path):
    data = collect("sb3_rvs/CartpoleSwingup-v0", "random", 30, seed=0)
    relabel(load_dataset(data.without_rewards(), cache=tmp_path / "cache"), data.env_id).save(tmp_path / "saved")
    np.testing.assert_allclose(load_dataset(tmp_path / "saved").rewards, data.rewards)


def test_stale_cache_and_non_cache_directory_are_not_overwritten(tmp_path):
    source, cache = write_log(tmp_path / "log.hdf5", make_log()), tmp_path / "cache"
    assert main(["inspect", str(source), "--cache", str(cache)]) == 0
    assert load_dataset(source, time_limit=9, cache=cache).horizon == 9
    with pytest.raises(ValueError, match="options have changed"):
        load_dataset(source, split_on="flags", cache=cache)
    for other in (write_log(source, make_log((4, 4))), make_log()):
        with pytest.raises(ValueError, match="Delete it or choose a new directory"):
            load_dataset(other, cache=cache)
    assert load_dataset(cache).n_transitions == 12
    with pytest.raises(ValueError, match="is not a cache"):
        load_dataset(source, cache=tmp_path)


def test_cache_keeps_time_limit_and_raises_if_another_changes_episodes(tmp_path):
    source = write_log(tmp_path / "log.npz", make_log((12,), timeouts=None, next_observations=None))
    assert len(load_dataset(source, time_limit=4, cache=tmp_path / "cut")) == 3
    assert load_dataset(tmp_path / "cut").time_limit == 4 and len(load_dataset(source, cache=tmp_path / "whole")) == 1
    with pytest.raises(ValueError, match="time limit None, not 4"):
        load_dataset(tmp_path / "whole", time_limit=4)


@pytest.mark.parametrize("name", ["linked", "real/data/metadata.json"])
def test_source_change_is_detected_through_symlinks_and_in_sibling_files(name, tmp_path):
    real = write_log(tmp_path / "real", make_log())
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/data").symlink_to(real / "data")
    load_dataset(tmp_path / name, cache=tmp_path / "cache")
    os.utime(real / "data/main_data.hdf5", ns=(1, 1))
    with pytest.raises(ValueError, match="have changed"):
        load_dataset(tmp_path / name, cache=tmp_path / "cache")
    with pytest.raises(ValueError, match="its own source"):
        load_dataset(real, cache=real / "cache")


def test_cached_data_is_read_only_and_usable_after_directory_is_deleted(tmp_path):
    class InPlaceHalvingExtractor(FlattenExtractor):
        def forward(self, observations):
            return observations.div_(2)

    data = load_dataset(make_log(), cache=tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    model = make_small_model(BC, None, data, policy_kwargs={"features_extractor_class": InPlaceHalvingExtractor}).learn(
        2
    )
    assert len(model.predict(data.observations)[0]) == 15 and data.observations.max() == 5 and len(data.prefix(8)) == 2
    with pytest.raises(ValueError, match="NaN"):
        dataclasses.replace(data, observations=data.observations * np.nan)


def test_failed_cache_build_leaves_no_files_and_corruption_error_names_cache(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="No space"):
        patch.setattr("numpy.save", lambda *_: (_ for _ in ()).throw(OSError(errno.ENOSPC, "No space left on device")))
        load_dataset(make_log(), cache=tmp_path / "cache")
    assert not list(tmp_path.iterdir())
    load_dataset(make_log(), cache=tmp_path / "cache")
    os.truncate(tmp_path / "cache/0.npy", 140)
    with pytest.raises(ValueError, match=r"Cannot read .*cache"):
        load_dataset(tmp_path / "cache")


def write_oversized_file(path, n_rows):
    """Write a small file whose headers declare ``n_rows`` rows."""
    shapes = {"observations": (n_rows, 100), "actions": (n_rows, 2), "terminals": (n_rows,)}
    if path.suffix == ".hdf5":
        with h5py.File(path, "w") as file:
            for name, shape in shapes.items():
                file.create_dataset(name, shape, "f4", chunks=True)
    elif path.suffix == ".npz":
        with zipfile.ZipFile(path, "w") as archive:
            for name, shape in shapes.items():
                header = {"descr": "<f4", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(content := io.BytesIO(), header)
                archive.writestr(f"{name}.npy", content.getvalue())
    else:
        storage = minari.MinariDataset(write_log(path, make_log()) / "data").storage
        storage.update_metadata({"total_steps": n_rows * 40})
    return path


@pytest.mark.parametrize("name", ["log.hdf5", "log.npz", "minari"])
def test_oversized_declared_shape_raises_before_reading(name, tmp_path):
    path = write_oversized_file(tmp_path / name, 10**12)
    with pytest.raises(ValueError, match=r"GB of memory.*cache="):
        load_dataset(path)
    with pytest.raises(ValueError, match="Choose another disk"):
        load_dataset(path, cache=tmp_path / "cache")


MEMORY_LIMIT_SCRIPT = """
import resource, sys, psutil
from sb3_rvs import BC, load_dataset

def train(data):
    return BC("MlpPolicy", None, data, device="cpu", policy_kwargs={"net_arch": [8]}).learn(20)

train(sys.argv[2])
resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 100_000_000,) * 2)
try:
    load_dataset(sys.argv[1])
except ValueError as error:
    print(error)
print(train(load_dataset(sys.argv[1], cache=sys.argv[3])).dataset.observations.nbytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA excludes memory-mapped files only on Linux")
def test_suggested_cache_works_under_memory_limit(tmp_path):
    paths = write_oversized_file(tmp_path / "large.hdf5", 500_000), write_log(tmp_path / "small.hdf5", make_log())
    output = run_python("-c", MEMORY_LIMIT_SCRIPT, *paths, tmp_path / "cache")
    assert "exceeds this process's limit. Train from the disk" in output and int(output.split()[-1]) > 200_000_000


def test_episodes_that_exceed_available_memory_raise(monkeypatch):
    data = load_dataset(make_random_log(5000))
    monkeypatch.setattr("sb3_rvs.data.storage.memory.UNCHECKED_BYTES", 100_000)
    monkeypatch.setattr("sb3_rvs.data.storage.memory.get_available_memory", lambda: 1000)
    with pytest.raises(ValueError, match="cache="):
        OfflineDataset.from_episodes(data, None, None)
