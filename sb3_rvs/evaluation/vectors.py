"""Fixed, low-dimensional encodings of observations and actions, for distances and linear regression."""

from collections.abc import Callable

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_rvs.common.trees import Tree, iter_leaves
from sb3_rvs.networks.encoder import CLIP
from sb3_rvs.networks.normalizer import Normalizer

# An array with more columns, or a discrete column with more values, is randomly projected to this many dimensions.
MAX_DIM = 128
# The scale of a constant column, relative to its magnitude. It keeps other values distinct from the constant.
CONSTANT_SCALE = 1e-4

type _Encode = Callable[[np.ndarray], th.Tensor]


class Vectorizer:
    """Standardizes the Box parts of ``space``, and one-hot encodes the others over their ``logged`` values."""

    def __init__(self, space: spaces.Space, logged: Tree) -> None:
        generator, arrays = th.Generator().manual_seed(0), dict(iter_leaves(logged))
        self._encoders = {
            name: (_fit_continuous if isinstance(part, spaces.Box) else _fit_discrete)(arrays[name], generator)
            for name, part in iter_leaves(space)
        }

    def __call__(self, values: Tree, rows: np.ndarray | None = None) -> th.Tensor:
        """Return a float32 matrix with a row for each of ``rows`` of ``values``, by default for all."""
        parts = []
        for name, array in sorted(iter_leaves(values)):
            indices = np.arange(len(array)) if rows is None else rows
            chunks = np.array_split(indices, 1 + len(indices) * array[0].size // (1 << 22))
            parts.append(th.cat([self._encoders[name](_flatten(array[chunk])) for chunk in chunks]))
        return th.cat(parts, dim=1)


def _flatten(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), int(np.prod(array.shape[1:])))


def _make_projection(dim: int, generator: th.Generator) -> th.Tensor:
    return th.eye(dim) if dim <= MAX_DIM else th.randn(dim, MAX_DIM, generator=generator) / MAX_DIM**0.5


def _fit_continuous(logged: np.ndarray, generator: th.Generator) -> _Encode:
    sample = _flatten(logged[:: 1 + logged.size // (1 << 23)]).astype(np.float64)
    (normalizer := Normalizer(dim := sample.shape[1])).fit([th.from_numpy(sample)])
    mean, projection = normalizer.mean, _make_projection(dim, generator) * min(MAX_DIM / dim, 1) ** 0.5
    scale = th.where(normalizer.std > 0, normalizer.std, CONSTANT_SCALE * (1 + mean.abs()))
    return lambda rows: (
        ((th.from_numpy(rows.astype(np.float64)) - mean) / scale).clamp(-CLIP, CLIP).float() @ projection
    )


def _fit_discrete(logged: np.ndarray, generator: th.Generator) -> _Encode:
    values = [np.unique(column) for column in _flatten(logged).T]
    tables = [_make_projection(len(unique), generator) for unique in values]

    def encode(rows: np.ndarray) -> th.Tensor:
        parts = []
        for column, unique, table in zip(rows.T, values, tables, strict=True):
            indices = np.searchsorted(unique, column).clip(max=len(unique) - 1)
            parts.append(table[indices] * th.from_numpy(unique[indices] == column)[:, None])  # 0 if never logged
        return th.cat(parts, dim=1)

    return encode
