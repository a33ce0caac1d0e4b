"""The chunk learners on Diffusion Policy's PushT demonstrations: the last checkpoint, on 200 initial states.

    python benchmarks/pusht.py pusht_cchi_v7_replay.zarr ROW [--seeds 100 101 102]

The settings were tuned on different training seeds and initial states.
"""

import argparse
import io
import time
import timeit

import gymnasium as gym
import numpy as np
from stable_baselines3.common.utils import LinearSchedule

from sb3_rvs import AtomsOfBehavior, FlowMatching, Muon, PushTFeatures, load_dataset
from sb3_rvs.data.pusht import GOAL_ANGLE, GOAL_POSITION, aligned, mirrored

ENV_ID, FIRST_EVALUATION_SEED, N_EPISODES = "gym_pusht:gym_pusht/PushT-v0", 100_000, 200
FEATURES = {"features_extractor_class": PushTFeatures}
SETTINGS = {
    "history": 2,
    "relative_to": [0, 1],
    "origin_noise": 3,
    "learning_rate": LinearSchedule(3e-3, 0, 1),
    "policy_kwargs": FEATURES | {"optimizer_class": Muon},
}
ATOMS = {"n_atoms": 16, "blend_radius": 1.3}
NARROW = {"policy_kwargs": SETTINGS["policy_kwargs"] | {"net_arch": [128, 256, 256]}}
HINDSIGHT = {
    "goal": np.append(GOAL_POSITION, GOAL_ANGLE),
    "replay_buffer_kwargs": {"goal_columns": [2, 3, 4], "sampling": "future", "n_candidates": 1},
}
# The class, the number of updates and the overrides of SETTINGS, by row of the results tables.
ROWS = {
    "plain": (AtomsOfBehavior, 8000, ATOMS),
    "augmented": (AtomsOfBehavior, 15_000, ATOMS | {"origin_noise": 2, "blend_radius": 0}),
    "l2": (AtomsOfBehavior, 8000, ATOMS | {"distance": "l2"}),
    "adamw": (
        AtomsOfBehavior,
        16_000,
        ATOMS | {"policy_kwargs": FEATURES, "learning_rate": LinearSchedule(2e-3, 0, 1)},
    ),
    "goals": (AtomsOfBehavior, 8000, ATOMS | HINDSIGHT),
    "atoms": (AtomsOfBehavior, 8000, ATOMS | NARROW),
    "one-atom": (AtomsOfBehavior, 8000, {"n_atoms": 1} | NARROW),
    "flow": (FlowMatching, 8000, NARROW),
}


def evaluate_model(model, env, seeds, deterministic=True):
    """Return the success rate and the mean of each episode's maximum reward."""
    successes, max_rewards = [], []
    for seed in seeds:
        observation, state, rewards, done = env.reset(seed=seed)[0], None, [], False
        while not done:
            action, state = model.predict(observation, state, deterministic=deterministic)
            observation, reward, terminated, truncated, info = env.step(action)
            rewards.append(reward)
            done = terminated or truncated
        successes.append(info["is_success"])
        max_rewards.append(max(rewards))
    return np.mean(successes), np.mean(max_rewards)


def measure_latency(model, observation):
    """Return the median time of a predict call that computes a new chunk, in milliseconds."""
    return 1000 * np.median(timeit.repeat(lambda: model.predict(observation, deterministic=True), number=1, repeat=200))


def run_trial(demonstrations, row, seed, evaluation_seeds, variant):
    """Return the scores, the training time in CPU minutes, and the latency."""
    algorithm, n_updates, overrides = ROWS[row]
    start = time.process_time()
    if row == "augmented":
        demonstrations = demonstrations.map(aligned)
        demonstrations = demonstrations.join(demonstrations.map(mirrored))
    model = algorithm("MlpPolicy", None, demonstrations, seed=seed, **SETTINGS | overrides).learn(n_updates)
    minutes = (time.process_time() - start) / 60
    with gym.make(ENV_ID) as env:
        scores, latency = evaluate_model(model, env, evaluation_seeds), measure_latency(model, env.reset()[0])
        if variant == "raw":
            model.save(file := io.BytesIO())
            model = algorithm.load(file, stall_tolerance=0, blend_radius=0)
        others = evaluate_model(model, env, evaluation_seeds, variant == "raw") if variant else (np.nan, np.nan)
    return *scores, *others, minutes, latency


def make_parser(description, training_seeds):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--seeds", type=int, nargs="+", default=training_seeds)
    parser.add_argument("--episodes", type=int, default=N_EPISODES)
    parser.add_argument("--first-evaluation-seed", type=int, default=FIRST_EVALUATION_SEED)
    return parser


def print_table(header, row_format, seeds, run_seed):
    """Print one row per seed, and their mean."""
    print(header, "|---" * (header.count("|") - 1) + "|", sep="\n")
    results = []
    for seed in seeds:
        results.append(run_seed(seed))
        print(row_format.format(seed, *results[-1]), flush=True)
    print(row_format.format("Mean", *np.mean(results, axis=0)))


if __name__ == "__main__":
    parser = make_parser(__doc__, [100, 101, 102])
    parser.add_argument("row", choices=ROWS)
    parser.add_argument(
        "--variant", choices=["raw", "sampled"], help="also evaluate atoms unmodified, or with deterministic=False"
    )
    arguments = parser.parse_args()
    data = load_dataset(arguments.dataset, ENV_ID)
    seeds = range(arguments.first_evaluation_seed, arguments.first_evaluation_seed + arguments.episodes)
    print_table(
        "| Seed | Success | Max reward | Variant's success | Variant's max reward | Training (min) | Latency (ms) |",
        "| {} | {:.1%} | {:.3f} | {:.1%} | {:.3f} | {:.1f} | {:.2f} |",
        arguments.seeds,
        lambda seed: run_trial(data, arguments.row, seed, seeds, arguments.variant),
    )
