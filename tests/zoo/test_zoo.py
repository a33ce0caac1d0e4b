"""Integration with the unmodified RL Zoo, run in a subprocess from a directory outside the repository."""

import re
from argparse import Namespace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml
from gymnasium.spaces import Box
from helpers import NoiseEnv, discretize, make_log, run_python

from sb3_rvs import BC, IQL, RvS, collect
from sb3_rvs.algorithms.registry import ALGORITHMS, ALL_ALGORITHMS
from sb3_rvs.zoo import search

CONFIGS = sorted((Path(__file__).parents[2] / "zoo_configs").rglob("*.yml"))


def run_zoo(command, cwd):
    module, *arguments = command.split()
    return run_python("-m", f"rl_zoo3.{module}", *arguments, cwd=cwd)


def make_manager(algo, env_id, log_directory, **kwargs):
    """Create the zoo's ExperimentManager in this process, which is faster than running its command."""
    from rl_zoo3.exp_manager import ExperimentManager

    return ExperimentManager(Namespace(), algo, env_id, str(log_directory), eval_freq=-1, verbose=0, **kwargs)


def make_peg_insertion_stub(**_):
    return NoiseEnv(Box(-1, 1, (43,)), Box(-1, 1, (8,)))


def test_train_enjoy_record_and_resume(tmp_path):
    run_zoo("train --algo rvs_g -n 3000", tmp_path)
    assert RvS.load(tmp_path / "logs/rvs_g/CartPole-v1_1/CartPole-v1.zip").num_timesteps == 3000
    output = run_zoo("enjoy --algo rvs_g -f logs --no-render -n 1000", tmp_path)
    assert float(re.search(r"Mean reward: ([\d.]+)", output)[1]) > 400
    run_zoo("record_video --algo rvs_g -f logs -n 5", tmp_path)
    assert list(tmp_path.rglob("*.mp4"))
    run_zoo("train --algo rvs_g -n 10 -i logs/rvs_g/CartPole-v1_1/CartPole-v1.zip", tmp_path)
    assert RvS.load(tmp_path / "logs/rvs_g/CartPole-v1_2/CartPole-v1.zip")._n_updates == 3010


class OneValidActionEnv(NoiseEnv):
    """Allows one action per step, which the observation does not show."""

    def action_masks(self):
        return np.arange(3) == self.time % 3

    def step(self, action):
        assert action == self.time % 3
        return super().step(action)


@pytest.mark.parametrize("space", [Box(-1, 1, (2,)), gym.spaces.Dict(position=Box(-1, 1, (2,)))])
def test_enjoy_passes_the_masks_of_the_environment(space, tmp_path, monkeypatch, capsys):
    from rl_zoo3.enjoy import enjoy

    env = OneValidActionEnv(space, gym.spaces.Discrete(3))
    monkeypatch.setitem(gym.registry, "Masked-v0", gym.envs.registration.EnvSpec("Masked-v0", lambda: env))
    BC("MlpPolicy", env, collect(env, "random", 10, seed=0)).save(tmp_path / "bc/Masked-v0_1/Masked-v0")
    monkeypatch.setattr(
        "sys.argv", ["enjoy", "-f", str(tmp_path), *["--algo", "bc", "--env", "Masked-v0", "--no-render", "-n", "10"]]
    )
    enjoy()
    assert "2 Episodes" in capsys.readouterr().out


def test_train_on_a_custom_maze_dataset(tmp_path):
    collect("PointMaze_Open-v3", "random", 600, seed=0, path=tmp_path / "custom")
    output = run_zoo(
        "train --algo rvs_g --env PointMaze_Open-v3 -n 4 --eval-freq 4 --eval-episodes 1 --save-freq 2 "
        "-params dataset:'custom' n_envs:2 batch_size:8",
        tmp_path,
    )
    assert "Success rate" in output
    assert sorted(path.name for path in tmp_path.rglob("rl_model*")) == [f"rl_model_{n}_steps.zip" for n in (2, 4)]


def test_train_with_a_custom_config(tmp_path):
    config = {
        "policy": "MlpPolicy",
        "n_timesteps": 5,
        "dataset": "custom",
        "target_return": -77,
        "learning_rate": "lin_0.01",
    }
    (tmp_path / "custom.yml").write_text(yaml.dump({"Pendulum-v1": config}))
    collect("Pendulum-v1", "random", 400, seed=0, path=tmp_path / "custom")
    run_zoo("train --algo rvs_r --env Pendulum-v1 -conf custom.yml", tmp_path)
    model = RvS.load(tmp_path / "logs/rvs_r/Pendulum-v1_1/Pendulum-v1.zip")
    assert model.target_return == -77 and model.lr_schedule(0.5) == pytest.approx(0.005)


