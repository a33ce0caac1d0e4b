"""Atoms of behavior on ManiSkill's motion-planned peg insertions: the last checkpoint, on 100 initial states.

    python benchmarks/peg_insertion.py demos/PegInsertionSide-v1/motionplanning/peg.h5 [--row ROW] [--seeds 100 101 102]

The row "features" has the settings of zoo_configs/atoms.yml, which were tuned on different training seeds and initial
states. An episode succeeds when the environment sets its "success" flag, within 300 steps.
"""

import argparse
import time

import gymnasium as gym
import numpy as np
from stable_baselines3.common.utils import LinearSchedule

from sb3_rvs import AtomsOfBehavior, Muon, PegInsertionFeatures, load_dataset

# The planner's seeds count up from 0, so no demonstration starts from an evaluation seed.
ENV_ID, FIRST_EVALUATION_SEED, N_EPISODES, N_UPDATES = "sb3_rvs/PegInsertionSide-v0", 100_000, 100, 6000
NETWORK = {"net_arch": [128, 128, 128], "optimizer_class": Muon}
SETTINGS = {
    "relative_to": [0, 1, 2, 3, 4, 5, 6, None],
    "origin_noise": 0.005,
    "n_action_steps": 8,
    "learning_rate": LinearSchedule(3e-3, 0, 1),
    "policy_kwargs": NETWORK | {"features_extractor_class": PegInsertionFeatures},
}
# The overrides of SETTINGS, by row of the results table. Without the extractor, noise would not move the gripper.
ROWS = {"features": {}, "raw-state": {"origin_noise": 0, "policy_kwargs": NETWORK}}


def evaluate_model(model):
    """Return the success rate."""
    successes = []
    # The dense reward takes two thirds of the time of a step.
    with gym.make(ENV_ID, reward_mode="none") as env:
        for seed in range(FIRST_EVALUATION_SEED, FIRST_EVALUATION_SEED + N_EPISODES):
            observation, state, done = env.reset(seed=seed)[0], None, False
            while not done:
                action, state = model.predict(observation, state, deterministic=True)
                observation, _, terminated, truncated, info = env.step(action)
                done = terminated or truncated
            successes.append(info["success"])
    return np.mean(successes)


def run_trial(demonstrations, row, seed):
    """Return the success rate, and the CPU time of training in minutes."""
    start = time.process_time()
    model = AtomsOfBehavior("MlpPolicy", None, demonstrations, seed=seed, **SETTINGS | ROWS[row]).learn(N_UPDATES)
    minutes = (time.process_time() - start) / 60
    return evaluate_model(model), minutes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--row", choices=ROWS, default="features")
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    arguments = parser.parse_args()
    data, results = load_dataset(arguments.dataset, ENV_ID), []
    format_row = "| {} | {:.1%} | {:.1f} |".format
    print("| Seed | Success | Training time (CPU min) |")
    print("|---" * 3 + "|")
    for seed in arguments.seeds:
        results.append(run_trial(data, arguments.row, seed))
        print(format_row(seed, *results[-1]), flush=True)
    print(format_row("Mean", *np.mean(results, axis=0)))
