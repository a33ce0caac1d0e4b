"""Each intrinsic reward and its loss, compared with analytic values."""

import math

import pytest
import torch as th

from sb3_rvs import Skills
from sb3_rvs.exploration.rewards import APS, APT, DIAYN, ICM, REWARDS, RND, SMM, Disagreement, Proto
from sb3_rvs.exploration.rewards.base import RunningMoments, Steps
from sb3_rvs.exploration.rewards.coverage import _compute_sinkhorn_assignments

STEPS = Steps(
    states=th.tensor([[0.0, 0.0], [3.0, 4.0]]),
    actions=th.tensor([[0.5], [-1.0]]),
    next_states=th.tensor([[3.0, 4.0], [0.0, 1.0]]),
    skills=th.tensor([[1.0, 0.0], [0.0, 1.0]]),
)


class StubNetwork(th.nn.Module):
    """Returns ``result(inputs)`` if ``result`` is callable, and otherwise ``result`` for every row."""

    def __init__(self, result):
        super().__init__()
        self.result = result

    def forward(self, inputs):
        return self.result(inputs) if callable(self.result) else th.tensor(self.result).expand(len(inputs), -1)


def make_reward(reward_class, **kwargs):
    return reward_class(2, 1, normalize=False, **kwargs)


def assert_loss_and_rewards(module, loss, rewards, steps=STEPS):
    actual_loss, actual_rewards = module(steps)
    assert actual_loss.item() == pytest.approx(loss, rel=1e-3)
    assert actual_rewards.tolist() == pytest.approx(rewards, rel=1e-3) and not actual_rewards.requires_grad


def test_icm():
    module = make_reward(ICM, n_features=None)
    module.dynamics.forward_model, module.dynamics.inverse = StubNetwork([0.0, 0.0]), StubNetwork([math.atanh(0.5)])
    assert_loss_and_rewards(module, (5 + 1) / 2 + (0 + 1.5) / 2, [math.log(6), math.log(2)])


def test_icm_with_fourier_features():
    module = make_reward(ICM, n_features=1)
    module.projection.weight.data, module.projection.bias.data = th.tensor([[0.25, 0.0]]), th.tensor([0.5])
    module.dynamics.forward_model, module.dynamics.inverse = StubNetwork([0.0]), StubNetwork([math.atanh(0.5)])
    errors = math.sin(1.25), math.sin(0.5)
    assert_loss_and_rewards(module, sum(errors) / 2 + 1.5 / 2, [math.log1p(error) for error in errors])


def test_disagreement():
    module = make_reward(Disagreement, n_models=2, n_features=None)
    module.models = th.nn.ModuleList([StubNetwork([0.0, 0.0]), StubNetwork(lambda inputs: inputs[:, :2])])
    assert_loss_and_rewards(module, (5 + 1 + 5 + math.sqrt(18)) / 4, [0, (9 / 2 + 16 / 2) / 2])


def test_rnd():
    module = make_reward(RND)  # the states become (-1, -1) and (1, 1), so the errors are 4 and 0, with std 2
    module.predictor, module.target = StubNetwork([1.0, 1.0]), th.nn.Identity()
    loss, rewards = module(STEPS)
    assert [loss.item(), *rewards.tolist()] == pytest.approx([2, 2, 0], abs=1e-3)


def test_apt():
    module = make_reward(APT, with_states=False, n_neighbors=2)
    module.encoder = th.nn.Identity()
    module.dynamics.forward_model, module.dynamics.inverse = StubNetwork([0.0, 0.0]), StubNetwork([0.0])
    states = th.tensor([[0.0, 0.0], [3.0, 4.0], [3.0, 6.0]])
    steps = Steps(states, th.ones(3, 1), th.ones(3, 2), th.ones(3, 0))
    assert_loss_and_rewards(
        module, math.sqrt(2) + 1, [math.log(1 + 5 / 2), math.log(1 + 2 / 2), math.log(1 + 2 / 2)], steps
    )


def test_apt_distinguishes_states_with_equal_features():
    module = make_reward(APT, n_features=1, n_neighbors=2)  # LayerNorm makes a single feature 0
    assert module(STEPS)[1].tolist() == pytest.approx([math.log(1 + 5 / 2)] * 2, rel=1e-3)


