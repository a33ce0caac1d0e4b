"""Conversion of a dataset's arrays from one encoding to another. Each function returns the fields that change."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from gymnasium import spaces

from sb3_rvs.common.trees import Tree
from sb3_rvs.data.columns import ACTION_VALUES_KEY, actions
from sb3_rvs.data.columns.observations import ObservationEncoding
from sb3_rvs.data.columns.values import Value, extend_values, format_values, has_text


class Encoded(Protocol):
    """The fields of ``OfflineDataset`` that depend on an encoding."""

    observations: Tree
    actions: np.ndarray
    action_space: spaces.Space
    episode_lengths: np.ndarray
    episode_extras: list[dict[str, Tree]]
    metadata: dict[str, Tree]

    @property
    def action_masks(self) -> np.ndarray | None: ...


def convert_observations(data: Encoded, target: ObservationEncoding) -> dict[str, Tree]:
    """Encode the observations with ``target``, by column name or, if they have none, by position."""
    source = ObservationEncoding.from_metadata(data.metadata)
    if source is None and not target.is_identity and not isinstance(data.observations, Mapping):
        source = target.identity if data.observations[0].size == sum(target.widths.values()) else None
    if source is None or (source == target and source.aliases == target.aliases):
        return {}
    if source == target:
        aliases = {n: [*dict.fromkeys(x + source.aliases.get(n, []))] for n, x in target.aliases.items()}
        return {"metadata": replace(target, aliases={**source.aliases, **aliases}).update_metadata(data.metadata)}
    cells = _decode_columns(data, source, target)
    observations = (target := target.add_aliases(cells)).encode(cells)
    if isinstance(observations, dict) and isinstance(data.observations, Mapping):  # Images have no encoding.
        observations |= {key: rows for key, rows in data.observations.items() if key not in source.entries}
    changes = {"observations": observations, "metadata": target.update_metadata(data.metadata)}
    is_reordered = source.is_identity and target.is_identity and source.groups.keys() == target.groups.keys()
    return changes if is_reordered else changes | {"observation_space": target.make_space(observations)}


def merge_encodings(parts: Sequence[Encoded]) -> ObservationEncoding | None:
    """Return an encoding with the first part's column order that covers all ``parts``, or None if none has names."""
    named = [(part, encoding) for part in parts if (encoding := ObservationEncoding.from_metadata(part.metadata))]
    if not named:
        return None
    merged = named[0][1]
    if any(encoding != merged and not (encoding.is_identity and merged.is_identity) for _, encoding in named):
        categorical: dict[str, list[Value]] = {name: [] for _, encoding in named for name in encoding.categories}
        for part, encoding in named:
            merged = merged.extend(_decode_columns(part, encoding, merged), {**categorical, **encoding.categories})
    return merged


def _decode_columns(data: Encoded, source: ObservationEncoding, target: ObservationEncoding) -> dict[str, np.ndarray]:
    if source.widths != target.widths:
        raise ValueError(
            f"These observations have the keys and widths {source.widths}, but the earlier ones have {target.widths}. "
            "Select the same keys with load_dataset(observation_keys=...)."
        )
    return source.decode(data.observations)


def convert_actions(data: Encoded, values: actions.ActionValues | None, space: spaces.Space) -> dict[str, Tree]:
    """Express the actions and their masks in ``space``: as the codes of ``values`` or, if that is None, as logged.

    Consecutive integers need no codes.
    """
    source = data.metadata.get(ACTION_VALUES_KEY)
    if source == values:
        return {}
    if values is not None and actions.are_consecutive(values):
        values = None
    if (
        values is None
        and source is not None
        and not any(map(has_text, numbers := actions.replace_boolean_words(source)))
    ):
        source = numbers
    logged = data.actions if source is None else actions.decode_actions(data.actions, source)
    metadata = {key: value for key, value in data.metadata.items() if key != ACTION_VALUES_KEY}
    if values is not None:
        metadata[ACTION_VALUES_KEY] = values
    elif text := next(filter(has_text, source or ()), None):
        raise ValueError(
            f"The actions are text ({format_values(text)}), but {space} takes numbers. Replace the text with "
            "numbers, or omit env=, action_space= and discrete=False."
        )
    converted = logged if values is None else actions.encode_actions(logged, values)
    changes = {"actions": converted, "action_space": space, "metadata": metadata}
    if data.action_masks is not None and not isinstance(space, spaces.Box):
        old, new = source or actions.list_space_values(data.action_space), values or actions.list_space_values(space)
        parts = np.split(actions.convert_masks(data.action_masks, old, new), np.cumsum(data.episode_lengths)[:-1])
        changes["episode_extras"] = [
            extras | {"infos": (extras.get("infos") or {}) | {"action_masks": masks}}
            for extras, masks in zip(data.episode_extras, parts, strict=True)
        ]
    return changes


def merge_action_values(parts: Sequence[Encoded]) -> actions.ActionValues | None:
    """Return the values of the actions of all ``parts``, or None if no part has codes or masks."""
    if not any(ACTION_VALUES_KEY in part.metadata or part.action_masks is not None for part in parts):
        return None
    merged: actions.ActionValues = []
    for part in parts:
        if (values := part.metadata.get(ACTION_VALUES_KEY)) is None:
            has_masks = part.action_masks is not None
            values = actions.list_space_values(part.action_space) if has_masks else None
            values = values or actions.list_logged_values(part.actions)
        if merged and len(merged) != len(values):
            raise ValueError(f"Cannot join actions with {len(merged)} and {len(values)} dimensions.")
        pairs = zip(merged or values, values, strict=True)
        # The order of the first part's masks is kept, unless actions are added.
        merged = [list(old) if set(new) <= set(old) else extend_values(old, new) for old, new in pairs]
    return merged
