"""Errors for invalid input name the field or file, and the cause."""

import json
import sys

import h5py
import numpy as np
import pytest
from gymnasium import spaces
from helpers import NoiseEnv, ReachEnv, make_log, make_small_model
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_rvs import BC, RvS, RvSG, RvSR, collect, load_dataset


@pytest.mark.parametrize("field", ["observations", "next_observations", "actions", "rewards"])
@pytest.mark.parametrize(("value", "description"), [(np.nan, "NaN"), (-np.inf, "an infinite value")])
def test_non_finite_values_raise(field, value, description):
    log = make_log()
    log[field][7] = value
    with pytest.raises(ValueError, match=f"'{field}' contains {description} at row 7"):
        load_dataset(log)


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (make_log(rewards=np.ones(11)), "'rewards' has 11 rows, but 'actions' has 12"),
        ({name: values[:0] for name, values in make_log().items()}, "empty"),
        ({}, "empty"),
        (make_log(actions=None), "no 'actions'"),
        (make_log(actions=["left"] * 12), "'actions' must contain numbers"),
        (make_log(terminals=np.full(12, 0.5)), "'terminals' must contain only 0 and 1"),
        (make_log(terminals=None, timeouts=None, next_observations=None), "where episodes end"),
        (make_log(is_last=np.arange(12) == 2), "'is_last' seems to mark episodes"),
        (make_log(episode_id=np.arange(12) // 6 + 7), "'episode_id' seems to mark episodes"),
        ({name: values[::-1] for name, values in make_log((20, 20)).items()}, "shuffled or interleaved"),
        ([1, 2], "from a list"),
    ],
)
def test_malformed_datasets_raise(log, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(log)


@pytest.mark.parametrize(
    ("observation_space", "action_space", "message"),
    [
        (spaces.Box(-9, 9, (3,)), spaces.Box(-1, 1, (1,)), r"'observations' does not match.*\(2,\).*\(3,\)"),
        (spaces.Dict({"x": spaces.Box(-9, 9, (2,))}), spaces.Box(-1, 1, (1,)), "'observations' does not match"),
        (spaces.Box(-9, 9, (2,)), spaces.Discrete(2), "'actions' does not match.*integers"),
        (spaces.Box(-9, 9, (2,)), spaces.Box(0, 1, (1,)), "'actions' does not match.*outside the bounds"),
    ],
)
def test_dataset_outside_the_environment_spaces_raises(observation_space, action_space, message):
    with pytest.raises(ValueError, match=message):
        make_small_model(env=NoiseEnv(observation_space, action_space))


def test_dataset_from_another_environment_raises():
    with pytest.raises(ValueError, match=r"action space Discrete\(2\) does not match"):
        make_small_model(env="Pendulum-v1", dataset=collect("CartPole-v1", "random", 50))


@pytest.mark.parametrize("name", ["log.npz", "log.hdf5", "directory"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_files_raise(tmp_path, name, kept_fraction):
    np.savez(tmp_path / "log.npz", **make_log())
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        file.update(make_log())
    load_dataset(make_log()).save(tmp_path / "directory")
    path = tmp_path / ("directory/data/main_data.hdf5" if name == "directory" else name)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_fraction)])
    with pytest.raises(ValueError, match=f"{name}: it is truncated"):
        load_dataset(tmp_path / name)


def test_pickles_in_npz_are_not_loaded(tmp_path):
    np.savez(tmp_path / "log.npz", **make_log(), infos=np.array([{}] * 12))
    assert load_dataset(tmp_path / "log.npz").n_transitions == 12
    np.savez(tmp_path / "log.npz", **make_log(actions=np.array([{}] * 12)))
    with pytest.raises(ValueError, match=r"'actions' has dtype object"):
        load_dataset(tmp_path / "log.npz")


def test_newer_format_version_raises(tmp_path):
    load_dataset(make_log()).save(tmp_path / "data")
    path = tmp_path / "data/data/metadata.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sb3_rvs": {"format_version": 99}}))
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        load_dataset(tmp_path / "data")