def test_optimize_and_reuse_a_trial(tmp_path):
    study = "train --algo bc -n 5 --storage study.log --study-name custom"
    output = run_zoo(f"{study} --optimize --n-trials 2 --no-optim-plots --eval-episodes 1", tmp_path)
    width = int(re.search(r"Trial 1 finished.*?'width': (\d+)", output)[1])
    run_zoo(f"{study} --trial-id 1", tmp_path)
    (saved,) = tmp_path.rglob("CartPole-v1.zip")
    assert BC.load(saved).policy_kwargs["net_arch"] == [width, width]


@pytest.mark.parametrize("trial_id", [0, 1])
def test_trial_id_selects_the_trial_and_params_override_it(trial_id, tmp_path):
    import optuna

    storage = str(tmp_path / "study.log")
    journal = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(storage))
    study = optuna.create_study(storage=journal, study_name="custom")
    for width in (128, 512):
        study.enqueue_trial({"width": width})
        search.sample_hyperparameters("bc", study.ask(), 1, 1, {})
    options = {"storage": storage, "study_name": "custom", "trial_id": trial_id, "hyperparams": {"batch_size": 7}}
    for hyperparameters in make_manager("bc", "CartPole-v1", tmp_path, **options).read_hyperparameters():
        assert hyperparameters["policy_kwargs"]["net_arch"] == [(128, 512)[trial_id]] * 2
        assert hyperparameters["batch_size"] == 7


def test_trial_id_without_a_study_raises(tmp_path):
    with pytest.raises(ValueError, match="--trial-id 0 requires --storage and --study-name"):
        make_manager("bc", "CartPole-v1", tmp_path, trial_id=0).read_hyperparameters()


