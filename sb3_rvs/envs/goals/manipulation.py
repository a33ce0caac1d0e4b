"""The Pusher, Door and Claw tasks. Each task's MuJoCo model is an XML file in this directory."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from sb3_rvs.envs.goals.base import Action, GoalEnv, make_directions
from sb3_rvs.envs.mujoco_base import MujocoBaseEnv, mujoco

HAND_STEP = 0.02


class _ManipulationEnv(GoalEnv, MujocoBaseEnv):
    """A robot with position servos. The model's first keyframe is the initial state."""

    n_substeps = 10
    model_name: ClassVar[str]

    def _make_spec(self) -> mujoco.MjSpec:
        return mujoco.MjSpec.from_file(str(Path(__file__).with_name(f"{self.model_name}.xml")))

    def _reset_robot(self, noise: float) -> None:
        """Reset to the keyframe, and add uniform ``noise`` to the robot's joints, which are the first in the model."""
        mujoco.mj_resetDataKeyframe(self.model, self.data, 0)
        joints = self.data.qpos[: self.model.nu]
        self._low, self._high = self.model.actuator_ctrlrange.T
        joints += self.np_random.uniform(-noise, noise, len(joints))
        self.data.ctrl[:] = joints[:] = joints.clip(self._low, self._high)


class _HandEnv(_ManipulationEnv):
    """Each action moves the hand's target by -0.02, 0 or 0.02 on each axis."""

    goal_dim: ClassVar[int]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._displacements = HAND_STEP * make_directions(self.model.nu)
        self._set_spaces(self.model.nq, self.goal_dim, spaces.Discrete(len(self._displacements)))

    def _apply_action(self, action: Action) -> None:
        # The move is relative to the hand's position. Its previous target is unobserved and may be behind an obstacle.
        self._simulate(self.data.qpos[: self.model.nu] + self._displacements[action])

    def _get_observation_and_goal(self) -> tuple[np.ndarray, np.ndarray]:
        return self.data.qpos, self.data.qpos[-self.goal_dim :]


class Pusher(_HandEnv):
    """The observation and the goal are the xy positions of the hand and the puck. Only the puck determines success."""

    model_name, goal_dim, tolerance = "pusher", 4, 0.05
    success_dimensions = slice(2, None)

    def _reset_state(self) -> np.ndarray:
        self._reset_robot(0.005)
        while True:
            hand, puck = self.np_random.uniform(self._low, self._high, (2, 2))
            if np.hypot(*hand - puck) > 0.055:
                self.data.mocap_pos[0, :2] = puck
                return np.append(hand, puck)


class Door(_HandEnv):
    """The observation is the hook's xyz and the door's angle, and the goal is an angle."""

    model_name, goal_dim, tolerance = "door", 1, 0.05

    def _reset_state(self) -> np.ndarray:
        self._reset_robot(0.005)
        angle = self.np_random.uniform(0, 0.83)
        mujoco.mju_axisAngle2Quat(self.data.mocap_quat[0], self.model.joint("door").axis, angle)
        return np.array([angle])


class Claw(_ManipulationEnv):
    """Three fingers with three joints each. An action sets each joint's target to its low, middle or high position.

    The observation is the joints' angles and the valve's cosine and sine, and the goal is that cosine and sine.
    """

    model_name, tolerance = "claw", 0.1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._set_spaces(self.model.nu + 2, 2, spaces.MultiDiscrete([3] * self.model.nu))

    def _reset_state(self) -> np.ndarray:
        self._reset_robot(0.05)
        angle = self.np_random.uniform(-np.pi, np.pi)
        mujoco.mju_axisAngle2Quat(self.data.mocap_quat[0], self.model.joint("valve").axis, angle)
        return np.array([np.cos(angle), np.sin(angle)])

    def _apply_action(self, action: Action) -> None:
        self._simulate(self._low + np.asarray(action) / 2 * (self._high - self._low))

    def _get_observation_and_goal(self) -> tuple[np.ndarray, np.ndarray]:
        *joints, angle = self.data.qpos.tolist()
        observation = np.array([*joints, np.cos(angle), np.sin(angle)])
        return observation, observation[-2:]

    def compute_distance(self, achieved_goal: np.ndarray, desired_goal: np.ndarray) -> np.ndarray:
        """Return the angle between the two valve orientations, in radians."""
        return 2 * np.arcsin(np.minimum(super().compute_distance(achieved_goal, desired_goal) / 2, 1))
