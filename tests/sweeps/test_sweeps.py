"""Tests of sb3-rvs sweep: study files, resuming, failures, the report and Ray."""

import csv
import dataclasses
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import psutil
import pytest
from helpers import run_python
from matplotlib.figure import Figure
from PIL import Image

from sb3_rvs import BC, RvSR, collect
from sb3_rvs.cli.main import main
from sb3_rvs.envs.lookup import import_robotics
from sb3_rvs.exploration.rewards import REWARDS
from sb3_rvs.sweeps.report import write_report
from sb3_rvs.sweeps.runs import CollectionJob, compute_digest
from sb3_rvs.sweeps.study import read_study
from sb3_rvs.sweeps.sweep import Sweep
from sb3_rvs.sweeps.workers import ProcessWorkers, Workers

STUDIES = sorted((Path(__file__).parents[2] / "studies").glob("*.yml"))
STUDY = """
n_timesteps: 3
seeds: [0, 1]
eval_episodes: 1
algorithms:
  bc:
  Best half: {algo: bc, top_fraction: 0.5, learning_rate: 1e-4, policy_kwargs: {dropout: 0.1}}
datasets:
  - {env: CartPole-v1, source: log}
  - {env: CartPole-v1, collect: random, n_steps: 200, prefix: 150}
settings:
  policy_kwargs.net_arch: [[4], [8, 8]]
"""


class InProcessWorkers(Workers):
    """Executes jobs in this process, and counts them."""

    call_count = 0

    def __init__(self, _):
        super().__init__(1)

    def call(self, function, *arguments):
        InProcessWorkers.call_count += 1
        return function(*arguments)

    def __exit__(self, *exc_info):
        pass


@pytest.fixture
def study(tmp_path):
    collect("CartPole-v1", "random", 100, seed=0, path=tmp_path / "log")
    (tmp_path / "study.yml").write_text(STUDY)
    return tmp_path / "study.yml"


@pytest.fixture
def run_sweep(study, monkeypatch):
    """Return a function that runs the sweep in this process, and returns the exit status and the number of jobs."""
    monkeypatch.setattr("sb3_rvs.cli.sweep.ProcessWorkers", InProcessWorkers)

    def run_command(*options):
        InProcessWorkers.call_count = 0
        return main(["sweep", str(study), "--out", str(study.parent / "out"), *options]), InProcessWorkers.call_count

    return run_command


def test_study_expands_to_cartesian_product(study):
    runs = read_study(study)
    assert len(runs) == 16 and runs[0].sources == [str(study.parent / "log")]
    assert runs[-1].sources == [CollectionJob("CartPole-v1", "random", 200, {})] and runs[-1].prefix == 150
    policy_kwargs = {"dropout": 0.1, "net_arch": [8, 8]}
    assert runs[-1].settings == {"top_fraction": 0.5, "learning_rate": 1e-4, "policy_kwargs": policy_kwargs}
    assert runs[0].settings == {"policy_kwargs": {"net_arch": [4]}}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_study_parses_with_windows_encodings(study, encoding):
    expected = read_study(study)
    study.write_text(STUDY, encoding, newline="\r\n")
    assert read_study(study) == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds:", "seed:", "unknown key 'seed'"),
        ("[0, 1]", "[1, 1]", "each seed and each value once"),
        ("[0, 1]", "[]", "seeds is an empty list"),
        ("n_timesteps: 3", "", "requires the key 'n_timesteps'"),
        ("eval_episodes", "n_timesteps", "duplicate key"),
        ("  bc:", "  ppo:", "Unknown algorithm 'ppo'"),
        ("top_fraction", "gamma", "bc has no setting 'gamma'"),
        ("source: log", "source: log, n_steps: 5", "requires 'collect'"),
        ("env: CartPole-v1, collect", "collect", "'collect' requires 'env'"),
        ("eval_episodes: 1", "eval_gamma: 2", "eval_gamma must"),
        (", source: log", "", "either 'source' or 'collect'"),
        ("source: log", "source: log, load_kwargs: discrete", "load_kwargs must be a mapping"),
        ("source: log", "source: log, load_kwargs: {env: x}", "load_kwargs cannot set 'env'"),
        ("prefix: 150", "load_kwargs: {}", "requires 'source'"),
        ("[[4], [8, 8]]", "4", "must be a list"),
        ("[0, 1]", "!!python/object/apply:os.getpid []", "could not determine a constructor"),
    ],
)
def test_invalid_study_error_names_cause(study, old, new, message, capsys):
    study.write_text(STUDY.replace(old, new))
    assert main(["sweep", str(study), "--dry-run"]) == 1 and message in capsys.readouterr().err


