"""The cartpole swing-up domain."""

import numpy as np

from sb3_rvs.envs.control.base import ControlEnv


class CartpoleEnv(ControlEnv):
    """The observation is the cart's position, the cosine and sine of the pole's angle, and both velocities."""

    def _reset_state(self) -> None:
        self.data.qpos[:] = self.np_random.normal((0, np.pi), 0.01)
        self.data.qvel[:] = self.np_random.normal((0, 0), 0.01)

    def _get_observation(self) -> np.ndarray:
        position, angle, velocity, angular_velocity = self._get_state()
        return np.array((position, np.cos(angle), np.sin(angle), velocity, angular_velocity))
