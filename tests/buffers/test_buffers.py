"""Return and goal relabeling, compared with analytic values."""

from collections import Counter

import numpy as np
import pytest
import torch as th
from helpers import ReachEnv, make_log, make_small_model
from stable_baselines3.common.buffers import BaseBuffer

from sb3_rvs import GoalRelabelingBuffer, OutcomeBuffer, ReturnRelabelingBuffer, RvS, RvSR, collect, load_dataset


def sample_arrays(buffer, count=40_000):
    samples = buffer.sample(count, generator=th.Generator().manual_seed(0))
    return samples.observations.numpy(), samples.outcomes.numpy()


@pytest.mark.parametrize(
    ("terminated", "kwargs", "expected"),
    [  # the rewards are 1, 2, 3 and then 4, 5
        (True, {"horizon": 4}, [6 / 4, 5 / 3, 3 / 2, 9 / 4, 5 / 3]),
        (False, {"horizon": 4}, [6 / 3, 5 / 2, 3 / 1, 9 / 2, 5 / 1]),
        (True, {}, [6 / 3, 5 / 2, 3 / 1, 9 / 3, 5 / 2]),
        (False, {"horizon": 2}, [3 / 2, 5 / 2, 3 / 1, 9 / 2, 5 / 1]),
        (True, {"cumulative": True}, [6, 5, 3, 9, 5]),
    ],
)
def test_return_labels(terminated, kwargs, expected):
    buffer = ReturnRelabelingBuffer(load_dataset(make_log((3, 2), terminated)), "cpu", favour_best=False, **kwargs)
    observations, outcomes = sample_arrays(buffer)
    steps = (3 * observations[:, 0] + observations[:, 1]).astype(int)
    np.testing.assert_allclose(outcomes[:, 0], np.array(expected)[steps])
    np.testing.assert_allclose(np.bincount(steps) / len(steps), 0.2, atol=0.01)
    assert isinstance(buffer, BaseBuffer)


@pytest.mark.parametrize(
    ("rewards", "n_best"),
    [(range(10), 2), ([0] * 9 + [1], 1), ([0, 1, 2] + [3] * 7, 7), ([5] * 10, 10)],
    ids=["spread", "sparse", "tied", "constant"],
)
def test_half_of_samples_come_from_best_steps(rewards, n_best):
    observations, outcomes = sample_arrays(
        ReturnRelabelingBuffer(load_dataset(make_log([1] * 10, rewards=rewards)), "cpu")
    )
    steps = observations[:, 0].astype(int)
    np.testing.assert_array_equal(outcomes[:, 0], np.array(rewards)[steps])
    expected = 0.05 + (np.arange(10) >= 10 - n_best) / (2 * n_best)
    np.testing.assert_allclose(np.bincount(steps) / len(steps), expected, atol=0.015)


@pytest.mark.filterwarnings("ignore:This model acts alike")
def test_returns_are_capped_at_default_target_until_dataset_improves(tmp_path):
    def predict_distinct_actions(model, *targets):
        actual = set()
        for model.target_return in targets:
            actual.add(model.predict([0, 1], deterministic=True)[0].item())
        return actual

    log = make_log((2, 2), rewards=[0, 8, 1, 1])  # the labels are 4, 8, 1 and 1, and the default target is 8
    model = make_small_model(RvSR, dataset=log).learn(5)
    assert len(predict_distinct_actions(model, 8, 9, 1000)) == 1 and len(predict_distinct_actions(model, 7, 8)) == 2
    assert len(predict_distinct_actions(make_small_model(RvSR, dataset=log, cap_returns=False).learn(5), 8, 9)) == 2
    samples = model.replay_buffer.sample(100)
    assert len(model.policy.prepare(samples).inputs["vector"][:, -1].unique()) == 2 < len(samples.outcomes.unique())
    model.set_dataset(make_log((2, 2), rewards=[6, 6, 1, 1]))
    model.set_dataset(log)
    model.save(tmp_path / "model")
    assert len(predict_distinct_actions(RvSR.load(tmp_path / "model"), 8, 9, 12, 13)) == 3


def test_return_cap_covers_long_episodes_and_explicit_target():
    log = make_log((11,), rewards=[0, 0, 0, 1, 2, 3, 1, 1, 1, 9, 9])
    model = make_small_model(RvSR, dataset=log, replay_buffer_kwargs={"horizon": 3})
    assert model.target_return == 6 and model.policy.max_outcome == 2
    with pytest.warns(UserWarning, match="from 6 up"):
        model.target_return = 7
    assert (
        make_small_model(RvSR, dataset=log, replay_buffer_kwargs={"horizon": 3}, target_return=9).policy.max_outcome
        == 3
    )


