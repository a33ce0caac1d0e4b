"""Fitted Q evaluation (Le et al., 2019) with one critic, for ranking policies on the same data."""

import math
import warnings

from sb3_rvs.common.checks import check_count
from sb3_rvs.common.types import DatasetSource, Kwargs
from sb3_rvs.evaluation.coverage import MIN_COVERAGE, Coverage, describe_low_coverage
from sb3_rvs.evaluation.critic import make_critic
from sb3_rvs.evaluation.policy_actions import PolicyActions, load_evaluation_dataset
from sb3_rvs.training.model import OfflineModel

# The target network must propagate values over this many horizons of 1 / (1 - gamma) to cover nearly a whole return.
HORIZONS, DEFAULT_UPDATES = 5, 10_000


def fitted_q_evaluation(
    model: OfflineModel,
    dataset: DatasetSource = None,
    *,
    gamma: float = 0.99,
    n_updates: int | None = None,
    tau: float = 0.1,
    seed: int = 0,
    **kwargs: object,
) -> float:
    """Estimate the discounted return that ``model``'s deterministic actions achieve from the data's start states.

    The return continues past a time limit. If the data does not cover the actions, this warns and returns ``-inf``,
    so that the policy ranks last. For an interval, use :func:`evaluate_offline`.

    :param dataset: Any source with rewards. By default, the model's.
    :param n_updates: The critic's gradient steps. By default 10,000, or as many as ``gamma`` and ``tau`` need.
    :param tau: The coefficient of its Polyak update. ``n_updates * tau * (1 - gamma)`` must be 5 or more.
    :param kwargs: ``batch_size``, ``learning_rate``, ``policy_kwargs`` and so on, as for :class:`OfflineTD3`.
    """
    if not isinstance(model, OfflineModel):
        raise ValueError(f"This takes a model of this package, not a {type(model).__name__}. Use evaluate_offline.")
    data = load_evaluation_dataset(model, dataset)
    data.require_rewards("Fitted Q evaluation")
    if not 0 <= gamma < 1:
        raise ValueError(f"gamma must be at least 0 and below 1, not {gamma}. evaluate_offline accepts 1.")
    if kwargs.get("n_steps", 1) != 1:
        raise ValueError("n_steps must be 1, because later logged rewards are off-policy. Use n_updates instead.")
    actions, seed = (actor := PolicyActions(model, data)).predict_logged(), check_count(seed, "seed", minimum=0)
    settings: Kwargs = {"device": model.device, "history": actor.history, "tau": tau, "seed": seed} | kwargs
    critic = make_critic(data, actions, gamma, **settings)
    min_updates = round(HORIZONS / max(tau * (1 - gamma), 1e-9))
    n_updates = max(min_updates, DEFAULT_UPDATES) if n_updates is None else check_count(n_updates, "n_updates")
    if n_updates > 1:  # A single update only validates the settings.
        if (coverage := Coverage(data).measure_coverage(actions)) < MIN_COVERAGE:
            warnings.warn(describe_low_coverage(coverage), stacklevel=2)
            return -math.inf
        if n_updates < min_updates:
            message = f"The value will miss later rewards: this gamma and tau need n_updates={min_updates}."
            warnings.warn(message, stacklevel=2)
    critic.fit_values(n_updates)
    return float(critic.predict_values(data.episode_starts + range(len(data))).mean())
