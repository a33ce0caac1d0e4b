"""Fine-tune offline policies with the defaults of to_sb3, and print their lowest and final normalized scores.

python benchmarks/online.py DIRECTORY [--seeds 100 101 102] [--cases SAC/hopper ...] [--length 1] [--plot online.png]

DIRECTORY is that of benchmarks/from_logs: it holds minari/local/hopper-medium-v0, and caches generated datasets.
"""

import argparse
import sys
from functools import cache, partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from matplotlib.figure import Figure
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_rvs import BC, collect
from sb3_rvs.envs.evaluation import run_episodes

sys.path.append(str(Path(__file__).with_name("from_logs")))
from suite import DATA_SEED, EVALUATION_SEED, Task, load_task_dataset

OFFLINE_UPDATES, OFFLINE_SETTINGS = 2000, {"policy_kwargs": {"net_arch": [64, 64]}, "learning_rate": 2e-3}


def read_log(name, env_id, directory):
    return load_task_dataset(name, directory)


def record_rule(rule, env_id, directory):
    return collect(env_id, partial(rule, rng=np.random.default_rng(DATA_SEED)), 10_000, DATA_SEED)


def balance_pole(observation, rng):
    """Ignore the cart, and act randomly at 20% of the steps."""
    return rng.integers(2) if rng.random() < 0.2 else int(observation[2] + 0.02 * observation[3] > 0)


def swing_acrobot(observation, rng):
    """Apply torque only while the first link is on one side, and act randomly at 20% of the steps."""
    return rng.integers(3) if rng.random() < 0.2 else 1 if observation[1] > 0 else 2 * int(observation[4] < 0)


def swing_pendulum(observation, rng):
    """Swing up with a third of the available torque, and stabilize with low gains."""
    cos, sin, velocity = observation
    torque = (
        -4 * np.arctan2(sin, cos) - velocity
        if cos > 0.85
        else np.copysign(0.7, velocity * (15 * (1 - cos) - velocity**2 / 2))
    )
    return np.clip([torque + rng.normal(0, 0.2)], -2, 2).astype(np.float32)


TASKS = {
    "cartpole": Task("CartPole-v1", partial(record_rule, balance_pole), 22, 500, 20),
    "acrobot": Task("Acrobot-v1", partial(record_rule, swing_acrobot), -500, -80, 20),
    "inventory": Task("Inventory-v0", partial(read_log, "inventory"), 27.2, 331.5, 100),
    "pendulum": Task("Pendulum-v1", partial(record_rule, swing_pendulum), -1224, -150, 20),
    "dosing": Task("Dosing-v0", partial(read_log, "dosing"), 7.0, 22.9, 100),
    "hopper": Task("Hopper-v5", partial(read_log, "hopper-medium"), -20.3, 3234.3, 10),
}
# The algorithm, the task, the number of steps between checkpoints, and the number of checkpoints.
CASES = {
    f"{algorithm.__name__}/{task_name}": (algorithm, task_name, interval, count)
    for algorithm, task_name, interval, count in (
        (PPO, "cartpole", 2048, 4),
        (PPO, "inventory", 2048, 4),
        (PPO, "pendulum", 2048, 4),
        (DQN, "cartpole", 1200, 4),
        (DQN, "inventory", 1200, 4),
        (DQN, "acrobot", 1200, 4),
        (SAC, "pendulum", 400, 4),
        (SAC, "dosing", 400, 4),
        (SAC, "hopper", 500, 6),
    )
}


@cache
def load_log(task_name, directory):
    task = TASKS[task_name]
    return task.make_dataset(task.env_id, directory)


@cache
def train_clone(task_name, seed, directory):
    model = BC("MlpPolicy", TASKS[task_name].env_id, load_log(task_name, directory), seed=seed, **OFFLINE_SETTINGS)
    return model.learn(OFFLINE_UPDATES)


def compute_score(model, task):
    """Return the normalized score of the deterministic actions, from the same initial states in every call."""
    env = DummyVecEnv([partial(gym.make, task.env_id)] * task.episode_count)
    returns, _ = run_episodes(model, env, task.episode_count, EVALUATION_SEED)
    return 100 * (np.mean(returns) - task.low) / (task.high - task.low)


def compute_learning_curve(case, seed, directory, length):
    """Return the scores after to_sb3 and at each checkpoint."""
    algorithm, task_name, interval, count = CASES[case]
    task = TASKS[task_name]
    model = train_clone(task_name, seed, directory).to_sb3(algorithm, task.env_id)
    scores = [compute_score(model, task)]
    scores += [compute_score(model.learn(interval, reset_num_timesteps=False), task) for _ in range(count * length)]
    print(f"{case}, seed {seed}:", *(f"{score:.1f}" for score in scores), flush=True)
    return scores


def print_table(curves):
    print("\n| Algorithm | Task | Steps | Offline score | Final score | Largest drop (%) | Seeds that end higher |")
    print("|---" * 7 + "|")
    for case, scores in curves.items():
        first, last = scores[:, 0], scores[:, -1]
        drop = 100 * (1 - scores.min(axis=1) / first).max()
        cells = (
            *case.split("/"),
            f"{CASES[case][2] * (scores.shape[1] - 1):,}",
            f"{first.mean():.1f}",
            f"{last.mean():.1f}",
        )
        print("|", " | ".join(cells), f"| {drop:.0f} | {(last > first).sum()} |")


def plot_curves(curves, path):
    figure = Figure((9, 7), layout="constrained")
    for axes, (case, scores) in zip(figure.subplots(3, 3).flat, curves.items(), strict=False):
        axes.plot(CASES[case][2] * np.arange(scores.shape[1]), scores.T, marker=".")
        axes.set(title=case.replace("/", " on "), ylim=(0, 105))
    figure.supxlabel("Environment steps")
    figure.supylabel("Normalized score")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--length", type=int, default=1, help="a multiplier of the number of checkpoints")
    parser.add_argument("--plot", help="output path for a plot of each seed's scores")
    options = parser.parse_args()
    th.set_num_threads(1)
    curves = {
        case: np.array(
            [compute_learning_curve(case, seed, options.directory, options.length) for seed in options.seeds]
        )
        for case in options.cases
    }
    print_table(curves)
    if options.plot:
        plot_curves(curves, options.plot)