def write_study(directory, algorithm="", dataset="source: log", extra=""):
    path = directory / "study.yml"
    path.write_text(
        f"n_timesteps: 1\nalgorithms:\n  bc: {{{algorithm}}}\ndatasets: [{{env: CartPole-v1, {dataset}}}]\n{extra}"
    )
    return path


HUNDRED_VALUES = str(list(range(1, 101)))
ALIASES = ", ".join(f"&k{i + 1} [*k{i}, *k{i}, *k{i}]" for i in range(25))
MERGES = ", ".join(f"&k{i + 1} {{<<: [{f'*k{i}, ' * 10}]}}" for i in range(12))
OVERSIZED_STUDIES = {
    "file_size": ({"extra": "#" * 140_000}, "larger than 128 KiB"),
    "nesting": ({"extra": "seeds: " + "[" * 40 + "]" * 40}, "more than 32 levels"),
    "recursion_limit": ({"extra": "seeds:\n" + "- " * 5000}, "more than 32 levels"),
    "dotted_key": ({"algorithm": "policy_kwargs" + ".a" * 40 + ": 1"}, "more than 32 levels"),
    "cycle": ({"extra": "seeds: &k [*k]"}, "more than 32 levels"),
    "aliases": ({"extra": f"seeds: [&k0 [0], {ALIASES}]"}, "more than 100,000 values"),
    "merge_keys": ({"extra": f"seeds: [&k0 {{a: 1}}, {MERGES}]"}, "more than 100,000 values"),
    "settings_grid": ({"extra": f"settings: {{a: &k {HUNDRED_VALUES}, b: *k, c: *k, d: *k, e: *k}}"}, "100,000 runs"),
    "dataset_grid": ({"dataset": f"collect: a, n_steps: &k {HUNDRED_VALUES}, prefix: *k, suffix: *k"}, "100,000 runs"),
    "runs_times_settings": (
        {
            "algorithm": f"policy_kwargs.a: [&k {HUNDRED_VALUES}{', *k' * 10}]",
            "extra": "seeds: *k\nsettings: {batch_size: *k}",
        },
        r"10,000 runs in total\) expands to more than 1,000 values",
    ),
}


@pytest.mark.parametrize("case", OVERSIZED_STUDIES)
def test_oversized_study_raises(case, tmp_path):
    parts, message = OVERSIZED_STUDIES[case]
    with pytest.raises(ValueError, match=message):
        read_study(write_study(tmp_path, **parts))


@pytest.mark.parametrize(
    ("text", "expected"),
    [("off", False), ("No", False), ("ON", True), ("yes", True), ("false", False), ("'off'", "off"), ("1e-3", 1e-3)],
)
def test_study_parses_boolean_words(text, expected, tmp_path):
    dataset = f"collect: random, n_steps: 1, collect_kwargs: {{paper_settings: {text}}}"
    path = write_study(tmp_path, f"policy_kwargs.normalize: {text}", dataset, f"settings: {{cuda_graph: [{text}]}}")
    (run,) = read_study(path)
    assert run.settings == {"policy_kwargs": {"normalize": expected}, "cuda_graph": expected}
    assert run.sources[0].settings == {"paper_settings": expected}


def test_boolean_words_remain_strings_in_names(tmp_path):
    dataset = "source: no, load_kwargs: {columns: {actions: [on]}, discrete: no}"
    path = write_study(tmp_path, "algo: bc", dataset)
    path.write_text(path.read_text().replace("bc:", "off:"))
    (run,) = read_study(path)
    assert run.labels["algorithm"] == "off" and run.sources == ["no"]
    assert run.load_kwargs == {"columns": {"actions": ["on"]}, "discrete": False}


