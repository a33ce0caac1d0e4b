"""``evaluate_offline``: a policy's value with an interval and a verdict, from a log alone."""

from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple, cast

import numpy as np
import torch as th

from sb3_rvs.common.checks import check_count
from sb3_rvs.common.signatures import check_boolean
from sb3_rvs.common.types import DatasetSource
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.episode_ends import resolve_episode_ends, resolve_fixed_length_ends
from sb3_rvs.evaluation.coverage import MIN_COVERAGE, Coverage, find_allowed_steps, sample_steps
from sb3_rvs.evaluation.doubly_robust import fit_doubly_robust
from sb3_rvs.evaluation.dynamics import DynamicsModel, can_simulate
from sb3_rvs.evaluation.estimate import OfflineEstimate, combine_fits, make_uncovered_estimate
from sb3_rvs.evaluation.logged_returns import LoggedReturns
from sb3_rvs.evaluation.policy_actions import Policy, PolicyActions, load_evaluation_dataset, unwrap_method
from sb3_rvs.evaluation.tabular import TabularModel, find_states


class StepCoverage(NamedTuple):
    """Indices of logged ``steps``, a policy's ``actions`` there in the units of ``dataset.actions``, and flags."""

    steps: np.ndarray
    actions: np.ndarray
    is_covered: np.ndarray


def evaluate_offline(
    policy: Policy | Literal["behavior"],
    dataset: DatasetSource = None,
    *,
    gamma: float = 0.99,
    held_out: bool = False,
    seed: int = 0,
) -> OfflineEstimate:
    """Estimate the mean discounted return of a policy's deterministic actions, without an environment.

    An episode starts as the logged ones do, and runs until it terminates or reaches the data's time limit.

    :param policy: A model of this package or of SB3, a function from a batch of observations to actions, or
        ``"behavior"`` for whatever wrote the log. A function gets a DataFrame if the dataset has column names,
        and the logged masks if it has an ``action_masks`` parameter.
    :param dataset: Any source with rewards. By default, that of a model of this package.
    :param gamma: The discount factor. 1 needs episodes that terminate or have a time limit.
    :param held_out: Whether the policy was made without these episodes. If not, the interval allows for overfitting.
    :param seed: The seed of the fitted networks.
    """
    seed = check_count(seed, "seed", minimum=0)
    check_boolean(held_out, "held_out")
    if held_out and dataset is None:
        raise ValueError("held_out=True needs episodes that the policy was not trained on. Pass them as dataset=.")
    return Evaluator(policy, dataset).estimate_value(gamma, held_out, seed)


class Evaluator:
    """A policy on a log. Its actions and the log's coverage are computed once. See :func:`evaluate_offline`."""

    def __init__(self, policy: Policy | Literal["behavior"], dataset: DatasetSource = None) -> None:
        self._policy = unwrap_method(policy)
        data = load_evaluation_dataset(self._policy, dataset)
        if data.episode_lengths.min() == data.episode_lengths.max():  # The return stops there, whatever the cause.
            data = resolve_episode_ends(data, "truncated")
        #: An estimate over several steps raises an error if an episode's end is still unknown here.
        self.data: OfflineDataset = resolve_fixed_length_ends(data)

    @cached_property
    def _actor(self) -> PolicyActions:
        return PolicyActions(cast(Policy, self._policy), self.data)

    @cached_property
    def _actions(self) -> np.ndarray:
        return self._actor.predict_logged()

    @cached_property
    def _coverage(self) -> Coverage:
        return Coverage(self.data)

    def estimate_value(self, gamma: float, held_out: bool = False, seed: int = 0) -> OfflineEstimate:
        """Return the result of :func:`evaluate_offline`."""
        self.data.require_rewards("Off-policy evaluation")
        log = LoggedReturns(data := self.data, gamma)
        if isinstance(self._policy, str) and self._policy == "behavior":
            return combine_fits(log, [log.fit_behavior()], 1.0, is_held_out=True)
        with th.random.fork_rng(devices=[]), th.enable_grad():
            th.default_generator.manual_seed(seed)
            actor, actions = self._actor, self._actions
            if not (is_allowed := find_allowed_steps(data, np.arange(data.n_transitions), actions[log.rows])).all():
                reason = (
                    f"The logged action masks forbid the policy's action at {np.sum(~is_allowed):,} of "
                    f"{len(is_allowed):,} steps. Use a policy that takes action_masks."
                )
                return replace(make_uncovered_estimate(log, float(is_allowed.mean())), reason=reason)
            if actor.history == 1 and (states := find_states(log)) is not None:
                fit = TabularModel(log, states, actions).fit_value()
                assert fit.coverage is not None
                return combine_fits(log, [fit], 1.0, held_out, round(1 - fit.coverage, 6))
            coverage = self._coverage
            if (fraction := coverage.measure_coverage(actions)) < MIN_COVERAGE:
                return make_uncovered_estimate(log, fraction)
            fits, unsupported = [], coverage.measure_unsupported(actions)
            if can_simulate(log):
                th.default_generator.manual_seed(seed)
                dynamics = DynamicsModel(log, coverage)
                th.default_generator.manual_seed(seed)
                fits.append(dynamics.fit_value(actor.make_actor()))
                estimate = combine_fits(log, fits, fraction, held_out, unsupported)
                if dynamics.is_accurate or estimate.coverage < MIN_COVERAGE:
                    return estimate
            device = getattr(self._policy, "device", "auto")
            fits.insert(0, fit_doubly_robust(log, coverage, actions, seed, device=device, history=actor.history))
        return combine_fits(log, fits, fraction, held_out, unsupported)

    def compute_step_coverage(self, max_steps: int = 10_000) -> StepCoverage:
        """Return the policy's deterministic actions at up to ``max_steps`` random steps, and which are covered."""
        steps = sample_steps(self.data, check_count(max_steps, "max_steps"))
        actions = self._actions[steps + self.data.step_episodes[steps]]
        return StepCoverage(steps, actions, self._coverage.find_covered_steps(steps, actions))
