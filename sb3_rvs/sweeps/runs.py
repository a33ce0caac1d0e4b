"""The two job types of a sweep. Each job returns all of its outputs, so workers need no shared file system."""

import hashlib
import io
import json
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import LinearSchedule

from sb3_rvs.algorithms.registry import ALL_ALGORITHMS
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.loading import load_dataset
from sb3_rvs.data.transforms.mixing import mix
from sb3_rvs.data.transforms.relabeling import relabel_for_task
from sb3_rvs.envs.evaluation import run_episodes
from sb3_rvs.evaluation.offline import evaluate_offline
from sb3_rvs.exploration.collect import collect
from sb3_rvs.training.model import OfflineModel

type Metrics = dict[str, Any]


def compute_digest(fields: object) -> str:
    return hashlib.sha256(json.dumps([fields], sort_keys=True, default=str).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class CollectionJob:
    """A job that collects a dataset once for all runs that use it. The field names are part of its digest."""

    env: str
    explorer: str
    n_steps: int
    settings: dict[str, Any]

    @cached_property
    def name(self) -> str:
        return f"{self.explorer}-{compute_digest(asdict(self))}"

    def __str__(self) -> str:
        return f"{self.n_steps} steps of {self.explorer} in {self.env}"

    def __call__(self) -> OfflineDataset:
        th.set_num_threads(1)
        return collect(self.env, self.explorer, self.n_steps, **{"seed": 0, **self.settings})


@dataclass(frozen=True)
class Run:
    """A job that trains and evaluates one policy. The field names are part of its digest.

    :param labels: Values that identify the run in the report. Only the other fields affect its result.
    :param env: None evaluates the policy on its dataset, with the discount factor ``eval_gamma``.
    """

    labels: dict[str, str]
    env: str | None
    sources: list[str | CollectionJob]
    shares: list[float]
    algo: str
    settings: dict[str, Any]
    seed: int
    n_timesteps: int
    eval_episodes: int
    eval_seed: int
    n_episodes: int | None = None
    prefix: int | None = None
    suffix: int | None = None
    load_kwargs: dict[str, Any] = field(default_factory=dict)
    eval_gamma: float = 0.99

    def __str__(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in (self.labels | {"seed": self.seed}).items())

    def __call__(self, *sources: str | OfflineDataset) -> tuple[Metrics, bytes, list[Sequence[str]]]:
        """Train on ``sources``. Return the final model's metrics, its zip, and each source's ``linked_files``."""
        th.set_num_threads(1)  # The result must not depend on the number of parallel jobs.
        settings = dict(self.settings)
        if isinstance(rate := settings.get("learning_rate"), str):  # RL Zoo's notation for a linear schedule
            settings["learning_rate"] = LinearSchedule(float(rate.removeprefix("lin_")), 0.0, 1.0)
        dataset, linked_files = self._build_dataset(sources)
        # This comes first, so that data that cannot be evaluated raises before training.
        behavior = {} if self.env else {"behavior": evaluate_offline("behavior", dataset, gamma=self.eval_gamma).value}
        start = time.perf_counter()
        model = ALL_ALGORITHMS[self.algo]("MlpPolicy", self.env, dataset, seed=self.seed, **settings)
        model.learn(self.n_timesteps, log_interval=None).save(archive := io.BytesIO())
        seconds = time.perf_counter() - start
        metrics = self._evaluate_model(model) | behavior | {"seconds": round(seconds, 2)}
        return metrics, archive.getvalue(), linked_files

    def _evaluate_model(self, model: OfflineModel) -> Metrics:
        if self.env is None:
            estimate = evaluate_offline(model, gamma=self.eval_gamma, seed=self.eval_seed)
            values = {name: getattr(estimate, name) for name in ("value", "low", "high") if estimate.is_reliable}
            return values | {"reliable": int(estimate.is_reliable), "reason": estimate.reason}
        returns, successes = run_episodes(model, self.env, self.eval_episodes, self.eval_seed)
        return {"return": float(np.mean(returns))} | ({"success": float(np.mean(successes))} if successes else {})

    def _build_dataset(self, sources: Sequence[str | OfflineDataset]) -> tuple[OfflineDataset, list[Sequence[str]]]:
        # On a cluster, the driver has already loaded each source with load_kwargs.
        parts = [
            source if isinstance(source, OfflineDataset) else load_dataset(source, self.env, **self.load_kwargs)
            for source in sources
        ]
        linked_files = [part.linked_files for part in parts]
        parts = [part.prefix(self.prefix) if self.prefix else part for part in parts]
        parts = [part.suffix(self.suffix) if self.suffix else part for part in parts]
        if len(parts) == 1 and not self.n_episodes:
            return parts[0], linked_files
        parts = [relabel_for_task(part, self.env) for part in parts]
        return mix(parts, self.shares, self.n_episodes, self.seed), linked_files
