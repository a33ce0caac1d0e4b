"""``OfflineEstimate``, and the interval and verdict that follow from the estimators' results."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from sb3_rvs.evaluation.coverage import MIN_COVERAGE, describe_low_coverage
from sb3_rvs.evaluation.logged_returns import LoggedReturns, ValueFit

MIN_EPISODES = 10
# The highest fraction of a policy's actions whose outcomes may be assumed, because the log could not contain them.
MAX_UNSUPPORTED = 0.05
# The part of the interval that is not sampling error may be this multiple of the return scale plus the improvement.
MAX_MODEL_ERROR = 1.0


@dataclass(frozen=True)
class OfflineEstimate:
    """The result of :func:`evaluate_offline`.

    :param value: The mean discounted return of an episode. It is NaN if the data does not cover the policy.
    :param low: The lower end of its 95% interval, which is infinite if there is no value.
    :param high: The upper end.
    :param is_reliable: Whether the interval can be trusted.
    :param reason: Why it can or cannot be trusted, as a sentence.
    :param method: The estimators that were used.
    :param coverage: The fraction of the policy's steps that resemble logged ones.
    :param gamma: The discount factor.
    :param horizon: The maximum number of steps in the return, or None if an episode runs until it terminates.
    """

    value: float
    low: float
    high: float
    is_reliable: bool
    reason: str
    method: str
    coverage: float
    gamma: float
    horizon: int | None


def _compute_t_quantile(degrees: int) -> float:
    """Return the 97.5% quantile of Student's t, by the Cornish-Fisher expansion."""
    z = NormalDist().inv_cdf(0.975)
    return z + (z**3 + z) / (4 * degrees) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)


def make_uncovered_estimate(log: LoggedReturns, coverage: float) -> OfflineEstimate:
    reason = describe_low_coverage(coverage)
    return OfflineEstimate(math.nan, -math.inf, math.inf, False, reason, "none", coverage, log.gamma, log.horizon)


def combine_fits(
    log: LoggedReturns, fits: list[ValueFit], coverage: float, is_held_out: bool, unsupported: float = 0.0
) -> OfflineEstimate:
    """Return an estimate whose interval contains those of all ``fits``.

    :param coverage: The policy's coverage at the logged observations.
    :param is_held_out: Whether the policy is independent of the data. If not, the first fit's shrunk one counts too.
    :param unsupported: The fraction of the policy's actions that the logging policy would never have taken.
    """
    coverage = min([coverage, *(fit.coverage for fit in fits if fit.coverage is not None)])
    if coverage < MIN_COVERAGE:
        return make_uncovered_estimate(log, coverage)
    episode_count, behavior, first = len(log.data), log.fit_behavior().value, fits[0]
    quantile, value = _compute_t_quantile(max(episode_count - 1, 1)), sum(fit.value for fit in fits) / len(fits)
    shrunk = first if is_held_out else first.shrunk or first
    low = min(fit.value - quantile * fit.standard_error + fit.bias_range[0] for fit in (*fits, shrunk))
    high = max(fit.value + quantile * fit.standard_error + fit.bias_range[1] for fit in fits)
    margin = unsupported * float(log.data.rewards.max() - log.data.rewards.min()) * float(log.weights.sum())
    low, high = low - margin, high + margin
    optimism = first.value - shrunk.value
    is_overfitted = 0 < (first.value - behavior) / 2 < optimism  # Shrinkage removes most of the gain.
    extremes = [fit.value + bias for fit in fits for bias in fit.bias_range]

    problem = None
    if episode_count < MIN_EPISODES:
        problem = f"The data has {episode_count} episode(s), and an interval needs at least {MIN_EPISODES}."
    elif not log.data.rewards.any():
        problem = "Every logged reward is 0, so the data does not show what earns a reward."
    elif unsupported > MAX_UNSUPPORTED:
        problem = (
            f"At {unsupported:.0%} of the steps, the policy takes an action that the log practically never has in that "
            "situation, so its outcome is unknown. Log these actions, or keep the policy closer to the logged ones."
        )
    elif problems := [fit.problem for fit in fits if fit.problem]:
        problem = problems[0]
    elif is_overfitted and optimism > quantile * first.standard_error - first.bias_range[0]:
        problem = (
            f"The policy's gain over the logged behavior may be noise that it learned from this data: its value is "
            f"{first.value:.4g} in sample, and {shrunk.value:.4g} after shrinkage. Evaluate it on episodes that it "
            "was not trained on, with held_out=True."
        )
    elif max(extremes) - min(extremes) > MAX_MODEL_ERROR * (log.get_return_scale() + abs(value - behavior)):
        problem = f"The fitted models are imprecise: they allow values from {min(extremes):.4g} to {max(extremes):.4g}."

    bounds = 0 if log.data.rewards.min() >= 0 else -math.inf, 0 if log.data.rewards.max() <= 0 else math.inf
    value, low, high = np.clip([shrunk.value if is_overfitted else value, low, high], *bounds).tolist()
    reason = problem or f"The data has {episode_count:,} episodes, and covers {coverage:.0%} of the policy's steps."
    if unsupported and not problem:
        reason += (
            f" For the {unsupported:.1%} of actions without precedent, rewards are assumed to be in the logged range."
        )
    method = " and ".join(fit.method for fit in fits)
    return OfflineEstimate(value, low, max(high, value), not problem, reason, method, coverage, log.gamma, log.horizon)
