"""Building one of SB3's algorithms around an offline policy, with defaults that preserve the policy."""

import math
import warnings
from typing import Any, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_rvs.buffers.online import OnlineDictReplayBuffer, OnlineNStepReplayBuffer, OnlineReplayBuffer
from sb3_rvs.common.checks import check_count
from sb3_rvs.common.spaces import get_bounds, get_discrete_ranges
from sb3_rvs.common.trees import take_rows
from sb3_rvs.common.types import Kwargs
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.envs.action_masks import find_mask_function
from sb3_rvs.policies.encoding import EncoderPolicy
from sb3_rvs.policies.online_actor_critic import ResidualActorCriticPolicy
from sb3_rvs.policies.online_base import ResidualPolicy, compute_initial_std, make_policy_class
from sb3_rvs.policies.online_on_policy import ResidualOnPolicy
from sb3_rvs.policies.online_q import ResidualQPolicy
from sb3_rvs.policies.q_function import QPolicy
from sb3_rvs.training.online_warm_up import (
    compute_value_scale,
    fill_replay_buffer,
    warm_up_q_networks,
    warm_up_value_network,
)

_TD3_SETTINGS = {"learning_starts": 0, "learning_rate": 1e-3, "batch_size": 128, "tau": 0.02}
_SAC_SETTINGS = _TD3_SETTINGS | {"ent_coef": "auto_0.05"}
_DQN_SETTINGS = {
    "learning_starts": 0,
    "learning_rate": 3e-4,
    "batch_size": 128,
    "tau": 0.1,
    "target_update_interval": 16,
    "exploration_initial_eps": 0.05,
    "exploration_final_eps": 0.05,
}
_PPO_SETTINGS = {"n_steps": 1024, "batch_size": 128, "learning_rate": 3e-4, "target_kl": 0.02}
_DISCRETE_PPO_SETTINGS = {"clip_range": 0.3, "gae_lambda": 0.9}
_A2C_SETTINGS = {"n_steps": 64, "learning_rate": 3e-4, "gae_lambda": 0.95, "normalize_advantage": True}
#: By class name, so that sb3-contrib is not imported: the policy's mixin, and the defaults that differ from SB3's.
ALGORITHMS: dict[str, tuple[type[ResidualPolicy], Kwargs]] = {
    "TD3": (ResidualActorCriticPolicy, _TD3_SETTINGS),
    "SAC": (ResidualActorCriticPolicy, _SAC_SETTINGS),
    "TQC": (ResidualActorCriticPolicy, _SAC_SETTINGS),
    "DQN": (ResidualQPolicy, _DQN_SETTINGS),
    "QRDQN": (ResidualQPolicy, _DQN_SETTINGS),
    "PPO": (ResidualOnPolicy, _PPO_SETTINGS),
    "MaskablePPO": (ResidualOnPolicy, _PPO_SETTINGS),
    "A2C": (ResidualOnPolicy, _A2C_SETTINGS),
}
NET_ARCH, QUANTILE_COUNT = (128, 128), 32
WARM_UP_UPDATES = {ResidualActorCriticPolicy: 1000, ResidualQPolicy: 1500, ResidualOnPolicy: 500}
# The defaults of hold: per dimension of Box actions for narrow and for wide data, and for discrete actions.
NARROW_HOLD, WIDE_HOLD, DISCRETE_HOLD = 5000, 1000, 5000
# Data is narrow if its actions' mean distance from the policy's, in [-1, 1], is below this. Random ones have 0.5.
NARROW_DISTANCE, DISTANCE_SAMPLES, DISTANCE_BATCHES = 0.35, 1024, 32


