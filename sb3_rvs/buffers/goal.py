"""RvS-G's outcome: a state that the episode reached later."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_rvs.buffers.base import OutcomeBuffer
from sb3_rvs.buffers.tensors import gather
from sb3_rvs.common.checks import check_count
from sb3_rvs.common.trees import Tree, iter_leaves, take_rows
from sb3_rvs.data.dataset import OfflineDataset

# The default goal is the most typical last state of this fraction of the best episodes.
GOAL_FRACTION = 0.05


class GoalRelabelingBuffer(OutcomeBuffer):
    """Labels a step with a goal that its episode reached strictly later, at most ``horizon`` steps later.

    The goal is the observation's ``achieved_goal`` if it has one, and otherwise the whole observation.

    :param goal_columns: Use these columns of the observation (of its ``observation`` entry, for a Dict).
    :param goal_fn: Use this function, from a batch of NumPy observations to a batch of goals.
    :param sampling: ``"pairs"`` samples every pair of an episode's states equally often, as the RvS authors' code
        does, and weights episodes by their length. ``"future"`` samples a uniform episode, a uniform step of it, and a
        uniform later state.
    :param n_candidates: Every second sample is the one with the farthest goal among this many. Undirected data
        rarely moves far, so these samples teach distant goals, and the others teach the final approach.
    """

    def __init__(
        self,
        dataset: OfflineDataset,
        device: th.device | str = "auto",
        horizon: int | None = None,
        goal_columns: Sequence[int] | None = None,
        goal_fn: Callable[[Tree], Tree] | None = None,
        sampling: Literal["pairs", "future"] = "pairs",
        n_candidates: int = 4,
    ) -> None:
        if sampling not in ("pairs", "future"):
            raise ValueError(f"sampling must be 'pairs' or 'future', not {sampling!r}.")
        if goal_columns is not None and goal_fn is not None:
            raise ValueError("Pass goal_columns or goal_fn, not both.")
        self.goal_columns, self.goal_fn, self.sampling = goal_columns, goal_fn, sampling
        self.n_candidates = check_count(n_candidates, "n_candidates")
        super().__init__(dataset, device, horizon)

        # Each episode's states 0 to last_states[e] are real; a repeated final observation is not.
        self._last_states = dataset.episode_lengths - dataset.final_observation_missing
        if not self._last_states.any():
            raise ValueError(
                "No step has a later observation to serve as its goal: every episode has one step, "
                "and the data has no 'next_observations'."
            )
        weights = self._last_states if sampling == "pairs" else np.sign(self._last_states)
        self._weighted_episodes = self.to_device(np.arange(len(dataset), dtype=np.int32).repeat(weights))
        self._episodes = self.to_device({"start": dataset.episode_starts, "last": self._last_states})
        goals = dict(iter_leaves(self.outcomes))
        self._distance_weights = {
            name: _compute_inverse_std(goals[name]).to(self.device)
            for name, space in iter_leaves(self.outcome_space)
            if isinstance(space, spaces.Box) and not is_image_space(space)
        }
        achieved: Tree = dataset.observations["achieved_goal"] if has_goals(dataset.observation_space) else None
        self.follows_desired_goal = self.outcome_table is achieved or np.array_equal(self.outcome_table, achieved)

    def compute_outcomes(self) -> Tree:
        """Return the goal that each row of ``dataset.observations`` achieves."""
        observations = self.dataset.observations
        if self.goal_fn is not None:
            return self.goal_fn(observations)
        return get_achieved_goals(observations, self.goal_columns)

    def _make_table(self) -> tuple[spaces.Space, Tree]:
        goals = self.compute_outcomes()
        parts = dict(iter_leaves(self.dataset.observations)) | {"": self.dataset.observations}
        part_spaces = dict(iter_leaves(self.observation_space)) | {"": self.observation_space}
        for name, part in parts.items():
            if goals is part:  # it keeps its space, so that a Discrete goal is one-hot encoded
                return part_spaces[name], goals
        return self._check_table(goals, "goals", self.buffer_size + len(self.dataset), "observations")

    def default_command(self) -> Tree:
        """Return the best episodes' last state nearest to their median. Unlike a mean, it is a real state."""
        data = self.dataset
        best = data.best_episodes(GOAL_FRACTION) if data.has_rewards else np.arange(len(data))
        ends = data.episode_starts[best] + best + self._last_states[best]
        goals = self._get_scaled_goals(self.to_device(ends))
        typical = (goals - goals.median(dim=0).values).square().sum(dim=1).argmin()
        return take_rows(self.outcome_table, ends[int(typical)])

    def sample_late_goals(self, by_length: bool, fraction: float, count: int, rng: np.random.Generator) -> list[Tree]:
        """Sample from the last ``fraction`` of the steps of that fraction of the episodes, the best or the longest."""
        data = self.dataset
        episodes = rng.choice(data.best_episodes(fraction, data.episode_lengths if by_length else None), count)
        last = self._last_states[episodes]
        times = last - rng.integers(np.ceil(fraction * last).clip(min=1))
        rows = data.episode_starts[episodes] + episodes + times
        return [copy.deepcopy(take_rows(self.outcome_table, row)) for row in rows]

    def sample_indices(self, count: int, generator: th.Generator | None) -> tuple[th.Tensor, th.Tensor]:
        n_candidates = self.n_candidates if self._distance_weights else 1
        total = count * n_candidates
        episodes = gather(self._weighted_episodes, self.sample_integers(len(self._weighted_episodes), total, generator))
        bounds = gather(self._episodes, episodes)
        now, later = self._sample_times(bounds["last"], generator)
        steps, goal_rows = bounds["start"] + now, bounds["start"] + episodes + later
        if n_candidates == 1:
            return steps, goal_rows
        distances = (self._get_scaled_goals(goal_rows) - self._get_scaled_goals(steps + episodes)).square().sum(dim=1)
        selected = distances.view(count, -1).argmax(dim=1)
        selected[::2].zero_()
        selected += th.arange(0, total, n_candidates, device=self.device)
        return gather(steps, selected), gather(goal_rows, selected)

    def _sample_times(self, last: th.Tensor, generator: th.Generator | None) -> tuple[th.Tensor, th.Tensor]:
        """Return an earlier and a later time in [0, ``last``] for each episode."""
        count = len(last)
        if self.sampling == "future":
            now = self.sample_integers(last, count, generator)
            return now, now + 1 + self.sample_integers((last - now).clamp(max=self.horizon), count, generator)
        span = last.clamp(max=self.horizon)
        offset = self.sample_integers(last - span + 1, count, generator)
        first = self.sample_integers(span + 1, count, generator)
        second = self.sample_integers(span, count, generator)
        second += second >= first
        return offset + th.minimum(first, second), offset + th.maximum(first, second)

    def _get_scaled_goals(self, rows: th.Tensor) -> th.Tensor:
        """Return the continuous parts of these goals, in units of their standard deviations."""
        goals = dict(iter_leaves(self.outcomes))
        parts = [gather(goals[name], rows).reshape(len(rows), -1) * x for name, x in self._distance_weights.items()]
        return th.cat(parts, dim=1) if parts else th.zeros(len(rows), 1)