def test_subclasses_can_override_outcomes_and_default_command():
    class CostBuffer(ReturnRelabelingBuffer):
        def compute_outcomes(self):
            return np.stack([super().compute_outcomes(), self.dataset.actions[:, 0]], axis=1)

    class FixedTargetBuffer(ReturnRelabelingBuffer):
        def default_command(self):
            return 5.0

    assert make_small_model(RvSR, replay_buffer_class=CostBuffer).learn(1).outcome_space.shape == (2,)
    assert make_small_model(RvSR, replay_buffer_class=FixedTargetBuffer).learn(1).target_return == 5


def test_default_target_return_ignores_short_truncated_episodes():
    rewards = np.repeat([-3.0, -0.1, -2.0], [10, 1, 10])
    assert make_small_model(RvSR, dataset=make_log((10, 1, 10), rewards=rewards)).target_return == pytest.approx(-20)


def test_target_return_is_divided_by_horizon():
    model = make_small_model(RvSR, target_return=30, replay_buffer_kwargs={"horizon": 6})
    assert model.policy.command.get_outcomes(th.zeros(2, 2)).tolist() == [[5], [5]]


@pytest.mark.parametrize("sampling", ["pairs", "future"])
@pytest.mark.parametrize("has_next", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_goals_are_later_states_of_same_episode(sampling, has_next, seed):
    lengths = np.append(np.random.default_rng(seed).integers(1, 9, 8), [1, 8])
    log = make_log(lengths, **({} if has_next else {"next_observations": None}))
    observations, goals = sample_arrays(GoalRelabelingBuffer(load_dataset(log), "cpu", horizon=5, sampling=sampling))
    actual = {
        (e, t, g)
        for (e, t), (goal_episode, g) in zip(observations.tolist(), goals.tolist(), strict=True)
        if e == goal_episode
    }
    assert (observations[:, 0] == goals[:, 0]).all()
    assert actual == {
        (e, t, g) for e, n in enumerate(lengths) for g in range(n + has_next) for t in range(max(g - 5, 0), g)
    }


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [  # keys are (episode, time, goal's time)
        ("future", {(0, 0, 1): 1 / 8, (0, 0, 2): 1 / 8, (0, 1, 2): 1 / 4, (1, 0, 1): 1 / 2}),
        ("pairs", {(0, 0, 1): 2 / 9, (0, 0, 2): 2 / 9, (0, 1, 2): 2 / 9, (1, 0, 1): 1 / 3}),
    ],
)
def test_goal_sampling_frequencies(sampling, expected):
    observations, goals = sample_arrays(
        GoalRelabelingBuffer(load_dataset(make_log((2, 1))), "cpu", sampling=sampling, n_candidates=1)
    )
    counts = Counter(map(tuple, np.c_[observations, goals[:, 1]].tolist()))
    assert {key: count / len(observations) for key, count in counts.items()} == pytest.approx(expected, abs=0.01)


def test_half_of_samples_use_farthest_candidate():
    observations, goals = sample_arrays(GoalRelabelingBuffer(load_dataset(make_log((2,))), "cpu", n_candidates=4))
    assert np.mean(goals[:, 1] - observations[:, 1] == 2) == pytest.approx((1 / 3 + 1 - (2 / 3) ** 4) / 2, abs=0.01)


@pytest.mark.parametrize("kwargs", [{"goal_columns": [0]}, {"goal_fn": lambda rows: rows[:, 0]}])
def test_goals_from_columns_or_function(kwargs):
    model = make_small_model(RvS, replay_buffer_kwargs=kwargs, device="cpu")
    observations, goals = sample_arrays(model.replay_buffer, 100)
    assert model.conditioning == "goal" and goals.tolist() == observations[:, :1].tolist()
    assert model.goal.tolist() == [2]  # the last episode has the highest return


def test_follows_desired_goal_only_if_goals_equal_achieved_goal():
    data = collect(ReachEnv(), "random", 60, seed=0)
    assert GoalRelabelingBuffer(data).follows_desired_goal
    assert GoalRelabelingBuffer(data, goal_columns=[0, 1]).follows_desired_goal
    assert not GoalRelabelingBuffer(data, goal_columns=[1, 0]).follows_desired_goal


class EpisodeLengthBuffer(OutcomeBuffer):
    def compute_outcomes(self):
        return self.dataset.episode_lengths[self.dataset.step_episodes]


def test_custom_outcome_conditions_policy():
    log = make_log((2, 6), observations=np.zeros(8), next_observations=None, actions=np.repeat([1.0, 3.0], [2, 6]))
    model = make_small_model(dataset=log, replay_buffer_class=EpisodeLengthBuffer, learning_rate=0.01).learn(200)
    assert model.predict([0], deterministic=True)[0] == pytest.approx(3, abs=0.2)
    model.set_outcome(2)
    assert model.predict([0], deterministic=True)[0] == pytest.approx(1, abs=0.2)


def test_partial_episode_is_labeled_as_if_it_terminates():
    log = make_log((3, 2), terminated=[True, False], rewards=np.ones(5))
    buffer = ReturnRelabelingBuffer(load_dataset(log), horizon=10)
    np.testing.assert_allclose(buffer.outcome_table[3:, 0], [2 / 10, 1 / 9])
