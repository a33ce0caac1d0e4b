"""The package changes no global state of the host program, and runs no code from untrusted files."""

import json
import pickle
from pathlib import Path

import minari
import pytest
import torch as th
from helpers import make_small_model, run_python

from sb3_rvs import BC, collect, fitted_q_evaluation, load_dataset

PROGRAM = """
import logging, os, random, signal, sys, threading, warnings
import gymnasium as gym, numpy as np, torch as th
# Import the dependencies first, so that their side effects are not attributed to sb3_rvs.
import h5py, minari, onnxscript, pandas, pyarrow.parquet, stable_baselines3 as sb3, torch._dynamo, torch.onnx

def get_global_state():
    backends = th.backends
    return {
        "torch": [th.get_num_threads(), th.get_num_interop_threads(), th.get_default_dtype(), th.is_grad_enabled(),
            th.is_inference_mode_enabled(), th.is_autocast_enabled("cpu"), th.get_float32_matmul_precision(),
            th.are_deterministic_algorithms_enabled(), backends.mkldnn.enabled, backends.cudnn.benchmark,
            backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32, th.distributions.Distribution._validate_args],
        "numpy": [np.geterr(), np.get_printoptions()],
        "logging": [logging.root.level, logging.root.handlers[:], logging.root.manager.disable,
            logging.getLogger("torch.onnx").level, gym.logger.min_level],
        "warnings": [warnings.filters[:], warnings.showwarning],
        # torch's ONNX exporter starts tqdm_monitor.
        "threads": [thread for thread in threading.enumerate() if thread.name != "tqdm_monitor"],
        "process": [dict(os.environ), os.getcwd(), sys.stdout, sys.stderr, sys.excepthook,
            signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), sys.path[:]],
    }

th.set_num_threads(2)
initial_state = get_global_state()

def assert_state_unchanged(stage):
    changed = [name for name, value in get_global_state().items() if value != initial_state[name]]
    assert not changed, (stage, changed)

import sb3_rvs
import sb3_rvs.zoo.register
from sb3_rvs.algorithms.registry import ALGORITHMS
assert_state_unchanged("import")
rng = np.random.default_rng(0)
log = {"observations": rng.random((60, 3)), "actions": rng.random((60, 1)), "rewards": rng.random(60)}
log["timeouts"] = np.arange(60) % 10 == 9
copies = {name: array.copy() for name, array in log.items()}
small_settings = {"policy_kwargs": {"net_arch": [8, 8]}, "batch_size": 8}
for name, algorithm in ALGORITHMS.items():
    env, source = (None, log | {"actions": np.arange(60) % 2}) if name == "bcq" else ("Pendulum-v1", log)
    model = algorithm("MlpPolicy", env, source, seed=0, mixed_precision=True, **small_settings)
    model.learn(3, log_interval=1)
    model.save(name)
    for _ in range(10):
        algorithm.load(name).predict(log["observations"][0]), model.predict(log["observations"])
    assert_state_unchanged(name)
data = sb3_rvs.relabel(log, lambda observations, actions, next_observations: actions[:, 0])
data.map(lambda episode: episode.actions.fill(0) or episode).save("data")
pandas.DataFrame({"obs": log["rewards"], "action": 0.5, "done": log["timeouts"]}).to_csv("log.csv")
sb3_rvs.load_dataset("log.csv"), sb3_rvs.load_dataset("data", cache="cache")
assert_state_unchanged("data")
sb3_rvs.collect("Pendulum-v1", "rnd", 40, seed=0, path="explored", agent_kwargs=small_settings)
assert_state_unchanged("collect")
sb3_rvs.fitted_q_evaluation(model, gamma=0, tau=1, n_updates=5, **small_settings)
model.to_sb3(sb3.SAC, "Pendulum-v1", warm_up=1)
assert_state_unchanged("off-policy evaluation and online fine-tuning")
model.export("policy.onnx")
assert_state_unchanged("export")

np.testing.assert_equal(log, copies)
assert all(array.flags.writeable for array in log.values())
for array in log.values():
    array.fill(0)
assert model.dataset.rewards.all() and model.dataset.actions.all()  # the dataset does not alias the caller's arrays
"""


def test_package_prints_nothing_and_preserves_global_state(tmp_path):
    assert run_python("-c", PROGRAM, cwd=tmp_path) == ""


def test_global_generators_are_not_reseeded_without_a_seed(monkeypatch):
    for name in ("random.seed", "numpy.random.seed", "torch.manual_seed"):
        monkeypatch.setattr(name, lambda seed: pytest.fail("reseeded"))
    model = make_small_model(BC, None, collect("Pendulum-v1", "random", 20, seed=0), seed=None).learn(2)
    fitted_q_evaluation(model, n_updates=2)


@pytest.mark.parametrize("has_spaces", [True, False])
def test_stored_env_spec_is_imported_only_on_request(has_spaces, tmp_path, monkeypatch):
    name, marker_path = f"untrusted_{has_spaces}", tmp_path / "imported"
    (tmp_path / f"{name}.py").write_text(
        f"open({str(marker_path)!r}, 'w').close()\nfrom gymnasium.envs.classic_control import PendulumEnv"
    )
    monkeypatch.syspath_prepend(tmp_path)
    collect("Pendulum-v1", "random", 20, seed=0, path=tmp_path / "data")
    metadata = json.loads((file := tmp_path / "data/data/metadata.json").read_text())
    spec = json.loads(metadata["env_spec"]) | {"id": "Untrusted-v0", "entry_point": f"{name}:PendulumEnv"}
    metadata["env_spec"] = metadata["eval_env_spec"] = json.dumps(spec)
    file.write_text(json.dumps({key: value for key, value in metadata.items() if has_spaces or "_space" not in key}))
    (tmp_path / "data/data/sb3_rvs.checksums").unlink()
    if has_spaces:
        model = make_small_model(BC, None, tmp_path / "data").learn(1)
        model.dataset.save(tmp_path / "copy"), model.save(tmp_path / "model"), BC.load(tmp_path / "model")
    else:
        with pytest.raises(ValueError, match="stores no spaces"):
            load_dataset(tmp_path / "data")
    assert not marker_path.exists()
    minari.MinariDataset(tmp_path / "data/data").recover_environment()
    assert marker_path.exists()


class UnpickleMarker:
    """Creates the file at ``path`` when unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("suffix", [".pkl", ".npz", ".npy", ".hdf5", ".parquet", ".csv", ".zip", ".journal"])
def test_no_reader_unpickles(suffix, tmp_path):
    (path := tmp_path / f"log{suffix}").write_bytes(pickle.dumps(UnpickleMarker(tmp_path / "ran")))
    for load in (load_dataset, BC.load):
        with pytest.raises(ValueError, match=f"log{suffix}"):
            load(path)
    assert not (tmp_path / "ran").exists()


def test_pickled_policy_requires_allow_pickle(tmp_path):
    policy, path = make_small_model().policy, tmp_path / "policy.pt"
    saved = {"state_dict": policy.state_dict(), "data": policy._get_constructor_parameters()}  # as SB3 writes it
    th.save(saved | {"extra": UnpickleMarker(tmp_path / "ran")}, path)
    with pytest.raises(ValueError, match="allow_pickle=True"):
        type(policy).load(path)
    assert not (tmp_path / "ran").exists()
    th.testing.assert_close(type(policy).load(path, allow_pickle=True).state_dict(), policy.state_dict())