def get_achieved_goals(observations: Tree, columns: Sequence[int] | None) -> Tree:
    """Return the goals that a batch of observations achieves: ``columns``, else ``achieved_goal``, else everything."""
    is_dict = isinstance(observations, Mapping)
    if columns is None:
        return observations["achieved_goal"] if is_dict and "achieved_goal" in observations else observations
    vectors = observations.get("observation") if is_dict else observations
    if vectors is None or vectors.ndim != 2:
        found = {name or "observations": tuple(part.shape[1:]) for name, part in iter_leaves(observations)}
        raise ValueError(f"goal_columns needs vectors, not the shapes {found}. Pass goal_fn instead.")
    try:
        return vectors[:, list(columns)]
    except IndexError as error:
        raise ValueError(f"goal_columns {columns} do not fit the observations: {error}.") from error


def has_goals(space: spaces.Space) -> bool:
    """Return whether the observations are those of a goal environment."""
    return isinstance(space, spaces.Dict) and {"achieved_goal", "desired_goal"} <= space.keys()


def _compute_inverse_std(rows: th.Tensor) -> th.Tensor:
    std = rows[:: 1 + len(rows) // 100_000].cpu().double().reshape(-1, rows[0].numel()).std(dim=0)
    return th.where(std > 0, 1 / std, 0).float()