def write_table(directory, *action_columns):
    """Write a CartPole log whose columns load_dataset cannot infer. Return a dataset entry per action column."""
    rows = [f"{i / 10},0,0,0,0,1,1,{int(i % 5 == 4)}" for i in range(10)]
    (directory / "log.csv").write_text("\n".join(["p,q,u,v,left,right,reward,terminated", *rows]))
    choices = (f"{{columns: {{observations: [p, q, u, v], actions: {name}}}}}" for name in action_columns)
    return f"source: log.csv, load_kwargs: [{', '.join(choices)}]"


def test_load_kwargs_are_passed_to_load_dataset(study, run_sweep):
    write_study(
        study.parent, "policy_kwargs.net_arch: [4]", write_table(study.parent, "left", "right"), "eval_episodes: 1"
    )
    assert [set(run._build_dataset(run.sources)[0].actions.tolist()) for run in read_study(study)] == [{0}, {1}]
    assert run_sweep() == (0, 2)
    runs = pd.read_csv(study.parent / "out/runs.csv")
    assert runs.model.nunique() == runs.load_kwargs.nunique() == 2


def test_dataset_without_env_is_evaluated_offline(study, run_sweep):
    rows = (f"{i // 2},0,{i % 2},{i % 2 * 4}" for i in range(80))  # two steps per episode, which pay 0 and 4
    (study.parent / "log.csv").write_text("\n".join(["episode,obs,action,reward", *rows]))
    algorithms = "{rvs_r: {policy_kwargs.net_arch: [4]}}"
    study.write_text(f"{{n_timesteps: 1, eval_gamma: 0.5, algorithms: {algorithms}, datasets: {{source: log.csv}}}}")
    assert run_sweep() == (0, 1) and run_sweep() == (0, 0)
    (row,) = pd.read_csv(study.parent / "out/summary.csv").itertuples()
    action = RvSR.load(next(study.parent.glob("out/runs/*.zip"))).predict([0], deterministic=True)[0]
    assert (row.value, row.behavior, row.reliable) == pytest.approx((6 * action, 2, 1), abs=1e-4)
    assert row.low <= row.value <= row.high and (study.parent / "out/value.png").exists()

    (study.parent / "log.csv").write_text("episode,obs,action,reward\n0,0,0,0\n" + "0,0,1,4\n" * 30)
    study.write_text(study.read_text().replace("log.csv", "log.csv, load_kwargs: {episode_end: truncated}"))
    assert run_sweep() == (0, 1)
    runs = pd.read_csv(study.parent / "out/runs.csv")
    assert "value" not in runs and runs.reliable[0] == 0 and "1 episode" in runs.reason[0]


def test_run_without_load_kwargs_keeps_its_file_name(tmp_path):
    (run,) = read_study(write_study(tmp_path))
    fields = {"labels": None, "env": "CartPole-v1", "sources": ["log"], "shares": [1], "algo": "bc", "settings": {}}
    fields |= {"seed": 0, "n_timesteps": 1, "eval_episodes": 10, "eval_seed": 5000}
    fields |= dict.fromkeys(("n_episodes", "prefix", "suffix"))
    assert Sweep([run], tmp_path)._get_run_path(run, "").name == f"bc-{compute_digest(fields)}"


def test_only_changed_or_failed_runs_are_repeated(study, run_sweep, capsys):
    output_directory = study.parent / "out"
    assert run_sweep("--dry-run") == (0, 0) and not output_directory.exists()
    assert run_sweep() == (0, 17) and run_sweep() == (0, 0)
    runs = pd.read_csv(output_directory / "runs.csv")
    assert len(runs) == 16 and BC.load(output_directory / runs.model[15]).top_fraction == 0.5

    study.write_text(STUDY.replace("Best half", "Renamed").replace("[[4], ", "[[0], [4], "))
    assert run_sweep() == (1, 8) and run_sweep() == (1, 8)
    captured = capsys.readouterr()
    assert "8 of 24 runs failed" in captured.err and "FAILED with ValueError: Each width" in captured.out
    assert (
        len(pd.read_csv(output_directory / "runs.csv")) == 16
        and "Renamed" in (output_directory / "summary.md").read_text()
    )

    study.write_text(STUDY)
    os.utime(study.parent / "log/data/main_data.hdf5", ns=(1, 1))
    assert run_sweep() == (0, 8)


