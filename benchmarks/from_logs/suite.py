"""The benchmark's datasets, their environments, and the true scores of policies."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from problems import Sepsis
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_rvs import collect, load_dataset
from sb3_rvs.envs.evaluation import run_episodes
from sb3_rvs.envs.lookup import make_env

DATA_SEED, EVALUATION_SEED = 100, 5000
# One third, chosen before any run. Nothing was tuned on these, but pendulum-replay exposed a fault in AutoLearner's
# diagnosis, so its score is no longer a held-out one.
HELD_OUT = (
    *("halfcheetah-medium", "hopper-medium-expert", "walker2d-mixed"),
    *("pendulum-replay", "swingup-rnd", "maintenance", "pricing"),
)


@dataclass(frozen=True)
class Task:
    """A dataset, and how to score a policy: ``low`` is the return that scores 0, and ``high`` scores 100."""

    env_id: str
    make_dataset: Callable
    low: float
    high: float
    episode_count: int = 50


def read_locomotion(name, env_id, directory):
    return load_dataset(directory / f"minari/local/{name}-v0")


def read_d3rlpy(file_name, env_id, directory):
    return load_dataset(Path(os.environ["SB3_RVS_TEST_DATA"], "d3rlpy", file_name), env_id)


def explore(explorer, step_count, env_id, directory):
    return collect(env_id, explorer, step_count, DATA_SEED)


def record_operators(step_count, env_id, directory, seed=DATA_SEED):
    env = gym.make(env_id)
    return collect(env, partial(env.unwrapped.act_as_operator, rng=np.random.default_rng(seed + 1)), step_count, seed)


def record_clinicians(env_id, directory, seed=DATA_SEED):
    return record_operators(100_000, env_id, directory, seed).select(range(10_000))


# D4RL's random and expert returns.
LOCOMOTION = {
    "halfcheetah": ("HalfCheetah-v5", -280.2, 12135.0, 20),
    "hopper": ("Hopper-v5", -20.3, 3234.3, 50),
    "walker2d": ("Walker2d-v5", 1.6, 4592.3, 50),
}
TASKS = {
    f"{robot}-{kind}": Task(env_id, partial(read_locomotion, f"{robot}-{kind}"), *scoring)
    for robot, (env_id, *scoring) in LOCOMOTION.items()
    for kind in ("medium", "medium-expert", "mixed")
} | {
    "pendulum-replay": Task("Pendulum-v1", partial(read_d3rlpy, "pendulum_v1.1.0.h5"), -1224, -150, 100),
    "pendulum-random": Task("Pendulum-v1", partial(read_d3rlpy, "pendulum_random_v1.1.0.h5"), -1224, -150, 100),
    "cartpole-replay": Task("CartPole-v0", partial(read_d3rlpy, "cartpole_v1.1.0.h5"), 22, 200, 100),
    "swingup-random": Task("sb3_rvs/CartpoleSwingup-v0", partial(explore, "random", 100_000), 0, 1000, 10),
    "swingup-rnd": Task("sb3_rvs/CartpoleSwingup-v0", partial(explore, "rnd", 50_000), 0, 1000, 10),
    "stand-random": Task("sb3_rvs/WalkerStand-v0", partial(explore, "random", 100_000), 0, 1000, 10),
    "maze-random": Task("PointMaze_UMaze-v3", partial(explore, "random", 200_000), 0, 1, 100),  # a success rate
    "sepsis": Task("Sepsis-v0", record_clinicians, 0.780, 0.875),  # exact values: random and optimal
    # The mean returns of random actions and of act_as_expert, over 2,000 episodes.
    "inventory": Task("Inventory-v0", partial(record_operators, 30_000), 27.2, 331.5, 1000),
    "maintenance": Task("Maintenance-v0", partial(record_operators, 30_000), 33.4, 78.6, 1000),
    "dosing": Task("Dosing-v0", partial(record_operators, 30_000), 7.0, 22.9, 1000),
    "pricing": Task("Pricing-v0", partial(record_operators, 30_000), 269.7, 411.0, 1000),
}


def load_task_dataset(name, directory):
    """Return the dataset ``name``, which is cached in ``directory``."""
    task, path = TASKS[name], Path(directory, "datasets", name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        task.make_dataset(task.env_id, Path(directory)).save(path)
    return load_dataset(path, task.env_id)


def compute_score(model, name):
    """Return the normalized score of the deterministic actions of ``model``, and its standard error."""
    task = TASKS[name]
    if name == "sepsis":
        outcomes = [Sepsis.compute_value(model.predict(np.arange(716), deterministic=True)[0])]
    else:
        env = DummyVecEnv([partial(make_env, task.env_id)] * min(task.episode_count, 10))
        returns, successes = run_episodes(model, env, task.episode_count, EVALUATION_SEED)
        outcomes = successes or returns
    scores = 100 * (np.array(outcomes, dtype=float) - task.low) / (task.high - task.low)
    return float(scores.mean()), float(scores.std() / np.sqrt(len(scores)))
