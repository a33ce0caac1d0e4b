"""Files of format 1 still open with all their content. Never regenerate these fixtures."""

import json
import pickle
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from format_1_subclasses import WithExpectile, WithTanh
from gymnasium.spaces import Box
from helpers import ReachEnv, have_same_weights, make_log
from stable_baselines3 import SAC

from sb3_rvs import BC, TD3BC, AtomsOfBehavior, ReBRAC, RvS, RvSG, RvSR, collect, load_dataset
from sb3_rvs.algorithms.registry import ALGORITHMS, get_saved_class
from sb3_rvs.checkpoints.archive import read_checkpoint
from sb3_rvs.networks.heads import CategoricalHead
from sb3_rvs.policies.actor_critic import ActorCriticPolicy
from sb3_rvs.policies.cloning import CloningPolicy

DIRECTORY = Path(__file__).parents[1] / "fixtures/format-1"


@pytest.mark.parametrize(("name", "algorithm"), [("bc", BC), ("rvs_g", RvSG), ("rvs_r", RvSR)])
def test_a_saved_policy_acts_as_before_and_resumes_training(name, algorithm):
    expected = json.loads((DIRECTORY / "actions.json").read_text())[name]
    model = algorithm.load(DIRECTORY / name)
    actions, _ = model.predict(expected["observations"], deterministic=True)
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-4)
    model.set_dataset(collect(ReachEnv(), "random", 40) if algorithm is RvSG else DIRECTORY / "dataset")
    model.learn(2, reset_num_timesteps=False)
    assert {int(state["step"]) for state in model.policy.optimizer.state.values()} == {model.num_timesteps} == {302}


@pytest.mark.parametrize("name", ["offline_td3", "td3_bc", "crr", "cql", "iql", "rebrac"])
def test_a_saved_value_based_learner_acts_as_before_and_resumes_training(name):
    expected = json.loads((DIRECTORY / "value-based/actions.json").read_text())[name]
    model = ALGORITHMS[name].load(DIRECTORY / "value-based" / name, dataset=DIRECTORY / "dataset")
    actions, _ = model.predict(expected["observations"], deterministic=True)
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-4)
    model.learn(2, reset_num_timesteps=False)
    optimizers = model.policy.optimizer, model.policy.actor_optimizer
    assert [{int(state["step"]) for state in optimizer.state.values()} for optimizer in optimizers] == [{102}, {51}]


@pytest.mark.parametrize("name", ["return", "pusht"])
def test_saved_atoms_act_as_before_and_resume_training(name):
    expected = json.loads((DIRECTORY / "atoms/actions.json").read_text())[name]
    model, state = AtomsOfBehavior.load(DIRECTORY / "atoms" / name, dataset=DIRECTORY / "atoms/dataset"), None
    for observation, action in zip(expected["observations"], expected["actions"], strict=True):
        predicted, state = model.predict(observation, state, deterministic=True)
        np.testing.assert_allclose(predicted, action, atol=1e-3)
    model.learn(2, reset_num_timesteps=False)
    assert {int(state["step"]) for state in model.policy.optimizer.state.values()} == {52}
    assert model.dataset.metadata["observation_columns"] == {"pusher": [0, 2], "block": [2, 5]}


def test_a_saved_online_model_acts_as_before_and_resumes_training():
    expected = json.loads((DIRECTORY / "online/actions.json").read_text())
    model = SAC.load(DIRECTORY / "online/sac", gym.make("Pendulum-v1"))
    actions, _ = model.predict(expected["observations"], deterministic=True)
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-4)
    assert model.learn(2, reset_num_timesteps=False)._n_updates == 7


