"""Saving and loading."""

import base64
import io
import json
import pickle
import pickletools
import zipfile

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import SMALL_POLICY, NoiseEnv, have_same_weights, make_log, make_small_model, run_python
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.torch_layers import FlattenExtractor

import sb3_rvs
from sb3_rvs import BC, GoalRelabelingBuffer, RvS, RvSG, RvSR, collect
from sb3_rvs.algorithms.registry import ALGORITHMS
from sb3_rvs.algorithms.value import ValueLearner
from sb3_rvs.checkpoints.serialization import REGISTERED_BASES, _iter_subclasses, get_registry_name
from sb3_rvs.policies.cloning import CloningPolicy


class CustomExtractor(FlattenExtractor):
    pass


def replace_entries(path, **entries):
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    files["data"] = json.dumps(json.loads(files["data"]) | entries)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)


@pytest.fixture
def saved(tmp_path):
    make_small_model(RvSR, target_return=12.3).learn(3).save(tmp_path / "model")
    return tmp_path / "model.zip"


def test_a_zip_has_sb3s_layout_and_no_pickle_or_data(tmp_path):
    policy_kwargs = SMALL_POLICY | {"activation_fn": th.nn.Tanh, "optimizer_class": th.optim.AdamW}
    log = make_log([1000] * 100)
    make_small_model(dataset=log, learning_rate=lambda p: p / 1000, policy_kwargs=policy_kwargs).save(
        tmp_path / "model"
    )
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        assert {"data", "policy.pth", "policy.optimizer.pth", "_stable_baselines3_version"} <= {*archive.namelist()}
        assert b":serialized:" not in archive.read("data") and b":missing:" not in archive.read("data")
    assert (tmp_path / "model.zip").stat().st_size < 50_000
    loaded = RvS.load(tmp_path / "model")
    assert loaded.lr_schedule(0.3) == pytest.approx(3e-4) and loaded.policy_kwargs == policy_kwargs


def test_a_zip_acts_alone_in_a_new_process(saved):
    code = "import sys, sb3_rvs; m = sb3_rvs.RvS.load(sys.argv[1]); print(m.target_return, m.predict([1, 2], None, None, 1)[0])"  # noqa: E501
    action, _ = RvSR.load(saved).predict([1, 2], deterministic=True)
    assert run_python("-c", code, saved).strip() == f"12.3 {action}"


@pytest.mark.parametrize("algorithm", [BC, RvSG, RvSR])
@pytest.mark.parametrize("kwargs", [{"learning_rate": 1e-3}, {"seed": None}])
def test_a_resumed_run_equals_an_uninterrupted_one(tmp_path, algorithm, kwargs):
    kwargs = kwargs | {"policy_kwargs": SMALL_POLICY | {"dropout": 0.1}, "validation_fraction": 0.3}
    uninterrupted = make_small_model(algorithm, **kwargs).learn(150, CheckpointCallback(70, tmp_path))
    resumed = algorithm.load(tmp_path / "rl_model_70_steps", dataset=make_log())
    assert have_same_weights(resumed.learn(80, reset_num_timesteps=False), uninterrupted)


def test_loading_changes_settings_but_not_normalizers(saved):
    other = make_log()
    other["observations"] = other["observations"] * 9
    model = RvS.load(saved, dataset=other, learning_rate=0.0, batch_size=8, target_return=12.3).learn(5)
    assert model.batch_size == 8 and have_same_weights(model, RvS.load(saved))
    assert RvS.load(saved, target_return=1).target_return == 1
    with pytest.raises(ValueError, match="bach_size"):
        RvS.load(saved, bach_size=8)
    with pytest.raises(ValueError, match="pass dataset="):
        RvS.load(saved).learn(1)


def test_a_model_trained_without_an_environment_accepts_one_that_fits(saved):
    env = NoiseEnv(spaces.Box(-9, 9, (2,)), spaces.Box(-1, 1, (1,)))
    assert RvS.load(saved, env=env).get_env().num_envs == 1
    with pytest.raises(ValueError, match="observation space"):
        RvS.load(saved, env="Pendulum-v1")


def test_a_goal_function_is_needed_only_to_train(tmp_path):
    kwargs = {"goal_fn": lambda rows: rows[:, 1:]}
    model = make_small_model(RvSG, replay_buffer_kwargs=kwargs, goal=[2.5]).learn(3)
    model.save(tmp_path / "model")
    loaded = RvS.load(tmp_path / "model")
    assert loaded.goal.tolist() == [2.5] and have_same_weights(loaded, model)
    with pytest.raises(ValueError, match="pass replay_buffer_kwargs="):
        RvS.load(tmp_path / "model", dataset=make_log())
    assert RvS.load(tmp_path / "model", dataset=make_log(), replay_buffer_kwargs=kwargs).learn(2).num_timesteps == 2


