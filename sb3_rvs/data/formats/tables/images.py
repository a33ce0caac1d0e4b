"""Observation columns that hold the paths of image files."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from gymnasium import spaces

from sb3_rvs.common.spaces import infer_observation_space
from sb3_rvs.common.trees import Tree
from sb3_rvs.data.columns import SOURCE_COLUMNS_KEY
from sb3_rvs.data.columns.observations import CATEGORIES, MISSING, NUMBERS, ImageColumn, ObservationEncoding
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.formats.tables.cells import Table
from sb3_rvs.data.formats.tables.columns import ReadOptions, flatten_names, may_be_next_value, resolve_columns
from sb3_rvs.data.storage.frames import CAMERA_SIZES_KEY, ImageSize, read_image_files, read_image_size

#: The role to which the image columns of each role move. Its value has one column per observation key.
IMAGE_ROLES = {"observations": "images", "next_observations": "next_images"}
# Formats that cannot be decoded are included, so that their paths raise an error and do not become categories.
_IMAGE_PATH = re.compile(r".+\.(png|jpe?g|bmp|webp|tiff?|gif|p[gp]m|avif|heic|jp2|exr|dcm|np[yz]|mp4)", re.IGNORECASE)


def assign_image_columns(table: Table, options: ReadOptions) -> None:
    """Move the columns of image paths from the observations of ``table`` to ``IMAGE_ROLES``.

    With ``image_size``, the default observations also include the image columns that have no role.
    """
    columns = table.columns
    if options.image_size and "observations" not in options.columns:
        unassigned = table.frame.columns.difference(flatten_names(columns), sort=False)
        added = [name for name in unassigned if not may_be_next_value(name) and _has_image_paths(table, name)]
        requested = {**options.columns, "observations": [*columns["observations"], *added]}
        columns.pop("next_observations", None)
        columns |= resolve_columns(table.header, requested)
    declared = columns.get("categories", ()) if "categories" in options.columns else ()
    observed = flatten_names(columns["observations"])
    names = [name for name in observed if name not in declared and _has_image_paths(table, name)]
    if options.image_size and not names:
        raise ValueError(
            "image_size is set, but no observation column has paths such as 'frames/0.png'. List that column among "
            "the observations, or omit image_size."
        )
    if not names:
        return
    groups = columns["observations"] if isinstance(columns["observations"], Mapping) else {}
    group_keys = {part[0]: key for key, part in groups.items() if isinstance(part, list) and len(part) == 1}
    keys = {name: group_keys.get(name, name) for name in names}
    if reserved := set(keys.values()) & {NUMBERS, CATEGORIES, MISSING, *(groups.keys() - group_keys.values())}:
        raise ValueError(f"The observation key '{min(reserved)}' of an image column has other columns. Rename it.")
    for role in IMAGE_ROLES.keys() & columns.keys():
        if len(sources := flatten_names(columns[role])) != len(observed):
            raise ValueError("'next_observations' must have one column for each column of 'observations'.")
        images = {keys[name]: [source] for name, source in zip(observed, sources, strict=True) if name in keys}
        columns[IMAGE_ROLES[role]] = images
        columns[role] = _remove_names(columns[role], flatten_names(images))


def _has_image_paths(table: Table, name: str) -> bool:
    return any(_IMAGE_PATH.fullmatch(cell.strip()) for cell in table.sample_text(name))


def _remove_names(columns: Tree, names: list[str]) -> Tree:
    if isinstance(columns, list):
        return [name for name in columns if name not in names]
    return {key: remaining for key, part in columns.items() if (remaining := _remove_names(part, names))}


def read_image_paths(table: Table, directory: Path) -> dict[str, dict[str, np.ndarray]]:
    """Return the paths for each of ``IMAGE_ROLES`` and each observation key. Relative ones start at ``directory``."""

    def read_paths(name: str) -> np.ndarray:
        return np.array([str(directory / str(x).strip().replace("\\", "/")) for x in table.get_cells(name)], object)

    roles = [role for role in IMAGE_ROLES.values() if role in table.columns]
    return {role: {key: read_paths(*names) for key, names in table.columns[role].items()} for role in roles}


def list_image_files(steps: Mapping[str, Tree], directory: Path) -> list[str]:
    """Return the distinct image paths in ``steps``, relative to ``directory`` if they start with it."""
    columns = (column for role in IMAGE_ROLES.values() for column in steps.get(role, {}).values())
    return sorted({path.removeprefix(f"{directory}{os.sep}") for column in columns for path in column})


def make_placeholders(steps: Mapping[str, Tree]) -> dict[str, np.ndarray]:
    """Return observations that number the distinct paths, to find the episodes of a table that has only images."""
    import pandas as pd

    paths = {role: next(iter(steps[images].values())) for role, images in IMAGE_ROLES.items() if images in steps}
    codes, _ = pd.factorize(np.stack(list(paths.values()), axis=1).ravel())
    return dict(zip(paths, codes.reshape(-1, len(paths)).T[:, :, None], strict=True))


def add_images(dataset: OfflineDataset, paths: Mapping[str, Tree], table: Table, image_size: ImageSize | None) -> None:
    """Read the images at ``paths``, which are in the order of the steps, and add them to the observations."""
    entries, space = {}, spaces.Dict()
    columns: dict[str, ImageColumn] = {}
    if isinstance(dataset.observation_space, spaces.Dict):
        entries, space = dict(dataset.observations), dataset.observation_space
    elif table.columns["observations"]:
        entries[NUMBERS], space[NUMBERS] = dataset.observations, dataset.observation_space
    ends = dataset.episode_ends
    for key, (name,) in table.columns["images"].items():
        step_paths = paths["images"][key]
        next_paths = paths.get("next_images", paths["images"])[key]
        final_paths = np.where(dataset.final_observation_missing, step_paths[ends - 1], next_paths[ends - 1])
        try:
            entries[key] = read_image_files(np.insert(step_paths, ends, final_paths), image_size)
        except ValueError as error:
            raise ValueError(
                f"Column '{table.get_label(name)}': {error} Paths are relative to the table's file. If these are "
                "labels, list the column under 'categories' in columns=."
            ) from error
        space[key] = infer_observation_space(entries[key])
        columns[key] = {"column": name, "size": list(entries[key].shape[1:3])}
        dataset.metadata[SOURCE_COLUMNS_KEY][name] = {"label": table.get_label(name), "is_integer": False}
        if (original_size := list(read_image_size(step_paths[0]))) != columns[key]["size"]:
            dataset.metadata.setdefault(CAMERA_SIZES_KEY, {})[key] = original_size
    dataset.observations, dataset.observation_space = entries, spaces.Dict(dict(space.spaces))
    encoding = ObservationEncoding.from_metadata(dataset.metadata)
    if encoding is None and table.columns["observations"] == []:
        encoding = ObservationEncoding({NUMBERS: {}}, is_flat=True)
    if encoding is not None:
        dataset.metadata = replace(encoding, images=columns).update_metadata(dataset.metadata)
