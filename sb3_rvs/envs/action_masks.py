"""Access to an environment's ``action_masks()``, as sb3-contrib's MaskablePPO defines it."""

import inspect
from annotationlib import Format
from collections.abc import Callable
from typing import TYPE_CHECKING

import gymnasium as gym
import numpy as np

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv


class MaskedArray(np.ndarray):
    """A batch of observations with its masks. A slice or a copy of it has none."""

    action_masks: np.ndarray | None = None


class MaskedDict(dict):
    """A batch of Dict observations with its masks."""

    action_masks: np.ndarray | None = None


def find_mask_function(env: gym.Env | VecEnv) -> Callable[[], np.ndarray] | None:
    """Return a function that calls ``action_masks()`` of ``env``, or None if ``env`` has no such method."""
    if isinstance(env.action_space, gym.spaces.Box):
        return None
    if isinstance(env, gym.Env):
        method = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None
        return method if callable(method) else None
    return (lambda: np.stack(env.env_method("action_masks"))) if env.has_attr("action_masks") else None


def bind_action_masks[T](predict: Callable[..., T], env: gym.Env | VecEnv) -> Callable[..., T]:
    """Pass the current masks of ``env`` to each call of ``predict``, if it has an ``action_masks`` parameter."""
    get_masks = find_mask_function(env)
    if get_masks and "action_masks" in inspect.signature(predict, annotation_format=Format.STRING).parameters:
        return lambda *args, **kwargs: predict(*args, action_masks=get_masks(), **kwargs)
    return predict