def test_proto():
    module = make_reward(Proto, with_states=False, n_features=2, n_prototypes=2, queue_batches=3)
    module.projector = th.nn.Identity()
    for encoder in (module.encoder, module.target_encoder):
        encoder[0].weight.data = th.eye(2)
    module.prototypes.data = 3 * th.eye(2)
    # Each next state lies on one prototype, so the targets are one-hot. The states score (6, 8) and (0, 10).
    steps = STEPS._replace(states=th.tensor([[3.0, 4.0], [0.0, 1.0]]), next_states=2 * th.eye(2))
    loss, rewards = module(steps)
    assert loss.item() == pytest.approx(math.log(1 + math.exp(2)) / 2, rel=1e-3)
    assert rewards.tolist() == pytest.approx([1, 1])  # with two entries queued, the third neighbor is a zero row
    assert module.queue[0].norm(dim=1).tolist() == [1, 1] and not module.queue[1].any()

    module.encoder[0].weight.data *= 3
    steps = steps._replace(next_states=th.tensor([[0.0, -5.0], [0.0, -1.0]]))
    assert module(steps)[1].tolist() == pytest.approx([1, 1])  # only two queue entries equal this point
    assert module.target_encoder[0].weight[0, 0].item() == pytest.approx(0.95 + 0.05 * 3)
    assert module(steps)[1].tolist() == pytest.approx([0, 0], abs=1e-3)  # four queue entries equal this point


def test_sinkhorn_assignments_use_all_prototypes():
    # Both samples have the same score difference between the prototypes, so the balanced assignment is uniform.
    assert _compute_sinkhorn_assignments(th.tensor([[2.0, 0.0], [3.0, 1.0]])).flatten().tolist() == pytest.approx(
        [0.5] * 4
    )


def test_diayn():
    module = make_reward(DIAYN, skills=Skills(2))
    module.discriminator = StubNetwork(lambda states: states.log())  # q is (3/7, 4/7) and (0.2, 0.8)
    steps = STEPS._replace(next_states=th.tensor([[3.0, 4.0], [1.0, 4.0]]))
    assert_loss_and_rewards(module, -(math.log(3 / 7) + math.log(0.8)) / 2, [math.log(6 / 7), math.log(1.6)], steps)


@pytest.mark.parametrize("sign", [1, -1])
def test_smm(sign):
    module = make_reward(SMM, skills=Skills(2), reward_confusion=sign == 1)
    module.discriminator, module.decoder = StubNetwork([math.log(0.25), math.log(0.75)]), StubNetwork([0.0] * 4)
    module.encoder = StubNetwork([2.0, math.log(3)])  # one latent, with mean 2 and variance 3
    kl_divergence, skill_nlls = (4 + 3 - math.log(3) - 1) / 2, [math.log(4), math.log(4 / 3)]
    rewards = [error + math.log(2) + sign * skill_nll for error, skill_nll in zip((1, 26), skill_nlls, strict=True)]
    assert_loss_and_rewards(module, kl_divergence / 2 + 27 / 8 + sum(skill_nlls) / 2, rewards)


def test_aps():
    module = make_reward(APS, skills=Skills(2, one_hot=False))
    module.discriminator = th.nn.Identity()  # the distances are 0 and d for both, which normalize to 0 and 2
    assert_loss_and_rewards(module, -(0.6 + 1) / 2, [0.6 + math.log(2), 1 + math.log(2)])


def test_running_moments():
    moments, rows = RunningMoments(1), th.tensor([[1.0], [3.0], [5.0], [11.0]])
    moments.update(rows[:3])
    moments.update(rows[3:])
    assert [moments.mean.item(), moments.variance.item()] == pytest.approx([5, 14], rel=1e-3)


@pytest.mark.parametrize("name", REWARDS)
def test_default_rewards_are_standardized_and_invariant_to_state_scale(name):
    def compute_rewards(scale):
        th.manual_seed(0)
        module = REWARDS[name](3, 1, width=16)
        size = module.skills.size if module.skills else 0
        states, skills = th.randn(2, 512, 3) * th.tensor(scale), th.eye(max(size, 1))[th.arange(512) % 4 * (size > 0)]
        return module(Steps(states[0], th.rand(512, 1), states[1], skills[:, :size]))[1]

    unscaled_rewards = compute_rewards([1.0, 1.0, 1.0])
    assert [unscaled_rewards.mean().item(), unscaled_rewards.std().item()] == pytest.approx([0, 1], abs=0.01)
    assert (compute_rewards([1000.0, 0.1, 1.0]) - unscaled_rewards).abs().mean() < 0.01
