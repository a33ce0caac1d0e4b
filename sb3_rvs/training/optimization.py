"""Optimizer steps, learning rates and target updates."""

import torch as th
from torch import nn
from torch.optim.adam import adam


def has_user_code(instance: object) -> bool:
    """Return whether ``instance`` has a class, a hook or a patched method of the user's, which fast paths skip."""
    is_patched = any(
        value and "state_dict" not in name if name.endswith("_hooks") else callable(getattr(type(instance), name, 0))
        for name, value in vars(instance).items()
    )
    return is_patched or type(instance).__module__.partition(".")[0] not in ("sb3_rvs", "torch", "stable_baselines3")


def is_fused_adam(optimizer: th.optim.Optimizer) -> bool:
    return type(optimizer) in (th.optim.Adam, th.optim.AdamW) and bool(optimizer.defaults["fused"])


def get_optimizers(policy: nn.Module) -> list[th.optim.Optimizer]:
    """Return the optimizers among the attributes of ``policy``."""
    return [attribute for attribute in vars(policy).values() if isinstance(attribute, th.optim.Optimizer)]


def set_learning_rate(optimizer: th.optim.Optimizer, learning_rate: float) -> None:
    """Set each parameter group's rate to ``learning_rate`` times the group's ``lr_scale``."""
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * group.get("lr_scale", 1.0)


def step_optimizer(loss: th.Tensor, optimizer: th.optim.Optimizer, max_grad_norm: float | None = None) -> None:
    """Take one gradient step on ``loss``, without computing gradients for the parameters of other optimizers."""
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    for parameter in parameters:
        parameter.grad = None
    loss.backward(inputs=parameters)
    if max_grad_norm is not None:
        nn.utils.clip_grad_norm_(parameters, max_grad_norm)
    is_initialized = all(parameter.grad is None or parameter in optimizer.state for parameter in parameters)
    if not (is_initialized and is_fused_adam(optimizer)) or has_user_code(optimizer):
        optimizer.step()
        return
    with th.no_grad():  # on small networks, the wrappers of step() take several times as long as the functional form
        for group in optimizer.param_groups:
            updated = [p for p in group["params"] if p.requires_grad and p.grad is not None]
            states = [optimizer.state[parameter] for parameter in updated]
            adam(
                updated,
                [parameter.grad for parameter in updated],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
                [state["step"] for state in states],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{name: group[name] for name in _ADAM_SETTINGS},
            )


_ADAM_SETTINGS = ("lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize", "fused", "capturable")


@th.no_grad()
def polyak_update(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Apply a Polyak update in place: ``target = (1 - tau) * target + tau * source``."""
    for target_parameter, parameter in zip(target.parameters(), source.parameters(), strict=True):
        target_parameter.lerp_(parameter, tau)
