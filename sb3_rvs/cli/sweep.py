"""``sb3-rvs sweep``: run a study, and write its report."""

from pathlib import Path

from sb3_rvs.common.extras import import_optional

for module in ("joblib", "matplotlib", "pandas", "ruamel.yaml", "scipy"):
    import_optional(module, "sweep", "A sweep")

from sb3_rvs.sweeps.report import write_report  # noqa: E402
from sb3_rvs.sweeps.study import read_study  # noqa: E402
from sb3_rvs.sweeps.sweep import Sweep  # noqa: E402
from sb3_rvs.sweeps.workers import ProcessWorkers, RayWorkers  # noqa: E402


def run(study: Path, out: Path | None, jobs: int | None, ray: str | None, gpus: float, dry_run: bool) -> None:
    if gpus and not ray:
        raise ValueError("--gpus requires --ray. Without it, all runs share this machine's first GPU.")
    sweep = Sweep(read_study(study), out or Path("runs", study.stem))
    results, pending = sweep.load_results()
    print(f"{len(sweep.runs)} runs, of which {len(pending)} are pending in {sweep.output_directory}", flush=True)
    print(f"The results are from sb3_rvs version {sweep.check_version(bool(pending))}", flush=True)
    if dry_run:
        print(*pending, sep="\n")
        return
    if pending:
        with RayWorkers(ray, jobs, gpus) if ray else ProcessWorkers(jobs) as workers:
            for line in sweep.execute_runs(pending, workers):
                print(line, flush=True)
        results, pending = sweep.load_results()
    if results:
        print("\n" + write_report(results, sweep.output_directory))
    if pending:
        raise ValueError(f"{len(pending)} of {len(sweep.runs)} runs failed. Repeat the command to retry only those.")
