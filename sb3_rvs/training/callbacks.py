"""Adapting SB3's callbacks to training that never steps an environment."""

from collections.abc import Iterator
from contextlib import contextmanager

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback, ProgressBarCallback
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_rvs.common.extras import import_optional
from sb3_rvs.envs.wrappers import VecSuccess


class SpacesOnlyEnv(gym.Env):
    """A placeholder for a model without an environment, because callbacks require one."""

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.observation_space, self.action_space = observation_space, action_space


class _UpdateProgressBar(ProgressBarCallback):
    """SB3's progress bar, advancing by one per update however many environments there are."""

    def _on_step(self) -> bool:
        self.pbar.update(1)
        return True


def add_progress_bar(callback: BaseCallback) -> BaseCallback:
    """Add a progress bar to an initialized ``callback``, without initializing it again."""
    import_optional("tqdm.rich", "progress", "The progress bar")
    combined = CallbackList([_UpdateProgressBar()])
    combined.init_callback(callback.model)
    combined.callbacks.insert(0, callback)
    return combined


def check_raw_observations(env: VecEnv) -> None:
    """Raise ``ValueError`` if ``env`` normalizes observations, because the policy learns from raw ones."""
    normalizer = unwrap_vec_normalize(env)
    if normalizer is not None and normalizer.norm_obs:
        raise ValueError(
            "VecNormalize would change the observations, but not the dataset's. Remove it (in the zoo, "
            "set normalize: false): the policy normalizes its own inputs."
        )


@contextmanager
def report_success(callback: BaseCallback) -> Iterator[None]:
    """Within this context, every ``EvalCallback`` in ``callback`` also reads ``info["success"]``."""
    originals = {found: found.eval_env for found in iter_callbacks(callback) if isinstance(found, EvalCallback)}
    try:
        for found, env in originals.items():
            check_raw_observations(env)
            if unwrap_vec_normalize(env) is None:  # SB3 syncs those wrapper by wrapper, so their stacks must match
                found.eval_env = VecSuccess(env)
        yield
    finally:
        for found, env in originals.items():
            found.eval_env = env


def iter_callbacks(callback: BaseCallback) -> Iterator[BaseCallback]:
    yield callback
    for child in [*getattr(callback, "callbacks", ()), getattr(callback, "callback", None)]:
        if isinstance(child, BaseCallback):
            yield from iter_callbacks(child)
