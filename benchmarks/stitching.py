"""Success on distant PointMaze goals, after training on short trajectories only.

    python benchmarks/stitching.py [--longest 3] [--seeds 100 101 102]

Trajectories are up to --longest cells long. Evaluation goals have a path distance of at least seven cells.
The settings were tuned on different seeds.
"""

import argparse

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from sb3_rvs import IQL, GoalRelabelingBuffer, RvSG, success_rate
from sb3_rvs.data.recipes import RECIPES
from sb3_rvs.data.recording.recorder import record_steps

N_UPDATES, N_EPISODES, EVALUATION_SEED = 20_000, 100, 5000
MAX_HOPS, BIN_WIDTH = 16, 0.25


class GoalAugmentationBuffer(GoalRelabelingBuffer):
    """Temporal goal augmentation: repeatedly replace the goal with a later state of an episode that visits its bin."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        coordinates = self.outcomes // BIN_WIDTH
        _, self.row_bins, self.bin_sizes = coordinates.unique(dim=0, return_inverse=True, return_counts=True)
        self.rows_by_bin, self.bin_starts = self.row_bins.argsort(), self.bin_sizes.cumsum(0) - self.bin_sizes
        lengths = self.dataset.episode_lengths + 1
        self.episode_ends = self.to_device(np.repeat(np.cumsum(lengths), lengths))

    def sample_indices(self, count, generator):
        steps, rows = super().sample_indices(count, generator)
        n_hops = self.sample_integers(2 * MAX_HOPS, count, generator) - MAX_HOPS + 1  # half have no hops
        for hop in range(MAX_HOPS):
            bins = self.row_bins[rows]
            offsets = self.sample_integers(self.bin_sizes[bins], count, generator)
            neighbors = self.rows_by_bin[self.bin_starts[bins] + offsets]
            future_rows = neighbors + self.sample_integers(self.episode_ends[neighbors] - neighbors, count, generator)
            rows = th.where(hop < n_hops, future_rows, rows)
        return steps, rows


METHODS = {
    "RvS-G": (RvSG, {}),
    "RvS-G, stitching=True": (RvSG, {"stitching": True}),
    "RvS-G, augmented goals": (RvSG, {"replay_buffer_class": GoalAugmentationBuffer}),
    "IQL, hindsight goals": (IQL, {"expectile": 0.9, "gamma": 0.995, "tau": 0.05, "n_steps": 10}),
}


def collect_trajectories(maze, longest):
    """Collect trajectories of up to ``longest`` cells. ``longest=1`` reproduces the built-in dataset."""
    recipe = RECIPES[f"sb3_rvs/pointmaze-{maze.lower()}-short-v0"]
    with gym.make(recipe.env_id, longest=longest) as env:
        return record_steps(env, recipe.make_actor(env), recipe.n_steps, seed=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--longest", type=int, default=1)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    options = parser.parse_args()
    print("| Maze | Method | Success | Seeds |\n|---|---|---|---|")
    for maze in ("Medium", "Large"):
        data, env = collect_trajectories(maze, options.longest), make_vec_env(f"sb3_rvs/PointMaze{maze}Far-v0", 20)
        for name, (algorithm, settings) in METHODS.items():
            models = (algorithm("MlpPolicy", env, data, seed=seed, **settings) for seed in options.seeds)
            rates = [100 * success_rate(m.learn(N_UPDATES), env, N_EPISODES, EVALUATION_SEED) for m in models]
            print(f"| {maze} | {name} | {np.mean(rates):.0f}% | {', '.join(f'{r:.0f}' for r in rates)} |", flush=True)
