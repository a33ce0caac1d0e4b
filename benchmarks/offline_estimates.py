"""Compare the intervals of evaluate_offline with true values, on the datasets and models of benchmarks/from_logs.

    python benchmarks/offline_estimates.py DIRECTORY [--datasets NAME ...]

Run ``python benchmarks/from_logs DIRECTORY`` first. DIRECTORY/true_values and DIRECTORY/estimates cache the results.
Each dataset is paired with every learner's model and with the rules below. A model is evaluated on its own training
data. An improvement is clear if the true value exceeds the logged behavior's by 20% of the task's score range.
"""

import argparse
import json
import os
import sys
import time
from dataclasses import asdict
from functools import cache, lru_cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch as th

sys.path.append(str(Path(__file__).with_name("from_logs")))
from problems import Dosing, Inventory, Maintenance, Pricing, Sepsis, load_sepsis_model
from suite import EVALUATION_SEED, HELD_OUT, LOCOMOTION, TASKS, load_task_dataset

from sb3_rvs.algorithms.registry import ALGORITHMS
from sb3_rvs.common.trees import stack
from sb3_rvs.envs.action_masks import find_mask_function
from sb3_rvs.envs.lookup import make_env
from sb3_rvs.evaluation import offline
from sb3_rvs.evaluation.dynamics import DynamicsModel

LEARNERS = ("bc", "rvs_r", "iql", "offline_td3", "rebrac")
CLEAR_IMPROVEMENT = 0.2
# With gamma=0.99, later steps have 0.2% of the weight.
MAX_STEPS = 600
ENV_COUNT = 30
get_dataset = lru_cache(1)(load_task_dataset)
# The dynamics model depends on no policy, so a dataset's pairs share it. The time of each pair includes its fit.
DYNAMICS = {}


def swing_pendulum_up(observations):
    cosine, sine, velocity = observations.T
    energy = velocity**2 / 30 + cosine - 1
    torque = np.where(cosine > 0.85, -10 * np.arctan2(sine, cosine) - 2 * velocity, -5 * energy * velocity)
    return np.clip(torque, -2, 2)[:, None]


@cache
def find_optimal_treatments():
    model, values = load_sepsis_model(), np.zeros(716)
    values[Sepsis.survival_state] = 1
    for _ in range(200):
        values[: Sepsis.patient_state_count] = (q_values := model["tx_mat"] @ values).max(axis=1)[:713]
    return q_values.argmax(axis=1)


def make_actor_rule(robot):
    """Return the TQC actor from which the locomotion datasets were made."""

    def act(observations):
        weights = load_actor(robot)
        for layer in ("latent_pi.0", "latent_pi.2"):
            observations = (observations @ weights[f"{layer}.weight"].T + weights[f"{layer}.bias"]).clip(0)
        return np.tanh(observations @ weights["mu.weight"].T + weights["mu.bias"])

    return act


@cache
def load_actor(robot):
    arrays = np.load(Path(os.environ["SB3_RVS_TEST_DATA"], "policies", f"tqc_{robot}.npz"))
    return {name: np.where(np.abs(array) < 1e-12, 0, array) for name, array in arrays.items()}  # Denormals are slow.


def make_expert_rule(problem):
    return lambda observations: np.array([problem().act_as_expert(row) for row in observations])


def make_constant_rule(action):
    return lambda observations: np.repeat([action], len(observations), axis=0)


RULES = {
    "pendulum-replay": {"expert": swing_pendulum_up, "constant": make_constant_rule([0.5])},
    "pendulum-random": {"expert": swing_pendulum_up, "constant": make_constant_rule([0.5])},
    "cartpole-replay": {"expert": lambda rows: (rows @ [0.1, 0.3, 3, 1] > 0) * 1, "constant": make_constant_rule(0)},
    "sepsis": {"expert": lambda states: find_optimal_treatments()[states], "constant": make_constant_rule(0)},
    "inventory": {"expert": make_expert_rule(Inventory), "constant": make_constant_rule(3)},
    "maintenance": {"expert": make_expert_rule(Maintenance), "constant": make_constant_rule(0)},
    "dosing": {"expert": make_expert_rule(Dosing), "constant": make_constant_rule([0.6])},
    "pricing": {"expert": make_expert_rule(Pricing), "constant": make_constant_rule([2.5, 2.5])},
} | {name: {"expert": make_actor_rule(robot)} for name in TASKS if (robot := name.partition("-")[0]) in LOCOMOTION}


def get_gamma(name):
    return 1.0 if name in ("sepsis", "pricing") else 0.99


def load_policy(directory, name, policy_name):
    if policy_name not in LEARNERS:
        return RULES[name][policy_name]
    path = directory / "models" / f"{name}_{policy_name}.zip"
    return ALGORITHMS[policy_name].load(path, dataset=get_dataset(name, directory))


