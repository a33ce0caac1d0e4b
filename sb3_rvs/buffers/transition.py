"""Samples for temporal-difference learning: a step, its reward, and the state to bootstrap from."""

from functools import cached_property
from typing import NamedTuple, cast

import numpy as np
import torch as th

from sb3_rvs.buffers.base import OfflineBuffer
from sb3_rvs.buffers.successors import find_final_rows
from sb3_rvs.buffers.tensors import gather
from sb3_rvs.common.checks import check_count, check_range
from sb3_rvs.common.trees import Tree
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.storage.memory import compute_in_chunks

# The data's mean return is estimated from this many steps.
RETURN_SAMPLES = 4096


class TransitionSamples(NamedTuple):
    """SB3's ``ReplayBufferSamples``, and the logged next action where the episode has one."""

    observations: Tree
    actions: th.Tensor
    next_observations: Tree
    dones: th.Tensor
    rewards: th.Tensor
    discounts: th.Tensor
    next_actions: th.Tensor
    has_next_action: th.Tensor


class MaskedTransitionSamples(NamedTuple):
    """:class:`TransitionSamples` of a dataset that has action masks. That of a final observation is all False."""

    observations: Tree
    actions: th.Tensor
    next_observations: Tree
    dones: th.Tensor
    rewards: th.Tensor
    discounts: th.Tensor
    next_actions: th.Tensor
    has_next_action: th.Tensor
    action_masks: th.Tensor
    next_action_masks: th.Tensor


def is_bandit_log(dataset: OfflineDataset) -> bool:
    """Return whether every episode is one step that is terminal, or has an unknown end and no next observation."""
    has_no_sequel = dataset.episode_terminated | (dataset.episode_end_unknown & dataset.final_observation_missing)
    return dataset.n_transitions == len(dataset) and bool(has_no_sequel.all())


