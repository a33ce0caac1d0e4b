"""Samples for action chunking: the latest observations, and the actions that followed."""

from typing import NamedTuple

import torch as th

from sb3_rvs.buffers.base import OfflineBuffer, OutcomeBuffer
from sb3_rvs.buffers.tensors import gather, gather_windows
from sb3_rvs.common.checks import check_count
from sb3_rvs.common.trees import Tree
from sb3_rvs.data.dataset import OfflineDataset


class ChunkSamples(NamedTuple):
    """A batch in the dataset's own units. The second axis of all but ``outcomes`` is time.

    ``observations`` ends with the current one, and ``actions`` starts with the one taken there.
    ``is_logged`` is False for the padding after an episode's last action.
    """

    observations: Tree
    actions: th.Tensor
    is_logged: th.Tensor
    outcomes: Tree = None


class ActionChunkBuffer(OfflineBuffer):
    """Samples windows that never leave their episode: beyond its ends, its first or last row is repeated.

    :param horizon: The number of actions per chunk.
    :param history: The number of observations per sample.
    :param labels: A buffer on the same dataset. It then samples the steps, and labels each with an outcome.
    """

    def __init__(
        self,
        dataset: OfflineDataset,
        device: th.device | str = "auto",
        horizon: int = 16,
        history: int = 1,
        labels: OutcomeBuffer | None = None,
    ) -> None:
        super().__init__(dataset, device)
        self.labels = labels
        if labels is not None:  # one copy on the device is enough
            self.observations, self.actions = labels.observations, labels.actions
            self.uses_host_memory, self._tensor_cache = labels.uses_host_memory, labels._tensor_cache
        self._action_offsets = th.arange(check_count(horizon, "horizon"), device=self.device)
        self._last_steps = self.to_device(dataset.episode_ends - 1)
        self.set_history(history)

    def sample(self, batch_size: int, env: object = None, generator: th.Generator | None = None) -> ChunkSamples:  # type: ignore[override]
        if self.labels is None:
            return self.get_windows(self.sample_integers(self.buffer_size, batch_size, generator))
        steps, rows = self.labels.sample_indices(batch_size, generator)
        return self.get_windows(steps)._replace(outcomes=gather(self.labels.outcomes, rows))

    def get_windows(self, steps: th.Tensor) -> ChunkSamples:
        """Return the samples at these steps of the dataset, without outcomes."""
        episodes = gather(self.step_episodes, steps)
        future, last = steps[:, None] + self._action_offsets, gather(self._last_steps, episodes)[:, None]
        actions = gather_windows(self.actions, future.minimum(last))
        return ChunkSamples(self.get_history(steps + episodes), actions, future <= last)
