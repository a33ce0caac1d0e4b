"""Assignment of table columns to roles, from the names and patterns in ``columns=`` or from default names."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from sb3_rvs.common.text import REPLACEMENT_CHARACTER, normalize_column_name, parse_number
from sb3_rvs.common.trees import Tree, iter_leaves, tree_map
from sb3_rvs.data.steps import EPISODE_COLUMN_PATTERN

type Header = Sequence[object]
#: The ``columns=`` argument. Each role has a name, a pattern, a list or dict of those, or None.
type ColumnSpec = Mapping[str, Tree]

_SUFFIX, _FLAG = r"(\d+|[_./\[].+)?", r"((is|next|time_?limit|episode|ep)[_.]?)?({})\??"
_UNIT = r"(_?[(\[].*)?"
# The default name patterns of each role. The first that matches is used. For observations, only one may match.
_DEFAULT_PATTERNS = {
    "actions": [f"(actions?|act){_SUFFIX}"],
    "rewards": [r"(next\.)?rewards?|rew"],
    "action_masks": [r"action_masks?([_.\d\[].*)?"],
    "propensities": ["propensit(y|ies)(_scores?)?", "action_prob(ability)?"],
    "episode": ["(episode|eps?|trajectory|traj)_?(id|index|idx|number|no)", "episodes?|ep|trajectory"],
    "terminals": [_FLAG.format("term|terminals?|terminated|terminations?")],
    "timeouts": [_FLAG.format("trunc|time_?outs?|truncated|truncations?")],
    "dones": [_FLAG.format("dones?")],
    "time": ["(time_?)?step", "frame_index", f"time_?stamp{_UNIT}", f"(date_?)?time{_UNIT}", f"date{_UNIT}"],
    "observations": [f"(observations?|obs){_SUFFIX}", f"states?{_SUFFIX}"],
    "next_observations": [],
}
_ROLES = (*_DEFAULT_PATTERNS, "categories")
#: The value of the role ``episode`` that makes each row an episode, unless a column has this name.
ROW_NUMBER = "row"
VECTOR_ROLES = ("observations", "next_observations", "actions")
# Columns with metadata about an action or an observation, which the default patterns exclude.
_METADATA_COLUMN = {
    "actions": re.compile(r"[_.](id|timestamp|masks?|logp|logits|dist_inputs|(log_?)?probs?|probability)([_.\d]|$)"),
    "observations": re.compile(r"^[a-z]+[_.](id|timestamp)$|^state_(in|out)_\d"),
}
# The affix of a column's next-step value, as in next_obs_0, obs_next_0, obs_0_next, nextObs and new_obs.
_NEXT_AFFIX = re.compile(r"^(next[_.]?|new_(?=obs|state))|[_.](next|new|prime)(?=[_.\d]|$)")
_POSSIBLE_NEXT_VALUE = re.compile(r"^next|([_.]next|_prime|_new)$")
_NUMBERED = re.compile(r"[a-z]+[\W_\d]+")
_INDEX_COLUMN = re.compile(r"(unnamed:_\d+)?")
ENVIRONMENT_COLUMN = re.compile(r"(env|environment|worker)(_?(id|idx|index))?")
ENCODING_HINT = "Pass the file's encoding, as in encoding='cp1252' for Excel's CSV, or save it as 'CSV UTF-8'."


class ReadOptions(NamedTuple):
    """The options of ``load_dataset`` that apply to each file."""

    columns: ColumnSpec
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    image_size: tuple[int, int] | None = None


def get_natural_sort_key(name: str) -> list[int | str]:
    """Return a key that sorts the numbers in ``name`` by value, so that 2 precedes 10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def check_roles(requested: object) -> None:
    """Raise ``ValueError`` if ``requested`` is not a valid ``columns=`` argument."""
    if not isinstance(requested, Mapping) or requested.keys() - _ROLES:
        raise ValueError(f"columns must be a dict with keys among {', '.join(_ROLES)}, not {requested!r}.")
    for role, names in requested.items():
        if isinstance(names, Mapping) and "observations" not in role:
            raise ValueError(f"The columns for '{role}' must be a name, a pattern or a list of them, not a dict.")


