"""Validation of a study, and its expansion into runs."""

import math
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from ruamel.yaml import YAMLError

from sb3_rvs.algorithms.registry import ALL_ALGORITHMS
from sb3_rvs.common.checks import check_count, check_range, check_structure, make_depth_error
from sb3_rvs.common.signatures import get_parameters
from sb3_rvs.sweeps.runs import CollectionJob, Run
from sb3_rvs.sweeps.study_file import parse_study_file

MAX_RUNS = 100_000
# The maximum number of values in the settings of all runs together.
MAX_SETTING_VALUES = 10_000_000
_STUDY_KEYS = ("algorithms", "datasets", "settings", "seeds", "n_timesteps", "eval_episodes", "eval_seed", "eval_gamma")
_SIZE_KEYS: tuple[str, ...] = ("n_episodes", "prefix", "suffix")
# The keys of a dataset entry that accept a list of values.
_GRID_KEYS = ("env", "source", "collect", "n_steps", *_SIZE_KEYS, "load_kwargs")
_COLLECT_KEYS = ("collect_env", "collect_kwargs", "n_steps")


def read_study(path: Path) -> list[Run]:
    """Return every run of the study file at ``path``. Raise ``ValueError`` if the study is invalid."""
    try:
        return _make_runs(parse_study_file(path), path.resolve().parent)
    except RecursionError as error:
        raise make_depth_error(f"Cannot read {path}: The study") from error
    except (TypeError, ValueError, YAMLError) as error:
        raise ValueError(f"Cannot read {path}: {error}") from error


