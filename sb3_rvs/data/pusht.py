"""Data augmentation for PushT demonstrations. Pass these functions to ``OfflineDataset.map``.

A state is ``(pusher_x, pusher_y, block_x, block_y, block_angle)``. An action is the pusher's target position.
"""

import numpy as np

from sb3_rvs.data.dataset import Episode

WORKSPACE_SIZE = 512
GOAL_POSITION, GOAL_ANGLE = np.array([256.0, 256.0]), np.pi / 4


def mirrored(episode: Episode) -> Episode:
    """Reflect ``episode`` across the diagonal that is the goal's axis of symmetry."""
    states = _get_states(episode)
    positions, angles = WORKSPACE_SIZE - states[:, [1, 0, 3, 2]], np.pi / 2 - states[:, 4]
    return _replace_trajectory(episode, positions, angles, WORKSPACE_SIZE - episode.actions[:, ::-1])


def aligned(episode: Episode) -> Episode:
    """Rotate and translate ``episode`` so that the block's final pose equals the goal pose.

    Human demonstrations end near the goal, but outside PushT's success threshold. The rewards are not recomputed.
    """
    states = _get_states(episode)
    angle = GOAL_ANGLE - states[-1, 4]
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])

    def transform_points(points: np.ndarray) -> np.ndarray:
        return (points - states[-1, 2:4]) @ rotation + GOAL_POSITION

    positions = np.hstack([transform_points(states[:, :2]), transform_points(states[:, 2:4])])
    actions = transform_points(episode.actions).clip(0, WORKSPACE_SIZE)
    return _replace_trajectory(episode, positions, states[:, 4] + angle, actions)


def _get_states(episode: Episode) -> np.ndarray:
    if (shape := np.shape(episode.observations)[1:]) != (5,):
        raise ValueError(f"Expected PushT's 'state' observations of shape (5,), but got shape {shape}.")
    return episode.observations


def _replace_trajectory(episode: Episode, positions: np.ndarray, angles: np.ndarray, actions: np.ndarray) -> Episode:
    states = np.column_stack([positions, angles % (2 * np.pi)]).astype(episode.observations.dtype)
    return episode.replace(observations=states, actions=actions.astype(episode.actions.dtype))