@pytest.mark.parametrize("convert", [dict, repr], ids=["dict", "string"])
def test_dataset_kwargs_apply_to_training_resuming_and_tuning(convert, tmp_path):
    """The table has no timeouts and no terminal step, so only Pendulum's time limit of 200 steps splits it."""
    rows = np.random.default_rng(0).uniform(-1, 1, (600, 5)) * [1, 1, 1, 1, 0]
    np.savetxt(tmp_path / "log.csv", rows, delimiter=",", header="x,y,speed,torque,fell", comments="")
    columns = {"observations": ["x", "y", "speed"], "actions": "torque", "terminals": "fell"}
    options = convert({"columns": columns, "prefix": 450})
    overrides = {"dataset": str(tmp_path / "log.csv"), "dataset_kwargs": options, "top_fraction": 1}

    def set_up_experiment(**kwargs):
        manager = make_manager("bc", "Pendulum-v1", tmp_path, hyperparams=overrides, **kwargs)
        return manager, manager.setup_experiment()

    _, (model, saved) = set_up_experiment()
    assert saved["dataset"] == overrides["dataset"] and "prefix" in saved["dataset_kwargs"]
    model.save(tmp_path / "model.zip")
    _, (resumed, _) = set_up_experiment(trained_agent=str(tmp_path / "model.zip"))
    tuning, _ = set_up_experiment(optimize_hyperparameters=True)
    trial_model = BC(env="Pendulum-v1", **tuning._hyperparams)
    for candidate in (model, resumed, trial_model):
        assert candidate.dataset.episode_lengths.tolist() == [200, 200]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"dataset": None, "dataset_kwargs": {"prefix": 5}}, "requires a dataset"),
        ({"dataset_kwargs": 5}, "must be a dict"),
        ({"dataset_kwargs": {"prefx": 5}}, "prefx"),
    ],
)
def test_invalid_dataset_kwargs_raise(overrides, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        make_manager("bc", "Pendulum-v1", tmp_path, hyperparams=overrides).setup_experiment()


@pytest.mark.filterwarnings("ignore:.*out of date")
def test_maze_config_sets_the_cells_of_the_evaluation_environment(tmp_path):
    manager = make_manager("rvs_g", "AntMaze_Medium_Diverse_GR-v4", tmp_path)
    _, manager.env_wrapper, _, _ = manager._preprocess_hyperparams(manager.read_hyperparameters()[0])
    env = manager.create_envs(1, eval_env=True)
    find_cell = env.get_attr("maze")[0].cell_xy_to_rowcol
    for observation in (env.reset() for _ in range(10)):
        assert [find_cell(observation[key][0]).tolist() for key in ("achieved_goal", "desired_goal")] == [
            [1, 1],
            [6, 6],
        ]


def test_train_and_enjoy_iql_on_a_control_task(tmp_path):
    collect("sb3_rvs/PointMassMazeTopLeft-v0", "random", 20, seed=0, path=tmp_path / "custom")
    task = "--algo iql --env sb3_rvs/PointMassMazeTopRight-v0"
    run_zoo(f"train {task} -n 4 -params dataset:'custom' beta:7 --eval-freq 4 --eval-episodes 1", tmp_path)
    assert "Mean reward" in run_zoo(f"enjoy {task} -f logs --no-render -n 1000", tmp_path)
    assert IQL.load(next(tmp_path.rglob("*TopRight-v0.zip"))).beta == 7


def test_train_and_enjoy_atoms_on_pusht(tmp_path):
    collect("gym_pusht/PushT-v0", "random", 20, seed=0, path=tmp_path / "custom")
    task = "--algo atoms --env gym_pusht/PushT-v0"
    output = run_zoo(f"train {task} -n 4 -params dataset:'custom' --eval-freq 4 --eval-episodes 1", tmp_path)
    assert "Success rate" in output and "Mean reward" in run_zoo(f"enjoy {task} -f logs --no-render -n 300", tmp_path)


def test_every_algorithm_trains_with_its_default_config(tmp_path):
    """All runs share one process, because importing the zoo takes longer than training."""
    script = """
import runpy, sys
for algo in sys.argv[1:]:
    env = {"gcsl": "sb3_rvs/FourRooms-v0", "bcq": "CartPole-v1"}.get(algo, "Pendulum-v1")
    sys.argv = ["train", "--algo", algo, "--env", env, "-n", "4", "--eval-freq", "4", "--eval-episodes", "1"]
    sys.argv += ["-params", "learning_starts:100", "train_freq:50", "gradient_steps:2"] * (algo == "gcsl")
    runpy.run_module("rl_zoo3.train", run_name="__main__")
"""
    output = run_python("-c", script, *ALL_ALGORITHMS, cwd=tmp_path)
    assert output.count("Eval num_timesteps=4,") == len(ALL_ALGORITHMS) and re.search(r"dataset_steps +\| 150 ", output)
    for algo, algorithm in ALL_ALGORITHMS.items():
        assert algorithm.load(next(tmp_path.glob(f"logs/{algo}/*/*-v?.zip"))).num_timesteps == 4


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_search_space_samples_valid_arguments(algo):
    from optuna import create_study, samplers

    settings = search.sample_hyperparameters(algo, create_study(sampler=samplers.RandomSampler(0)).ask(), 1, 1, {})
    model = ALGORITHMS[algo](
        "MlpPolicy", None, discretize(make_log()) if algo == "bcq" else make_log(), **settings | {"batch_size": 4}
    )
    assert model.learn(2).num_timesteps == 2


def test_startup_hook_imports_no_heavy_modules():
    loaded = run_python("-c", "import sys; print(*sys.modules)").split()
    assert "_sb3_rvs_zoo_hook" in loaded and not {"sb3_rvs", "numpy", "rl_zoo3"} & set(loaded)


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: f"{path.parent.name}/{path.stem}")
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_every_config_trains_on_data_from_its_environment(path, tmp_path, monkeypatch):
    entries = yaml.safe_load(path.read_text())
    for index, (env_id, entry) in enumerate(entries.items()):
        assert env_id == "default" or path.stem == "gcsl" or entry["dataset"]
        if any(entry is earlier for earlier in list(entries.values())[:index]):  # a YAML alias of an earlier entry
            assert env_id in gym.registry
            continue
        if env_id == "default":
            env_id = {"gcsl": "sb3_rvs/Door-v0", "bcq": "Acrobot-v1"}.get(path.stem, "sb3_rvs/WalkerRun-v0")
        if "PegInsertion" in env_id:  # ManiSkill needs Vulkan, so use a stub with the same spaces
            monkeypatch.setattr(gym.registry[env_id], "entry_point", "test_zoo:make_peg_insertion_stub")
        collect(gym.make(env_id, max_episode_steps=3), "random", 6, seed=0, path=tmp_path / str(index))
        overrides = {"dataset": str(tmp_path / str(index)), "batch_size": 4}
        manager = make_manager(path.stem, env_id, tmp_path, hyperparams=overrides, config=str(path))
        model, _ = manager.setup_experiment()
        assert model.learn(2).num_timesteps == 2