def make_online_model[Online: BaseAlgorithm](
    algorithm: type[Online],
    env: VecEnv,
    source: EncoderPolicy,
    reward_scale: float | None,
    data: OfflineDataset | None,
    warm_up: int | None,
    hold: int | None,
    settings: Kwargs,
) -> Online:
    """See :meth:`TransferableModel.to_sb3`.

    :param reward_scale: The ratio of the values of ``source``'s critics to returns, or None for new critics.
    """
    name = _find_algorithm_name(algorithm)
    mixin, defaults = ALGORITHMS[name]
    _check_supported(name, env, source, settings)
    reward_scale = reward_scale if mixin is ResidualActorCriticPolicy else None
    # The running statistics that VecNormalize divides rewards by are unknown before the first step.
    fits_values = data is not None and reward_scale is None and not getattr(unwrap_vec_normalize(env), "norm_reward", 0)
    warm_up = WARM_UP_UPDATES[mixin] * fits_values if warm_up is None else check_count(warm_up, "warm_up", minimum=0)
    if warm_up and data is None:
        raise ValueError("warm_up trains on logged rewards. Pass a dataset= that has them.")
    hold = _choose_hold(mixin, source, data) if hold is None else check_count(hold, "hold", minimum=0)
    if hold and mixin is ResidualOnPolicy:
        raise ValueError(f"{name} takes no hold={hold}. Its learning_rate limits how fast the policy changes.")

    settings = {"gamma": 0.99} | defaults | settings
    value_mean, value_std = compute_value_scale(data, settings["gamma"]) if data is not None and fits_values else (0, 1)
    settings = _derive_defaults(name, env.action_space, value_std) | settings
    if mixin is not ResidualOnPolicy:
        settings |= _choose_replay_buffer(env.observation_space, settings)
    settings["policy_kwargs"] = _make_policy_kwargs(name, source, reward_scale is not None, hold, settings)
    model = cast(Any, algorithm)(make_policy_class(mixin, algorithm.policy_aliases["MlpPolicy"]), env, **settings)
    model.policy.reference.set_value_scale(value_mean, value_std if reward_scale is None else 1 / reward_scale)
    model.policy.copy_weights_from(source)
    if data is not None and mixin is ResidualOnPolicy:
        warm_up_value_network(model, data, warm_up)
    elif data is not None:
        fill_replay_buffer(model, data)
        warm_up_q_networks(model, warm_up)
    model.policy.set_training_mode(False)
    return model


def _find_algorithm_name(algorithm: object) -> str:
    for base in getattr(algorithm, "__mro__", ()):
        if base.__name__ in ALGORITHMS:
            return base.__name__
    raise ValueError(f"to_sb3 takes the class {', '.join(ALGORITHMS)} or a subclass, not {algorithm!r}.")


def _check_supported(name: str, env: VecEnv, source: EncoderPolicy, settings: Kwargs) -> None:
    mixin, space = ALGORITHMS[name][0], env.action_space
    is_box = isinstance(space, spaces.Box)
    if (mixin is ResidualActorCriticPolicy and not is_box) or (
        isinstance(space, spaces.Box) and not space.is_bounded()
    ):
        remedy = "Wrap the environment to declare bounds." if is_box else "Use PPO."
        raise ValueError(f"{name} needs Box actions with finite bounds, not {space}. {remedy}")
    if mixin is ResidualQPolicy and not isinstance(space, spaces.Discrete):
        raise ValueError(f"{name} needs Discrete actions, not {space}. Use PPO.")
    if name == "MaskablePPO" and is_box:
        raise ValueError(f"MaskablePPO needs discrete actions, not {space}. Use PPO.")
    if not is_box and get_discrete_ranges(space)[0].any():
        raise ValueError(f"SB3 numbers actions from 0, so {name} cannot act in {space}. Use a space with start=0.")
    if settings.get("use_sde"):
        raise ValueError("to_sb3 does not support use_sde.")
    if (history := getattr(source, "history", 1)) > 1:
        raise ValueError(f"SB3's algorithms act on one observation, so they need history=1, not {history}.")
    if name != "MaskablePPO" and source.uses_action_masks:
        raise ValueError(
            f"The model was trained with action masks, which {name} cannot apply. Use sb3-contrib's MaskablePPO, in an "
            "environment that has action_masks()."
        )
    if name != "MaskablePPO" and find_mask_function(env):
        warnings.warn(f"{name} ignores the environment's action_masks(). MaskablePPO applies them.", stacklevel=4)


def _choose_hold(mixin: type[ResidualPolicy], source: EncoderPolicy, data: OfflineDataset | None) -> int:
    if mixin is not ResidualActorCriticPolicy:
        return DISCRETE_HOLD if mixin is ResidualQPolicy else 0
    is_narrow = data is None or _compute_mean_action_error(source, data) < NARROW_DISTANCE
    return spaces.flatdim(source.action_space) * (NARROW_HOLD if is_narrow else WIDE_HOLD)


