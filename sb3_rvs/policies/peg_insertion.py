"""A features extractor for the state of ManiSkill's peg insertion."""

import math
from typing import NamedTuple

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch.nn import functional as F

# The Panda's modified Denavit-Hartenberg parameters, by joint: a and d in meters, and the sine of alpha.
_JOINTS = ((0, 0.333, 0), (0, 0, -1), (0, 0.316, 1), (0.0825, 0, 1), (-0.0825, 0.384, -1), (0, 0, 1), (0.088, 0, 1))
# The world position of the robot's base, and the transform from the last joint to the tool center point.
_BASE_X, _TOOL_LENGTH, _TOOL_ANGLE = -0.615, 0.2104, -math.pi / 4
# The peg counts as grasped if each finger is less than this many meters from its surface.
_GRASP_GAP = 0.002
# ManiSkill's planner grasps the peg this many meters behind the center of its rear half.
_GRASP_OFFSET = 0.01
# Position errors, in meters, and rotation errors, in radians, are also given as tanh(error / scale). Standardization
# alone would make the hole's clearance of 3 mm a small fraction of one unit.
_POSITION_SCALES, _ROTATION_SCALE = (0.05, 0.01), 0.1


class _Pose(NamedTuple):
    """A batch of rigid transforms, with shapes (B, 3) and (B, 3, 3)."""

    position: th.Tensor
    rotation: th.Tensor

    def compose(self, local: _Pose) -> _Pose:
        """Return the world pose of ``local``, which is given in this frame."""
        return _Pose(self.position + (self.rotation * local.position[:, None]).sum(2), self.rotation @ local.rotation)

    def express_in(self, frame: _Pose) -> _Pose:
        """Return this pose in the coordinates of ``frame``."""
        offset = self.position - frame.position
        return _Pose((frame.rotation * offset[:, :, None]).sum(1), frame.rotation.transpose(1, 2) @ self.rotation)

    def translate_x(self, distance: th.Tensor) -> _Pose:
        """Return this pose moved along its own x axis by ``distance``, of shape (B, 1)."""
        return _Pose(self.position + distance * self.rotation[:, :, 0], self.rotation)


class PegInsertionFeatures(BaseFeaturesExtractor):
    """The arm's state, the gripper's pose relative to the grasp point, and the peg head's relative to the hole's mouth.

    It has no weights. It computes the gripper's pose from the joint angles, so that ``origin_noise`` on those angles
    also moves the gripper and a grasped peg. Without noise, that pose equals the observed one.
    """

    def __init__(self, observation_space: spaces.Space) -> None:
        if observation_space.shape != (43,):
            raise ValueError(
                f"PegInsertionFeatures reads PegInsertionSide's state of 43 numbers, not {observation_space}."
            )
        super().__init__(observation_space, features_dim=69)

    def forward(self, states: th.Tensor) -> th.Tensor:
        angles, velocities = states[:, :7], states[:, 9:16]
        half_length, radius = states[:, 32:33], states[:, 33:34]
        finger_gap = states[:, 7:9].mean(dim=1, keepdim=True) - radius
        observed_gripper, peg, hole = (_convert_pose(states[:, start : start + 7]) for start in (18, 25, 35))

        gripper, is_grasped = _compute_gripper_pose(angles), finger_gap < _GRASP_GAP
        grasped_peg = gripper.compose(peg.express_in(observed_gripper))
        peg = _Pose(
            th.where(is_grasped, grasped_peg.position, peg.position),
            th.where(is_grasped[:, :, None], grasped_peg.rotation, peg.rotation),
        )
        # The peg and the hole point along their x axes, and the hole is as long as the peg.
        errors = (
            gripper.express_in(peg.translate_x(-half_length / 2 - _GRASP_OFFSET)),
            peg.translate_x(half_length).express_in(hole.translate_x(-half_length)),
        )
        position_errors = th.cat([error.position for error in errors], dim=1)
        # For a small rotation, the entries below the diagonal are its three angles, up to their signs.
        rotation_errors = th.cat([error.rotation[:, [1, 2, 2], [0, 0, 1]] for error in errors], dim=1)
        features = [
            *(angles, velocities, finger_gap, half_length, radius),
            *(gripper.position, hole.position, peg.position - gripper.position, hole.position - peg.position),
            *(gripper.rotation[:, :, 0], peg.rotation[:, :, 0], hole.rotation[:, :2, 0]),
            *(position_errors, rotation_errors, *(error.rotation[:, 0, :1] for error in errors)),
            *((position_errors / scale).tanh() for scale in _POSITION_SCALES),
            (rotation_errors / _ROTATION_SCALE).tanh(),
        ]
        return th.cat(features, dim=1)


def _convert_pose(values: th.Tensor) -> _Pose:
    """Convert rows of a position and a quaternion, in the order w, x, y, z."""
    w, x, y, z = F.normalize(values[:, 3:], dim=1).unbind(dim=1)
    rows = (
        (1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
        (2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
        (2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
    )
    return _Pose(values[:, :3], th.stack([th.stack(row, dim=1) for row in rows], dim=1))


def _compute_gripper_pose(angles: th.Tensor) -> _Pose:
    """Return the world pose of the Panda's tool center point, by forward kinematics."""
    x, y, z = th.eye(3, dtype=angles.dtype, device=angles.device).split(1)
    position = _BASE_X * x
    joint_angles = (*angles[:, :6].split(1, dim=1), angles[:, 6:] + _TOOL_ANGLE)
    for (a, d, sin_alpha), angle in zip(_JOINTS, joint_angles, strict=True):
        if sin_alpha:
            y, z = sin_alpha * z, -sin_alpha * y
        position = position + a * x + d * z
        cos, sin = angle.cos(), angle.sin()
        x, y = cos * x + sin * y, cos * y - sin * x
    return _Pose(position + _TOOL_LENGTH * z, th.stack([x, y, z], dim=2))
