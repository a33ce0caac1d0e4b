"""Assigned settings, boolean settings, random number generators and the default schedule."""

import copy

import numpy as np
import pytest
import torch as th
from helpers import SMALL_POLICY, CallAtStep, ReachEnv, have_same_weights, make_log, make_small_model
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_rvs import BC, CQL, CRR, GCSL, IQL, TD3BC, AtomsOfBehavior, OfflineTD3, ReBRAC, RvS, RvSG, collect
from sb3_rvs.buffers.base import OfflineBuffer
from sb3_rvs.common.signatures import get_parameters

LEARNERS = [BC, RvS, GCSL, AtomsOfBehavior, OfflineTD3, TD3BC, ReBRAC, CRR, CQL, IQL]
# Settings that do not affect training on a CPU, or are not attributes.
UNTESTED = {"policy", "env", "_init_setup_model", "cuda_graph", "verbose", "tensorboard_log"}
UNTESTED |= {"goal", "target_return", "n_action_steps", "stall_tolerance"}
NEW_VALUES = {
    "learning_rate": 0.05,
    "actor_learning_rate": 0.05,
    "validation_fraction": 0.4,
    "max_grad_norm": 1e-3,
    "mixed_precision": True,
    "device": "meta",
    "policy_kwargs": {"net_arch": [3]},
    "replay_buffer_kwargs": {"horizon": 2},
    "replay_buffer_class": OfflineBuffer,
    "conditioning": "other",
    "relative_to": [0],
    "distance": "l2",
    "weighting": "exp",
    "target_penalty": 1.0,
    "random_share": 1.0,
}


def make_learner(algorithm, **kwargs):
    kwargs = {"policy_kwargs": {"net_arch": [8, 8]}, "batch_size": 8, "device": "cpu"} | kwargs
    if algorithm is GCSL:
        return GCSL("MlpPolicy", ReachEnv(), learning_starts=40, train_freq=9, gradient_steps=2, seed=0, **kwargs)
    return make_small_model(algorithm, dataset=make_log(terminated=True), **kwargs)


def get_new_value(model, name):
    if name == "dataset":
        return model.dataset.select([0])
    if name in NEW_VALUES:
        return NEW_VALUES[name]
    value = getattr(model, name)
    return not value if isinstance(value, bool) else value + 1 if isinstance(value, int) else value / 2 + 0.001


def train_copy(model, callback=None):
    return copy.deepcopy(model).learn(4, callback, log_interval=None)


@pytest.mark.parametrize("algorithm", LEARNERS)
def test_every_setting_assigned_during_learn_takes_effect_or_raises(algorithm):
    # CRR's default weighting uses only the sign of the advantage, which n_action_samples rarely changes.
    model = make_learner(algorithm, **({"weighting": "identity"} if algorithm is CRR else {}))
    baseline, ignored = train_copy(model), []
    # Inherited settings are tested with the class that defines or overrides their use.
    inherited = get_parameters(OfflineTD3) if algorithm in (TD3BC, ReBRAC, CRR) else {}
    for name in get_parameters(algorithm).keys() - UNTESTED - inherited.keys():
        value = get_new_value(model, name)
        try:
            trained = train_copy(
                model, CallAtStep(1, lambda running_model, name=name, value=value: setattr(running_model, name, value))
            )
        except ValueError as error:
            assert name in str(error)
        else:
            ignored += [name] * have_same_weights(trained, baseline)
    assert not ignored


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [(IQL, {"gamma": 0.5, "n_steps": 2, "learning_rate": 0.01, "batch_size": 4}), (BC, {"validation_fraction": 0.4})],
)
def test_assignment_equals_constructor_argument(algorithm, settings):
    model, expected = make_learner(algorithm), make_learner(algorithm, **settings)
    model.policy.load_state_dict(expected.policy.state_dict())
    for name, value in settings.items():
        setattr(model, name, value)
    assert have_same_weights(model.learn(3), expected.learn(3))


@pytest.mark.parametrize(
    ("name", "value"),
    [("gamma", 2), ("tau", -1), ("batch_size", 0), ("learning_rate", "fast"), ("cosine_decay", "no"), ("seed", -1)],
)
def test_invalid_assignment_leaves_the_model_unchanged(name, value):
    model = make_learner(IQL)
    expected = getattr(model, name)
    with pytest.raises(ValueError, match=name):
        setattr(model, name, value)
    assert getattr(model, name) == expected


