"""Minari's root directory: valid ids, listing, and retries of interrupted downloads."""

import shutil

import gymnasium as gym
import minari
import numpy as np
import pytest
from helpers import make_log
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from sb3_rvs import EpisodeRecorder, collect, load_dataset
from sb3_rvs.common.files import write_atomically

DATASET_ID = "remote/walk-v0"


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def remote(root, tmp_path, monkeypatch):
    """Return the published copy of ``DATASET_ID``. Like Minari, the mock download skips a directory that exists."""

    def download_dataset(dataset_id):
        if not (root / dataset_id).exists():
            shutil.copytree(tmp_path / "remote", root / dataset_id)

    load_dataset(make_log()).save(tmp_path / "remote")
    monkeypatch.setattr("minari.download_dataset", download_dataset)
    return tmp_path / "remote"


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["a/walk-v0", "walk", "mine/walk.1-v0", "data/walk-v0", "mine/data/walk-v0"])
def test_id_that_breaks_listing_raises_before_writing(name, root):
    with pytest.raises(ValueError, match="id like mine/walk-v0"):
        load_dataset(make_log()).save(root / name)
    with pytest.raises(ValueError, match="id like mine/walk-v0"):
        collect("CartPole-v1", "random", 5, path=root / name)
    assert not list(root.iterdir())


@pytest.mark.filterwarnings("error")
def test_valid_ids_are_listed_also_behind_symlink(root, tmp_path):
    (tmp_path / "disk").mkdir()
    for name in ("linked", "a"):
        (root / name).symlink_to(tmp_path / "disk")
    data, names = load_dataset(make_log()), {"w-v0", "ab/c/data-v12", "linked/walk-v0"}
    with pytest.raises(ValueError, match="id like"):
        data.save(root / "a/walk-v0")
    (root / "a").unlink()
    for name in names:
        data.save(root / name)
    assert minari.list_local_datasets().keys() == names


def test_listing_ignores_staging_journals_and_interrupted_recordings(root):
    path = root / "mine/walk-v0"
    with pytest.raises(ZeroDivisionError), EpisodeRecorder(gym.make("CartPole-v1"), path) as recorder:
        recorder.reset()
        recorder.step(0)
        raise ZeroDivisionError
    with EpisodeRecorder(gym.make("CartPole-v1", max_episode_steps=1), path) as recorder:
        recorder.reset()
        with pytest.warns(UserWarning, match="interrupted-1"):
            recorder.step(0)
        with write_atomically(root / "mine/other") as staging_path:
            (staging_path / "data").mkdir(parents=True)
            assert not minari.list_local_datasets()
            (staging_path / "data").rmdir()
    assert list(minari.list_local_datasets()) == ["mine/walk-v0"] and load_dataset(path / "interrupted-1").partial


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_truncated", [False, True])
@pytest.mark.parametrize("pattern", ["*", "metadata.json", "main_data.hdf5"])
def test_interrupted_download_is_retried(pattern, is_truncated, root, remote):
    directory = shutil.copytree(remote, root / DATASET_ID)
    for path in directory.glob(f"data/{pattern}"):
        path.write_bytes(path.read_bytes()[:200]) if is_truncated else path.unlink()
    (directory / "notes.txt").write_text("mine")
    assert load_dataset(DATASET_ID).n_transitions == 12
    assert (directory / "notes.txt").read_text() == "mine" and list(directory.parent.iterdir()) == [directory]


@pytest.mark.parametrize("name", ["1/part-0.arrow", "1/metadata.json"])
def test_interrupted_arrow_download_is_retried(name, root, remote):
    shutil.rmtree(remote / "data")
    storage = MinariStorage.new(remote / "data", *[gym.spaces.Discrete(2)] * 2, data_format="arrow")
    arrays = {"actions": np.array([1]), "rewards": [1.0], "terminations": [True], "truncations": [False]}
    storage.update_episodes([EpisodeBuffer(observations=np.array([0, 1]), **arrays)] * 2)
    (shutil.copytree(remote, root / DATASET_ID) / "data" / name).unlink()
    assert load_dataset(DATASET_ID).n_episodes == 2


@pytest.mark.parametrize(("error", "expected"), [(ConnectionError, ValueError), (KeyboardInterrupt,) * 2])
def test_failed_downloads_change_no_file_and_allow_a_retry(error, expected, root, remote, monkeypatch):
    def fail_download(dataset_id):
        (root / dataset_id).mkdir(parents=True)
        raise error

    with monkeypatch.context() as patch:
        patch.setattr("minari.download_dataset", fail_download)
        for _ in range(2):
            with pytest.raises(expected):
                load_dataset(DATASET_ID)
            (root / DATASET_ID / "notes.txt").open("a").close()
        with pytest.raises(expected):
            load_dataset(DATASET_ID)
    assert [path.name for path in (root / "remote").rglob("*")] == ["walk-v0", "notes.txt"]
    assert load_dataset(DATASET_ID).n_transitions == 12


def test_backup_of_killed_retry_is_merged(root, remote):
    (root / DATASET_ID / "data").mkdir(parents=True)
    (backup := root / "remote/.walk-v0.before-download-1").mkdir()
    (backup / "notes.txt").touch()
    assert load_dataset(DATASET_ID).n_transitions == 12 and (root / DATASET_ID / "notes.txt").exists()


def test_download_never_deletes_or_replaces_user_data(root, remote):
    load_dataset(make_log((7,))).save(directory := root / DATASET_ID)
    (directory / "data/main_data.hdf5").write_bytes(b"corrupted")
    files = read_files(directory)
    with pytest.raises(ValueError, match=r"other metadata.*files are unchanged"):
        load_dataset(DATASET_ID)
    assert read_files(directory) == files
    (directory / "data/metadata.json").unlink()
    files = read_files(directory)
    with pytest.warns(UserWarning, match="now in .*before-download-1"):
        assert load_dataset(DATASET_ID).n_transitions == 12
    assert read_files(directory / "before-download-1") == files


def test_complete_dataset_with_an_error_is_not_downloaded(root, monkeypatch):
    load_dataset(make_log()).save(root / DATASET_ID)
    (root / DATASET_ID / "data/sb3_rvs.checksums").write_text("{")
    monkeypatch.setattr("minari.download_dataset", lambda _: pytest.fail("downloaded"))
    with pytest.raises(ValueError, match="checksum"):
        load_dataset(DATASET_ID)
