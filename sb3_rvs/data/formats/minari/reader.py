"""Reader for Minari datasets, given as an object, a directory or an id, and for packed datasets."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from minari import MinariDataset
from minari.dataset.minari_storage import MinariStorage, is_image_space
from minari.serialization import deserialize_space
from minari.storage.datasets_root_dir import get_dataset_path

from sb3_rvs.common.extras import import_optional
from sb3_rvs.common.spaces import SUPPORTED_SPACES
from sb3_rvs.common.trees import Tree, iter_leaves
from sb3_rvs.data.columns import COLUMN_GROUPS_KEY, COLUMNS_KEY, ENCODING_KEY
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.demonstrations import Keys
from sb3_rvs.data.episodes import Episode
from sb3_rvs.data.formats.journal import JOURNAL_NAME, read_journal
from sb3_rvs.data.formats.minari.download import ensure_downloaded
from sb3_rvs.data.formats.minari.spaces import plan_action_conversion, plan_observation_conversion
from sb3_rvs.data.storage.checksums import verify_dataset_metadata
from sb3_rvs.data.storage.memory import check_available_space
from sb3_rvs.data.storage.minari_hdf5 import read_hdf5_episodes
from sb3_rvs.data.storage.minari_writer import EXTRA_METADATA_KEY, check_version, require_hdf5
from sb3_rvs.data.storage.packed_hdf5 import PACKED_FORMAT, read_packed_fields
from sb3_rvs.data.validation import wrap_read_errors

_SPACE_KEYS = {"observation_space", "action_space"}
_FORMAT_KEYS = {"data_format", "jpeg_encoding", "minari_version", EXTRA_METADATA_KEY}
_SIZE_KEYS = {"dataset_size", "total_episodes", "total_steps"}
# Metadata that describes one stored copy, not the data.
_STORAGE_KEYS = {"dataset_id", "combined_datasets", *_SPACE_KEYS, *_FORMAT_KEYS, *_SIZE_KEYS}


def is_minari_directory(path: Path) -> bool:
    return (path / "data/metadata.json").exists() or (path / JOURNAL_NAME).exists()


def read_minari_id(dataset_id: str, observation_keys: Keys = None) -> OfflineDataset:
    """Read ``dataset_id`` from Minari's root directory. Download it first if it is missing or incomplete."""
    directory = get_dataset_path(dataset_id)
    if not (directory / JOURNAL_NAME).exists():
        with suppress(ValueError):  # The second read raises any error that a download does not fix.
            return read_minari_directory(directory, observation_keys)
        ensure_downloaded(dataset_id)
    return read_minari_directory(directory, observation_keys)


def read_minari_directory(directory: Path, observation_keys: Keys = None) -> OfflineDataset:
    """Read a dataset's directory, its ``data`` subdirectory, or the journal of an interrupted recording."""
    data_directory = directory if (directory / "metadata.json").exists() else directory / "data"
    if not (data_directory / "metadata.json").exists():
        if (directory / JOURNAL_NAME).exists():
            return _select_observations(read_journal(directory / JOURNAL_NAME), observation_keys)
        raise ValueError(f"{directory} is not a Minari dataset: it has no data/metadata.json.")
    with wrap_read_errors(directory):
        metadata = MinariStorage.read_raw_metadata(data_directory)
        if _SPACE_KEYS - metadata.keys():
            # Minari would create the stored environment to get the spaces, which runs code that the file names.
            raise ValueError("it stores no spaces. If you trust it, pass the object from minari.load_dataset")
        checksums = _verify_metadata(data_directory, metadata)
        if metadata["data_format"] == PACKED_FORMAT:
            return _select_observations(_read_packed(data_directory, metadata), observation_keys)
        if metadata["data_format"] == "hdf5":
            require_hdf5("Reading a Minari dataset")
        else:
            import_optional("pyarrow", "arrow", f"Reading a Minari dataset in {metadata['data_format']} format")
        storage = MinariStorage.read(data_directory)
        return _read_episodes(storage, range(storage.total_episodes), metadata, checksums, observation_keys)


def read_minari_object(dataset: MinariDataset, observation_keys: Keys = None) -> OfflineDataset:
    """Read the episodes of ``dataset``, which may be a filtered subset of its storage."""
    with wrap_read_errors(path := dataset.storage.data_path):
        metadata = MinariStorage.read_raw_metadata(path)
        checksums = _verify_metadata(path, metadata)
        return _read_episodes(dataset.storage, [*dataset.episode_indices], metadata, checksums, observation_keys)


