"""Exported ONNX graphs, run by onnxruntime, return the same actions as ``predict``."""

import logging
import warnings

import numpy as np
import onnx
import pytest
import torch as th
from gymnasium import spaces
from helpers import (
    ACTION_SPACES,
    IMAGE,
    VECTOR,
    NoiseEnv,
    ReachEnv,
    have_same_weights,
    make_log,
    make_small_model,
    run_onnx,
)
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_rvs import BC, AtomsOfBehavior, DivergenceError, OfflineTD3, RvSG, RvSR, collect
from sb3_rvs.algorithms.registry import ALGORITHMS
from sb3_rvs.cli.main import main
from sb3_rvs.common.trees import take_rows, tree_map

pytestmark = pytest.mark.usefixtures("cached_onnx_registry")


def train_model(algorithm, env, **kwargs):
    """Return a model and its dataset. The high learning rate makes actions vary by observation and reach the bounds."""
    data = collect(env, "random", 40, seed=0)
    return make_small_model(algorithm, env, data, **{"batch_size": 8, "learning_rate": 0.02} | kwargs).learn(10), data


def assert_export_matches_predict(model, path, observations):
    for batch_size in (1, 7):
        batch = take_rows(observations, slice(batch_size))
        expected, actual = model.predict(batch, deterministic=True)[0], run_onnx(path, batch)["action"]
        assert actual.shape == expected.shape and actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["rvs_r", "atoms", "td3_bc", "cql"])
def test_cli_exports_each_algorithm_family(name, tmp_path, capsys):
    model, data = train_model(ALGORITHMS[name], NoiseEnv(spaces.Box(50, 90, (3,)), ACTION_SPACES["asymmetric"]))
    model.save(tmp_path / "model")
    assert main(["export", str(tmp_path / "model.zip"), str(tmp_path / "policy.onnx")]) == 0
    assert "policy.onnx" in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.zip", "policy.onnx"]
    assert_export_matches_predict(model, tmp_path / "policy.onnx", data.observations)
    assert len(np.unique(run_onnx(tmp_path / "policy.onnx", data.observations)["action"][:, 0])) > 3
    assert all(x.data_type != onnx.TensorProto.DOUBLE for x in onnx.load(tmp_path / "policy.onnx").graph.initializer)


@pytest.mark.parametrize(
    ("observations", "actions"),
    [
        (spaces.Box(0, 255, (3, 36, 40), np.uint8), VECTOR),
        (spaces.Dict({"action": VECTOR, "linear": VECTOR, "image": IMAGE}), VECTOR),
    ],
)
def test_export_supports_channels_first_and_keys_named_like_outputs(observations, actions, tmp_path):
    model, data = train_model(RvSR, NoiseEnv(observations, actions), learning_rate=1e-3)
    path = model.export(tmp_path / "policy")
    assert path == tmp_path / "policy.onnx"
    exported_actions = next(iter(run_onnx(path, data.observations).values()))
    np.testing.assert_allclose(exported_actions, model.predict(data.observations, deterministic=True)[0], atol=1e-4)
    assert all(map(actions.contains, exported_actions))


def test_export_uses_desired_goal_unless_a_goal_is_set(tmp_path):
    model, data = train_model(RvSG, ReachEnv(), policy_kwargs={"net_arch": [16], "head": "truncated", "dropout": 0.1})
    assert_export_matches_predict(model, model.export(tmp_path / "desired"), data.observations)
    model.set_goal([0.5, -0.5])
    assert_export_matches_predict(model, model.export(tmp_path / "fixed"), data.observations)
    desired, fixed = (run_onnx(tmp_path / f"{name}.onnx", data.observations)["action"] for name in ("desired", "fixed"))
    assert not np.allclose(desired, fixed)


def test_export_preserves_float64_observation_precision(tmp_path):
    log = make_log(next_observations=None)
    log["observations"] = 1.7e9 + log["observations"].astype(np.float64)
    model = make_small_model(BC, dataset=log, learning_rate=0.02).learn(20)
    assert_export_matches_predict(model, model.export(tmp_path / "policy"), log["observations"])


