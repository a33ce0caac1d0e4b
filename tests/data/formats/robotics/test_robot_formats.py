"""Behavior common to all robot formats: zarr, robomimic, ManiSkill and LeRobot."""

import sys
import tracemalloc

import h5py
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from helpers import NoiseEnv, make_log, make_small_model, run_python
from robot_files import (
    LENGTHS,
    each,
    edit_hdf5,
    make_demonstration,
    make_images,
    write_lerobot,
    write_maniskill,
    write_robomimic,
    write_zarr,
    zip_directory,
)
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_rvs import BC, load_dataset
from sb3_rvs.cli.main import main

# Each format's writer, the prefix of its keys, and whether it has final observations and rewards.
FORMATS = {
    "zarr 2": (write_zarr, "", False, False),
    "zarr 3": (lambda directory: write_zarr(directory, zarr_format=3), "", False, False),
    "zarr zip": (lambda directory: zip_directory(write_zarr(directory)), "", False, False),
    "zip_directory zarr directory": (
        lambda directory: zip_directory(write_zarr(directory), "demos.zarr"),
        "",
        False,
        False,
    ),
    "robomimic": (write_robomimic, "", True, True),
    "maniskill": (write_maniskill, "agent/", True, True),
    "lerobot 2": (lambda directory: write_lerobot(directory, version="v2.1"), "observation.", False, True),
    "lerobot 3": (write_lerobot, "observation.", False, True),
}
WRITERS = [write_zarr, write_robomimic, write_maniskill, write_lerobot]


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_each_demonstration_is_one_episode(tmp_path, name, is_saved):
    write, prefix, has_final, has_rewards = FORMATS[name]
    data = load_dataset(write(tmp_path), observation_keys=[f"{prefix}state", f"{prefix}grip"])
    if is_saved:
        data.save(tmp_path / "copy")
        data = load_dataset(tmp_path / "copy")
    assert data.episode_lengths.tolist() == LENGTHS and not data.episode_partial.any()
    assert data.has_rewards == has_rewards and data.rewards.sum() == has_rewards * sum(LENGTHS)
    assert list(data.metadata["observation_columns"].items()) == [(f"{prefix}state", [0, 2]), (f"{prefix}grip", [2, 3])]
    assert isinstance(data.action_space, spaces.Box) and data.spaces_inferred
    for index, episode in enumerate(data):
        observations, actions = make_demonstration(index, len(episode))
        expected = np.column_stack(list(observations.values()))
        expected[-1] = expected[-1 if has_final else -2]
        np.testing.assert_array_equal(episode.observations, expected)
        np.testing.assert_array_equal(episode.actions, actions)
        assert episode.final_observation_missing != has_final
        is_terminal = has_rewards and index != 1
        assert episode.terminations.tolist() == [False] * (len(episode) - 1) + [is_terminal]
        assert episode.truncations.tolist() == [False] * (len(episode) - 1) + [not is_terminal]


@pytest.mark.parametrize(
    ("write", "keys"),
    [
        (write_zarr, ["state"]),
        (write_robomimic, ["grip", "state"]),
        (write_maniskill, ["agent/state", "agent/grip"]),
        (lambda directory: write_maniskill(directory, flat=True), ["obs"]),
        (write_lerobot, ["observation.grip", "observation.state"]),
    ],
)
def test_default_keys(tmp_path, write, keys):
    path = write(tmp_path)
    assert list(load_dataset(path).metadata["observation_columns"]) == keys
    assert list(load_dataset(path, observation_keys=keys[0]).metadata["observation_columns"]) == keys[:1]


@pytest.mark.parametrize("write", WRITERS)
def test_env_time_limit_does_not_split_demonstrations(tmp_path, write):
    path = write(tmp_path)
    env = TimeLimit(NoiseEnv(load_dataset(path).observation_space, spaces.Box(0, 20, (2,))), 3)
    data = make_small_model(BC, env, path).learn(2).dataset
    assert data.episode_lengths.tolist() == LENGTHS and data.action_space == env.action_space


def test_env_with_dict_space_of_same_keys(tmp_path):
    path = write_robomimic(tmp_path)
    subspaces = {"state": spaces.Box(0, 20, (2,)), "grip": spaces.Box(0, 200, (1,))}
    data = make_small_model(BC, NoiseEnv(spaces.Dict(subspaces), spaces.Box(0, 20, (2,))), path).learn(2).dataset
    np.testing.assert_array_equal(data[2].observations["state"], make_demonstration(2, 4)[0]["state"])
    assert "observation_columns" not in data.metadata
    with pytest.raises(ValueError, match=r"has the keys \['grip', 'state'\], the space has \['grip'\]"):
        load_dataset(
            path,
            NoiseEnv(spaces.Dict(grip=subspaces["grip"]), spaces.Box(0, 20, (2,))),
            observation_keys=["grip", "state"],
        )