def test_mixed_dataset_has_requested_fractions_and_task_rewards():
    runs = read_study(STUDIES[0].with_name("exorl_mixing_small.yml"))
    (run,) = (r for r in runs if r.shares == [75, 25] and r.seed == 100 and "Walk-" in r.env)
    parts = [collect("sb3_rvs/WalkerStand-v0", "random", 1, seed=seed) for seed in (0, 1)]
    data, _ = run._build_dataset([part.join(*[part] * 40) for part in parts])
    walk_rewards = [collect(run.env, "random", 1, seed=seed).rewards[0] for seed in (0, 1)]
    np.testing.assert_allclose(data.rewards, np.repeat(walk_rewards, [30, 10]))


def test_report_confidence_intervals(tmp_path):
    labels = [{"env": "E", "algorithm": name} for name in ("=1+1", "=1+1", "=1+1", "b")]
    text = write_report([(row, {"return": value}) for row, value in zip(labels, (1, 2, 6, 7), strict=True)], tmp_path)
    assert "| =1+1 | 3 | 3 ± 6.57 |\n| b | 1 | 7 |" in text  # 4.303 * sqrt(7) / sqrt(3)
    assert "E,'=1+1,3,3.0,6.57" in (tmp_path / "summary.csv").read_text()
    with Image.open(tmp_path / "return.png") as plot:
        assert plot.size == (500, 400)


def test_plot_labels_are_not_parsed_as_math(tmp_path, monkeypatch):
    figures, save_figure = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *args, **kw: (figures.append(args[0]), save_figure(*args, **kw)))
    names = ["_baseline", "$a_$"]  # the second is invalid mathtext
    labels = [{"env": "$e_$", "algorithm": name, "$x_$": x, "$z_$": x} for name in names for x in ("$1_$", "$2_$")]
    write_report([(row, {"return": 1.0}) for row in labels], tmp_path)
    legend = [text.get_text() for text in figures[0].axes[0].get_legend().get_texts()]
    assert legend == [f"{name}, {x}" for name in names for x in ("$1_$", "$2_$")]


def test_table_labels_are_escaped(tmp_path, monkeypatch):
    monkeypatch.setattr(Figure, "savefig", lambda _, path, **kwargs: path.touch())
    markdown_cells = {
        "rvs_r [8, 8]": "rvs_r [8, 8]",
        "_a_ *b* `c` ~d~ $e$": r"\_a\_ \*b\* \`c\` \~d\~ \$e\$",
        "<b>&amp;[a](b)": r"\<b\>\&amp;[a]\(b)",
        "a\\|b\nc": r"a\\\|b<br>c",
        "-1e-3": "-1e-3",
    }
    formulas = ["-1-1", "-e1", " =A1", "@a", "+a"]
    results = [({"env": "E", "algorithm": name, "=x": "1"}, {"return": 1.0}) for name in [*markdown_cells, *formulas]]
    lines = write_report(results, tmp_path).splitlines()
    assert lines[2:] == [f"| {cell} | 1 | 1 |" for cell in [*markdown_cells.values(), *formulas]]
    for name in ("runs.csv", "summary.csv"):
        header, *rows = csv.reader((tmp_path / name).read_text().splitlines(keepends=True))
        assert header[2] == "'=x" and [row[1] for row in rows] == [*markdown_cells, *(f"'{f}" for f in formulas)]


BUSY_WORKER_SCRIPT = """
import time
from sb3_rvs.sweeps.workers import ProcessWorkers
ProcessWorkers(1).call(lambda: (print("busy", flush=True), time.sleep(600)))
"""


