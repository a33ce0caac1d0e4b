"""CUDA graphs: the hundreds of small kernels of an update, captured once and then launched together."""

import gc
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch as th
from torch import nn

from sb3_rvs.buffers.batches import Metrics
from sb3_rvs.training.optimization import get_optimizers, has_user_code, is_fused_adam

# An update runs eagerly this many times before its capture, so that optimizers and libraries allocate their memory.
WARMUP_STEPS = 2


class GraphKey(NamedTuple):
    """Selects a graph.

    :param kind: Updates of one kind launch the same kernels.
    :param settings: The Python values that the graphs depend on. A change discards them.
    :param can_capture: Called before each capture.
    """

    kind: Hashable
    settings: list[object]
    can_capture: Callable[[], bool]


def should_use_cuda_graphs(cuda_graph: bool | str, policy: nn.Module, device: th.device, *others: object) -> bool:
    """Resolve the setting ``cuda_graph``. ``others`` are the further objects whose code an update runs."""
    if not cuda_graph or device.type != "cuda":
        return False
    optimizers = get_optimizers(policy)
    is_capturable = all(map(is_fused_adam, optimizers))
    if cuda_graph == "auto":
        return is_capturable and not any(map(has_user_code, [*policy.modules(), *optimizers, *others]))
    if not is_capturable:
        raise ValueError("cuda_graph=True needs the fused Adam or AdamW as the optimizer.")
    return True


@contextmanager
def _capture(graph: th.cuda.CUDAGraph, stream: th.cuda.Stream) -> Iterator[None]:
    """Capture into ``graph`` with the garbage collector off, because freeing an old graph would abort the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with th.cuda.device(stream.device), th.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            yield
    finally:
        if was_enabled:
            gc.enable()


class _ModuleSnapshot:
    """Detects that a submodule, tensor, attribute or hook was added or replaced. Values may change in place."""

    def __init__(self, policy: nn.Module) -> None:
        self._tensors = [*policy.parameters(), *policy.buffers()]
        self._addresses = list(map(th.Tensor.data_ptr, self._tensors))
        attributes = [vars(module) for module in policy.modules()]
        self._dicts = attributes + [x for entries in attributes for x in entries.values() if isinstance(x, dict)]
        entries = [(owner, key, value) for owner in self._dicts for key, value in owner.items() if str(key)[0] != "_"]
        self._owners, self._keys, self._values = zip(*entries, strict=True)
        self._entry_count = sum(map(len, self._dicts))

    def is_current(self) -> bool:
        return (
            sum(map(len, self._dicts)) == self._entry_count
            and all(map(operator.is_, map(dict.get, self._owners, self._keys, strict=True), self._values, strict=True))
            and list(map(th.Tensor.data_ptr, self._tensors)) == self._addresses
        )


class CudaGraphRunner:
    """Runs each kind of update from a graph of its own. The learning rates and the generator stay variable."""

    def __init__(self, policy: nn.Module, generator: th.Generator) -> None:
        self._policy, self._generator = policy, generator
        self._reset()

    def __reduce__(self) -> tuple[type, tuple]:
        return CudaGraphRunner, (self._policy, self._generator)  # a graph cannot be copied

    def _reset(self) -> None:
        self._optimizers = get_optimizers(self._policy)
        self._learning_rates = [th.zeros((), device=self._generator.device) for _ in self._get_groups()]
        self._graphs: dict[Hashable, tuple[th.cuda.CUDAGraph, list[str], th.Tensor]] = {}
        self._run_counts: Counter[Hashable] = Counter()
        self._snapshot = _ModuleSnapshot(self._policy)
        self._captured_settings: object = None

    def _get_groups(self) -> list[dict]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _get_optimizer_settings(self) -> list[object]:
        state_ids = [id(optimizer.state) for optimizer in self._optimizers]  # loading replaces a state
        groups = [x | {"lr": None, "params": [p.requires_grad for p in x["params"]]} for x in self._get_groups()]
        return [*state_ids, *groups]

    def run(self, update: Callable[[], Metrics], key: GraphKey) -> Metrics:
        """Run ``update`` or its graph. The graphs are captured again after a change to the policy or an optimizer."""
        if (key.settings, self._get_optimizer_settings()) != self._captured_settings or not self._snapshot.is_current():
            self._reset()
            self._captured_settings = key.settings, self._get_optimizer_settings()
        for learning_rate, group in zip(self._learning_rates, self._get_groups(), strict=True):
            learning_rate.fill_(group["lr"])
        if key.kind not in self._graphs:
            self._run_counts[key.kind] += 1
            with self._use_device_learning_rates():
                if self._run_counts[key.kind] != WARMUP_STEPS + 1 or not key.can_capture():
                    return update()
                self._graphs[key.kind] = self._capture_update(update)
        graph, names, values = self._graphs[key.kind]
        graph.replay()
        return dict(zip(names, values.clone().unbind(), strict=True))

    def _capture_update(self, update: Callable[[], Metrics]) -> tuple[th.cuda.CUDAGraph, list[str], th.Tensor]:
        """Return the graph, the names of its metrics, and the tensor that it writes their values to."""
        empty_graph, graph, stream = th.cuda.CUDAGraph(), th.cuda.CUDAGraph(), th.cuda.Stream(self._generator.device)
        # torch reuses streams, so this one's cuBLAS workspace may lie in another graph's memory and be freed with it.
        # Resetting any graph makes its stream allocate a new workspace.
        with _capture(empty_graph, stream):
            th.zeros((), device=stream.device)
        empty_graph.reset()
        graph.register_generator_state(self._generator)
        for group in self._get_groups():
            group["capturable"] = True
        with _capture(graph, stream):
            metrics = update()
            return graph, list(metrics), th.stack(list(metrics.values()))

    @contextmanager
    def _use_device_learning_rates(self) -> Iterator[None]:
        """Swap in tensor learning rates temporarily, so that callbacks and zips see the optimizers as on a CPU."""
        originals = [{key: group[key] for key in group.keys() & {"lr", "capturable"}} for group in self._get_groups()]
        for learning_rate, group in zip(self._learning_rates, self._get_groups(), strict=True):
            group["lr"] = learning_rate if group.get("fused") else group["lr"]
        try:
            yield
        finally:
            for original, group in zip(originals, self._get_groups(), strict=True):
                group.update(original)