@pytest.mark.parametrize("name", ["zarr", "robomimic", "maniskill"])
def test_image_key_gives_dict_space(tmp_path, name):
    if name == "zarr":
        path, keys = write_zarr(tmp_path, img=make_images(sum(LENGTHS)).astype(np.float32)), ["img", "state"]
    elif name == "robomimic":
        path = edit_hdf5(write_robomimic(tmp_path), each("data/demo_{}/obs/front_image", make_images))
        keys = ["front_image", "state"]
    else:
        path = edit_hdf5(write_maniskill(tmp_path), each("traj_{}/obs/camera/rgb", lambda n: make_images(n + 1)))
        keys = ["camera/rgb", "agent/state"]
    assert isinstance(load_dataset(path).observation_space, spaces.Box)
    load_dataset(path, observation_keys=keys).save(tmp_path / "copy")
    data, (image, state) = load_dataset(tmp_path / "copy"), (key.replace("/", "_") for key in keys)
    assert data.observation_space[image] == spaces.Box(0, 255, (36, 36, 3), np.uint8)
    assert data.observation_space[state].shape == (2,) and (data.observations[image] == 7).all()
    assert make_small_model(BC, dataset=data).learn(1).num_timesteps == 1


@pytest.mark.parametrize(("write", "group"), [(write_robomimic, "data/demo_0"), (write_maniskill, "traj_0")])
def test_unused_images_are_not_loaded(tmp_path, write, group):
    path = write(tmp_path)
    with h5py.File(path, "a") as file:
        file.create_dataset(f"{group}/obs/image", (5, 3000, 3000, 3), np.uint8)
        file.create_dataset(f"{group}/obs/depth", (5, 3000, 3000), np.float32)
    tracemalloc.start()
    load_dataset(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observation_keys": "pose"}, r"names 'pose'.*available keys are: .*grip"),
        ({"observation_keys": []}, "a key or a list of keys"),
        ({"observation_keys": {"state"}}, "a key or a list of keys"),
        ({"observation_key": "state"}, "'observation_key' is not an option.*are: observation_keys"),
    ],
)
def test_invalid_keys_and_options_raise(tmp_path, write, options, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(write(tmp_path), **options)


def test_unsupported_option_raises_for_other_sources(tmp_path):
    data = load_dataset(make_log())
    np.savez(tmp_path / "log.npz", **make_log())
    np.savez(tmp_path / "episode_0_1.npz", observation=np.ones((2, 3)), action=np.ones((2, 1)), discount=np.ones(2))
    files = [edit_hdf5(tmp_path / "log.h5", make_log()), *tmp_path.glob("*.npz"), tmp_path]
    buffer = ReplayBuffer(4, data.observation_space, data.action_space)
    for source in (data, make_log(), buffer, "sb3_rvs/cartpole-mixed-v0", *files):
        with pytest.raises(ValueError, match="'observation_keys' is not an option for"):
            load_dataset(source, observation_keys="state")


@pytest.mark.parametrize(
    ("write", "module", "extra"),
    [(write_zarr, "zarr", "zarr"), (write_robomimic, "h5py", "hdf5"), (write_lerobot, "pyarrow.parquet", "arrow")],
)
def test_import_error_names_extra(tmp_path, monkeypatch, write, module, extra):
    path = write(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"sb3_rvs\[{extra}\]"):
        load_dataset(path)


def test_reading_does_not_import_torch(tmp_path):
    code = "import sys, sb3_rvs; [sb3_rvs.load_dataset(p).map(lambda e: e) for p in sys.argv[1:]]; print(*sys.modules)"
    assert "torch" not in run_python("-c", code, *(write(tmp_path) for write in WRITERS)).split()


def test_cli_accepts_observation_keys(tmp_path, capsys):
    source, copy = str(write_robomimic(tmp_path)), str(tmp_path / "copy")
    assert main(["convert", source, copy, "--observation-keys", "state", "grip"]) == main(["inspect", copy]) == 0
    assert "Observation columns: 0:2 state 2:3 grip" in " ".join(capsys.readouterr().out.split())
    assert main(["inspect", source, "--observation-keys", "grip", "grip"]) == 1
    assert "'grip' more than once" in capsys.readouterr().err


def test_observation_keys_are_reordered_to_match_first_dataset(tmp_path):
    path = write_robomimic(tmp_path)
    data = load_dataset(path, observation_keys=["state", "grip"])
    make_small_model(BC, dataset=data).save(tmp_path / "model")
    model = BC.load(tmp_path / "model", dataset=path)  # The file's default key order is the reverse.
    np.testing.assert_array_equal(model.dataset.observations, data.observations)
    np.testing.assert_array_equal(data.join(load_dataset(path)).observations, np.tile(data.observations, (2, 1)))
    with pytest.raises(ValueError, match=r"widths \{'grip': 1\}, but the earlier ones have \{'state': 2, 'grip': 1\}"):
        model.set_dataset(load_dataset(path, observation_keys="grip"))


def test_env_with_nested_dict_space(tmp_path):
    agent = spaces.Dict([("state", spaces.Box(0, 20, (2,))), ("grip", spaces.Box(0, 200, (1,)))])
    path, env = write_maniskill(tmp_path), NoiseEnv(spaces.Dict(agent=agent), spaces.Box(0, 20, (2,)))
    assert load_dataset(path, env)[2].observations["agent"]["state"][1].tolist() == [2, 1]
    assert make_small_model(BC, env, path).dataset[2].observations["agent"][1].tolist() == [101, 2, 1]


@pytest.mark.parametrize(("write", "name"), [(write_robomimic, "data/demo_3"), (write_maniskill, "traj_3")])
def test_demonstration_with_nonstandard_name_is_read(tmp_path, write, name):
    with h5py.File(path := write(tmp_path), "a") as file:
        file.move(name, f"{name}_mirror")
    assert load_dataset(path).episode_lengths.tolist() == [*LENGTHS[:3], *LENGTHS[4:], LENGTHS[3]]
