"""Renaming a log's arrays to D4RL's names, from the names that other libraries use and from ``keys=``."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from sb3_rvs.common.trees import Tree, iter_leaves, nest_paths
from sb3_rvs.data.episodes import DECISION_INFOS
from sb3_rvs.data.steps.fields import FLAG_ALIASES
from sb3_rvs.data.validation import as_array, as_flags, check_row_counts

#: For each role, the name of its array or group, several names to concatenate, or None to ignore the role.
type ArrayKeys = Mapping[str, str | Sequence[str] | None] | None

_ALIASES = {
    "observations": ("obs", "observation", "states", "state"),
    "actions": ("acts", "action"),
    "rewards": ("rews", "reward"),
}
_VECTOR_ROLES = ("observations", "next_observations", "actions")
ROLES = (*_VECTOR_ROLES, "rewards", *FLAG_ALIASES, "episode", "episode_starts", "masks", "valids", *DECISION_INFOS)
ROLES += ("infos",)


def check_keys(keys: ArrayKeys, roles: Sequence[str] = ROLES, list_roles: Sequence[str] = _VECTOR_ROLES) -> dict:
    """Return ``keys`` as a dict, or raise ``ValueError`` if it does not map ``roles`` to names."""
    if keys is not None and not isinstance(keys, Mapping):
        raise ValueError(f"keys must map roles to array names, as in {{'observations': 'states'}}, not {keys!r}.")
    for role, source in (keys or {}).items():
        if role not in roles:
            raise ValueError(f"keys has the unknown role {role!r}. The roles are: {', '.join(roles)}.")
        is_list = isinstance(source, list | tuple) and source and all(isinstance(name, str) for name in source)
        if not (source is None or isinstance(source, str) or (is_list and role in list_roles)):
            expected = "an array name or a list of them" if role in list_roles else "an array name"
            raise ValueError(f"keys['{role}'] must be {expected}, not {source!r}.")
    return dict(keys or {})


def rename_arrays(arrays: Mapping[str, Tree], keys: ArrayKeys) -> dict[str, Tree]:
    """Return ``arrays`` as a nested dict with each role under its standard name. On-disk arrays stay on disk.

    The role ``episode``, an id per row, is converted to ``episode_starts``.
    """
    arrays, sources = nest_paths(arrays), check_keys(keys)
    for role, aliases in _ALIASES.items():
        if role not in sources:
            names = [name for name in (role, *aliases) if name in arrays and name not in sources.values()]
            if len(names) > 1 and names[0] != role:
                raise ValueError(f"Both '{names[0]}' and '{names[1]}' may be the {role}. Choose one in keys=.")
            sources[role] = next(iter(names), None)
    if "next_observations" not in sources:
        sources["next_observations"] = _find_next_observations(arrays, sources["observations"])
    selected = {role: _read_source(arrays, role, source) for role, source in sources.items() if source is not None}
    for role in ("observations", "actions"):
        if role not in selected:
            remedy = f"Name the array with keys={{'{role}': NAME}}."
            raise ValueError(f"The data has no '{role}'. It has: {_list_names(arrays)}. {remedy}")
    if isinstance(selected["actions"], Mapping):
        raise ValueError("'actions' must be one array, not a dict. To concatenate its entries, list them in keys=.")
    if "episode" in selected:
        selected["episode_starts"] = _find_id_changes(selected.pop("episode"))
    if "episode_starts" in selected:
        starts = selected["episode_starts"] = as_flags(selected["episode_starts"], "episode_starts")
        check_row_counts({"actions": selected["actions"]}, len(starts), f"the episode marks have {len(starts)}")
    replaced = [*sources.values(), *(name for role in sources for name in FLAG_ALIASES.get(role, (role,)))]
    return {name: values for name, values in arrays.items() if name not in replaced} | selected


def _list_names(arrays: Mapping[str, Tree]) -> str:
    return ", ".join([path[1:] for path, _ in iter_leaves(arrays)][:20]) or "nothing, it is empty"


def _find_array(arrays: Tree, path: str) -> Tree:
    """Return the array or the group at ``path``, or None."""
    for name in path.strip("/").split("/"):
        arrays = arrays.get(name) if isinstance(arrays, Mapping) else None
    return arrays


def _find_next_observations(arrays: Mapping[str, Tree], source: str | Sequence[str] | None) -> str | list[str] | None:
    """Return the name of the successors of the observations ``source``, and never those of another array."""
    if source is None:
        return None
    matches = []
    for name in [source] if isinstance(source, str) else source:
        candidates = f"next_{name}", re.sub(r"[^/]+$", r"next_\g<0>", name)
        matches.append(next((path for path in candidates if _find_array(arrays, path) is not None), ""))
    if all(matches):
        return matches[0] if isinstance(source, str) else matches
    unpaired = (f"next_{name}" for name in ("observations", "obs") if name not in arrays)
    return next((name for name in unpaired if name in arrays), None)


def _read_source(arrays: Mapping[str, Tree], role: str, source: str | Sequence[str]) -> Tree:
    parts = {name: _find_array(arrays, name) for name in ([source] if isinstance(source, str) else source)}
    if missing := [name for name, values in parts.items() if values is None]:
        raise ValueError(f"keys['{role}'] names '{missing[0]}', which the data lacks. It has: {_list_names(arrays)}.")
    if isinstance(source, str):
        return parts[source]
    parts = {name: as_array(values, name) for name, values in parts.items()}
    if images := [name for name, array in parts.items() if array.ndim > 3]:
        raise ValueError(f"keys['{role}'] concatenates vectors, but '{images[0]}' has images. Pass its name alone.")
    row_count = len(parts[source[0]])
    check_row_counts(parts, row_count, f"'{source[0]}' has {row_count}")
    return np.hstack([array.reshape(row_count, -1) for array in parts.values()])


def _find_id_changes(values: Tree) -> np.ndarray:
    """Return a mask of the first row of each episode id."""
    if (array := np.asarray(values)).shape[1:] not in ((), (1,)) or not array.ndim:
        raise ValueError(f"'episode' must have one id per step, but has shape {array.shape}.")
    ids = array.ravel()
    is_start = np.append(True, ids[1:] != ids[:-1])[: len(ids)]
    if len(np.unique(ids[is_start])) < is_start.sum():
        raise ValueError("The rows of an 'episode' id are not consecutive. Sort the rows by episode and time.")
    return is_start
