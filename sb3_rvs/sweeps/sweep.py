"""Execution of a study. Each job's result is written to the output directory as soon as the job ends."""

import json
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path

from sb3_rvs import __version__
from sb3_rvs.common.files import compute_fingerprint, write_atomically
from sb3_rvs.data.loading import find_local_path
from sb3_rvs.data.recipes import RECIPES
from sb3_rvs.sweeps.runs import CollectionJob, Run, compute_digest
from sb3_rvs.sweeps.workers import Workers


@dataclass
class Sweep:
    """The runs of a study. Result files are named by a digest of the run, so an edit repeats only the changed runs."""

    runs: list[Run]
    output_directory: Path

    def _get_run_path(self, run: Run, suffix: str) -> Path:
        fields = asdict(run) | {"labels": None}
        if not run.load_kwargs:  # A field that has no effect must not change the file names of stored results.
            del fields["load_kwargs"]
        if run.env:
            del fields["eval_gamma"]
        return self.output_directory / "runs" / f"{run.algo}-{compute_digest(fields)}{suffix}"

    def _get_dataset_path(self, job: CollectionJob) -> Path:
        return self.output_directory.resolve() / "data" / job.name

    def load_results(self) -> tuple[list[tuple[dict[str, str], dict[str, object]]], list[Run]]:
        """Return ``(labels, results)`` of each finished run, and the runs whose result is missing or out of date."""
        get_fingerprint, finished, pending = cache(_fingerprint_source), [], []
        for run in self.runs:
            path = self._get_run_path(run, ".json")
            result = json.loads(path.read_bytes()) if path.exists() else None
            linked_files = result.get("linked_files", {}) if result else {}
            if result and all(
                get_fingerprint(source, *linked_files.get(source, ())) in (saved, None)
                for source, saved in result["sources"].items()
            ):
                finished.append((run.labels, {"seed": run.seed, **result["figures"], "model": f"runs/{path.stem}.zip"}))
            else:
                pending.append(run)
        return finished, pending

    def check_version(self, has_pending_runs: bool) -> str:
        """Return the package version of the results. Raise ``ValueError`` if there would be more than one."""
        paths = self.output_directory.glob("runs/*.json")
        versions = {json.loads(path.read_bytes()).get("version", "unknown") for path in paths}
        if len(versions | ({__version__} if has_pending_runs else set())) > 1:
            raise ValueError(
                f"{self.output_directory} holds results of sb3_rvs version {', '.join(sorted(versions))}, which cannot "
                f"be mixed with those of {__version__}. Pass a new directory as --out, or install the stored version."
            )
        return next(iter(versions), __version__)

    def execute_runs(self, runs: list[Run], workers: Workers) -> Iterator[str]:
        """Collect the missing datasets, then execute ``runs``. Yield a status line for each job that ends."""

        def collect_dataset(job: CollectionJob) -> str:
            workers.call(job).save(self._get_dataset_path(job))
            return "collected"

        def train_policy(run: Run) -> str:
            if not all(self._get_dataset_path(job).exists() for job in run.sources if isinstance(job, CollectionJob)):
                raise ValueError("The collection of this run's dataset failed.")
            before = {source: _fingerprint_source(source) for source in run.sources if isinstance(source, str)}
            paths = [source if isinstance(source, str) else self._get_dataset_path(source) for source in run.sources]
            datasets = [workers.share_dataset(str(path), run.env, run.load_kwargs) for path in paths]
            metrics, archive, files = workers.call(run, *datasets)
            linked_files = {source: x for source, x in zip(run.sources, files, strict=True) if x}
            # A source that the run downloaded had no fingerprint before it, and a table's images were unknown.
            unchanged = [source for source, value in before.items() if value in (None, _fingerprint_source(source))]
            fingerprints = before | {x: _fingerprint_source(x, *linked_files.get(x, ())) for x in unchanged}
            record = {"figures": metrics, "sources": fingerprints, "linked_files": linked_files, "version": __version__}
            result = json.dumps(record).encode()
            for suffix, content in ((".zip", archive), (".json", result)):
                with write_atomically(self._get_run_path(run, suffix)) as temporary_path:
                    temporary_path.write_bytes(content)
            return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items() if name != "reason")

        (directory := self.output_directory / "runs").mkdir(parents=True, exist_ok=True)
        jobs = {source.name: source for run in runs for source in run.sources if isinstance(source, CollectionJob)}
        missing = [job for job in jobs.values() if not self._get_dataset_path(job).exists()]
        yield from workers.map(lambda job: _try_job(collect_dataset, job, directory / f"{job.name}.error"), missing)
        yield from workers.map(lambda run: _try_job(train_policy, run, self._get_run_path(run, ".error")), runs)


def _fingerprint_source(source: str, *linked_files: str) -> str | None:
    """Return a fingerprint of the local files of ``source``, or None if it has none or is a deterministic recipe."""
    path = None if source in RECIPES else find_local_path(source)
    return None if path is None else compute_fingerprint(path, linked_files)


def _try_job[Job](function: Callable[[Job], str], job: Job, error_path: Path) -> str:
    try:
        status = function(job)
        error_path.unlink(missing_ok=True)
    except Exception as error:
        error_path.write_text(traceback.format_exc(), encoding="utf-8")
        cause = getattr(error, "cause", None) or error  # The message of Ray's wrapper exception is a whole traceback.
        status = f"FAILED with {type(cause).__name__}: {' '.join(str(cause).split())} ({error_path})"
    return f"{job}: {status}"
