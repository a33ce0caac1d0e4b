"""Discrete policies output only logged actions."""

import io
import itertools

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import SMALL_POLICY, NoiseEnv, have_same_weights, make_log, make_small_model, run_onnx

from sb3_rvs import BC
from sb3_rvs.evaluation.critic import make_critic
from sb3_rvs.networks.heads import CategoricalHead
from sb3_rvs.networks.logged_action_head import LoggedActionHead

GRID = spaces.MultiDiscrete([9, 9, 9], start=[-2, 0, 0])
ROWS = [(-2, 0, 8), (-2, 8, 0), (-2, 8, 3), (6, 0, 0)]
OBSERVATIONS = np.random.default_rng(0).normal(size=(300, 2)).astype(np.float32)


def make_action_log(rows):
    return make_log((12, 12), terminated=True, actions=np.array(list(itertools.islice(itertools.cycle(rows), 24))))


def make_model(space, rows, max_joint_classes=256, **kwargs):
    env = NoiseEnv(spaces.Box(-99, 99, (2,)), space)
    policy_kwargs = SMALL_POLICY | {"max_joint_classes": max_joint_classes}
    return make_small_model(BC, env, make_action_log(rows), policy_kwargs=policy_kwargs, **kwargs)


def sample_action_set(model):
    return set(map(tuple, model.predict(OBSERVATIONS)[0].reshape(len(OBSERVATIONS), -1).tolist()))


def save_and_load(model, **kwargs):
    file = io.BytesIO()
    model.save(file)
    return BC.load(file, **kwargs)


@pytest.mark.parametrize(
    ("space", "rows", "max_joint_classes"),
    [
        (spaces.Discrete(10**9), [(0,), (7,), (10**9 - 1,)], 1),
        (GRID, ROWS, 256),
        (GRID, ROWS, 2),
        (spaces.MultiBinary(3), [(0, 1, 1), (1, 0, 0), (1, 1, 0)], 1),
    ],
)
def test_predict_outputs_only_logged_actions(space, rows, max_joint_classes):
    model = make_model(space, rows, max_joint_classes).learn(2)
    assert sample_action_set(model) == sample_action_set(save_and_load(model)) == set(rows)
    assert model.policy.head.linear.out_features <= 9
    for observation, deterministic in itertools.product(OBSERVATIONS[:10], (True, False)):
        assert tuple(model.predict(observation, deterministic=deterministic)[0].ravel()) in rows


def test_onnx_autoregressive_head_matches_predict(tmp_path, cached_onnx_registry):
    model = make_model(GRID, ROWS, 2)
    th.nn.init.normal_(model.policy.head.linear.weight)
    observations = 20 * OBSERVATIONS
    actions = run_onnx(model.export(tmp_path / "policy"), observations)["action"]
    np.testing.assert_array_equal(actions, model.predict(observations, deterministic=True)[0])
    assert len(np.unique(actions, axis=0)) > 1


@pytest.mark.parametrize("max_joint_classes", [2, 256])
def test_sample_frequencies_match_the_loss(max_joint_classes):
    th.manual_seed(0)
    head, rows = LoggedActionHead(1, GRID, max_joint_classes), th.tensor(ROWS)
    head.fit(rows)
    th.nn.init.normal_(head.linear.bias)
    probabilities = [(-head.compute_loss(th.zeros(1, 1), head.prepare(row[None]))).exp().item() for row in rows]
    samples = head.select_actions(th.zeros(20_000, 1), deterministic=False)
    assert sum(probabilities) == pytest.approx(1)
    assert [(samples == row).all(dim=1).float().mean().item() for row in rows] == pytest.approx(
        probabilities, abs=0.015
    )


@pytest.mark.parametrize("max_joint_classes", [2, 4, 256])
def test_later_dataset_adds_actions(max_joint_classes):
    model, new_rows = make_model(GRID, ROWS, max_joint_classes).learn(2), [(0, 4, 4), (1, 1, 1)]
    expected = model.predict(OBSERVATIONS, deterministic=True)[0]
    loaded = save_and_load(model, dataset=make_action_log(new_rows))
    model.set_dataset(make_action_log(new_rows))
    if max_joint_classes != 4:  # at 4, the joint softmax becomes autoregressive
        np.testing.assert_array_equal(model.predict(OBSERVATIONS, deterministic=True)[0], expected)
    assert have_same_weights(model.learn(3), loaded.learn(3))
    assert sample_action_set(save_and_load(model)) == {*ROWS, *new_rows}


def test_weights_for_other_actions_can_be_trained():
    model, other = make_model(GRID, ROWS).learn(2), make_model(GRID, [(0, 4, 4)])
    model.policy.load_state_dict(other.policy.state_dict())
    assert sample_action_set(model) == {(0, 4, 4)}
    assert sample_action_set(model.learn(2)) == {*ROWS, (0, 4, 4)}


def test_action_only_in_validation_episodes_has_finite_loss():
    log = make_log((4, 4), terminated=True, actions=np.repeat([0, 1], 4))
    assert 0 < make_small_model(BC, dataset=log, validation_fraction=0.5).validation_loss() < 2


def test_action_outside_inferred_space_suggests_declaring_it():
    model = make_small_model(BC, dataset=make_action_log([0, 1, 2]))
    with pytest.raises(ValueError, match=r"action_space=Discrete\(5\)"):
        model.set_dataset(make_action_log([0, 4]))


def test_checkpoint_without_logged_actions_only_keeps_the_full_softmax():
    model = make_model(spaces.Discrete(5), [0, 4])
    del model._policy_defaults["logged_actions_only"]
    del model.policy
    model._setup_model()
    del model.policy.arguments["logged_actions_only"]  # older checkpoints lack this argument
    loaded = save_and_load(model, dataset=make_action_log([0, 4])).learn(1)
    assert type(loaded.policy.head) is CategoricalHead


def test_fitted_q_evaluation_encodes_only_logged_values():
    data = make_model(spaces.Discrete(10**9), [0, 10**6]).dataset
    assert make_critic(data, np.zeros(26, int), 0.9).replay_buffer.policy_actions.shape[1] == 2
