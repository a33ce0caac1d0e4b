"""Translation of the arguments of ``predict`` from a table's values to the codes that the policy takes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from sb3_rvs.common.spaces import HasSpaces
from sb3_rvs.common.text import normalize_column_name
from sb3_rvs.common.trees import Tree, take_rows
from sb3_rvs.data.columns import Layout, actions
from sb3_rvs.data.columns.masks import MaskColumns
from sb3_rvs.data.columns.observations import NUMBERS, ObservationEncoding, find_categories
from sb3_rvs.data.columns.values import Value, has_text, make_array
from sb3_rvs.data.storage.frames import read_image_files
from sb3_rvs.training.named_columns import get_column_names, is_pandas, parse_numbers, select_cells

#: The cells of each column, and the shape of the batch, which is empty for one observation.
type Rows = tuple[dict[str, list], tuple[int, ...]]


def encode_observation(
    observation: Tree, encoding: ObservationEncoding, trained: Mapping[str, Sequence[Value]] | None = None
) -> Tree:
    """Encode one raw observation or a batch. An observation that is already encoded is returned unchanged.

    :param observation: A DataFrame or a Series, a dict of columns, or the columns as an array in the table's order.
    :param trained: The values to accept in each categorical column. By default, all that have a code.
    """
    if not encoding.images:
        return _encode_columns(observation, encoding, trained)
    images = _read_images(observation, encoding)
    return {**_encode_columns(observation, encoding, trained), **images} if encoding.widths else images


def _read_images(observation: Tree, encoding: ObservationEncoding) -> dict[str, np.ndarray]:
    """Return the image entries of a DataFrame, a Series or a dict. An image is an array, or the path of a file."""
    images = {}
    for key, source in encoding.images.items():
        name = source["column"]
        if is_pandas(observation):
            cells, batch_shape = select_cells(observation, [name], is_only_column=False)
            value = cells[name] if batch_shape else cells[name][0]
        else:
            entries = observation if isinstance(observation, Mapping) else {}
            value = entries.get(key, next((x for k, x in entries.items() if normalize_column_name(k) == name), None))
        if value is None or (isinstance(value, list) and any(cell is None for cell in value)):
            raise ValueError(f"'observation' must be a dict or a DataFrame with an image or its path for '{key}'.")
        images[key] = np.asarray(value)
        if images[key].dtype.kind in "OU":
            frames = read_image_files(images[key].flat, (source["size"][0], source["size"][1]))
            images[key] = frames if images[key].ndim else frames[0]
    return images


def _encode_columns(
    observation: Tree, encoding: ObservationEncoding, trained: Mapping[str, Sequence[Value]] | None
) -> Tree:
    widths = encoding.widths
    if is_pandas(observation):
        cells, batch_shape = select_cells(observation, list(widths), is_only_column=len(widths) == 1)
    elif not isinstance(observation, Mapping):
        if not encoding.is_flat:
            raise ValueError(f"'observation' must be a DataFrame, or a dict with the keys {list(encoding.groups)}.")
        cells, batch_shape = _split_array(observation, encoding.groups[NUMBERS], encoding)
    elif observation.keys() >= encoding.entries.keys():
        return observation
    else:
        cells, batch_shape = _split_mapping(observation, encoding)
    arrays = {
        name: np.fromiter(column, object)[:, None]
        if name in encoding.categories
        else parse_numbers(column, name, width)
        for name, width in widths.items()
        for column in [cells[name]]
    }
    for name, values in (trained or {}).items():
        find_categories(name, arrays[name], values)
    batch = encoding.encode(arrays)
    return batch if batch_shape else take_rows(batch, 0)


def _split_array(values: object, layout: Layout, encoding: ObservationEncoding) -> Rows:
    array, width = np.array(values, dtype=object), max(stop for _, stop in layout.values())
    if width == 1 and (
        array.ndim == 0 or (array.ndim == 1 and (array.size > 1 or layout.keys() <= encoding.categories.keys()))
    ):
        array = array[..., None]  # A single category is passed like an element of a Discrete space.
    if array.ndim not in (1, 2) or array.shape[-1] != width:
        raise ValueError(
            f"'observation' has shape {array.shape}, but the model reads {width} value(s) per row, from the columns "
            f"{list(layout)}. Pass a DataFrame with these columns."
        )
    rows = array.reshape(-1, width)
    cells = {
        name: rows[:, start if stop == start + 1 else slice(start, stop)] for name, (start, stop) in layout.items()
    }
    return {name: column.tolist() for name, column in cells.items()}, array.shape[:-1]


def _split_mapping(observation: Mapping[str, object], encoding: ObservationEncoding) -> Rows:
    """Read a dict whose keys are the groups of columns or, if there are none, the columns themselves."""
    groups = encoding.groups
    if encoding.is_flat:
        groups = {name: {name: [0, width]} for name, width in encoding.widths.items()}
        observation = {normalize_column_name(key): value for key, value in observation.items()}
    if missing := [key for key in groups if key not in observation]:
        raise ValueError(f"'observation' lacks the keys {missing}. The model reads {list(groups)}.")
    parts = [_split_array(observation[key], layout, encoding) for key, layout in groups.items()]
    if len({math.prod(shape) for _, shape in parts}) > 1:
        raise ValueError("The entries of 'observation' are batches of different sizes.")
    shapes = [shape for _, shape in parts]
    return {name: column for cells, _ in parts for name, column in cells.items()}, (max if encoding.is_flat else min)(
        shapes
    )


def read_masks(
    observation: Tree, columns: MaskColumns, values: actions.ActionValues | None, space: spaces.Space
) -> np.ndarray:
    """Return the masks in the ``columns`` of a DataFrame, a Series or a dict, as :func:`encode_masks` does."""
    names, present = columns["names"], {}
    if is_pandas(observation):
        present = dict.fromkeys(get_column_names(observation))
    elif isinstance(observation, Mapping):
        present = {normalize_column_name(key): value for key, value in observation.items()}
    if missing := [name for name in names if name not in present]:
        raise ValueError(
            f"The model was trained with action masks, but 'observation' lacks the columns {missing}. Pass a DataFrame "
            "that has them, or pass action_masks=, with True for each valid action."
        )
    flag_count = sum(map(len, columns["values"] or actions.list_space_values(space)))
    if is_pandas(observation):
        cells, _ = select_cells(observation, names, is_only_column=False)
    else:  # A cell is one flag, or a list of them if there are fewer columns than flags.
        cell_ndim = int(len(names) < flag_count)
        arrays = {name: np.array(present[name], object) for name in names}
        cells = {name: [x.tolist()] if x.ndim == cell_ndim else x.tolist() for name, x in arrays.items()}
    flags = _parse_flags((name, cells[name]) for name in names)
    if columns["values"] is None:
        return flags
    if flags.shape[1] != flag_count:
        raise ValueError(f"The mask columns {names} must hold {flag_count} flags per row, not {flags.shape[1]}.")
    return actions.convert_masks(flags, columns["values"], values or actions.list_space_values(space))


def _parse_flags(cells: Iterable[tuple[str, list]]) -> np.ndarray:
    """Return the concatenated columns as booleans, with shape ``(row_count, flag_count)``."""
    parts = []
    for name, column in cells:
        parts.append(parse_numbers(column, name, np.size(column[0]) if column else 1))
        if not np.isin(parts[-1], (0, 1)).all():
            raise ValueError(
                f"'action_masks' must contain only flags, such as 0 and 1, but the column '{name}' does not."
            )
    return np.hstack(parts) > 0


def encode_masks(masks: Tree, values: actions.ActionValues | None, space: spaces.Space) -> np.ndarray:
    """Return ``masks`` with one flag per element of ``space``, whose codes stand for ``values`` unless that is None.

    Columns that name the actions are matched by name. So is an environment's mask, which has a flag for each integer.
    """
    if isinstance(space, spaces.Box) or not (values or is_pandas(masks)):
        return masks
    values = values or actions.list_space_values(space)
    flags, spelled = np.asarray(masks), None
    if is_pandas(masks):
        names, rows = get_column_names(masks), np.asarray(masks, dtype=object).reshape(-1, masks.shape[-1])
        flags = _parse_flags(zip(names, rows.T.tolist(), strict=True))
        flags, spelled = flags.reshape(masks.shape), actions.match_mask_names(names, values[0])
    if len(values) > 1 or not flags.ndim:
        return flags
    flag_count = flags.shape[-1]
    if not spelled and flag_count != len(values[0]) and all(value in range(flag_count) for value in values[0]):
        spelled = list(range(flag_count))
    return actions.convert_masks(flags.astype(bool), [spelled], values) if spelled else flags


@dataclass
class Spaces:
    observation_space: spaces.Space
    action_space: spaces.Space


def get_raw_spaces(
    model: HasSpaces, encoding: ObservationEncoding | None, values: actions.ActionValues | None, env: HasSpaces
) -> HasSpaces:
    """Return the spaces of the arguments and results of ``predict``, for comparison with those of ``env``."""
    raw = Spaces(model.observation_space, model.action_space)
    if any(map(has_text, [*(values or ()), *(encoding.categories.values() if encoding else ())])):
        raise ValueError("The model's table has text in its observations or actions, but an environment has numbers.")
    if encoding and not encoding.is_identity:
        widths = {key: max(stop for _, stop in layout.values()) for key, layout in encoding.groups.items()}
        boxes: dict[str, spaces.Space] = {key: spaces.Box(-np.inf, np.inf, (width,)) for key, width in widths.items()}
        raw.observation_space = boxes[NUMBERS] if encoding.is_flat else spaces.Dict(boxes)
        if widths == {NUMBERS: 1} and isinstance(env.observation_space, spaces.Discrete):
            raw.observation_space = env.observation_space
    if values:
        arrays = list(map(make_array, values))
        if any(array.dtype.kind == "f" for array in arrays):
            raise ValueError(f"The model's actions {values} are no elements of {env.action_space}.")
        raw.action_space = actions.make_action_space([range(array.min(), array.max() + 1) for array in arrays])
    return raw