def resolve_columns(header: Header, requested: ColumnSpec) -> dict[str, Tree]:
    """Return the normalized names of the columns in ``header`` for each role that has columns."""
    names = [normalize_column_name(name) for name in header]
    columns: dict[str, Tree] = {}
    roles = {role: part for role, part in requested.items() if role != "categories"}
    assigned = {normalize_column_name(name) for _, part in iter_leaves(roles) for name in _as_list(part)}
    present = Counter(names)
    next_names = {base: name for name in names if (base := _NEXT_AFFIX.sub("", name, 1)) != name and base in present}
    for role in _DEFAULT_PATTERNS:
        unassigned = [name for name in names if name not in assigned and not _INDEX_COLUMN.fullmatch(name)]
        if role in ("observations", "actions"):  # A pattern must not leak next-step values to the policy.
            excluded = set(next_names.values())
            unassigned = [name for name in unassigned if name not in excluded]
        if role == "episode" and has_row_episodes(header, requested):
            found: Tree = []
        elif role in requested:
            found = tree_map(partial(_match_requested, present, unassigned, header), requested[role])
        elif role == "next_observations":
            observations = columns["observations"]
            has_all = set(map(next_names.get, flatten_names(observations))) <= set(unassigned)
            found = tree_map(lambda part: [next_names[name] for name in part], observations) if has_all else []
        else:
            found = _match_defaults(role, unassigned)
        if not found and role in ("observations", "actions"):
            raise ValueError(
                f"No column matches the default names for {role}. Name them, as in columns={{'observations': ['level', "
                f"'temp_*'], 'actions': 'valve'}}. {_format_header(header)}"
            )
        for name in flatten_names(found) if role in ("observations", "actions") else ():
            if name not in assigned and _POSSIBLE_NEXT_VALUE.search(name):
                raise ValueError(
                    f"The column '{name}' may contain a value of the next step, which a policy must not see. In "
                    f"columns=, list the {role} by their full names, with or without it."
                )
        if len(found) > 1 and role not in (*VECTOR_ROLES, "episode", "action_masks"):
            raise ValueError(f"'{role}' takes one column, but {found} all match. Choose one with columns=.")
        if found:
            columns[role] = found
            assigned.update(flatten_names(found))
    if duplicates := [name for name in flatten_names(columns) if present[name] > 1]:
        raise ValueError(f"More than one column is named '{duplicates[0]}', ignoring case and spacing. Rename one.")
    if overlap := set(flatten_names(columns["observations"])) & set(columns["actions"]):
        raise ValueError(f"'{min(overlap)}' is both an observation and an action, so a policy would only copy it.")
    vector_names = [*flatten_names(columns["observations"]), *columns["actions"]]
    if categories := _match_requested(present, vector_names, header, requested.get("categories")):
        if others := set(categories).difference(vector_names):
            raise ValueError(f"'{min(others)}' is listed under 'categories', but is no observation or action. Add it.")
        columns["categories"] = categories
    return columns


def select_columns(header: Header, columns: Mapping[str, Tree], options: ReadOptions) -> dict[str, int]:
    """Return the index in ``header`` of each column to read, by its normalized name.

    These are the ``columns``, those that may show other episode boundaries, and the first, which labels a summary row.
    With ``image_size``, any column may have image paths.
    """
    assigned = set(map(normalize_column_name, header) if options.image_size else flatten_names(columns))
    selected: dict[str, int] = {}
    for index, name in enumerate(map(normalize_column_name, header)):
        if not index or name in assigned or EPISODE_COLUMN_PATTERN.search(name) or ENVIRONMENT_COLUMN.fullmatch(name):
            selected.setdefault(name, index)
    return selected


def may_be_next_value(name: str) -> bool:
    return bool(_NEXT_AFFIX.search(name) or _POSSIBLE_NEXT_VALUE.search(name))


def has_column_indices(requested: ColumnSpec) -> bool:
    """Return whether ``requested`` has only indices, ``"*"`` and ``"row"``, so that a file needs no header."""
    names = {str(name) for _, part in iter_leaves(requested) for name in _as_list(part)} - {"*", ROW_NUMBER}
    return bool(names) and requested.keys() >= {"observations", "actions"} and all(map(str.isdecimal, names))


def has_row_episodes(header: Header, requested: ColumnSpec) -> bool:
    """Return whether ``requested`` declares each row an episode of its own."""
    names = list(map(normalize_column_name, _as_list(requested.get("episode"))))
    return names == [ROW_NUMBER] and ROW_NUMBER not in map(normalize_column_name, header)


def flatten_names(columns: Tree) -> list[str]:
    """Return all column names in ``columns``, which is a list or a nested dict of lists."""
    return [name for _, names in iter_leaves(columns) for name in names]


def _as_list(names: str | int | Iterable[object] | None) -> list[object]:
    return [] if names is None else [names] if isinstance(names, str | int) else list(names)


def _match_requested(names: Collection[str], unassigned: list[str], header: Header, patterns: Tree) -> list[str]:
    found = []
    for pattern in _as_list(patterns):
        name = normalize_column_name(pattern)
        expression = re.escape(name).replace(r"\*", ".*").replace(r"\?", ".")
        if not (matches := [name] if name in names else _match_regex(expression, unassigned)):
            raise ValueError(f"No unassigned column matches '{pattern}'. {_format_header(header)}")
        found += matches
    return list(dict.fromkeys(found))


def _match_defaults(role: str, names: list[str]) -> list[str]:
    if role in _METADATA_COLUMN:
        names = [name for name in names if not _METADATA_COLUMN[role].search(name)]
    candidates = [matches for pattern in _DEFAULT_PATTERNS[role] if (matches := _match_regex(pattern, names))]
    found, *others = candidates or [[]]
    forms = {"bare" if name.isalpha() else "numbered" if _NUMBERED.fullmatch(name) else "named": name for name in found}
    conflicts = [found[0], others[0][0]] if others and role == "observations" else list(forms.values())
    if len(conflicts) > 1:
        raise ValueError(f"{conflicts} may or may not all be {role}. Choose with columns=.")
    return found


def _match_regex(expression: str, names: list[str]) -> list[str]:
    """Return the ``names`` that match ``expression``, sorted by number if they differ only in their numbers."""
    found = [name for name in names if re.fullmatch(expression, name)]
    return sorted(found, key=get_natural_sort_key) if len({re.sub(r"\d+", "", name) for name in found}) == 1 else found


def _format_header(header: Header) -> str:
    quoted_names = [repr(str(name)) for name in header if str(name).strip()]
    text = f"Its columns are: {', '.join(quoted_names[:40])}{' and more' * (len(quoted_names) > 40)}."
    if REPLACEMENT_CHARACTER in text:
        return f"{text} These are not UTF-8. {ENCODING_HINT}"
    if any(isinstance(name, str) and parse_number(name.replace(",", "."), None) is not None for name in header):
        return f"{text} Without a header, pass indices, as in columns={{'observations': [0, 1], 'actions': 2}}."
    return text
