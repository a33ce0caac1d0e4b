"""Gradient steps per second. Baselines use the same networks, batch size, schedule, threads and learning rate."""

import functools
import subprocess
import sys
import tempfile
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import numpy as np
import torch as th
from stable_baselines3 import TD3
from stable_baselines3.common.logger import Logger
from timing import (
    compute_speedup,
    format_rates,
    make_random_arrays,
    make_random_dataset,
    make_runner,
    print_header,
    print_row,
    time_interleaved,
)
from torch.utils._python_dispatch import TorchDispatchMode

import sb3_rvs

ORIGINAL_TD3 = {"target_actor": True, "noisy_actor": False, "first_critic_only": True}
NO_POLICY_DELAY = {"policy_delay": 1}
# The settings that match d3rlpy's computation per step, and the steps per round at sizes 256 and 1024.
LEARNERS = {
    "BC": ({}, 400, 30),
    "OfflineTD3": (ORIGINAL_TD3, 200, 10),
    "TD3BC": (ORIGINAL_TD3, 200, 10),
    "CRR": (NO_POLICY_DELAY, 100, 4),
    "CQL": (NO_POLICY_DELAY, 60, 4),
    "IQL": (NO_POLICY_DELAY, 150, 8),
    "ReBRAC": ({}, 200, 10),
}
SPEEDUP_COLUMNS = ("Speedup", "Speedup without bfloat16")


def make_learn_runner(name, data, size, device="cpu", **settings):
    """Return a runner of ``learn``. ``size`` is both the width of the two hidden layers and the batch size."""
    networks = {"net_arch": [size, size]} | ({} if name in ("BC", "RvSR") else {"architecture": "plain"})
    settings |= {"policy_kwargs": networks, "batch_size": size, "learning_rate": 1e-3, "seed": 0, "device": device}
    model = getattr(sb3_rvs, name)("MlpPolicy", None, data, **LEARNERS.get(name, [{}])[0] | settings)
    return lambda count: model.learn(count, reset_num_timesteps=False)


@contextmanager
def start_d3rlpy_worker(python, log, name, size, device="cpu"):
    """Yield a runner that trains d3rlpy's version of learner ``name`` in a subprocess of ``python``."""

    def train(count):
        print(count, file=process.stdin, flush=True)
        if not process.stdout.readline():
            raise SystemExit("d3rlpy_peer.py failed. Is d3rlpy installed for that Python?")

    with tempfile.TemporaryDirectory() as directory:
        np.savez(path := Path(directory, "data.npz"), **log)
        script, sizes = Path(__file__).with_name("d3rlpy_peer.py"), map(str, (size, size, th.get_num_threads()))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([python, script, path, name, device, *sizes], text=True, **pipes) as process:
            yield train


def compare_with_d3rlpy(options):
    """learn against d3rlpy's fit."""
    log, speedups = make_random_arrays(20_000), []
    print_header("Learner", "Width and batch size", "d3rlpy (steps/s)", "sb3_rvs (steps/s)", *SPEEDUP_COLUMNS)
    for column, size in enumerate((256, 1024), start=1):
        for name, entry in LEARNERS.items():
            with start_d3rlpy_worker(options.d3rlpy, log, name, size) as baseline:
                runners = [
                    baseline,
                    make_learn_runner(name, log, size),
                    make_learn_runner(name, log, size, mixed_precision=False),
                ]
                seconds = time_interleaved(runners, entry[column], options.rounds, warmup_count=2)
            speedups.append([compute_speedup(seconds), compute_speedup(seconds, 2)])
            print_row(name, size, *format_rates(seconds)[:2], *(f"{speedup:.1f}" for speedup in speedups[-1]))
    print_row("Geometric mean", "", "", "", *(f"{speedup:.1f}" for speedup in np.exp(np.log(speedups).mean(axis=0))))


