"""Conversion of observations back to the DataFrame that they were read from."""

from typing import TYPE_CHECKING

import numpy as np

from sb3_rvs.common.extras import import_optional
from sb3_rvs.common.trees import Tree
from sb3_rvs.data.columns import SOURCE_COLUMNS_KEY, Metadata
from sb3_rvs.data.columns.observations import ObservationEncoding

if TYPE_CHECKING:
    import pandas as pd


def get_label(name: str, metadata: Metadata) -> str:
    """Return the normalized column ``name`` as its table spelled it."""
    return metadata.get(SOURCE_COLUMNS_KEY, {}).get(name, {}).get("label", name)


def make_frame(observations: Tree, metadata: Metadata) -> pd.DataFrame:
    """Return the raw columns of a batch of ``observations``, whose dataset has this ``metadata``."""
    if (encoding := ObservationEncoding.from_metadata(metadata)) is None:
        raise ValueError("The dataset's observations have no column names. Use its observations as they are.")
    columns = {}
    for name, cells in encoding.decode(observations).items():
        was_integer = metadata.get(SOURCE_COLUMNS_KEY, {}).get(name, {}).get("is_integer")
        if was_integer and cells.dtype.kind == "f" and not (cells % 1).any():
            cells = cells.astype(np.int64)
        columns[get_label(name, metadata)] = cells[:, 0] if cells.shape[1] == 1 else list(cells)
    for key, image in encoding.images.items():
        columns[get_label(image["column"], metadata)] = list(observations[key])
    return import_optional("pandas", "tables", "Decoding observations").DataFrame(columns)
