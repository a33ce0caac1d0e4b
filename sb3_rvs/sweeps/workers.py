"""Backends that execute a sweep's jobs in local processes or on a Ray cluster. One thread waits for each job."""

import functools
import json
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress

import joblib
import psutil
from joblib.externals import loky

from sb3_rvs.common.checks import check_count
from sb3_rvs.common.extras import import_optional
from sb3_rvs.data.loading import load_dataset

PARENT_POLL_SECONDS = 0.2


class Workers(AbstractContextManager, ABC):
    """Executes functions in worker processes, at most ``n_jobs`` at a time."""

    def __init__(self, n_jobs: int) -> None:
        self.n_jobs = check_count(n_jobs, "--jobs")

    @abstractmethod
    def call[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Return the result of ``function`` in a worker. Raise if it raises or crashes; other calls are unaffected."""

    def share_dataset(self, source: str, env: str | None, load_kwargs: dict[str, object]) -> object:
        """Return the argument for :meth:`call` through which a worker receives the dataset ``source``."""
        return source

    def map[T](self, function: Callable[[T], str], items: Iterable[T]) -> Iterator[str]:
        """Apply ``function`` to ``items`` in ``n_jobs`` threads, and yield the results in order of completion."""
        parallel = joblib.Parallel(self.n_jobs, "threading", return_as="generator_unordered", pre_dispatch="n_jobs")
        return parallel(map(joblib.delayed(function), items))


class ProcessWorkers(Workers):
    """One local worker process per thread. In a shared process pool, a crash would abort every running job."""

    def __init__(self, n_jobs: int | None) -> None:
        super().__init__(joblib.cpu_count() if n_jobs is None else n_jobs)
        self._pools: dict[int, loky.ProcessPoolExecutor] = {}

    def call[T](self, function: Callable[..., T], *arguments: object) -> T:
        if (thread := threading.get_ident()) not in self._pools:
            self._pools[thread] = loky.ProcessPoolExecutor(
                1, initializer=_start_parent_watchdog, initargs=(os.getpid(),), env={"OMP_NUM_THREADS": "1"}
            )
        try:
            return self._pools[thread].submit(function, *arguments).result()
        except loky.BrokenProcessPool:
            del self._pools[thread]
            raise

    def __exit__(self, *exc_info: object) -> None:
        for pool in list(self._pools.values()):
            pool.shutdown(kill_workers=True)


class RayWorkers(Workers):
    """Ray tasks. The driver loads each dataset once, and Ray sends it to the nodes that need it.

    :param gpus: Number of GPUs per job, which can be a fraction.
    """

    def __init__(self, address: str, n_jobs: int | None, gpus: float) -> None:
        self._ray = import_optional("ray", "ray", "A sweep on a cluster")
        self._ray.init(address, logging_level="ERROR")
        super().__init__(int(self._ray.cluster_resources().get("CPU", 1)) if n_jobs is None else n_jobs)
        if gpus > self._ray.cluster_resources().get("GPU", 0):
            raise ValueError(f"--gpus={gpus:g} exceeds the number of GPUs in the cluster.")
        self._task = self._ray.remote(num_cpus=1, num_gpus=gpus, max_retries=1)(lambda job, *args: job(*args))
        self._lock, self._put = threading.Lock(), functools.lru_cache(self.n_jobs)(self._put_dataset)

    def call[T](self, function: Callable[..., T], *arguments: object) -> T:
        return self._ray.get(self._task.remote(function, *arguments))

    def _put_dataset(self, source: str, env: str | None, load_kwargs_json: str) -> object:
        return self._ray.put(load_dataset(source, env, **json.loads(load_kwargs_json)))

    def share_dataset(self, source: str, env: str | None, load_kwargs: dict[str, object]) -> object:
        with self._lock:
            return self._put(source, env, json.dumps(load_kwargs, default=str))  # a hashable cache key

    def __exit__(self, *exc_info: object) -> None:
        self._ray.shutdown()


def _start_parent_watchdog(parent_pid: int) -> None:
    """Exit this process, busy or idle, when its parent ends. A parent that receives SIGKILL cannot stop it."""

    def exit_with_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
