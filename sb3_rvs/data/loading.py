"""``load_dataset`` and its table of readers."""

import copy
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from minari import MinariDataset
from minari.storage.datasets_root_dir import get_dataset_path

from sb3_rvs.common.checks import check_count, check_options
from sb3_rvs.common.files import compute_fingerprint
from sb3_rvs.common.spaces import infer_action_space
from sb3_rvs.common.types import EnvSource
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.demonstrations import Keys
from sb3_rvs.data.episode_ends import EpisodeEnd, resolve_episode_ends
from sb3_rvs.data.formats import arrays, d3rlpy, exorl, journal
from sb3_rvs.data.formats.cache import is_cache, open_or_build_cache, read_cache
from sb3_rvs.data.formats.minari import reader as minari
from sb3_rvs.data.formats.minari.download import UnknownDatasetError
from sb3_rvs.data.formats.npz_directory import is_npz_directory, read_npz_directory
from sb3_rvs.data.formats.replay_buffer import is_replay_buffer, read_replay_buffer
from sb3_rvs.data.formats.robotics import aloha, hdf5, lerobot, zarr
from sb3_rvs.data.formats.robotics.cameras import CameraReader, fit_camera_spaces, get_image_sizes
from sb3_rvs.data.formats.robotics.episode_selection import check_episodes
from sb3_rvs.data.formats.tables.files import is_data_frame, is_table_directory, is_table_file
from sb3_rvs.data.formats.tables.reader import TABLE_OPTIONS, read_tables
from sb3_rvs.data.recipes import RECIPES, load_recipe
from sb3_rvs.data.recording.recorder import serialize_env_spec
from sb3_rvs.data.storage.frames import CAMERA_SIZES_KEY, ImageSize, check_image_size
from sb3_rvs.data.storage.memory import OUT_OF_MEMORY_HINT
from sb3_rvs.envs import lookup

_MINARI_FILES = ("main_data.hdf5", "metadata.json")
_MINARI_ID = re.compile(r"(\w[-\w]*/)*[-\w]+-v\d+")
_ARRAY_OPTIONS = ("split_on", "keys")


class Reader[Source](NamedTuple):
    """One row of ``READERS``.

    :param name: Name of the format in error messages.
    :param source_type: Type of the sources that ``matches`` accepts. An existing path is a ``Path``, an id a ``str``.
    :param matches: Predicate that identifies the format, or None to match every ``source_type``.
    :param read: Function that is called as ``read(source, **options)``.
    :param options: Keyword arguments of ``load_dataset`` that ``read`` accepts.
    :param uses_time_limit: Whether ``read`` also takes ``time_limit``.
    :param uses_cameras: Whether ``read`` takes a ``CameraReader`` as ``cameras``, in place of ``image_size``.
    """

    name: str
    source_type: type[Source]
    matches: Callable[[Source], bool] | None
    read: Callable[..., OfflineDataset]
    options: tuple[str, ...] = ()
    uses_time_limit: bool = False
    uses_cameras: bool = False


def _make_robot_reader(
    name: str, matches: Callable[[Path], bool], read: Callable[..., OfflineDataset], *options: str
) -> Reader[Path]:
    return Reader(name, Path, matches, read, ("observation_keys", "image_size", *options), uses_cameras=True)


def _is_minari_id(name: str) -> bool:
    """Return whether ``name`` is a Minari id. Ids in the ``sb3_rvs`` namespace are never downloaded."""
    return bool(_MINARI_ID.fullmatch(name)) and (not name.startswith("sb3_rvs/") or get_dataset_path(name).exists())


