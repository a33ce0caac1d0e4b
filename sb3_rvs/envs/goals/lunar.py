"""Gymnasium's lunar lander, with a goal position for the landing."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_rvs.common.extras import import_optional
from sb3_rvs.envs.goals.base import Action, GoalEnv

import_optional("Box2D", "lunar", "LunarGoal")

from gymnasium.envs.box2d import lunar_lander  # noqa: E402

ACTION_REPEAT = 2
# The indices of x, y, the angle and the two leg contacts in the lander's observation.
GOAL_COLUMNS = [0, 1, 4, 6, 7]


class LunarGoal(GoalEnv):
    """The ground is flat, and a crash does not end the episode. Only x and y determine success."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}  # noqa: RUF012
    tolerance, success_dimensions = 0.08, slice(2)

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode, self._lander = render_mode, lunar_lander.LunarLander(render_mode)
        self._set_spaces(8, len(GOAL_COLUMNS), spaces.Discrete(4))

    def _reset_state(self) -> np.ndarray:
        self._lander.np_random = self.np_random
        self._state, _ = self._lander.reset()
        self._flatten_ground()
        x, angle = self.np_random.normal(0, [0.3, 0.2])
        return np.array([x, 0, 0, 1, 1] if self.np_random.random() < 0.5 else [x, 0, angle, 0, 0])

    def _flatten_ground(self) -> None:
        lander: Any = self._lander
        width, top = lunar_lander.VIEWPORT_W / lunar_lander.SCALE, lunar_lander.VIEWPORT_H / lunar_lander.SCALE
        ground = lander.helipad_y
        for fixture in list(lander.moon.fixtures):
            lander.moon.DestroyFixture(fixture)
        lander.moon.CreateEdgeFixture(vertices=[(-2 * width, ground), (3 * width, ground)], friction=0.1)
        lander.sky_polys = [[(0, ground), (width, ground), (width, top), (0, top)]]

    def _apply_action(self, action: Action) -> None:
        for _ in range(ACTION_REPEAT):
            self._state = self._lander.step(int(action))[0]

    def _get_observation_and_goal(self) -> tuple[np.ndarray, np.ndarray]:
        return self._state, self._state[GOAL_COLUMNS]

    def render(self) -> Any:
        return self._lander.render()

    def close(self) -> None:
        self._lander.close()
