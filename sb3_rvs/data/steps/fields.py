"""The array names that a log may use, and the validation of each array."""

from collections.abc import Mapping

import numpy as np

from sb3_rvs.common.trees import Tree
from sb3_rvs.data.episodes import DECISION_INFOS
from sb3_rvs.data.storage.memory import copy_array
from sb3_rvs.data.validation import as_column, as_flags, as_masks, as_numbers, check_row_counts

FLAG_ALIASES = {
    "terminals": ("terminals", "terminal", "terminations", "terminated"),
    "timeouts": ("timeouts", "timeout", "truncations", "truncated"),
    "dones": ("dones", "done", "dones_float", "episode_done"),
    "episode_terminals": ("episode_terminals",),
}
FLAG_FIELDS = {alias: field for field, aliases in FLAG_ALIASES.items() for alias in aliases}
#: All names that are read, except for the optional ``infos``.
FIELD_NAMES = {"observations", "next_observations", "actions", "rewards", "masks", "valids", *FLAG_FIELDS}
FIELD_NAMES |= {*DECISION_INFOS}


def read_fields(steps: Mapping[str, Tree], require_ends: bool) -> dict[str, Tree]:
    """Return the validated arrays that define episodes, with the flags under D4RL's names.

    ``dones`` is returned only if no other array distinguishes its terminations from its truncations.
    """
    arrays = {n: as_numbers(steps[n], n) for n in ("observations", "actions", "next_observations") if n in steps}
    if "rewards" in steps:
        arrays["rewards"] = as_column(steps["rewards"], "rewards")
    if "action_masks" in steps:
        arrays["action_masks"] = as_masks(steps["action_masks"])
    if "propensities" in steps:
        arrays["propensities"] = as_column(steps["propensities"], "propensities")
    logged_flags = {name: as_flags(steps[name], name) for name in FLAG_FIELDS if name in steps}
    n_steps = len(arrays["actions"])
    check_row_counts(arrays | logged_flags, n_steps, f"'actions' has {n_steps}")
    if n_steps == 0:
        raise ValueError("The dataset is empty: 'actions' has no rows.")
    if require_ends and not logged_flags and "next_observations" not in arrays:
        raise ValueError(
            f"Nothing says where episodes end: add 'terminals' or 'timeouts' (all zeros for a single episode). "
            f"The data has: {', '.join(list(steps)[:20])}. To use an array with another name, pass keys=."
        )
    flags: dict[str, np.ndarray] = {}
    for name, values in logged_flags.items():
        if (rows := np.flatnonzero(flags.setdefault(FLAG_FIELDS[name], values) != values)).size:
            first_name = next(alias for alias in FLAG_ALIASES[FLAG_FIELDS[name]] if alias in steps)
            raise ValueError(
                f"'{first_name}' and '{name}' name the same flag, but differ at row {rows[0]}. Remove one, or rename "
                "them to 'terminals' (terminated), 'timeouts' (truncated) or 'dones' (either)."
            )
    return arrays | _normalize_flags(flags, steps, n_steps)


def _normalize_flags(flags: dict[str, np.ndarray], steps: Mapping[str, Tree], n_steps: int) -> dict[str, np.ndarray]:
    """Convert the flags from the convention of their format to D4RL's."""
    ogbench_flags = {}
    for name in ("masks", "valids"):  # An array with several columns is something else, such as action masks.
        if (values := copy_step_array(steps.get(name), n_steps)) is not None and values.size == n_steps:
            ogbench_flags[name] = as_flags(values, name)
    ends = flags.get("dones", flags.get("terminals"))
    if ends is not None and not flags.keys() & {"timeouts", "episode_terminals"}:
        has_equal_lengths = ends[-1] and np.ptp(np.diff(np.flatnonzero(ends), prepend=-1)) == 0
        # In OGBench's layouts, 'terminals' ends a recording, and only a zero in 'masks' stops bootstrapping.
        if ogbench_flags or ("terminals" in steps and "rewards" not in steps and has_equal_lengths):
            masks = ogbench_flags.get("masks", np.ones_like(ends))
            return {"masks": masks, "terminals": ~masks, "timeouts": ~ogbench_flags.get("valids", ~ends)}
    if "masks" in ogbench_flags and not np.array_equal(~(masks := ogbench_flags["masks"]), flags.get("terminals", ())):
        if ends is not None and "episode_terminals" not in flags:
            timeouts = flags["timeouts"] | ~ogbench_flags.get("valids", ~ends)
            return {"masks": masks, "terminals": ~masks, "timeouts": timeouts}
        flags["terminals"] = ~masks
    if "dones" in flags and len(flags) > 1:  # Derive the missing flag from 'dones' and the other flag.
        dones = flags.pop("dones")
        if "terminals" not in flags:
            flags["terminals"] = dones & ~flags.get("timeouts", np.False_)
        elif (remainder := dones & ~flags["terminals"]).any():
            flags["timeouts"] = remainder | flags.get("timeouts", np.False_)
    return flags


def copy_step_array(values: Tree, n_steps: int) -> np.ndarray | None:
    """Return a copy of ``values`` if they are numeric and have ``n_steps`` rows, and otherwise None."""
    if not isinstance(getattr(values, "dtype", None), np.dtype):  # It is not an in-memory or on-disk array.
        try:
            values = np.asarray(values)
        except ValueError:
            return None
    return copy_array(values) if values.dtype.kind in "biuf" and (values.shape or ())[:1] == (n_steps,) else None
