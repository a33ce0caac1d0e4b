"""Creation of environments from ids, and access to their time limits."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from typing import Any

import gymnasium as gym

from sb3_rvs.common.extras import import_optional

_ROBOTICS_PREFIXES = ("PointMaze_", "AntMaze_", "AdroitHand", "Fetch", "Hand")


def import_robotics(env_id: str = "") -> None:
    """Register gymnasium-robotics' ids. Raise ``ImportError`` if ``env_id`` is Kitchen and MuJoCo is too new for it."""
    with redirect_stderr(io.StringIO()):  # The import prints a release notice.
        robotics = import_optional("gymnasium_robotics", "robotics", "This environment")
    if env_id.startswith("FrankaKitchen-") and robotics.__version__ == "1.4.2":
        version = import_optional("mujoco", "robotics", "Kitchen").__version__
        if tuple(map(int, version.split(".")[:2])) >= (3, 12):
            raise ImportError(f"Kitchen in gymnasium-robotics 1.4.2 fails on MuJoCo {version}. Install 'mujoco<3.12'.")


def import_pusht() -> None:
    """Register gym-pusht's id. This does not load its simulator."""
    import_optional("gym_pusht", "pusht", "PushT")


def make_env(env_id: str) -> gym.Env:
    """Call ``gym.make``, also for gymnasium-robotics' and gym-pusht's ids. Raise ``ImportError`` or ``ValueError``."""
    if env_id.startswith("FrankaKitchen-") or (env_id not in gym.registry and env_id.startswith(_ROBOTICS_PREFIXES)):
        import_robotics(env_id)
    if env_id.startswith("gym_pusht/"):
        import_pusht()
    try:
        return gym.make(env_id)
    except gym.error.DependencyNotInstalled as error:
        hint = " Or install the 'mujoco' extra: sb3_rvs[mujoco]." if "mujoco" in str(error).lower() else ""
        raise ImportError(f"Cannot make {env_id}: {error}.{hint}") from error
    except gym.error.Error as error:
        raise ValueError(f"Unknown environment id '{env_id}': {error}") from error


@contextmanager
def open_env(env: object) -> Iterator[Any]:
    """Yield ``env`` and leave it open. If ``env`` is an id, create that environment and close it on exit."""
    if isinstance(env, type):
        raise ValueError(f"env must be an environment, not its class: pass {env.__name__}().")
    with make_env(env) if isinstance(env, str) else nullcontext(env) as opened_env:
        yield opened_env


def get_time_limit(env: Any) -> int | None:
    """Return ``max_episode_steps`` of a Gymnasium environment or a ``VecEnv``, or None if it has no time limit."""
    if env is None:
        return None
    name = "_max_episode_steps"  # set by TimeLimit, also on environments that have no spec
    if isinstance(env, gym.Env):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    if not hasattr(env, "has_attr"):
        raise ValueError(f"env must be an id, a Gymnasium environment or an SB3 VecEnv, not a {type(env).__name__}.")
    return env.get_attr(name, [0])[0] if env.has_attr(name) else None


def get_registered_id(env: Any) -> str | None:
    """Return the id of the first environment of the ``VecEnv`` ``env``, or None if it has no spec."""
    return getattr(env.get_attr("spec", [0])[0], "id", None) if env.has_attr("spec") else None
