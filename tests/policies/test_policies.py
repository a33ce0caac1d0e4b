"""Losses and actions of the cloning policy, compared with analytic values."""

import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import ReachEnv, make_log, make_small_model
from stable_baselines3.common.torch_layers import CombinedExtractor

from sb3_rvs import BC, RvSG, RvSR, collect
from sb3_rvs.buffers.base import CloningSamples
from sb3_rvs.networks.heads import CategoricalHead, GaussianHead, TruncatedGaussianHead
from sb3_rvs.networks.mlp import Dropout

ZERO_FEATURES = th.zeros(1, 1)


def set_head_outputs(head, outputs, log_std=None):
    head.linear.bias.data = th.tensor(outputs)
    if log_std is not None:
        head.log_std.data = th.tensor(log_std)
    return head


def compute_head_loss(head, *actions):
    return head.compute_loss(th.zeros(len(actions), 1), head.prepare(th.tensor(actions))).item()


def compute_normal_cdf(x):
    return (1 + math.erf(x / math.sqrt(2))) / 2


def test_gaussian_loss():
    head = set_head_outputs(GaussianHead(1, spaces.Box(-9, 9, (2,)), False, None), [1.0, 0.0], [0.0, math.log(2)])
    squared_z_scores = [1 + 1, 0 + 4]
    expected = np.mean(squared_z_scores) / 2 + math.log(2) + math.log(2 * math.pi)
    assert compute_head_loss(head, [2.0, 2.0], [1.0, -4.0]) == pytest.approx(expected)


@pytest.mark.parametrize("mean", [0.5, -3.0])
def test_truncated_loss_and_samples(mean):
    head = set_head_outputs(TruncatedGaussianHead(1, spaces.Box(0, 10, (1,)), None), [mean], [math.log(2) / 10])
    mass = compute_normal_cdf((1 - mean) / 2) - compute_normal_cdf(
        (-1 - mean) / 2
    )  # the bounds are at -1 and 1, and 6 is at 0.2
    expected = ((0.2 - mean) / 2) ** 2 / 2 + math.log(2 * math.sqrt(2 * math.pi) * mass)
    assert compute_head_loss(head, [6.0]) == pytest.approx(expected, rel=1e-5)
    th.manual_seed(0)
    samples = head.select_actions(th.zeros(20_000, 1), deterministic=False)
    assert samples.min() >= 0 and samples.max() <= 10
    midpoint_cdf = (compute_normal_cdf(-mean / 2) - compute_normal_cdf((-1 - mean) / 2)) / mass
    assert (samples < 5).float().mean().item() == pytest.approx(midpoint_cdf, abs=0.01)


def test_categorical_loss_and_samples():
    head = set_head_outputs(
        CategoricalHead(1, spaces.Discrete(3, start=-1), 3, 256), np.log([1, 2, 5], dtype="f").tolist()
    )
    assert compute_head_loss(head, [-1], [1]) == pytest.approx((math.log(8) + math.log(8 / 5)) / 2)
    assert head.select_actions(ZERO_FEATURES, deterministic=True).item() == 1
    th.manual_seed(0)
    assert (head.select_actions(th.zeros(20_000, 1), deterministic=False) == 0).float().mean() == pytest.approx(
        2 / 8, abs=0.01
    )


@pytest.mark.parametrize(
    ("max_joint_classes", "odds", "expected"),
    [(9, [1, 1, 1, 1, 1, 4, 1, 1, 1], math.log(12 / 4)), (8, [1, 1, 2, 1, 3, 1], math.log(4 / 2) + math.log(5 / 3))],
)
def test_discretized_actions(max_joint_classes, odds, expected):
    space = spaces.Box(np.float32([0, -3]), np.float32([6, 3]))
    head = set_head_outputs(CategoricalHead(1, space, 3, max_joint_classes), np.log(odds).tolist())
    assert compute_head_loss(head, [4.1, -0.9]) == pytest.approx(expected)
    assert head.select_actions(ZERO_FEATURES, deterministic=True).tolist() == [[6, 0]]


def test_rvs_r_policy_loss():
    policy = make_small_model(RvSR, policy_kwargs={"net_arch": [], "normalize": False}, device="cpu").policy
    policy.head.linear.weight.data = th.tensor([[1.0, 2.0, 3.0]])  # two observed values, then the outcome
    batch = policy.prepare(CloningSamples(th.tensor([[1.0, 1.0]]), th.tensor([[0.5]]), th.tensor([[-0.5]])))
    loss, _ = policy.compute_loss(batch)
    assert loss.item() == pytest.approx((1.5 - 0.5) ** 2 / 2 + math.log(2 * math.pi) / 2)


def test_truncated_head_is_default_only_for_uniform_actions():
    data = collect(ReachEnv(), "random", 4000, seed=0)
    assert type(make_small_model(dataset=data).policy.head) is TruncatedGaussianHead
    assert type(make_small_model(dataset=data, policy_kwargs={"head": None}).policy.head) is TruncatedGaussianHead
    data.actions[::2] = 0.2
    assert type(make_small_model(dataset=data).policy.head) is GaussianHead


def test_dropout_zeroes_expected_fraction_and_rescales():
    th.manual_seed(0)
    outputs = Dropout(0.25)(th.ones(333, 101))
    assert (outputs == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert outputs.max() == pytest.approx(4 / 3)


@pytest.mark.parametrize("policy_kwargs", [{}, {"features_extractor_class": CombinedExtractor}])
def test_logged_desired_goal_does_not_leak_into_training(policy_kwargs):
    losses = []
    for shift in (0, 0.5):
        data = collect(ReachEnv(), "random", 100, seed=0)
        data.observations["desired_goal"] *= shift
        model = make_small_model(RvSG, dataset=data, policy_kwargs=policy_kwargs, validation_fraction=0.2).learn(5)
        losses.append(model.validation_loss())
    assert losses[0] == losses[1]


def test_set_goal_overrides_desired_goal():
    model = make_small_model(dataset=collect(ReachEnv(), "random", 100, seed=0)).learn(5)
    observation, _ = ReachEnv().reset(seed=0)

    def predict_action(**changes):
        return model.predict(observation | changes, deterministic=True)[0].tolist()

    default_action, goal_action = predict_action(), predict_action(desired_goal=[0.5, 0.5])
    assert model.goal is None and default_action != goal_action
    model.set_goal([0.5, 0.5])
    assert predict_action() == goal_action
    model.set_goal(None)
    assert predict_action() == default_action


def test_huge_constant_and_integer_columns_are_learned():
    rng = np.random.default_rng(0)
    signal = rng.uniform(-1, 1, 200)
    observations = {"big": 5e9 + signal, "constant": np.full(200, 7e6), "count": rng.integers(9, size=200, dtype="u2")}
    actions = np.c_[3e6 + 1e3 * signal, np.full(200, 0.1)]
    log = make_log((200,), observations=observations, next_observations=None, actions=actions)
    model = make_small_model(BC, dataset=log).learn(600)
    action, _ = model.predict({"big": [5e9 + 0.5], "constant": [0.0], "count": [3]}, deterministic=True)
    assert action[0] == pytest.approx(3e6 + 500, abs=60) and action[1] == 0.1
