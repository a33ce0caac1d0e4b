"""Reading format 1, which stored ``vars(model)`` and one module per critic. No other module knows that format."""

import re
import sys
from collections import defaultdict
from types import ModuleType
from typing import Any

import torch as th
from torch import nn

from sb3_rvs.networks.mlp import MLP

type Entries = dict[str, Any]

# Format 1 stored only the arguments that were passed. These are the defaults that it implied for the others.
_RELU = {":class:": "torch.nn.modules.activation.ReLU"}
_ENCODER = {"activation_fn": _RELU, "normalize": True, "normalize_images": True}
_ADAM = _ENCODER | {"optimizer_class": {":class:": "torch.optim.adam.Adam"}, "net_arch": [256, 256]}
_ACTOR_CRITIC = _ADAM | {"architecture": "exorl", "n_critics": 2, "n_frequencies": 0}
_POLICY_DEFAULTS: dict[str, Entries] = {
    "CloningPolicy": _ADAM
    | {"dropout": 0.0, "n_bins": 3, "max_joint_classes": 256, "min_log_std": -5.0, "waypoint_reach": 2.0}
    | {"logged_actions_only": False},
    "AtomsPolicy": _ENCODER
    | {"optimizer_class": {":class:": "torch.optim.adamw.AdamW"}, "net_arch": [256] * 3}
    | {"dropout": 0.1, "weight_decay": 0.1},
    "ActorCriticPolicy": _ACTOR_CRITIC,
    "CQLPolicy": _ACTOR_CRITIC,
}
_BUFFER_DEFAULTS = {
    "GoalRelabelingBuffer": {"sampling": "pairs", "n_candidates": 4},
    "ReturnRelabelingBuffer": {"cumulative": False, "favour_best": True},
    "HindsightBuffer": {"next_share": 0.2, "random_share": 0.3},
}
# Settings that the earliest zips lack.
_ADDED_SETTINGS: Entries = {"cuda_graph": False, "max_grad_norm": None, "cap_returns": False, "stitching": False}
_ADDED_SETTINGS |= {"stall_tolerance": 0.0}
# Any value was accepted for these, and tested for truth.
_BOOLEAN = re.compile(
    "cap_returns|stitching|hindsight|(target|noisy|deterministic)_actor|first_critic_only|cosine_decay|merge_copies"
    "|normalize(_images)?|cumulative|favour_best"
)
# Attributes of format 1's models that format 2 declares under another name, or does not save.
_INTERNAL = re.compile(r"_.*|n_envs|start_time|ep_\w+_buffer|action_noise|use_sde|sde_sample_freq|outcome_space")
_RENAMED_TENSORS = {
    r"\bcommand\.follows$": "command.use_desired_goal",
    r"\bcommand\.can_follow$": "command.supports_desired_goal",
    r"\bwaypoints\.drawn_reach$": "waypoints.fitted_reach",
}
_CRITIC_TENSOR = re.compile(r"(?P<critic>critic(?:_target)?)\.members\.(?P<member>\d+)\.(?P<layer>\d+)\.(?P<name>.+)")


def migrate_values(values: Entries, has_settings: bool = True) -> Entries:
    """Return format 1's JSON with registry names for this package's classes, and with real booleans.

    :param has_settings: The keys are this package's settings, not arguments of the user's class.
    """
    migrated = dict(values)
    for name, value in values.items():
        if isinstance(value, dict):
            migrated[name] = migrate_values(value, has_settings and name in ("policy_kwargs", "replay_buffer_kwargs"))
        elif name == ":class:":
            migrated[name] = re.sub(r"^sb3_rvs\.[\w.]+\.", "", value)
        elif has_settings and value is not None and _BOOLEAN.fullmatch(name):
            migrated[name] = bool(value)
    return migrated


def check_policy_hooks(cls: type) -> None:
    """Raise ``ValueError`` if a user's subclass chose policy arguments, which format 1 did not store."""
    for base in (base for base in cls.__mro__ if not base.__module__.startswith("sb3_rvs.")):
        if names := vars(base).keys() & {"_policy_arguments", "_infer_policy_arguments"}:
            raise ValueError(
                f"This zip has format 1, which does not store the result of {base.__name__}.{min(names)}. "
                "Pass that result to load as policy_kwargs=, and save the model again."
            )


def migrate_entries(entries: Entries, cls: type) -> Entries:
    """Return the JSON entries of a format 1 zip of ``cls`` under the names of format 2, config and state together."""
    bases = {base.__name__ for base in cls.__mro__ if base.__module__.startswith("sb3_rvs.")}
    entries = _ADDED_SETTINGS | migrate_values(entries)
    renamed = {"_horizon": "outcome_horizon", "_current_progress_remaining": "progress_remaining"}
    migrated = {renamed.get(name, name.removeprefix("_")): value for name, value in entries.items()}
    arguments = dict(_POLICY_DEFAULTS.get(entries["policy_class"].get(":class:"), {}))
    if "Conditioned" in bases:
        arguments |= {"outcome_space": entries["outcome_space"], "hindsight_goals": entries["conditioning"] == "goal"}
        arguments |= {"head": entries.get("_default_head"), "max_outcome": entries.get("_max_outcome")}
    if "RvS" in bases and entries["stitching"]:
        arguments |= {"n_landmarks": 512, "goal_columns": entries["replay_buffer_kwargs"].get("goal_columns")}
    if "OfflineTD3" in bases:
        arguments |= {"actor_target": entries["target_actor"]}
    if "ReBRAC" in bases:
        arguments |= {"architecture": "rebrac", "net_arch": [256] * 3}
    if "CQL" in bases:
        arguments |= {"actor": "squashed"}
    if "IQL" in bases:
        actor = "deterministic" if entries["deterministic_actor"] else "gaussian"
        arguments |= {"actor": actor, "value": True, "architecture": "plain"}
    arguments |= entries.get("_derived_policy_kwargs") or {}
    arguments = {name: value for name, value in arguments.items() if value is not None}
    return entries | migrated | {"policy_defaults": arguments, "buffer_defaults": _BUFFER_DEFAULTS}


