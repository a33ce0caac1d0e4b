"""The FourRooms navigation task, which needs no simulator."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_rvs.envs.goals.base import Action, GoalEnv, make_directions

ARENA_HALF_WIDTH, WALL_RADIUS, BALL_RADIUS, SPEED = 0.6, 0.03, 0.05, 0.05
# Walls lie on both axes, except at these distances from the center.
DOORWAY = (0.2, 0.4)
N_SUBSTEPS, N_PIXELS = 2, 240
_DISPLACEMENTS = make_directions(2) * SPEED / N_SUBSTEPS
_GOAL_COORDINATES = np.linspace(-0.56, 0.56, 50)


def _compute_wall_offsets(points: np.ndarray) -> np.ndarray:
    """Return the vector to each of ``points`` from the nearest point on an inner wall's center line."""
    radii, (near, far) = np.abs(points), DOORWAY
    gap = np.sign(points) * np.where(radii < (near + far) / 2, (radii - near).clip(min=0), (radii - far).clip(max=0))
    horizontal, vertical = np.where([True, False], gap, points), np.where([True, False], points, gap)
    is_horizontal_nearer = (horizontal**2 - vertical**2).sum(axis=-1, keepdims=True) < 0
    return np.where(is_horizontal_nearer, horizontal, vertical)


class FourRooms(GoalEnv):
    """Each of nine actions moves the ball by -0.05, 0 or 0.05 on each axis. The ball slides along walls."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    tolerance = 0.08

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self._set_spaces(2, 2, spaces.Discrete(len(_DISPLACEMENTS)))

    def _reset_state(self) -> np.ndarray:
        self.position = self.np_random.uniform(-0.33, -0.27, 2)
        return self.np_random.choice(_GOAL_COORDINATES, 2)

    def _apply_action(self, action: Action) -> None:
        clearance, limit = WALL_RADIUS + BALL_RADIUS, ARENA_HALF_WIDTH - BALL_RADIUS
        for _ in range(N_SUBSTEPS):
            self.position = (self.position + _DISPLACEMENTS[action]).clip(-limit, limit)
            for _ in range(2):  # In a corner, the ball collides with two walls.
                offset = _compute_wall_offsets(self.position)
                if (distance := np.hypot(*offset)) >= clearance - 1e-9:
                    break
                self.position += offset * (clearance / distance - 1)

    def _get_observation_and_goal(self) -> tuple[np.ndarray, np.ndarray]:
        return self.position, self.position

    def render(self) -> Any:
        line = np.linspace(-ARENA_HALF_WIDTH, ARENA_HALF_WIDTH, N_PIXELS)
        points = np.stack(np.meshgrid(line, -line), axis=-1)
        frame = np.full((N_PIXELS, N_PIXELS, 3), 240, np.uint8)
        for offsets, radius, color in [
            (_compute_wall_offsets(points), WALL_RADIUS, (60, 60, 60)),
            (points - self.goal, self.tolerance, (120, 200, 120)),
            (points - self.position, BALL_RADIUS, (40, 90, 200)),
        ]:
            frame[np.linalg.norm(offsets, axis=-1) < radius] = color
        return frame
