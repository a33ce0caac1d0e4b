"""AtomsOfBehavior: window sampling, the winner-take-all loss, and learning results."""

import math

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import NoiseEnv, ReachEnv, have_same_weights, make_log, make_small_model
from stable_baselines3.common.logger import KVWriter, Logger

from sb3_rvs import (
    BC,
    ActionChunkBuffer,
    AtomsOfBehavior,
    GoalRelabelingBuffer,
    Muon,
    OutcomeBuffer,
    collect,
    load_dataset,
    success_rate,
)
from sb3_rvs.networks.atoms_head import AtomsHead


def make_model(dataset=None, env=None, **kwargs):
    return make_small_model(AtomsOfBehavior, env, dataset, **{"policy_kwargs": {"net_arch": [32]}} | kwargs)


@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_windows_stay_within_their_episode(seed, has_labels):
    lengths = np.random.default_rng(seed).integers(1, 9, 12)
    log = make_log(lengths)
    data = load_dataset(log | {"actions": log["observations"]})  # both are (episode, time)
    labels = GoalRelabelingBuffer(data, "cpu") if has_labels else None
    batch = ActionChunkBuffer(data, "cpu", horizon=5, history=3, labels=labels).sample(3000)
    episodes, times = batch.observations[:, -1].long().T[:, :, None]
    last_times = th.tensor(lengths)[episodes] - 1
    assert (batch.observations[..., 0] == episodes).all() and (batch.actions[..., 0] == episodes).all()
    assert (batch.observations[..., 1] == (times + th.tensor([-2, -1, 0])).clamp(min=0)).all()
    assert (batch.actions[..., 1] == (times + th.arange(5)).minimum(last_times)).all()
    assert (batch.is_logged == (times + th.arange(5) <= last_times)).all()
    assert len(batch.observations[:, -1].unique(dim=0)) == lengths.sum()
    if has_labels:
        assert (batch.outcomes[:, :1] == episodes).all() and (batch.outcomes[:, 1:] > times).all()


@pytest.mark.parametrize(
    ("distance", "relaxation", "chunk_loss", "winner"),
    [("l2", 0, 2.25, 1), ("l1", 0, 1.25, 0), ("l1", 0.1, 0.9 * 1.25 + 0.05 * 1.5 + 0.05 * 4, 0)],
)
def test_loss_matches_reference_values(distance, relaxation, chunk_loss, winner):
    head = AtomsHead(1, 3, 3, distance, relaxation, confidence_weight=0.5, merge_copies=False, blend_radius=0)
    # The third value is padding. Absolute errors are 1.25, 1.5 and 4; squared ones 3.125, 2.25 and 16.
    head.linear.bias.data = th.tensor([0, math.log(3), math.log(4), 1, 3.5, 99, 2.5, -0.5, 99, 5, 5, 1])
    loss, metrics = head.compute_loss(th.zeros(1, 1), th.ones(1, 3), th.tensor([[0.5, 0.5, 0]]))
    assert loss.item() == pytest.approx(chunk_loss - 0.5 * math.log([1 / 8, 3 / 8][winner]))
    loss.backward()
    has_gradient = head.linear.bias.grad[3:].view(3, 3) != 0
    assert has_gradient.any(dim=1).tolist() == [bool(relaxation) or atom == winner for atom in range(3)]
    assert not has_gradient[:, 2].any()
    assert [metrics[f"atom_{atom}_wins"].item() for atom in range(3)] == [atom == winner for atom in range(3)]


def compute_head_outputs(chunks, confidences, blend_radius=0):
    head = AtomsHead(1, len(chunks[0]), len(chunks), "l1", 0, 1, merge_copies=True, blend_radius=blend_radius)
    head.linear.bias.data = th.cat([th.tensor(confidences).log(), th.tensor(chunks).flatten()])
    return [outputs.flatten().tolist() for outputs in head(th.zeros(1, 1))]


def test_merging_sums_confidences_of_duplicate_atoms_only():
    confidences = [0.2, 0.25, 0.2, 0.35]
    assert compute_head_outputs([[1.0], [1.01], [0.99], [-1]], confidences)[1] == pytest.approx([0, 0.65, 0, 0.35])
    assert compute_head_outputs(np.eye(4).tolist(), confidences)[1] == pytest.approx(confidences)


