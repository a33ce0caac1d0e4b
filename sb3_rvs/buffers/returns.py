"""RvS-R's outcome: the average reward-to-go."""

import numpy as np
import torch as th

from sb3_rvs.buffers.base import OutcomeBuffer
from sb3_rvs.buffers.tensors import gather
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.storage.memory import compute_in_chunks

# The default target is the mean return of this fraction of the best episodes.
TARGET_FRACTION = 0.01
# The best steps are this fraction with the highest labels, and any others that reach the default target.
BEST_FRACTION = 0.2


class ReturnRelabelingBuffer(OutcomeBuffer):
    """Labels step ``t`` with its episode's reward from ``t`` on, divided by ``horizon - t``.

    An episode that terminates early earns nothing afterwards. A truncated one is averaged over the steps that it
    has. In one that is longer than ``horizon``, a label covers the next ``horizon`` steps.

    :param cumulative: Label with the sum, not the average. The caller of ``predict`` must then subtract
        each reward from ``target_return``.
    :param favour_best: Take every second sample from the best steps, so that the network is most accurate at the
        targets that it will be given. Only the label decides this, so what each target means stays the same. Sums
        pass through all values in every episode, so it does not apply to them.
    """

    def __init__(
        self,
        dataset: OfflineDataset,
        device: th.device | str = "auto",
        horizon: int | None = None,
        cumulative: bool = False,
        favour_best: bool = True,
    ) -> None:
        dataset.require_rewards("Conditioning on returns (unlike BC, or RvS on goals)")
        self.cumulative = cumulative
        super().__init__(dataset, device, horizon)
        self.command_scale = 1 if cumulative else self.horizon
        self._best_steps = self.to_device(self._find_best_steps()) if favour_best and not cumulative else None

    def _find_best_steps(self) -> np.ndarray:
        labels = self.outcome_table[:, 0]
        threshold = min(np.quantile(labels, 1 - BEST_FRACTION), np.ravel(self.default_command())[0] / self.horizon)
        is_best = (labels >= threshold) & (labels > labels.min())  # with sparse rewards, most labels are the lowest
        return np.flatnonzero(is_best) if is_best.any() else np.arange(len(labels))

    def sample_indices(self, count: int, generator: th.Generator | None) -> tuple[th.Tensor, th.Tensor]:
        steps, _ = super().sample_indices(count, generator)
        if self._best_steps is not None:
            steps[1::2] = gather(self._best_steps, self.sample_integers(len(self._best_steps), count // 2, generator))
        return steps, steps

    def compute_outcomes(self) -> np.ndarray:
        data, totals = self.dataset, np.zeros(self.buffer_size + 1)
        data.require_known_ends("Conditioning on returns", data.episode_lengths < self.horizon)
        totals[1:] = data.rewards
        np.cumsum(totals, out=totals)
        padded_ends = np.maximum(data.episode_ends, data.episode_starts + self.horizon)
        terminated = data.episode_terminated
        might_terminate = data.episode_partial & terminated.any()  # a partial episode might terminate next

        def compute_labels(steps: np.ndarray) -> np.ndarray:
            episodes = data.step_episodes[steps]
            to_go = totals[np.minimum(data.episode_ends[episodes], steps + self.horizon)] - totals[steps]
            if self.cumulative:
                return to_go
            padded = to_go / np.minimum(padded_ends[episodes] - steps, self.horizon)
            averaged = to_go / np.minimum(data.episode_ends[episodes] - steps, self.horizon)
            averaged = np.where(might_terminate[episodes], np.minimum(padded, averaged), averaged)
            return np.where(terminated[episodes], padded, averaged)

        return compute_in_chunks(compute_labels, self.buffer_size, np.float64)

    def default_command(self) -> np.ndarray:
        """Return the best episodes' mean return over one horizon. A longer episode counts with its best window."""
        data = self.dataset
        counts = np.maximum(data.episode_lengths // self.horizon, 1)
        firsts = np.cumsum(counts) - counts
        starts = np.repeat(data.episode_starts - self.horizon * firsts, counts) + self.horizon * np.arange(counts.sum())
        returns = np.maximum.reduceat(self.outcome_table[starts], firsts) * self.command_scale
        # The mean of a few steps before a truncation is a noisy estimate of a whole episode's.
        observed = np.where(data.episode_terminated, self.horizon, np.minimum(data.episode_lengths, self.horizon))
        ranking = data.best_episodes(TARGET_FRACTION, returns[:, 0], unreliable=2 * observed < observed.max())
        return returns[ranking].mean(axis=0)
