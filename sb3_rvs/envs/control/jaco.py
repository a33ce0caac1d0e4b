"""Kinova's Jaco arm with a three-fingered hand."""

from pathlib import Path

import numpy as np

from sb3_rvs.envs.control.base import ControlEnv, load_dm_control_spec, mujoco

_ARM = slice(6)
_FINGERS = slice(6, 9)
_PINCH = "arm/hand/pinchsite"  # the tool center point
_POINTING_DOWN = np.array((0, 1, 1, 0)) / np.sqrt(2)
# The gain, maximum velocity and maximum torque of each joint's velocity servo.
_SERVOS = 3 * [(500, np.deg2rad(36), 30.5)] + 3 * [(500, np.deg2rad(48), 6.8)] + 3 * [(10, 5, 1)]


class JacoEnv(ControlEnv):
    """Actions are joint velocities, as fractions of their maximums. The reward features are the pinch position.

    The observation is the arm's angles (sine and cosine), torques and velocities, the fingers' angles and velocities,
    and the pinch site's position and rotation matrix.
    """

    n_substeps = 20

    def _make_spec(self) -> mujoco.MjSpec:
        spec = mujoco.MjSpec.from_file(str(Path(__file__).with_suffix(".xml")))
        spec.site("target").pos = self.task.target
        arm, hand = (load_dm_control_spec(f"third_party/kinova/jaco_{name}.xml") for name in ("arm", "hand"))
        arm.option = hand.option = spec.option  # attach() warns if the options differ.
        arm.attach(hand, prefix="hand/", site="wristsite")
        spec.attach(arm, prefix="arm/", site="mount")
        for joint in spec.joints[_ARM]:
            joint.parent.add_site(name=joint.name, group=4)
            spec.add_sensor(type=mujoco.mjtSensor.mjSENS_TORQUE, objtype=mujoco.mjtObj.mjOBJ_SITE, objname=joint.name)
        for joint, (gain, max_velocity, max_torque) in zip(spec.joints, _SERVOS, strict=True):
            servo = spec.add_actuator(target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
            servo.set_to_velocity(gain)
            servo.ctrlrange, servo.forcerange = (-max_velocity, max_velocity), (-max_torque, max_torque)
        return spec

    def _reset_state(self) -> None:
        model, data, rng = self.model, self.data, self.np_random
        data.qpos[_FINGERS] = rng.uniform(*model.jnt_range[_FINGERS][0])
        low, high = np.where(model.jnt_limited[_ARM], model.jnt_range[_ARM].T, [[0.0], [2 * np.pi]])
        for _ in range(100):
            position = rng.uniform((-0.2, -0.2, 0.02), (0.2, 0.2, 0.4))
            data.qpos[_ARM] = 0
            for _ in range(10):
                has_converged = self._solve_inverse_kinematics(position)
                data.qpos[_ARM] %= 2 * np.pi
                if has_converged and np.all((low <= data.qpos[_ARM]) & (data.qpos[_ARM] <= high)):
                    if not self._has_collision():
                        return
                    break
                data.qpos[_ARM] = rng.uniform(low, high)
        raise RuntimeError("Found no collision-free initial pose of the arm in 100 attempts.")

    def _solve_inverse_kinematics(self, position: np.ndarray) -> bool:
        """Point the hand down at ``position`` by damped least squares, and return whether the solver converged."""
        model, data, pinch = self.model, self.data, self.data.site(_PINCH)
        jacobian, quaternion, rotation_error = np.empty((6, model.nv)), np.empty(4), np.empty(3)
        for _ in range(100):
            mujoco.mj_kinematics(model, data)
            mujoco.mj_comPos(model, data)
            mujoco.mju_mat2Quat(quaternion, pinch.xmat)
            mujoco.mju_subQuat(rotation_error, _POINTING_DOWN, quaternion)
            error = np.concatenate((position - pinch.xpos, pinch.xmat.reshape(3, 3) @ rotation_error))
            if (error_norm := np.linalg.norm(error)) < 1e-9:
                return True
            mujoco.mj_jacSite(model, data, jacobian[:3], jacobian[3:], pinch.id)
            arm_jacobian, damping = jacobian[:, _ARM], 0.03 * error_norm * np.eye(6)
            data.qpos[_ARM] += np.linalg.solve(arm_jacobian.T @ arm_jacobian + damping, arm_jacobian.T @ error)
        return False

    def _has_collision(self) -> bool:
        """Return whether there is a contact other than those within the hand."""
        mujoco.mj_fwdPosition(self.model, self.data)
        bodies = self.model.geom_bodyid[self.data.contact.geom]
        return bool((bodies < self.model.body("arm/hand/hand").id).any())

    def _simulate(self, action: np.ndarray) -> None:
        super()._simulate(action * self.model.actuator_ctrlrange[:, 1])

    def _compute_features(self) -> np.ndarray:
        mujoco.mj_kinematics(self.model, self.data)
        return self.data.site(_PINCH).xpos.copy()

    def _compute_batch_features(self, states: np.ndarray) -> np.ndarray:
        data, positions = mujoco.MjData(self.model), np.empty((len(states), 3))
        pinch = data.site(_PINCH).xpos
        for index, angles in enumerate(states[:, : self.model.nq]):
            data.qpos[:] = angles
            mujoco.mj_kinematics(self.model, data)
            positions[index] = pinch
        return positions.T

    def _get_observation(self) -> np.ndarray:
        angles, velocities, pinch = self.data.qpos, self.data.qvel, self.data.site(_PINCH)
        torques = (self.data.sensordata.reshape(6, 3) * self.model.jnt_axis[_ARM]).sum(axis=1)
        sines_and_cosines = np.stack((np.sin(angles[_ARM]), np.cos(angles[_ARM])), axis=1).ravel()
        arm = (sines_and_cosines, np.sign(torques) * np.log1p(np.abs(torques)), velocities[_ARM])
        return np.concatenate((*arm, angles[_FINGERS], velocities[_FINGERS], pinch.xpos, pinch.xmat))