def test_blending_averages_atoms_within_radius():
    chunks, confidences = [[0.0], [4], [10]], [0.6, 0.2, 0.2]  # their mean distance is 3.84
    assert compute_head_outputs(chunks, confidences, 1)[0] == pytest.approx([0, 4, 10])
    assert compute_head_outputs(chunks, confidences, 1.1)[0] == pytest.approx([1, 1, 10], abs=1e-4)


@pytest.mark.parametrize(("n_atoms", "distance"), [(2, "l2"), (8, "l2"), (8, "l1")])
def test_selects_likelier_mode_where_bc_averages(n_atoms, distance):
    """Each episode has a constant action near +1 or -1, whose sign matches the observation with probability 0.65."""
    rng = np.random.default_rng(0)
    sides = np.repeat([-1.0, 1.0], 500)
    directions = np.where(rng.random(1000) < 0.65, sides, -sides)
    log = {
        "observations": np.repeat(sides, 4)[:, None],
        "actions": (np.repeat(directions, 4) + 0.05 * rng.normal(size=4000))[:, None],
        "timeouts": np.arange(4000) % 4 == 3,
    }
    model = make_model(log, n_atoms=n_atoms, distance=distance, horizon=2, batch_size=128).learn(500)
    np.testing.assert_allclose(model.predict([[-1], [1]], deterministic=True)[0], [[-1], [1]], atol=0.2)
    chunks, confidences = model.predict_atoms([1])
    assert chunks.shape == (n_atoms, 2, 1) and confidences.sum() == pytest.approx(1)
    assert confidences[chunks[:, 0, 0] > 0].sum() == pytest.approx(0.65, abs=0.06)
    sampled = model.predict(np.ones((2000, 1)))[0]
    assert (sampled > 0.7).mean() == pytest.approx(0.65, abs=0.08) and (abs(sampled) > 0.7).mean() > 0.97
    bc_action = make_small_model(BC, dataset=log).learn(300).predict([1], deterministic=True)[0]
    assert bc_action.item() == pytest.approx(0.3, abs=0.12)


def make_constant_velocity_log(velocities, length=10):
    """Return a log of a point with one velocity per episode. Each action is (next position, 7)."""
    starts = np.random.default_rng(0).uniform(-500, 500, len(velocities))
    positions = starts[:, None] + np.outer(velocities, np.arange(length + 1))
    return {
        "observations": np.stack([np.zeros(len(velocities) * length), positions[:, :-1].ravel()], axis=1),
        "actions": np.stack([positions[:, 1:].ravel(), np.full(len(velocities) * length, 7.0)], axis=1),
        "timeouts": np.arange(len(velocities) * length) % length == length - 1,
    }


def test_padding_is_excluded_from_loss():
    """Most of each chunk is padding, which repeats the last target."""
    model = make_model(
        make_constant_velocity_log(np.ones(100), length=8), horizon=8, relative_to=[1, None], n_atoms=1
    ).learn(200)
    np.testing.assert_allclose(model.predict_atoms([0, 100])[0][0], [[101 + t, 7] for t in range(8)], atol=0.3)


def test_history_resolves_small_velocity_at_large_positions():
    model = make_model(
        make_constant_velocity_log(np.linspace(-1, 1, 200)), horizon=2, history=2, relative_to=[1, None], batch_size=128
    )
    _, state = model.learn(400).predict([[0, 100], [0, 100]])
    actions, _ = model.predict([[0, 100.6], [0, 99.6]], state, deterministic=True)
    np.testing.assert_allclose(actions, [[101.2, 7], [99.2, 7]], atol=0.15)


def test_origin_noise_shifts_history_but_not_absolute_targets():
    model = make_model(
        make_constant_velocity_log(np.ones(20)),
        horizon=1,
        history=2,
        relative_to=[1, None],
        origin_noise=3,
        batch_size=4000,
        device="cpu",
    )
    policy, samples = model.learn(1).policy, model.replay_buffer.sample(4000)
    clean_inputs = policy.prepare(samples).features
    policy.set_training_mode(True)
    noisy = policy.prepare(samples)
    shifts = (noisy.features - clean_inputs)[:, 1] * policy.encoder.normalizer.std[1]
    assert shifts.std().item() == pytest.approx(3, rel=0.05)
    np.testing.assert_allclose(noisy.features[:, [0, 2, 3]], clean_inputs[:, [0, 2, 3]], atol=1e-3)
    np.testing.assert_allclose(policy.chunk_scale.unnormalize(noisy.targets)[:, 0] + shifts, 1, atol=1e-3)


