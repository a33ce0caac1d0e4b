"""A run on a table is out of date once one of the table's images changes."""

import os

from PIL import Image
from test_sweeps import InProcessWorkers

from sb3_rvs.sweeps.runs import Run
from sb3_rvs.sweeps.sweep import Sweep


def test_a_changed_image_makes_a_run_pending(tmp_path, monkeypatch):
    monkeypatch.setattr(Run, "_evaluate_model", lambda self, model: {"return": 1.0})
    for row in range(4):
        Image.new("RGB", (36, 36), (row,) * 3).save(tmp_path / f"{row}.png")
    table = tmp_path / "log.csv"
    table.write_text("episode,obs_camera,action,reward\n" + "".join(f"{i},{i}.png,{i % 2},{i}\n" for i in range(4)))
    run = Run({}, None, [str(table)], [1], "bc", {"batch_size": 2}, 0, 1, 1, 0)
    sweep = Sweep([run], tmp_path / "out")
    assert "FAILED" not in "".join(sweep.execute_runs([run], InProcessWorkers(1)))
    assert sweep.load_results()[1] == []
    os.utime(tmp_path / "2.png", ns=(1, 1))
    assert sweep.load_results()[1] == [run]
