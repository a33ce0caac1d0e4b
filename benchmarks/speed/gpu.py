"""Gradient steps per second on a GPU. Times include graph capture, which each ``learn`` call repeats."""

import numpy as np
import torch as th
from learning import LEARNERS, make_learn_runner, start_d3rlpy_worker
from timing import format_rates, make_random_arrays, make_random_dataset, print_header, print_row, time_interleaved

import sb3_rvs

NETWORKS = {"net_arch": [1024, 1024], "architecture": "exorl"}
EXORL = {"policy_delay": 1, "learning_rate": 1e-4, "batch_size": 1024, "policy_kwargs": NETWORKS}


def compare_with_d3rlpy(options):
    """learn against d3rlpy's fit, on the GPU."""
    print(th.cuda.get_device_name(), end="\n\n")
    log, speedups = make_random_arrays(20_000), []
    speedup_columns = ("Speedup", "Speedup without bfloat16", "Speedup without graphs")
    print_header("Learner", "Width and batch size", "d3rlpy (steps/s)", "sb3_rvs (steps/s)", *speedup_columns)
    for size in (256, 1024):
        for name in LEARNERS:
            with start_d3rlpy_worker(options.d3rlpy, log, name, size, "cuda") as baseline:
                eager_seconds = time_interleaved(
                    [baseline, make_learn_runner(name, log, size, "cuda", cuda_graph=False)],
                    100,
                    options.rounds,
                    warmup_count=5,
                )
            runners = [
                make_learn_runner(name, log, size, "cuda", cuda_graph=True, mixed_precision=precision)
                for precision in ("auto", False)
            ]
            graph_seconds = time_interleaved(runners, 1500, options.rounds, warmup_count=5)
            speedups.append(np.median(eager_seconds[:, :1] / np.hstack([graph_seconds, eager_seconds[:, 1:]]), axis=0))
            print_row(
                name,
                size,
                format_rates(eager_seconds)[0],
                format_rates(graph_seconds)[0],
                *(f"{speedup:.1f}" for speedup in speedups[-1]),
            )
    print_row("Geometric mean", "", "", "", *(f"{speedup:.1f}" for speedup in np.exp(np.log(speedups).mean(axis=0))))


def measure_exorl_training(options):
    """100,000 steps of OfflineTD3 with ExORL's networks, batch size and schedule, on 1M walker-sized transitions."""
    print_header("GPU", "Steps per second", "Minutes per 500,000 steps")
    model = sb3_rvs.OfflineTD3("MlpPolicy", None, make_random_dataset(1_000_000, shape=(24,)), cuda_graph=True, **EXORL)
    seconds = time_interleaved([model.learn], 100_000, rounds=1, warmup_count=5)
    print_row(th.cuda.get_device_name(), *format_rates(seconds), f"{500_000 * seconds.item() / 60:.1f}")
