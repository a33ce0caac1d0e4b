"""Muon (Jordan et al., 2024): momentum whose steps on a weight matrix are equally large in all its directions."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch as th

from sb3_rvs.networks.mlp import has_fast_bfloat16

MOMENTUM = 0.95
# The quintic polynomial that brings all singular values near 1 in this many Newton-Schulz iterations.
COEFFICIENTS, N_ITERATIONS = (3.4445, -4.775, 2.0315), 5
# The root mean square of a step at a rate of 1. It is about AdamW's, so that the two can share a rate.
STEP_SIZE = 0.2


class Muon(th.optim.AdamW):
    """Muon for the parameter groups marked ``"hidden_matrices": True``, and AdamW for the others.

    The chunk learners mark the weights of their residual blocks and built-in convolutions. torch's own class takes no
    other parameters, and always multiplies in bfloat16, which many processors must emulate.
    """

    def __init__(self, params: Iterable, lr: float, fused: bool = True, **kwargs: Any) -> None:
        super().__init__(params, lr, fused=fused, **kwargs)
        if not any("hidden_matrices" in group for group in self.param_groups):
            raise ValueError("Muon needs a group of parameters marked 'hidden_matrices', as AtomsOfBehavior gives it.")

    @th.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if group.get("hidden_matrices"):
                by_shape = defaultdict(list)
                for matrix in group["params"]:
                    if matrix.grad is not None:
                        by_shape[matrix.shape].append(matrix)
                for matrices in by_shape.values():
                    self._update_matrices(matrices, group["lr"], group["weight_decay"])
        super().step()

    def _update_matrices(self, matrices: list[th.Tensor], rate: float, weight_decay: float) -> None:
        directions = matrices[0].new_empty((len(matrices), *matrices[0].shape))
        for matrix, direction in zip(matrices, directions, strict=True):
            assert matrix.grad is not None
            if not (state := self.state[matrix]):
                state.update(step=th.zeros(()), momentum=th.zeros_like(matrix))
            state["step"] += 1
            th.lerp(matrix.grad, state["momentum"].lerp_(matrix.grad, 1 - MOMENTUM), MOMENTUM, out=direction)
            matrix.grad = None  # so that AdamW skips it
        for matrix, step in zip(matrices, orthogonalize(directions.flatten(2)).float(), strict=True):
            matrix.mul_(1 - rate * weight_decay)
            matrix.add_(step.reshape(matrix.shape), alpha=-rate * STEP_SIZE * max(step.shape) ** 0.5)


def orthogonalize(matrices: th.Tensor) -> th.Tensor:
    """Return a batch of matrices with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    result = matrices / (th.linalg.matrix_norm(matrices, keepdim=True) + 1e-20)
    result = result.bfloat16() if has_fast_bfloat16(result.device) else result
    linear, cubic, quintic = COEFFICIENTS
    for _ in range(N_ITERATIONS):
        gram = result @ result.mT
        result = th.baddbmm(result, th.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), result, beta=linear)
    return result
