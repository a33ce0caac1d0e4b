"""A categorical distribution whose support is the set of logged discrete actions."""

import torch as th
from gymnasium import spaces
from torch.nn import functional as F

from sb3_rvs.networks.heads import DiscreteHead
from sb3_rvs.networks.logged_actions import LoggedActions
from sb3_rvs.networks.mlp import init_orthogonal


class LoggedActionHead(LoggedActions, DiscreteHead):
    """Outputs only rows of ``table``.

    With the joint layout, it is one softmax over the rows. Otherwise it is autoregressive: each dimension has a softmax
    over the values that follow the chosen prefix in some row.
    """

    def __init__(self, feature_dim: int, space: spaces.Space, max_joint_classes: int) -> None:
        super().__init__(space, max_joint_classes, feature_dim=feature_dim, output_dim=1)
        self.attach_output_layers([self.linear])

    def fit(self, actions: th.Tensor) -> None:
        super().fit(actions)
        init_orthogonal(self.linear, gain=0.01)

    def get_table(self) -> th.Tensor:
        return self.table

    def _get_child_logits(self, logits: th.Tensor, nodes: th.Tensor) -> th.Tensor:
        """Gather the logits of each node's outgoing edges along the last axis, padded with -inf."""
        indices = self.first_edges[nodes].unsqueeze(-1) + th.arange(self.value_count, device=nodes.device)
        ends = self.first_edges[nodes + 1].unsqueeze(-1)
        columns = self.edges[indices.minimum(ends - 1)] % self.value_count
        return logits.gather(-1, columns.expand_as(logits)).masked_fill(indices >= ends, -th.inf)

    def prepare(self, actions: th.Tensor) -> th.Tensor:
        """Return each action's row index or, for the autoregressive head, its path of nodes from the root."""
        return self.find_rows(actions) if self.is_joint else self.find_paths(actions)

    def compute_loss(self, features: th.Tensor, targets: th.Tensor) -> th.Tensor:
        logits = self.linear(features)
        if self.is_joint:
            return F.cross_entropy(logits, targets)
        parents = targets[:, :-1]
        logits = self._get_child_logits(logits.unflatten(1, self.values.shape), parents)
        children = targets[:, 1:] - 1 - self.first_edges[parents]
        return F.cross_entropy(logits.transpose(1, 2), children, reduction="sum") / len(targets)

    def compute_row_logits(self, features: th.Tensor) -> th.Tensor:
        if self.is_joint:
            return self.linear(features)
        log_probs = th.zeros_like(features[:, :1])  # of the prefixes at the current depth
        for depth, logits in enumerate(self.linear(features).split(self.value_count, dim=1)):
            start, middle, end = self.depth_starts[depth : depth + 3]
            nodes, keys = th.arange(start, middle, device=logits.device), self.edges[middle - 1 : end - 1]
            totals = self._get_child_logits(logits[:, None].expand(-1, middle - start, -1), nodes).logsumexp(dim=2)
            log_probs = (log_probs - totals)[:, keys // self.value_count - start] + logits[:, keys % self.value_count]
        return log_probs

    def select_actions(self, features: th.Tensor, deterministic: bool) -> th.Tensor:
        logits = self.linear(features)
        if not deterministic:  # Gumbel-max sampling
            logits = logits - th.empty_like(logits).exponential_().log()
        if self.is_joint:
            return self.table[logits.argmax(dim=1)]
        nodes = th.zeros_like(logits[:, 0], dtype=th.long)
        for dimension_logits in logits.split(self.value_count, dim=1):
            nodes = self.first_edges[nodes] + self._get_child_logits(dimension_logits, nodes).argmax(dim=1) + 1
        return self.table[nodes - self.depth_starts[-2]]
