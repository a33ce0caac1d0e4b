"""IQL, CQL and BCQ on discrete actions: hand-computed losses, learning, and one-step logs."""

import io
import itertools
import math

import numpy as np
import pytest
import torch as th
from helpers import make_log, make_small_model

from sb3_rvs import BCQ, CQL, IQL, TD3BC, load_dataset
from sb3_rvs.buffers.batches import MaskedTransitionBatch
from sb3_rvs.policies import discrete_q
from sb3_rvs.policies.actor_critic import ActorCriticPolicy

LEARNERS = [IQL, CQL, BCQ]
FAST = {"learning_rate": 0.01, "tau": 0.2, "batch_size": 64, "policy_kwargs": {"net_arch": [16], "n_critics": 1}}


def make_linear_model(algorithm, **kwargs):
    """Q = s + (-1, 0, 1), the target's is s + (1, 0, -1), V = 2s, and the behavior is (0.6, 0.36, 0.04)."""
    log = make_log(observations=np.arange(12.0), next_observations=None, actions=np.arange(12) % 3)
    log["action_masks"] = np.ones((12, 3), dtype=bool)
    model = algorithm("MlpPolicy", None, log, policy_kwargs={"net_arch": []}, reward_scale=1, device="cpu", **kwargs)
    policy = model.policy.requires_grad_(False)
    for critic, advantages in ((policy.critic, [4, 5, 6]), (policy.critic_target, [1, 0, -1])):
        critic.layers[0].value.weight.fill_(1)
        critic.layers[0].value.bias.zero_()
        critic.layers[0].advantage.bias.copy_(th.tensor(advantages))
    if policy.value is not None:
        policy.value[0].weight.fill_(2)
        policy.value[0].bias.zero_()
    if policy.behavior is not None:
        policy.behavior[0].bias.copy_(th.tensor([0.6, 0.36, 0.04]).log())
    policy.mask_estimator[-1].weight.zero_()
    policy.mask_estimator[-1].bias.copy_(th.tensor([3, -3, -3]))
    return model


def compute_loss(model):
    """The next states allow all actions, all but the last, and the first, which is estimated for lack of a mask."""
    loss, metrics = model._loss(
        MaskedTransitionBatch(
            inputs={"vector": th.tensor([[1.0], [0.0], [0.0]])},
            next_inputs={"vector": th.tensor([[2.0], [4.0], [6.0]])},
            actions=th.tensor([0, 2, 1]),
            rewards=th.tensor([1.0, 2.0, 0.0]),
            discounts=th.full((3,), 0.5),
            next_actions=th.zeros(3, dtype=th.long),
            has_next_action=th.tensor([1.0, 1.0, 0.0]),
            action_masks=th.tensor([[1, 1, 0], [1, 1, 1], [0, 1, 0]]).bool(),
            next_action_masks=th.tensor([[1, 1, 1], [1, 1, 0], [0, 0, 0]]).bool(),
        )
    )
    metrics = {name: value.item() for name, value in metrics.items()}
    mask_loss = metrics.pop("mask_loss")
    assert mask_loss == pytest.approx(math.log1p(math.exp(-3)) + 3 * 5 / 9)
    return metrics | {"loss": loss.item() - mask_loss}


# The logged actions have Q = (0, 1, 0).
BC_LOSS = -(math.log(0.6 / 0.96) + math.log(0.04) + math.log(1)) / 3


def test_cql_loss_matches_hand_computed_values():
    # The next actions are (2, 1, 0), so the targets are (1 + 0.5 * 1, 2 + 0.5 * 4, 0.5 * 7).
    td_error = 2 * (1.5**2 + 3**2 + 3.5**2) / 3
    penalty = 2 * (math.log(1 + math.e) + math.log(1 / math.e + 1 + math.e) - 1 + 0) / 3
    expected = {"td_error": td_error, "conservative_penalty": penalty, "loss": td_error + 0.5 * penalty}
    assert compute_loss(make_linear_model(CQL, alpha=0.5)) == pytest.approx(expected, rel=1e-5)


