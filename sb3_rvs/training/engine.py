"""The update engine: batches, precision, optimizer steps, metrics and divergence checks."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_rvs.buffers.base import OfflineBuffer
from sb3_rvs.buffers.batches import Batch, Loss, Metrics
from sb3_rvs.common.trees import iter_leaves
from sb3_rvs.networks.mlp import MLP, Dropout, Noise, has_fast_bfloat16
from sb3_rvs.policies.base import OfflinePolicy
from sb3_rvs.training.cuda_graphs import CudaGraphRunner, GraphKey
from sb3_rvs.training.optimization import step_optimizer

# Batches are sampled and prepared in blocks of up to BLOCK_BATCHES batches and about BLOCK_VALUES values.
BLOCK_BATCHES, BLOCK_VALUES = 64, 1 << 18
# With mixed_precision="auto", a network uses bfloat16 if a hidden layer has this many multiplications per batch.
MIN_BFLOAT16_WORK = {"cpu": 1 << 23, "cuda": 1 << 27}
# XORed into the seeds of the global generators, so that their streams differ from that of the engine's generator.
_GLOBAL_SEED_MASK = 0x9E3779B9


class DivergenceError(ValueError):
    """A loss or a weight is no longer finite."""


class EngineSettings(NamedTuple):
    """See :class:`OfflineAlgorithm`. Here ``cuda_graph`` is already resolved to a boolean."""

    batch_size: int
    seed: int
    mixed_precision: bool | Literal["auto"] = False
    cuda_graph: bool = False
    max_grad_norm: float | None = None


def set_noise_generator(generator: th.Generator, policy: nn.Module) -> None:
    """Make ``generator`` the source of all noise in the losses of ``policy``."""
    for module in policy.modules():
        if isinstance(module, Dropout | Noise):
            module.generator = generator


class UpdateEngine[B: Batch]:
    """Runs the updates of a policy. Only :meth:`check_losses_finite` and :meth:`pop_metrics` wait for the device.

    All randomness is a function of the seed and the update's index, so a saved and resumed run equals an
    uninterrupted one. That includes torch's global generators, which :meth:`step` seeds and then restores.
    """

    def __init__(self, policy: OfflinePolicy, buffer: OfflineBuffer, settings: EngineSettings) -> None:
        self.policy, self._generator = policy, th.Generator(buffer.device)
        self._pending: list[Metrics] = []
        self._totals: dict[str, np.ndarray] = {}
        self.configure(buffer, settings)

    def configure(self, buffer: OfflineBuffer, settings: EngineSettings) -> None:
        """Use ``buffer`` and ``settings`` from the next update on."""
        self.buffer, self.settings, device = buffer, settings, buffer.device
        self._sampling_seed, self._noise_seed = np.random.SeedSequence(settings.seed).generate_state(2).tolist()
        sample = buffer.sample(1, generator=self._generator)._asdict()
        row_values = sum(part.numel() for _, part in iter_leaves(sample) if part is not None)
        self._block_size = int(np.clip(BLOCK_VALUES // (row_values * settings.batch_size), 1, BLOCK_BATCHES))
        self._block_index = -1
        uses_graphs = settings.cuda_graph and not buffer.uses_host_memory
        self._graphs = CudaGraphRunner(self.policy, self._generator) if uses_graphs else None
        for mlp in (module for module in self.policy.modules() if isinstance(module, MLP)):
            work = mlp.get_largest_matrix_size() * settings.batch_size
            is_faster = has_fast_bfloat16(device) and work >= MIN_BFLOAT16_WORK[device.type]
            mlp.uses_autocast = is_faster if settings.mixed_precision == "auto" else bool(settings.mixed_precision)

    def enable_training_mode(self) -> None:
        """Put the policy in training mode, at the start and after anything else has used it."""
        set_noise_generator(self._generator, self.policy)
        self.policy.set_training_mode(True)

    @contextmanager
    def _fork_global_generators(self) -> Iterator[list[th.Generator]]:
        """Yield the generators that modules such as ``nn.Dropout`` draw from, and restore them afterwards."""
        generators, device = [th.default_generator], self.buffer.device
        if device.type == "cuda":
            index = th.cuda.current_device() if device.index is None else device.index
            generators.append(th.cuda.default_generators[index])
        states = [generator.get_state() for generator in generators]
        try:
            yield generators
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)

    def _seed_generators(self, seed: int, global_generators: list[th.Generator]) -> None:
        self._generator.manual_seed(seed)
        for generator in global_generators:
            generator.manual_seed(seed ^ _GLOBAL_SEED_MASK)

    def get_batch(self, update_index: int, global_generators: list[th.Generator]) -> B:
        """Return the batch of an update, and seed the engine's generator and ``global_generators`` for it."""
        block_index, position = divmod(update_index, self._block_size)
        if block_index != self._block_index:
            self._seed_generators(self._sampling_seed + block_index, global_generators)
            self._block, self._block_index = self._sample_batches(self._block_size), block_index
        self._seed_generators(self._noise_seed + update_index, global_generators)
        return self._block.get_rows(position * self.settings.batch_size, self.settings.batch_size)

    def _sample_batches(self, count: int) -> B:
        samples = self.buffer.sample(count * self.settings.batch_size, generator=self._generator)
        return self.policy.prepare(samples)  # type: ignore[return-value]

    def step(self, update: Callable[[UpdateEngine, B], None], index: int, get_key: Callable[[], GraphKey]) -> None:
        """Call ``update`` on the batch with this ``index``, or replay the CUDA graph that ``get_key`` selects."""

        def sample_and_update() -> Metrics:
            earlier, self._pending = self._pending, []
            update(self, self._sample_batches(1))
            recorded, self._pending = self._pending, earlier
            return {name: value for metrics in recorded for name, value in metrics.items()}

        with self._fork_global_generators() as global_generators:
            if self._graphs is None:
                update(self, self.get_batch(index, global_generators))
            else:
                self._seed_generators(self._noise_seed + index, global_generators)
                metrics = self._graphs.run(sample_and_update, get_key())
                self._pending.append(metrics)

    def minimize(self, name: str, loss: Loss | th.Tensor, optimizer: th.optim.Optimizer) -> None:
        """Take one gradient step on ``loss``, and log it as ``name`` together with its metrics, if it has any."""
        value, metrics = loss if isinstance(loss, tuple) else (loss, {})
        step_optimizer(value, optimizer, self.settings.max_grad_norm)
        self._pending.append({key: term.detach() for key, term in ({name: value} | metrics).items()})

    def check_losses_finite(self, update_count: int) -> None:
        """Raise :class:`DivergenceError` if a loss or a metric since the last check was not finite."""
        pending, self._pending, series = self._pending, [], defaultdict(list)
        for metrics in pending:
            for name, value in metrics.items():
                series[name].append(value)
        for name, tensors in series.items():
            values = th.stack(tensors).cpu().numpy().astype(np.float64)
            if (indices := np.flatnonzero(~np.isfinite(values))).size:
                index = update_count - len(values) + int(indices[0]) + 1
                raise make_divergence_error(self.policy, f"the {name} was {values[indices[0]]}", index)
            self._totals[name] = self._totals.get(name, 0) + np.array([values.sum(), len(values)])

    def pop_metrics(self, update_count: int) -> dict[str, float]:
        """Return the mean of each loss and metric since the last call."""
        self.check_losses_finite(update_count)
        totals, self._totals = self._totals, {}
        return {name: float(total / count) for name, (total, count) in totals.items()}


def make_divergence_error(policy: OfflinePolicy, symptom: str, update_index: int) -> DivergenceError:
    """Return the error for a run that has diverged, with its likely cause."""
    causes = f"too high a learning rate (now {policy.optimizer.param_groups[0]['lr']:g})"
    if not policy.normalizes_inputs:
        causes = f"large values in the data, which this policy's settings leave unnormalized, or {causes}"
    return DivergenceError(
        f"Training diverged: {symptom} at update {update_index}, which is not finite. The likely cause is {causes}. "
        "Nothing has been saved since; start again, or from the last checkpoint."
    )