#: The first matching row reads a source, so a specific format must precede a general one.
READERS: list[Reader[Any]] = [
    Reader("a dataset that is already loaded", OfflineDataset, None, lambda dataset: dataset),
    Reader("a Minari dataset", MinariDataset, None, minari.read_minari_object, ("observation_keys",)),
    Reader("a mapping of arrays", Mapping, None, arrays.read_mapping, _ARRAY_OPTIONS, uses_time_limit=True),
    Reader("a built-in recipe", str, RECIPES.__contains__, load_recipe),
    Reader("a Minari dataset", str, _is_minari_id, minari.read_minari_id, ("observation_keys",)),
    Reader("a cache", Path, is_cache, read_cache, uses_time_limit=True),
    Reader("a journal", Path, lambda path: path.suffix == ".journal" and path.is_file(), journal.read_journal),
    Reader("a table", Path, is_table_file, read_tables, TABLE_OPTIONS, uses_time_limit=True),
    _make_robot_reader("a zarr store", zarr.is_zarr, zarr.read_zarr, "allow_missing_chunks"),
    _make_robot_reader("a robomimic file", hdf5.is_robomimic, hdf5.read_robomimic, "mask"),
    _make_robot_reader("a ManiSkill file", hdf5.is_maniskill, hdf5.read_maniskill),
    _make_robot_reader("ALOHA episodes", aloha.is_aloha, aloha.read_aloha, "episodes"),
    Reader("a d3rlpy dump", Path, d3rlpy.is_d3rlpy_dump, d3rlpy.read_d3rlpy_dump, uses_time_limit=True),
    Reader("an hdf5 file of flat arrays", Path, arrays.is_hdf5, arrays.read_hdf5, _ARRAY_OPTIONS, uses_time_limit=True),
    _make_robot_reader("a LeRobot dataset", lerobot.is_lerobot, lerobot.read_lerobot, "episodes"),
    Reader("a Minari dataset", Path, minari.is_minari_directory, minari.read_minari_directory, ("observation_keys",)),
    Reader("ExORL episodes", Path, exorl.is_exorl, exorl.read_exorl, ("keys",)),
    Reader("an npz file", Path, arrays.is_npz, arrays.read_npz, _ARRAY_OPTIONS, uses_time_limit=True),
    Reader("npz episodes", Path, is_npz_directory, read_npz_directory, _ARRAY_OPTIONS, uses_time_limit=True),
    Reader("a table", Path, is_table_directory, read_tables, TABLE_OPTIONS, uses_time_limit=True),
    Reader(
        "a Minari dataset",
        Path,
        lambda path: (path / "metadata.json").exists(),
        minari.read_minari_directory,
        ("observation_keys",),
    ),
    Reader("a table", object, is_data_frame, read_tables, TABLE_OPTIONS, uses_time_limit=True),
    Reader("a replay buffer", object, is_replay_buffer, read_replay_buffer, ("scaled_actions",), uses_time_limit=True),
]


def load_dataset(
    source: object,
    env: EnvSource | None = None,
    *,
    observation_space: spaces.Space | None = None,
    action_space: spaces.Space | None = None,
    discrete: bool | None = None,
    time_limit: int | None = None,
    episode_end: EpisodeEnd | None = None,
    observation_keys: Keys = None,
    image_size: ImageSize | None = None,
    episodes: Iterable[int] | None = None,
    cache: str | os.PathLike | None = None,
    **options: object,
) -> OfflineDataset:
    """Read and validate a dataset.

    :param source: A Minari id, directory or object, a built-in recipe's id, a table (a CSV, Parquet or Excel file, a
        directory of them or a DataFrame), an hdf5 or npz file, a directory of npz episodes such as ExORL's, robot
        demonstrations (Diffusion Policy's zarr, robomimic, ManiSkill, ALOHA or LeRobot), a mapping of arrays, an SB3
        replay buffer, or an ``OfflineDataset``.
    :param env: An environment id, an environment or a ``VecEnv``. The data must fit its spaces, and adopts them.
    :param observation_space: Replaces the inferred space if there is no ``env``, such as ``Discrete`` for state ids.
    :param action_space: Replaces the space inferred from the logged actions if there is no ``env``.
    :param discrete: Whether the actions are discrete. The default is True only for integers with few values.
    :param time_limit: Maximum episode length, by default that of ``env``. The dataset stores it, and a log without
        timeout flags is split at it. Demonstrations are never split.
    :param episode_end: ``"terminated"`` or ``"truncated"``: how to count the episode ends that neither the source nor
        the time limit determines. If None, a learner whose result depends on such an end raises ``ValueError``.
    :param observation_keys: For robot demonstrations, the observations to concatenate, in this order. The default is
        ``state`` for zarr, and otherwise every low-dimensional one. If one is an image, the space is a Dict. For
        Minari, the entries of a Dict or Tuple to keep.
    :param image_size: Read the cameras, or those in ``observation_keys``, resized to this ``(height, width)``.
    :param episodes: For LeRobot and ALOHA, the numbers of the episodes to read. The default is all.
    :param cache: Directory of .npy files that are memory-mapped instead of loaded. The first call builds it, and
        later calls open it. It is also a valid ``source``.
    :param options: Format-specific options: ``columns``, ``decimal``, ``encoding`` and ``sheet`` for tables,
        ``split_on`` for tables and arrays, ``keys`` for arrays with other names, as in ``{"observations": "s"}``,
        ``scaled_actions`` for replay buffers, ``mask`` for robomimic, and ``allow_missing_chunks`` for zarr.
    """
    if observation_keys is not None:
        options["observation_keys"] = observation_keys
    if image_size is not None:
        options["image_size"] = check_image_size(image_size)
    if episodes is not None:
        options["episodes"] = check_episodes(episodes)
    if episode_end not in (None, "terminated", "truncated"):
        raise ValueError(f"episode_end must be 'terminated' or 'truncated', not {episode_end!r}.")
    if discrete not in (None, True, False):
        raise ValueError(f"discrete must be True, False or None, not {discrete!r}.")
    with lookup.open_env(env) as instance:
        time_limit = lookup.get_time_limit(instance) if time_limit is None else check_count(time_limit, "time_limit")
        if instance is not None:
            observation_space, action_space = instance.observation_space, instance.action_space
        spec = None if instance is None else serialize_env_spec(instance)
    dataset = read_dataset(source, time_limit, action_space, cache, options, discrete, episode_end, observation_space)
    if observation_space is not None and (camera_sizes := dataset.metadata.get(CAMERA_SIZES_KEY)):
        observation_space = fit_camera_spaces(observation_space, dataset.observation_space, camera_sizes)
    linked_files = dataset.linked_files
    if action_space is not None:
        observation_space = dataset.observation_space if observation_space is None else observation_space
        dataset = dataset.with_action_values(None, action_space).with_spaces(observation_space, action_space)
    elif observation_space is not None:
        dataset = dataset.with_spaces(observation_space, dataset.action_space, dataset.spaces_inferred)
    if spec is not None and dataset.env_id != json.loads(spec)["id"]:
        # An existing env_spec identifies the task that produced the rewards, so it is not replaced.
        dataset.metadata["eval_env_spec" if dataset.env_id else "env_spec"] = spec
    dataset.linked_files = linked_files
    return dataset.check_decisions()


