"""Run ExORL in a few minutes: explore without rewards, relabel the dataset for a task, train offline and evaluate."""

import argparse

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_rvs import OfflineTD3, collect, relabel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data-steps", type=int, default=40_000)
parser.add_argument("--updates", type=int, default=10_000)
arguments = parser.parse_args()

# The explorer maximizes an intrinsic reward (RND), and ignores the task's reward.
data = collect("sb3_rvs/PointMassMazeTopLeft-v0", "rnd", arguments.data_steps, seed=0, progress_bar=True)

# These hyperparameters suit sparse rewards at distant goals.
hyperparameters = {"n_steps": 4, "tau": 0.05, "gamma": 0.995, "policy_kwargs": {"n_frequencies": 3}}
for task in ("sb3_rvs/PointMassMazeTopLeft-v0", "sb3_rvs/PointMassMazeBottomLeft-v0"):
    labeled = relabel(data, task)
    model = OfflineTD3("MlpPolicy", task, dataset=labeled, seed=0, **hyperparameters)
    model.learn(arguments.updates, progress_bar=True)
    mean_return, _ = evaluate_policy(model, make_vec_env(task, 5, seed=1), n_eval_episodes=5)
    print(f"{task}: mean return {mean_return:.0f}, best return in the dataset {labeled.episode_returns.max():.0f}")
