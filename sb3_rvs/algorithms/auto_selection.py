"""The rules by which AutoLearner chooses a learner and its settings."""

import math
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from torch import nn

from sb3_rvs.algorithms.auto_diagnosis import count_parameters, diagnose_dataset
from sb3_rvs.algorithms.auto_pessimistic import PessimisticBCQ, PessimisticTD3
from sb3_rvs.algorithms.bc import BC
from sb3_rvs.algorithms.rvs import RvSG, RvSR
from sb3_rvs.algorithms.td3 import OfflineTD3
from sb3_rvs.buffers.goal import has_goals
from sb3_rvs.common.trees import iter_leaves
from sb3_rvs.common.types import Kwargs
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.episode_ends import resolve_episode_ends, resolve_fixed_length_ends
from sb3_rvs.training.algorithm import OfflineAlgorithm

# The thresholds for the statistics of a Diagnosis.
WIDE_SPREAD, REWARD_NOISE, TRANSITION_NOISE, CONTEXT_EFFECT = 0.8, 0.2, 0.3, 0.25
# With fewer steps per parameter than this, even wide data needs pessimism.
AMPLE_STEPS_PER_PARAMETER = 50
# A discrete action is allowed with this many logged steps per parameter, and always from BCQ's published threshold.
MIN_STEPS_PER_PARAMETER, MAX_THRESHOLD = 10, 0.3
# From this many steps on, a clone underfits rather than overfits, and gets this batch size.
LARGE_LOG_STEPS, LARGE_BATCH_SIZE = 50_000, 1024


class LargeBatchRvSR(RvSR):
    """RvS-R with the defaults that fit a large log most closely, given a large batch."""

    _initial_learning_rate = 1e-2

    def _infer_policy_arguments(self) -> Kwargs:
        return super()._infer_policy_arguments() | {"activation_fn": nn.SiLU}


#: The classes to choose from, by the name that a zip stores.
LEARNERS: dict[str, type[OfflineAlgorithm]] = {
    cls.__name__: cls for cls in (BC, RvSG, RvSR, LargeBatchRvSR, OfflineTD3, PessimisticTD3, PessimisticBCQ)
}


class Choice(NamedTuple):
    """A class, its constructor's arguments, and sentences that give the reasons for them."""

    learner: type[OfflineAlgorithm]
    settings: Kwargs
    findings: list[str]


def resolve_ends(dataset: OfflineDataset, gamma: float) -> OfflineDataset:
    """Apply :func:`resolve_fixed_length_ends`. With ``gamma=1``, a return needs an end, so ends are terminal."""
    resolved = resolve_fixed_length_ends(dataset)
    return resolve_episode_ends(dataset, "terminated") if gamma == 1 and resolved is not dataset else resolved


def can_center_rewards(data: OfflineDataset) -> bool:
    """Return whether no action changes an episode's length, so that a constant reward changes no policy's rank."""
    is_whole = ~data.episode_partial
    has_fixed_length = data.episode_terminated[is_whole].all() and len(np.unique(data.episode_lengths[is_whole])) == 1
    ends_only = data.terminations.sum() == data.episode_terminated.sum()
    return bool(not data.terminations.any() or (has_fixed_length and ends_only and is_whole.sum() > 1))


def select_learner(dataset: OfflineDataset, gamma: float, history: int) -> Choice:
    """Return the choice for ``dataset``, given the model's settings ``gamma`` and ``history``."""
    data, kind = resolve_ends(dataset, gamma), "continuous" if _has_box_actions(dataset) else "discrete"
    findings = [f"The data has {data.n_transitions:,} steps in {data.n_episodes:,} episode(s), with {kind} actions."]
    if data is not dataset:
        findings.append("The log does not say why its longest episodes end. Their length is taken as the time limit.")
    choice = _apply_rules(data, gamma, history)
    return choice._replace(findings=findings + choice.findings)


def _has_box_actions(data: OfflineDataset) -> bool:
    return isinstance(data.action_space, spaces.Box)


def _apply_rules(data: OfflineDataset, gamma: float, history: int) -> Choice:
    has_images = any(array.ndim > 3 for _, array in iter_leaves(data.observations))
    cloning = {"batch_size": LARGE_BATCH_SIZE} if data.n_transitions >= LARGE_LOG_STEPS and not has_images else {}
    if has_goals(data.observation_space) and "relabeled" not in data.metadata:
        reason = "The observations have goals. RvSG learns to reach any goal from the states that episodes reached."
        return Choice(RvSG, cloning, [reason])
    if not data.has_rewards:
        return Choice(BC, {}, ["The data has no rewards and no goals. BC imitates the logged actions."])
    may_terminate = data.terminations.any() or data.episode_end_unknown.any()
    length_matters = data.rewards.any() and may_terminate and np.ptp(data.episode_lengths) > 0
    if data.rewards.min() == data.rewards.max() and not length_matters:
        return Choice(BC, {}, ["The rewards show no action to be better than another. BC imitates them all."])

    shift = {"reward_shift": -float(data.rewards.mean(dtype=np.float64))} if can_center_rewards(data) else {}
    values: Kwargs = {"gamma": gamma, "replay_buffer_kwargs": shift}
    parameters_per_step = history * count_parameters(data) / data.n_transitions
    pessimistic = values | {"uncertainty": math.sqrt(parameters_per_step)}
    if not _has_box_actions(data):
        threshold = min(MIN_STEPS_PER_PARAMETER * parameters_per_step, MAX_THRESHOLD)
        reason = (
            "PessimisticBCQ learns each action's value, and takes the best one after subtracting its standard error. "
            f"It excludes actions that were logged less than {threshold:.2g} times as often as the usual one."
        )
        return Choice(PessimisticBCQ, pessimistic | {"threshold": threshold}, [reason])

    spread, reward_noise, transition_noise, context_effect = diagnose_dataset(data)
    measured = (
        f"At similar observations, the actions vary {spread:.0%} as much as uniformly random ones. Noise is "
        f"{reward_noise:.0%} of the rewards' variance, and {transition_noise:.0%} of the next observations'."
    )
    is_wide = spread >= WIDE_SPREAD and history == 1 and not has_images  # The spread ignores both inputs.
    if reward_noise >= REWARD_NOISE or transition_noise >= TRANSITION_NOISE:
        cause = "A high return may be luck."
    elif is_wide and AMPLE_STEPS_PER_PARAMETER * parameters_per_step <= 1:
        reason = "The log covers all actions. OfflineTD3 learns their values, and takes the best one."
        return Choice(OfflineTD3, values, [measured, reason])
    elif is_wide:
        cause = "The log is too small to learn the values of all actions."
    elif context_effect >= CONTEXT_EFFECT or data.episode_lengths.max() == 1:
        cause = f"The best returns may be out of reach: the first observation explains {context_effect:.0%} of them."
    else:
        learner = LargeBatchRvSR if cloning else RvSR
        reason = f"The actions are narrow, and the returns are not luck. {learner.__name__} imitates the best episodes."
        return Choice(learner, cloning, [measured, reason])
    reason = (
        f"{cause} PessimisticTD3 learns expected values, and moves away from the logged actions as far as the gain "
        "exceeds its standard error."
    )
    noise = {"noisy_actor": False, "target_policy_noise": 0.0}
    return Choice(PessimisticTD3, pessimistic | noise, [measured, reason])
