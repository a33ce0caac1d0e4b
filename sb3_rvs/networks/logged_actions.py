"""The set of logged discrete actions, and the layout of a network's outputs for it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_rvs.buffers.batches import RowSample
from sb3_rvs.common.spaces import get_discrete_ranges


class OutputParameter(NamedTuple):
    """A weight or a bias whose ``axis`` has one entry per output."""

    parameter: nn.Parameter
    axis: int
    is_bias: bool


class LoggedActions(nn.Module):
    """Holds ``table``, the sorted distinct logged actions, and resizes the output layers when that changes.

    With one dimension, or at most ``max_joint_classes`` rows, the layout is joint: one output per row. Otherwise it has
    one output per logged value of each dimension. Neither size depends on that of the space.

    The prefixes of the rows form a trie in breadth-first order. Node 0 is the root, edge ``i`` leads to node ``i + 1``,
    and the last ``len(table)`` nodes are the rows.
    """

    table: th.Tensor
    values: th.Tensor  # (dimension, value_count): sorted distinct values, padded with the largest
    edges: th.Tensor  # sorted keys: parent node * value_count + index into values
    first_edges: th.Tensor  # per node, the index of its first outgoing edge
    output_indices: th.Tensor  # per row, the outputs that belong to it

    def __init__(self, space: spaces.Space, max_joint_classes: int, **kwargs: int) -> None:
        super().__init__(**kwargs)
        self.max_joint_classes = max_joint_classes
        self._output_layers: list[nn.Module] = []
        self.register_buffer("table", th.as_tensor(get_discrete_ranges(space)[0][None]))
        self._set_table(self.table)
        self.register_load_state_dict_pre_hook(LoggedActions._resize_for_state_dict)

    def attach_output_layers(self, layers: Sequence[nn.Module]) -> None:
        """Keep these ``nn.Linear`` or ``EnsembleLinear`` layers at the layout's size. They must load after this."""
        self._output_layers += layers
        self._resize_output_layers()

    def get_output_parameters(self) -> list[OutputParameter]:
        """Return the parameters that change size with the layout."""
        return [
            OutputParameter(parameter, 0 if isinstance(layer, nn.Linear) else -1, name == "bias")
            for layer in self._output_layers
            for name, parameter in layer.named_parameters()
        ]

    def fit(self, actions: th.Tensor) -> None:
        """Replace ``table`` by the distinct rows of ``actions``, and set the output layers to 0."""
        self._set_table(_find_distinct_rows(actions))

    @th.no_grad()
    def add_actions(self, actions: th.Tensor, optimizer: th.optim.Optimizer) -> None:
        """Add new rows to ``table``. Existing outputs keep their weights, and new ones start below their mean."""
        table = _find_distinct_rows(th.cat([self.table, actions.to(self.table)]))
        if len(table) == len(self.table):
            return
        old_table, old_indices, old_count = self.table, self.output_indices, self.output_count
        outputs = self.get_output_parameters()
        old_weights = [parameter.data.movedim(axis, -1) for parameter, axis, _ in outputs]
        self._set_table(table)
        # When the layout stops being joint, a value's output is the mean over the rows that contain it.
        keys = (self.output_indices[self.find_rows(old_table)] * old_count + old_indices).unique()
        targets, sources = keys // old_count, keys % old_count
        counts = targets.bincount(minlength=self.output_count)
        for (parameter, axis, is_bias), weights in zip(outputs, old_weights, strict=True):
            kept, resized = weights[..., sources], parameter.data.movedim(axis, -1)
            sums = th.zeros_like(resized).index_add_(-1, targets, kept)
            resized.copy_(th.where(counts > 0, sums / counts, kept.mean(dim=-1, keepdim=True) - int(is_bias)))
            optimizer.state.pop(parameter, None)

    def _set_table(self, table: th.Tensor) -> None:
        """Build the trie and the layout."""
        rows, device = table.cpu().numpy(), self.table.device
        columns = [np.unique(column, return_inverse=True) for column in rows.T]
        self.value_count = max(len(values) for values, _ in columns)
        self.is_joint = len(rows) <= self.max_joint_classes or len(columns) == 1
        self.output_count = len(rows) if self.is_joint else len(columns) * self.value_count
        is_new_prefix = np.ones(rows.shape, dtype=bool)
        is_new_prefix[1:] = np.logical_or.accumulate(rows[1:] != rows[:-1], axis=1)
        nodes = is_new_prefix.T.cumsum().reshape(rows.T.shape)
        parents = np.vstack([np.zeros_like(nodes[0]), nodes[:-1]])
        value_indices = np.array([indices for _, indices in columns])
        edges = (parents * self.value_count + value_indices)[is_new_prefix.T]
        value_outputs = value_indices.T + self.value_count * np.arange(len(columns))
        buffers = {
            "table": rows,
            "values": np.array([np.pad(values, (0, self.value_count - len(values)), "edge") for values, _ in columns]),
            "edges": edges,
            "first_edges": edges.searchsorted(np.arange(parents.max() + 2) * self.value_count),
            "output_indices": np.arange(len(rows))[:, None] if self.is_joint else value_outputs,
        }
        for name, array in buffers.items():
            self.register_buffer(name, th.tensor(array, device=device), persistent=name == "table")
        #: The first node at each depth of the trie, and then the number of nodes.
        self.depth_starts: list[int] = [0, *nodes[:, 0].tolist(), len(edges) + 1]
        self._resize_output_layers()

    def _resize_output_layers(self) -> None:
        """Replace the parameters' data by zeros, in place, because an optimizer refers to the parameters."""
        for parameter, axis, _ in self.get_output_parameters():
            shape = list(parameter.shape)
            shape[axis] = self.output_count
            parameter.data, parameter.grad = parameter.new_zeros(shape), None
        for layer in self._output_layers:
            if isinstance(layer, nn.Linear):
                layer.out_features = self.output_count

    def _resize_for_state_dict(self, state_dict: dict[str, th.Tensor], prefix: str, *_: object) -> None:
        if (table := state_dict.get(f"{prefix}table")) is not None and not self.table.equal(table.to(self.table)):
            self._set_table(table)

    def find_paths(self, actions: th.Tensor) -> th.Tensor:
        """Return the nodes from the root to each flat logged action, with shape (B, dimension + 1)."""
        path = [actions.new_zeros(len(actions), dtype=th.long)]
        for indices in th.searchsorted(self.values, actions.long().T.contiguous()):
            path.append(th.searchsorted(self.edges, path[-1] * self.value_count + indices) + 1)
        return th.stack(path, dim=1)

    def find_rows(self, actions: th.Tensor) -> th.Tensor:
        """Return the index in ``table`` of each flat logged action."""
        return self.find_paths(actions)[:, -1] - self.depth_starts[-2]

    def sum_outputs(self, outputs: th.Tensor, sample: RowSample | None = None) -> th.Tensor:
        """Convert a last axis of outputs to one of rows: all of ``table``, or those of ``sample``."""
        return outputs if self.is_joint and sample is None else sum_columns(outputs, self.output_indices, sample)


def sum_columns(values: th.Tensor, indices: th.Tensor, sample: RowSample | None = None) -> th.Tensor:
    """Return, for each row of ``indices`` or those of ``sample``, the sum of those columns of ``values``.

    :param values: (..., B, column_count). The result is (..., B, row_count).
    """
    columns = values.transpose(0, -1).contiguous()  # selecting along the first axis is many times faster
    first, *others = (indices if sample is None else indices[sample.shared]).unbind(dim=1)
    sums = sum((columns.index_select(0, x) for x in others), columns.index_select(0, first)).transpose(0, -1)
    if sample is None:
        return sums
    logged = values.gather(-1, indices[sample.logged].expand(*values.shape[:-1], -1))
    return th.cat([logged.sum(dim=-1, keepdim=True), sums], dim=-1)


def _find_distinct_rows(actions: th.Tensor) -> th.Tensor:
    """Return the distinct rows as int64 in lexicographic order. ``unique(dim=0)`` is much slower."""
    rows = actions.cpu().numpy()
    rows = rows[np.lexsort(rows.T[::-1])]
    return th.from_numpy(rows[np.r_[True, (rows[1:] != rows[:-1]).any(axis=1)]]).long()
