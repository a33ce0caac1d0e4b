"""Transitions whose goals are chosen in hindsight."""

from functools import cached_property

import numpy as np
import torch as th

from sb3_rvs.buffers.goal import has_goals
from sb3_rvs.buffers.tensors import gather, gather_windows
from sb3_rvs.buffers.transition import TransitionBuffer, TransitionSamples
from sb3_rvs.common.checks import check_range
from sb3_rvs.data.dataset import OfflineDataset


class HindsightBuffer(TransitionBuffer):
    """Replaces ``desired_goal`` by an ``achieved_goal``, and the logged reward by -1 for each step until that goal.

    Reaching the goal ends the episode. A terminal state elsewhere costs as much as never reaching it.

    :param next_share: The fraction of goals that the next state achieves.
    :param random_share: The fraction of goals from anywhere in the data. The rest lie later in the episode,
        at a geometric distance with the mean 1 / (1 - gamma).
    """

    def __init__(
        self,
        dataset: OfflineDataset,
        device: th.device | str = "auto",
        n_steps: int = 1,
        gamma: float = 0.99,
        next_share: float = 0.2,
        random_share: float = 0.3,
    ) -> None:
        if not has_goals(dataset.observation_space):
            raise ValueError("Hindsight needs observations with 'achieved_goal' and 'desired_goal'.")
        if not 0 < gamma < 1:
            raise ValueError(f"With hindsight goals, gamma must lie strictly between 0 and 1, not {gamma}.")
        super().__init__(dataset, device, n_steps, gamma)
        self.next_share = check_range(next_share, "next_share", 0, 1)
        self.random_share = check_range(random_share, "random_share", 0, 1 - next_share)
        # The policy's normalizer must be fitted to the hindsight goals, not the logged ones.
        self.observations["desired_goal"] = self._goals = self.observations["achieved_goal"]
        last_rows = dataset.episode_ends + np.arange(len(dataset)) - dataset.final_observation_missing
        self._last_rows = self.to_device(last_rows)
        # A goal needs a real next observation, and a step without one has no logged reward to contribute here.
        is_usable, last_steps = np.ones(self.buffer_size, dtype=bool), dataset.episode_ends - 1
        is_usable[last_steps] = ~dataset.final_observation_missing | self._get_terminations()[last_steps]
        self.steps = self.to_device(np.flatnonzero(is_usable).astype(dataset.step_episodes.dtype))

    def _get_terminations(self) -> np.ndarray:
        """Ignore flags from which the recording continues: they mark the logged goal, which is replaced."""
        data = self.dataset
        marks_goals = data.terminations.sum() > data.episode_terminated.sum()
        return np.zeros_like(data.terminations) if marks_goals else data.terminations

    def _get_step_rewards(self) -> np.ndarray:
        return np.broadcast_to(-1.0, self.buffer_size)

    def sample(  # type: ignore[override]
        self, batch_size: int, env: object = None, generator: th.Generator | None = None
    ) -> TransitionSamples:
        indices = self.sample_integers(len(self.steps), 2 * batch_size, generator)
        steps, random_steps = gather(self.steps, indices).chunk(2)
        episodes = gather(self.step_episodes, steps)
        rows, last_rows = steps + episodes, gather(self._last_rows, episodes)
        kinds, quantiles = th.rand(2, batch_size, generator=generator, device=self.device)
        offsets = th.where(kinds < self.next_share, 0, (-quantiles).log1p() / np.log(self.gamma)).long() + 1
        random_rows = random_steps + gather(self.step_episodes, random_steps)
        goal_rows = th.where(kinds < 1 - self.random_share, th.minimum(rows + offsets, last_rows), random_rows)
        goals = gather(self._goals, goal_rows)

        window = rows[:, None] + th.arange(1, self.n_steps + 1, device=self.device)
        matches = gather_windows(self._goals, th.minimum(window, last_rows[:, None])) == goals[:, None]
        is_at_goal = matches.reshape(batch_size, self.n_steps, -1).all(dim=2) & (window <= last_rows[:, None])
        reached, first = is_at_goal.max(dim=1, keepdim=True)
        samples = self.get_windows(steps)
        min_return = -1 / (1 - self.gamma)
        rewards = th.where(samples.dones > 0, min_return, samples.rewards)
        if self.history > 1:
            goals = goals[:, None].expand_as(samples.observations["desired_goal"])
        return samples._replace(
            observations=samples.observations | {"desired_goal": goals},
            next_observations=samples.next_observations | {"desired_goal": goals},
            rewards=th.where(reached, min_return * (1 - self._discounts[first + 1]), rewards),
            dones=th.maximum(samples.dones, reached),
        )

    @cached_property
    def reference_returns(self) -> dict[str, float]:
        """Only the upper bound, because the logged returns are those of other goals."""
        return {"max_return": -1.0}
