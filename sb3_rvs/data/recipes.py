"""Built-in datasets that are generated on first use instead of downloaded."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from minari.storage.datasets_root_dir import get_dataset_path

from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.formats.minari.reader import read_minari_directory
from sb3_rvs.data.recording.recorder import record_steps
from sb3_rvs.data.recording.rollouts import Actor, make_random_actor
from sb3_rvs.envs.goals import GOAL_TASKS
from sb3_rvs.envs.lookup import make_env


def _balance_pole(observation: np.ndarray) -> int:
    return int(observation @ [0.1, 0.5, 10.0, 2.0] > 0)


def _swing_up_pendulum(observation: np.ndarray) -> np.ndarray:
    """Swing the pendulum up with energy shaping, then stabilize it with a PD controller."""
    cos, sin, velocity = observation
    if cos > 0.85:
        torque = -10 * np.arctan2(sin, cos) - 2 * velocity
    else:
        missing_energy = 15 * (1 - cos) - velocity**2 / 2
        torque = np.copysign(1, velocity) * missing_energy
    return np.clip([torque], -2, 2).astype(np.float32)


def _make_mixed_actor(controller: Callable[[np.ndarray], int | np.ndarray], env: gym.Env) -> Actor:
    """Make an epsilon-greedy actor around ``controller``. Epsilon is 0.05 in 20% of episodes, and else 0.5 to 1."""
    rng, random_actor, epsilon = np.random.default_rng(1), make_random_actor(env, seed=0), 0.0

    def act(observation: np.ndarray, episode_start: bool) -> object:
        nonlocal epsilon
        if episode_start:
            epsilon = 0.05 if rng.random() < 0.2 else rng.uniform(0.5, 1)
        return random_actor(observation, episode_start) if rng.random() < epsilon else controller(observation)

    return act


def _make_steering_actor(env: gym.Env) -> Actor:
    rng, compute_expert_action = np.random.default_rng(1), env.get_wrapper_attr("compute_expert_action")
    return lambda observation, _: (
        (compute_expert_action(observation).clip(-1, 1) + rng.normal(0, 0.5, 2)).clip(-1, 1).astype("float32")
    )


class Recipe(NamedTuple):
    """A dataset of ``n_steps`` steps in ``env_id``, with the behavior policy ``make_actor(env)``."""

    env_id: str
    n_steps: int
    make_actor: Callable[[gym.Env], Actor] = partial(make_random_actor, seed=0)


RECIPES = {
    "sb3_rvs/cartpole-mixed-v0": Recipe("CartPole-v1", 50_000, partial(_make_mixed_actor, _balance_pole)),
    "sb3_rvs/pendulum-mixed-v0": Recipe("Pendulum-v1", 50_000, partial(_make_mixed_actor, _swing_up_pendulum)),
    "sb3_rvs/pointmaze-umaze-random-v0": Recipe("PointMaze_UMaze-v3", 200_000),
    "sb3_rvs/pointmaze-medium-short-v0": Recipe("sb3_rvs/PointMazeMediumShort-v0", 100_000, _make_steering_actor),
    "sb3_rvs/pointmaze-large-short-v0": Recipe("sb3_rvs/PointMazeLargeShort-v0", 200_000, _make_steering_actor),
    **{task.dataset: Recipe(env_id, task.n_steps) for env_id, task in GOAL_TASKS.items()},
}


def load_recipe(recipe_id: str) -> OfflineDataset:
    """Generate the dataset ``recipe_id``. If the ``hdf5`` extra is installed, cache it in Minari's root directory."""
    directory = get_dataset_path(recipe_id)
    if (directory / "data").exists():
        with suppress(ImportError):
            return read_minari_directory(directory)
    recipe = RECIPES[recipe_id]
    with make_env(recipe.env_id) as env:
        dataset = record_steps(env, recipe.make_actor(env), recipe.n_steps, seed=0)
    with suppress(ImportError, OSError):  # The extra is missing, or a parallel process has cached the same data.
        dataset.save(directory)
    return dataset
