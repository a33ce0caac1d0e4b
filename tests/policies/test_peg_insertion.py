"""The features of peg insertion, against hand-computed values and a state from ManiSkill."""

import numpy as np
import pytest
import torch as th
from gymnasium.spaces import Box

from sb3_rvs import PegInsertionFeatures

HALF_SQRT_2 = 0.5**0.5
# With these joint angles, the gripper is 0.088 m in front of the base and points down, with its x axis forward.
ANGLES = [0, 0, 0, 0, 0, 0, np.pi / 4]
GRIPPER_POSE = [-0.527, 0, 0.8226, 0, 1, 0, 0]
VELOCITIES = [1, 2, 3, 4, 5, 6, 7]
GRIPPER_POSITION, PEG_OFFSET, GRIPPER_AXIS, PEG_AXIS = slice(17, 20), slice(23, 26), slice(29, 32), slice(32, 35)
GRASP_ERROR = slice(37, 40)


def make_state(angles=ANGLES, gripper_pose=GRIPPER_POSE, finger_position=0.04):
    """Return a state with a peg of 0.2 by 0.04 m along the world's y axis, and a hole along its negative x axis."""
    peg_pose, hole_pose = [-0.5, 0.05, 0.8, HALF_SQRT_2, 0, 0, HALF_SQRT_2], [-0.61, 0.17, 0.83, 0, 0, 0, 1]
    robot = [*angles, finger_position, finger_position, *VELOCITIES, 0, 0, *gripper_pose]
    return [*robot, *peg_pose, 0.1, 0.02, 0.02, *hole_pose, 0.023]


def compute_features(*states):
    extractor = PegInsertionFeatures(Box(-np.inf, np.inf, (43,)))
    features = extractor(th.tensor(states)).numpy()
    assert features.shape == (len(states), extractor.features_dim)
    return features


def test_features_match_hand_computed_values():
    # The grasp point is at (-0.5, -0.01, 0.8), the head at (-0.5, 0.15, 0.8), and the mouth at (-0.51, 0.17, 0.83).
    position_errors = np.array([0.01, 0.027, 0.0226, -0.01, 0.02, -0.03])
    # In the peg's frame, the gripper's x axis is -y and its y axis is -x. In the hole's, the peg's are -y and x.
    rotation_errors = np.array([-1, 0, 0, -1, 0, 0])
    expected = [
        *(*ANGLES, *VELOCITIES, 0.02, 0.1, 0.02),
        *(-0.527, 0, 0.8226, -0.61, 0.17, 0.83, 0.027, 0.05, -0.0226, -0.11, 0.12, 0.03),
        *(1, 0, 0, 0, 1, 0, -1, 0),
        *(*position_errors, *rotation_errors, 0, 0),
        *np.tanh([*position_errors / 0.05, *position_errors / 0.01, *rotation_errors / 0.1]),
    ]
    np.testing.assert_allclose(compute_features(make_state())[0], expected, atol=2e-5)


def test_forward_kinematics_matches_a_maniskill_state():
    angles = [-0.05489, 0.64916, -0.04679, -1.79281, 0.03312, 2.43755, -0.57682]
    gripper_pose = [0.03615, -0.06497, 0.0838, 0.0014, 0.8125, 0.58294, -0.00361]
    states = [make_state(angles, gripper_pose, finger_position) for finger_position in (0.04, 0.02)]
    released, grasped = compute_features(*states)
    np.testing.assert_allclose(released[GRIPPER_POSITION], gripper_pose[:3], atol=2e-5)
    # The computed pose equals the observed one, so the grasp does not move the peg.
    np.testing.assert_allclose(grasped[17:51], released[17:51], atol=5e-5)


def test_changed_joint_angle_moves_the_gripper_and_only_a_grasped_peg():
    rotated_angles = [np.pi / 2, *ANGLES[1:]]
    released, grasped = compute_features(*(make_state(rotated_angles, finger_position=x) for x in (0.04, 0.02)))
    for features in (released, grasped):
        np.testing.assert_allclose(features[GRIPPER_POSITION], [-0.615, 0.088, 0.8226], atol=1e-5)
        np.testing.assert_allclose(features[GRIPPER_AXIS], [0, 1, 0], atol=1e-5)
    np.testing.assert_allclose(released[PEG_OFFSET], [0.115, -0.038, -0.0226], atol=1e-5)
    np.testing.assert_allclose(released[PEG_AXIS], [0, 1, 0], atol=1e-5)
    np.testing.assert_allclose(grasped[PEG_OFFSET], [-0.05, 0.027, -0.0226], atol=1e-5)
    np.testing.assert_allclose(grasped[PEG_AXIS], [-1, 0, 0], atol=1e-5)
    np.testing.assert_allclose(grasped[GRASP_ERROR], [0.01, 0.027, 0.0226], atol=1e-5)


def test_other_observation_shape_raises():
    with pytest.raises(ValueError, match="PegInsertionSide's state of 43 numbers"):
        PegInsertionFeatures(Box(-1, 1, (5,)))