@pytest.mark.parametrize(("n_atoms", "min_success_rate"), [(1, 0.9), (2, 0.6)])
def test_reaches_goals_from_random_data(n_atoms, min_success_rate):
    data = collect(ReachEnv(), "random", 10_000, seed=0)
    model = make_model(data, conditioning="goal", horizon=2, n_atoms=n_atoms, batch_size=256, device="cpu")
    assert success_rate(model, ReachEnv(), 30, seed=0) < 0.3
    assert success_rate(model.learn(600), ReachEnv(), 30, seed=0) > min_success_rate


def test_follows_target_return_after_load(tmp_path):
    levels = np.repeat(np.linspace(0, 1, 50), 5)
    log = make_log([5] * 50, observations=np.zeros(250), next_observations=None, actions=levels, rewards=levels)
    make_model(log, target_return=4, horizon=2).learn(400).save(tmp_path / "model")
    for target, changes in ((4, {}), (1, {"target_return": 1})):
        action, _ = AtomsOfBehavior.load(tmp_path / "model", **changes).predict([0], deterministic=True)
        assert action.item() == pytest.approx(target / 5, abs=0.08)


def test_custom_buffer_classes():
    class EpisodeLengthBuffer(OutcomeBuffer):
        def compute_outcomes(self):
            return self.dataset.episode_lengths[self.dataset.step_episodes]

    class FixedTimeBuffer(ActionChunkBuffer):
        def __init__(self, *args, time, **kwargs):
            super().__init__(*args, **kwargs)
            self.time = time

        def get_windows(self, steps):
            return super().get_windows(
                self.to_device(self.dataset.episode_starts)[self.step_episodes[steps]] + self.time
            )

    model = make_model(replay_buffer_class=EpisodeLengthBuffer).learn(2)
    assert model.conditioning == "outcome" and set(model.replay_buffer.sample(99).outcomes[:, 0].tolist()) == {3, 4, 5}
    model = make_model(replay_buffer_class=FixedTimeBuffer, replay_buffer_kwargs={"time": 1}).learn(2)
    assert model.conditioning is None and (model.replay_buffer.sample(9).observations[..., 1] == 1).all()


def test_win_rates_cover_only_training_batches():
    class WinRateWriter(KVWriter, list):
        def write(self, values, *_, **__):
            self.append([values[f"train/atom_{index}_wins"] for index in range(3)])

    model, rows = make_model(n_atoms=3, batch_size=5, validation_fraction=0.3), WinRateWriter()
    model.set_logger(Logger(None, [rows]))
    model.learn(4, log_interval=2)
    assert np.sum(rows, axis=1) == pytest.approx([1, 1])
    assert np.multiply(rows, 10) == pytest.approx(np.round(rows, 1) * 10)


@pytest.mark.parametrize("optimizer", [th.optim.AdamW, Muon])
def test_resumed_run_equals_uninterrupted_run(tmp_path, optimizer):
    settings = {"learning_rate": 1e-3, "history": 2, "relative_to": [1], "origin_noise": 1, "conditioning": "goal"}
    settings["policy_kwargs"] = {"net_arch": [16, 8], "optimizer_class": optimizer}
    make_model(**settings).learn(3).save(tmp_path / "model")
    resumed = AtomsOfBehavior.load(tmp_path / "model", dataset=make_log()).learn(3, reset_num_timesteps=False)
    assert have_same_weights(resumed, make_model(**settings).learn(6))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_atoms": 0}, "n_atoms must be an integer"),
        ({"horizon": 0}, "horizon must be an integer"),
        ({"history": 1.5}, "history must be an integer"),
        ({"horizon": 2, "n_action_steps": 3}, r"n_action_steps \(3\) cannot be more than the horizon \(2\)"),
        ({"distance": "huber"}, "distance must be 'l1' or 'l2'"),
        ({"relaxation": 1}, "relaxation must be a number from 0 to 0.5"),
        ({"relative_to": [0, 1]}, "for each of the action's 1 dimensions"),
        ({"relative_to": [2]}, "a column from 0 to 1"),
        ({"relative_to": {0: 1}}, "must list a column"),
        ({"origin_noise": 1}, "relative_to, but there are none"),
        ({"policy_kwargs": {"horizon": 3}}, "itself, not in policy_kwargs"),
        ({"replay_buffer_kwargs": {"horizon": 3}}, "itself, not in replay_buffer_kwargs"),
        ({"dataset": make_log(actions=np.arange(12) % 2)}, "needs Box actions.*RvS and BC"),
        ({"dataset": make_log(rewards=None), "conditioning": "return"}, "needs rewards"),
    ],
)
def test_invalid_settings_raise(settings, message):
    with pytest.raises(ValueError, match=message):
        make_model(**settings)