def test_unknown_names_raise():
    with pytest.raises(FileNotFoundError, match=r"absent\.hdf5"):
        load_dataset("absent.hdf5")
    for name in ("D4RL/nothing-v0", "sb3_rvs/nothing-v0"):
        with pytest.raises(ValueError, match=f"Unknown dataset '{name}'"):
            load_dataset(name)
    with pytest.raises(ValueError, match="Unknown environment id 'Nothing-v0'"):
        make_small_model(env="Nothing-v0")
    with pytest.raises(ValueError, match="Unknown explorer 'curious'"):
        collect("CartPole-v1", "curious", 10)


@pytest.mark.parametrize(
    ("module", "extra", "action"),
    [
        ("h5py", "hdf5", lambda path: load_dataset(make_log()).save(path / "data")),
        ("huggingface_hub", "download", lambda path: load_dataset("D4RL/pen/human-v2")),
        ("gymnasium_robotics", "robotics", lambda path: collect("sb3_rvs/KitchenMixed-v0", "random", 1)),
        ("tqdm.rich", "progress", lambda path: make_small_model().learn(1, progress_bar=True)),
        ("tensorboard", "tensorboard", lambda path: make_small_model(tensorboard_log=path).learn(1)),
    ],
)
def test_missing_dependency_error_names_the_extra(monkeypatch, tmp_path, module, extra, action):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"sb3_rvs\[{extra}\]"):
        action(tmp_path)


@pytest.mark.parametrize(
    ("algorithm", "kwargs", "message"),
    [
        (RvSR, {"dataset": make_log(rewards=None)}, "needs rewards"),
        (BC, {"dataset": make_log(rewards=None), "top_fraction": 0.5}, "needs rewards"),
        (RvSG, {"dataset": make_log((1, 1, 1), next_observations=None)}, "No step has a later observation"),
        (RvSG, {"target_return": 1}, "RvSG means goals, target_return means returns"),
        (RvSG, {"goal": [1, 2, 3]}, "'goal' does not match"),
        (RvSG, {"replay_buffer_kwargs": {"goal_columns": [5]}}, r"goal_columns \[5\]"),
        (RvSG, {"replay_buffer_kwargs": {"goal_fn": lambda rows: rows[0]}}, "'goals' has 2 rows"),
        (RvSR, {"target_return": float("nan")}, "'target_return' contains NaN"),
        (RvS, {"conditioning": "luck"}, "conditioning must be"),
        (BC, {"top_fraction": 10}, "top_fraction"),
        (BC, {"batch_size": 0}, "batch_size"),
        (BC, {"policy_kwargs": {"head": "beta"}}, "head must be"),
        (BC, {"policy_kwargs": {"dropout": 1}}, "dropout"),
    ],
)
def test_invalid_settings_raise(algorithm, kwargs, message):
    with pytest.raises(ValueError, match=message):
        make_small_model(algorithm, **kwargs)


def test_missing_dataset_raises():
    with pytest.raises(ValueError, match="pass dataset="):
        RvS("MlpPolicy", "Pendulum-v1")


@pytest.mark.parametrize(
    ("observation", "message"),
    [(np.zeros(3), "does not match"), ([0, np.nan], "NaN"), ((np.zeros(2), {}), "reset"), ({"x": 1}, "array")],
)
def test_invalid_observations_raise(observation, message):
    with pytest.raises(ValueError, match=message):
        make_small_model().predict(observation)


def test_vec_normalize_raises():
    env, data = VecNormalize(make_vec_env("Pendulum-v1")), collect("Pendulum-v1", "random", 50)
    with pytest.raises(ValueError, match="VecNormalize"):
        make_small_model(env=env, dataset=data)
    with pytest.raises(ValueError, match="VecNormalize"), pytest.warns(UserWarning, match="same type"):
        make_small_model(dataset=data).learn(1, EvalCallback(env))


def test_environment_class_and_misplaced_reader_option_raise():
    with pytest.raises(ValueError, match=r"pass ReachEnv\(\)"):
        collect(ReachEnv, "random", 5)
    with pytest.raises(TypeError, match=r"'columns'.*load_dataset"):
        make_small_model(columns={})
