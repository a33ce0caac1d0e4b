"""ExORL at a small budget: explore without rewards, relabel, and learn offline.

    python benchmarks/exorl.py coverage DIRECTORY   # all nine explorers in the maze; writes DIRECTORY/coverage.png
    python benchmarks/exorl.py maze DIRECTORY
    python benchmarks/exorl.py walker DIRECTORY
    python benchmarks/exorl.py cartpole DIRECTORY

DIRECTORY caches the datasets, so each is collected once. The settings were tuned on different seeds.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_rvs import BC, TD3BC, OfflineTD3, collect, load_dataset, relabel

SEED, EVALUATION_SEED, N_EPISODES = 100, 5000, 20
EXPLORERS = ("random", "icm", "disagreement", "rnd", "apt", "proto", "diayn", "smm", "aps")
MAZE, COVERAGE_STEPS = "PointMassMazeTopLeft", 100_000
SPARSE_REWARD_SETTINGS = {"n_steps": 4, "tau": 0.05, "gamma": 0.995, "policy_kwargs": {"n_frequencies": 3}}


def load_or_collect(directory, task, explorer, n_steps):
    path = directory / f"{task}-{explorer}-{n_steps}"
    if not path.exists() or load_dataset(path).partial:
        start = time.perf_counter()
        collect(f"sb3_rvs/{task}-v0", explorer, n_steps, SEED, path)
        print(f"Collected {path.name} in {time.perf_counter() - start:.0f} s", flush=True)
    return load_dataset(path)


def train_and_report(dataset, task, algorithm, n_updates, **kwargs):
    env_id, start = f"sb3_rvs/{task}-v0", time.perf_counter()
    dataset = relabel(dataset, env_id)
    model = algorithm("MlpPolicy", env_id, dataset=dataset, seed=SEED, **kwargs).learn(n_updates)
    seconds, env = time.perf_counter() - start, make_vec_env(env_id, 10, seed=EVALUATION_SEED)
    returns = np.array(evaluate_policy(model, env, N_EPISODES, return_episode_rewards=True)[0])
    print(
        f"{task}, {algorithm.__name__}: {returns.mean():.0f} ± {returns.std():.0f} in {seconds:.0f} s; "
        f"dataset return: mean {dataset.episode_returns.mean():.0f}, max {dataset.episode_returns.max():.0f}",
        flush=True,
    )


def count_visits(dataset, n_cells):
    return np.histogram2d(*dataset.observations[:, :2].T, n_cells, [(-0.3, 0.3)] * 2)[0].T


def compute_coverage(dataset):
    """Return the visited fraction of the cells of a 20 by 20 grid, excluding the 44 that contain a wall."""
    x, y = np.abs(np.meshgrid(*[np.linspace(-0.285, 0.285, 20)] * 2))
    is_free = (np.minimum(x, y) > 0.03) | (np.maximum(x, y) > 0.18)
    return (count_visits(dataset, 20)[is_free] > 0).mean()


def run_coverage(directory):
    figure = Figure((7.5, 8), layout="constrained")
    for axes, explorer in zip(figure.subplots(3, 3).flat, EXPLORERS, strict=True):
        dataset = load_or_collect(directory, MAZE, explorer, COVERAGE_STEPS)
        title = f"{explorer}: {compute_coverage(dataset):.0%}"
        print(title, flush=True)
        axes.imshow(
            count_visits(dataset, 60), "viridis", LogNorm(1, 300), origin="lower", extent=(-0.3, 0.3, -0.3, 0.3)
        )
        for half_width, half_height in ((0.18, 0.02), (0.02, 0.18)):
            axes.fill_between([-half_width, half_width], -half_height, half_height, color="0.3")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(directory / "coverage.png", dpi=100)


def run_maze(directory):
    dataset = load_or_collect(directory, MAZE, "rnd", 200_000)
    for goal in ("TopLeft", "TopRight", "BottomLeft", "BottomRight"):
        for algorithm, settings in ((BC, {}), (OfflineTD3, SPARSE_REWARD_SETTINGS), (TD3BC, SPARSE_REWARD_SETTINGS)):
            train_and_report(dataset, f"PointMassMaze{goal}", algorithm, 20_000, **settings)


def run_walker(directory):
    dataset = load_or_collect(directory, "WalkerStand", "rnd", 400_000)
    train_and_report(dataset, "WalkerStand", OfflineTD3, 30_000, tau=0.03, gamma=0.95)
    for task in ("Walk", "Run", "Flip"):
        train_and_report(dataset, f"Walker{task}", OfflineTD3, 30_000, n_steps=3, tau=0.02, gamma=0.97)


def run_cartpole(directory):
    train_and_report(
        load_or_collect(directory, "CartpoleSwingup", "rnd", 100_000), "CartpoleSwingup", OfflineTD3, 20_000
    )


if __name__ == "__main__":
    tasks = {"coverage": run_coverage, "maze": run_maze, "walker": run_walker, "cartpole": run_cartpole}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("directory", type=Path)
    arguments = parser.parse_args()
    tasks[arguments.task](arguments.directory)
