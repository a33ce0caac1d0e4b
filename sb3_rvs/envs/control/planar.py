"""The walker and cheetah domains, whose bodies move in a vertical plane."""

from typing import NamedTuple

import numpy as np

from sb3_rvs.envs.control.base import ControlEnv, mujoco

_TORSO = 1  # the first body after the world


class _Frame(NamedTuple):
    """The pose and velocity of a coordinate frame in a batch of states. The complex number x + iz stores (x, z).

    :param heading: Unit vector of the frame's x axis.
    :param angular_velocity: Angular velocity about the y axis, which rotates z toward x.
    """

    position: np.ndarray
    velocity: np.ndarray
    heading: np.ndarray
    angular_velocity: np.ndarray

    def translate(self, offset: np.ndarray) -> _Frame:
        if not offset.any():
            return self
        lever = self.heading * complex(offset[0], offset[2])
        velocity = self.velocity - 1j * self.angular_velocity * lever
        return self._replace(position=self.position + lever, velocity=velocity)

    def apply_slide_joint(self, axis: np.ndarray, distance: np.ndarray, rate: np.ndarray) -> _Frame:
        direction = self.heading * complex(axis[0], axis[2])
        velocity = self.velocity + (rate - 1j * self.angular_velocity * distance) * direction
        return self._replace(position=self.position + distance * direction, velocity=velocity)

    def rotate(self, angle: np.ndarray, rate: np.ndarray) -> _Frame:
        return self._replace(heading=self.heading * np.exp(-1j * angle), angular_velocity=self.angular_velocity + rate)


class PlanarEnv(ControlEnv):
    """The reward features are the torso's height and tilt cosine, the forward velocity and the angular momentum."""

    def _compute_features(self) -> np.ndarray:
        model, data = self.model, self.data
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        mujoco.mj_comVel(model, data)
        mujoco.mj_subtreeVel(model, data)
        height, upright = data.xpos[_TORSO, 2], data.xmat[_TORSO, 8]
        return np.array((height, upright, data.subtree_linvel[_TORSO, 0], data.subtree_angmom[_TORSO, 1]))

    def _compute_batch_features(self, states: np.ndarray) -> np.ndarray:
        """Run vectorized forward kinematics, which is several times faster than calling MuJoCo for each state."""
        model, (qpos, qvel) = self.model, np.split(np.ascontiguousarray(states.T), 2)
        zero = np.zeros(len(states))
        frames = [_Frame(zero + 0j, zero + 0j, zero + 1 + 0j, zero)]  # the world frame
        for body in range(_TORSO, model.nbody):
            frame = frames[model.body_parentid[body]].translate(model.body_pos[body])
            for joint in np.flatnonzero(model.jnt_bodyid == body):
                axis, anchor = model.jnt_axis[joint], model.jnt_pos[joint]
                if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_SLIDE:
                    frame = frame.apply_slide_joint(axis, qpos[joint], qvel[joint])
                else:
                    frame = frame.translate(anchor).rotate(axis[1] * qpos[joint], axis[1] * qvel[joint])
                    frame = frame.translate(-anchor)
            frames.append(frame)
        inertial_frames = [frame.translate(offset) for frame, offset in zip(frames, model.body_ipos, strict=True)]
        positions, velocities, _, angular_velocities = map(np.array, zip(*inertial_frames, strict=True))
        masses, inertias, torso = model.body_mass[:, None], self._compute_inertias()[:, None], frames[_TORSO]
        center, velocity = ((masses * values).sum(axis=0) / masses.sum() for values in (positions, velocities))
        momenta = inertias * angular_velocities + masses * ((positions - center) * velocities.conj()).imag
        return np.array((torso.position.imag, torso.heading.real, velocity.real, momenta.sum(axis=0)))

    def _compute_inertias(self) -> np.ndarray:
        """Return each body's moment of inertia about the y axis through its center of mass."""
        axes = np.empty((self.model.nbody, 9))
        for matrix, quaternion in zip(axes, self.model.body_iquat, strict=True):
            mujoco.mju_quat2Mat(matrix, quaternion)
        return (axes[:, 3:6] ** 2 * self.model.body_inertia).sum(axis=1)

    def _randomize_limited_joints(self) -> None:
        is_limited = self.model.jnt_limited.astype(bool)
        self.data.qpos[is_limited] = self.np_random.uniform(*self.model.jnt_range[is_limited].T)


class WalkerEnv(PlanarEnv):
    """The observation is each body's orientation, the torso's height, and the joints' velocities."""

    n_substeps = 10

    def _reset_state(self) -> None:
        self.data.joint("rooty").qpos = self.np_random.uniform(-np.pi, np.pi)
        self._randomize_limited_joints()

    def _get_observation(self) -> np.ndarray:
        return np.concatenate((self.data.xmat[_TORSO:, 0:3:2].ravel(), self.data.xpos[_TORSO, 2:], self.data.qvel))


class CheetahEnv(PlanarEnv):
    """The observation is the joint positions without the root's x coordinate, and the joint velocities."""

    def _reset_state(self) -> None:
        self._randomize_limited_joints()
        mujoco.mj_step(self.model, self.data, 200)  # Let the body settle before the episode starts.
        self.data.time = 0

    def _get_observation(self) -> np.ndarray:
        return self._get_state()[1:]
