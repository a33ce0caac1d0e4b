"""Train RvS on a dataset of Pendulum episodes with SB3's callbacks, and save the model."""

import argparse

import gymnasium as gym
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor

from sb3_rvs import RvS

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=10_000)
steps = parser.parse_args().steps

# Pendulum has no goals, so RvS conditions on returns. Most episodes of this built-in dataset have low returns.
model = RvS("MlpPolicy", gym.make("Pendulum-v1"), dataset="sb3_rvs/pendulum-mixed-v0", seed=0)
print(f"The dataset's mean return is {model.dataset.episode_returns.mean():.0f}")

callbacks = [
    EvalCallback(Monitor(gym.make("Pendulum-v1")), eval_freq=max(steps // 5, 1)),
    CheckpointCallback(save_freq=max(steps // 2, 1), save_path="runs/pendulum"),
]
model.learn(steps, callback=callbacks)
model.save("runs/pendulum/rvs")
print("Saved runs/pendulum/rvs.zip")
