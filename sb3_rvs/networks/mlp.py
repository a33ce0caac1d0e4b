"""Multi-layer perceptrons. The update engine sets their precision and their source of noise."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch as th
from torch import nn

from sb3_rvs.common.checks import check_count
from sb3_rvs.networks.backbones import SmallBackbone

type Architecture = Literal["plain", "exorl", "rebrac"]
type ActivationFactory = Callable[[], nn.Module]
_MINUS_ONE = th.tensor(-1.0, device="cpu")


def has_fast_bfloat16(device: th.device) -> bool:
    """Return whether the hardware multiplies bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return th.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and any(th.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


class MLP(nn.Sequential):
    """Layers with float32 weights and outputs, of which some can run under bfloat16 autocast in training."""

    #: By default the input and output layers stay in float32, because bfloat16 keeps only three digits.
    autocast_layers = slice(1, -1)
    uses_autocast = False

    def get_largest_matrix_size(self) -> int:
        """Return the number of elements in the largest weight matrix of ``autocast_layers``."""
        weights = (weight for layer in list(self)[self.autocast_layers] for weight in layer.parameters())
        return max((weight.shape[-2:].numel() for weight in weights if weight.ndim > 1), default=0)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        if not (self.training and self.uses_autocast):
            return super().forward(inputs)
        layers = list(self)
        start, stop, _ = self.autocast_layers.indices(len(layers))
        for layer in layers[:start]:
            inputs = layer(inputs)
        with th.autocast(inputs.device.type, th.bfloat16, cache_enabled=False):  # a CUDA graph cannot use the cache
            for layer in layers[start:stop]:
                inputs = layer(inputs)
        inputs = inputs.float()
        for layer in layers[max(start, stop) :]:
            inputs = layer(inputs)
        return inputs


class Residual(nn.Sequential):
    """Adds the output of its layers to their input."""

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return inputs + super().forward(inputs)


def get_hidden_matrices(network: nn.Module) -> list[th.Tensor]:
    """Return the weights of the linear and convolutional layers of each ``Residual`` or ``SmallBackbone``."""
    blocks = (module for module in network.modules() if isinstance(module, Residual | SmallBackbone))
    return [layer.weight for block in blocks for layer in block if isinstance(layer, nn.Linear | nn.Conv2d)]


class Dropout(nn.Dropout):
    """Dropout that draws four masks from each 64-bit random number, which on a CPU takes about half the time."""

    generator: th.Generator | None = None

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        if not self.training:
            return inputs
        words = th.empty((inputs.numel() + 3) // 4, dtype=th.int64, device=inputs.device)
        draws = words.random_(-(2**63), None, generator=self.generator).view(th.int16)[: inputs.numel()]
        is_kept = draws.view(inputs.shape) >= int(self.p * 2**16) - 2**15
        return inputs * is_kept.to(inputs.dtype).div_(1 - self.p)


class _InPlaceTanh(th.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: th.Tensor) -> th.Tensor:
        context.mark_dirty(inputs)
        context.save_for_backward(th.add(_MINUS_ONE, inputs.mul_(2).sigmoid_(), alpha=2, out=inputs))
        return inputs

    @staticmethod
    def backward(context: Any, gradient: th.Tensor) -> th.Tensor:
        return th.ops.aten.tanh_backward(gradient, *context.saved_tensors)


class Tanh(nn.Module):
    """On a CPU, training computes ``2 * sigmoid(2x) - 1`` in place, which on AMD's is over three times as fast."""

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        is_faster = self.training and inputs.is_cpu and inputs.dtype == th.float32
        return _InPlaceTanh.apply(inputs) if is_faster else inputs.tanh()


class Noise(nn.Module):
    """Random numbers for a loss, from the engine's generator. Before the first ``learn``, that is torch's own."""

    generator: th.Generator = th.default_generator

    def forward(self, shape: th.Size) -> th.Tensor:
        """Sample from the standard normal distribution."""
        return th.randn(shape, generator=self.generator, device=self.generator.device)

    def uniform(self, shape: th.Size) -> th.Tensor:
        """Sample uniformly from [-1, 1]."""
        return th.empty(shape, device=self.generator.device).uniform_(-1, 1, generator=self.generator)

    def sample_integers(self, limit: int, count: int) -> th.Tensor:
        """Sample ``count`` integers uniformly from [0, ``limit``)."""
        return th.randint(limit, (count,), generator=self.generator, device=self.generator.device)


def init_orthogonal(layer: nn.Linear, gain: float) -> nn.Linear:
    """Give ``layer`` orthogonal weights and zero biases, and return it."""
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def _check_widths(net_arch: Sequence[int]) -> list[int]:
    if not isinstance(net_arch, Sequence):
        raise ValueError(f"net_arch must be a list of layer widths, not {net_arch!r}.")
    return [check_count(width, "Each width in net_arch") for width in net_arch]


def _make_activation(activation_fn: ActivationFactory, dropout: float = 0.0) -> dict[str, nn.Module]:
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {dropout}.")
    activation = nn.ReLU(inplace=True) if activation_fn is nn.ReLU else activation_fn()
    return {"activation": activation, "dropout": Dropout(dropout)} if dropout else {"activation": activation}


def make_hidden_layers(
    input_dim: int, net_arch: Sequence[int], activation_fn: ActivationFactory, dropout: float
) -> tuple[MLP, int]:
    """Return hidden layers, each followed by its activation and dropout, and their output size."""
    mlp = MLP()
    mlp.autocast_layers = slice(1, None)
    for index, width in enumerate(_check_widths(net_arch)):
        mlp.add_module(f"linear{index}", init_orthogonal(nn.Linear(input_dim, width), gain=2**0.5))
        for name, layer in _make_activation(activation_fn, dropout).items():
            mlp.add_module(f"{name}{index}", layer)
        input_dim = width
    return mlp, input_dim


def make_residual_mlp(
    input_dim: int, net_arch: Sequence[int], activation_fn: ActivationFactory, dropout: float
) -> tuple[MLP, int]:
    """Return a linear layer, one residual block per inner width and a LayerNorm, and their output size."""
    if not (widths := _check_widths(net_arch)):
        return MLP(), input_dim
    width = widths[0]
    mlp = MLP(nn.Linear(input_dim, width))
    for inner in widths:
        first, second = nn.Linear(width, inner), nn.Linear(inner, width)
        mlp.append(Residual(nn.LayerNorm(width), first, *_make_activation(activation_fn, dropout).values(), second))
    return mlp.append(nn.LayerNorm(width)), width


def make_mlp(
    input_dim: int,
    net_arch: Sequence[int],
    output_dim: int,
    architecture: Architecture = "plain",
    activation_fn: ActivationFactory = nn.ReLU,
    is_critic: bool = False,
) -> MLP:
    """Return hidden layers and a linear output layer.

    :param architecture: ``"plain"`` has torch's initialization. ``"exorl"`` has orthogonal weights, and LayerNorm and
        tanh after the first layer. ``"rebrac"`` has small output weights, and LayerNorm after a critic's activations.
    """
    if architecture not in ("plain", "exorl", "rebrac"):
        raise ValueError(f"architecture must be 'plain', 'exorl' or 'rebrac', not {architecture!r}.")
    mlp = MLP()
    for index, width in enumerate(_check_widths(net_arch)):
        mlp.append(nn.Linear(input_dim, width))
        if architecture == "exorl" and index == 0:
            mlp.extend([nn.LayerNorm(width), Tanh()])
        else:
            mlp.extend(_make_activation(activation_fn).values())
        if architecture == "rebrac" and is_critic:
            mlp.append(nn.LayerNorm(width))
        input_dim = width
    mlp.append(nn.Linear(input_dim, output_dim))

    *hidden, output = (layer for layer in mlp if isinstance(layer, nn.Linear))
    if architecture == "exorl":
        for layer in (*hidden, output):
            init_orthogonal(layer, gain=1)
    elif architecture == "rebrac":
        for layer in hidden:
            nn.init.constant_(layer.bias, 0.1)
        limit = 3e-3 if is_critic else 1e-3
        for parameter in output.parameters():
            nn.init.uniform_(parameter, -limit, limit)
    return mlp
