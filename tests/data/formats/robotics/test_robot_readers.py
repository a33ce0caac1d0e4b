"""Format-specific behavior of the robot readers, and their errors for invalid files."""

import json
import pickle
import shutil

import h5py
import numcodecs
import numpy as np
import pytest
from robot_files import (
    LENGTHS,
    LFS_POINTER,
    each,
    edit_hdf5,
    write_lerobot,
    write_maniskill,
    write_robomimic,
    write_zarr,
    zip_directory,
)

from sb3_rvs import load_dataset


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"episode_ends": None}, "no 'meta/episode_ends'"),
        ({"action": None}, "no 'data/action'.*grip, state"),
        ({"state": None}, "Pass observation_keys. The available keys are: grip"),
        ({"episode_ends": np.array([5, 3, 41])}, "nondecreasing integers, but entry 1 is 3"),
        ({"episode_ends": np.array([5, 40])}, "'data/state' has 41 rows, but 'meta/episode_ends' ends at 40"),
        ({"state": np.where(np.arange(41) == 6, np.nan, 1)}, "In episode 1: 'state' contains NaN at row 1"),
    ],
)
def test_invalid_zarr_raises(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(write_zarr(tmp_path, **changes))


@pytest.mark.parametrize(("zarr_format", "chunk"), [(2, "data/state/1.0"), (3, "data/state/c/1/0")])
def test_truncated_or_missing_zarr_chunk_raises(tmp_path, zarr_format, chunk):
    path = write_zarr(tmp_path, zarr_format=zarr_format)
    (path / chunk).write_bytes((path / chunk).read_bytes()[:20])
    # The Blosc codec raises its own ValueError, whose message is kept.
    with pytest.raises(ValueError, match=r"demos\.zarr: (it is truncated, corrupted|the blosc header declares)"):
        load_dataset(path)
    (path / chunk).unlink()
    for source in (path, zip_directory(path)):
        with pytest.raises(ValueError, match=f"chunk '{chunk}' is missing"):
            load_dataset(source)
    assert len(load_dataset(path, observation_keys="grip")) == len(load_dataset(path, allow_missing_chunks=True)) == 12


def test_zip_with_several_stores_raises(tmp_path):
    for name in "ab":
        write_zarr(tmp_path / "both" / name)
    with pytest.raises(ValueError, match="several zarr stores"):
        load_dataset(zip_directory(tmp_path / "both"))


@pytest.mark.parametrize("dtype", ["<f4", "|O"])
@pytest.mark.parametrize("codec_config", [{"compressor": {"id": "pickle"}}, {"filters": [{"id": "pickle"}]}])
def test_zarr_pickle_codec_never_runs(tmp_path, monkeypatch, dtype, codec_config):
    path = write_zarr(tmp_path)
    header = path / "data/grip/.zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"dtype": dtype, "compressor": None} | codec_config))
    (path / "data/grip/0").write_bytes(pickle.dumps(np.ones(16, np.float32)))
    monkeypatch.setattr(numcodecs.Pickle, "decode", lambda *_: pytest.fail("A pickle was loaded."))
    assert len(load_dataset(path)) == len(LENGTHS)
    with pytest.raises(ValueError, match=r"'data/grip' is .*codec"):
        load_dataset(path, observation_keys="grip")


def test_robomimic_masks(tmp_path):
    path = write_robomimic(tmp_path)
    assert [episode.observations[0, 1] for episode in load_dataset(path, mask="valid")] == [2, 10]
    edit_hdf5(path, {"mask/empty": np.array([], "S7"), "mask/stale": ["demo_40"]})
    messages = {"test": "masks are: empty, stale, valid", "empty": "lists no demonstration", "stale": "lists demo_40"}
    for mask, message in messages.items():
        with pytest.raises(ValueError, match=message):
            load_dataset(path, mask=mask)


def test_robomimic_with_only_observations_and_actions(tmp_path):
    missing = each("data/demo_{}/next_obs") | each("data/demo_{}/rewards") | each("data/demo_{}/dones")
    data = load_dataset(edit_hdf5(write_robomimic(tmp_path), missing))
    assert data.episode_lengths.tolist() == LENGTHS and data.final_observation_missing.all()
    assert not data.has_rewards and not data.terminations.any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (each("data/demo_{}/obs"), "no observations.*dataset_states_to_obs"),
        ({"data/demo_2/obs/grip": None}, "demo_2 has no array 'obs/grip'"),
        ({"data/demo_2/actions": None}, "demo_2 has no array 'actions'"),
        ({"data/demo_2/rewards": None}, "In demo_2: Of this demonstration and demo_0, only one has rewards"),
        ({"data/demo_2/rewards": np.ones(3)}, "In demo_2: .*'rewards' has 3 rows, but there are 4 actions"),
        ({"data/demo_2/obs/grip": np.ones(3)}, "In demo_2: .*'obs/grip' has 3 rows"),
        ({"data/demo_2/next_obs/grip": np.ones((4, 2))}, r"In demo_2: 'grip' has rows of shape \(2,\)"),
        ({"data/demo_2/actions": np.ones((4, 3))}, r"'actions' has rows of shape \(3,\), but demo_0 has \(2,\)"),
    ],
)
def test_invalid_robomimic_raises(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(edit_hdf5(write_robomimic(tmp_path), changes))


def test_maniskill_2_terminates_on_success(tmp_path):
    missing = each("traj_{}/terminated") | each("traj_{}/truncated") | each("traj_{}/rewards")
    data = load_dataset(edit_hdf5(write_maniskill(tmp_path, flat=True), missing))
    assert data.episode_terminated.tolist() == [index != 1 for index in range(12)] and not data.has_rewards
    assert len(data.filter(lambda episode: episode.infos["success"].any())) == 11


def test_maniskill_group_key_expands_and_empty_trajectory_is_skipped(tmp_path):
    data = load_dataset(write_maniskill(tmp_path, lengths=[0, 3, 2]), observation_keys="agent")
    assert list(data.metadata["observation_columns"]) == ["agent/state", "agent/grip"] and len(data) == 2


@pytest.mark.parametrize("layout", ["missing", "empty group", "empty rows"])
def test_maniskill_without_observations(tmp_path, layout):
    changes = each("traj_{}/obs", lambda n: np.ones((n + 1, 0)) if layout == "empty rows" else None)
    path = edit_hdf5(write_maniskill(tmp_path), changes)
    if layout == "empty group":
        with h5py.File(path, "a") as file:
            file.create_group("traj_0/obs")
    with pytest.raises(ValueError, match=r"no observations.*obs_mode 'none'.*replay_trajectory"):
        load_dataset(path)


def test_maniskill_with_observations_of_the_wrong_length(tmp_path):
    with pytest.raises(ValueError, match=r"In traj_2: .*'obs' has 9 rows, but there are 4 actions"):
        load_dataset(edit_hdf5(write_maniskill(tmp_path, flat=True), {"traj_2/obs": np.ones((9, 2))}))


def test_lerobot_is_split_at_missing_frames(tmp_path):
    path = write_lerobot(tmp_path, [5, 3, 4], edit=lambda rows: rows[:2] + rows[3:8] + rows[9:])
    with pytest.warns(UserWarning, match=r"2 episode\(s\) lack frames, first episode 0"):
        data = load_dataset(path)
    assert data.episode_lengths.tolist() == [2, 2, 3, 3] and data.episode_partial.tolist() == [True, True, False, True]


def test_lerobot_success_flag_overrides_done_flag(tmp_path):
    def edit(rows):
        return [row | {"next.done": True, "next.success": row["episode_index"] == 1} for row in rows]

    assert load_dataset(write_lerobot(tmp_path, [5, 3, 4], edit=edit)).episode_terminated.tolist() == [0, 1, 0]


def drop_column(rows, column):
    return [{key: value for key, value in row.items() if key != column} for row in rows]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: [*rows, rows[6]], "Episode 1 has frame 1 more than once"),
        (lambda rows: drop_column(rows, "frame_index"), r"episode_000000.parquet: It has no column 'frame_index'"),
        (lambda rows: rows[:5] + drop_column(rows[5:], "next.reward"), "only one has 'next.reward'"),
        (lambda rows: [rows[0] | {"action": [1.0]}, *rows[1:]], "'action' has rows of different lengths"),
        (lambda rows: [rows[0] | {"action": None}, *rows[1:]], "'action' has empty cells"),
        (lambda rows: [rows[0] | {"action": [1.0, None]}, *rows[1:]], "'action' has empty cells"),
    ],
)
def test_invalid_lerobot_rows_raise(tmp_path, edit, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(write_lerobot(tmp_path, version="v2.0", edit=edit))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("meta/info.json", '{"codebase_version": "v4.0"}', "codebase_version is 'v4.0'.*v2.x and v3.x"),
        ("meta/info.json", '{"codebase_version": "v3.0"}', "'features' must give"),
        ("meta/info.json", '{"codebase_version": "v3.0", "features": {}}', "no feature 'action'"),
        ("meta/info.json", "{", "info.json: Expecting"),
        ("meta", None, "no meta/info.json"),
        ("data", None, "no parquet files"),
        ("data/chunk-000/file-001.parquet", LFS_POINTER, "file-001.parquet: it is a Git LFS pointer.*git lfs pull"),
        ("data/chunk-000/file-001.parquet", "PAR1 and then nothing", "Cannot read .*file-001.parquet"),
    ],
)
def test_invalid_lerobot_files_raise(tmp_path, name, text, message):
    path = write_lerobot(tmp_path)
    shutil.rmtree(path / name) if text is None else (path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        load_dataset(path)


def test_lerobot_video_without_location_raises(tmp_path):
    with pytest.raises(ValueError, match=r"camera 'observation\.image': meta/episodes .* do not locate its video"):
        load_dataset(write_lerobot(tmp_path), observation_keys="observation.image")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_lerobot_info_with_windows_encoding(tmp_path, encoding):
    info = write_lerobot(tmp_path) / "meta/info.json"
    info.write_text(info.read_text(), encoding=encoding, newline="\r\n")
    assert load_dataset(info.parents[1]).episode_lengths.tolist() == LENGTHS


@pytest.mark.parametrize("name", ["demos.hdf5", "demos.zarr.zip"])
def test_git_lfs_pointer_raises(tmp_path, name):
    (tmp_path / name).write_text(LFS_POINTER)
    with pytest.raises(ValueError, match="Git LFS pointer"):
        load_dataset(tmp_path / name)
