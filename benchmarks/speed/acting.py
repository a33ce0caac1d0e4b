"""The latency of predict."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch as th
from stable_baselines3 import TD3
from timing import compute_speedup, make_random_dataset, make_runner, print_header, print_row, time_interleaved

import sb3_rvs

PUSHT = {"history": 2, "relative_to": [0, 1], "policy_kwargs": {"features_extractor_class": sb3_rvs.PushTFeatures}}
LARGE = {"history": 2, "horizon": 32, "policy_kwargs": {"net_arch": [1024] * 3}}
# The observation size, action size, settings and batch size of each case.
ATOMS_CASES = {"PushT": (5, 2, PUSHT, 1), "PushT, batch size 256": (5, 2, PUSHT, 256), "Large": (64, 14, LARGE, 1)}


def format_microseconds(seconds):
    return [f"{1e6 * value:,.0f}" for value in np.median(seconds, axis=0)]


def compare_with_sb3(options):
    """Latency of predict in microseconds for one observation, against SB3's TD3 with the same layer widths."""
    data, names = make_random_dataset(2000), ("BC", "RvSR", "RvSG", "OfflineTD3")
    print_header("Width", "SB3", *names)
    for width in (64, 256, 1024):
        settings = {"policy_kwargs": {"net_arch": [width, width]}, "device": "cpu"}
        models = [TD3("MlpPolicy", "HalfCheetah-v5", buffer_size=1, **settings)]
        models += [getattr(sb3_rvs, name)("MlpPolicy", None, data, **settings) for name in names[:-1]]
        settings["policy_kwargs"] = settings["policy_kwargs"] | {"architecture": "plain"}
        models.append(sb3_rvs.OfflineTD3("MlpPolicy", None, data, **settings))
        runners = [make_runner(model.predict, data.observations[0], deterministic=True) for model in models]
        seconds = time_interleaved(runners, 200, 10 * options.rounds)
        times = format_microseconds(seconds)
        print_row(width, times[0], *(f"{times[i]} ({compute_speedup(seconds, i):.1f}x)" for i in range(1, len(models))))


def measure_atoms_latency(options):
    """Latency in microseconds of AtomsOfBehavior with history=2, on one thread."""
    print_header("Policy", "predict, new chunk", "predict, queued action", "ONNX, new chunk")
    n_threads, session_options = th.get_num_threads(), onnxruntime.SessionOptions()
    th.set_num_threads(1)
    session_options.intra_op_num_threads = 1
    for name, (n_inputs, n_actions, settings, batch_size) in ATOMS_CASES.items():
        rng = np.random.default_rng(0)
        observations, actions = (rng.normal(size=(1000, n)).astype(np.float32) for n in (n_inputs, n_actions))
        log = {"observations": observations, "actions": actions, "timeouts": np.zeros(1000)}
        model = sb3_rvs.AtomsOfBehavior("MlpPolicy", None, log, device="cpu", **settings)
        batch = observations[:batch_size]
        with tempfile.TemporaryDirectory() as directory:
            session = onnxruntime.InferenceSession(model.export(Path(directory, "policy.onnx")), session_options)
        runners = [
            make_runner(model.predict, batch, state, deterministic=True) for state in (None, model.predict(batch)[1])
        ]
        runners.append(make_runner(session.run, ["chunk"], {"observation": np.stack([batch, batch], axis=1)}))
        print_row(name, *format_microseconds(time_interleaved(runners, 20, 5 * options.rounds)))
    th.set_num_threads(n_threads)
