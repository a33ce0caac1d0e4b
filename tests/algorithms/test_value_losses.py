"""Each value-based learner's losses and logged metrics, against closed-form values.

The networks have no hidden layer: the critics are s + 2a and 2s + a, their target networks are 1 higher, and the
actor's mean is 0.5 everywhere. All noise is 1, so a noisy action is 0.7. The batch has two samples:

    s = 1, a = 0,  r = 1, s' = 2, discount 0.5, next action 0.2
    s = 0, a = 1,  r = 2, s' = 0, terminal
"""

import math

import pytest
import torch as th
from helpers import make_log

from sb3_rvs import CQL, CRR, IQL, TD3BC, OfflineTD3, ReBRAC
from sb3_rvs.buffers.batches import TransitionBatch
from sb3_rvs.training.engine import EngineSettings, UpdateEngine

HALF_LOG_2PI = math.log(2 * math.pi) / 2


class ConstantNoise(th.nn.Module):
    def forward(self, shape):
        return th.ones(shape)

    def uniform(self, shape):
        return -th.ones(shape)


@th.no_grad()
def set_linear(network, weights, biases):
    network[-1].weight.copy_(th.tensor(weights))
    network[-1].bias.copy_(th.tensor(biases))


def make_fixed_weight_model(algorithm, **kwargs):
    """Return the model and the batch of the module docstring."""
    log = make_log(observations=th.arange(12.0).numpy(), next_observations=None)
    model = algorithm("MlpPolicy", None, log, policy_kwargs={"net_arch": []}, reward_scale=1, device="cpu", **kwargs)
    policy = model.policy
    policy.noise = ConstantNoise()
    for critics, bias in ((policy.critic, 0.0), (policy.critic_target, 1.0)):
        set_linear(critics.layers, [[[1.0], [2.0]], [[2.0], [1.0]]], [bias])  # (member, input, output)
    set_linear(policy.actor.network, [[0.0]], [math.atanh(0.5)] + [math.log(0.1)] * (algorithm is CQL))
    if policy.actor_target:
        set_linear(policy.actor_target.network, [[0.0]], [0.0])
    batch = TransitionBatch(
        inputs={"vector": th.tensor([[1.0], [0.0]])},
        next_inputs={"vector": th.tensor([[2.0], [0.0]])},
        actions=th.tensor([[0.0], [1.0]]),
        rewards=th.tensor([1.0, 2.0]),
        discounts=th.tensor([0.5, 0.0]),
        next_actions=th.tensor([[0.2], [0.0]]),
        has_next_action=th.tensor([1.0, 0.0]),
    )
    return model, batch


def make_engine(model):
    return UpdateEngine(model.policy, model.replay_buffer, EngineSettings(batch_size=2, seed=0))


def run_update(model, batch):
    """Return the losses and metrics that one update logs. Learning rates of 0 keep the weights fixed."""
    model.learning_rate, model.policy_delay = 0.0, 1
    engine = make_engine(model)
    model._before_update()
    model._update(engine, batch)
    return engine.pop_metrics(1)


def compute_metrics(algorithm, **kwargs):
    return run_update(*make_fixed_weight_model(algorithm, **kwargs))


def approx_metrics(td_error, **metrics):
    """Return the expected log. ``critic_loss`` defaults to ``td_error``."""
    return pytest.approx({"critic_loss": td_error, "td_error": td_error} | metrics, abs=1e-5)


def compute_td_error(next_value):
    """For the logged actions, the critics return (1, 2) and (2, 1). The terminal sample's target is its reward, 2."""
    target = 1 + 0.5 * next_value
    return ((1 - target) ** 2 + 0) / 2 + ((2 - target) ** 2 + 1) / 2


def approx_td3_metrics(next_value, actor_q):
    return approx_metrics(compute_td_error(next_value), actor_loss=-actor_q, actor_q=actor_q)


def compute_actor_bias_gradient(algorithm, **kwargs):
    model, batch = make_fixed_weight_model(algorithm, **kwargs)
    loss, _ = model._actor_loss(model._encode_batch(batch))
    loss.backward()
    return model.policy.actor.network[-1].bias.grad.item()


def test_td3_losses():
    # Q'(2, 0.7) = min(4.4, 5.7). Q(s, 0.7) = min(2.4, 2.7) and min(1.4, 0.7).
    assert compute_metrics(OfflineTD3) == approx_td3_metrics(4.4, (2.4 + 0.7) / 2)
    assert compute_td_error(4.4) == pytest.approx(3.64)


def test_td3_clips_noise_and_actions():
    assert compute_metrics(OfflineTD3, target_policy_noise=0.9) == approx_td3_metrics(4.6, (2.6 + 0.8) / 2)
    metrics = compute_metrics(OfflineTD3, target_policy_noise=0.9, target_noise_clip=2)
    assert metrics == approx_td3_metrics(5, (3 + 1) / 2)


def test_clamped_action_has_a_straight_through_gradient():
    settings = {"target_policy_noise": 0.9, "target_noise_clip": 2, "first_critic_only": True}
    assert compute_actor_bias_gradient(OfflineTD3, **settings) == pytest.approx(-2 * (1 - 0.5**2))


def test_td3_bc_losses():
    assert compute_metrics(TD3BC) == approx_metrics(3.64, actor_loss=0.25 - 2.5, actor_q=1.55, bc_loss=0.25)
    # dQ/da is 2 and 1, and the gradients of the two cloning terms cancel.
    assert compute_actor_bias_gradient(TD3BC) == pytest.approx(-2.5 / 1.55 * 1.5 * 0.75)