@pytest.mark.parametrize("method", ["terminate", "kill"])
def test_workers_exit_with_their_parent(method):
    with psutil.Popen(
        [sys.executable, "-c", BUSY_WORKER_SCRIPT], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as parent:
        assert parent.stdout.readline().strip() == b"busy"
        children = parent.children(recursive=True)
        getattr(parent, method)()
        try:
            parent.communicate(timeout=60)  # returns when every process that inherited stdout has exited
        finally:
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()


def test_worker_crash_fails_only_its_own_job():
    def try_job(job):
        try:
            return str(workers.call(*job))
        except Exception as error:
            return type(error).__name__

    with ProcessWorkers(2) as workers:
        outcomes = sorted(workers.map(try_job, [(time.sleep, 1), (os._exit, 1), (abs, -3), (int, "x")]))
    assert outcomes == ["3", "None", "TerminatedWorkerError", "ValueError"]


def test_interrupted_sweep_keeps_finished_runs(study, run_sweep):
    study.write_text(STUDY.replace("n_timesteps: 3", "n_timesteps: 100").replace("[[4], [8, 8]]", "[[4]]"))
    # A background job inherits an ignored SIGINT, so the subprocess restores the default handler.
    enable_sigint = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [sys.executable, "-c", f"{enable_sigint}; from sb3_rvs.cli.main import main; exit(main())"]
    options = ["sweep", study, "--out", study.parent / "out", "-j", "1"]
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if ": return" in line)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    n_finished = len(list(study.parent.glob("out/runs/*.json")))
    assert 0 < n_finished < 8 and run_sweep() == (0, 8 - n_finished)


TWO_NODE_SCRIPT = """
import sys, ray
from ray.cluster_utils import Cluster
from sb3_rvs.cli.main import main

# The head node has no CPUs, so every job must run on the other node.
cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False, "object_store_memory": 10**8})
cluster.add_node(num_cpus=1, object_store_memory=10**8)
assert cluster.address.startswith("127.0.0.1:")
status = main(["sweep", sys.argv[1], "--out", sys.argv[2], "--ray", cluster.address])
cluster.shutdown()
print("status", status)
"""


def test_ray_results_match_local_results(study, run_sweep, monkeypatch):
    pytest.importorskip("ray")
    table_study = STUDY.replace("source: log", write_table(study.parent, "left"))
    study.write_text(table_study.replace("[0, 1]", "0").replace("[8, 8]", "[0]"))
    assert run_sweep()[0] == 1
    # Without this file, Ray's head node queries cloud metadata services, even with usage reports disabled.
    (study.parent / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    ray_environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "HOME": str(study.parent),
    }
    ray_environment["RAY_USAGE_STATS_REPORT_URL"] = "nowhere"  # Otherwise Ray reports that reports are disabled.
    for name, value in ray_environment.items():
        monkeypatch.setenv(name, value)
    output = run_python("-c", TWO_NODE_SCRIPT, study, study.parent / "ray")
    assert "status 1" in output and output.count("FAILED with ValueError: Each width") == 4
    local_runs, ray_runs = (pd.read_csv(study.parent / name / "runs.csv") for name in ("out", "ray"))
    assert len(local_runs) == 4 and local_runs.drop(columns="seconds").equals(ray_runs.drop(columns="seconds"))


@pytest.mark.parametrize("path", STUDIES, ids=lambda path: path.stem)
def test_each_algorithm_of_paper_studies_trains(path):
    import_robotics()
    runs = read_study(path)
    explorers = {source.explorer for run in runs for source in run.sources if isinstance(source, CollectionJob)}
    assert explorers <= {"random", "supervised", "semi-supervised", *REWARDS}
    assert all(run.env in gym.registry for run in runs)
    for run in {run.algo: run for run in runs if "Kitchen" not in run.env}.values():
        overrides = {"batch_size": 2, "policy_kwargs": run.settings.get("policy_kwargs", {}) | {"net_arch": [8, 8]}}
        fields = {"n_timesteps": 1, "n_episodes": None, "eval_episodes": 1, "settings": run.settings | overrides}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gym.registry[run.env], "max_episode_steps", 3)
            metrics, *_ = dataclasses.replace(run, **fields)(*[collect(run.env, "random", 6)] * len(run.sources))
        assert np.isfinite(metrics["return"])
