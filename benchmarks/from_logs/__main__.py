"""Compare AutoLearner, which sees only the log, with the best of four learners as picked by the simulator.

    python benchmarks/from_logs DIRECTORY [--datasets NAME ...] [--learners NAME ...]

DIRECTORY caches datasets, models and results; delete a result to measure it again. The command needs

- the locomotion datasets that docs/results.md describes, as DIRECTORY/minari/local/hopper-medium-v0 and so on,
- d3rlpy's files in $SB3_RVS_TEST_DATA/d3rlpy, and
- ``pip install --no-deps icu-sepsis``.

All learners have one seed, one thread and, but for --width, their default settings. Use one DIRECTORY per budget.
Times are CPU seconds, including the constructor.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch as th
from gymnasium import spaces
from suite import HELD_OUT, TASKS, compute_score, load_task_dataset

from sb3_rvs.algorithms.registry import ALGORITHMS

SEED = 100
CANDIDATES = ("rvs_r", "iql", "offline_td3", "rebrac")
LEARNERS = ("bc", *CANDIDATES, "auto")


def run_learner(directory, name, learner, width, update_count):
    result_path = directory / "results" / f"{name}_{learner}.json"
    if result_path.exists():
        return
    data = load_task_dataset(name, directory)
    if learner in ("offline_td3", "rebrac") and not isinstance(data.action_space, spaces.Box):
        return
    policy_kwargs, start = {"net_arch": [width] * (3 if learner == "rebrac" else 2)}, time.process_time()
    model = ALGORITHMS[learner]("MlpPolicy", None, data, policy_kwargs=policy_kwargs, seed=SEED).learn(update_count)
    seconds = time.process_time() - start
    model.save(directory / "models" / f"{name}_{learner}.zip")
    result = dict(zip(("score", "error"), compute_score(model, name), strict=True), seconds=seconds)
    print(name, learner, result, flush=True)
    result_path.parent.mkdir(exist_ok=True)
    result_path.write_text(json.dumps(result))


def print_table(directory):
    print("| Dataset |", " | ".join(LEARNERS), "| Best of four | Standard error of auto - bc | Time of auto / iql |")
    print("|---" * (len(LEARNERS) + 4) + "|")
    rows = {}
    for name in TASKS:
        paths = {learner: directory / "results" / f"{name}_{learner}.json" for learner in LEARNERS}
        missing = dict.fromkeys(("score", "error", "seconds"), np.nan)
        results = {
            learner: json.loads(path.read_text()) if path.exists() else missing for learner, path in paths.items()
        }
        auto, best = results["auto"], np.fmax.reduce([results[learner]["score"] for learner in CANDIDATES])
        comparison = best, np.hypot(auto["error"], results["bc"]["error"]), auto["seconds"] / results["iql"]["seconds"]
        rows[name] = [*(result["score"] for result in results.values()), *comparison]
    means = {"Mean": list(rows.values()), "Mean, held out": [rows[name] for name in HELD_OUT]}
    for name, row in (rows | {name: np.mean(values, axis=0) for name, values in means.items()}).items():
        cells = ["" if np.isnan(value) else f"{value:.1f}" for value in row]
        print(f"| {name}{' (held out)' * (name in HELD_OUT)} |", " | ".join(cells), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--datasets", nargs="*", choices=TASKS, default=TASKS)
    parser.add_argument("--learners", nargs="+", choices=LEARNERS, default=LEARNERS)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--updates", type=int, default=10_000)
    arguments = parser.parse_args()
    th.set_num_threads(1)
    for dataset_name in arguments.datasets:
        for learner_name in arguments.learners:
            run_learner(arguments.directory, dataset_name, learner_name, arguments.width, arguments.updates)
    print_table(arguments.directory)