def find_attribute_names(entries: Entries) -> set[str]:
    """Return the entries of a format 1 zip that may be a subclass's or the user's own attributes."""
    return {name for name in entries if not _INTERNAL.fullmatch(name)}


def migrate_state_dict(module: nn.Module, state_dict: dict[str, th.Tensor], prefix: str, *_: object) -> None:
    """Rename and stack format 1's tensors in place. As a load hook, this also serves zips that SB3 itself opens."""
    renamed = {f"^{prefix}first\\.": f"{prefix}reference_policy."} if hasattr(module, "reference_policy") else {}
    for pattern, replacement in (renamed | _RENAMED_TENSORS).items():
        for name in [name for name in state_dict if re.search(pattern, name)]:
            state_dict[re.sub(pattern, replacement, name)] = state_dict.pop(name)
    for new_name, names in _group_critic_tensors(state_dict).items():
        state_dict[new_name] = _stack(new_name, [state_dict.pop(name) for name in names])


def migrate_optimizer(parameters: dict[str, Entries]) -> None:
    """Stack the critics' optimizer state in place, if the state dicts in ``parameters`` are of format 1."""
    weights, optimizer = parameters.get("policy", {}), parameters.get("policy.optimizer")
    groups = {new: old for new, old in _group_critic_tensors(weights).items() if new.startswith("critic.")}
    if not groups or optimizer is None:
        return
    old_names = [name for name in weights if name.startswith("critic.members.")]
    (group,) = optimizer["param_groups"]
    states = [optimizer["state"].get(index, {}) for index in group["params"]]
    # Parameters have no names in an optimizer, so the critics' are found by the shapes of their moments.
    shapes = [{value.shape for value in state.values() if getattr(value, "ndim", 0)} for state in states]
    expected = [{weights[name].shape} for name in old_names]
    start = next((index for index in range(len(states)) if shapes[index : index + len(expected)] == expected), None)
    if start is None:  # there are no moments, or they are factored and cannot be stacked
        states, start = [{} for _ in states], 0
    stacked = []
    for new_name, names in groups.items():
        parts = [states[start + old_names.index(name)] for name in names]
        moments = [key for key, value in parts[0].items() if getattr(value, "ndim", 0)]
        stacked.append(parts[0] | {key: _stack(new_name, [part[key] for part in parts]) for key in moments})
    states[start : start + len(old_names)] = stacked
    optimizer["state"] = {index: state for index, state in enumerate(states) if state}
    group["params"] = list(range(len(states)))


def _group_critic_tensors(weights: Entries) -> dict[str, list[str]]:
    """Map each tensor name of a :class:`CriticEnsemble`, in its order, to the format 1 names that it consists of."""
    groups = defaultdict(list)
    for match in sorted(filter(None, map(_CRITIC_TENSOR.fullmatch, weights)), key=lambda found: int(found["layer"])):
        is_linear = getattr(weights.get(match[0].removesuffix(match["name"]) + "weight"), "ndim", 0) == 2
        member = "" if is_linear else f"{match['member']}."
        groups[f"{match['critic']}.layers.{match['layer']}.{member}{match['name']}"].append(match[0])
    return groups


def _stack(new_name: str, tensors: list[th.Tensor]) -> th.Tensor:
    if not re.search(r"layers\.\d+\.(weight|bias)$", new_name):
        return tensors[0]
    return th.stack([tensor.T if tensor.ndim == 2 else tensor[None] for tensor in tensors])


def unpickle_reward_module(module: nn.Module, state: Entries) -> None:
    """The ``__setstate__`` of intrinsic rewards, which gives pickled submodules their current names."""
    renamed = {"reader": "discriminator", "slow_encoder": "target_encoder"}
    renamed |= {"ahead": "forward_model", "waves": "projection"}
    state["_modules"] = {renamed.get(name, name): child for name, child in state["_modules"].items()}
    nn.Module.__setstate__(module, {renamed.get(name, name): value for name, value in state.items()})


def register_pickled_modules() -> None:
    """Provide the module paths that explorers' replay buffers were pickled with by SB3's ``save_replay_buffer``."""
    for name in ("sb3_rvs.policies.layers", "sb3_rvs.policies.networks"):
        module = sys.modules.setdefault(name, ModuleType(name))
        vars(module).update(Layers=MLP, HiddenLinear=nn.Linear, Tanh=nn.Tanh)