def measure_value(policy, name):
    """Return the mean discounted return of deterministic actions in the environment, and its standard error."""

    def predict(observations, **masks):
        return (
            policy(observations) if callable(policy) else policy.predict(observations, deterministic=True, **masks)[0]
        )

    if name == "sepsis":
        return Sepsis.compute_value(predict(np.arange(716))), 0.0
    task = TASKS[name]
    returns = np.zeros(30 if task.episode_count <= 50 else 2 * task.episode_count)
    envs = [make_env(task.env_id) for _ in range(ENV_COUNT)]
    has_masks = find_mask_function(envs[0]) is not None
    for first in range(0, len(returns), ENV_COUNT):
        indices = range(min(ENV_COUNT, len(returns) - first))
        observations = {i: envs[i].reset(seed=EVALUATION_SEED + first + i)[0] for i in indices}
        for step in range(MAX_STEPS):
            masks = (
                {"action_masks": np.array([find_mask_function(envs[i])() for i in observations])} if has_masks else {}
            )
            actions = predict(stack(list(observations.values())), **masks)
            for index, action in zip(list(observations), actions, strict=True):
                observations[index], reward, terminated, truncated, _ = envs[index].step(action)
                returns[first + index] += get_gamma(name) ** step * reward
                if terminated or truncated:
                    del observations[index]
            if not observations:
                break
    for env in envs:
        env.close()
    return float(returns.mean()), float(returns.std() / np.sqrt(len(returns)))


def read_cached(path, compute):
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def get_true_value(directory, name, policy_name):
    path = directory / "true_values" / f"{name}_{policy_name}.json"
    return read_cached(path, lambda: measure_value(load_policy(directory, name, policy_name), name))


def get_estimate(directory, name, policy_name):
    def estimate_value():
        data = get_dataset(name, directory)
        policy = policy_name if policy_name == "behavior" else load_policy(directory, name, policy_name)
        saved_seconds = 0

        def get_dynamics(*arguments):
            nonlocal saved_seconds
            if name in DYNAMICS:
                saved_seconds = DYNAMICS[name][1]
            else:
                DYNAMICS.clear()
                fit_start = time.process_time()
                DYNAMICS[name] = DynamicsModel(*arguments), time.process_time() - fit_start
            return DYNAMICS[name][0]

        start = time.process_time()
        with mock.patch.object(offline, "DynamicsModel", get_dynamics):
            estimate = offline.evaluate_offline(policy, data, gamma=get_gamma(name))
        return asdict(estimate) | {"seconds": time.process_time() - start + saved_seconds}

    return read_cached(directory / "estimates" / f"{name}_{policy_name}.json", estimate_value)


def get_score_range(name, directory):
    """Return the difference in discounted value between the scores 0 and 100, if rewards are spread evenly."""
    task, horizon = TASKS[name], get_dataset(name, directory).horizon
    # The maze's score is a success rate. A policy that stays at the goal earns about two thirds of the horizon.
    return_range = 2 / 3 * horizon if name == "maze-random" else task.high - task.low
    return return_range * np.mean(get_gamma(name) ** np.arange(horizon))


def evaluate_pair(directory, name, policy_name):
    """Print the pair's row, and return the flags that the summary counts."""
    behavior, estimate = (get_estimate(directory, name, policy) for policy in ("behavior", policy_name))
    (true_value, error), score_range = get_true_value(directory, name, policy_name), get_score_range(name, directory)
    is_reliable, is_above = estimate["is_reliable"], estimate["low"] > behavior["high"]
    is_clear, is_worse = (
        true_value > behavior["value"] + CLEAR_IMPROVEMENT * score_range,
        true_value < behavior["value"],
    )
    holds = estimate["low"] <= true_value <= estimate["high"]
    values = behavior["value"], true_value, error, *(estimate[key] for key in ("value", "low", "high", "coverage"))
    verdict = ("holds" if holds else "MISSES") if is_reliable else "unreliable"
    cells = name, policy_name, *(f"{value:.4g}" for value in values), verdict, f"{estimate['seconds']:.1f}"
    print("|", " | ".join(cells), "|", flush=True)
    return {
        "flags": [1, is_reliable, is_reliable and holds, is_clear, is_clear and is_reliable and is_above],
        "ranking": [is_worse, is_worse and is_reliable and is_above],
        "width": 100 * (estimate["high"] - estimate["low"]) / score_range if is_reliable else np.nan,
        "seconds": estimate["seconds"],
    }


def get_kind(name):
    if name.partition("-")[0] in LOCOMOTION:
        return "Locomotion"
    if name.startswith(("pendulum", "cartpole")):
        return "d3rlpy's files"
    return "Exploration and maze" if "-" in name else "ICU-Sepsis" if name == "sepsis" else "Stochastic problems"


def print_summary(results):
    groups = {kind: [name for name in results if get_kind(name) == kind] for kind in map(get_kind, results)}
    groups |= {"All": list(results), "Held out": [name for name in results if name in HELD_OUT]}
    counts = "Pairs | Reliable | Reliable and holding | Clear improvements | Separated | Worse | Worse, ranked above"
    print(f"\n| Datasets | {counts} | Median width (score points) | Mean time (s) |\n{'|---' * 10}|")
    for label, names in groups.items():
        if rows := [row for name in names for row in results[name]]:
            sums = np.sum([row["flags"] + row["ranking"] for row in rows], axis=0)
            width, seconds = np.nanmedian([row["width"] for row in rows]), np.mean([row["seconds"] for row in rows])
            print(f"| {label} |", " | ".join(map(str, sums)), f"| {width:.0f} | {seconds:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--datasets", nargs="+", choices=TASKS, default=TASKS)
    arguments = parser.parse_args()
    th.set_num_threads(1)
    header = (
        "Dataset | Policy | Behavior | True value | Its standard error | Estimate | Low | High | Coverage | Verdict"
    )
    print(f"| {header} | Time (s) |\n{'|---' * 11}|")
    results = {}
    for name in arguments.datasets:
        learners = [key for key in LEARNERS if (arguments.directory / "models" / f"{name}_{key}.zip").exists()]
        results[name] = [evaluate_pair(arguments.directory, name, key) for key in (*learners, *RULES.get(name, ()))]
    print_summary(results)