def read_dataset(
    source: object,
    time_limit: int | None,
    action_space: spaces.Space | None,
    cache: str | os.PathLike | None = None,
    options: dict[str, object] | None = None,
    discrete: bool | None = None,
    episode_end: EpisodeEnd | None = None,
    observation_space: spaces.Space | None = None,
    uses_images: bool = False,
) -> OfflineDataset:
    """Read ``source`` with its stored or inferred spaces. See :func:`load_dataset` for the parameters.

    :param action_space: The space that the caller will fit the actions to, if any.
    :param observation_space: The same for the observations. It determines a robot dataset's default keys and sizes.
    :param uses_images: Whether to read a robot dataset's cameras if there is no ``observation_space``.
    """
    options = options or {}
    settings = {"discrete": discrete, "episode_end": episode_end}
    settings = {name: value for name, value in settings.items() if value is not None}

    def read() -> OfflineDataset:
        raw = _read_source(source, time_limit, options, CameraReader(None, observation_space, uses_images))
        dataset = _resolve_action_type(raw, discrete, is_declared=action_space is not None)
        dataset = _apply_time_limit(dataset, time_limit, episode_end)
        dataset.needs_time_limit, dataset.linked_files = raw.needs_time_limit, raw.linked_files
        return dataset

    def get_origin(linked_files: Sequence[str]) -> str | None:
        if (path := find_local_path(source)) is None:  # The path may exist only after read() has downloaded it.
            return None
        arguments = options | settings
        if (sizes := get_image_sizes(observation_space)) and (reader := _find_reader(path)) and reader.uses_cameras:
            arguments["cameras"] = sorted(sizes.items())  # The space selects the cameras and their sizes.
        return f"{compute_fingerprint(path, linked_files)} {sorted(arguments.items())}"

    try:
        if cache is None:
            return read()
        directory = Path(cache).expanduser().resolve()
        if (path := find_local_path(source)) and directory.is_relative_to(path.resolve()):
            raise ValueError(f"The cache {cache} is inside its own source. Choose a directory outside {path}.")
        return _apply_time_limit(open_or_build_cache(read, directory, get_origin, time_limit), time_limit, episode_end)
    except MemoryError as error:
        raise ValueError(f"The data does not fit in memory. {OUT_OF_MEMORY_HINT}") from error


