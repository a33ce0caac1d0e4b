"""Cross-fitted critics whose estimate is corrected by importance-weighted temporal-difference errors."""

from dataclasses import replace

import numpy as np
from torch import nn

from sb3_rvs.common.types import Kwargs
from sb3_rvs.evaluation.coverage import Coverage, compute_step_ratios
from sb3_rvs.evaluation.critic import make_critic
from sb3_rvs.evaluation.logged_returns import LoggedReturns, ValueFit, compute_standard_error
from sb3_rvs.evaluation.regression import ActionRegression

# Each critic has one update per this many logged steps, within these limits.
STEPS_PER_UPDATE, MIN_UPDATES, MAX_UPDATES = 20, 200, 1200
# Values propagate by tau steps per update. They must cross this many effective horizons, in at most this many updates.
HORIZONS, MAX_PROPAGATION_UPDATES = 3, 10_000
CRITIC_SETTINGS: Kwargs = {
    "tau": 0.3,
    "learning_rate": lambda progress_remaining: 5e-3 * progress_remaining,
    "mixed_precision": False,
    "policy_kwargs": {"net_arch": [64, 64], "architecture": "plain", "activation_fn": nn.SiLU},
}
# A critic smooths the effects of actions, so the true difference from the behavior may be larger by this fraction.
ATTENUATION = 0.5
# Both critics may miss errors that compound over an episode. This fraction of the return scale allows for them.
APPROXIMATION_ERROR = 0.1
# Products of importance ratios are used if they keep this fraction of the effective sample size.
MIN_SAMPLE_FRACTION = 0.05


def _compute_logged_ratios(log: LoggedReturns, policy_actions: np.ndarray) -> np.ndarray | None:
    """Return importance ratios from the logged propensities, if there are any for discrete actions."""
    data = log.data
    if (ratios := compute_step_ratios(data, policy_actions[log.rows])) is None:
        return None
    assert data.propensities is not None

    def sum_since_start(values: np.ndarray) -> np.ndarray:
        sums = values.cumsum()
        return sums - (sums - values)[data.episode_starts][data.step_episodes]

    log_products = sum_since_start(-np.log(data.propensities)).clip(max=50)
    products = np.exp(log_products) * (sum_since_start(1 * (ratios == 0)) == 0)
    mean, mean_square = (np.average(products**power, weights=log.weights) for power in (1, 2))
    return products if mean > 0.5 and mean**2 > MIN_SAMPLE_FRACTION * mean_square else ratios


def fit_doubly_robust(
    log: LoggedReturns, coverage: Coverage, policy_actions: np.ndarray, seed: int, **settings: object
) -> ValueFit:
    """Estimate the value of the policy that takes ``policy_actions`` at the rows of the observations.

    :param settings: Further arguments of the critics.
    """
    data, rng = log.data, np.random.default_rng(seed)
    steps = np.flatnonzero(log.weights)
    rows, next_rows, episodes = log.rows[steps], log.find_next_rows()[steps], data.step_episodes[steps]
    horizon = log.step_count if log.step_count in (log.horizon, 1) else None
    remaining = horizon - log.times[steps] if horizon else np.zeros_like(steps)
    discounts = log.gamma * ~log.terminations[steps] * (remaining != 1)
    folds = rng.permutation(len(data)) % 2
    critic_data = replace(data, terminations=log.terminations | (horizon == 1))
    length = min(log.horizon or data.horizon, 1 / max(1 - log.gamma, 1e-9))
    update_count = int(np.clip(data.n_transitions // STEPS_PER_UPDATE, MIN_UPDATES, MAX_UPDATES))
    update_count = max(update_count, round(HORIZONS * length / CRITIC_SETTINGS["tau"]))
    # With axes (critic, step): the values before and after each step, and Q of the logged action.
    values, targets, q_values = np.zeros((3, 2, len(steps)))
    for fold in (0, 1):
        training_steps = np.flatnonzero(folds[data.step_episodes] != fold) if len(data) > 1 else None
        arguments: Kwargs = CRITIC_SETTINGS | settings | {"seed": seed + fold}
        critic = make_critic(critic_data, policy_actions, log.gamma, horizon, training_steps, **arguments)
        critic.fit_values(min(update_count, MAX_PROPAGATION_UPDATES))
        values[fold], q_values[fold] = (critic.predict_values(rows, remaining, logged) for logged in (None, steps))
        targets[fold] = data.rewards[steps] + discounts * critic.predict_values(next_rows, (remaining - 1).clip(0))

    regression = ActionRegression(log, coverage, policy_actions, steps, seed)
    logged_ratios = _compute_logged_ratios(log, policy_actions)
    weights = log.weights[steps] * (regression.estimate_ratios() if logged_ratios is None else logged_ratios[steps])
    errors = targets - q_values
    terms = values * (log.times[steps] == 0) / len(data) + weights * errors
    held_out = folds[episodes], np.arange(len(steps))
    standard_error = compute_standard_error(np.bincount(episodes, terms[held_out]))
    # The steps with large weights may all lack a rare reward, so the variance of all steps sets a minimum.
    pooled_error = np.sqrt(np.square(weights).sum() * np.average(errors[held_out] ** 2, weights=log.weights[steps]))
    standard_error, value = max(standard_error, float(pooled_error)), float(terms[held_out].sum())
    behavior, spread = log.fit_behavior(), float(np.ptp(terms.sum(axis=1))) / 2
    spread += APPROXIMATION_ERROR * log.get_return_scale() * (horizon != 1)
    is_unbiased = logged_ratios is not None and horizon == 1
    attenuation = 0.0 if is_unbiased else ATTENUATION * (value - behavior.value)
    bias_range = min(attenuation, 0) - spread, max(attenuation, 0) + spread
    fit = ValueFit("doubly robust fitted Q evaluation", value, standard_error, bias_range)
    if update_count > MAX_PROPAGATION_UPDATES:
        fit = replace(fit, problem=f"A return of {length:,.0f} steps is too long for the critics. Pass a lower gamma.")
    improvement, error = regression.estimate_shrunk_improvement((targets - values)[held_out])
    shrunk = replace(
        fit, value=behavior.value + improvement, standard_error=float(np.hypot(behavior.standard_error, error))
    )
    return replace(fit, shrunk=shrunk)