def _verify_metadata(data_directory: Path, metadata: dict[str, Any]) -> list[list[int]]:
    """Check the format version and the metadata's checksums, and return the expected checksums of the episodes."""
    check_version(metadata.get(EXTRA_METADATA_KEY, {}).get("format_version", 0))
    return verify_dataset_metadata(data_directory)


def _get_details(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the optional fields of ``OfflineDataset`` that metadata.json stores."""
    extra_metadata = metadata.get(EXTRA_METADATA_KEY, {})
    return {
        "has_rewards": extra_metadata.get("has_rewards", True),
        "spaces_inferred": extra_metadata.get("spaces_inferred", False),
        "partial": extra_metadata.get("interrupted", False),
        "metadata": {key: value for key, value in metadata.items() if key not in _STORAGE_KEYS},
    }


def _read_packed(data_directory: Path, metadata: dict[str, Any]) -> OfflineDataset:
    require_hdf5("Reading a packed dataset")
    stored_spaces = {name: deserialize_space(metadata[name]) for name in _SPACE_KEYS}
    return OfflineDataset(**read_packed_fields(data_directory), **stored_spaces, **_get_details(metadata))


def _select_observations(dataset: OfflineDataset, observation_keys: Keys) -> OfflineDataset:
    if observation_keys is None:
        return dataset
    space, convert = plan_observation_conversion(dataset.observation_space, observation_keys)
    metadata = dataset.metadata if space == dataset.observation_space else _drop_column_names(dataset.metadata)
    return replace(dataset, observations=convert(dataset.observations), observation_space=space, metadata=metadata)


def _drop_column_names(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return ``metadata`` without the description of a table's observations, which applies only to all keys."""
    return {key: value for key, value in metadata.items() if key not in (COLUMNS_KEY, COLUMN_GROUPS_KEY, ENCODING_KEY)}


def _iter_stored_episodes(
    storage: MinariStorage, indices: Sequence[int], metadata: dict[str, Any], checksums: list[list[int]]
) -> Iterable[tuple[dict[str, Tree], dict[str, Tree]]]:
    """Return the arrays and the attributes of each episode. Minari's slower reader decodes JPEG, Tuple and Text."""
    leaf_spaces = [leaf for _, leaf in (*iter_leaves(storage.observation_space), *iter_leaves(storage.action_space))]
    is_plain = all(isinstance(leaf, SUPPORTED_SPACES) for leaf in leaf_spaces)
    has_jpegs = metadata.get("jpeg_encoding", True) and any(map(is_image_space, leaf_spaces))
    if metadata["data_format"] == "hdf5" and is_plain and not has_jpegs:
        return read_hdf5_episodes(storage.data_path, indices, checksums)
    return zip(storage.get_episodes(indices), storage.get_episode_metadata(indices), strict=True)


def _read_episodes(
    storage: MinariStorage,
    indices: Sequence[int],
    metadata: dict[str, Any],
    checksums: list[list[int]],
    observation_keys: Keys,
) -> OfflineDataset:
    extra_metadata = metadata.get(EXTRA_METADATA_KEY, {})
    flagged = {key: set(extra_metadata.get(key, ())) for key in ("final_observation_missing", "partial", "end_unknown")}
    observation_space, convert_observations = plan_observation_conversion(storage.observation_space, observation_keys)
    action_space, convert_actions = plan_action_conversion(storage.action_space)
    leaf_spaces = [leaf for _, leaf in (*iter_leaves(observation_space), *iter_leaves(action_space))]
    row_count = len(indices) + metadata.get("total_steps", 0) * len(indices) // max(metadata["total_episodes"], 1)
    row_bytes = sum(math.prod(leaf.shape) * min(leaf.dtype.itemsize, 4) for leaf in leaf_spaces)  # Assume float32.
    check_available_space(row_count * row_bytes)
    stored = _iter_stored_episodes(storage, indices, metadata, checksums)
    episodes = (
        Episode(
            convert_observations(arrays["observations"]),
            convert_actions(arrays["actions"]),
            **{name: arrays[name] for name in ("rewards", "terminations", "truncations")},
            infos=arrays.get("infos"),
            final_observation_missing=index in flagged["final_observation_missing"],
            partial=index in flagged["partial"],
            end_unknown=index in flagged["end_unknown"],
            seed=attributes.get("seed"),
            options=attributes.get("options"),
        )
        for index, (arrays, attributes) in zip(indices, stored, strict=True)
    )
    details = _get_details(metadata if observation_space == storage.observation_space else _drop_column_names(metadata))
    dataset = OfflineDataset.from_episodes(episodes, observation_space, action_space, row_count, **details)
    if not extra_metadata and indices[-1] == metadata["total_episodes"] - 1:
        dataset.mark_unfinished_tail()
    return dataset
