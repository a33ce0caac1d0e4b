"""Onestep RL's losses against hand-computed values, and its one step of policy improvement."""

import math

import numpy as np
import pytest
import torch as th
from helpers import make_log, make_small_model

from sb3_rvs import OnestepRL
from sb3_rvs.buffers.batches import TransitionBatch

HALF_LOG_2PI = math.log(2 * math.pi) / 2


class ZeroNoise(th.nn.Module):
    def forward(self, shape):
        return th.zeros(shape)


def test_losses_match_hand_computed_values():
    log = make_log(observations=np.arange(12.0), next_observations=None)
    model = OnestepRL("MlpPolicy", None, log, policy_kwargs={"net_arch": []}, reward_scale=1, beta=6, device="cpu")
    policy = model.policy
    policy.noise = ZeroNoise()
    with th.no_grad():  # Q = s + 2a, and its target is 1 higher. The behavior model's mean is 0.1, the actor's 0.5.
        for critic, bias in ((policy.critic, 0), (policy.critic_target, 1)):
            critic.layers[0].weight.copy_(th.tensor([[[1.0], [2.0]]]))
            critic.layers[0].bias.fill_(bias)
        for actor, mean in ((policy.behavior, 0.1), (policy.actor, 0.5)):
            actor.network[0].weight.zero_()
            actor.network[0].bias.fill_(math.atanh(mean))
    transitions = TransitionBatch(
        inputs={"vector": th.tensor([[1.0], [0.0]])},
        next_inputs={"vector": th.tensor([[2.0], [3.0]])},
        actions=th.tensor([[0.0], [1.0]]),
        rewards=th.tensor([1.0, 2.0]),
        discounts=th.tensor([0.5, 0.5]),
        next_actions=th.tensor([[0.4], [0.9]]),
        has_next_action=th.tensor([1.0, 0.0]),
    )
    batch = model._encode_batch(transitions)

    # The targets are 1 + 0.5 * Q'(2, 0.4) = 2.9 and, with the behavior model's action, 2 + 0.5 * Q'(3, 0.1) = 4.1.
    td_error, bc_loss = (1.9**2 + 2.1**2) / 2, (0.1**2 + 0.9**2) / 4 + HALF_LOG_2PI
    loss, metrics = model._critic_loss(batch)
    assert [x.item() for x in (loss, *metrics.values())] == pytest.approx([td_error + bc_loss, td_error, bc_loss])

    # The advantages are -0.2 and 1.8, and the second weight is clipped.
    mean_weight = (math.exp(-1.2) + 100) / 2
    loss, metrics = model._actor_loss(batch)
    assert loss.item() == pytest.approx(mean_weight * (0.5**2 / 2 + HALF_LOG_2PI))
    assert metrics["advantage_weight"].item() == pytest.approx(mean_weight)


def test_q_is_that_of_the_behavior_policy_and_the_actor_improves_on_it():
    """Episodes have two uniformly random actions, and each reward is the action."""
    actions = np.random.default_rng(0).uniform(-1, 1, 4000)
    times = np.arange(4000.0) % 2
    log = make_log([2] * 2000, True, observations=times, next_observations=times + 1, actions=actions, rewards=actions)
    model = make_small_model(OnestepRL, dataset=log, batch_size=128, reward_scale=1, tau=0.1, device="cpu").learn(1000)
    q_values = model.policy.q_values(th.zeros(2, 1), th.tensor([[-0.5], [0.5]]))[0]
    assert q_values.tolist() == pytest.approx([-0.5, 0.5], abs=0.15)  # the optimal Q is 1 higher
    assert (model.predict([[0], [1]], deterministic=True)[0] > 0.5).all()