def test_classes_are_saved_by_name_and_never_imported(tmp_path):
    model = make_small_model(policy_kwargs={"features_extractor_class": CustomExtractor})
    model.save(tmp_path / "model")
    assert type(RvS.load(tmp_path / "model").policy.features_extractor) is CustomExtractor
    replace_entries(tmp_path / "model.zip", policy_kwargs={"activation_fn": {":class:": "builtins.dict"}})
    with pytest.raises(ValueError, match=r"needs builtins\.dict: import that class"):
        RvS.load(tmp_path / "model")


def test_a_pickled_entry_needs_permission(saved):
    payload = base64.b64encode(pickletools.optimize(pickle.dumps({1, 2}))).decode()
    replace_entries(saved, note={":type:": "set", ":serialized:": payload})
    with pytest.raises(ValueError, match=r"\['note'\] are pickled.*allow_pickle=True"):
        RvS.load(saved)
    assert RvS.load(saved, allow_pickle=True).note == {1, 2}


def test_unreadable_zips_raise_with_the_cause(saved, tmp_path):
    for algorithm, message in ((BC, "Open it with RvS.load"), (RvSG, "conditions on returns")):
        with pytest.raises(ValueError, match=message):
            algorithm.load(saved)
    with pytest.raises(FileNotFoundError, match=r"absent\.zip"):
        RvS.load(tmp_path / "absent")
    PPO("MlpPolicy", "CartPole-v1", device="cpu").save(tmp_path / "ppo")
    with pytest.raises(ValueError, match="not saved by sb3_rvs"):
        RvS.load(tmp_path / "ppo")
    replace_entries(saved, sb3_rvs_format_version=99)
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        RvS.load(saved)
    saved.write_bytes(saved.read_bytes()[:3000])
    with pytest.raises(ValueError, match=r"model\.zip: it is truncated"):
        RvS.load(saved)