def _apply_time_limit(
    dataset: OfflineDataset, time_limit: int | None, episode_end: EpisodeEnd | None
) -> OfflineDataset:
    """Return ``dataset`` with ``time_limit`` in its metadata, and with its unknown episode ends resolved."""
    if time_limit:
        dataset = copy.copy(dataset)
        dataset.metadata = dataset.metadata | {"time_limit": int(time_limit)}
    return resolve_episode_ends(dataset, episode_end)


def _resolve_action_type(dataset: OfflineDataset, discrete: bool | None, is_declared: bool) -> OfflineDataset:
    """Apply ``discrete``, or raise ``ValueError`` if the actions are integers that may be ids or quantities."""
    actions, is_continuous = dataset.actions, isinstance(dataset.action_space, spaces.Box)
    if discrete is None:
        if dataset.action_type_inferred and is_continuous and actions.dtype.kind != "f" and not is_declared:
            raise ValueError(
                f"The actions are integers with many values, from {actions.min()} to {actions.max()}. Pass "
                "discrete=True to load_dataset if only the logged values are valid, as with ids, or discrete=False if "
                "they are quantities and any value between them is valid."
            )
        return dataset
    if discrete and not is_continuous:
        return dataset
    if dataset.action_values:
        dataset = dataset.with_action_values(None, spaces.Box(-np.inf, np.inf, (len(dataset.action_values),)))
        actions = dataset.actions
    if not dataset.spaces_inferred:
        if discrete == is_continuous:
            raise ValueError(f"discrete={discrete} contradicts the dataset's action space {dataset.action_space}.")
        return dataset
    if discrete and (actions % 1).any():
        raise ValueError(
            "discrete=True requires whole numbers, but some actions have a fractional part. In a table, list the "
            "action column under 'categories' in columns= instead."
        )
    actions = actions.astype(np.int64 if discrete else np.result_type(actions, np.float32), copy=False)
    return replace(dataset, actions=actions, action_space=infer_action_space(actions, discrete))


def find_local_path(source: object) -> Path | None:
    """Return the existing file or directory that the path or Minari id ``source`` refers to, or None."""
    if not isinstance(source, str | os.PathLike):
        return None
    if not (path := Path(source).expanduser()).exists() and _MINARI_ID.fullmatch(str(source)):
        path = get_dataset_path(str(source))
    return _resolve_minari_file(path) if path.exists() else None


def _resolve_minari_file(path: Path) -> Path:
    """Return the parent directory if ``path`` is a file of a Minari dataset, and otherwise ``path``."""
    return path.parent if path.is_file() and path.name in _MINARI_FILES else path


def _find_reader(source: object) -> Reader[Any] | None:
    """Return the first matching row of ``READERS``."""
    candidates = (reader for reader in READERS if isinstance(source, reader.source_type))
    return next((reader for reader in candidates if reader.matches is None or reader.matches(source)), None)


def _read_source(
    source: object, time_limit: int | None, options: dict[str, Any], cameras: CameraReader
) -> OfflineDataset:
    """Read ``source`` with the first matching row of ``READERS``."""
    if isinstance(source, str | os.PathLike):
        if (path := Path(source).expanduser()).exists():
            source = _resolve_minari_file(path)
        elif not isinstance(source, str) or not (source in RECIPES or _is_minari_id(source)):
            raise UnknownDatasetError(
                f"Unknown dataset '{source}': there is no such file or directory, and it is not a Minari id "
                f"(such as D4RL/door/human-v2) or a built-in recipe ({', '.join(RECIPES)})."
            )
    if reader := _find_reader(source):
        check_options(options, reader.name, *reader.options)
        if reader.uses_cameras:
            options = dict(options)
            cameras.image_size = options.pop("image_size", None)
            return cameras.finish(reader.read(source, cameras, **options))
        return reader.read(source, **options, **({"time_limit": time_limit} if reader.uses_time_limit else {}))
    if not isinstance(source, Path):
        raise ValueError(
            f"Cannot read a dataset from a {type(source).__name__}. Pass a Minari id or object, a path, "
            "a DataFrame, a mapping of arrays or an SB3 replay buffer."
        )
    if source.is_file():
        raise ValueError(
            f"Cannot read {source}: expected a dataset directory or a .csv, .tsv, .parquet, .xlsx, .h5, .hdf5, .npz "
            "or .zip file."
        )
    raise ValueError(
        f"{source} is not a Minari dataset: it has no data/metadata.json. Nor is it a LeRobot dataset "
        "(meta/info.json), a zarr store (meta/episode_ends), or a directory of tables, of npz episodes or of "
        "ALOHA's episode_<number>.hdf5 files."
    )
