"""The reward functions of the control tasks, for one step or a batch of steps.

``features`` holds the domain's reward features of the next state, one feature per row.
``actions`` holds one step per row, with values in [-1, 1].
"""

import numpy as np


def _compute_gaussian_tolerance(error: np.ndarray, margin: float) -> np.ndarray:
    """Return 1 where ``error`` is 0, and 0.1 where it equals ``margin``."""
    return 0.1 ** ((error / margin) ** 2)


def _clip_to_unit(value: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(value, 0.0), 1.0)  # np.clip is slower on scalars.


def _compute_control_factor(actions: np.ndarray) -> np.ndarray:
    """Return 1 for an action of zeros, and 0.8 for an action at the bounds."""
    return 1 - (actions**2).sum(axis=-1) / (5 * actions.shape[-1])


def _compute_proximity(position: np.ndarray, target: tuple[float, ...], radius: float) -> np.ndarray:
    """Return 1 within ``radius`` of ``target``, and 0.1 at twice that distance."""
    distance = sum((value - center) ** 2 for value, center in zip(position, target, strict=True)) ** 0.5
    return _compute_gaussian_tolerance(np.maximum(distance - radius, 0.0), radius)


def compute_walker_stand(features: np.ndarray, actions: np.ndarray) -> np.ndarray:
    height, upright = features[0], features[1]
    return (3 * _compute_gaussian_tolerance(np.maximum(1.2 - height, 0.0), 0.6) + (1 + upright) / 2) / 4


def compute_walker_move(features: np.ndarray, actions: np.ndarray, target: float, feature_index: int = 2) -> np.ndarray:
    """Reward standing while the forward velocity (feature 2) or the angular momentum (feature 3) reaches ``target``."""
    return compute_walker_stand(features, actions) * (5 * _clip_to_unit(features[feature_index] / target) + 1) / 6


def compute_cheetah_run(features: np.ndarray, actions: np.ndarray, target_velocity: float) -> np.ndarray:
    return _clip_to_unit(features[2] / target_velocity)


def compute_cartpole_swingup(features: np.ndarray, actions: np.ndarray) -> np.ndarray:
    position, angle, angular_velocity = features[0], features[1], features[3]
    centered, slow = 1 + _compute_gaussian_tolerance(position, 2), 1 + _compute_gaussian_tolerance(angular_velocity, 5)
    return (1 + np.cos(angle)) * centered * slow / 8 * _compute_control_factor(actions)


def compute_maze_reach(features: np.ndarray, actions: np.ndarray, target: tuple[float, ...]) -> np.ndarray:
    return _compute_proximity(features[:2], target, 0.015) * _compute_control_factor(actions)


def compute_jaco_reach(features: np.ndarray, actions: np.ndarray, target: tuple[float, ...]) -> np.ndarray:
    return _compute_proximity(features, target, 0.05)
