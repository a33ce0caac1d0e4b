"""Cameras of ALOHA, zarr, robomimic and ManiSkill, and how learners and commands select cameras."""

import numpy as np
import pytest
import torch as th
from camera_files import FRONT, SIZE, WRIST, draw_number, read_numbers, write_aloha, write_camera_lerobot
from gymnasium import spaces
from robot_files import edit_hdf5, write_maniskill, write_robomimic, write_zarr, zip_directory
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_rvs import BC, AutoLearner, load_dataset
from sb3_rvs.cli.main import main
from sb3_rvs.training.callbacks import SpacesOnlyEnv

SMALL = {"batch_size": 2, "policy_kwargs": {"net_arch": [8]}, "device": "cpu"}


def draw_numbers(numbers):
    return np.array([draw_number(number) for number in numbers])


@pytest.mark.parametrize("is_compressed", [False, True])
def test_aloha_directory_and_file(tmp_path, is_compressed):
    lengths = [3, *[1] * 9, 2]
    data = load_dataset(write_aloha(tmp_path, lengths, is_compressed), image_size=(8, 24))
    assert data.episode_lengths.tolist() == lengths and not data.has_rewards
    assert list(data.observations) == ["images_top", "images_wrist", "qpos"]
    assert read_numbers(data.observations["images_top"]) == data.observations["qpos"][:, 0].tolist()
    assert data.metadata["camera_sizes"]["images_wrist"] == list(SIZE)
    single = load_dataset(tmp_path / "episode_10.hdf5", observation_keys=["images/wrist", "qvel"])
    assert read_numbers(single.observations["images_wrist"]) == [2688, 2689, 2689]
    assert single.observation_space["images_wrist"].shape == (48, 96, 3) and single.actions[:, 0].tolist() == [641, 642]
    with pytest.warns(UserWarning, match=r"cameras \['images/top', 'images/wrist'\] are not read"):
        assert load_dataset(tmp_path, episodes=[0, 10]).observations.shape == (7, 2)


def test_mobile_aloha_base_action_is_appended(tmp_path):
    path = edit_hdf5(write_aloha(tmp_path, [2]) / "episode_0.hdf5", {"base_action": [[7.0, 8.0]] * 2})
    assert load_dataset(path, observation_keys="qpos").actions.tolist() == [[1, 1, 7, 8], [2, 1, 7, 8]]


@pytest.mark.parametrize("frames", [None, draw_numbers([0]), np.zeros((2, 99), np.uint8)])
def test_unreadable_aloha_camera_raises(tmp_path, frames):
    edit_hdf5(write_aloha(tmp_path, [2, 2]) / "episode_1.hdf5", {"observations/images/top": frames})
    with pytest.raises(ValueError, match=r"episode 1, camera 'images/top'.*episodes=\[0\].*\['qpos', 'images/wrist'\]"):
        load_dataset(tmp_path, image_size=(8, 24))


def test_truncated_aloha_file_can_be_omitted(tmp_path):
    path = write_aloha(tmp_path, [2, 3]) / "episode_0.hdf5"
    path.write_bytes(path.read_bytes()[:9000])
    with pytest.raises(ValueError, match=r"In episode 0: .*episode_0.hdf5: it is truncated.*episodes=\[1\]"):
        load_dataset(tmp_path, image_size=(8, 24))
    assert load_dataset(tmp_path, image_size=(8, 24), episodes=[1]).n_transitions == 3


@pytest.mark.parametrize("layout", ["uint8", "float32", "channels first", "zip"])
def test_zarr_images_are_resized(tmp_path, layout):
    frames = draw_numbers(range(20)).astype(np.float32 if layout == "float32" else np.uint8)
    path = write_zarr(
        tmp_path,
        [18, 2],
        poses=np.zeros((20, 3, 4, 4)),
        img=np.moveaxis(frames, 3, 1) if layout == "channels first" else frames,
    )
    data = load_dataset(zip_directory(path) if layout == "zip" else path, image_size=(8, 24))
    assert list(data.observations) == ["img", "state"] and data.metadata["camera_sizes"] == {"img": list(SIZE)}
    assert read_numbers(data.observations["img"]) == [*range(18), 17, 18, 19, 19]
    assert load_dataset(path, observation_keys="img").observations["img"][0].size == frames[0].size


def test_robomimic_and_maniskill_images_are_resized(tmp_path):
    frames = draw_numbers(range(4))
    changes = {"data/demo_0/obs/side_image": frames[:-1], "data/demo_0/next_obs/side_image": frames[1:]}
    robomimic = edit_hdf5(write_robomimic(tmp_path, [3]), changes)
    changes = {"traj_0/obs/sensor_data/base/rgb": frames, "traj_0/obs/sensor_data/base/depth": frames[..., :1] * 1.0}
    maniskill = edit_hdf5(write_maniskill(tmp_path, [3]), changes)
    for path, name in ((robomimic, "side_image"), (maniskill, "sensor_data_base_rgb")):
        data = load_dataset(path, image_size=(8, 24))
        assert read_numbers(data.observations[name]) == [0, 1, 2, 3] and len(data.observations) == 3
        assert data.observation_space[name].shape == (8, 24, 3) and data.metadata["camera_sizes"] == {name: list(SIZE)}
        assert load_dataset(path).observation_space.shape == (3,)


