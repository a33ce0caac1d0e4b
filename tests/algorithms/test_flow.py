"""Flow matching: its loss, its integration, and multimodal demonstrations."""

import io

import numpy as np
import pytest
import torch as th
from helpers import make_log

from sb3_rvs import FlowMatching
from sb3_rvs.networks.flow_head import FlowHead


def make_linear_head(n_flow_steps=2):
    """Return a head whose estimate is ``feature + 2 * gain * chunk + 4 * time``."""
    head = FlowHead(1, 1, n_flow_steps, 3, [], th.nn.ReLU, 0.0)
    head.linear.weight.data = th.tensor([[1.0, 2, 4, *[0] * 7]])
    return head


def test_loss_matches_a_hand_computed_value():
    head = make_linear_head()
    head.noise.forward, head.noise.uniform = lambda shape: th.full(shape, -1.0), lambda shape: th.full(shape, -0.5)
    loss, _ = head.compute_loss(th.tensor([[1.0], [1.0]]), th.tensor([[8.0], [9.0]]), th.tensor([[1.0], [0.0]]))
    # At time 0.25, the chunk is 1.25, the gain 0.4 and the estimate 3. The second row is padding.
    assert loss.item() == pytest.approx((3 - 8) ** 2 / 2)


def test_euler_steps_match_hand_computed_values():
    # At time 0 the estimate is 1, so the chunks move halfway there, to 2 and 0.5. At time 0.5 the gain is 1, and the
    # last step ends at the estimate.
    chunks = make_linear_head().integrate(th.ones(1, 1), th.tensor([[[3.0], [0.0]]]))
    assert chunks.flatten().tolist() == [7, 4]


def test_the_densest_candidate_is_the_most_probable():
    head = make_linear_head()
    head.fixed_noise = th.tensor([[-5.0], [1.0], [1.1], [1.2], [3.0]])
    _, probabilities = head(th.zeros(1, 1))
    assert (
        probabilities.argmax() == 3 and probabilities.argmin() == 0 and probabilities.sum().item() == pytest.approx(1)
    )


def test_samples_cover_both_modes_and_deterministic_actions_lie_on_one():
    rng = np.random.default_rng(0)
    observations = rng.uniform(-1, 1, (400, 1))
    actions = 0.3 * observations + rng.choice([-1, 1], (400, 1))
    log = make_log((1,) * 400, terminated=True, observations=observations, next_observations=None, actions=actions)
    settings = {"horizon": 1, "learning_rate": 5e-3, "policy_kwargs": {"net_arch": [32, 32], "dropout": 0}}
    model = FlowMatching("MlpPolicy", None, log, seed=0, **settings).learn(400)
    sampled, chosen = (model.predict(observations, deterministic=x)[0] - 0.3 * observations for x in (False, True))
    assert 0.35 < np.mean(sampled > 0) < 0.65 and np.mean(np.abs(sampled) > 0.6) > 0.85
    assert np.mean(np.abs(np.abs(chosen) - 1) < 0.3) > 0.95

    model.save(file := io.BytesIO())
    assert FlowMatching.load(file, n_flow_steps=3).policy.head.n_flow_steps == 3
    with pytest.raises(ValueError, match="n_candidates"):
        FlowMatching.load(file, n_candidates=2)
