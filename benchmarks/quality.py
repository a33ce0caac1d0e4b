"""Scores of default settings: 256-wide networks, 20,000 steps, the last checkpoint.

    python benchmarks/quality.py maze
    python benchmarks/quality.py pendulum DIRECTORY   # has d3rlpy's pendulum_v1.1.0.h5 and pendulum_random_v1.1.0.h5
    python benchmarks/quality.py locomotion DATASET ENV   # a Minari dataset with reference scores
    python benchmarks/quality.py learners DATASET ENV [STEPS]   # the value-based learners and BC

The defaults were tuned on different seeds.
"""

import argparse
from pathlib import Path

import numpy as np
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_rvs import (
    BC,
    CQL,
    CRR,
    IQL,
    TD3BC,
    OfflineTD3,
    OnestepRL,
    ReBRAC,
    RvSG,
    RvSR,
    collect,
    load_dataset,
    success_rate,
)

FIRST_TRAINING_SEED, EVALUATION_SEED = 100, 5000
RETURN_METHODS = {"RvS-R": (RvSR, {}), "BC": (BC, {}), "Filtered BC, top 10%": (BC, {"top_fraction": 0.1})}
LEARNERS = {
    algorithm.__name__: (algorithm, {}) for algorithm in (OfflineTD3, TD3BC, CRR, CQL, IQL, ReBRAC, OnestepRL, BC)
}
GOAL_METHODS = {
    "RvS-G": (RvSG, {}),
    "RvS-G, plain Gaussian head": (RvSG, {"policy_kwargs": {"head": "gaussian"}}),
    "RvS-G, n_candidates=1": (RvSG, {"replay_buffer_kwargs": {"n_candidates": 1}}),
    "RvS-G, the paper's head and sampling": (
        RvSG,
        {"policy_kwargs": {"head": "gaussian"}, "replay_buffer_kwargs": {"sampling": "pairs", "n_candidates": 1}},
    ),
}


def compute_mean_return(model, env_id, n_episodes):
    return evaluate_policy(model, make_vec_env(env_id, 10, seed=EVALUATION_SEED), n_episodes)[0]


def print_table(methods, env_id, datasets, compute_score, n_updates=20_000):
    """Print one row per method. ``datasets`` maps each training seed to its data."""
    print("| Method | Mean | Seeds |\n|---|---|---|")
    for name, (algorithm, kwargs) in methods.items():
        scores = [
            compute_score(algorithm("MlpPolicy", env_id, dataset=dataset, seed=seed, **kwargs).learn(n_updates))
            for seed, dataset in datasets.items()
        ]
        print(f"| {name} | {np.mean(scores):.1f} | {', '.join(f'{value:.1f}' for value in scores)} |", flush=True)


def run_maze(seeds):
    env_id = "PointMaze_UMaze-v3"
    datasets = {seed: collect(env_id, "random", 200_000, seed=seed) for seed in seeds}
    env = make_vec_env(env_id, 20)
    print_table(GOAL_METHODS, env_id, datasets, lambda model: 100 * success_rate(model, env, 200, EVALUATION_SEED))


def run_pendulum(seeds, directory):
    replay_data, random_data = (
        load_dataset(Path(directory, f"pendulum{n}_v1.1.0.h5"), "Pendulum-v1") for n in ("", "_random")
    )
    datasets = dict.fromkeys(seeds, replay_data.select(range(50)).join(random_data.select(range(450))))
    print_table(RETURN_METHODS, "Pendulum-v1", datasets, lambda model: compute_mean_return(model, "Pendulum-v1", 100))


def run_locomotion(seeds, source, env_id, methods=RETURN_METHODS, n_updates=20_000):
    """Print D4RL normalized scores or, for a dataset without reference scores, returns."""
    dataset = load_dataset(source, env_id)
    low, high = dataset.metadata.get("ref_min_score", 0), dataset.metadata.get("ref_max_score", 100)

    def compute_score(model):
        return 100 * (compute_mean_return(model, env_id, 50) - low) / (high - low)

    print_table(methods, env_id, dict.fromkeys(seeds, dataset), compute_score, n_updates)


def run_learners(seeds, source, env_id, n_updates=20_000):
    run_locomotion(seeds, source, env_id, LEARNERS, int(n_updates))


if __name__ == "__main__":
    tasks = {"maze": run_maze, "pendulum": run_pendulum, "locomotion": run_locomotion, "learners": run_learners}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("inputs", nargs="*")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    tasks[arguments.task](range(FIRST_TRAINING_SEED, FIRST_TRAINING_SEED + arguments.seeds), *arguments.inputs)
