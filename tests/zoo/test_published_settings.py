"""The paper configs and studies have the values of the sources that they name."""

import functools
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch as th
import yaml
from helpers import make_log, make_small_model
from ruamel.yaml import YAML

from sb3_rvs import IQL, load_dataset
from sb3_rvs.buffers.goal import GoalRelabelingBuffer

ROOT = Path(__file__).parents[2]
PAPER_CONFIGS = sorted(f"paper/{path.stem}" for path in ROOT.glob("zoo_configs/paper/*.yml"))
PAPER_STUDIES = sorted(path for path in ROOT.glob("studies/*.yml") if not path.stem.endswith("_small"))
EXORL_POLICY = {"net_arch": [1024, 1024], "architecture": "exorl", "normalize": False}
EXORL_SETTINGS = {"batch_size": 1024, "policy_delay": 1, "reward_scale": 1, "learning_rate": 1e-4}


@functools.cache
def read_config(name):
    """Read a config's entries by environment id, with ``dict(...)`` strings evaluated."""
    entries = yaml.safe_load((ROOT / f"zoo_configs/{name}.yml").read_text())
    return {
        env_id: {key: eval(value) if key.endswith("_kwargs") else value for key, value in entry.items()}
        for env_id, entry in entries.items()
    }


@pytest.mark.parametrize("name", PAPER_CONFIGS)
def test_paper_configs_train_in_float32(name):
    assert all(entry["mixed_precision"] is False for entry in read_config(name).values())


@pytest.mark.parametrize("algo", ["offline_td3", "td3_bc", "crr", "cql"])
def test_exorl_configs_use_the_first_million_steps(algo):
    expected = EXORL_SETTINGS | {"dataset_kwargs": {"prefix": 1_000_000}, "policy_kwargs": EXORL_POLICY}
    assert read_config(f"paper/{algo}")["default"].items() >= expected.items()


@pytest.mark.parametrize("path", PAPER_STUDIES, ids=lambda path: path.stem)
def test_studies_use_the_papers_learners(path):
    for name, settings in YAML(typ="safe", pure=True).load(path)["algorithms"].items():
        policy_kwargs = settings["policy_kwargs"]
        assert settings["mixed_precision"] is False
        if path.stem.startswith("exorl"):
            assert settings.items() >= EXORL_SETTINGS.items() and policy_kwargs == EXORL_POLICY
            assert name != "bc" or (settings["algo"], settings["alpha"]) == ("td3_bc", 0)
        else:
            assert policy_kwargs["min_log_std"] is None
            assert "Claw" not in path.read_text() or policy_kwargs["max_joint_classes"] == 3**9


@pytest.mark.parametrize("name", ["bc", "rvs_g", "rvs_r", "paper/rvs_g", "paper/rvs_r", "paper/iql", "paper/rebrac"])
def test_exactly_the_entries_for_minaris_mazes_use_its_evaluation_cells(name):
    for entry in read_config(name).values():
        is_minari_maze = entry.get("dataset", "").startswith(("D4RL/antmaze", "D4RL/pointmaze"))
        assert (entry.get("env_wrapper") == "sb3_rvs.envs.mazes.EvaluationCells") == is_minari_maze


def test_paper_goal_sampling_has_the_mean_goal_distance_of_the_authors_code():
    """Two uniform indices of 700 steps are 700 / 3 apart on average. A uniform later state is 700 / 4 ahead."""
    _, baseline = runpy.run_path(ROOT / "benchmarks/quality.py")["GOAL_METHODS"]["RvS-G, the paper's head and sampling"]
    kwargs = baseline["replay_buffer_kwargs"]
    assert all(entry["replay_buffer_kwargs"] == kwargs for entry in read_config("paper/rvs_g").values())
    buffer = GoalRelabelingBuffer(load_dataset(make_log((700,))), "cpu", **kwargs)
    steps, goal_rows = buffer.sample_indices(50_000, th.Generator().manual_seed(0))
    assert (goal_rows - steps).double().mean() == pytest.approx(233, abs=4)


@pytest.mark.parametrize(
    ("env_id", "expected"),
    [
        ("Hopper-v5", (0.001, True, "return_range", 0.7, 3)),
        ("HalfCheetah-v5", (0.005, False, 1, 0.7, 3)),
        ("Walker2d-v5", (0.005, False, 1, 0.7, 3)),
        ("AntMaze_UMaze-v4", (0.005, False, 1, 0.9, 10)),
    ],
)
def test_iql_config_matches_corl(env_id, expected):
    entry = {"deterministic_actor": False} | read_config("paper/iql")[env_id]
    assert tuple(entry[key] for key in ("tau", "deterministic_actor", "reward_scale", "expectile", "beta")) == expected


def test_iql_return_range_scale_ignores_partial_episodes_and_is_restored_by_load(tmp_path):
    dataset = load_dataset(make_log((3, 3, 1)))  # the returns are 6, 15 and 7
    dataset.rewards[-1], dataset.episode_partial[-1] = 0, True
    model = make_small_model(IQL, dataset=dataset, reward_scale="return_range").learn(1)
    model.save(tmp_path / "model.zip")
    resumed = IQL.load(tmp_path / "model.zip", dataset=make_log((2, 2)), reward_scale="return_range")
    assert model.reward_scale == resumed.reward_scale == pytest.approx(1000 / 9)


@pytest.mark.parametrize(("reward_scale", "rewards"), [("return_range", np.ones(4)), ("range", np.arange(4.0))])
def test_iql_rejects_an_undefined_reward_scale(reward_scale, rewards):
    with pytest.raises(ValueError, match=f"Cannot use reward_scale='{reward_scale}'"):
        make_small_model(IQL, dataset=make_log((2, 2), rewards=rewards), reward_scale=reward_scale)
