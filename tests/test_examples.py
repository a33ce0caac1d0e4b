"""Smoke tests of the scripts in examples/, with minimal step counts."""

import runpy
from pathlib import Path

from camera_files import FRONT, write_camera_lerobot
from helpers import run_python
from PIL import Image

from sb3_rvs import collect

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_train_with_callbacks_then_load_and_act(tmp_path):
    assert "Eval num_timesteps=10," in run_python(EXAMPLES / "train_with_callbacks.py", "--steps", 10, cwd=tmp_path)
    assert "Conditioned on returns, the action" in run_python(EXAMPLES / "load_and_act.py", cwd=tmp_path)


def test_train_with_zoo(tmp_path):
    assert "Mean reward" in run_python(EXAMPLES / "train_with_zoo.py", "-n", 10, cwd=tmp_path)


def test_explore_relabel_learn(tmp_path):
    output = run_python(EXAMPLES / "explore_relabel_learn.py", "--data-steps", 40, "--updates", 4, cwd=tmp_path)
    assert output.count("mean return") == 2


def test_lerobot_to_onnx(tmp_path, monkeypatch, capsys, cached_onnx_registry):
    path = write_camera_lerobot(tmp_path / "data", [4, 3], cameras=[FRONT])
    options = ["--updates", "2", "--batch-size", "2", "--image-size", "36", "48", "--out", str(tmp_path / "out")]
    monkeypatch.setattr("sys.argv", ["lerobot_to_onnx.py", str(path), *options])
    runpy.run_path(str(EXAMPLES / "lerobot_to_onnx.py"))
    assert f"Input {FRONT}: tensor(uint8)" in capsys.readouterr().out
    assert {file.name for file in (tmp_path / "out").iterdir()} == {"model.zip", "policy.onnx"}


def test_atoms_on_pusht(tmp_path):
    collect("gym_pusht/PushT-v0", "random", 40, seed=0, path=tmp_path / "data")
    assert "Success in 1" in run_python(
        EXAMPLES / "atoms_on_pusht.py", "data", "--updates", 4, "--episodes", 1, cwd=tmp_path
    )
    with (
        Image.open(tmp_path / "runs/pusht/rollout.gif") as rollout,
        Image.open(tmp_path / "runs/pusht/atoms.png") as atoms,
    ):
        assert rollout.n_frames > 1 and atoms.width > atoms.height