def _compute_mean_action_error(source: EncoderPolicy, data: OfflineDataset) -> float:
    """Return the mean distance between the policy's actions and the logged ones. Critics extrapolate beyond it."""
    steps = np.random.default_rng(0).integers(data.n_transitions, size=DISTANCE_SAMPLES)
    batches = np.split(steps + data.step_episodes[steps], DISTANCE_BATCHES)  # which bounds the memory of a CNN
    actions = np.concatenate([source.predict(take_rows(data.observations, x), deterministic=True)[0] for x in batches])
    low, high = get_bounds(data.action_space)
    errors = actions - data.actions[steps]
    distances = np.abs(errors).reshape(len(steps), -1)
    return float(np.mean(2 * distances[:, high > low] / (high - low)[high > low]))


def _derive_defaults(name: str, action_space: spaces.Space, value_std: float) -> Kwargs:
    """Return the defaults that depend on the action space or on the data."""
    if name == "TD3":
        mean = np.zeros(action_space.shape or ())
        return {"action_noise": NormalActionNoise(mean, mean + compute_initial_std(action_space))}
    if name in ("SAC", "TQC"):  # the initial entropy
        entropy = math.log(compute_initial_std(action_space) * math.sqrt(2 * math.pi * math.e))
        return {"target_entropy": spaces.flatdim(action_space) * entropy}
    if ALGORITHMS[name][0] is not ResidualOnPolicy:
        return {}
    is_discrete_ppo = name != "A2C" and not isinstance(action_space, spaces.Box)
    # The value loss would otherwise dominate the clipped gradient norm.
    return {"vf_coef": 0.5 / value_std**2} | (_DISCRETE_PPO_SETTINGS if is_discrete_ppo else {})


def _choose_replay_buffer(observation_space: spaces.Space, settings: Kwargs) -> Kwargs:
    """Return the arguments that replace the buffer class that SB3 would choose with its online subclass."""
    is_dict, n_steps = isinstance(observation_space, spaces.Dict), settings.get("n_steps", 1)
    if settings.get("replay_buffer_class"):
        return {}
    if n_steps == 1:
        return {"replay_buffer_class": OnlineDictReplayBuffer if is_dict else OnlineReplayBuffer}
    if is_dict:
        raise ValueError(f"SB3 does not support n_steps={n_steps} with Dict observations. Pass n_steps=1.")
    # With a buffer class, SB3 takes n_steps only as an argument of the buffer.
    arguments = (settings.get("replay_buffer_kwargs") or {}) | {"n_steps": n_steps, "gamma": settings["gamma"]}
    return {"replay_buffer_class": OnlineNStepReplayBuffer, "replay_buffer_kwargs": arguments, "n_steps": 1}


def _make_policy_kwargs(name: str, source: EncoderPolicy, keeps_critics: bool, hold: int, settings: Kwargs) -> Kwargs:
    passed = dict(settings.get("policy_kwargs") or {})
    if fixed := [key for key in passed if "features_extractor" in key or key == "normalize_images"]:
        raise ValueError(f"The offline policy reads the observations, so policy_kwargs cannot have {fixed}.")
    if isinstance(passed.get("net_arch"), dict):
        passed["net_arch"] = {key: list(NET_ARCH) for key in ("pi", "qf", "vf")} | passed["net_arch"]
    defaults: Kwargs = {"net_arch": list(NET_ARCH)} | ({"n_quantiles": QUANTILE_COUNT} if name == "QRDQN" else {})
    if "optimizer_class" not in passed and not settings.get("use_rms_prop"):
        defaults |= {"optimizer_class": th.optim.Adam, "optimizer_kwargs": {"fused": True}}
    own = {
        "source_class": type(source),
        "source_arguments": source._get_constructor_parameters(),
        "keeps_critics": keeps_critics,
        "hold": hold,
    }
    if keeps_critics:
        own["n_critics"] = cast(QPolicy, source).critic.member_count
    return defaults | passed | own