def test_relative_to_requires_key_for_dict_observations():
    vector = spaces.Box(-1, 1, (2,))
    env = NoiseEnv(spaces.Dict({"hand": vector, "camera": spaces.Box(0, 255, (36, 36, 3), np.uint8)}), vector)
    data = collect(env, "random", 20, seed=0).map(lambda e: e.replace(actions=e.observations["hand"][:-1, ::-1]))
    with pytest.raises(ValueError, match=r"\{key: columns\} for one of"):
        make_model(data, relative_to=[1, 0])
    model = make_model(data, relative_to={"hand": [1, 0]}, horizon=1, history=2, batch_size=4).learn(2)
    observation, _ = env.reset(seed=1)
    np.testing.assert_allclose(model.predict(observation)[0], observation["hand"][::-1], atol=1e-6)
    with pytest.raises(ValueError, match="conditions on nothing"):
        model.set_goal([0, 0])


def test_fixed_settings_cannot_change(tmp_path):
    model = make_model(relative_to=[1])
    model.save(tmp_path / "model")
    for name, value in (("relative_to", None), ("relative_to", [0]), ("history", 2), ("conditioning", "goal")):
        with pytest.raises(ValueError, match=f"trained for {{'{name}'"):
            AtomsOfBehavior.load(tmp_path / "model", **{name: value})
    with pytest.raises(ValueError, match="relative_to cannot change"):
        model.relative_to = None
    loaded = AtomsOfBehavior.load(tmp_path / "model", relative_to=(1,), n_action_steps=None, merge_copies=False)
    assert loaded.n_action_steps == 4 and not loaded.policy.head.merge_copies


def test_load_with_other_optimizer_keeps_weights(tmp_path):
    model = make_model().learn(2)
    model.save(tmp_path / "model")
    changes = {"optimizer_class": Muon, "weight_decay": 0}
    loaded = AtomsOfBehavior.load(tmp_path / "model", dataset=make_log(), policy_kwargs=changes)
    assert have_same_weights(model, loaded) and not have_same_weights(model, loaded.learn(2))
    assert [group["weight_decay"] for group in loaded.policy.optimizer.param_groups] == [0, 0]


@pytest.mark.parametrize("algorithm", [AtomsOfBehavior, BC])
def test_set_dataset_rejects_change_in_constant_action_column(algorithm):
    log = make_constant_velocity_log(np.ones(5))
    model = make_small_model(algorithm, dataset=log)
    model.set_dataset(make_constant_velocity_log(-np.ones(5)))
    with pytest.raises(ValueError, match="outside the range that the policy took"):
        model.set_dataset(log | {"actions": log["actions"] + [0, 1]})


def test_default_settings_do_not_stall_at_a_demonstrated_pause():
    actions = np.r_[np.zeros(10), np.ones(20)]
    positions = np.cumsum(actions) - actions
    log = make_log([30] * 4, observations=np.tile(positions, 4), next_observations=None, actions=np.tile(actions, 4))
    model, position, state = make_small_model(AtomsOfBehavior, dataset=log).learn(300), np.zeros(1), None
    for _ in range(32):
        action, state = model.predict(position, state, deterministic=True)
        position = position + action.round()
    assert position > 10