@pytest.fixture(scope="module")
def lerobot(tmp_path_factory):
    return write_camera_lerobot(tmp_path_factory.mktemp("lerobot"), [4, 3])


@pytest.mark.parametrize(("algorithm", "policy"), [(BC, "CnnPolicy"), (AutoLearner, "MultiInputPolicy")])
def test_image_policies_read_cameras_by_default(lerobot, algorithm, policy):
    model = algorithm(policy, None, lerobot, **SMALL)
    assert set(model.observation_space) == {FRONT, WRIST, "observation.state"}
    assert model.dataset.metadata["camera_sizes"][FRONT] == list(SIZE)


@pytest.mark.filterwarnings("ignore:The cameras")
def test_training_without_cameras_needs_confirmation(lerobot, tmp_path):
    load_dataset(lerobot).save(tmp_path / "saved")
    for policy, source in (("MlpPolicy", lerobot), ("MultiInputPolicy", tmp_path / "saved")):
        with pytest.raises(ValueError, match=f"{FRONT}.* were not read.*image_size.*observation_keys"):
            BC(policy, None, source, **SMALL)
    model = BC("MlpPolicy", None, load_dataset(lerobot, observation_keys="observation.state"), **SMALL)
    assert model.data_for(lerobot).observation_space.shape == (1,)


def test_model_reads_later_datasets_with_its_cameras_and_size(lerobot, tmp_path):
    data = load_dataset(lerobot, observation_keys=WRIST, image_size=(40, 48))
    BC("CnnPolicy", None, data, **SMALL).save(tmp_path / "model.zip")
    loaded = BC.load(tmp_path / "model.zip", dataset=lerobot)
    np.testing.assert_array_equal(np.moveaxis(loaded.dataset.observations[WRIST], 1, 3), data.observations[WRIST])


def test_environment_determines_size_and_names_of_a_single_camera(lerobot, tmp_path):
    path, image = write_camera_lerobot(tmp_path, [4, 3], cameras=[FRONT]), spaces.Box(0, 255, (40, 48, 3), np.uint8)
    env = SpacesOnlyEnv(spaces.Dict(pixels=image, agent_pos=spaces.Box(0, 99, (1,))), spaces.Box(0, 99, (1,)))
    data = BC("MlpPolicy", env, path, **SMALL).dataset
    assert read_numbers(np.moveaxis(data.observations["pixels"], 1, 3)) == data.observations["agent_pos"][:, 0].tolist()
    assert data.metadata["camera_sizes"] == {"pixels": list(SIZE)}
    assert load_dataset(path, observation_space=image).observations.shape == (9, 40, 48, 3)
    with pytest.raises(ValueError, match="does not match its space"):
        load_dataset(lerobot, env)


def test_batches_keep_the_stored_layout_and_release_mapped_pages(lerobot, tmp_path, monkeypatch):
    data = load_dataset(lerobot, image_size=(40, 48), cache=tmp_path / "cache")
    buffer, released = BC("CnnPolicy", None, data, history=2, **SMALL).replay_buffer, []
    monkeypatch.setattr("sb3_rvs.buffers.tensors.release_pages", released.append)
    observations = buffer.sample(5).observations
    frames = observations[FRONT].movedim(2, 4)
    assert frames.is_contiguous() and frames.dtype == th.uint8
    assert read_numbers(frames.flatten(0, 1).numpy()) == observations["observation.state"].flatten().tolist()
    assert any(np.shares_memory(array, data.observations[FRONT]) for array in released)


def test_zoo_options_read_the_cameras_of_the_environment(lerobot):
    from sb3_rvs.zoo.register import _load_config_dataset

    space = spaces.Dict({WRIST: spaces.Box(0, 255, (40, 48, 3), np.uint8)})
    env = DummyVecEnv([lambda: SpacesOnlyEnv(space, spaces.Box(0, 99, (1,)))])
    assert read_numbers(_load_config_dataset(lerobot, {"episodes": [1]}, env).observations[WRIST])[0] == 2112


def test_commands_take_image_size_and_episodes(lerobot, tmp_path, capsys):
    assert main(["convert", str(lerobot), str(tmp_path / "out"), "--image-size", "8", "24", "--episodes", "1"]) == 0
    assert read_numbers(load_dataset(tmp_path / "out").observations[FRONT]) == [64, 65, 66, 66]
    assert main(["inspect", str(lerobot), "--image-size", "8", "24", "--episodes", "0-1"]) == 0
    output = capsys.readouterr().out
    assert "(8, 24, 3)" in output and "Transitions:               7" in output
    assert main(["train", str(lerobot), str(tmp_path / "run"), "--image-size", "36", "36", "--updates", "1"]) == 0
    assert AutoLearner.load(tmp_path / "run/model.zip").observation_space[FRONT].shape == (3, 36, 36)
