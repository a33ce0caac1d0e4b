"""``predict`` on one observation runs in NumPy, and must equal the policy's torch ``forward``."""

import numpy as np
import pytest
import torch as th
from helpers import BOX_ALGORITHMS, SMALL_POLICY, ReachEnv, make_log, make_small_model
from torch import nn
from torch.nn.utils import parametrize, prune

from sb3_rvs import BC, OfflineTD3, RvSG, RvSR, collect
from sb3_rvs.algorithms.chunking import ChunkLearner
from sb3_rvs.common.trees import take_rows, tree_map


def assert_predict_equals_forward(model, observations):
    model.policy.set_training_mode(False)
    for index in range(3):
        actions = model.predict(take_rows(observations, index), deterministic=True)[0]
        with th.no_grad():
            expected = model.policy(tree_map(th.as_tensor, take_rows(observations, [index])), deterministic=True)
        space = model.action_space
        np.testing.assert_allclose(actions, expected[0].numpy().clip(space.low, space.high), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("algorithm", [cls for cls in BOX_ALGORITHMS.values() if not issubclass(cls, ChunkLearner)])
@pytest.mark.parametrize("has_goals", [False, True])
def test_every_learner_predicts_as_its_forward_without_calling_a_layer(algorithm, has_goals, monkeypatch):
    dataset = collect(ReachEnv(), "random", 60, seed=0) if has_goals else make_log()
    model = make_small_model(algorithm, dataset=dataset, device="cpu").learn(5)
    assert_predict_equals_forward(model, model.dataset.observations)
    monkeypatch.setattr(nn.Linear, "forward", None)
    action, _ = model.predict(take_rows(model.dataset.observations, 0), deterministic=True)
    assert model.action_space.contains(action)


@pytest.mark.parametrize(
    ("algorithm", "kwargs"),
    [
        (RvSR, {"target_return": 1e6}),
        (RvSR, {"target_return": 1e6, "cap_returns": False}),
        (RvSG, {"goal": [1.0, 2.0]}),
        (BC, {"policy_kwargs": SMALL_POLICY | {"normalize": False, "dropout": 0.5, "activation_fn": nn.Tanh}}),
        (BC, {"policy_kwargs": SMALL_POLICY | {"n_frequencies": 2}}),
        (BC, {"policy_kwargs": SMALL_POLICY | {"head": "categorical"}}),
        (BC, {"policy_kwargs": {"net_arch": [32], "activation_fn": lambda: nn.TransformerEncoderLayer(32, 2, 32, 0)}}),
    ],
)
def test_settings_and_outliers(algorithm, kwargs):
    model = make_small_model(algorithm, device="cpu", **kwargs).learn(5)
    assert_predict_equals_forward(model, np.float32([[0, 1], [2, 3], [1e4, -1e4]]))


EDITS = {
    "new weight storage": lambda layers: setattr(layers[-1].weight, "data", layers[-1].weight.data.flip(1)),
    "new class": lambda layers: setattr(layers[-2], "__class__", nn.Sigmoid),
    "new layer": lambda layers: layers.insert(1, nn.Softsign()),
    "no bias": lambda layers: setattr(layers[0], "bias", None),
    "hook": lambda layers: layers[0].register_forward_hook(lambda module, inputs, outputs: outputs.flip(1)),
    "pre-hook on the network": lambda layers: layers.register_forward_pre_hook(lambda module, inputs: -inputs[0]),
    "patched forward": lambda layers: setattr(layers[-2], "forward", th.sin),
    "pruning": lambda layers: prune.l1_unstructured(layers[0], "weight", 0.5),
    "parametrization": lambda layers: parametrize.register_parametrization(layers[0], "weight", nn.Tanh()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_after_the_first_call_takes_effect(edit):
    model, observations = make_small_model(OfflineTD3, device="cpu").learn(5), make_log()["observations"]
    original = model.predict(observations[0], deterministic=True)[0]
    EDITS[edit](model.policy.actor.network)
    assert_predict_equals_forward(model, observations)
    assert model.predict(observations[0], deterministic=True)[0] != original


def test_a_global_hook_sees_every_layer():
    model, classes = make_small_model(BC, device="cpu"), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: classes.append(type(module))):
        model.predict([0, 1], deterministic=True)
    assert classes.count(nn.Linear) == 3


def test_large_integers_beside_float32_keep_their_digits():
    offsets = np.arange(60)
    observations = {"time": 1_700_000_000 + offsets[:, None], "noise": np.zeros((60, 1), np.float32)}
    log = make_log([60], observations=observations, next_observations=None, actions=offsets / 30 - 1)
    model = make_small_model(BC, dataset=log).learn(300)
    np.testing.assert_allclose(model.predict(observations, deterministic=True)[0][:, 0], log["actions"], atol=0.15)
    assert_predict_equals_forward(model, observations)


def test_boolean_observations():
    observations = np.arange(24).reshape(12, 2) % 3 == 0
    model = make_small_model(BC, dataset=make_log(observations=observations, next_observations=None)).learn(3)
    assert_predict_equals_forward(model, observations)
