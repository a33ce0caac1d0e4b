"""GCSL's five tasks: RvS-G and BC on the built-in random datasets, and online GCSL with the same step budget.

    python benchmarks/goals.py [TASK ...] [--seeds 100 101 102]

Each cell is the success rate in percent, at any step / at the last step. The settings were tuned on different seeds.
"""

import argparse

import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from sb3_rvs import BC, GCSL, RvSG, load_dataset, success_rate
from sb3_rvs.envs.goals import GOAL_TASKS

N_UPDATES, N_EPISODES, EVALUATION_SEED = 20_000, 200, 5000
LEARNING_STARTS, GRADIENT_STEPS = 10_000, 500


def make_models(env_id, data, seed):
    yield RvSG("MlpPolicy", env_id, data, seed=seed)
    yield RvSG("MlpPolicy", env_id, data, stitching=True, seed=seed)
    yield BC("MlpPolicy", env_id, data, seed=seed)
    train_freq = (data.n_transitions - LEARNING_STARTS) // (N_UPDATES // GRADIENT_STEPS - 1)
    schedule = {"learning_starts": LEARNING_STARTS, "train_freq": train_freq, "gradient_steps": GRADIENT_STEPS}
    yield GCSL("MlpPolicy", make_vec_env(env_id, 20), seed=seed, **schedule)


def train_and_evaluate(model, env):
    model.learn(N_UPDATES)
    return [100 * success_rate(model, env, N_EPISODES, EVALUATION_SEED, when) for when in ("any", "last")]


def print_row(name, cells):
    print(f"| {name} |", *(f"{any_step:.1f} / {last_step:.1f} |" for any_step, last_step in cells), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", default=["FourRooms", "Door", "Pusher", "LunarGoal", "Claw"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    options, rows = parser.parse_args(), []
    print("| Task | RvS-G | With stitching | BC | Online GCSL |\n|---|---|---|---|---|")
    for name in options.tasks:
        env_id = f"sb3_rvs/{name}-v0"
        data, env = load_dataset(GOAL_TASKS[env_id].dataset), make_vec_env(env_id, 20)
        scores = [
            [train_and_evaluate(model, env) for model in make_models(env_id, data, seed)] for seed in options.seeds
        ]
        rows.append(np.mean(scores, axis=0))
        print_row(name, rows[-1])
    print_row("Mean", np.mean(rows, axis=0))
