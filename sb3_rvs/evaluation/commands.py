"""The RvS paper's goal selection, and the returns that a model achieves for given target returns."""

import copy
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from sb3_rvs.algorithms.conditioned import Conditioned
from sb3_rvs.buffers.goal import GOAL_FRACTION, GoalRelabelingBuffer
from sb3_rvs.common.checks import check_count
from sb3_rvs.common.extras import import_optional
from sb3_rvs.common.files import write_atomically
from sb3_rvs.common.trees import Tree
from sb3_rvs.common.types import EnvSource
from sb3_rvs.envs.evaluation import run_episodes
from sb3_rvs.envs.lookup import open_env

# The "optimised" strategy samples from this fraction of the episodes and steps, and reevaluates the best candidates.
SEARCH_FRACTION, N_BEST_CANDIDATES = 0.2, 6
N_TARGETS = 9


def choose_goal(
    model: Conditioned,
    strategy: Literal["reward", "length", "optimised"],
    env: EnvSource | None = None,
    *,
    n_candidates: int = 200,
    n_episodes: int = 10,
    seed: int = 0,
) -> Tree:
    """Return a goal from the model's dataset for ``model.set_goal``, for a task with rewards and no goal of its own.

    :param strategy: ``"reward"`` and ``"length"`` sample a state from the last 5% of the steps of the 5% of episodes
        with the highest returns or the most steps. ``"optimised"`` samples ``n_candidates`` by length, from 20%, runs
        one episode of ``env`` for each and ``n_episodes`` for the best six, and returns the best of those.
    """
    if strategy not in ("reward", "length", "optimised"):
        raise ValueError(f"strategy must be 'reward', 'length' or 'optimised', not {strategy!r}.")
    if model.conditioning != "goal":
        raise ValueError("choose_goal needs a model that conditions on goals.")
    buffer = getattr(model.replay_buffer, "labels", model.replay_buffer)
    if not isinstance(buffer, GoalRelabelingBuffer):
        raise ValueError("Goals are sampled from the dataset, which a zip does not store. Pass dataset= to load.")
    rng = np.random.default_rng(seed)
    if strategy != "optimised":
        return buffer.sample_late_goals(strategy == "length", GOAL_FRACTION, 1, rng)[0]
    if env is None:
        raise ValueError("strategy='optimised' evaluates candidate goals, so it needs env.")
    goals = buffer.sample_late_goals(True, SEARCH_FRACTION, check_count(n_candidates, "n_candidates"), rng)
    returns = _evaluate_commands(model, env, "goal", goals, 1, seed)[:, 0]
    best_goals = [goals[index] for index in np.argsort(-returns)[:N_BEST_CANDIDATES]]
    return best_goals[_evaluate_commands(model, env, "goal", best_goals, n_episodes, seed + 1000).mean(axis=1).argmax()]


def achieved_returns(
    model: Conditioned, env: EnvSource, targets: Iterable[float], n_episodes: int = 10, seed: int = 0
) -> np.ndarray:
    """Return a row of episode returns for each target return. All rows begin with the same start states."""
    if model.replay_buffer_kwargs.get("cumulative"):
        raise ValueError("With cumulative, the target must change at each step, so run the episodes yourself.")
    return _evaluate_commands(model, env, "target_return", targets, n_episodes, seed)


def plot_returns(
    model: Conditioned,
    env: EnvSource,
    targets: Iterable[float] | None = None,
    n_episodes: int = 10,
    seed: int = 0,
    path: str | os.PathLike | None = None,
) -> Any:
    """Return a matplotlib figure of :func:`achieved_returns` against the commanded ones, over the dataset's returns.

    :param targets: By default, evenly spaced from the dataset's lowest return to its highest.
    :param path: Also save the figure to this file.
    """
    figure = import_optional("matplotlib.figure", "plot", "plot_returns").Figure((5, 4), layout="constrained")
    current_target = model.target_return
    logged_returns = None if model.dataset is None else model.dataset.episode_returns
    if targets is None:
        if logged_returns is None:
            raise ValueError("A zip stores no dataset to take targets from. Pass targets=, or dataset= to load.")
        targets = np.linspace(logged_returns.min(), logged_returns.max(), N_TARGETS)
    targets = sorted(targets)
    returns, axes = achieved_returns(model, env, targets, n_episodes, seed), figure.subplots()
    axes.errorbar(targets, returns.mean(axis=1), returns.std(axis=1), marker="o", label="Mean and standard deviation")
    axes.plot(targets, targets, ":", color="gray", label="As commanded")
    axes.axvline(current_target, color="C1", label="The model's target")
    axes.set(xlabel="Commanded return", ylabel="Achieved return")
    axes.legend()
    if logged_returns is not None:
        counts = axes.twinx()
        counts.hist(logged_returns, 30, color="gray", alpha=0.25)
        counts.set_ylabel("Logged episodes")
    if path is not None:
        with write_atomically(Path(path).expanduser()) as temporary_path:
            figure.savefig(temporary_path, format=temporary_path.suffix[1:] or "png")
    return figure


def _evaluate_commands(
    model: Conditioned, env: EnvSource, name: str, commands: Iterable[Tree], n_episodes: int, seed: int
) -> np.ndarray:
    """Return the episode returns under each value of the model's attribute ``name``, and then restore it."""
    getattr(model, name)  # raises for the other kind of conditioning
    command = model.policy.command
    assert command is not None
    n_episodes, saved_state, rows = check_count(n_episodes, "n_episodes"), copy.deepcopy(command.state_dict()), []
    try:
        with open_env(env) as opened_env:
            for value in commands:
                command.set_value(value, name)
                rows.append(run_episodes(model, opened_env, n_episodes, seed)[0])
    finally:
        command.load_state_dict(saved_state)
    return np.array(rows)
