"""Where a policy acts differently from the log: its actions beside the logged ones, in segments of the data."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_rvs.algorithms.auto_diagnosis import MAX_ARRAY_SIZE
from sb3_rvs.common.trees import iter_leaves, take_rows
from sb3_rvs.data.columns import ACTION_COLUMNS_KEY
from sb3_rvs.data.columns.observations import ObservationEncoding
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.evaluation.offline import StepCoverage

# A numeric column with more distinct values than this is split at its quartiles.
MAX_VALUES = 12
MIN_SEGMENT_STEPS = 30
# A segment is notable if the size of its difference exceeds that of all steps by this much.
MIN_EXCESS = 0.05


class Difference(NamedTuple):
    """One action dimension in the steps that meet ``condition``.

    :param size: For discrete actions, the total variation distance between the two distributions. For continuous
        ones, the distance between the two means, in standard deviations of all logged actions.
    :param logged: The most frequent values and their fractions, or the mean. ``policy`` is the same for the policy.
    :param coverage: The fraction of these steps at which the data covers the policy's action.
    """

    condition: str
    action_name: str
    step_count: int
    size: float
    logged: str
    policy: str
    coverage: float


class ActionComparison:
    """The logged actions and a policy's, with the log's own values, at the steps of ``sample``."""

    def __init__(self, data: OfflineDataset, sample: StepCoverage) -> None:
        self.data, self.sample, self.is_discrete = data, sample, not isinstance(data.action_space, spaces.Box)
        both = data.actions[sample.steps], sample.actions
        #: Each has the shape (step_count, action_dim).
        self.logged, self.policy = (data.decode_actions(x).reshape(len(sample.steps), -1) for x in both)
        self.names = (
            [f"action[{index}]" for index in range(self.logged.shape[1])] if self.logged[0, 1:].size else ["action"]
        )
        for name, (start, stop) in (data.metadata.get(ACTION_COLUMNS_KEY) or {}).items():
            self.names[start:stop] = [f"{name}[{i}]" for i in range(stop - start)] if stop - start > 1 else [name]

    def compare_all_steps(self) -> list[Difference]:
        """Return one result per action dimension."""
        return self._compare_segment("all steps", np.ones(len(self.logged), dtype=bool))

    def find_largest_differences(self, count: int) -> list[Difference]:
        """Return the segments that differ most, and more than all steps do, each with its most different dimension."""
        segments = (segment for column in self._iter_columns() for segment in _iter_segments(*column))
        found = [max(self._compare_segment(*segment), key=lambda x: x.size) for segment in segments]
        threshold = max(x.size for x in self.compare_all_steps()) + MIN_EXCESS
        return sorted((x for x in found if x.size > threshold), key=lambda x: -x.size)[:count]

    def _compare_segment(self, condition: str, mask: np.ndarray) -> list[Difference]:
        differences, coverage = [], float(self.sample.is_covered[mask].mean())
        for name, all_logged, all_policy in zip(self.names, self.logged.T, self.policy.T, strict=True):
            logged, policy = all_logged[mask], all_policy[mask]
            if self.is_discrete:
                values, codes = np.unique(np.concatenate([logged, policy]).astype(str), return_inverse=True)
                first, second = (np.bincount(part, minlength=len(values)) / len(part) for part in np.split(codes, 2))
                size, texts = (
                    np.abs(first - second).sum() / 2,
                    [_describe_fractions(values, x) for x in (first, second)],
                )
            else:
                size = abs(logged.mean() - policy.mean()) / (all_logged.std() or 1)
                texts = [f"{actions.mean():.4g} ± {actions.std():.2g}" for actions in (logged, policy)]
            differences.append(Difference(condition, name, len(logged), float(size), texts[0], texts[1], coverage))
        return differences

    def _iter_columns(self) -> Iterator[tuple[str, np.ndarray, bool]]:
        """Yield each scalar observation column's name and values, and whether they are categories."""
        data, steps = self.data, self.sample.steps
        rows = steps + data.step_episodes[steps]
        if (encoding := ObservationEncoding.from_metadata(data.metadata)) is not None:
            named = encoding.decode(take_rows(data.observations, rows))
            arrays = [(name, cells, name in encoding.categories) for name, cells in named.items()]
        else:
            leaves = dict(iter_leaves(data.observation_space, "observation"))
            arrays = [
                (name, array[rows].reshape(len(rows), -1), not isinstance(leaves[name], spaces.Box))
                for name, array in iter_leaves(data.observations, "observation")
                if array[0].size <= MAX_ARRAY_SIZE
            ]
        for name, cells, is_categorical in arrays:
            for index, values in enumerate(cells.T):
                yield f"{name}[{index}]" if cells.shape[1] > 1 else name, values, is_categorical


def _describe_fractions(values: np.ndarray, fractions: np.ndarray) -> str:
    indices = np.argsort(-fractions, kind="stable")[:3]
    return ", ".join(f"{values[index]} ({fractions[index]:.0%})" for index in indices if fractions[index])


def _iter_segments(name: str, values: np.ndarray, is_categorical: bool) -> Iterator[tuple[str, np.ndarray]]:
    """Yield conditions on one column, each with the mask of the steps that meet it, unless these are few or all."""
    is_missing = (values != values) | (values == None)  # noqa: E711
    present = values[~is_missing]
    distinct, counts = np.unique(present.astype(str) if is_categorical else present, return_counts=True)
    segments = [(f"{name} is missing", is_missing)]
    if is_categorical:
        texts = values.astype(str)
        segments += [(f"{name} = {value}", texts == value) for value in distinct[counts >= MIN_SEGMENT_STEPS]]
    elif len(distinct) <= MAX_VALUES:
        segments += [(f"{name} = {value:.6g}", values == value) for value in distinct]
    else:
        for part in np.unique(quartiles := np.searchsorted(np.quantile(present, [0.25, 0.5, 0.75]), values)):
            if (mask := (quartiles == part) & ~is_missing).any():
                segments.append((f"{values[mask].min():.4g} ≤ {name} ≤ {values[mask].max():.4g}", mask))
    yield from ((text, mask) for text, mask in segments if MIN_SEGMENT_STEPS <= mask.sum() < len(mask))