def test_bcq_loss_matches_hand_computed_values():
    # The last action is below the threshold. The next actions are (1, 1, 0), and the targets (2, 4, 3.5).
    td_error = 2 * (2**2 + 3**2 + 3.5**2) / 3
    expected = {"td_error": td_error, "bc_loss": BC_LOSS, "loss": td_error + BC_LOSS}
    assert compute_loss(make_linear_model(BCQ, threshold=0.1)) == pytest.approx(expected, rel=1e-5)


def test_iql_loss_and_probabilities_match_hand_computed_values():
    model = make_linear_model(IQL, expectile=0.8, beta=2)
    # The advantages are (2 - 2, -1 - 0, 0 - 0), and the targets (3, 6, 6).
    value_loss, td_error = 0.2 / 3, (3**2 + 5**2 + 6**2) / 3
    expected = {"value_loss": value_loss, "td_error": td_error, "bc_loss": BC_LOSS}
    assert compute_loss(model) == pytest.approx(expected | {"loss": sum(expected.values())}, rel=1e-5)
    weights = np.array([0.6, 0.36, 0.04]) * np.exp([-2, 0, 2])
    probabilities = model.policy.get_distribution([[0.0]], [1, 1, 1]).distribution.probs
    np.testing.assert_allclose(probabilities[0], weights / weights.sum(), rtol=1e-4)


def test_iql_clips_next_values_at_the_highest_possible_return():
    # With gamma=0.5 and rewards up to 12, that is 24. V is 2000s, so the targets are (13, 14, 12).
    model = make_linear_model(IQL, gamma=0.5)
    model.policy.value[0].weight.fill_(2000)
    assert compute_loss(model)["td_error"] == pytest.approx((13**2 + 13**2 + 12**2) / 3)


def test_q_values_match_the_action_values_and_reject_unlogged_actions():
    policy = make_small_model(CQL, dataset=make_log(actions=np.arange(12) % 2 * 2), device="cpu").learn(2).policy
    values = policy.compute_action_values(observations := th.rand(2, 2))
    th.testing.assert_close(policy.q_values(observations, th.tensor([2, 0])), values[:, [0, 1], [2, 0]])
    assert (values[..., 1] == -1e9).all()
    with pytest.raises(ValueError, match="never logged"):
        policy.q_values(observations, th.tensor([1, 0]))


def make_gamble_log(count=1000):
    """In state 0, action 2 gambles on -2 or 2, and action 1 pays 0 and leads to state 1, where only it pays 1."""
    rng, rows = np.random.default_rng(0), []
    for first, second in rng.choice(3, (count, 2), p=[0.5, 0.25, 0.25]):
        rows.append((0, first, (0.1, 0, rng.choice([-2, 2]))[first], first != 1))
        rows += [(1, second, second == 1, True)] * int(first == 1)
    return dict(
        zip(("observations", "actions", "rewards", "terminals"), map(np.array, zip(*rows, strict=True)), strict=True)
    )


@pytest.mark.parametrize("algorithm", LEARNERS)
def test_learner_finds_the_delayed_reward_with_gamma_one(algorithm):
    model = make_small_model(algorithm, dataset=make_gamble_log(), gamma=1, **FAST).learn(120)
    assert model.predict(np.arange(2), deterministic=True)[0].tolist() == [1, 1]
    values = model.policy.compute_action_values(np.arange(2))[0].detach() / model.reward_scale
    next_value = 0.44 if algorithm is IQL else 1  # the 0.7 expectile of a reward with probability 0.25
    assert values[:, 1].tolist() == pytest.approx([next_value, 1], abs=0.2)


def test_many_combinations_learn_from_sampled_candidates(monkeypatch):
    monkeypatch.setattr(discrete_q, "MAX_CANDIDATES", 32)
    rng = np.random.default_rng(0)
    grid = np.array([row for row in itertools.product(range(4), repeat=5) if sum(row) <= 13])
    actions = grid[rng.integers(len(grid), size=5000)]
    log = {"observations": np.zeros(5000), "actions": actions, "rewards": actions.sum(1), "terminals": np.ones(5000)}
    model = make_small_model(BCQ, dataset=log, **FAST).learn(60)
    assert model.policy.logged_actions.output_count == 20
    action, _ = model.predict([0.0], deterministic=True)
    assert action.sum() == 13 and (actions == action).all(axis=1).any()  # the unlogged sum of 15 has a higher Q


