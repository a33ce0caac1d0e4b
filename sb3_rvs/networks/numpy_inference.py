"""Running modules on one NumPy row, for which a torch call costs several times as much as its arithmetic.

Nothing is cached: each call reads the current weights, and any module that is not a stock one runs in torch.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_rvs.networks.mlp import MLP, Dropout, Tanh
from sb3_rvs.networks.normalizer import Normalizer

_TORCH_MODULE_GLOBALS = vars(nn.modules.module)


def is_unmodified(module: nn.Module, cls: type) -> bool:
    """Return whether ``module`` is exactly a ``cls`` in evaluation mode, without a hook or a patched ``forward``."""
    state = vars(module)
    has_hooks = state["_forward_hooks"] or state["_forward_pre_hooks"]
    return type(module) is cls and not (state["training"] or has_hooks or "forward" in state)


def has_global_hooks() -> bool:
    """Return whether a forward hook is registered for all modules."""
    return bool(_TORCH_MODULE_GLOBALS["_global_forward_hooks"] or _TORCH_MODULE_GLOBALS["_global_forward_pre_hooks"])


def apply_module(module: nn.Module, inputs: np.ndarray) -> np.ndarray:
    """Return ``module(inputs)`` for a module on the CPU."""
    function = _FUNCTIONS.get(cls := type(module))
    if function is not None and inputs.shape[:-1] == (1,) and is_unmodified(module, cls):
        return function(module, inputs)
    with th.inference_mode():
        return module(th.tensor(inputs)).numpy()


def unnormalize(normalizer: Normalizer, standardized: np.ndarray) -> np.ndarray:
    """See :meth:`Normalizer.unnormalize`."""
    return standardized * normalizer.std.numpy() + normalizer.mean.numpy()


def _apply_sequence(layers: MLP, inputs: np.ndarray) -> np.ndarray:
    for layer in layers:
        inputs = apply_module(layer, inputs)
    return inputs


def _apply_linear(layer: nn.Linear, inputs: np.ndarray) -> np.ndarray:
    outputs, bias = np.dot(inputs, layer.weight.numpy(force=True).T), layer.bias
    return outputs if bias is None else outputs + bias.numpy(force=True)


def _apply_layer_norm(layer: nn.LayerNorm, inputs: np.ndarray) -> np.ndarray:
    outputs, weight, bias = inputs - np.add.reduce(inputs, axis=None) / inputs.size, layer.weight, layer.bias
    outputs *= (float(np.vdot(outputs, outputs)) / inputs.size + layer.eps) ** -0.5
    outputs = outputs if weight is None else outputs * weight.numpy(force=True)
    return outputs if bias is None else outputs + bias.numpy(force=True)


_FUNCTIONS: dict[type, Callable[[Any, np.ndarray], np.ndarray]] = {
    MLP: _apply_sequence,
    nn.Linear: _apply_linear,
    nn.LayerNorm: _apply_layer_norm,
    nn.ReLU: lambda _, inputs: np.maximum(inputs, 0),
    nn.SiLU: lambda _, inputs: inputs * (1 + np.tanh(inputs / 2)) / 2,
    nn.Tanh: lambda _, inputs: np.tanh(inputs),
    Tanh: lambda _, inputs: np.tanh(inputs),
    Dropout: lambda _, inputs: inputs,
    Normalizer: lambda scale, inputs: ((inputs - scale.mean.numpy()) * scale.inverse_std.numpy()).astype(np.float32),
}