def test_td3_losses_with_the_original_settings():
    # The target actor returns 0, so the noisy next action is 0.2. The first critic's Q(s, 0.5) is 2 and 1.
    metrics = compute_metrics(OfflineTD3, target_actor=True, noisy_actor=False, first_critic_only=True)
    assert metrics == approx_td3_metrics(3.4, 1.5)


@pytest.mark.parametrize(
    ("weighting", "weights"),
    [("indicator", (0, 1)), ("identity", (-1.4, 0.3)), ("exp", (math.exp(-1.4), math.exp(0.3)))],
)
def test_crr_losses(weighting, weights):
    # The advantages are 1 - 2.4 and 1 - 0.7. Both actions are 2.5 standard deviations from the mean.
    nll, mean_weight = 2.5**2 / 2 + math.log(0.2) + HALF_LOG_2PI, sum(weights) / 2
    expected = approx_metrics(3.64, actor_loss=nll * mean_weight, advantage_weight=mean_weight)
    assert compute_metrics(CRR, weighting=weighting) == expected


def test_rebrac_losses():
    # The noisy next action is 0.4, and the logged one 0.2. Q(s, 0.5) is 2 and 0.5, so its normalized mean is 1.
    expected = approx_metrics(compute_td_error(3.8 - 3 * 0.2**2), actor_loss=2 * 0.25 - 1, actor_q=1.25, bc_loss=0.25)
    assert compute_metrics(ReBRAC, actor_penalty=2, critic_penalty=3, target_policy_noise=0.4) == expected


@pytest.mark.parametrize("deterministic", [False, True])
def test_iql_losses(deterministic):
    model, batch = make_fixed_weight_model(IQL, deterministic_actor=deterministic, beta=5)
    set_linear(model.policy.value, [[2.0]], [1.0])  # V is 3 and 1, and Q' is 2 and 2, so the advantages are -1 and 1
    value_loss, td_error, mean_weight = (0.3 + 0.7) / 2, compute_td_error(5) / 2, (math.exp(-5) + 100) / 2
    cloning_loss = 0.25 if deterministic else 0.25 / 2 + HALF_LOG_2PI
    expected = {
        "critic_loss": value_loss + td_error,
        "value_loss": value_loss,
        "td_error": td_error,
        "actor_loss": mean_weight * cloning_loss,
        "advantage_weight": mean_weight,
    }
    assert run_update(model, batch) == pytest.approx(expected)


def test_iql_cosine_decay_scales_the_actor_learning_rate():
    model, _ = make_fixed_weight_model(IQL, cosine_decay=True, learning_rate=0.1)
    model.num_timesteps, model._decay_span = 1, (0, 3)  # the progress remaining is 2 / 3
    assert model._get_actor_learning_rate() == pytest.approx(0.075)


def test_cql_losses():
    sampled_action = math.tanh(math.atanh(0.5) + 0.1)

    def compute_penalty(q, state, logged_action):
        logged_q = q(state, logged_action)
        total = math.exp(logged_q) + 3 * math.exp(q(state, -1)) + 6 * math.exp(q(state, sampled_action))
        return math.log(total) - logged_q

    critics = (lambda s, a: s + 2 * a), (lambda s, a: 2 * s + a)
    penalty = sum(compute_penalty(q, 1, 0) + compute_penalty(q, 0, 1) for q in critics) / 2
    td_error = compute_td_error(3 + 2 * sampled_action)
    log_prob = -0.5 - math.log(0.1) - HALF_LOG_2PI - math.log(1 - sampled_action**2)
    actor_q = (1 + 2 * sampled_action + sampled_action) / 2
    shared = {
        "conservative_penalty": penalty,
        "actor_loss": log_prob - actor_q,
        "actor_q": actor_q,
        "entropy": -log_prob,
        "entropy_weight": 1,
    }
    assert compute_metrics(CQL) == approx_metrics(td_error, critic_loss=td_error + 0.01 * penalty, **shared)
    expected = approx_metrics(td_error, critic_loss=td_error + penalty - (penalty - 5) / 2, penalty_weight=1, **shared)
    assert compute_metrics(CQL, target_penalty=5) == expected

    model, batch = make_fixed_weight_model(CQL, target_penalty=5)
    batch = model._encode_batch(batch)
    (model._critic_loss(batch)[0] + model._actor_loss(batch)[0]).backward()
    assert model.policy.log_penalty_weight.grad.item() == pytest.approx(-(penalty - 5) / 2, abs=1e-5)
    assert model.policy.actor.log_entropy_weight.grad.item() == pytest.approx(-(log_prob - 1), abs=1e-5)


def test_policy_delay_applies_to_the_actor_and_the_target_networks():
    settings = {"policy_delay": 2, "tau": 0.25, "learning_rate": 0.0, "actor_learning_rate": 0.1}
    model, batch = make_fixed_weight_model(OfflineTD3, **settings)
    engine, biases = make_engine(model), []
    for model._n_updates in range(2):
        model._before_update()
        model._update(engine, batch)
        biases += [model.policy.critic_target.layers[-1].bias[0].item(), model.policy.actor.network[-1].bias.item()]
    # The size of Adam's first step equals its learning rate.
    assert biases == pytest.approx([1, math.atanh(0.5), 0.75, math.atanh(0.5) + 0.1])
