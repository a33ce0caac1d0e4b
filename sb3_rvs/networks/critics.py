"""An ensemble of Q networks whose weight matrices are stacked, so that each layer is one batched product."""

import copy
from collections.abc import Sequence
from typing import cast

import torch as th
from torch import nn

from sb3_rvs.networks.mlp import MLP

# On a CPU, several batches of actions pass through the critics in chunks of about this many activations per layer.
# Larger tensors leave the cache, and their pages are mapped anew at every step.
CHUNK_VALUES = 1 << 18


class EnsembleLinear(nn.Module):
    """Maps (member, row, input_dim) to (member, row, output_dim). With fewer members, it uses the first ones."""

    def __init__(self, members: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.weight = nn.Parameter(th.stack([member.weight.detach().T for member in members]))
        self.bias = nn.Parameter(th.stack([member.bias.detach()[None] for member in members]))

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        weight: th.Tensor = self.weight
        if weight.shape[2] == 1:  # with these strides, BLAS computes a matrix-vector product, in a third of the time
            weight = weight.view(len(weight), 1, -1).mT
        if (count := inputs.shape[0]) < len(weight):
            return th.baddbmm(self.bias[:count], inputs, weight[:count])
        return th.baddbmm(self.bias, inputs, weight)

    def __getitem__(self, index: int) -> nn.Linear:
        """Return a copy of one member."""
        layer = nn.Linear(self.weight.shape[1], self.weight.shape[2], device=self.weight.device)
        layer.load_state_dict({"weight": self.weight[index].T, "bias": self.bias[index, 0]})
        return layer


class PerMember(nn.ModuleList):
    """Applies one module to each member's rows, for layers with elementwise parameters such as LayerNorm."""

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return th.stack([layer(rows) for layer, rows in zip(self, inputs.unbind(), strict=False)])


class DuelingOutput(nn.Module):
    """The last layer of critics for discrete actions. It returns V, and then advantages whose mean is 0."""

    def __init__(self, value: EnsembleLinear) -> None:
        super().__init__()
        self.value, self.advantage = value, copy.deepcopy(value)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        advantages = self.advantage(inputs)
        return th.cat([self.value(inputs), advantages - advantages.mean(dim=-1, keepdim=True)], dim=-1)


class CriticEnsemble(nn.Module):
    """Several estimates of Q(s, a), initialized from ``networks``.

    :param share_first_layer: All members use the first network's input layer and its activation.
    """

    def __init__(self, networks: Sequence[MLP], share_first_layer: bool = False) -> None:
        super().__init__()
        linear_indices = [index for index, layer in enumerate(networks[0]) if isinstance(layer, nn.Linear)]
        shared_count = linear_indices[1] if share_first_layer and linear_indices[1:] else 0
        self.shared, self.layers = nn.Sequential(*list(networks[0])[:shared_count]), MLP()
        self.layers.autocast_layers = slice(0 if shared_count else 1, -1)
        for members in list(zip(*networks, strict=True))[shared_count:]:
            if isinstance(members[0], nn.Linear):
                self.layers.append(EnsembleLinear(cast(Sequence[nn.Linear], members)))
            else:
                self.layers.append(PerMember(members) if members[0].state_dict() else members[0])
        self.member_count, self._width = len(networks), max(len(weight) for weight in networks[0].parameters())

    def compute_outputs(self, features: th.Tensor, actions: th.Tensor, first_only: bool) -> th.Tensor:
        """Return the last layer's outputs, with shape (member, *actions.shape[:-1], output_dim)."""
        hidden = self.shared(th.cat([features.expand(*actions.shape[:-1], -1), actions], dim=-1).flatten(end_dim=-2))
        outputs = self.layers(hidden.expand(1 if first_only else self.member_count, -1, -1))
        return outputs.unflatten(1, actions.shape[:-1])

    def forward(self, features: th.Tensor, actions: th.Tensor, first_only: bool = False) -> th.Tensor:
        """Return Q with shape (member, B) for ``actions`` of shape (B, A), or (member, K, B) for (K, B, A)."""
        chunk_size = max(CHUNK_VALUES // (self.member_count * actions.shape[-2] * self._width), 1)
        if actions.ndim == 3 and actions.is_cpu and len(actions) > chunk_size:
            chunks = [self.compute_outputs(features, chunk, first_only) for chunk in actions.split(chunk_size)]
            return th.cat(chunks, dim=1).squeeze(-1)
        return self.compute_outputs(features, actions, first_only).squeeze(-1)

    def unstack(self) -> list[nn.Sequential]:
        """Return a copy of each member as a network of stock layers."""

        def copy_layer(layer: nn.Module, index: int) -> nn.Module:
            return copy.deepcopy(layer[index] if isinstance(layer, EnsembleLinear | PerMember) else layer)

        return [nn.Sequential(*(copy_layer(x, index) for x in self.layers)) for index in range(self.member_count)]
