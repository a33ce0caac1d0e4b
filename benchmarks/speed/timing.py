"""Shared utilities: random datasets, interleaved timing and Markdown tables."""

import time

import numpy as np

from sb3_rvs import load_dataset

OBSERVATION_DIM, ACTION_DIM = 17, 6


def make_random_arrays(n_steps, length=1000, shape=(OBSERVATION_DIM,)):
    """Return random arrays with HalfCheetah's shapes and D4RL's keys. Step time does not depend on the values."""
    rng = np.random.default_rng(0)
    is_image = len(shape) == 3
    size = (n_steps, *shape)
    return {
        "observations": rng.integers(256, size=size, dtype=np.uint8) if is_image else rng.random(size, np.float32),
        "actions": 2 * rng.random((n_steps, ACTION_DIM), np.float32) - 1,
        "rewards": rng.random(n_steps, np.float32),
        "terminals": np.zeros(n_steps, bool),
        "timeouts": np.arange(n_steps) % length == length - 1,
    }


def make_random_dataset(*arguments, **settings):
    return load_dataset(make_random_arrays(*arguments, **settings))


def time_interleaved(runners, count, rounds, warmup_count=None):
    """Return seconds per iteration, with shape (rounds, len(runners)). ``runner(count)`` runs ``count`` iterations."""
    for run in runners:
        run(warmup_count or count)
    seconds = np.empty((rounds, len(runners)))
    for index in np.ndindex(seconds.shape):
        start = time.perf_counter()
        runners[index[1]](count)
        seconds[index] = time.perf_counter() - start
    return seconds / count


def make_runner(function, *arguments, **settings):
    """Return a runner that calls ``function`` once per iteration."""

    def run(count):
        for _ in range(count):
            function(*arguments, **settings)

    return run


def compute_speedup(seconds, index=1, baseline_index=0):
    """Return the median over rounds of the baseline's time divided by the time of runner ``index``."""
    return np.median(seconds[:, baseline_index] / seconds[:, index])


def format_rates(seconds):
    return [f"{rate:,.{0 if rate > 20 else 1}f}" for rate in 1 / np.median(seconds, axis=0)]


def print_header(*names):
    print_row(*names)
    print("|---" * len(names) + "|")


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)
