"""A sweep's output directory holds the results of one package version."""

import json

import pytest
from test_sweeps import InProcessWorkers, write_study

import sb3_rvs
from sb3_rvs.cli.main import main


@pytest.mark.parametrize("stored_version", ["0.0.1", None])
def test_results_of_another_version_are_readable_but_not_extended(stored_version, tmp_path, monkeypatch, capsys):
    def run_sweep(seeds, directory="out"):
        dataset, extra = "collect: random, n_steps: 30", f"eval_episodes: 1\nseeds: {seeds}"
        study = write_study(tmp_path, "policy_kwargs.net_arch: [4]", dataset, extra)
        return main(["sweep", str(study), "--out", str(tmp_path / directory)])

    def read_files():
        return {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}

    monkeypatch.setattr("sb3_rvs.cli.sweep.ProcessWorkers", InProcessWorkers)
    assert run_sweep([0]) == 0
    (result_path,) = tmp_path.glob("out/runs/*.json")
    result = json.loads(result_path.read_bytes())
    assert result.pop("version") == sb3_rvs.__version__
    result_path.write_text(json.dumps(result | ({"version": stored_version} if stored_version else {})))
    expected_files, expected_version = read_files(), stored_version or "unknown"
    capsys.readouterr()

    assert run_sweep([0]) == 0 and f"sb3_rvs version {expected_version}" in capsys.readouterr().out
    assert run_sweep([0, 1]) == 1
    message = capsys.readouterr().err
    assert expected_version in message and "--out" in message and read_files() == expected_files
    assert run_sweep([0, 1], "new") == 0
