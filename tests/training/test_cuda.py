"""Tests that require a GPU: CUDA graphs and host-memory buffers. The other tests also use a GPU if available."""

import functools
import gc

import helpers
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import (
    ACTION_SPACES,
    MODEL_EDITS,
    OBSERVATION_SPACES,
    SMALL_POLICY,
    VECTOR,
    CallAtStep,
    NoiseEnv,
    ReachEnv,
    have_same_weights,
    make_log,
)
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.torch_layers import CombinedExtractor

from sb3_rvs import (
    BC,
    CQL,
    TD3BC,
    AtomsOfBehavior,
    DivergenceError,
    Muon,
    OfflineBuffer,
    RvSG,
    collect,
    fitted_q_evaluation,
)
from sb3_rvs.algorithms.registry import ALGORITHMS

pytestmark = pytest.mark.skipif(not th.cuda.is_available(), reason="requires a CUDA device")

make_small_model = functools.partial(helpers.make_small_model, cuda_graph="auto")
ENVS = {"goals": ReachEnv, "dict": lambda: NoiseEnv(OBSERVATION_SPACES["dict"], ACTION_SPACES["asymmetric"])}


def count_graphs(model):
    return len(model._engine._graphs._graphs) if model._engine._graphs else 0


@pytest.fixture
def assert_replay_matches_eager(monkeypatch):
    """Return a function that asserts that ``train()`` gives the same weights with graph replay and eagerly."""

    def assert_matches(train):
        replayed = train()
        with monkeypatch.context() as patch:
            patch.setattr("sb3_rvs.training.cuda_graphs.WARMUP_STEPS", 10**9)
            eager = train()
        assert count_graphs(replayed) > 0 == count_graphs(eager)
        th.testing.assert_close(replayed.policy.state_dict(), eager.policy.state_dict(), atol=1e-6, rtol=1e-5)

    with th.backends.cudnn.flags(enabled=True, deterministic=True):
        yield assert_matches


@pytest.mark.parametrize("env", ENVS)
@pytest.mark.parametrize("name", ALGORITHMS)
def test_graph_replay_matches_eager_for_every_algorithm(name, env, assert_replay_matches_eager):
    data = collect(ENVS[env](), "random", 60, seed=0)
    assert_replay_matches_eager(lambda: make_small_model(ALGORITHMS[name], None, data, mixed_precision=True).learn(12))


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (RvSG, {"policy_kwargs": {"head": "truncated", "dropout": 0.2}, "stitching": True}),
        (RvSG, {"policy_kwargs": {"head": "categorical"}, "replay_buffer_kwargs": {"sampling": "future"}}),
        (RvSG, {"policy_kwargs": {"features_extractor_class": CombinedExtractor}}),
        (AtomsOfBehavior, {"history": 2, "relative_to": {"observation": [0, 1]}, "origin_noise": 0.1, "goal": [0, 0]}),
        (
            CQL,
            {
                "target_penalty": 1,
                "n_steps": 3,
                "hindsight": False,
                "actor_learning_rate": lambda progress: progress / 99,
            },
        ),
    ],
)
def test_graph_replay_matches_eager_with_nondefault_settings(algorithm, settings, assert_replay_matches_eager):
    data = collect(ReachEnv(), "random", 60, seed=0)
    assert_replay_matches_eager(lambda: make_small_model(algorithm, None, data, **settings).learn(12))


def test_graph_replay_matches_eager_with_discrete_actions(assert_replay_matches_eager):
    data = collect(NoiseEnv(spaces.Discrete(4), ACTION_SPACES["large multi-discrete"]), "random", 60, seed=0)
    assert_replay_matches_eager(lambda: make_small_model(RvSG, None, data).learn(12))


@pytest.mark.parametrize("change", [*MODEL_EDITS.values(), lambda model: model.predict(np.zeros(2))])
def test_graph_replay_reflects_callback_changes(change, assert_replay_matches_eager):
    assert_replay_matches_eager(lambda: make_small_model(TD3BC).learn(20, CallAtStep(8, change)))


