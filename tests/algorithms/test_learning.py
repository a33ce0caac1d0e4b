"""Small-scale learning tests for RvS and BC. The full-size results are in benchmarks/."""

import numpy as np
import pytest
from helpers import ReachEnv, make_log, make_small_model
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_rvs import BC, RvS, RvSG, RvSR, collect, load_dataset, success_rate


def evaluate_mean_return(model, env_id):
    return evaluate_policy(model, make_vec_env(env_id, 10, seed=123), 20)[0]


@pytest.mark.parametrize("head", [None, "gaussian", "categorical"])
def test_rvs_g_reaches_goals_from_random_data(head):
    data = collect(ReachEnv(), "random", 20_000, seed=0)
    model = RvS("MlpPolicy", ReachEnv(), dataset=data, seed=0, policy_kwargs={"net_arch": [64, 64], "head": head})
    assert success_rate(model, ReachEnv(), 50, seed=1) < 0.2
    assert success_rate(model.learn(1500), ReachEnv(), 50, seed=1) > 0.8


def test_rvs_r_achieves_target_return():
    actions = np.repeat(np.linspace(-1, 1, 50), 4)
    log = make_log([4] * 50, observations=np.zeros(200), next_observations=None, actions=actions, rewards=actions)
    model = make_small_model(RvSR, dataset=log).learn(1000)
    assert model.target_return == pytest.approx(4)
    for target in (-3, 0, 2):
        model.target_return = target
        assert 4 * model.predict([0], deterministic=True)[0] == pytest.approx(target, abs=0.2)


def test_rvs_g_is_accurate_when_goal_determines_action():
    actions = np.random.default_rng(0).uniform(-1, 1, 5000)
    log = make_log([1] * 5000, observations=np.zeros(5000), next_observations=actions, actions=actions)
    model = make_small_model(RvSG, dataset=log).learn(1000)
    for goal in (-0.75, 0, 0.5):
        model.set_goal(goal)
        assert model.predict([0], deterministic=True)[0] == pytest.approx(goal, abs=0.05)


@pytest.mark.parametrize("algorithm", [RvSG, RvSR])
def test_default_command_solves_cartpole(algorithm):
    model = algorithm("MlpPolicy", "CartPole-v1", dataset="sb3_rvs/cartpole-mixed-v0", seed=0).learn(2000)
    assert evaluate_mean_return(model, "CartPole-v1") > 400


def test_filtered_bc_imitates_only_the_best_episodes():
    actions = np.repeat([0] * 8 + [1] * 2, 4)
    log = make_log([4] * 10, observations=np.zeros(40), next_observations=None, actions=actions, rewards=actions)
    for top_fraction, expected in ((1, 0), (0.2, 1)):
        model = make_small_model(BC, dataset=log, top_fraction=top_fraction).learn(100)
        assert model.predict([0], deterministic=True)[0] == expected


def test_bc_learns_from_images():
    sides = np.arange(40) % 2
    images = np.zeros((40, 36, 36, 1), np.uint8)
    images[sides == 1, 5:15, 5:15] = images[sides == 0, 20:30, 20:30] = 255
    log = make_log((40,), observations=images, next_observations=None, actions=sides)
    model = BC("CnnPolicy", None, dataset=log, batch_size=16, seed=0).learn(40)
    assert model.predict(images, deterministic=True)[0].tolist() == sides.tolist()


def test_rvs_r_learns_from_best_tenth_of_real_pendulum_data(real_data):
    expert_data, random_data = (
        load_dataset(real_data / f"d3rlpy/pendulum{n}_v1.1.0.h5", "Pendulum-v1") for n in ("", "_random")
    )
    data = expert_data.select(range(50)).join(random_data.select(range(450)))
    model = RvSR("MlpPolicy", "Pendulum-v1", dataset=data, seed=0).learn(10_000)
    # With half the benchmark's updates, the return is -170 to -400, depending on seed and CPU. BC's is about -1170.
    assert evaluate_mean_return(model, "Pendulum-v1") > -600
