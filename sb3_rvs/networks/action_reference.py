"""Actions relative to a part of the observation, such as target positions relative to the current one."""

import math
from collections.abc import Mapping, Sequence
from numbers import Integral

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_rvs.common.checks import check_range
from sb3_rvs.common.trees import Tree
from sb3_rvs.networks.mlp import Noise

type Columns = Sequence[int | None] | Mapping[str, Sequence[int | None]]


class ActionReference(nn.Module):
    """Returns, for each observation, the point that its actions are measured from.

    :param relative_to: For each dimension of the action, a column of the observation, or None to leave it absolute.
        For Dict observations, ``{key: columns}``.
    :param noise: The standard deviation of :meth:`add_noise`.
    """

    columns: th.Tensor
    is_relative: th.Tensor

    def __init__(self, relative_to: Columns | None, noise: float, space: spaces.Space, action_dim: int) -> None:
        super().__init__()
        self.key: str | None = None
        if isinstance(space, spaces.Dict) and relative_to is not None:
            if not isinstance(relative_to, Mapping) or len(relative_to) != 1 or relative_to.keys() - space.keys():
                raise ValueError(f"relative_to must be {{key: columns}} for one of {list(space)}, not {relative_to!r}.")
            ((self.key, relative_to),) = relative_to.items()
            space = space[self.key]
        columns = [None] * action_dim if relative_to is None else _check_columns(relative_to, space, action_dim)
        self.is_absolute = all(column is None for column in columns)
        self.noise_std, self.noise = check_range(noise, "origin_noise", 0, math.inf), Noise()
        if self.noise_std and self.is_absolute:
            raise ValueError("origin_noise acts on the columns in relative_to, but there are none.")
        self.register_buffer("columns", th.tensor([int(column or 0) for column in columns]), persistent=False)
        self.register_buffer("is_relative", th.tensor([column is not None for column in columns]), persistent=False)

    def forward(self, observations: Tree) -> th.Tensor:
        """Return one row per observation, or one row of zeros for all."""
        if self.is_absolute:
            return th.zeros_like(self.columns[None])
        vectors = observations if self.key is None else observations[self.key]
        return vectors[:, self.columns] * self.is_relative

    def add_noise(self, frames: Tree) -> Tree:
        """Shift each sample's origin at random, by the same amount throughout its history."""
        if not self.noise_std:
            return frames
        vectors = frames if self.key is None else frames[self.key]
        shifts = self.noise(th.Size([len(vectors), 1, len(self.columns)])) * (self.noise_std * self.is_relative)
        vectors = vectors + shifts.new_zeros((len(vectors), 1, vectors.shape[2])).index_add_(2, self.columns, shifts)
        return vectors if self.key is None else frames | {self.key: vectors}


def _check_columns(relative_to: object, space: spaces.Space, action_dim: int) -> list[int | None]:
    if not isinstance(space, spaces.Box) or len(space.shape) != 1:
        raise ValueError(f"relative_to needs observations that are vectors, not {space}.")
    columns = list(relative_to) if isinstance(relative_to, Sequence | np.ndarray) else []
    width = space.shape[0]
    is_valid = all(column is None or (isinstance(column, Integral) and column in range(width)) for column in columns)
    if len(columns) != action_dim or not is_valid:
        raise ValueError(
            f"relative_to must list a column from 0 to {width - 1}, or None, for each of the action's "
            f"{action_dim} dimensions, but is {relative_to!r}."
        )
    return columns