def test_garbage_collection_does_not_abort_graph_capture():
    def free_old_model(*_):
        if th.cuda.is_current_stream_capturing():
            models.clear()
            if gc.isenabled():
                gc.collect()

    models, model = [make_small_model(BC).learn(5)], make_small_model(BC, cuda_graph=True)
    models[0].self_reference = models[0]  # only the garbage collector can free a reference cycle
    model.policy.mlp.register_forward_hook(free_old_model)
    assert count_graphs(model.learn(5)) == 1 and not models and gc.isenabled()


def test_graph_stays_valid_after_another_graph_on_its_stream_is_freed(assert_replay_matches_eager):
    def train():
        def free_old_model(_):
            models.clear()
            gc.collect()
            th.cuda.empty_cache()

        large_settings = {"policy_kwargs": {"net_arch": [512, 512]}, "batch_size": 4096}
        models = [make_small_model(BC, **large_settings).learn(5)]
        for _ in range(31):  # torch allocates streams round-robin from a pool of 32
            th.cuda.Stream()
        return make_small_model(BC, **large_settings).learn(20, CallAtStep(8, free_old_model))

    assert_replay_matches_eager(train)


def test_checkpoint_resumes_on_gpu_and_cpu(tmp_path):
    uninterrupted = make_small_model(TD3BC, learning_rate=1e-3).learn(20, CheckpointCallback(9, tmp_path))
    path = tmp_path / "rl_model_9_steps.zip"
    assert have_same_weights(uninterrupted, TD3BC.load(path, dataset=make_log()).learn(11, reset_num_timesteps=False))
    assert TD3BC.load(path, dataset=make_log(), device="cpu").learn(2).policy.device.type == "cpu"


def test_divergence_is_detected_during_graph_replay():
    def set_nan_weights(model):
        model.policy.head.linear.weight.data.fill_(th.nan)

    with pytest.raises(DivergenceError, match="at update 7"):
        make_small_model(BC).learn(20, CallAtStep(6, set_nan_weights))


def test_user_code_disables_graphs_unless_cuda_graph_is_true():
    class CustomBuffer(OfflineBuffer):
        pass

    calls, hooked = [], make_small_model(BC)
    hooked.policy.mlp.register_forward_hook(lambda *_: calls.append(1))
    assert count_graphs(hooked.learn(9)) == 0 and len(calls) >= 9
    add_hook_later = CallAtStep(5, lambda model: model.policy.mlp.register_forward_hook(lambda *_: calls.append(2)))
    assert count_graphs(make_small_model(BC).learn(20, add_hook_later, log_interval=None)) == 0 and calls.count(2) >= 15
    assert count_graphs(make_small_model(BC, replay_buffer_class=CustomBuffer).learn(5)) == 0
    assert count_graphs(make_small_model(BC, replay_buffer_class=CustomBuffer, cuda_graph=True).learn(5)) == 1
    assert count_graphs(make_small_model(BC, cuda_graph=False).learn(5)) == 0


@pytest.mark.parametrize(
    ("name", "settings"),
    [(name, {}) for name in ALGORITHMS] + [("rvs_g", {"stitching": True}), ("atoms", {"conditioning": "goal"})],
)
def test_observations_exceeding_gpu_memory_stay_in_host_memory(name, settings, monkeypatch):
    data = collect(ReachEnv(), "random", 60, seed=0)

    def train():
        return make_small_model(ALGORITHMS[name], None, data, validation_fraction=0.3, **settings).learn(6)

    with monkeypatch.context() as patch:
        patch.setattr("torch.cuda.mem_get_info", lambda device: (100, 100))
        streamed = train()
        assert np.isfinite(fitted_q_evaluation(streamed, n_updates=1))
    assert streamed.replay_buffer.observations["observation"].is_cpu and streamed.policy.device.type == "cuda"
    settings = settings | {"cuda_graph": False}
    th.testing.assert_close(streamed.policy.state_dict(), train().policy.state_dict(), atol=1e-5, rtol=1e-4)


def test_optimizers_other_than_fused_adam_are_not_captured():
    data, settings = collect(NoiseEnv(VECTOR, VECTOR), "random", 30), SMALL_POLICY | {"optimizer_class": Muon}
    assert count_graphs(make_small_model(AtomsOfBehavior, None, data, policy_kwargs=settings).learn(5)) == 0
    with pytest.raises(ValueError, match="fused Adam"):
        make_small_model(AtomsOfBehavior, None, data, policy_kwargs=settings, cuda_graph=True).learn(5)