def test_a_policy_saved_alone_and_a_regularized_online_model_act_as_before():
    expected = json.loads((DIRECTORY / "held/actions.json").read_text())
    model = SAC.load(DIRECTORY / "held/sac", gym.make("Pendulum-v1"))
    for name, loaded in {"policy": CloningPolicy.load(DIRECTORY / "held/policy.pt"), "sac": model}.items():
        actions, _ = loaded.predict(np.array(expected["observations"]), deterministic=True)
        np.testing.assert_allclose(actions, expected[name], atol=1e-4)
    model.learn(2, reset_num_timesteps=False)
    assert model.policy.hold == 100 and model.actor.features_extractor.n_updates == 32


def test_a_saved_dataset_is_unchanged():
    data, log = load_dataset(DIRECTORY / "dataset"), make_log((5, 5, 2))
    np.testing.assert_array_equal(np.concatenate([episode.observations[:-1] for episode in data]), log["observations"])
    np.testing.assert_allclose(data.actions, log["actions"], atol=1e-6)
    assert data.episode_returns.tolist() == [15, 40, 23] and data[2].infos["row"].tolist() == [10, 11]
    assert data.episode_terminated.tolist() == [True, False, False]
    assert data.episode_partial.tolist() == [False, False, True]
    assert data.final_observation_missing.all() and data.spaces_inferred and data.time_limit == 5
    assert not data.partial


def test_the_journal_of_a_killed_recording_is_unchanged():
    with pytest.warns(UserWarning, match="truncated"):
        data = load_dataset(DIRECTORY / "killed-recording")
    assert data.partial and data.time_limit == 4 and data.action_space == Box(-1, 1, (1,))
    assert data.episode_lengths.tolist() == [4, 2] and data.episode_partial.tolist() == [False, True]
    assert data[1].observations["count"].tolist() == [[2, 0], [2, 1], [2, 2]]
    assert data[1].infos["physics"].tolist() == [[20, 0], [20, 10], [20, 20]]
    assert data[0].actions.ravel().tolist() == [0, 0.25, 0.5, 0.75] and data.episode_returns.tolist() == [4, 2]
    assert data[0].truncations.tolist() == [False, False, False, True] and not data.terminations.any()


@pytest.mark.parametrize("name", ["capped", "stitching"])
def test_a_saved_return_cap_and_landmark_graph_act_as_before(name):
    expected = json.loads((DIRECTORY / "commands/actions.json").read_text())[name]
    actions, _ = RvS.load(DIRECTORY / "commands" / name).predict(expected["observations"], deterministic=True)
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-4)


@pytest.mark.parametrize("name", ["dataset", "cache"])
def test_files_with_checksums_load_and_are_verified(name, tmp_path):
    directory = shutil.copytree(DIRECTORY / "checksums" / name, tmp_path / name)
    data = load_dataset(directory)
    assert data.episode_returns.tolist() == [3, 12] and data[1].infos["row"].tolist() == [2, 3, 4] and data[1].seed == 7
    path = directory / ("data/main_data.hdf5" if name == "dataset" else "2.npy")
    path.write_bytes(path.read_bytes().replace(np.float64([4, 5]).tobytes(), np.float64([4, 6]).tobytes()))
    with pytest.raises(ValueError, match="checksum"):
        load_dataset(directory)


def test_a_cache_equals_its_source():
    cached, source = load_dataset(DIRECTORY / "cache"), load_dataset(DIRECTORY / "dataset")
    np.testing.assert_equal([vars(episode) for episode in cached], [vars(episode) for episode in source])
    assert cached.time_limit == 5 and cached.spaces_inferred and cached.action_space == source.action_space


