"""Stepping an environment or a ``VecEnv`` with an actor."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain, count
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from sb3_rvs.common.spaces import check_spaces, get_discrete_ranges
from sb3_rvs.common.trees import Tree, take_rows, tree_map
from sb3_rvs.envs.action_masks import find_mask_function

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

# An actor maps (observation, episode_start) to an action. For a VecEnv, all three are batches.
Actor = Callable[[Tree, Any], Tree]


class Step(NamedTuple):
    """One step of one environment. The dataset is built from these arrays, so do not modify them.

    :param next_observation: At the end of an episode, the final observation and not the reset observation.
    :param physics: The simulator's state before the step, if the environment's info contains one.
    :param action_masks: The result of the environment's ``action_masks()`` before the step, if it has that method.
    """

    env_index: int
    observation: Tree
    action: np.ndarray
    reward: float
    terminated: bool
    truncated: bool
    next_observation: Tree
    physics: np.ndarray | None
    next_physics: np.ndarray | None
    action_masks: np.ndarray | None = None


def _sample_masked_actions(space: gym.Space, masks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample one uniform valid action per row of ``masks``, which concatenates the dimensions as in sb3-contrib."""
    starts, counts = get_discrete_ranges(space)
    if masks.shape[1] != counts.sum():
        raise ValueError(f"action_masks() must return {counts.sum()} flags for {space}, not {masks.shape[1]}.")
    parts = np.split(np.where(masks, rng.random(masks.shape), -1), counts.cumsum()[:-1], axis=1)
    if any((part.max(axis=1) < 0).any() for part in parts):
        raise ValueError("action_masks() allows no action. Allow at least one per dimension, or end the episode.")
    return (starts + np.stack([part.argmax(axis=1) for part in parts], axis=1)).astype(space.dtype)


def make_random_actor(env: gym.Env | VecEnv, seed: int | None) -> Actor:
    """Return an actor that samples uniformly from the valid actions, which ``env.action_masks()`` may restrict.

    Without masks, actions are sampled in batches, because ``Space.sample`` is slow.
    """
    check_spaces(env)
    shape = (*(() if isinstance(env, gym.Env) else (env.num_envs,)), *(env.action_space.shape or ()))
    if (get_masks := find_mask_function(env)) is not None:
        rng = np.random.default_rng(seed).spawn(1)[0]

        def sample_action(observation: Tree, episode_start: bool | np.ndarray) -> np.ndarray:
            masks = np.reshape(get_masks(), (np.size(episode_start), -1))
            return _sample_masked_actions(env.action_space, masks, rng).reshape(shape)[()]

        return sample_action
    space = batch_space(env.action_space, 1024 * getattr(env, "num_envs", 1))
    # Spawn a stream, so that the actions are independent of the environment's random numbers for the same seed.
    space.seed(int(np.random.SeedSequence(seed).spawn(1)[0].generate_state(1)[0]))
    actions = chain.from_iterable(space.sample().reshape(-1, *shape) for _ in count())
    return lambda observation, episode_start: next(actions)


def iter_steps(env: gym.Env | VecEnv, actor: Actor, seed: int | None) -> Iterator[Step]:
    """Reset an environment or a ``VecEnv``, and yield its steps indefinitely."""
    return _iter_env_steps(env, actor, seed) if isinstance(env, gym.Env) else _iter_vec_env_steps(env, actor, seed)


def copy_tree(value: Tree) -> Tree:
    """Copy the arrays in ``value``. Some environments reuse their observation array, and some modify the action."""
    if type(value) is np.ndarray:
        return value.copy()
    if isinstance(value, np.generic):
        return value
    if type(value) is dict:
        return {key: copy_tree(part) for key, part in value.items()}
    return tree_map(np.array, value)


def copy_observation_and_physics(observation: Tree, info: Mapping[str, object]) -> tuple[Tree, np.ndarray | None]:
    """Return copies of ``observation`` and of ``info["physics"]``, or None if that is not a numeric array."""
    state = info.get("physics")
    return copy_tree(observation), state.copy() if isinstance(state, np.ndarray) and state.dtype.kind in "iuf" else None


def _iter_env_steps(env: gym.Env, actor: Actor, seed: int | None) -> Iterator[Step]:
    (observation, physics), episode_start = copy_observation_and_physics(*env.reset(seed=seed)), True
    get_masks = find_mask_function(env)
    while True:
        masks = None if get_masks is None else np.array(get_masks(), bool)
        logged_action = copy_tree(action := actor(observation, episode_start))
        next_observation, reward, terminated, truncated, info = env.step(action)
        next_observation, next_physics = copy_observation_and_physics(next_observation, info)
        fields = 0, observation, logged_action, float(reward), terminated, truncated, next_observation
        yield tuple.__new__(Step, (*fields, physics, next_physics, masks))  # Step() would add 5% to CartPole's steps.
        observation, physics = next_observation, next_physics
        if episode_start := terminated or truncated:
            observation, physics = copy_observation_and_physics(*env.reset())


def _iter_vec_env_steps(env: VecEnv, actor: Actor, seed: int | None) -> Iterator[Step]:
    env.seed(seed)
    base_env = env.unwrapped  # A wrapper has its own reset_infos, which stay empty.
    observations, dones = copy_tree(env.reset()), np.ones(env.num_envs, dtype=bool)
    states = [copy_observation_and_physics(take_rows(observations, i), x) for i, x in enumerate(base_env.reset_infos)]
    get_masks = find_mask_function(env)
    while True:
        masks = [None] * env.num_envs if get_masks is None else list(np.array(get_masks(), bool))
        logged_actions = np.array(actions := actor(observations, dones))
        observations, rewards, dones, infos = env.step(actions)
        observations = copy_tree(observations)
        for i, (done, info) in enumerate(zip(dones, infos, strict=True)):
            truncated = bool(done and info.get("TimeLimit.truncated", False))
            terminated = bool(done and not truncated)
            (observation, physics), next_info = states[i], base_env.reset_infos[i] if done else info
            states[i] = copy_observation_and_physics(take_rows(observations, i), next_info)
            end = copy_observation_and_physics(info["terminal_observation"], info) if done else states[i]
            fields = i, observation, logged_actions[i], rewards[i], terminated, truncated, end[0]
            yield Step(*fields, physics, end[1], masks[i])