class TransitionBuffer(OfflineBuffer):
    """Samples windows of ``n_steps`` steps, which are shorter at a terminal step or the end of an episode.

    ``dones`` is 1 only after a terminal step, so a time limit bootstraps. If a truncated episode lacks its final
    observation, its last step bootstraps from the successor of the most similar logged step. In a log of one-step
    episodes without next observations, an unknown end counts as terminal.

    :param n_steps: The number of rewards to sum before bootstrapping.
    :param gamma: The discount per step.
    :param reward_shift: Added to each step's reward.
    """

    def __init__(
        self,
        dataset: OfflineDataset,
        device: th.device | str = "auto",
        n_steps: int = 1,
        gamma: float = 0.99,
        reward_shift: float = 0.0,
    ) -> None:
        super().__init__(dataset, device)
        self.n_steps, self.gamma = check_count(n_steps, "n_steps"), check_range(gamma, "gamma", 0, 1)
        if gamma > 0 and not is_bandit_log(dataset):
            dataset.require_known_ends("Learning values")
        self.step_rewards = np.add(self._get_step_rewards(), reward_shift, dtype=np.float64)
        terminations = self._get_terminations()
        needs_successor = dataset.final_observation_missing & ~terminations[dataset.episode_ends - 1]
        if gamma > 0 and needs_successor.sum() == self.buffer_size:
            raise ValueError(
                "No step has a next observation to learn values from: every episode has one step that is not "
                "terminal, and the data has no 'next_observations'. For a contextual bandit, pass gamma=0."
            )
        is_stop = terminations.copy()
        is_stop[dataset.episode_ends - 1] = True
        stops = np.flatnonzero(is_stop) + 1

        def find_window_ends(starts: np.ndarray) -> np.ndarray:
            return np.minimum(starts + self.n_steps, stops[np.searchsorted(stops, starts, "right")])

        def sum_discounted_rewards(starts: np.ndarray) -> np.ndarray:
            ends, sums = find_window_ends(starts), np.zeros(len(starts))
            for offset in range(self.n_steps):
                sums += gamma**offset * self.step_rewards.take(starts + offset, mode="clip") * (starts + offset < ends)
            return sums

        self._stops = stops
        window_ends = compute_in_chunks(find_window_ends, self.buffer_size, dataset.step_episodes.dtype)
        self._window_ends = self.to_device(window_ends)
        self._sums = self.to_device(compute_in_chunks(sum_discounted_rewards, self.buffer_size, np.float32))
        self._terminations = self.to_device(terminations)
        self._discounts = (self.gamma ** th.arange(self.n_steps + 1.0)).to(self.device)
        final_rows = find_final_rows(dataset, needs_successor, ~is_stop)
        self._episodes = self.to_device({"end": dataset.episode_ends, "final_row": final_rows})

    def set_history(self, history: int) -> None:
        super().set_history(history)
        # A window that ends with a repeated observation would show no motion, so it ends one row earlier.
        data, final_rows = self.dataset, self._episodes["final_row"]
        repeated_rows = np.where(data.final_observation_missing, data.episode_ends + np.arange(len(data)), -1)
        self._episodes["final_row"] = final_rows - (final_rows == self.to_device(repeated_rows)).long()

    def _get_terminations(self) -> np.ndarray:
        """Return the mask of the steps after which no reward follows."""
        return np.ones(self.buffer_size, dtype=bool) if is_bandit_log(self.dataset) else self.dataset.terminations

    def _get_step_rewards(self) -> np.ndarray:
        self.dataset.require_rewards("Learning values")
        return self.dataset.rewards

    def sample(  # type: ignore[override]
        self, batch_size: int, env: object = None, generator: th.Generator | None = None
    ) -> TransitionSamples:
        return self.get_windows(self.sample_integers(self.buffer_size, batch_size, generator))

    def get_windows(self, steps: th.Tensor) -> TransitionSamples:
        """Return the samples that start at these steps."""
        episodes, ends = gather(self.step_episodes, steps), gather(self._window_ends, steps)
        episode = gather(self._episodes, episodes)
        at_end = ends == episode["end"]
        next_rows = th.where(at_end, episode["final_row"], ends + episodes)
        next_steps = ends - at_end.long()
        samples = TransitionSamples(
            observations=self.get_observations(steps + episodes),
            actions=gather(self.actions, steps),
            next_observations=self.get_observations(next_rows),
            dones=gather(self._terminations, ends - 1).float()[:, None],
            rewards=gather(self._sums, steps)[:, None],
            discounts=self._discounts[ends - steps][:, None],
            next_actions=self._get_next_actions(next_steps, next_rows),
            has_next_action=(~at_end).float()[:, None],
        )
        if self.action_masks is None:
            return samples
        masks, next_masks = gather(self.action_masks, steps), gather(self.action_masks, next_steps) & ~at_end[:, None]
        return cast(TransitionSamples, MaskedTransitionSamples(*samples, masks, next_masks))

    def _get_next_actions(self, next_steps: th.Tensor, next_rows: th.Tensor) -> th.Tensor:
        """Return the actions at the steps ``next_steps``, whose observations are the rows ``next_rows``."""
        return gather(self.actions, next_steps)

    @cached_property
    def reference_returns(self) -> dict[str, float]:
        """References for Q: the mean discounted return after a logged step, and the upper bound of any return.

        A truncated episode is assumed to continue with the same mean reward.
        """
        data, terminations, returns = self.dataset, self._get_terminations(), []
        weights = self.gamma ** np.arange(data.episode_lengths.max())
        weights = weights[weights > 1e-7]  # a log may be one very long episode
        for step in np.random.default_rng(0).integers(self.buffer_size, size=RETURN_SAMPLES):
            stop = self._stops[np.searchsorted(self._stops, step, "right")]
            rewards = self.step_rewards[step:stop][: len(weights)]
            coverage = 1 if terminations[stop - 1] or self.gamma == 1 else 1 - self.gamma ** len(rewards)
            returns.append(rewards @ weights[: len(rewards)] / coverage)
        best = float(self.step_rewards.max())
        infinite_return = best * (data.horizon if self.gamma == 1 else 1 / (1 - self.gamma))
        limit = max(best, infinite_return) if terminations.any() else infinite_return
        limit = best if terminations.all() else limit
        return {"data_return": float(np.mean(returns)), "max_return": limit}
