"""Save, load and import times, and the scaling of time and memory with the dataset size."""

import functools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import minari
import numpy as np
from stable_baselines3 import TD3
from timing import (
    compute_speedup,
    make_random_arrays,
    make_random_dataset,
    make_runner,
    print_header,
    print_row,
    time_interleaved,
)

from sb3_rvs import OfflineTD3, load_dataset

SCALING_SCRIPT = """
import json, sys, time
from pathlib import Path
from sb3_rvs import IQL, RvSR, load_dataset

def get_peak_memory():
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

def measure_step_time(algorithm, data):
    model = algorithm("MlpPolicy", None, data, device="cpu").learn(20)
    start = time.perf_counter()
    model.learn(300)
    return (time.perf_counter() - start) / 300

for algorithm in (RvSR, IQL):
    measure_step_time(algorithm, sys.argv[2])
initial_peak, start = get_peak_memory(), time.perf_counter()
data = load_dataset(sys.argv[1], cache=sys.argv[3] if sys.argv[3:] else None)
seconds = [time.perf_counter() - start, measure_step_time(RvSR, data), measure_step_time(IQL, data)]
print(json.dumps([*seconds, get_peak_memory() - initial_peak]))
"""


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE).stdout


def print_comparison(name, baseline, candidate, rounds):
    seconds = time_interleaved([make_runner(baseline), make_runner(candidate)], 1, rounds)
    print_row(name, *(f"{value:.3g}" for value in np.median(seconds, axis=0)), f"{compute_speedup(seconds):.1f}")


def measure_save_and_load(options):
    """Save and load times of datasets against Minari, and of models against SB3's TD3 with the same layer widths."""
    print_header("Operation", "Baseline (s)", "sb3_rvs (s)", "Speedup")
    with tempfile.TemporaryDirectory() as root:

        def make_temporary_path():
            return Path(tempfile.mkdtemp(dir=root), "data")

        for n_steps, length in ((50_000, 50), (500_000, 1000)):
            data, name = make_random_dataset(n_steps, length), f"{n_steps // length:,} episodes of {length:,}"
            fields = ("observations", "actions", "rewards", "terminations", "truncations")

            def write_with_minari(data=data, fields=fields):
                path = make_temporary_path()
                storage = minari.dataset.minari_storage.MinariStorage.new(
                    path, data.observation_space, data.action_space
                )
                storage.update_episodes(minari.data_collector.EpisodeBuffer(**{n: e[n] for n in fields}) for e in data)
                storage.update_metadata({"dataset_id": "data-v0", "minari_version": minari.__version__})
                return path

            print_comparison(
                f"Saving {name}", write_with_minari, lambda data=data: data.save(make_temporary_path()), options.rounds
            )
            path = write_with_minari()
            print_comparison(
                f"Loading {name}",
                lambda path=path: list(minari.MinariDataset(path).iterate_episodes()),
                lambda path=path: load_dataset(path),
                options.rounds,
            )
        settings = {"policy_kwargs": {"net_arch": [1024, 1024]}, "device": "cpu"}
        baseline = TD3("MlpPolicy", "HalfCheetah-v5", buffer_size=200, learning_starts=10, **settings).learn(14)
        model = OfflineTD3("MlpPolicy", None, data, **settings).learn(4)
        baseline_path, model_path = make_temporary_path(), make_temporary_path()
        print_comparison(
            "Saving a zip, width 1024",
            lambda: baseline.save(baseline_path),
            lambda: model.save(model_path),
            options.rounds,
        )
        print_comparison(
            "Loading a zip, width 1024",
            lambda: TD3.load(baseline_path, device="cpu"),
            lambda: model.load(model_path, device="cpu"),
            options.rounds,
        )


def measure_many_episodes(options):
    """Save and load three-step episodes, with 8 observation and 2 action values. Times are CPU times."""
    print_header("Layout", "Episodes", "Save time (s)", "Load time (s)", "Disk size / array size")
    for layout, n_episodes in (("minari", 5000), ("auto", 200_000)):
        rng, n_steps = np.random.default_rng(0), 3 * n_episodes
        log = {"observations": rng.random((n_steps, 8), np.float32), "actions": rng.random((n_steps, 2), np.float32)}
        log |= {"rewards": rng.random(n_steps, np.float32), "timeouts": np.arange(n_steps) % 3 == 2}
        data = load_dataset(log)
        with tempfile.TemporaryDirectory() as root:
            times = [time.process_time()]
            for operation in (functools.partial(data.save, layout=layout), load_dataset):
                operation(Path(root, "data"))
                times.append(time.process_time())
            disk_size = sum(path.stat().st_size for path in Path(root).rglob("*") if path.is_file())
        ratio = disk_size / sum(array.nbytes for array in log.values())
        print_row(layout, f"{n_episodes:,}", *(f"{seconds:.2f}" for seconds in np.diff(times)), f"{ratio:.1f}")


def measure_import_time(options):
    """Run time of a new interpreter, against import stable_baselines3."""
    print_header("Code", "SB3 (s)", "sb3_rvs (s)", "Speedup")
    for code in ("import sb3_rvs", "from sb3_rvs import RvS"):
        print_comparison(
            f"`{code}`",
            lambda: run_python("-c", "import stable_baselines3"),
            lambda code=code: run_python("-c", code),
            options.rounds,
        )


def measure_scaling(options):
    """Load a file and train RvS-R and IQL in a new process. Memory is the peak RSS minus that for a tiny dataset."""
    print_header("File", "Steps", "Load time (s)", "RvS-R step (ms)", "IQL step (ms)", "Peak memory / array size")

    def write_dataset(path, log):
        if path.suffix:
            with h5py.File(path, "w") as file:
                file.update(log)
        else:
            load_dataset(log).save(path)
        return path

    for n_steps in (1_000_000, 10_000_000):
        with tempfile.TemporaryDirectory() as root:
            log = make_random_arrays(n_steps)
            size = sum(array.nbytes for array in log.values())
            hdf5_path, minari_path = (
                write_dataset(Path(root, "log.hdf5"), log),
                write_dataset(Path(root, "minari"), log),
            )
            del log
            cases = {
                "D4RL's hdf5": [hdf5_path],
                "Minari": [minari_path],
                "hdf5, with a new cache": [hdf5_path, Path(root, "cache")],
            }
            for name, (path, *cache) in cases.items():
                warmup_path = write_dataset(Path(tempfile.mkdtemp(dir=root), path.name), make_random_arrays(2000))
                seconds, *step_times, memory = json.loads(run_python("-c", SCALING_SCRIPT, path, warmup_path, *cache))
                memory_ratio = "Memory-mapped" if cache else f"{memory / size:.2f}"
                print_row(
                    name, f"{n_steps:,}", f"{seconds:.2f}", *(f"{1e3 * time:.2f}" for time in step_times), memory_ratio
                )
