"""Evaluation of a policy's episode returns and success rate in an environment."""

from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.type_aliases import GymEnv, PolicyPredictor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from sb3_rvs.common.types import EnvSource
from sb3_rvs.envs.action_masks import bind_action_masks
from sb3_rvs.envs.lookup import open_env
from sb3_rvs.envs.wrappers import VecSuccess


def success_rate(
    model: PolicyPredictor,
    env: EnvSource,
    n_episodes: int = 100,
    seed: int | None = None,
    when: Literal["any", "last"] | None = None,
) -> float:
    """Return the fraction of ``n_episodes`` episodes in which the deterministic actions of ``model`` succeed.

    :param env: An environment id, a Gymnasium environment or a ``VecEnv``.
    :param seed: Seed of the environment. None does not reseed it.
    :param when: ``"any"`` counts a success at any step of an episode, and ``"last"`` only at its last step. None uses
        ``"last"`` if the environment reports ``is_success``, and ``"any"`` if it reports only ``success``.
    """
    _, successes = run_episodes(model, env, n_episodes, seed, when)
    if not successes:
        raise ValueError("The environment reports neither 'success' nor 'is_success' in its infos.")
    return float(np.mean(successes))


def run_episodes(
    model: PolicyPredictor, env: str | GymEnv, n_episodes: int, seed: int | None, when: str | None = None
) -> tuple[list[float], list[bool]]:
    """Return the episode returns and, if ``env`` reports them, the success flags. See :func:`success_rate`."""
    if when not in ("any", "last", None):
        raise ValueError(f"when must be 'any', 'last' or None, not {when!r}.")
    successes: list[bool] = []
    has_succeeded: dict[int, bool] = {}  # by environment index, for the current episodes

    def record_success(local_variables: dict[str, Any], _: object) -> None:
        info, index = local_variables["info"], local_variables["i"]
        is_success = bool(info.get("success", info.get("is_success")))
        is_any_success = has_succeeded.pop(index, False) or is_success
        if not local_variables["done"]:
            has_succeeded[index] = is_any_success
        elif "is_success" in info:
            successes.append({"any": is_any_success, "last": is_success, None: bool(info["is_success"])}[when])

    with open_env(env) as eval_env:
        vec_env = VecSuccess(eval_env if isinstance(eval_env, VecEnv) else DummyVecEnv([lambda: eval_env]))
        if seed is not None:
            vec_env.seed(seed)
        predictor = SimpleNamespace(predict=bind_action_masks(model.predict, vec_env))
        returns, _ = evaluate_policy(
            predictor, vec_env, n_episodes, callback=record_success, return_episode_rewards=True, warn=False
        )
    return np.ravel(returns).tolist(), successes
