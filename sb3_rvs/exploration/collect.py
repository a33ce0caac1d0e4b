"""``collect``: record a dataset of an explorer's steps in an environment."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize

from sb3_rvs.common.checks import check_count
from sb3_rvs.common.progress import show_progress
from sb3_rvs.common.signatures import check_boolean_arguments
from sb3_rvs.common.trees import Tree
from sb3_rvs.common.types import EnvSource, Kwargs
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.recording.recorder import record_steps
from sb3_rvs.data.recording.rollouts import Actor, Step, make_random_actor
from sb3_rvs.envs.action_masks import bind_action_masks
from sb3_rvs.envs.lookup import open_env
from sb3_rvs.exploration.agent import PAPER_SETTINGS, ExplorationAgent
from sb3_rvs.exploration.rewards import REWARDS, find_reward
from sb3_rvs.training.model import OfflineModel

# The explorers that maximize the environment's reward, with their additional intrinsic reward.
_SUPERVISED = {"supervised": None, "semi-supervised": "proto"}


def collect(
    env: EnvSource,
    explorer: Any,
    n_steps: int,
    seed: int | None = None,
    path: str | os.PathLike | None = None,
    deterministic: bool = False,
    *,
    progress_bar: bool = False,
    paper_settings: bool = False,
    reward_kwargs: Kwargs | None = None,
    agent_kwargs: Kwargs | None = None,
) -> OfflineDataset:
    """Record ``n_steps`` steps of an explorer, with the environment's own observations, rewards and action masks.

    :param env: An id, an environment or a ``VecEnv``.
    :param explorer: ``"random"``; an intrinsic reward's name or class, such as ``"rnd"``; ``"supervised"`` or
        ``"semi-supervised"``; any object with SB3's ``predict``; or a function from an observation to an action.
        ``"random"``, and a ``predict`` with an ``action_masks`` parameter, respect ``env.action_masks()``.
    :param n_steps: The total number of steps. Episodes that are still running then are kept, and marked as partial.
    :param seed: Seeds the environment and the explorer.
    :param path: A new directory to write the dataset to as it grows. An interrupted run keeps its finished episodes
        there, and a retry moves them to ``interrupted-1`` inside it.
    :param deterministic: Passed to the explorer's ``predict``.
    :param progress_bar: Show a progress bar.
    :param paper_settings: Use ExORL's larger and slower settings as the defaults.
    :param reward_kwargs: Arguments of the intrinsic reward's module.
    :param agent_kwargs: Arguments of the :class:`ExplorationAgent` that maximizes that reward.
    """
    flags = {"deterministic": deterministic, "progress_bar": progress_bar, "paper_settings": paper_settings}
    check_boolean_arguments(collect, flags)
    n_steps, seed = check_count(n_steps, "n_steps"), None if seed is None else check_count(seed, "seed", minimum=0)
    normalizer = getattr(explorer, "get_vec_normalize_env", lambda: None)()
    if isinstance(env, VecNormalize):
        env, normalizer = env.venv, env
    elif isinstance(env, VecEnv) and unwrap_vec_normalize(env):
        raise ValueError("To record raw observations, VecNormalize must be the outermost wrapper of env.")
    if isinstance(explorer, OfflineModel):  # it normalizes its own inputs
        normalizer = None
    is_function = callable(explorer) and not isinstance(explorer, type) and not hasattr(explorer, "predict")
    is_learner = not (is_function or hasattr(explorer, "predict") or explorer == "random")
    if not is_learner and (reward_kwargs or agent_kwargs):
        raise ValueError("reward_kwargs and agent_kwargs are for explorers that learn, such as 'rnd'.")

    with open_env(env) as opened_env:
        agent = None
        if is_learner:
            defaults = {"buffer_size": min(n_steps, 1_000_000), "learning_starts": min(-(-n_steps // 4), 4000)}
            agent_kwargs = defaults | (agent_kwargs or {})
            agent = _make_agent(opened_env, explorer, seed, paper_settings, reward_kwargs or {}, agent_kwargs)
            actor: Actor = agent.act
        elif explorer == "random":
            actor = make_random_actor(opened_env, seed)
        else:
            if seed is not None:
                set_random_seed(seed)
            predict = (lambda observation, **_: (explorer(observation), None)) if is_function else explorer.predict
            actor = _make_model_actor(bind_action_masks(predict, opened_env), normalizer, deterministic)
        with show_progress(n_steps, progress_bar, "step") as advance:

            def on_step(step: Step) -> None:
                if agent is not None:
                    agent.observe(step)
                advance(1)

            return record_steps(opened_env, actor, n_steps, seed, path, on_step if agent or progress_bar else None)


def _make_agent(
    env: GymEnv, explorer: Any, seed: int | None, paper_settings: bool, reward_kwargs: Kwargs, agent_kwargs: Kwargs
) -> ExplorationAgent:
    if not isinstance(explorer, type) and explorer not in (names := ["random", *REWARDS, *_SUPERVISED]):
        raise ValueError(f"Unknown explorer {explorer!r}. Pass one of {names}, a model with predict, or a function.")
    agent_kwargs = {"task_weight": float(explorer in _SUPERVISED)} | agent_kwargs
    reward = find_reward(name) if (name := _SUPERVISED.get(explorer, explorer)) else None
    check_boolean_arguments(reward, reward_kwargs)
    if paper_settings:
        policy_kwargs = PAPER_SETTINGS["policy_kwargs"] | (agent_kwargs.get("policy_kwargs") or {})
        agent_kwargs = PAPER_SETTINGS | agent_kwargs | {"policy_kwargs": policy_kwargs}
        reward_kwargs = (reward.paper_settings if reward else {}) | reward_kwargs
    try:
        return ExplorationAgent(env, reward, seed, reward_kwargs, **agent_kwargs)
    except TypeError as error:
        raise ValueError(f"Cannot create the explorer from these agent_kwargs and reward_kwargs: {error}") from error


def _make_model_actor(predict: Callable, normalizer: VecNormalize | None, deterministic: bool) -> Actor:
    state = None

    def act(observation: Tree, episode_start: np.ndarray | bool) -> Tree:
        nonlocal state
        if normalizer is not None:
            observation = normalizer.normalize_obs(observation)
        starts = np.atleast_1d(episode_start)
        action, state = predict(observation, state=state, episode_start=starts, deterministic=deterministic)
        return action[()] if isinstance(action, np.ndarray) else action  # a Discrete action as a scalar

    return act