def _make_runs(document: object, directory: Path) -> list[Run]:
    study = _check_mapping(document, "A study", _STUDY_KEYS, required=("algorithms", "datasets", "n_timesteps"))
    seeds = [check_count(seed, "Each seed", minimum=0) for seed in _to_list(study.get("seeds", 0), "seeds")]
    budget: dict[str, Any] = {
        "n_timesteps": check_count(study["n_timesteps"], "n_timesteps"),
        "eval_episodes": check_count(study.get("eval_episodes", 10), "eval_episodes"),
        "eval_seed": check_count(study.get("eval_seed", 5000), "eval_seed", minimum=0),
        "eval_gamma": check_range(study.get("eval_gamma", 0.99), "eval_gamma", 0, 1),
    }
    grid = _check_mapping(study.get("settings", {}), "settings")
    if not all(isinstance(values, list) for values in grid.values()):
        raise ValueError("Each value in settings must be a list of the values to sweep over.")
    algorithms = _parse_algorithms(study["algorithms"])
    entries = [_check_dataset_entry(entry) for entry in _to_list(study["datasets"], "datasets")]
    dataset_count = sum(_count_combinations(dataset_grid) for _, dataset_grid in entries)
    if (run_count := dataset_count * len(algorithms) * _count_combinations(grid) * len(seeds)) > MAX_RUNS:
        remedy = "List fewer values, or split it into several studies."
        raise ValueError(f"Its datasets, algorithms, settings and seeds give more than {MAX_RUNS:,} runs. {remedy}")
    datasets = [_parse_dataset(entry | point, directory) for entry, axes in entries for point in _expand_grid(axes)]
    runs = []
    for (labels, fields), name, point, seed in product(datasets, algorithms, _expand_grid(grid), seeds):
        settings = _merge_settings(algorithms[name], point)
        check_structure(settings, f"One run of {name} ({run_count:,} runs in total)", MAX_SETTING_VALUES // run_count)
        if not isinstance(algo := settings.pop("algo", name), str) or algo not in ALL_ALGORITHMS:
            raise ValueError(f"Unknown algorithm {algo!r}. Set its name or 'algo' to: {', '.join(ALL_ALGORITHMS)}.")
        parameters = get_parameters(ALL_ALGORITHMS[algo])
        if unknown := [key for key in settings if key not in parameters or key in ("policy", "env", "dataset", "seed")]:
            raise ValueError(f"{algo} has no setting '{unknown[0]}'.")
        run_labels = labels | {"algorithm": name} | {key: str(value) for key, value in point.items()}
        runs.append(Run(run_labels, algo=algo, settings=settings, seed=seed, **fields, **budget))
    if len({str(run) for run in runs}) < len(runs):
        raise ValueError("Two runs have the same labels and seed. List each seed and each value once.")
    return runs


def _check_mapping(
    value: object, name: str, known: tuple[str, ...] = (), required: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Return ``value`` if it is a dict with string keys, all ``required`` keys, and none outside a given ``known``."""
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise ValueError(f"{name} must be a mapping of names to values, not {value!r:.80}.")
    if known and (unknown := [key for key in value if key not in known]):
        raise ValueError(f"{name} has the unknown key '{unknown[0]}'. The valid keys are: {', '.join(known)}.")
    if missing := [key for key in required if key not in value]:
        raise ValueError(f"{name} requires the key '{missing[0]}'.")
    return value


def _to_list(value: object, name: str) -> list[object]:
    if value == []:
        raise ValueError(f"{name} is an empty list.")
    return value if isinstance(value, list) else [value]


def _count_combinations(grid: Mapping[str, object]) -> int:
    return math.prod(len(_to_list(values, name)) for name, values in grid.items())


def _expand_grid(grid: Mapping[str, object]) -> Iterator[dict[str, object]]:
    for point in product(*(_to_list(values, name) for name, values in grid.items())):
        yield dict(zip(grid, point, strict=True))


def _parse_algorithms(value: object) -> dict[str, dict[str, object]]:
    """Return the fixed settings of each algorithm, by its name in the study."""
    by_name = value if isinstance(value, dict) else {str(name): {} for name in _to_list(value, "algorithms")}
    if not by_name:
        raise ValueError("algorithms is empty.")
    return {name: _check_mapping(fixed or {}, name) for name, fixed in _check_mapping(by_name, "algorithms").items()}


def _merge_settings(*layers: Mapping[str, object]) -> dict[str, object]:
    """Merge ``layers`` recursively. Later layers take precedence, and the key ``a.b`` sets ``b`` in the dict ``a``."""
    merged: dict[str, object] = {}
    for dotted_key, value in (item for layer in layers for item in layer.items()):
        key, _, subkey = dotted_key.partition(".")
        value = {subkey: value} if subkey else value
        if isinstance(value, dict):
            previous = merged.get(key)
            value = _merge_settings(previous if isinstance(previous, dict) else {}, _check_mapping(value, key))
        merged[key] = value
    return merged


def _check_dataset_entry(value: object) -> tuple[dict[str, object], dict[str, object]]:
    """Validate the keys of an entry of ``datasets``. Return the entry, and its items that accept a list of values."""
    entry = _check_mapping(value, "A dataset", tuple(dict.fromkeys(_GRID_KEYS + _COLLECT_KEYS)))
    if ("source" in entry) == ("collect" in entry):
        raise ValueError("A dataset requires either 'source' or 'collect'.")
    if "collect" in entry and entry.get("env") is None:
        raise ValueError("'collect' requires 'env'.")
    if "source" in entry and (unused := [key for key in _COLLECT_KEYS if key in entry]):
        raise ValueError(f"'{unused[0]}' requires 'collect', and is invalid with 'source'.")
    if "collect" in entry and "load_kwargs" in entry:
        raise ValueError("'load_kwargs' requires 'source', and is invalid with 'collect'.")
    return entry, {key: entry[key] for key in _GRID_KEYS if key in entry}


def _parse_dataset(entry: dict[str, object], directory: Path) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the labels and the :class:`Run` fields of a dataset entry that has one value per key."""
    env = None if entry.get("env") is None else str(entry["env"])
    source = entry.get("source", entry.get("collect"))
    weights = _check_mapping(source if isinstance(source, dict) else {source: 1}, "'source' or 'collect'")
    load_kwargs = _check_mapping(entry.get("load_kwargs", {}), "load_kwargs")
    if reserved := [key for key in ("source", "env", "cache") if key in load_kwargs]:
        remedy = "Set env and source in the dataset's entry; source can be a cache directory."
        raise ValueError(f"load_kwargs cannot set '{reserved[0]}'. {remedy}")
    name = ", ".join(f"{key} {weight}" for key, weight in weights.items()) if source is weights else str(source)
    sizes = {key: check_count(entry[key], key) for key in _SIZE_KEYS if key in entry}
    labels = {"env": env or "none", "data": name}
    labels |= {key: str(entry[key]) for key in (*sizes, "load_kwargs") if key in entry}
    sources: list[object] = [str(directory / key) if (directory / key).exists() else key for key in weights]
    if "collect" in entry:
        n_steps = check_count(entry.get("n_steps"), "With collect, n_steps")
        settings = _check_mapping(entry.get("collect_kwargs", {}), "collect_kwargs")
        sources = [CollectionJob(str(entry.get("collect_env", env)), key, n_steps, settings) for key in weights]
        labels["collected"] = str(entry["n_steps"])  # The label "n_steps" would collide with the learners' setting.
    return labels, {"env": env, "sources": sources, "shares": [*weights.values()], "load_kwargs": load_kwargs, **sizes}
