"""``sb3-rvs train``: train AutoLearner on a log, estimate the policy's value, and write a report."""

from pathlib import Path
from typing import Any

from sb3_rvs.algorithms.auto import AutoLearner
from sb3_rvs.cli.report import Estimates, describe_estimate, describe_outcome, render_report
from sb3_rvs.common.checks import check_count
from sb3_rvs.common.files import write_atomically
from sb3_rvs.data.loading import load_dataset
from sb3_rvs.evaluation.offline import Evaluator, evaluate_offline


def run(source: str, output_directory: Path, updates: int, gamma: float, seed: int, **load_kwargs: Any) -> None:
    model_path, report_path = output_directory / "model.zip", output_directory / "report.html"
    if existing := [path for path in (model_path, report_path) if path.exists()]:
        raise ValueError(f"{existing[0]} exists. Remove it, or choose another output directory.")
    check_count(updates, "--updates")
    model = AutoLearner("MlpPolicy", None, load_dataset(source, **load_kwargs), gamma=gamma, seed=seed)
    output_directory.mkdir(parents=True, exist_ok=True)
    print(*model.findings, sep="\n", flush=True)
    model.learn(updates, progress_bar=True).save(model_path)
    print(f"Saved {model_path}. Estimating the policy's value.", flush=True)
    estimates: Estimates | str
    data = (evaluator := Evaluator(model)).data
    if not data.has_rewards:
        estimates = "The data has no rewards."
    elif data.episode_end_unknown.any():
        estimates = "The data does not say how its episodes end. Pass --episode-end."
    else:
        behavior = evaluate_offline("behavior", data, gamma=gamma)
        estimates = Estimates(evaluator.estimate_value(gamma, seed=seed), behavior)
        print(f"Logged behavior: {describe_estimate(behavior)}\nNew policy: {describe_estimate(estimates.policy)}")
    print(*describe_outcome(estimates))
    report = render_report(Path(source).resolve().name, model, evaluator.compute_step_coverage(), estimates)
    with write_atomically(report_path) as temporary_path:
        temporary_path.write_text(report, encoding="utf-8")
    print(f"Saved {report_path}")
