"""Action masks and ``get_distribution``, for every kind of discrete policy."""

import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import NoiseEnv, make_log, make_small_model, run_onnx
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.monitor import Monitor

from sb3_rvs import BC, BCQ, CQL, IQL, RvSR, TransitionBuffer, evaluate_offline, load_dataset
from sb3_rvs.policies import maskable

SPACE = spaces.MultiDiscrete([3, 2], start=[-1, 5])
ROWS = np.array([(-1, 5), (-1, 6), (1, 5), (1, 6), (0, 6)])
ROW_MASKS = np.array([[1, 0, 1, 1, 1], [1, 1, 0, 0, 1], [0, 0, 1, 1, 1], [1, 1, 1, 1, 1], [1, 1, 1, 0, 1]], dtype=bool)
OBSERVATIONS = np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32)
POLICIES = {
    "joint cloning": (RvSR, {}),
    "autoregressive cloning": (BC, {"max_joint_classes": 1}),
    "joint grid": (BC, {"logged_actions_only": False}),
    "factorized grid": (BC, {"logged_actions_only": False, "max_joint_classes": 1}),
    "joint Q": (IQL, {}),
    "additive Q": (CQL, {"max_joint_classes": 1, "beta": 1}),
}


def make_model(name, has_masks=False, **kwargs):
    algorithm, policy_kwargs = POLICIES[name]
    log = make_log(
        (5, 5), actions=np.tile(ROWS, (2, 1)), action_masks=np.tile(ROW_MASKS, (2, 1)) if has_masks else None
    )
    env = NoiseEnv(spaces.Box(-9, 9, (2,)), SPACE)
    return make_small_model(algorithm, env, log, policy_kwargs={"net_arch": [8]} | policy_kwargs, **kwargs)


def randomize_weights(model, std=0.4):
    for parameter in model.policy.parameters():
        th.nn.init.normal_(parameter, std=std)
    return model


@pytest.mark.parametrize("mask", [None, [1, 1, 0, 1, 1], [1, 1, 1, 1, 1]])
@pytest.mark.parametrize("name", POLICIES)
def test_distribution_matches_predict(name, mask):
    model = randomize_weights(make_model(name))
    distribution = model.policy.get_distribution(th.as_tensor(OBSERVATIONS, device=model.device), mask)
    expected_modes, _ = model.predict(OBSERVATIONS, deterministic=True, action_masks=None if mask == [1] * 5 else mask)
    np.testing.assert_array_equal(distribution.mode().cpu(), expected_modes)

    probabilities = distribution.distribution.probs.numpy(force=True)
    samples, _ = model.predict(OBSERVATIONS[[0] * 5000], action_masks=mask)
    frequencies = np.bincount(np.ravel_multi_index((samples - SPACE.start).T, SPACE.nvec), minlength=6) / 5000
    np.testing.assert_allclose(frequencies, probabilities[0], atol=0.03)
    excluded = [2] * ("grid" not in name) + [4, 5] * (mask == [1, 1, 0, 1, 1])
    assert not probabilities[:, excluded].any() and not frequencies[excluded].any()

    log_probs = distribution.log_prob(th.tensor([[-1, 6]] * 40))
    np.testing.assert_allclose(log_probs.exp().numpy(force=True), probabilities[:, 1], atol=1e-6)
    assert distribution.log_prob(th.tensor([[0, 5]] * 40)).isinf().all() == (2 in excluded)
    marginal = distribution.distributions[1].probs.numpy(force=True)
    np.testing.assert_allclose(marginal, probabilities.reshape(-1, 3, 2).sum(axis=1), atol=1e-6)
    distribution.entropy().sum().backward()
    gradients = th.cat([x.grad.ravel() for x in model.policy.parameters() if x.grad is not None])
    assert gradients.isfinite().all() and gradients.any()


@pytest.mark.parametrize(
    ("name", "probabilities"),
    [
        ("joint cloning", [1 / 4, 1 / 2, 1 / 2, 1 / 5, 1 / 3]),
        ("autoregressive cloning", [1 / 4, 1 / 3, 1 / 2, 1 / 6, 1 / 2]),
        ("factorized grid", [1 / 4, 1 / 2, 1 / 2, 1 / 6, 1 / 3]),
    ],
)
def test_cloning_loss_is_normalized_over_valid_actions(name, probabilities):
    policy = (model := make_model(name, has_masks=True)).policy
    th.nn.init.zeros_(policy.head.linear.weight)
    samples = model.replay_buffer._get_samples(th.arange(5, device=model.device))
    samples = samples._replace(outcomes=th.zeros(5, 1, device=model.device) if policy.command else None)
    loss, _ = policy.compute_loss(policy.prepare(samples))
    assert loss.item() == pytest.approx(-sum(map(math.log, probabilities)) / 5)


def test_transitions_have_the_masks_of_their_own_episode():
    data = load_dataset(make_log((3, 2), actions=ROWS, action_masks=ROW_MASKS))
    samples = TransitionBuffer(data, "cpu", n_steps=2).get_windows(th.arange(5))
    np.testing.assert_array_equal(samples.action_masks, ROW_MASKS)
    np.testing.assert_array_equal(samples.next_action_masks, [ROW_MASKS[2], *np.zeros((4, 5))])


