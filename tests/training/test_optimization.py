"""Gradient clipping, learning rates per submodule, logged loss terms, and devices without float64."""

import numpy as np
import pytest
import torch as th
from helpers import SMALL_POLICY, ReachEnv, have_same_weights, make_log, make_small_model
from stable_baselines3.common.logger import KVWriter, Logger
from torch.nn.utils import parameters_to_vector
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_rvs import BC, CQL, IQL, TD3BC, AtomsOfBehavior, collect
from sb3_rvs.algorithms.registry import ALGORITHMS
from sb3_rvs.networks.mlp import Tanh

SGD = SMALL_POLICY | {"optimizer_class": th.optim.SGD}


def measure_step(model, *modules):
    """Return the change of each module's parameters in one update."""
    before = [parameters_to_vector(module.parameters()).detach() for module in modules]
    model.learn(1)
    return [
        parameters_to_vector(module.parameters()).detach() - old for module, old in zip(modules, before, strict=True)
    ]


def test_each_optimizer_clips_its_own_gradient_norm():
    model = make_small_model(TD3BC, policy_kwargs=SGD, learning_rate=0.5, max_grad_norm=0.01, policy_delay=1)
    steps = measure_step(model, model.policy.critic, model.policy.actor)
    assert [step.norm().item() for step in steps] == pytest.approx([0.005, 0.005], rel=1e-2)
    model.max_grad_norm = None
    assert measure_step(model, model.policy.critic)[0].norm() > 0.05
    with pytest.raises(ValueError, match="max_grad_norm"):
        model.max_grad_norm = 0


@pytest.mark.parametrize("algorithm", [BC, AtomsOfBehavior])
def test_learning_rate_scales_multiply_the_step_of_a_submodule(algorithm, tmp_path):
    def measure(scales):
        model = make_small_model(algorithm, policy_kwargs=SGD | {"learning_rate_scales": scales}, learning_rate=0.1)
        model.save(tmp_path / "model")
        model = algorithm.load(tmp_path / "model", dataset=make_log())
        return measure_step(model, model.policy.mlp, model.policy.head)

    (mlp_step, head_step), (scaled_mlp_step, scaled_head_step) = measure(None), measure({"mlp": 0.25})
    th.testing.assert_close(scaled_mlp_step, mlp_step / 4, atol=2e-7, rtol=1e-3)
    assert th.equal(scaled_head_step, head_step) and mlp_step.abs().max() > 1e-5


def test_learning_rate_scales_of_an_unknown_module_list_the_valid_names():
    with pytest.raises(ValueError, match=r"'encodr'.*\['head', 'mlp'\]"):
        make_small_model(BC, policy_kwargs={"learning_rate_scales": {"encodr": 0.1}})


class LastValues(KVWriter):
    def write(self, key_values, key_excluded, step=0):
        self.values = {name.removeprefix("train/"): value for name, value in key_values.items()}


@pytest.mark.parametrize(
    ("algorithm", "total", "weights"),
    [
        (IQL, "critic_loss", {"td_error": 1, "value_loss": 1}),
        (CQL, "critic_loss", {"td_error": 1, "conservative_penalty": 0.01}),
        (AtomsOfBehavior, "loss", {"chunk_loss": 1, "confidence_loss": 0.1}),
    ],
)
def test_logged_terms_sum_to_the_logged_loss(algorithm, total, weights):
    model, writer = make_small_model(algorithm), LastValues()
    model.set_logger(Logger(None, [writer]))
    model.learn(6)
    assert writer.values[total] == pytest.approx(sum(writer.values[k] * weight for k, weight in weights.items()), 1e-5)


class RejectFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert getattr(result, "dtype", None) != th.float64, function
        return result


@pytest.fixture
def cpu_without_float64(monkeypatch):
    """Treat the CPU as Apple's MPS is treated."""
    monkeypatch.setattr("sb3_rvs.buffers.tensors.FLOAT32_DEVICE_TYPES", {"cpu"})


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("has_goals", [False, True])
def test_training_and_acting_need_no_float64(name, has_goals, cpu_without_float64, tmp_path):
    dataset = collect(ReachEnv(), "random", 60, seed=0) if has_goals else make_log(observations=np.ones((12, 2)))
    model = make_small_model(ALGORITHMS[name], dataset=dataset, device="cpu")
    with RejectFloat64():
        model.learn(3, log_interval=3)
        for deterministic in (True, False):
            assert np.isfinite(model.predict(model.dataset.observations, deterministic=deterministic)[0]).all()
    model.save(tmp_path / "model")
    assert have_same_weights(ALGORITHMS[name].load(tmp_path / "model", device="cpu"), model)


def test_a_column_that_needs_float64_raises_on_a_device_without_it(cpu_without_float64):
    log = make_log(observations=1e6 + np.arange(12.0), next_observations=None)
    with pytest.raises(ValueError, match=r"needs float64.*device='cpu'"):
        make_small_model(BC, dataset=log, device="cpu")


def test_training_tanh_equals_torchs_in_value_and_gradient():
    inputs = th.linspace(-12, 12, 101, requires_grad=True)
    actual, expected = Tanh()(inputs.clone()), inputs.tanh()
    gradients = [th.autograd.grad(outputs.sum(), inputs)[0] for outputs in (actual, expected)]
    th.testing.assert_close((actual, gradients[0]), (expected, gradients[1]), atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_learner_trains_under_autocast_as_in_float32(name):
    models = [make_small_model(ALGORITHMS[name], mixed_precision=flag, learning_rate=1e-4) for flag in (True, False)]
    mixed, exact = (model.learn(6).predict(make_log()["observations"], deterministic=True)[0] for model in models)
    np.testing.assert_allclose(mixed, exact, atol=0.02)
    assert not have_same_weights(*models)
