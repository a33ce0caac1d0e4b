"""Compare RvS-R's default target return with a grid of targets, BC, filtered BC and, on "mixed" datasets, ReBRAC.

    python benchmarks/locomotion.py DATASET ... [--seeds 100 101] [--plot returns.png]
    python benchmarks/locomotion.py DATASET ... --times   # training times only; use an idle machine

Each DATASET is a Minari dataset with an environment and reference scores, which normalize all scores. Training uses one
thread. The grid has the default target and these multiples of it: 0.7, 0.85, 0.93, 1.1 and 1.2. Scores are averaged
over the seeds before the best target is chosen. "Plain" RvS-R has neither cap_returns nor favour_best.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_rvs import BC, ReBRAC, RvSR, achieved_returns, load_dataset, plot_returns

N_UPDATES, REBRAC_UPDATES, N_EPISODES, EVALUATION_SEED = 20_000, 50_000, 30, 5000
PLAIN_SETTINGS = {"cap_returns": False, "replay_buffer_kwargs": {"favour_best": False}}
# ReBRAC's published actor_penalty and critic_penalty for D4RL's medium-replay data.
PENALTIES = {"HalfCheetah-v5": (0.01, 0.001), "Hopper-v5": (0.05, 0.5), "Walker2d-v5": (0.05, 0.01)}


def get_penalties(data):
    return dict(zip(("actor_penalty", "critic_penalty"), PENALTIES.get(data.env_id, ()), strict=False))


def print_times(source):
    data = load_dataset(source)
    methods = {"BC": (BC, {}), "Filtered BC": (BC, {"top_fraction": 0.1}), "RvS-R": (RvSR, {})}
    for name, (algorithm, settings) in (methods | {"ReBRAC": (ReBRAC, get_penalties(data))}).items():
        start = time.perf_counter()
        algorithm("MlpPolicy", None, data, **settings).learn(REBRAC_UPDATES if algorithm is ReBRAC else N_UPDATES)
        print(f"{Path(source).name}, {name}: {time.perf_counter() - start:.0f} s", flush=True)


def compute_row(source, seeds, plot):
    """Return the table cells, and the ratios of the default targets' scores to the best scores on the grids."""
    data = load_dataset(source)
    env = make_vec_env(data.env_id, N_EPISODES)
    min_score, return_per_point = (
        data.metadata["ref_min_score"],
        (data.metadata["ref_max_score"] - data.metadata["ref_min_score"]) / 100,
    )

    def compute_score(model):
        env.seed(EVALUATION_SEED)
        return (evaluate_policy(model, env, N_EPISODES)[0] - min_score) / return_per_point

    def train_and_score(algorithm, seeds, n_updates=N_UPDATES, **settings):
        models = [algorithm("MlpPolicy", env, data, seed=seed, **settings).learn(n_updates) for seed in seeds]
        mean = np.mean([compute_score(model) for model in models])
        cells.append(f"{mean:.1f}")
        return models, mean

    def search_targets(models, default, multiples):
        targets = min_score + np.array(multiples) * (models[0].target_return - min_score)
        returns = [achieved_returns(model, env, targets, N_EPISODES, EVALUATION_SEED) for model in models]
        best = max(default, *(np.mean(returns, axis=(0, 2)) - min_score) / return_per_point)
        cells.append(f"{best:.1f}")
        return best

    cells = []
    train_and_score(BC, seeds[:1])
    train_and_score(BC, seeds[:1], top_fraction=0.1)
    models, default = train_and_score(RvSR, seeds)
    best = search_targets(models, default, [0.7, 0.85, 0.93])  # cap_returns clips higher targets
    plain_models, plain = train_and_score(RvSR, seeds, **PLAIN_SETTINGS)
    plain_best = search_targets(plain_models, plain, [0.7, 0.85, 0.93, 1.1, 1.2])
    if "mixed" in Path(source).name:
        train_and_score(ReBRAC, seeds[:1], REBRAC_UPDATES, **get_penalties(data))
    if plot:
        plot_returns(models[0], env, n_episodes=N_EPISODES, seed=EVALUATION_SEED, path=plot)
    return cells, [default / best, default / plain_best, plain / plain_best]


def print_scores(sources, seeds, plot):
    print("| Data | BC | Filtered BC | RvS-R | Best target | Plain RvS-R | Best target | ReBRAC |")
    print("|---" * 8 + "|")
    ratios = []
    for source in sources:
        cells, row_ratios = compute_row(source, seeds, source == sources[-1] and plot)
        print("|", " | ".join([Path(source).name, *cells]), "|", flush=True)
        ratios.append(row_ratios)
    summary = (
        "\nMean ratios of scores: RvS-R / its best target {:.1%}, RvS-R / plain RvS-R's best target {:.1%}, "
        "plain RvS-R / its best target {:.1%}."
    )
    print(summary.format(*np.mean(ratios, axis=0)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101], help="baselines use only the first seed")
    parser.add_argument("--plot", help="output path for a plot of achieved returns on the last dataset")
    parser.add_argument("--times", action="store_true")
    options = parser.parse_args()
    th.set_num_threads(1)
    if options.times:
        for source in options.datasets:
            print_times(source)
    else:
        print_scores(options.datasets, options.seeds, options.plot)
