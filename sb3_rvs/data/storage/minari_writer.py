"""Writing a dataset's directory, with the episodes in Minari's hdf5 layout or in the packed layout."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from sb3_rvs.common.extras import import_optional
from sb3_rvs.data.storage.checksums import METADATA_NAME, write_dataset_checksums
from sb3_rvs.data.storage.minari_hdf5 import FILE_NAME, has_strings, write_hdf5_episodes
from sb3_rvs.data.storage.packed_hdf5 import PACKED_FORMAT, write_packed_fields

type StorageLayout = Literal["auto", "minari", "packed"]

# The key in Minari's metadata for the fields that its format lacks.
EXTRA_METADATA_KEY = "sb3_rvs"
FORMAT_VERSION = 2
# Minari's layout is the same in both versions, so it is marked with the first, which every release reads.
_MINARI_LAYOUT_VERSION = 1
# Minari's layout costs about 1 ms and 2.7 kB per episode, so "auto" packs this many episodes or more.
MIN_PACKED_EPISODES = 20_000


class DatasetExistsError(FileExistsError, ValueError):
    """The target path of a dataset already contains files."""


def require_hdf5(purpose: str) -> None:
    """Raise ``ImportError`` if a module that Minari's hdf5 storage needs is missing."""
    import_optional("h5py", "hdf5", purpose)
    import_optional("PIL", "hdf5", purpose)


def check_version(version: int) -> None:
    """Raise ``ValueError`` if ``version`` is newer than ``FORMAT_VERSION``."""
    if version > FORMAT_VERSION:
        cause = f"The dataset has format version {version}, and this release of sb3_rvs reads up to {FORMAT_VERSION}."
        raise ValueError(f"{cause} Upgrade sb3_rvs.")


def is_interrupted(data: Path) -> bool:
    """Return whether ``data`` is the ``data`` directory of an interrupted recording, and not a saved copy of one."""
    file = data / "metadata.json"
    extra = json.loads(file.read_bytes()).get(EXTRA_METADATA_KEY, {}) if data.name == "data" and file.is_file() else {}
    return bool(extra.get("interrupted") and extra.get("recorded_here"))


def check_can_save(path: str | os.PathLike, observation_space: spaces.Space | None = None) -> Path:
    """Call :func:`check_can_write`, and also require that the directory ``path`` is new or empty."""
    target = check_can_write(path, observation_space)
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise DatasetExistsError(f"{path} already exists. Choose another path, or delete it first.")
    return target


def check_can_write(path: str | os.PathLike, observation_space: spaces.Space | None) -> Path:
    """Return ``path`` as an absolute path, or raise ``ValueError`` if a dataset there could not be saved or loaded."""
    require_hdf5("Saving a dataset")
    target = _resolve_target(Path(path).expanduser())
    parent = next(directory for directory in target.parents if directory.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise ValueError(f"Cannot save to {path}: {parent} is not a writable directory.")
    _get_dataset_id(target)
    _check_keys(observation_space)
    return target


def _check_keys(space: spaces.Space | None) -> None:
    for key, subspace in space.items() if isinstance(space, spaces.Dict) else ():
        if "/" in key:
            raise ValueError(f"Minari cannot store the observation '{key}'. Rename it without a slash.")
        _check_keys(subspace)


def write_storage(
    dataset: Any, temporary_path: Path, target: Path, layout: StorageLayout = "auto", recorded_here: bool = False
) -> None:
    """Write an ``OfflineDataset`` to ``temporary_path``, which will become the ``data`` directory of ``target``."""
    if layout not in ("auto", "minari", "packed"):
        raise ValueError(f"layout must be 'auto', 'minari' or 'packed', not {layout!r}.")
    if layout == "auto":
        is_large = dataset.n_episodes >= MIN_PACKED_EPISODES
        layout = "packed" if is_large and not target.is_relative_to(_get_minari_root()) else "minari"
    metadata = {
        **dataset.metadata,
        **{key: set(dataset.metadata[key]) for key in ("author", "author_email") if key in dataset.metadata},
        "dataset_id": _get_dataset_id(target),
        "total_episodes": dataset.n_episodes,
        "total_steps": dataset.n_transitions,
        EXTRA_METADATA_KEY: {
            "format_version": FORMAT_VERSION,
            "has_rewards": dataset.has_rewards,
            "spaces_inferred": dataset.spaces_inferred,
            "interrupted": dataset.partial,
            "recorded_here": recorded_here,
        },
    }
    write = _write_packed_layout if layout == "packed" else _write_minari_layout
    write(dataset, temporary_path, metadata)


def _write_minari_layout(dataset: Any, directory: Path, metadata: dict[str, Any]) -> None:
    import minari
    from minari.dataset.minari_storage import MinariStorage

    metadata[EXTRA_METADATA_KEY] |= {
        "format_version": _MINARI_LAYOUT_VERSION,
        "final_observation_missing": np.flatnonzero(dataset.final_observation_missing).tolist(),
        "partial": np.flatnonzero(dataset.episode_partial).tolist(),
        "end_unknown": np.flatnonzero(dataset.episode_end_unknown).tolist(),
    }
    storage = MinariStorage.new(directory, dataset.observation_space, dataset.action_space, jpeg_encoding=False)
    episode_checksums = write_hdf5_episodes(directory, dataset)
    storage.update_metadata(metadata | {"minari_version": minari.__version__, "dataset_size": storage.get_size()})
    whole_files = [directory / FILE_NAME] if has_strings(dataset.episode_extras) else []
    write_dataset_checksums(directory, episode_checksums, whole_files)


def _write_packed_layout(dataset: Any, directory: Path, metadata: dict[str, Any]) -> None:
    from minari.serialization import serialize_space

    metadata |= {name: serialize_space(getattr(dataset, name)) for name in ("observation_space", "action_space")}
    metadata |= {key: sorted(value) for key, value in metadata.items() if isinstance(value, set)}
    directory.mkdir()
    (directory / METADATA_NAME).write_text(json.dumps(metadata | {"data_format": PACKED_FORMAT}))
    write_packed_fields(directory, vars(dataset))
    write_dataset_checksums(directory, [], [directory / FILE_NAME])


def _get_minari_root() -> Path:
    """Return Minari's root directory. Unlike Minari's ``get_dataset_path``, this does not create it."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari" / "datasets")).resolve()


def _resolve_target(path: Path) -> Path:
    """Resolve ``path``, except for symbolic links inside Minari's root: their names are part of the dataset id."""
    root, path = _get_minari_root(), path.absolute()
    for parent in path.parents:
        if parent.resolve() == root and ".." not in (relative := path.relative_to(parent)).parts:
            return root / relative
    return path.resolve()


def _get_dataset_id(target: Path) -> str:
    """Return the path relative to Minari's root if ``target`` is inside it, and otherwise any valid id."""
    from minari.dataset.minari_dataset import parse_dataset_id

    if target.is_relative_to(root := _get_minari_root()):
        name = target.relative_to(root).as_posix()
        with suppress(TypeError, ValueError):  # Minari raises TypeError for an id without a version.
            parse_dataset_id(name)
            if "data" not in name.split("/"):  # Minari treats the parent of any "data" directory as a dataset.
                return name
        raise ValueError(
            f"Inside Minari's root {root}, a dataset's path must be an id like mine/walk-v0, not {name}: it needs a "
            "version, and a namespace needs at least two characters and no directory named 'data'. "
            "Choose such an id, or a path outside the root."
        )
    name = re.sub(r"[^-\w]", "_", target.name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"
