"""Explorers, through ``collect`` and through unmodified SB3 agents."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import NoiseEnv, ReachEnv
from sb3_contrib import TQC
from stable_baselines3 import SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_rvs import (
    DivergenceError,
    EpisodeRecorder,
    IntrinsicReward,
    IntrinsicRewardBuffer,
    Skills,
    SkillWrapper,
    collect,
    load_dataset,
)
from sb3_rvs.exploration.rewards import REWARDS

SMALL_SETTINGS = {
    "agent_kwargs": {"policy_kwargs": {"net_arch": [32, 32]}, "batch_size": 64, "learning_rate": 3e-3},
    "reward_kwargs": {"width": 32},
}
SB3_SETTINGS = {"batch_size": 32, "seed": 0, "buffer_size": 1000}


class PlaneEnv(gym.Env):
    """A 2D point that starts at the origin and is truncated after 50 steps. The reward is the negative x velocity."""

    observation_space, action_space = spaces.Box(-50, 50, (2,)), spaces.Box(0, 4, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.time = np.zeros(2, np.float32), 0
        return self.position, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.position, self.time = self.position + action / 2 - 1, self.time + 1
        return self.position, float(1 - action[0] / 2), False, self.time == 50, {}


class MoveRightReward(IntrinsicReward):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.dummy_parameter = th.nn.Parameter(th.zeros(()))

    def compute(self, steps):
        return (self.dummy_parameter - 1).square(), steps.actions[:, 0]


def count_visited_cells(data):
    return len(np.unique(np.floor(data.observations / 5), axis=0))


@pytest.mark.parametrize("explorer", REWARDS)
def test_explorer_covers_more_cells_than_random(explorer):
    data = collect(PlaneEnv(), explorer, 3000, seed=0, **SMALL_SETTINGS)
    assert count_visited_cells(data) > 2 * count_visited_cells(collect(PlaneEnv(), "random", 3000, seed=0))
    assert data.observation_space == PlaneEnv.observation_space  # no skill columns
    np.testing.assert_allclose(data.rewards, 1 - data.actions[:, 0] / 2)


def test_collectors_maximize_task_reward_or_custom_reward():
    def compute_final_return(explorer):
        return collect(PlaneEnv(), explorer, 2000, seed=0, **SMALL_SETTINGS).episode_returns[-10:].mean()

    assert (
        compute_final_return("supervised") > 35
        and compute_final_return("semi-supervised") > 20
        and compute_final_return(MoveRightReward) < -35
    )


@pytest.mark.parametrize("explorer", ["aps", "proto"])
@pytest.mark.parametrize(
    "make_env",
    [
        lambda: NoiseEnv(spaces.Box(0, 255, (4, 4, 3), np.uint8), spaces.Box(-np.inf, np.inf, (2, 2))),
        lambda: NoiseEnv(spaces.Box(-9, 9, (1,), np.float64), spaces.Box(3, 9, (2,), np.int64)),
        lambda: make_vec_env(ReachEnv, 3),
    ],
    ids=["image", "integers", "vectorized dict"],
)
def test_box_spaces_are_supported_and_seed_is_reproducible(make_env, explorer):
    first, second, third = (collect(make_env(), explorer, 50, seed=seed, **SMALL_SETTINGS) for seed in (1, 1, 2))
    assert first.n_transitions == 50
    assert np.array_equal(first.actions, second.actions) and not np.array_equal(first.actions, third.actions)


@pytest.mark.parametrize("explorer", [*REWARDS, "supervised"])
def test_paper_settings_run(explorer):
    data = collect(PlaneEnv(), explorer, 8, seed=0, paper_settings=True, agent_kwargs={"batch_size": 16})
    assert data.n_transitions == 8


def test_termination_is_charged_minimum_reward_for_remaining_steps():
    buffer = IntrinsicRewardBuffer(
        2, PlaneEnv.observation_space, PlaneEnv.action_space, "cpu", explorer=MoveRightReward, gamma=0.9
    )
    states, actions, zeros = th.zeros(2, 2), th.tensor([[0.0, 0.0], [0.5, 0.0]]), th.zeros(2, 1)
    rewards = buffer.compute_rewards(ReplayBufferSamples(states, actions, states, th.tensor([[0.0], [1.0]]), zeros))
    assert rewards[:, 0].tolist() == pytest.approx([-1, 1 - 9])


def test_diverged_explorer_saves_collected_episodes(tmp_path):
    settings = {"learning_starts": 120, "learning_rate": 1e30}
    with pytest.raises(DivergenceError):
        collect(PlaneEnv(), "rnd", 1000, seed=0, path=tmp_path / "data", agent_kwargs=settings)
    saved = load_dataset(tmp_path / "data")
    assert saved.partial and saved.episode_lengths[:2].tolist() == [50, 50]


@pytest.mark.parametrize(("agent", "explorer"), [(TD3, "rnd"), (SAC, "diayn"), (TQC, "aps")])
def test_sb3_agents_explore_and_are_recorded(agent, explorer, tmp_path):
    recorder = EpisodeRecorder(PlaneEnv(), tmp_path / "data")
    env = recorder if explorer == "rnd" else SkillWrapper(recorder, explorer)
    settings = {"explorer": explorer, "reward_kwargs": {"width": 16}, "n_steps": 3, "gamma": 0.99}
    model = agent(
        "MlpPolicy", env, replay_buffer_class=IntrinsicRewardBuffer, replay_buffer_kwargs=settings, **SB3_SETTINGS
    )
    before = [p.clone() for p in model.replay_buffer.reward.parameters() if p.requires_grad]
    model.learn(150)
    after = [p for p in model.replay_buffer.reward.parameters() if p.requires_grad]
    assert not any(map(th.equal, before, after, strict=True))
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    env.close()
    data = load_dataset(tmp_path / "data")
    assert data.episode_lengths.tolist() == [50] * 3 and data.observations.shape[1] == 2
    np.testing.assert_allclose(data.rewards, 1 - data.actions[:, 0] / 2)


def test_sb3_agent_maximizes_intrinsic_reward_only():
    settings = {"replay_buffer_class": IntrinsicRewardBuffer, "replay_buffer_kwargs": {"explorer": MoveRightReward}}
    model = TD3("MlpPolicy", PlaneEnv(), learning_rate=1e-2, gamma=0.0, **settings, **SB3_SETTINGS).learn(400)
    assert model.predict(np.zeros(2))[0][0] > 3.5
    assert model.replay_buffer.sample(4).discounts is None  # SB3 then uses the agent's gamma


def test_skill_is_equal_in_both_observations_with_vec_normalize():
    skills = Skills(3, period=2)
    env = VecNormalize(make_vec_env(lambda: SkillWrapper(PlaneEnv(), skills), 2))
    settings = {"explorer": "diayn", "reward_kwargs": {"skills": skills, "width": 8}}
    model = SAC(
        "MlpPolicy", env, replay_buffer_class=IntrinsicRewardBuffer, replay_buffer_kwargs=settings, **SB3_SETTINGS
    )
    stored_skills = model.learn(120).replay_buffer.observations[:50, 0, 2:]
    assert np.array_equal(stored_skills[::2], stored_skills[1::2]) and len(np.unique(stored_skills, axis=0)) == 3
    samples = model.replay_buffer.sample(100, env)
    assert th.equal(samples.observations[:, 2:], samples.next_observations[:, 2:]) and samples.observations.min() < 0


def test_invalid_settings_raise():
    def make_sac(env, **settings):
        return SAC(
            "MlpPolicy", env, replay_buffer_class=IntrinsicRewardBuffer, replay_buffer_kwargs=settings, **SB3_SETTINGS
        )

    wide_env = NoiseEnv(spaces.Box(-1, 1, (20,)), spaces.Box(-1, 1, (1,)))
    for invalid_call, message in [
        (lambda: collect(PlaneEnv(), "rdn", 10), "Unknown explorer 'rdn'.*'rnd'"),
        (lambda: collect("CartPole-v1", "rnd", 10), "needs Box actions"),
        (lambda: collect(PlaneEnv(), "random", 10, **SMALL_SETTINGS), "explorers that learn"),
        (lambda: collect(PlaneEnv(), "rnd", 10, reward_kwargs={"widht": 4}), "widht"),
        (lambda: collect(PlaneEnv(), "rnd", 10, agent_kwargs={"gamma": 5}), "gamma must be"),
        (lambda: collect(PlaneEnv(), "rnd", 10, agent_kwargs={"learning_rate": abs}), "no schedules"),
        (lambda: make_sac(SkillWrapper(PlaneEnv(), Skills(16, 1)), explorer="aps").learn(50), "SkillWrapper"),
        (lambda: SkillWrapper(PlaneEnv(), "rnd"), "has no skills"),
        (lambda: make_sac(PlaneEnv(), explorer="diayn"), "SkillWrapper"),
        (lambda: make_sac(wide_env, explorer="diayn").learn(1), "SkillWrapper"),
        (lambda: make_sac(PlaneEnv(), n_steps=3), "gamma"),
    ]:
        with pytest.raises(ValueError, match=message):
            invalid_call()