class MatmulRecorder(TorchDispatchMode):
    """Records each dispatched matrix multiplication, with the strides and dtypes of its operands."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.overloadpacket in (th.ops.aten.mm, th.ops.aten.addmm, th.ops.aten.bmm, th.ops.aten.baddbmm):
            left, right = (operand.detach() for operand in args[-2:])
            multiply = th.mm if left.ndim == 2 else th.bmm
            self.calls.append(functools.partial(multiply, left, right, out=th.empty_like(result)))
        return result

    def replay(self):
        for call in self.calls:
            call()


def compare_with_matmuls(options):
    """learn at width and batch size 1024, against its matrix multiplications alone."""
    print_header("Learner", "Multiplications alone (steps/s)", "learn (steps/s)", "Relative speed")
    for name in ("RvSR", "OfflineTD3"):
        learn = make_learn_runner(name, make_random_dataset(20_000), 1024)
        model = learn(2)
        model._engine.enable_training_mode()
        with MatmulRecorder() as recorder:
            for model._n_updates in (2, 3):  # TD3 updates its actor at every second step
                model._engine.step(model._update, model._n_updates, model._get_graph_key)
        runners = [lambda count, replay=recorder.replay: make_runner(replay)(count // 2), learn]
        seconds = time_interleaved(runners, 30, options.rounds, warmup_count=4)
        print_row(name, *format_rates(seconds), f"{compute_speedup(seconds):.0%}")


def compare_with_sb3(options):
    """OfflineTD3's learn against TD3.train."""
    print_header("Width and batch size", "SB3 (steps/s)", "sb3_rvs (steps/s)", *SPEEDUP_COLUMNS)
    for size, count in ((64, 600), (256, 300)):
        settings = {"policy_kwargs": {"net_arch": [size, size]}, "learning_starts": 2000, "device": "cpu"}
        baseline = TD3("MlpPolicy", "HalfCheetah-v5", buffer_size=2000, **settings).learn(2000)
        baseline.set_logger(Logger(None, []))
        data = make_random_dataset(20_000)
        runners = [
            make_learn_runner("OfflineTD3", data, size, mixed_precision=precision) for precision in ("auto", False)
        ]
        seconds = time_interleaved(
            [lambda n, p=baseline, s=size: p.train(n, s), *runners], count, options.rounds, warmup_count=20
        )
        print_row(
            size, *format_rates(seconds)[:2], f"{compute_speedup(seconds):.1f}", f"{compute_speedup(seconds, 2):.1f}"
        )


def measure_zoo_overhead(options):
    """The zoo's learn, with evaluation and checkpoint callbacks at its default intervals, against a direct call."""
    from argparse import Namespace

    from rl_zoo3.exp_manager import ExperimentManager

    print_header("Learner", "Steps", "Direct call (steps/s)", "Zoo (steps/s)", "Overhead")
    for algo, algorithm, count in (("rvs_r", sb3_rvs.RvSR, 5000), ("iql", sb3_rvs.IQL, 1000)):
        with tempfile.TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
            callbacks = {"eval_freq": 25_000, "save_freq": 25_000, "verbose": 0, "log_interval": -1, "device": "cpu"}
            manager = ExperimentManager(Namespace(), algo, "Pendulum-v1", directory, **callbacks)
            model, _ = manager.setup_experiment()
            direct_model = algorithm("MlpPolicy", "Pendulum-v1", "sb3_rvs/pendulum-mixed-v0", device="cpu")

            def learn_with_zoo(count, manager=manager, model=model):
                manager.n_timesteps = count
                manager.learn(model)

            seconds = time_interleaved(
                [direct_model.learn, learn_with_zoo], count, max(options.rounds, 5), warmup_count=50
            )
        print_row(algo, f"{5 * count:,}", *format_rates(seconds), f"{1 / compute_speedup(seconds) - 1:+.1%}")


def time_against_preloaded_batch(model, step_count, round_count):
    """Return the times of the forward pass, backward pass and optimizer step on one prepared batch, and of learn."""
    policy = model.policy
    batch = policy.prepare(model.replay_buffer.sample(model.batch_size))

    def run_update():
        policy.set_training_mode(True)
        policy.optimizer.zero_grad()
        loss, _ = policy.compute_loss(batch)
        loss.backward()
        policy.optimizer.step()

    return time_interleaved([make_runner(run_update), model.learn], step_count, round_count, warmup_count=3)


def measure_image_training(options):
    """BC with a CNN at batch size 64, against the forward pass, backward pass and Adam step on a preloaded batch."""
    print_header("Image", "Preloaded batch (steps/s)", "learn (steps/s)", "Relative speed")
    for shape, count in (((48, 48, 3), 60), ((96, 96, 3), 20)):
        model = sb3_rvs.BC("CnnPolicy", None, make_random_dataset(3000, shape=shape), batch_size=64, device="cpu")
        seconds = time_against_preloaded_batch(model, count, options.rounds)
        print_row(" by ".join(map(str, shape)), *format_rates(seconds), f"{compute_speedup(seconds):.0%}")