def test_each_observation_gets_its_own_mask_across_chunks(monkeypatch):
    monkeypatch.setattr(maskable, "CHUNK_PAIRS", 15)
    expected = ROWS[np.arange(40) % 5]
    masks = np.hstack([expected[:, :1] == [-1, 0, 1], expected[:, 1:] == [5, 6]])
    np.testing.assert_array_equal(make_model("joint Q").predict(OBSERVATIONS, action_masks=masks)[0], expected)


def test_onnx_takes_masks_and_history(tmp_path, cached_onnx_registry):
    model = randomize_weights(make_model("autoregressive cloning", has_masks=True, history=2), std=1)
    path, windows, masks = model.export(tmp_path / "policy"), OBSERVATIONS.reshape(20, 2, 2), np.tile(ROW_MASKS, (4, 1))
    _, state = model.predict(windows[:, 0], action_masks=masks)
    expected, _ = model.predict(windows[:, 1], state, deterministic=True, action_masks=masks)
    np.testing.assert_array_equal(run_onnx(path, {"observation": windows, "action_masks": masks})["action"], expected)
    masks[3] = [0, 1, 0, 1, 0]  # This combination was never logged.
    with pytest.raises(Exception, match=r"invalid index|out of data bounds"):
        run_onnx(path, {"observation": windows, "action_masks": masks})


class OneValidActionEnv(NoiseEnv):
    """Allows one random action per step, which the observation does not show."""

    def __init__(self):
        super().__init__(spaces.Box(-1, 1, (2,)), spaces.Discrete(3))

    def action_masks(self):
        self.valid_action = self.np_random.integers(3)
        return np.arange(3) == self.valid_action

    def step(self, action):
        assert action == self.valid_action
        return super().step(action)


@pytest.mark.parametrize("callback_class", [EvalCallback, MaskableEvalCallback])
@pytest.mark.filterwarnings("error:.*action_masks", "ignore:Training and eval env")
def test_evaluation_callbacks_pass_the_masks_of_their_environment(callback_class, tmp_path):
    log = make_log(actions=np.arange(12) % 3, action_masks=np.ones((12, 3), dtype=bool))
    callback = callback_class(Monitor(OneValidActionEnv()), eval_freq=1, best_model_save_path=tmp_path, verbose=0)
    model = make_small_model(BCQ, dataset=log).learn(1, callback)
    assert callback.model is model and BCQ.load(tmp_path / "best_model").policy.uses_action_masks


def test_evaluation_environment_without_masks_raises_before_training():
    model = make_model("joint Q", has_masks=True)
    with pytest.raises(ValueError, match=r"evaluation environment has no action_masks\(\)"):
        model.learn(1, EvalCallback(model.get_env()))
    assert model.num_timesteps == 0


@pytest.mark.parametrize("name", ["joint cloning", "joint Q"])
def test_model_that_was_trained_with_masks_never_acts_without_them(name):
    model, observations = make_model(name, has_masks=True), th.as_tensor(OBSERVATIONS)
    for function in model.predict, model.policy.predict, model.policy.get_distribution:
        with pytest.raises(ValueError, match="needs action_masks="):
            function(OBSERVATIONS)
    for function in model.policy, model.policy.predict_stateless:
        with pytest.raises(ValueError, match="needs action_masks="):
            function(observations.to(model.device))
    with pytest.raises(ValueError, match="this dataset has none"):
        evaluate_offline(model, make_model(name).dataset)


def test_mask_estimator_learns_the_masks_for_final_observations():
    states = np.arange(60) % 2
    masks = np.stack([np.ones(60), np.ones(60), states], axis=1)
    log = make_log([1] * 60, True, observations=states, next_observations=None, actions=np.arange(60) % 3 * states)
    settings = {"learning_rate": 0.02, "policy_kwargs": {"net_arch": []}}
    policy = make_small_model(CQL, dataset=log | {"action_masks": masks}, **settings).learn(30).policy
    candidates = policy.make_candidates(policy.encode_observations(th.arange(2, device=policy.device)))
    assert candidates.is_valid.tolist() == [[True, True, False], [True, True, True]]


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ([1, 1, 1], r"must have the shape \(5,\) or \(40, 5\)"),
        (np.ones((3, 5)), "must have the shape"),
        ([1, 1, 1, 1, 0.5], "must hold True or 1"),
        ([0, 1, 0, 1, 0], "Row 0 of action_masks allows none of the actions that were logged"),
    ],
)
def test_invalid_masks_raise(masks, message):
    with pytest.raises(ValueError, match=message):
        make_model("joint cloning").predict(OBSERVATIONS, action_masks=masks)


@pytest.mark.parametrize("algorithm", [BC, IQL])
def test_masks_need_discrete_actions(algorithm):
    with pytest.raises(ValueError, match=r"action_masks.* discrete actions"):
        make_small_model(algorithm).predict(OBSERVATIONS, action_masks=[True])


@pytest.mark.parametrize("has_masks", [False, True])
def test_later_dataset_must_agree_on_having_masks(has_masks):
    with pytest.raises(ValueError, match=f"trained with{'' if has_masks else 'out'} action_masks"):
        make_model("joint Q", has_masks).set_dataset(make_model("joint Q", not has_masks).dataset)
