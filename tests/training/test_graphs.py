"""CUDA graph tests that run on a CPU: updates are capturable, and changes invalidate graphs. See test_cuda.py."""

import pickle
from types import SimpleNamespace

import pytest
import torch as th
from helpers import MODEL_EDITS, CallAtStep, ReachEnv, have_same_weights, make_small_model
from stable_baselines3.common.callbacks import CheckpointCallback
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_rvs import TD3BC, collect
from sb3_rvs.algorithms.registry import ALGORITHMS
from sb3_rvs.training.cuda_graphs import CudaGraphRunner

# These operators synchronize with the device or copy from the host, which graph capture does not allow.
UNCAPTURABLE_OPERATORS = {"_local_scalar_dense", "lift_fresh", "nonzero", "masked_select", "is_nonzero", "equal"}


class OperatorRecorder(TorchDispatchMode):
    """Records the name and the scalar arguments of each dispatched operator."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        scalars = [value for value in (*args, *(kwargs or {}).values()) if isinstance(value, int | float)]
        self.calls.append((function.overloadpacket.__name__, scalars))
        return function(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def enable_graph_runner(monkeypatch):
    monkeypatch.setattr("sb3_rvs.training.loop.should_use_cuda_graphs", lambda *_: True)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_updates_of_one_kind_dispatch_identical_operators_and_scalars(name, monkeypatch, tmp_path):
    calls_by_kind, original_run = {}, CudaGraphRunner.run

    def run_with_recorder(runner, update, key):
        def record_update():
            with OperatorRecorder() as recorder:
                metrics = update()
            calls_by_kind.setdefault(key.kind, []).append(recorder.calls)
            # A graph stacks its metrics into one tensor.
            assert {(value.shape, value.dtype) for value in metrics.values()} == {((), th.float32)}
            return metrics

        return original_run(runner, record_update, key)

    monkeypatch.setattr(CudaGraphRunner, "run", run_with_recorder)
    monkeypatch.setattr("sb3_rvs.training.cuda_graphs.WARMUP_STEPS", 10**9)
    data = collect(ReachEnv(), "random", 60, seed=0)
    model = make_small_model(ALGORITHMS[name], None, data, device="cpu")
    initial_parameters = model.policy.parameters_to_vector()
    model.learn(8, CheckpointCallback(5, tmp_path))
    assert calls_by_kind
    for _, second, *remaining in calls_by_kind.values():  # the first update also initializes the optimizer state
        assert remaining and all(calls == second for calls in remaining)
        assert not UNCAPTURABLE_OPERATORS & {function for function, _ in second}
    assert (model.policy.parameters_to_vector() != initial_parameters).any()
    assert not th.is_tensor(model.policy.optimizer.param_groups[0]["lr"])
    resumed = ALGORITHMS[name].load(tmp_path / "rl_model_5_steps.zip", dataset=model.dataset, device="cpu")
    assert have_same_weights(model, resumed.learn(3, reset_num_timesteps=False))


@pytest.mark.parametrize("change", [None, *MODEL_EDITS])
def test_graph_is_recaptured_only_after_a_change(change, monkeypatch):
    def mock_capture(runner, update):
        capture_timesteps.append(model.num_timesteps)
        return SimpleNamespace(replay=update), [], th.empty(0)

    monkeypatch.setattr(CudaGraphRunner, "_capture_update", mock_capture)
    capture_timesteps, model = [], make_small_model(TD3BC, device="cpu", policy_delay=1)
    model.learn(20, CallAtStep(8, MODEL_EDITS.get(change, lambda model: model.predict([0, 0]))))
    assert capture_timesteps == ([2, 10] if change else [2])
    assert have_same_weights(pickle.loads(pickle.dumps(model)), model)
