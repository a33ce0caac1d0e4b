"""The time of a training step in this checkout, divided by that in another one, from interleaved rounds.

    git worktree add ../baseline COMMIT
    python benchmarks/compare_commits.py ../baseline [--width 256] [--rounds 41] [--learners BC IQL]

Each checkout runs in a process of its own, on one thread of the same core, with default settings.
The batch size equals the width.
"""

import argparse
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

LEARNERS = ["BC", "RvSG", "RvSR", "AtomsOfBehavior", "OfflineTD3", "TD3BC", "CRR", "CQL", "IQL", "ReBRAC"]
ROUND_SECONDS = 0.25
models = {}


def use_checkout(directory):
    sys.path[:0] = [str(directory), str(Path(__file__).parent / "speed")]
    if hasattr(os, "sched_setaffinity"):  # virtual cores can differ in speed
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    import torch

    torch.set_num_threads(1)


def time_step(name, width, step_count):
    """Return the mean seconds per step of one ``learn`` call."""
    from timing import make_random_dataset

    import sb3_rvs

    if name not in models:
        policy_kwargs = {"net_arch": [width] * (3 if name in ("ReBRAC", "AtomsOfBehavior") else 2)}
        settings = {"batch_size": width, "policy_kwargs": policy_kwargs, "seed": 0, "device": "cpu"}
        models[name] = getattr(sb3_rvs, name)("MlpPolicy", None, make_random_dataset(20_000), **settings).learn(10)
    start = time.perf_counter()
    models[name].learn(step_count)
    return (time.perf_counter() - start) / step_count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", type=Path)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--learners", nargs="+", default=LEARNERS)
    arguments = parser.parse_args()
    checkouts, context = (arguments.baseline.resolve(), Path(__file__).parents[1]), multiprocessing.get_context("spawn")
    workers = [ProcessPoolExecutor(1, context, use_checkout, (checkout,)) for checkout in checkouts]
    print("| Learner | Baseline (ms) | This checkout (ms) | Time ratio |\n|---|---|---|---|")
    for name in arguments.learners:
        estimate = max(worker.submit(time_step, name, arguments.width, 10).result() for worker in workers)
        task = time_step, name, arguments.width, 2 * max(round(ROUND_SECONDS / estimate / 2), 5)
        seconds = np.array([[worker.submit(*task).result() for worker in workers] for _ in range(arguments.rounds)])
        baseline, current = 1000 * np.median(seconds, axis=0)
        print(
            f"| {name} | {baseline:.2f} | {current:.2f} | {np.median(seconds[:, 1] / seconds[:, 0]):.2f} |", flush=True
        )