@pytest.mark.parametrize("max_joint_classes", [1, 2, 256])
def test_later_dataset_adds_actions(max_joint_classes):
    old, new = ([(0, 2), (2, 0)] * 6, [(0, 0), (2, 1)] * 6)
    settings = {"policy_kwargs": {"net_arch": [8], "max_joint_classes": max_joint_classes, "beta": 0}, "threshold": 0}
    model = make_small_model(BCQ, dataset=make_log(actions=np.array(old)), **settings).learn(2)
    model.save(file := io.BytesIO())
    loaded = BCQ.load(file, dataset=make_log(actions=np.array(new))).learn(2)
    observations = np.zeros((200, 2))
    assert set(map(tuple, model.predict(observations)[0])) == set(old)
    model.set_parameters(loaded.get_parameters())
    assert set(map(tuple, model.learn(1).predict(observations)[0])) == {*old, *new}


def test_assigned_threshold_changes_the_actions_and_is_saved():
    model = make_linear_model(BCQ)
    assert model.predict([0.0], deterministic=True, action_masks=[1, 1, 1])[0] == 1
    model.threshold = 1
    model.save(file := io.BytesIO())
    for policy in (model.policy, BCQ.load(file).policy):
        assert policy.predict([0.0], deterministic=True, action_masks=[1, 1, 1])[0] == 0


@pytest.mark.parametrize("algorithm", [*LEARNERS, TD3BC])
def test_one_step_episodes_with_unknown_ends_are_terminal(algorithm):
    actions = np.arange(40) % 2 * (1.0 if algorithm is TD3BC else 1)
    data = load_dataset(make_log([1] * 40, actions=actions, next_observations=None))
    data.episode_end_unknown[:] = True
    model = make_small_model(algorithm, dataset=data).learn(1)
    assert model.replay_buffer.sample(50).dones.all() and model.replay_buffer.reference_returns["max_return"] == 40


def test_rare_rewards_select_the_better_action():
    actions, rewards = np.arange(10_000) % 4, np.zeros(10_000)
    rewards[2:130:4] = rewards[200:210] = 1
    log = {"observations": np.zeros(10_000), "actions": actions, "rewards": rewards, "terminals": np.ones(10_000)}
    model = make_small_model(CQL, dataset=log, batch_size=1024, policy_kwargs={"net_arch": []}).learn(80)
    assert model.predict([0.0], deterministic=True)[0] == 2


@pytest.mark.parametrize(
    ("algorithm", "kwargs", "message"),
    [
        (IQL, {"gamma": 1}, "gamma=1 needs episodes that terminate"),
        (TD3BC, {"gamma": 1, "dataset": make_log()}, "gamma=1 needs episodes that terminate"),
        (IQL, {"cosine_decay": True}, r"no actor.*\['cosine_decay'\]"),
        (CQL, {"target_penalty": 1}, r"no actor.*\['target_penalty'\]"),
        (CQL, {"policy_kwargs": {"threshold": 0.1}}, "need a behavior model"),
        (CQL, {"policy": ActorCriticPolicy}, "ActorCriticPolicy does not fit Discrete"),
        (BCQ, {"policy_kwargs": {"threshold": 0.1}}, "to BCQ itself"),
        (BCQ, {"threshold": 2}, "threshold must be a number from 0 to 1"),
        (BCQ, {"dataset": make_log()}, "BCQ needs discrete actions.*IQL, CQL"),
    ],
)
def test_invalid_settings_raise(algorithm, kwargs, message):
    with pytest.raises(ValueError, match=message):
        algorithm(**{"policy": "MlpPolicy", "dataset": make_log(actions=np.arange(12) % 2)} | kwargs)
