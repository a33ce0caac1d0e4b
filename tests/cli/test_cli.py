"""Tests of the sb3-rvs command, and of the modules that importing the package loads."""

import numpy as np
import pytest
from helpers import make_log, run_python

from sb3_rvs import RvS, load_dataset, relabel
from sb3_rvs.cli.main import main, make_parser


@pytest.fixture
def log_path(tmp_path):
    np.savez(tmp_path / "log.npz", **make_log())
    return str(tmp_path / "log.npz")


def test_inspect_prints_summary_and_saves_plot(log_path, tmp_path, capsys):
    assert main(["inspect", log_path, "--plot", str(tmp_path / "plot.png")]) == 0
    output = capsys.readouterr().out
    assert "3 (0 terminated, 3 truncated)" in output and "Return: mean 26.0, median 21.0, from 15.0 to 42.0" in output
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_convert_does_not_overwrite(log_path, tmp_path, capsys):
    assert main(["convert", log_path, str(tmp_path / "out")]) == 0
    assert main(["convert", log_path, str(tmp_path / "out")]) == 1
    assert "already exists" in capsys.readouterr().err
    assert load_dataset(tmp_path / "out").episode_returns.tolist() == [15, 21, 42]


def test_error_is_printed_as_one_line(log_path, capsys):
    assert main(["inspect", log_path, "--env", "Pendulum-v1"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("sb3-rvs inspect: 'observations' does not match")


def test_collect_and_relabel(tmp_path, capsys):
    raw_path, walk_path = str(tmp_path / "raw"), str(tmp_path / "walk")
    assert main(["collect", "sb3_rvs/WalkerStand-v0", "icm", raw_path, "-n", "12", "--seed", "0"]) == 0
    assert main(["relabel", raw_path, "sb3_rvs/WalkerWalk-v0", walk_path]) == 0
    assert capsys.readouterr().err.count("12/12") == 2
    np.testing.assert_array_equal(load_dataset(walk_path).rewards, relabel(raw_path, "sb3_rvs/WalkerWalk-v0").rewards)
    assert main(["relabel", raw_path, "sb3_rvs/CheetahRun-v0", str(tmp_path / "run")]) == 1
    assert "of the walker domain" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_export_arguments_are_parsed():
    arguments = make_parser().parse_args(["export", "rvs.zip", "rvs.onnx", "--import", "mine", "mine.nets"])
    assert (arguments.model.name, arguments.target.name) == ("rvs.zip", "rvs.onnx")
    assert arguments.modules == ["mine", "mine.nets"]


def test_demo_saves_model_and_plot(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path), "--data-steps", "900", "--updates", "5", "--episodes", "1"]) == 0
    output = capsys.readouterr().out
    assert "Success before training" in output and "Success after training" in output
    assert RvS.load(tmp_path / "rvs_g.zip").num_timesteps == 5 and (tmp_path / "paths.png").exists()


@pytest.mark.parametrize(
    ("code", "forbidden_modules"),
    [
        ("from sb3_rvs.cli.main import make_parser; make_parser().format_help()", {"torch"}),
        ("from sb3_rvs import *", {"mujoco", "gymnasium_robotics", "dm_control", "rl_zoo3"}),
    ],
)
def test_import_does_not_load_heavy_modules(code, forbidden_modules):
    assert not forbidden_modules & set(run_python("-c", f"{code}; import sys; print(*sys.modules)").split())