def test_export_has_no_output_or_side_effects(tmp_path, capfd):
    settings = {"policy_kwargs": {"net_arch": [8], "n_frequencies": 2}, "learning_rate": 1e-3}
    model, never_exported = (make_small_model(OfflineTD3, **settings).learn(2) for _ in range(2))
    level, random_state = logging.getLogger("torch.onnx").level, th.get_rng_state()
    with warnings.catch_warnings(action="error"):
        path = model.export(tmp_path / "policy")
    assert capfd.readouterr() == ("", "") and logging.getLogger("torch.onnx").level == level
    assert th.equal(random_state, th.get_rng_state())
    assert_export_matches_predict(model, path, tree_map(np.float32, make_log()["observations"]))
    assert have_same_weights(model.learn(2), never_exported.learn(2))


def test_failed_export_writes_and_overwrites_no_file(tmp_path, capsys):
    model = make_small_model(BC)
    model.save(tmp_path / "model.zip")
    assert main(["export", str(tmp_path / "model.zip"), str(tmp_path / "model.zip")]) == 1
    assert "Use the suffix .onnx" in capsys.readouterr().err
    assert main(["export", str(tmp_path / "absent.zip"), str(tmp_path / "policy.onnx")]) == 1
    assert "no saved model" in capsys.readouterr().err
    next(model.policy.parameters()).data.fill_(np.nan)
    with pytest.raises(DivergenceError):
        model.export(tmp_path / "policy.onnx")
    assert not (tmp_path / "policy.onnx").exists() and BC.load(tmp_path / "model.zip").num_timesteps == 0


@pytest.mark.parametrize("case", ["relative", "images and a goal"])
def test_atoms_export_takes_history_and_returns_chunks(case, tmp_path):
    env = NoiseEnv(VECTOR if case == "relative" else spaces.Dict({"image": IMAGE, "joints": VECTOR}), VECTOR)
    settings = {"relative_to": [2, None, 0], "blend_radius": 1} if case == "relative" else {"conditioning": "goal"}
    model, data = train_model(
        AtomsOfBehavior, env, history=2, horizon=4, n_action_steps=3, learning_rate=1e-3, **settings
    )
    previous, current = take_rows(data.observations, slice(7)), take_rows(data.observations, slice(7, 14))
    outputs = run_onnx(
        model.export(tmp_path / "policy"), tree_map(lambda *frames: np.stack(frames, axis=1), previous, current)
    )
    chunks, confidences = model.predict_atoms(current, model.predict(previous)[1])
    best_chunks = chunks[np.arange(7), confidences.argmax(axis=1)]
    expected = {"action": best_chunks[:, 0], "chunk": best_chunks[:, :3], "atoms": chunks, "confidences": confidences}
    assert list(outputs) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(outputs[name], values, atol=1e-4)


def test_export_preserves_small_differences_within_history(tmp_path):
    rng = np.random.default_rng(0)
    positions = (rng.normal(500, 1, (40, 1)) + rng.normal(0, 1e-4, (40, 1)) * np.arange(3)).reshape(-1, 1)
    log = make_log([3] * 40, observations=positions, next_observations=None)
    model = make_small_model(AtomsOfBehavior, dataset=log, history=2, n_atoms=1).learn(5)
    previous, current = positions[::3], positions[1::3]
    actual = run_onnx(model.export(tmp_path / "policy"), np.stack([previous, current], axis=1))["atoms"]
    np.testing.assert_allclose(actual, model.predict_atoms(current, model.predict(previous)[1])[0], atol=1e-4)


def test_extractor_with_fixed_batch_size_raises(tmp_path):
    class FixedBatchExtractor(FlattenExtractor):
        def forward(self, observations):
            return observations.reshape(len(observations), -1)

    with pytest.raises(ValueError, match="only one batch size"):
        make_small_model(BC, policy_kwargs={"features_extractor_class": FixedBatchExtractor}).export(
            tmp_path / "policy"
        )