def test_critics_and_their_optimizer_state_are_stacked():
    expected = json.loads((DIRECTORY / "critics/expected.json").read_text())
    model = ReBRAC.load(DIRECTORY / "critics/rebrac", device="cpu")
    observations = th.tensor(expected["observations"])
    for policy in (model.policy, ActorCriticPolicy.load(DIRECTORY / "critics/policy.pt", "cpu")):
        np.testing.assert_allclose(policy.predict(observations.numpy(), None, None, True)[0], expected["actions"], 1e-4)
        np.testing.assert_allclose(
            policy.q_values(observations, th.ones(4, 1)).detach(), expected["q_values"], atol=1e-5
        )
    states = model.policy.optimizer.state
    assert all(state["exp_avg"].shape == parameter.shape for parameter, state in states.items())
    sums = [
        part.sum().item()
        for parameter, state in states.items()
        for part in (state["exp_avg"] if parameter.ndim == 3 else [state["exp_avg"]])
    ]
    assert sorted(sums) == pytest.approx(sorted(np.ravel(expected["critic_exp_avg_sums"])), abs=1e-6)


def test_an_online_model_keeps_its_offline_critics():
    expected = json.loads((DIRECTORY / "critics/expected.json").read_text())
    model = SAC.load(DIRECTORY / "critics/sac", gym.make("Pendulum-v1"), device="cpu")
    q_values = model.critic(th.tensor(expected["observations"]), th.full((4, 1), 0.5))
    np.testing.assert_allclose(th.stack(q_values).detach().flatten(), np.ravel(expected["online_q_values"]), atol=1e-5)
    update_count = model._n_updates
    assert model.learn(2, reset_num_timesteps=False)._n_updates == update_count + 2


def test_a_discrete_policy_keeps_its_full_softmax():
    model = BC.load(DIRECTORY / "discrete_bc")
    assert type(model.policy.head) is CategoricalHead
    expected = json.loads((DIRECTORY / "critics/expected.json").read_text())["discrete_actions"]
    assert model.predict(make_log()["observations"], deterministic=True)[0].tolist() == expected


@pytest.mark.parametrize("name", ["apt", "diayn", "proto"])
def test_a_pickled_explorer_buffer_samples_and_trains(name):
    buffer = pickle.loads((DIRECTORY / f"explorer-buffers/{name}.pkl").read_bytes())
    weights = th.nn.utils.parameters_to_vector(buffer.reward.parameters()).detach()
    assert buffer.sample(16).rewards.isfinite().all()
    assert not th.equal(weights, th.nn.utils.parameters_to_vector(buffer.reward.parameters()))


@pytest.mark.parametrize("path", ["rvs_r", "commands/stitching", "atoms/pusht", "value-based/cql", "value-based/iql"])
def test_a_migrated_model_saves_in_the_current_format(path, tmp_path):
    algorithm = get_saved_class(read_checkpoint(DIRECTORY / path, {}).algorithm)
    model = algorithm.load(DIRECTORY / path)
    model.save(tmp_path / "model")
    assert have_same_weights(algorithm.load(tmp_path / "model"), model)


@pytest.mark.parametrize(
    ("name", "algorithm", "kwargs", "optimizer_steps"),
    [
        ("extended", WithExpectile, {}, 12),
        ("adafactor", TD3BC, {}, 2),  # factored moments cannot be stacked, so they restart
        ("hook", WithTanh, {"policy_kwargs": {"activation_fn": th.nn.Tanh}}, 12),
    ],
)
def test_a_model_with_custom_classes_acts_as_before_and_resumes_training(name, algorithm, kwargs, optimizer_steps):
    expected = json.loads((DIRECTORY / "subclasses/actions.json").read_text())[name]
    model = algorithm.load(DIRECTORY / "subclasses" / name, dataset=make_log(), **kwargs)
    np.testing.assert_allclose(model.predict(make_log()["observations"], deterministic=True)[0], expected, atol=1e-4)
    assert getattr(model, "expectile", 0.9) == 0.9
    model.learn(2, reset_num_timesteps=False)
    assert {int(state["step"]) for state in model.policy.optimizer.state.values()} == {optimizer_steps}


def test_policy_arguments_that_the_zip_lacks_raise():
    with pytest.raises(ValueError, match=r"WithTanh\._policy_arguments.*policy_kwargs="):
        WithTanh.load(DIRECTORY / "subclasses/hook")
