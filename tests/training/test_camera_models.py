"""A dataset's tasks and camera sizes keep their meaning in derived datasets, in models and with environments."""

import io
import json

import gymnasium as gym
import numpy as np
import pytest
from camera_files import FRONT, write_camera_lerobot
from gymnasium import spaces
from helpers import make_small_model
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_rvs import BC, load_dataset
from sb3_rvs.data.storage.frames import resize_frame

STATE, RAW_SIZE, SIZE = "observation.state", (48, 192), (36, 40)
FRAME = np.random.default_rng(0).integers(256, size=(*RAW_SIZE, 3), dtype=np.uint8)


class CameraEnv(gym.Env):
    """One step, whose reward is the action."""

    action_space = spaces.Box(0, 100, (1,))

    def __init__(self, is_dict):
        image = spaces.Box(0, 255, FRAME.shape, np.uint8)
        self.observation_space = spaces.Dict(pixels=image, state=spaces.Box(0, 100, (1,))) if is_dict else image
        self.observation = {"pixels": FRAME, "state": np.ones(1, np.float32)} if is_dict else FRAME

    def reset(self, **kwargs):
        return self.observation, {}

    def step(self, action):
        return self.observation, float(action[0]), True, False, {}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_camera_lerobot(tmp_path_factory.mktemp("camera"), [3, 2], cameras=[FRONT])


def write_tasks(directory, tasks):
    """Write a dataset whose episode ``i`` has the task index ``i``."""

    def edit(rows):
        return [row | {"task_index": row["episode_index"]} for row in rows]

    write_camera_lerobot(directory, [1, 1], "v2.1", edit=edit, cameras=())
    lines = (json.dumps({"task_index": index, "task": task}) for index, task in enumerate(tasks))
    (directory / "meta/tasks.jsonl").write_text("\n".join(lines))
    return directory


def test_predict_rejects_a_listed_task_without_training_steps(tmp_path):
    data = load_dataset(write_tasks(tmp_path, ["push", "lift", "open"]))
    make_small_model(BC, dataset=data).learn(1).save(file := io.BytesIO())
    model = BC.load(file)
    assert model.predict({STATE: np.zeros(1), "task_index": 1})[0].shape == (1,)
    with pytest.raises(ValueError, match=r"task_index \[0, 1\], but not on \[2\]"):
        model.predict({STATE: np.zeros(1), "task_index": 2})


@pytest.mark.parametrize("space", [None, spaces.Box(0, 99, (2,))])
def test_tasks_are_matched_by_instruction(tmp_path, space):
    def load_tasks(*tasks):
        directory = write_tasks(tmp_path / "_".join(tasks), tasks)
        return load_dataset(directory, observation_keys=[STATE, "task_index"], observation_space=space)

    def list_tasks(data):
        indices = data.observations["task_index"] if space is None else data.observations[:, 1]
        return [data.metadata["tasks"][int(index)] for index in indices[::2]]

    first, swapped, other = load_tasks("push", "lift"), load_tasks("lift", "push"), load_tasks("open", "push")
    joined = first.join(swapped, other)
    assert list_tasks(joined) == ["push", "lift", "lift", "push", "open", "push"]
    assert space or joined.observation_space["task_index"] == spaces.Discrete(3)
    make_small_model(BC, None, first).save(file := io.BytesIO())
    model = BC.load(file, dataset=swapped)
    assert model.dataset.metadata["tasks"] == ["push", "lift"] and list_tasks(model.dataset) == ["lift", "push"]
    for method in model.set_dataset, model.data_for:
        with pytest.raises(ValueError, match="task_index 0 is 'open', which is not among the earlier tasks"):
            method(other)
    with pytest.raises(ValueError, match="task_index 0 is an unnamed task"):
        first.join(load_tasks("", "lift"))


@pytest.mark.parametrize("is_dict", [True, False])
def test_environment_may_have_raw_frames(path, is_dict):
    env = CameraEnv(is_dict)
    model = make_small_model(BC, env, load_dataset(path, env, image_size=SIZE))
    model.learn(1, callback=(callback := EvalCallback(env, eval_freq=1, n_eval_episodes=1, verbose=0, warn=False)))
    frame = resize_frame(FRAME, SIZE)
    expected = model.predict(env.observation | {"pixels": frame} if is_dict else frame, deterministic=True)[0][0]
    assert callback.last_mean_reward == pytest.approx(expected)
    model.save(file := io.BytesIO())
    loaded = BC.load(file, env)  # Its environment transposes the frames.
    assert evaluate_policy(loaded, loaded.get_env(), 1)[0] == pytest.approx(expected)
    with pytest.raises(ValueError, match="ResizeObservation"):
        model.to_sb3(PPO, env)


def test_map_keeps_camera_size_only_for_unchanged_frames(path):
    data = load_dataset(path, image_size=(40, 48))

    def map_entry(key, function):
        return data.map(lambda x: x.replace(observations=x.observations | {key: function(x.observations[key])}))

    assert map_entry(STATE, np.negative).metadata["camera_sizes"] == {FRONT: list(RAW_SIZE)}
    assert "camera_sizes" not in map_entry(FRONT, np.invert).metadata
    model = make_small_model(BC, None, map_entry(FRONT, lambda frames: frames[:, 4:, 8:]))
    with pytest.raises(ValueError, match="does not match its space"):
        model.predict({FRONT: FRAME, STATE: [0.0]})


def test_first_dataset_sets_the_size_of_raw_frames(path, tmp_path):
    first = load_dataset(path, image_size=SIZE)
    second = load_dataset(write_camera_lerobot(tmp_path, [2], cameras=[FRONT], size=(64, 96)), image_size=SIZE)
    model, observation = make_small_model(BC, None, first), {FRONT: resize_frame(FRAME, (64, 96)), STATE: [0.0]}
    for method in first.join, model.set_dataset:
        with pytest.warns(UserWarning, match=r"resized from .*\[64, 96\].*first dataset's sizes"):
            method(second)
    with pytest.raises(ValueError, match="does not match its space"):
        model.predict(observation)
    model.save(file := io.BytesIO())
    loaded = BC.load(file, policy_kwargs={"camera_sizes": {FRONT: [64, 96]}})
    assert loaded.predict(observation)[0].shape == (1,)


def test_cache_is_stale_if_the_environment_selects_other_cameras(path, tmp_path):
    for _ in range(2):
        assert load_dataset(path, CameraEnv(True), cache=tmp_path / "cache").observations["pixels"].shape[1] == 48
    with pytest.raises(ValueError, match="may be stale"):
        load_dataset(path, cache=tmp_path / "cache")
