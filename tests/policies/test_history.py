"""``history`` for every learner: windows from buffers and from ``predict``, and a task that needs them."""

import io

import numpy as np
import pytest
import torch as th
from helpers import ReachEnv, make_log, make_small_model
from stable_baselines3 import SAC

from sb3_rvs import BC, CQL, GCSL, IQL, TD3BC, RvSG, RvSR, collect
from sb3_rvs.algorithms.registry import ALGORITHMS


def compute_expected_windows(current, history=3):
    """The observations of ``make_log`` are (episode, time)."""
    windows = current[:, None].repeat(1, history, 1)
    windows[..., 1] = (windows[..., 1] + th.arange(1 - history, 1)).clamp(min=0)
    return windows


@pytest.mark.parametrize("has_next_observations", [True, False])
@pytest.mark.parametrize("algorithm", [BC, RvSG, RvSR, TD3BC])
def test_no_window_crosses_an_episode(algorithm, has_next_observations):
    log = make_log((5, 1, 2, 4)) if has_next_observations else make_log((5, 1, 2, 4), next_observations=None)
    model = make_small_model(algorithm, dataset=log, history=3, device="cpu")
    assert model.replay_buffer.observations.data_ptr() == model.dataset.observations.ctypes.data
    samples = model.replay_buffer.sample(200)
    for windows in (samples.observations, getattr(samples, "next_observations", samples.observations)):
        th.testing.assert_close(windows, compute_expected_windows(windows[:, -1]))
    if algorithm is TD3BC and has_next_observations:
        th.testing.assert_close(samples.next_observations[:, :-1], samples.observations[:, 1:])


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_learner_acts_on_the_windows_that_it_trains_on(name):
    model = make_small_model(ALGORITHMS[name], history=3, **{"horizon": 1} if name in ("atoms", "flow") else {})
    model.learn(2).save(file := io.BytesIO())
    loaded, state = ALGORITHMS[name].load(file, device="cpu"), None
    observations = th.as_tensor(make_log()["observations"])
    expected = loaded.policy.predict_stateless(compute_expected_windows(observations))
    for observation, expected_action in zip(observations.numpy(), expected, strict=True):
        action, state = loaded.predict(observation, state, np.array([observation[1] == 0]), deterministic=True)
        np.testing.assert_allclose(action, expected_action, atol=1e-5)


def make_recall_log(is_expert, is_discrete):
    """The first observation is a cue of -1 or 1. Two blank ones follow, and the last action must equal the cue."""
    rng = np.random.default_rng(0)
    cues, actions = rng.choice([-1, 1], 200), rng.choice([-1, 1], (200, 3))
    actions[:, 2] = cues if is_expert else actions[:, 2]
    return make_log(
        [3] * 200,
        terminated=True,
        observations=np.outer(cues, [1.0, 0, 0]).ravel(),
        next_observations=None,
        actions=actions.ravel() * (1 if is_discrete else 1.0),
        rewards=np.outer(actions[:, 2] == cues, [0, 0, 1]).ravel(),
    )


@pytest.mark.parametrize(("algorithm", "is_discrete"), [(BC, True), (CQL, True), (IQL, False)])
def test_history_recalls_a_cue(algorithm, is_discrete):
    settings = {"learning_rate": 0.02, "policy_kwargs": {"net_arch": [16]}} | ({} if algorithm is BC else {"tau": 0.2})
    log = make_recall_log(algorithm is BC, is_discrete)
    model, state = make_small_model(algorithm, dataset=log, history=3, **settings).learn(80), None
    for observations in ([[-1.0], [1.0]], [[0.0], [0.0]], [[0.0], [0.0]]):
        actions, state = model.predict(np.array(observations), state, deterministic=True)
    np.testing.assert_allclose(actions.ravel(), [-1, 1], atol=0.5)


def test_episode_continues_if_the_caller_discards_the_state():
    """sb3-contrib's maskable ``evaluate_policy`` passes ``episode_start``, but always ``state=None``."""
    model = make_small_model(BC, history=2)
    model.predict([[1.0, 1], [2, 2]], None, np.array([True, True]))
    _, (windows,) = model.predict([[3.0, 3], [4, 4]], None, np.array([False, True]))
    assert windows[..., 0].tolist() == [[1, 3], [4, 4]]
    assert model.predict([[5.0, 5], [6, 6]])[1][0][..., 0].tolist() == [[5, 5], [6, 6]]


def test_hindsight_goal_fills_the_whole_window():
    model = make_small_model(IQL, dataset=collect(ReachEnv(), "random", 40, seed=0), history=2).learn(1)
    samples = model.replay_buffer.sample(20)
    goals = th.cat([samples.observations["desired_goal"], samples.next_observations["desired_goal"]], dim=1)
    assert goals.shape == (20, 4, 2) and (goals == goals[:, :1]).all()


def test_gcsl_collects_with_the_history_of_each_episode():
    settings = {"learning_starts": 40, "train_freq": 40, "gradient_steps": 1, "random_share": 0, "learning_rate": 0}
    model = GCSL("MlpPolicy", ReachEnv(), history=2, policy_kwargs={"net_arch": [8]}, seed=0, **settings).learn(2)
    steps = th.arange(40, 80, device=model.device)
    samples = model.replay_buffer._get_samples(steps)
    np.testing.assert_allclose(model.policy.predict_stateless(samples.observations), samples.actions.cpu(), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: setattr(model, "history", 3), "history cannot change"),
        (lambda model: model.to_sb3(SAC, ReachEnv()), "history=1"),
        (lambda model: model.policy(model.replay_buffer.observations), r"must be a window of the shape \(2, 2\)"),
        (lambda _: make_small_model(history=0), "history must be an integer"),
        (lambda _: make_small_model(policy_kwargs={"history": 2}), "to RvS itself"),
    ],
)
def test_invalid_use_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call(make_small_model(TD3BC, ReachEnv(), collect(ReachEnv(), "random", 5, seed=0), history=2))
