"""Buffers that hold a whole dataset on the training device and sample it by index arithmetic."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer

from sb3_rvs.buffers.tensors import as_tensor, gather, gather_windows, get_widest_float
from sb3_rvs.common.checks import check_count
from sb3_rvs.common.spaces import infer_observation_space
from sb3_rvs.common.trees import Tree, take_rows, tree_map
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.storage.memory import iter_row_slices
from sb3_rvs.data.validation import as_numbers, check_row_counts

# An array of observations goes to a GPU only if it leaves this fraction of its free memory.
GPU_RESERVE = 0.3


class CloningSamples(NamedTuple):
    """A batch in the dataset's own units. ``outcomes`` is None for plain cloning."""

    observations: Tree
    actions: th.Tensor
    outcomes: Tree = None


class MaskedCloningSamples(NamedTuple):
    """:class:`CloningSamples` of a dataset that has action masks."""

    observations: Tree
    actions: th.Tensor
    outcomes: Tree
    action_masks: th.Tensor


class OfflineBuffer(BaseBuffer):
    """Samples the steps of a dataset uniformly.

    :param dataset: The data. On the CPU its arrays are shared, and never changed.
    :param device: The device that holds the data and the batches.
    """

    #: The number of observations per sample. Above 1, sampled observations have a time axis after the batch axis.
    history = 1

    def __init__(self, dataset: OfflineDataset, device: th.device | str = "auto") -> None:
        super().__init__(dataset.n_transitions, dataset.observation_space, dataset.action_space, device)
        self.full = True
        self.dataset = dataset
        #: Whether the observations stay in host memory, from which each batch is copied to the GPU.
        self.uses_host_memory = False
        self._tensor_cache: dict[int, th.Tensor] = {}  # by the array's id: goals are often a part of the observations
        self.actions = self.to_device(dataset.actions)
        self.step_episodes = self.to_device(dataset.step_episodes)
        self.observations = self.store_arrays(dataset.observations)
        masks = None if isinstance(dataset.action_space, spaces.Box) else dataset.action_masks
        self.action_masks: th.Tensor | None = None if masks is None else self.store_arrays(masks)

    def set_history(self, history: int) -> None:
        """Sample windows of ``history`` observations from now on."""
        self.history = check_count(history, "history")
        self._first_rows = self.to_device(self.dataset.episode_starts + np.arange(len(self.dataset)))

    def get_history(self, rows: th.Tensor) -> Tree:
        """Return the window that ends at each row, oldest first. Before its episode, the first row is repeated."""
        first_rows = gather(self._first_rows, th.searchsorted(self._first_rows, rows.long(), right=True) - 1)
        offsets = th.arange(1 - self.history, 1, device=self.device)
        return gather_windows(self.observations, th.maximum(rows[:, None] + offsets, first_rows[:, None]))

    def get_observations(self, rows: th.Tensor) -> Tree:
        """Return these rows of ``observations`` or, with ``history``, their windows."""
        return gather(self.observations, rows) if self.history == 1 else self.get_history(rows)

    def to_device(self, arrays: Tree) -> Tree:
        """Convert an array, or a dict of them, to tensors on this buffer's device."""
        return tree_map(lambda array: as_tensor(array, self.device, is_read_only=True), arrays)

    def store_arrays(self, arrays: Tree) -> Tree:
        """Like :meth:`to_device`, for arrays that may not fit on the device. Read their rows with :func:`gather`."""

        def store_array(array: np.ndarray) -> th.Tensor:
            if id(array) not in self._tensor_cache:
                is_gpu = self.device.type == "cuda"
                is_on_host = is_gpu and array.nbytes > (1 - GPU_RESERVE) * th.cuda.mem_get_info(self.device)[0]
                device = th.device("cpu") if is_on_host else self.device
                self._tensor_cache[id(array)] = as_tensor(array, device, is_read_only=True)
                self.uses_host_memory |= is_on_host
            return self._tensor_cache[id(array)]

        return tree_map(store_array, arrays)

    def iter_action_chunks(self) -> Iterator[th.Tensor]:
        """Yield all logged actions, flat, in slices of limited size."""
        return (self.actions.reshape(len(self.actions), -1)[rows] for rows in iter_row_slices(self.dataset.actions))

    def sample_integers(self, limit: th.Tensor | int, count: int, generator: th.Generator | None) -> th.Tensor:
        """Return ``count`` uniform integers in [0, ``limit``). A tensor gives each its own limit."""
        if isinstance(limit, int):
            return th.randint(limit, (count,), generator=generator, device=self.device)
        fractions = th.rand(count, generator=generator, device=self.device, dtype=get_widest_float(self.device))
        return (fractions * limit).long()

    def sample(self, batch_size: int, env: object = None, generator: th.Generator | None = None) -> CloningSamples:
        """Sample a batch. ``env`` is part of SB3's interface and unused: policies normalize their own inputs."""
        return self._get_samples(self.sample_integers(self.buffer_size, batch_size, generator))

    def _get_samples(self, steps: th.Tensor, env: object = None) -> CloningSamples:  # type: ignore[override]
        observations = self.get_observations(steps + gather(self.step_episodes, steps))
        samples = CloningSamples(observations, gather(self.actions, steps))
        if self.action_masks is None:
            return samples
        return cast(CloningSamples, MaskedCloningSamples(*samples, gather(self.action_masks, steps)))


class OutcomeBuffer(OfflineBuffer):
    """Labels each sampled step with an outcome that followed it. Subclass it to define your own outcome.

    :param horizon: The maximum episode length when the policy acts. By default, the time limit in the
        dataset's metadata, or else the longest episode.
    """

    #: A command in the user's units is this many times the outcome that the network sees.
    command_scale: float = 1.0
    #: Whether an environment's ``desired_goal`` is a command for these outcomes.
    follows_desired_goal: bool = False

    def __init__(self, dataset: OfflineDataset, device: th.device | str = "auto", horizon: int | None = None):
        super().__init__(dataset, device)
        self.horizon = dataset.horizon if horizon is None else check_count(horizon, "horizon")
        self.outcome_space, self.outcome_table = self._make_table()
        self.outcomes = self.store_arrays(self.outcome_table)

    @abstractmethod
    def compute_outcomes(self) -> Tree:
        """Return an array with the outcome of each step of ``self.dataset``."""

    def default_command(self) -> Tree:
        """Return the outcome to command by default. Here it is that of the best episode's first step."""
        best = self.dataset.best_episodes(1.0)[0] if self.dataset.has_rewards else 0
        return take_rows(self.outcome_table, self.dataset.episode_starts[best])

    def sample_indices(self, count: int, generator: th.Generator | None) -> tuple[th.Tensor, th.Tensor]:
        """Return step indices, and for each the row of ``self.outcomes`` that labels it."""
        steps = self.sample_integers(self.buffer_size, count, generator)
        return steps, steps

    def sample(self, batch_size: int, env: object = None, generator: th.Generator | None = None) -> CloningSamples:
        steps, rows = self.sample_indices(batch_size, generator)
        return self._get_samples(steps)._replace(outcomes=gather(self.outcomes, rows))

    def _make_table(self) -> tuple[spaces.Space, Tree]:
        return self._check_table(self.compute_outcomes(), "outcomes", self.buffer_size, "steps")

    @staticmethod
    def _check_table(values: Tree, name: str, row_count: int, unit: str) -> tuple[spaces.Space, Tree]:
        table = tree_map(lambda rows: rows[:, None] if rows.ndim == 1 else rows, as_numbers(values, name))
        check_row_counts({name: table}, row_count, f"the dataset has {row_count} {unit}")
        return infer_observation_space(table), table
