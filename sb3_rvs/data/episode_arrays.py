"""The arrays of a dataset: their validation, their statistics, and access to single episodes."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import starmap
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from gymnasium import spaces

from sb3_rvs.common import spaces as space_utils
from sb3_rvs.common.action_masks import check_action_masks
from sb3_rvs.common.trees import Tree, iter_leaves, take_rows
from sb3_rvs.data.episodes import STEP_FIELDS, Episode, concatenate_fields, concatenate_infos, get_episode_fields
from sb3_rvs.data.storage.memory import use_memmap_directory
from sb3_rvs.data.validation import as_column, as_flags, as_masks, as_numbers, find_invalid_propensity

#: The value of ``metadata["relabeled"]`` for rewards that belong to a task which their source does not name.
UNKNOWN_TASK = "unknown task"


@dataclass(eq=False, repr=False)
class EpisodeArrays:
    """The base class of :class:`OfflineDataset`, which describes the fields."""

    observations: Tree
    actions: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    truncations: np.ndarray
    episode_lengths: np.ndarray
    observation_space: spaces.Space
    action_space: spaces.Space
    final_observation_missing: np.ndarray
    episode_partial: np.ndarray
    episode_extras: list[dict[str, Any]]
    has_rewards: bool = True
    spaces_inferred: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)
    partial: bool = False
    cache: Path | None = None
    episode_end_unknown: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=bool))
    #: Whether the reader had only the time limit to determine where episodes are truncated.
    needs_time_limit = False
    #: Whether the source left open if the actions are discrete.
    action_type_inferred = False
    #: The image files that the source names, as ``compute_fingerprint`` takes them.
    linked_files = cast("Sequence[str]", ())

    def __post_init__(self) -> None:
        self.episode_starts = np.cumsum(self.episode_lengths) - self.episode_lengths
        self.episode_ends = self.episode_starts + self.episode_lengths
        if not len(self.episode_end_unknown):
            self.episode_end_unknown = np.zeros(self.n_episodes, dtype=bool)
        for name, space in (("observations", self.observation_space), ("actions", self.action_space)):
            values = getattr(self, name)
            is_read_only = all(isinstance(x, np.ndarray) and not x.flags.writeable for _, x in iter_leaves(values))
            validated = values if self.cache and is_read_only else as_numbers(values, name)
            setattr(self, name, space_utils.fit_to_space(validated, space, name))
        self.rewards = as_column(self.rewards, "rewards")
        self.terminations = as_flags(self.terminations, "terminations")
        self.truncations = as_flags(self.truncations, "truncations")

    @classmethod
    def from_episodes(
        cls,
        episodes: Iterable[Episode],
        observation_space: spaces.Space | None,
        action_space: spaces.Space | None,
        expected_rows: int = 0,
        **details: Any,
    ) -> Self:
        """Concatenate ``episodes`` into a dataset, skipping empty ones. A space that is None is inferred.

        :param expected_rows: The approximate number of observations. An estimate reduces peak memory.
        :param details: The optional fields of the class.
        """
        with use_memmap_directory(details.get("cache")):
            fields = concatenate_fields(starmap(get_episode_fields, enumerate(filter(len, episodes))), expected_rows)
        if observation_space is None:
            observation_space = space_utils.infer_observation_space(fields["observations"])
        if action_space is None:
            action_space = space_utils.infer_action_space(fields["actions"])
        return cls(**fields, observation_space=observation_space, action_space=action_space, **details)

    @classmethod
    def from_parts(cls, parts: Sequence[Self], **details: Any) -> Self:
        """Concatenate the datasets ``parts``, which must have the same spaces. ``details`` sets optional fields."""
        with use_memmap_directory(details.get("cache")):
            fields = concatenate_fields(map(vars, parts), sum(part.n_transitions + len(part) for part in parts))
        observation_space, action_space = parts[0].observation_space, parts[0].action_space
        return cls(**fields, observation_space=observation_space, action_space=action_space, **details)

    @property
    def n_episodes(self) -> int:
        return len(self.episode_lengths)

    @property
    def n_transitions(self) -> int:
        return len(self.actions)

    @property
    def episode_returns(self) -> np.ndarray:
        """The undiscounted sum of each episode's rewards."""
        return np.add.reduceat(self.rewards, self.episode_starts, dtype=np.float64)

    @property
    def episode_terminated(self) -> np.ndarray:
        """Whether each episode was terminated, as opposed to truncated by a time limit or the end of the log."""
        return self.terminations[self.episode_ends - 1]

    @property
    def env_id(self) -> str | None:
        """The id of the environment in the metadata, or None."""
        return json.loads(self.metadata.get("env_spec") or "{}").get("id")

    @property
    def time_limit(self) -> int | None:
        """The environment's maximum number of steps per episode, or None if it is unknown."""
        if "time_limit" in self.metadata:
            return self.metadata["time_limit"]
        spec = self.metadata.get("eval_env_spec") or self.metadata.get("env_spec")
        return json.loads(spec).get("max_episode_steps") if spec else None

    @property
    def horizon(self) -> int:
        """The time limit if it is known, and otherwise the length of the longest episode."""
        return self.time_limit or int(self.episode_lengths.max())

    @cached_property
    def step_episodes(self) -> np.ndarray:
        """The index of the episode that each step belongs to."""
        dtype = np.int32 if self.n_transitions + len(self) < 2**31 else np.int64  # torch has no smaller index dtype.
        return np.repeat(np.arange(len(self), dtype=dtype), self.episode_lengths)

    @cached_property
    def action_masks(self) -> np.ndarray | None:
        """The valid actions at each step, as booleans of shape ``(n_transitions, flag_count)``, or None.

        The layout is MaskablePPO's. If only some episodes have masks, the others allow every action.
        """
        if (values := concatenate_infos(self.episode_extras, self.episode_lengths, "action_masks", True)) is None:
            return None
        check_action_masks(masks := as_masks(values), self.actions, self.action_space)
        return masks

    @cached_property
    def propensities(self) -> np.ndarray | None:
        """The logging policy's probability, or density, of each logged action. None unless every episode has them."""
        if (values := concatenate_infos(self.episode_extras, self.episode_lengths, "propensities")) is None:
            return None
        propensities = as_column(values, "propensities").astype(np.float64)
        if invalid := find_invalid_propensity(propensities, not isinstance(self.action_space, spaces.Box)):
            raise ValueError(f"In row {invalid[0]} of 'propensities': {invalid[1]}")
        return propensities

    def check_decisions(self) -> Self:
        """Return the dataset, or raise ``ValueError`` if its masks or propensities do not fit its actions.

        The constructor does not check them, because an environment may still replace an inferred action space.
        """
        _ = self.action_masks, self.propensities
        return self

    def __len__(self) -> int:
        return self.n_episodes

    def __iter__(self) -> Iterator[Episode]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Episode:
        if isinstance(index, slice):
            raise ValueError("To get several episodes, use select, as in dataset.select(range(3)).")
        index = range(len(self))[index]
        start, end = self.episode_starts[index], self.episode_ends[index]
        return Episode(
            take_rows(self.observations, slice(start + index, end + index + 1)),
            **{name: getattr(self, name)[start:end] for name in STEP_FIELDS},
            final_observation_missing=bool(self.final_observation_missing[index]),
            partial=bool(self.episode_partial[index]),
            end_unknown=bool(self.episode_end_unknown[index]),
            **self.episode_extras[index],
        )

    def best_episodes(
        self, fraction: float, scores: np.ndarray | None = None, unreliable: np.ndarray | bool = False
    ) -> np.ndarray:
        """Return the indices of the top ``fraction`` of episodes, best first. Partial episodes rank last.

        :param scores: One score per episode. The default is ``episode_returns``.
        :param unreliable: A mask of additional episodes to rank last.
        """
        if not 0 < fraction <= 1:
            raise ValueError(f"top_fraction must be above 0 and at most 1, not {fraction}.")
        if scores is None:
            self.require_rewards("Ranking episodes by return")
            scores = self.episode_returns
        ranking = np.lexsort((-scores, self.episode_partial | unreliable))
        return ranking[: max(1, math.ceil(round(fraction * len(self), 6)))]

    def require_rewards(self, purpose: str) -> None:
        """Raise ``ValueError`` if the dataset has no rewards. ``purpose`` names the operation that needs them."""
        if not self.has_rewards and self.metadata.get("relabeled") == UNKNOWN_TASK:
            raise ValueError(
                f"{purpose} needs the rewards of env's task. ExORL's files do not name the task of their rewards, and "
                "only the sb3_rvs control tasks can recompute them, from infos['physics']. If the stored rewards are "
                "the right ones, pass dataset.with_rewards(dataset.rewards, env_id). Otherwise, use relabel."
            )
        if not self.has_rewards:
            raise ValueError(f"{purpose} needs rewards, but the dataset has no 'rewards'. Add them with relabel.")

    def require_known_ends(self, purpose: str, is_relevant: np.ndarray | bool = True) -> None:
        """Raise ``ValueError`` if an episode in the mask ``is_relevant`` has an unknown end."""
        if (unknown := np.flatnonzero(self.episode_end_unknown & is_relevant)).size:
            raise ValueError(
                f"{purpose} depends on how episodes ended, but the data does not say that for {len(unknown)} of "
                f"{len(self)} episodes, such as episode {unknown[0]} of {self.episode_lengths[unknown[0]]} steps. Pass "
                "episode_end='terminated' to load_dataset if they ended in a terminal state, or "
                "episode_end='truncated' if a time limit or the logger stopped it. If both occur, pass time_limit= "
                "or add 'terminals' and 'timeouts' to the data."
            )

    def mark_unfinished_tail(self) -> None:
        """Mark the last episode as partial if it was truncated early. Loggers flag the log's end as a timeout."""
        truncated_lengths = self.episode_lengths[:-1][~self.episode_terminated[:-1]]
        full_length = min(self.time_limit or np.inf, truncated_lengths.min(initial=self.episode_lengths.max()))
        if not self.episode_terminated[-1] and self.episode_lengths[-1] < full_length:
            self.episode_partial[-1] = True
