"""Standardizing columns with statistics that are saved with the policy."""

from collections.abc import Sequence

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_rvs.common.spaces import get_bounds

_CHUNK_VALUES = 1 << 18
# New data's mean is at most this many standard deviations from a column's former constant, to avoid clipping.
_MAX_OFFSET = 3


class Normalizer(nn.Module):
    """Maps columns to mean 0 and standard deviation 1. It is the identity until it is fitted.

    The statistics are float64 where the device has it, so that small changes of large values survive. A column that
    is constant in the data maps to 0 until :meth:`fit_constant_columns` finds other values in it.
    """

    mean: th.Tensor
    std: th.Tensor
    inverse_std: th.Tensor

    def __init__(self, column_count: int) -> None:
        super().__init__()
        for name, value in (("mean", 0), ("std", 1), ("inverse_std", 1)):
            self.register_buffer(name, th.full((column_count,), value, dtype=th.float64))

    def fit(self, tables: Sequence[th.Tensor]) -> None:
        """Compute the statistics of the concatenated columns of ``tables``, whose row counts may differ."""
        means, stds = map(th.cat, zip(*map(_compute_moments, tables), strict=True))
        stds[stds <= 1e-13 * means.abs()] = 0
        inverse_stds = th.where(stds > 0, 1 / stds, 0)
        for buffer, values in ((self.mean, means), (self.std, stds), (self.inverse_std, inverse_stds)):
            buffer.copy_(values.to(buffer.dtype))

    def fit_constant_columns(self, tables: Sequence[th.Tensor]) -> th.Tensor:
        """Scale the constant columns that have other values in ``tables``, and return their mask. No mean changes."""
        if self.std.all():
            return self.std == 0
        (new := Normalizer(len(self.std))).fit(tables)
        means = self.mean.cpu().double()
        offsets = (new.mean - means).abs() * ~th.isclose(new.mean, means, rtol=1e-7, atol=0)
        stds = th.maximum(new.std, offsets / _MAX_OFFSET).to(self.std)
        is_new = (self.std == 0) & (stds > 0)
        self.std[is_new], self.inverse_std[is_new] = stds[is_new], 1 / stds[is_new]
        return is_new

    def disable_columns(self, columns: slice | th.Tensor) -> None:
        """Pass these columns through unchanged."""
        self.mean[columns], self.std[columns], self.inverse_std[columns] = 0, 1, 1

    def forward(self, values: th.Tensor) -> th.Tensor:
        return (values - self.mean).mul_(self.inverse_std).float()

    def find_constant_column_mismatches(self, values: th.Tensor) -> th.Tensor:
        """Return a mask of the ``values`` that differ from their column's constant, and so cannot be restored."""
        return (self.std == 0) & ~th.isclose(values.to(self.mean), self.mean)

    def unnormalize(self, standardized: th.Tensor) -> th.Tensor:
        """Convert to the units of the data."""
        return th.addcmul(self.mean, standardized, self.std)


def get_bounds_tensor(space: spaces.Space) -> th.Tensor:
    """Return a row of lower bounds and a row of upper bounds. A normalizer fitted to them maps them to -1 and 1."""
    return th.tensor(np.array(get_bounds(space)))


def _compute_moments(table: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """Return each column's mean and standard deviation. Chunks on the CPU avoid a float64 copy of ``table``."""
    rows = table.reshape(len(table), -1)
    chunks, origin = rows.split(1 + _CHUNK_VALUES // rows.shape[1]), rows[0].cpu().double()
    mean = origin + sum((chunk.cpu().double() - origin).sum(dim=0) for chunk in chunks) / len(rows)
    variance = sum((chunk.cpu().double() - mean).square().sum(dim=0) for chunk in chunks) / len(rows)
    return mean, th.as_tensor(variance).sqrt()
