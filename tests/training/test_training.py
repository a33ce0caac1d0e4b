"""The update engine, and SB3's callbacks and conventions."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from helpers import SMALL_POLICY, ReachEnv, have_same_weights, make_log, make_small_model
from stable_baselines3.common import callbacks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sb3_rvs import BC, DivergenceError, RvS, RvSR, collect, success_rate
from sb3_rvs.networks.critics import CriticEnsemble
from sb3_rvs.networks.mlp import make_mlp
from sb3_rvs.training.optimization import step_optimizer

DROPOUT = SMALL_POLICY | {"dropout": 0.2}


@pytest.fixture(scope="module")
def reach_data():
    return collect(ReachEnv(), "random", 400, seed=0)


def make_eval_callback(**kwargs):
    return callbacks.EvalCallback(Monitor(ReachEnv()), eval_freq=10, n_eval_episodes=2, verbose=0, **kwargs)


def read_scalars(log_directory):
    events = EventAccumulator(str(log_directory)).Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


@pytest.mark.parametrize("n_envs", [0, 1, 3])
def test_callbacks_count_gradient_steps(reach_data, tmp_path, n_envs, capsys):
    env = make_vec_env(ReachEnv, n_envs) if n_envs else None
    model = make_small_model(env=env, dataset=reach_data)
    eval_callback = make_eval_callback(log_path=tmp_path, best_model_save_path=tmp_path)
    checkpoint = callbacks.CheckpointCallback(15, tmp_path, save_replay_buffer=True, save_vecnormalize=True)
    model.learn(30, [eval_callback, checkpoint, callbacks.StopTrainingOnMaxEpisodes(1)], progress_bar=True)
    assert "30/30" in capsys.readouterr().out
    results = np.load(tmp_path / "evaluations.npz")
    assert results["timesteps"].tolist() == [10, 20, 30] and results["successes"].shape == (3, 2)
    assert RvS.load(tmp_path / "rl_model_15_steps").num_timesteps == 15
    assert RvS.load(tmp_path / "best_model").conditioning == "goal"
    assert model.get_env() is env


@pytest.mark.parametrize(
    ("make_callback", "steps"),
    [
        (lambda: make_eval_callback(callback_on_new_best=callbacks.StopTrainingOnRewardThreshold(-1)), 10),
        (
            lambda: make_eval_callback(callback_after_eval=callbacks.StopTrainingOnNoModelImprovement(0, min_evals=2)),
            30,
        ),
        (lambda: lambda local, _: local["self"].num_timesteps < 7, 7),
    ],
)
def test_callbacks_stop_training(reach_data, make_callback, steps, monkeypatch):
    monkeypatch.setattr(callbacks, "evaluate_policy", lambda *args, **kwargs: ([0.0], [20]))
    assert make_small_model(dataset=reach_data).learn(100, make_callback()).num_timesteps == steps


def test_training_never_resets_or_steps_the_environment(reach_data):
    env = ReachEnv()
    env.reset = env.step = None
    assert make_small_model(env=env, dataset=reach_data).learn(5).num_timesteps == 5


def test_resumed_training_continues_the_tensorboard_run(reach_data, tmp_path):
    model = make_small_model(dataset=reach_data, tensorboard_log=tmp_path, validation_fraction=0.2)
    model.learn(20, make_eval_callback(), log_interval=10).learn(15, log_interval=10, reset_num_timesteps=False)
    logged = read_scalars(tmp_path / "RvS_1")
    assert list(logged["train/loss"]) == [10, 20, 30, 35]
    assert logged["train/validation_loss"][35] == pytest.approx(model.validation_loss())
    assert logged["train/learning_rate"][10] == pytest.approx(3e-3 * 11 / 20)
    assert list(logged["eval/success_rate"]) == [10, 20]


def test_validation_episodes_are_not_trained_on():
    model = make_small_model(BC, dataset=make_log(range(1, 11)), validation_fraction=0.3)
    trained, held_out = (set(b.observations[:, 0].tolist()) for b in (model.replay_buffer, model.validation_buffer))
    assert len(held_out) == 3 and sorted([*trained, *held_out]) == [*range(10)]


def test_success_rate_counts_success_at_any_step():
    class TransientSuccessEnv(ReachEnv):
        def step(self, action):
            return *super().step(action)[:4], {"success": self.time == 3 and self.goal[0] > 0}

    env = TransientSuccessEnv()
    goals = [env.reset(seed=5)[0]["desired_goal"]] + [env.reset()[0]["desired_goal"] for _ in range(19)]
    model = make_small_model(dataset=collect(env, "random", 40))
    assert success_rate(model, env, 20, seed=5) == np.mean([goal[0] > 0 for goal in goals])


def test_seeded_training_is_independent_of_callbacks(reach_data):
    def train(seed, callback=None, **kwargs):
        return make_small_model(dataset=reach_data, seed=seed, **{"policy_kwargs": DROPOUT} | kwargs).learn(
            40, callback
        )

    assert have_same_weights(train(0), train(0, make_eval_callback(deterministic=False)))
    assert not have_same_weights(train(0), train(1))
    assert not have_same_weights(train(0), train(0, policy_kwargs=SMALL_POLICY))


def test_set_parameters_restores_weights_and_target_return(tmp_path):
    trained = make_small_model(target_return=3).learn(10)
    trained.save(tmp_path / "trained")
    for source in (trained.get_parameters(), str(tmp_path / "trained.zip")):
        other = make_small_model(seed=1)
        other.set_parameters(source)
        assert have_same_weights(other, trained) and other.target_return == 3


def test_horizon_defaults_to_the_time_limit():
    data = collect("Pendulum-v1", "random", 400, seed=0)
    short_env = gym.make("Pendulum-v1", max_episode_steps=50)
    assert make_small_model(RvSR, None, data).horizon == 200
    assert make_small_model(RvSR, short_env, data).horizon == 50
    assert make_small_model(RvSR, make_vec_env(lambda: short_env), data).horizon == 50
    assert make_small_model(RvSR, None, make_log((5, 9))).horizon == 9


def test_mixed_precision_keeps_weights_and_inference_in_float32():
    models = {flag: make_small_model(BC, mixed_precision=flag).learn(50) for flag in (True, False)}
    assert not have_same_weights(*models.values())
    assert {parameter.dtype for parameter in models[True].policy.parameters()} == {th.float32}
    observations = make_log()["observations"]
    mixed_actions, float32_actions = (model.predict(observations, deterministic=True)[0] for model in models.values())
    np.testing.assert_allclose(mixed_actions, float32_actions, atol=0.02)
    models[False].set_parameters(models[True].get_parameters())
    np.testing.assert_array_equal(models[False].predict(observations, deterministic=True)[0], mixed_actions)


@pytest.mark.parametrize(
    ("is_fast", "width", "expected"), [(True, 512, th.bfloat16), (True, 32, th.float32), (False, 512, th.float32)]
)
def test_auto_precision_depends_on_hardware_and_layer_size(monkeypatch, is_fast, width, expected):
    monkeypatch.setattr("sb3_rvs.training.engine.has_fast_bfloat16", lambda device: is_fast)
    mlp = make_small_model(batch_size=256, policy_kwargs={"net_arch": [width] * 2}, device="cpu").learn(0).policy.mlp
    dtypes = []
    for layer in (mlp.linear0, mlp.linear1):
        layer.register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
    assert mlp.train()(th.zeros(2, mlp.linear0.in_features)).dtype == th.float32
    assert dtypes == [th.float32, expected]


def test_updates_do_not_synchronize_with_the_device():
    model = make_small_model(policy_kwargs=DROPOUT).learn(1)

    def count_synchronizations(n_steps):
        with th.profiler.profile() as profile:
            model.learn(n_steps)
        names = [event.name for event in profile.events() if event.cpu_parent is None]
        return names.count("aten::item") + names.count("aten::is_nonzero")

    assert count_synchronizations(5) == count_synchronizations(50)
    assert model.policy.optimizer.defaults["fused"]


@pytest.mark.parametrize("saves_each_step", [True, False])
def test_divergence_raises_and_preserves_the_checkpoint(tmp_path, saves_each_step):
    model = make_small_model(learning_rate=lambda remaining: 1e-3 if remaining > 0.99 else 1e30)
    model.save(tmp_path / "latest")
    with pytest.raises(DivergenceError, match=r"not finite.*learning rate \(now 1e\+30\)"):
        model.learn(1000, (lambda *_: model.save(tmp_path / "latest") or True) if saves_each_step else None)
    assert model.num_timesteps <= 100
    with pytest.raises(DivergenceError):
        model.save(tmp_path / "latest")
    assert max(parameter.abs().max() for parameter in RvS.load(tmp_path / "latest").policy.parameters()) < 10


@pytest.mark.parametrize("optimizer_class", [th.optim.Adam, th.optim.AdamW])
def test_step_optimizer_matches_optimizer_step(optimizer_class):
    layer = th.nn.Linear(3, 2)
    reference_layer, inputs = copy.deepcopy(layer), th.randn(5, 3)
    optimizer, reference_optimizer = (
        optimizer_class(module.parameters(), 0.1, (0.8, 0.9), weight_decay=0.2, fused=True)
        for module in (layer, reference_layer)
    )
    for _ in range(4):
        step_optimizer(layer(inputs).square().sum(), optimizer)
        reference_optimizer.zero_grad()
        reference_layer(inputs).square().sum().backward()
        reference_optimizer.step()
    th.testing.assert_close(layer.state_dict(), reference_layer.state_dict(), atol=0, rtol=0)
    th.testing.assert_close(optimizer.state_dict()["state"], reference_optimizer.state_dict()["state"], atol=0, rtol=0)


def test_chunked_critic_values_match_unchunked(monkeypatch):
    critics = CriticEnsemble([make_mlp(5, [8, 8], 1) for _ in range(2)])
    features, actions = th.randn(4, 3), th.randn(7, 4, 2)
    expected = critics(features, actions)
    monkeypatch.setattr("sb3_rvs.networks.critics.CHUNK_VALUES", 64)
    th.testing.assert_close(critics(features, actions), expected)