def test_logger_settings_cannot_change_during_learn():
    model = make_learner(BC)
    with pytest.raises(ValueError, match="verbose cannot change during learn"):
        model.learn(2, CallAtStep(1, lambda running_model: setattr(running_model, "verbose", 1)))
    model.verbose = 1


@pytest.mark.parametrize("algorithm", LEARNERS)
def test_boolean_settings_reject_strings(algorithm):
    for name, parameter in get_parameters(algorithm).items():
        if "bool" in parameter.annotation and not name.startswith("_"):
            with pytest.raises(ValueError, match=f"{name} must be"):
                make_learner(algorithm, **{name: "no"})
    for name in ("normalize", "normalize_images"):
        with pytest.raises(ValueError, match=f"{name} must be True or False"):
            make_learner(algorithm, policy_kwargs={name: "off"})


@pytest.mark.parametrize(
    "call",
    [
        lambda: make_learner(RvS, replay_buffer_kwargs={"cumulative": "no"}),
        lambda: make_learner(AtomsOfBehavior, conditioning="return", replay_buffer_kwargs={"favour_best": "no"}),
        lambda: make_learner(BC, policy_kwargs={"optimizer_kwargs": {"amsgrad": "no"}}),
        lambda: make_learner(BC).learn(1, reset_num_timesteps="no"),
        lambda: make_learner(BC).predict([0, 0], deterministic="no"),
        lambda: collect(ReachEnv(), "random", 5, paper_settings="no"),
        lambda: collect(ReachEnv(), "rnd", 5, agent_kwargs={"noisy_actor": "no"}),
    ],
)
def test_other_boolean_arguments_reject_strings(call):
    with pytest.raises(ValueError, match="must be True or False, not 'no'"):
        call()


class RandomExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 2)
        self.dropout = th.nn.Dropout(0.5)

    def forward(self, observations):
        return self.dropout(observations)


@pytest.mark.parametrize("algorithm", [BC, AtomsOfBehavior])
def test_training_is_independent_of_the_global_generator(algorithm, tmp_path):
    def make_model():
        return make_learner(algorithm, policy_kwargs=SMALL_POLICY | {"features_extractor_class": RandomExtractor})

    expected = make_model().learn(6, CheckpointCallback(3, tmp_path))
    model = make_model()
    th.manual_seed(123)
    assert have_same_weights(model.learn(6, lambda *_: bool(th.rand(1) < 2)), expected)
    resumed = algorithm.load(tmp_path / "rl_model_3_steps", dataset=make_log(terminated=True), device="cpu")
    state = th.get_rng_state()
    assert have_same_weights(resumed.learn(3, reset_num_timesteps=False), expected)
    assert th.get_rng_state().equal(state)


def test_set_dataset_rebuilds_the_stitching_graph():
    model = make_small_model(RvSG, stitching=True, policy_kwargs=SMALL_POLICY | {"n_landmarks": 4})
    model.set_dataset(make_log((30, 30)))
    waypoints = model.policy.waypoints
    assert waypoints.scale.unnormalize(waypoints.landmarks)[:, 1].max() > 25


def record_learning_rates(model, *timestep_counts):
    rates = []

    def record_rate(*_):
        rates.append(model.policy.optimizer.param_groups[0]["lr"])
        return True

    for count in timestep_counts:
        model.learn(count, record_rate, log_interval=None, reset_num_timesteps=False)
    return rates


@pytest.mark.parametrize("algorithm", [BC, TD3BC])
def test_default_schedule_restarts_in_each_call(algorithm):
    single, repeated = (record_learning_rates(make_learner(algorithm), *counts) for counts in ([40], [5] * 8))
    assert 0.9 < sum(repeated) / sum(single) < 1.25 and repeated[-1] < repeated[-5] / 4


def test_user_schedule_spans_all_timesteps():
    rates = record_learning_rates(make_learner(BC, learning_rate=lambda remaining: remaining / 100), 2, 2)
    assert rates == pytest.approx([0.01, 0.005, 0.005, 0.0025])


def test_checkpoint_of_a_later_call_resumes_in_several_calls(tmp_path):
    expected = make_learner(BC).learn(4).learn(8, CheckpointCallback(3, tmp_path), reset_num_timesteps=False)
    resumed = BC.load(tmp_path / "rl_model_7_steps", dataset=make_log(terminated=True), device="cpu")
    assert np.all(np.diff(record_learning_rates(resumed, 2, 3)) < 0) and have_same_weights(resumed, expected)