def test_a_failed_save_keeps_the_old_zip(saved, monkeypatch):
    before = saved.read_bytes()
    monkeypatch.setattr(th, "save", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        make_small_model().save(saved)
    assert saved.read_bytes() == before and [*saved.parent.iterdir()] == [saved]


def test_save_and_load_accept_open_files():
    model, file = make_small_model(), io.BytesIO()
    model.save(file)
    assert have_same_weights(RvS.load(file), model)


def test_the_policy_alone_can_be_saved(tmp_path):
    policy = make_small_model().learn(3).policy
    policy.save(tmp_path / "policy.pt")
    loaded = type(policy).load(tmp_path / "policy.pt")
    np.testing.assert_array_equal(*(p.predict([1, 2], deterministic=True)[0] for p in (loaded, policy)))


def test_dicts_passed_to_load_are_merged(tmp_path):
    model = make_small_model(policy_kwargs=SMALL_POLICY | {"activation_fn": th.nn.Tanh}).learn(9)
    model.save(tmp_path / "model")
    loaded = RvS.load(tmp_path / "model", policy_kwargs={"dropout": 0.1}, learning_rate=None)
    assert loaded.policy.mlp.dropout0.p == 0.1 and loaded.lr_schedule(1) == 3e-3
    np.testing.assert_array_equal(*(m.predict([1, 2], deterministic=True)[0] for m in (loaded, model)))
    with pytest.raises(ValueError, match="keep its horizon"):
        RvS.load(tmp_path / "model", dataset=make_log(), replay_buffer_kwargs={"horizon": 99})


def test_an_inferred_action_range_grows_with_new_data(saved):
    wider = collect(NoiseEnv(spaces.Box(-9, 9, (2,)), spaces.Box(-3, 3, (1,))), "random", 20)
    model = RvS.load(saved, dataset=wider).learn(2)
    assert model.policy.action_space.high == model.action_space.high == 3
    assert model.policy._get_constructor_parameters()["action_space"].high == 3  # what policy.save writes


def test_a_trained_model_can_be_pickled():
    model = make_small_model(policy_kwargs=SMALL_POLICY | {"dropout": 0.1}).learn(3)
    copy = pickle.loads(pickle.dumps(model))
    assert have_same_weights(copy.learn(3), model.learn(3))


def read_data(path):
    return json.loads(zipfile.ZipFile(path).read("data"))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_zip_holds_only_the_declared_config_and_state(name, tmp_path):
    model = make_small_model(ALGORITHMS[name])
    model.note = model._private = 1
    model.save(tmp_path / "model")
    data = read_data(tmp_path / "model.zip")
    assert data.keys() == {"sb3_rvs_format_version", "algorithm", "config", "state"}
    assert data["sb3_rvs_format_version"] == 4 and data["config"]["batch_size"] == 32
    assert not [key for key in (*data["config"], *data["state"]) if key.startswith("_")]
    assert "sb3_rvs." not in json.dumps(data)  # classes have registry names, not module paths


def test_registry_names_are_unique():
    classes = {cls for base in REGISTERED_BASES for cls in _iter_subclasses(base) if cls.__module__[:8] == "sb3_rvs."}
    assert len({get_registry_name(cls) for cls in classes}) == len(classes) > 30


def test_changed_defaults_do_not_change_a_saved_model(tmp_path, monkeypatch):
    model = RvSG("MlpPolicy", None, make_log(), seed=0, learning_rate=1e-3)
    model.save(tmp_path / "model")
    monkeypatch.setitem(CloningPolicy.__init__.__kwdefaults__, "activation_fn", th.nn.Tanh)
    monkeypatch.setattr(GoalRelabelingBuffer.__init__, "__defaults__", ("auto", None, None, None, "future", 1))
    loaded = RvSG.load(tmp_path / "model", dataset=make_log())
    assert (loaded.replay_buffer.sampling, loaded.replay_buffer.n_candidates) == ("pairs", 4)
    assert have_same_weights(loaded.learn(3), model.learn(3))


def test_a_setting_that_cannot_be_stored_raises_unless_it_is_excluded(tmp_path):
    model, path = (
        make_small_model(policy_kwargs=SMALL_POLICY | {"activation_fn": lambda: th.nn.ELU()}),
        tmp_path / "model.zip",
    )
    for save in (model.save, model.policy.save):
        with pytest.raises(ValueError, match=r"Cannot save policy_kwargs.*lambda"):
            save(path)
    assert not path.exists()
    model.save(path, exclude=["policy_kwargs"])
    with pytest.raises(ValueError, match="pass policy_kwargs= to load"):
        RvS.load(path)
    assert have_same_weights(RvS.load(path, policy_kwargs={"activation_fn": th.nn.ELU}), model)


def test_included_attributes_and_those_of_a_subclass_are_restored(tmp_path):
    class Weighted(BC):
        def __init__(self, *args, weight=1.0, **kwargs):
            self._doubled_weight = 2 * weight
            super().__init__(*args, **kwargs)

    model = make_small_model(Weighted, weight=3)
    model.note, model.other = "text", 1
    model.save(tmp_path / "model", include=["note"])
    loaded = Weighted.load(tmp_path / "model")
    assert (loaded._doubled_weight, loaded.note, hasattr(loaded, "other")) == (6, "text", False)


class RequiredWeight(BC):
    def __init__(self, policy, env, weight, **kwargs):
        super().__init__(policy, env, **kwargs)
        self.loss_fn = th.nn.HuberLoss(delta=weight)


def test_load_passes_the_arguments_of_a_subclass_again(tmp_path):
    RequiredWeight("MlpPolicy", None, 7.0, dataset=make_log()).save(tmp_path / "model")
    RequiredWeight.load(tmp_path / "model").save(tmp_path / "again")
    assert RequiredWeight.load(tmp_path / "again").loss_fn.delta == 7
    assert RequiredWeight.load(tmp_path / "again", weight=2).loss_fn.delta == 2


def test_a_learner_without_saved_as_uses_its_class_name(tmp_path):
    class Custom(ValueLearner):
        def _critic_loss(self, batch):
            return self.policy.critic(batch.features, batch.actions).square().mean(), {}

        def _actor_loss(self, batch):
            return self.policy.actor(batch.features).square().mean(), {}

    model = make_small_model(Custom).learn(2)
    model.save(tmp_path / "model")
    assert read_data(tmp_path / "model.zip")["algorithm"] == "Custom"
    assert have_same_weights(Custom.load(tmp_path / "model"), model)


def test_included_attributes_survive_a_second_save_and_cannot_shadow_entries(tmp_path):
    model = make_small_model(BC)
    model.note = model.config = model.n_updates = "text"
    model.save(tmp_path / "model", include=["note", "num_timesteps"])
    BC.load(tmp_path / "model").save(tmp_path / "again")
    assert BC.load(tmp_path / "again").note == "text"
    with pytest.raises(ValueError, match=r"\['config', 'n_updates'\].*Rename"):
        model.save(tmp_path / "model", include=["config", "n_updates"])


@pytest.mark.parametrize("saved_scales", [None, {"mlp": 0.5}])
def test_set_parameters_keeps_the_learning_rate_scales(saved_scales):
    source = make_small_model(BC, policy_kwargs=SMALL_POLICY | {"learning_rate_scales": saved_scales}).learn(3)
    model = make_small_model(BC, policy_kwargs=SMALL_POLICY | {"learning_rate_scales": {"mlp": 0}})
    model.set_parameters(source.get_parameters())
    th.testing.assert_close(model.learn(3).policy.mlp.state_dict(), source.policy.mlp.state_dict(), atol=0, rtol=0)
    assert not have_same_weights(model, source)


def test_optimizer_settings_in_custom_objects_take_effect(tmp_path):
    make_small_model(BC, policy_kwargs={"optimizer_kwargs": {"weight_decay": 0.1}}).save(tmp_path / "model")
    model = BC.load(tmp_path / "model", custom_objects={"policy_kwargs": {"optimizer_kwargs": {"weight_decay": 0}}})
    assert model.policy.optimizer.param_groups[0]["weight_decay"] == 0


def test_the_public_classes_that_policy_kwargs_can_name_are_imported_with_the_policies():
    """Otherwise a new process could not load a zip that names one."""
    modules = {getattr(sb3_rvs, name).__module__ for name in sb3_rvs.__all__}
    expected = {module.rpartition(".")[2] for module in modules if module.startswith("sb3_rvs.policies.")}
    assert expected == set(sb3_rvs.policies.__all__)
