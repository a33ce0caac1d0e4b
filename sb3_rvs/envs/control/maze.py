"""The point-mass maze: four rooms that are connected by gaps along the outer wall."""

from pathlib import Path

from sb3_rvs.envs.control.base import ControlEnv, mujoco


class MazeEnv(ControlEnv):
    """The observation is ``(x, y, vx, vy)``. Episodes start at rest in the top left room."""

    def _make_spec(self) -> mujoco.MjSpec:
        spec = mujoco.MjSpec.from_file(str(Path(__file__).with_suffix(".xml")))
        spec.site("target").pos[:2] = self.task.target
        return spec

    def _reset_state(self) -> None:
        self.data.qpos[:] = self.np_random.uniform((-0.29, 0.15), (-0.15, 0.29))
