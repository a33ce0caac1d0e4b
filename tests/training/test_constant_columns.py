"""Columns that are constant in the first dataset are learned once later training data varies them."""

import numpy as np
import pytest
from helpers import CallAtStep, ReachEnv, have_same_weights, make_log, make_small_model

from sb3_rvs import BC, GCSL, TD3BC, RvSR, collect
from sb3_rvs.algorithms.registry import ALL_ALGORITHMS

ATOMS = ALL_ALGORITHMS["atoms"]
CHUNK_SETTINGS = {"horizon": 1, "history": 2}


def make_signal_log(scale, offset=0.0):
    """Return a log whose second observation column is ``5 + offset + scale * action``."""
    noise, actions = np.random.default_rng(0).uniform(-1, 1, (2, 400, 1)).astype(np.float32)
    observations = np.hstack([noise, 5 + offset + scale * actions])
    return make_log([20] * 20, observations=observations, next_observations=None, actions=actions, rewards=np.ones(400))


def predict_actions(model, log):
    return model.predict(log["observations"], deterministic=True)[0]


@pytest.mark.parametrize(("algorithm", "settings"), [(BC, {}), (TD3BC, {"alpha": 0.01}), (ATOMS, {"horizon": 1})])
def test_new_dataset_enables_constant_column(algorithm, settings):
    old, new = make_signal_log(0), make_signal_log(100)
    model = make_small_model(algorithm, dataset=old, learning_rate=3e-3, **settings).learn(10)
    expected = predict_actions(model, old)
    model.set_dataset(new)
    np.testing.assert_array_equal(predict_actions(model, old), expected)
    assert model.policy.encoder.normalizer.std[1].item() == pytest.approx(new["observations"][:, 1].std(), rel=0.05)
    assert np.abs(predict_actions(model.learn(300), new) - new["actions"]).mean() < 0.15


@pytest.mark.parametrize("scale", [0, 1])
def test_column_far_from_its_constant_is_not_clipped(scale):
    model = make_small_model(BC, dataset=make_signal_log(0))
    model.set_dataset(make_signal_log(scale, offset=300))
    assert model.policy.encoder.normalizer.std[1].item() == pytest.approx(100, rel=0.01)


def test_new_dataset_enables_constant_outcome():
    model = make_small_model(RvSR, dataset=make_log([1] * 4, True, rewards=np.zeros(4)), cap_returns=False)
    model.set_dataset(make_log([1] * 4, True, rewards=np.array([-2.0, 2, -2, 2])))
    assert model.policy.encoder.normalizer.std[-1] == 2


def test_new_dataset_enables_constant_history_feature():
    old = make_signal_log(0)
    model = make_small_model(ATOMS, dataset=old, **CHUNK_SETTINGS).learn(5)
    expected, old_stds = predict_actions(model, old), model.policy.feature_scale.std.tolist()
    model.set_dataset(make_signal_log(100))
    assert model.policy.feature_scale.std.tolist() == [*old_stds[:3], pytest.approx(2**0.5, rel=0.1)]
    np.testing.assert_array_equal(predict_actions(model, old), expected)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [(BC, {}), (TD3BC, {}), (ATOMS, CHUNK_SETTINGS | {"relative_to": [0], "origin_noise": 0.1})],
)
@pytest.mark.parametrize("save_step", [4, 6])
def test_resumed_run_equals_uninterrupted_run(algorithm, settings, save_step, tmp_path):
    new, path = make_signal_log(100), tmp_path / "model.zip"
    model = make_small_model(algorithm, dataset=make_signal_log(0), learning_rate=1e-3, **settings)
    model.learn(10, [CallAtStep(save_step, lambda m: m.save(path)), CallAtStep(4, lambda m: m.set_dataset(new))])
    assert have_same_weights(model, algorithm.load(path, dataset=new).learn(10 - save_step, reset_num_timesteps=False))


def test_gcsl_learns_constant_observation_and_action_columns(tmp_path):
    def freeze_second_axis(episode):
        observations = {key: rows * np.float32([1, 0]) for key, rows in episode.observations.items()}
        return episode.replace(observations=observations, actions=episode.actions * np.float32([1, 0]))

    dataset = collect(ReachEnv(), "random", 200, seed=0).map(freeze_second_axis)
    model = make_small_model(GCSL, ReachEnv(), dataset, train_freq=400, gradient_steps=100, random_share=0.5).learn(600)
    goals = np.float32([[0, 0.8], [0, -0.8]])
    observations = {"observation": 0 * goals, "achieved_goal": 0 * goals, "desired_goal": goals}
    up, down = model.predict(observations, deterministic=True)[0][:, 1]
    assert up > 0.03 and down < -0.03
    model.save(tmp_path / "model")
    assert have_same_weights(model, GCSL.load(tmp_path / "model", ReachEnv(), dataset=model.dataset))
