"""The base class of this package's MuJoCo environments. No OpenGL context is created before the first frame."""

import atexit
import ctypes.util
import importlib
import os
import sys
import warnings
import weakref
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from sb3_rvs.common.extras import import_optional

import_optional("mujoco", "mujoco", "This task")

import mujoco  # noqa: E402


class MujocoBaseEnv(gym.Env, ABC):
    """An environment that simulates a MuJoCo model and renders it from the model's first camera.

    :param render_mode: ``"rgb_array"`` or None.
    :param width: Width of a rendered frame, in pixels.
    :param height: Height of a rendered frame, in pixels.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    n_substeps: ClassVar[int] = 1

    def __init__(self, render_mode: str | None = None, width: int = 320, height: int = 240) -> None:
        if not all(isinstance(size, int | np.integer) and size > 0 for size in (width, height)):
            raise ValueError(f"width and height must be positive integers, not {width!r} and {height!r}.")
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"render_mode must be 'rgb_array' or None, not {render_mode!r}.")
        self.render_mode, self.width, self.height = render_mode, width, height
        self._renderer: mujoco.Renderer | None = None
        spec = self._make_spec()
        for texture in spec.textures if render_mode is None else ():
            texture.width = texture.height = 1  # Generating the skybox texture dominates the compile time.
        with warnings.catch_warnings():
            # dm_control's cheetah.xml sets this attribute, which MuJoCo 4.2 deprecates but still applies.
            warnings.filterwarnings("ignore", "compiler attribute 'settotalmass' is deprecated")
            self.model = spec.compile()
        self.data = mujoco.MjData(self.model)
        self.metadata = {**self.metadata, "render_fps": round(1 / (self.n_substeps * self.model.opt.timestep))}

    @abstractmethod
    def _make_spec(self) -> mujoco.MjSpec:
        """Return the uncompiled model."""

    def _simulate(self, controls: np.ndarray) -> None:
        self.data.ctrl[:] = controls
        mujoco.mj_step(self.model, self.data, self.n_substeps)

    def render(self) -> Any:
        if self.render_mode is None:
            gym.logger.warn("render() returns None, because render_mode is None. Pass render_mode='rgb_array'.")
            return None
        if self._renderer is None:
            self._renderer = _make_renderer(self.model, self.width, self.height)
            self._finalizer = weakref.finalize(self, _close_renderer, self._renderer)
            atexit.register(self._finalizer)  # Handlers run in reverse order, so this precedes OpenGL's shutdown.
        for update_poses in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight):  # stale after mj_step
            update_poses(self.model, self.data)
        self._renderer.update_scene(self.data, camera=0)
        return self._renderer.render()

    def close(self) -> None:
        if self._renderer is not None:
            self._finalizer()
            self._renderer = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_renderer": None, "_finalizer": None}


def _get_gl_backend() -> str:
    """Return the backend that ``MUJOCO_GL`` names, or else one for this machine. MuJoCo's default needs a display."""
    if backend := os.environ.get("MUJOCO_GL", "").strip().lower():
        return "glfw" if backend in ("glx", "wgl", "enable", "enabled", "on", "true", "1") else backend
    if sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"):
        return "cgl" if sys.platform == "darwin" else "glfw"
    return os.environ.get("PYOPENGL_PLATFORM") or ("egl" if ctypes.util.find_library("EGL") else "osmesa")


def _make_renderer(model: mujoco.MjModel, width: int, height: int) -> mujoco.Renderer:
    from unittest.mock import patch

    model.vis.global_.offwidth, model.vis.global_.offheight = width, height
    backend = _get_gl_backend()
    try:
        context_class = importlib.import_module(f"mujoco.{backend}").GLContext
        # Renderer has no backend argument. It uses the class that was selected when mujoco was imported.
        with patch(f"{mujoco.Renderer.__module__}.gl_context.GLContext", context_class, create=True):
            return mujoco.Renderer(model, height, width)
    except Exception as error:  # A missing library can raise ImportError, AttributeError or mujoco.FatalError.
        raise RuntimeError(
            f"Rendering needs OpenGL, and the backend '{backend}' failed ({error}). Install OSMesa (on Debian, "
            "libosmesa6) or EGL (libegl1, libopengl0, libgl1-mesa-dri), or set MUJOCO_GL to egl, osmesa or glfw."
        ) from error


def _close_renderer(renderer: mujoco.Renderer) -> None:
    renderer.render()  # Makes its context current. Otherwise close() frees the textures of another renderer.
    renderer.close()
