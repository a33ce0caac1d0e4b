"""RvS: reinforcement learning via supervised learning."""

import math
import warnings
from numbers import Real
from typing import ClassVar, Unpack

import numpy as np

from sb3_rvs.algorithms.conditioned import Conditioned, ConditionedKwargs
from sb3_rvs.buffers.base import OfflineBuffer
from sb3_rvs.buffers.batches import CloningBatch
from sb3_rvs.buffers.goal import has_goals
from sb3_rvs.buffers.returns import ReturnRelabelingBuffer
from sb3_rvs.common.types import DatasetSource, EnvSource, Kwargs
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.networks.heads import is_uniformly_distributed
from sb3_rvs.policies.cloning import CloningPolicy
from sb3_rvs.training.algorithm import OfflineAlgorithm
from sb3_rvs.training.model import make_policy_aliases

DEFAULT_LANDMARK_COUNT = 512


class RvSKwargs(ConditionedKwargs, total=False):
    cap_returns: bool
    stitching: bool


class RvS(Conditioned[CloningBatch]):
    """Clones each action given an outcome that followed it, and then commands a good outcome.

    Paper: https://arxiv.org/abs/2112.10751

    :param cap_returns: Clip all return labels and targets to the default target, or to a higher ``target_return``.
    :param stitching: Reach goals that no single episode reaches, through waypoints on a graph of the data.
    :param kwargs: See :class:`Conditioned`. By default, ``conditioning`` is ``"goal"`` if the observations have
        ``achieved_goal`` and ``desired_goal``, and otherwise ``"return"``.
    """

    saved_as = "RvS"
    policy: CloningPolicy
    policy_aliases = make_policy_aliases(CloningPolicy)
    search_space = OfflineAlgorithm.search_space | {"dropout": [0.0, 0.1, 0.2]}
    _fixed_settings = (*Conditioned._fixed_settings, "cap_returns", "stitching")
    _required_conditioning: ClassVar[str | None] = None

    def __init__(
        self,
        policy: str | type[CloningPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        cap_returns: bool = True,
        stitching: bool = False,
        **kwargs: Unpack[ConditionedKwargs],
    ) -> None:
        self.cap_returns, self.stitching, self._initial_target = cap_returns, stitching, kwargs.get("target_return")
        super().__init__(policy, env, dataset, **kwargs)
        del self._initial_target  # only the default of max_outcome depends on it

    @property
    def horizon(self) -> int | None:
        """The number of steps that a target return is spread over, and that a goal may lie ahead."""
        return self.replay_buffer_kwargs.get("horizon") or self._outcome_horizon

    def _get_implied_conditioning(self) -> dict[str, str | None]:
        return {type(self).__name__: self._required_conditioning, "stitching": "goal" if self.stitching else None}

    def _infer_settings(self, dataset: OfflineDataset) -> Kwargs:
        conditioning = self.conditioning or ("goal" if has_goals(dataset.observation_space) else "return")
        return super()._infer_settings(dataset) | {"conditioning": conditioning}

    def _infer_policy_arguments(self) -> Kwargs:
        assert self.dataset is not None and self.replay_buffer is not None
        arguments = super()._infer_policy_arguments()
        if self.conditioning == "goal" and is_uniformly_distributed(self.dataset.actions, self.action_space):
            arguments["head"] = "truncated"
        if self.cap_returns and (cap := _compute_return_cap(self.replay_buffer, self._initial_target)) is not None:
            arguments["max_outcome"] = cap
        if self.stitching:
            arguments["n_landmarks"] = DEFAULT_LANDMARK_COUNT
            arguments["goal_columns"] = self.replay_buffer_kwargs.get("goal_columns")
        return arguments

    def _get_policy_settings(self) -> Kwargs:
        head = self.policy_kwargs.get("head") or self._policy_defaults.get("head")
        return {"head": head} if head else {}

    def _check_settings(self) -> None:
        super()._check_settings()
        if self._required_conditioning not in (None, self.conditioning):
            raise ValueError(f"The zip conditions on {self.conditioning}s. Open it with RvS.load.")
        if not self.stitching and (names := sorted(self.policy_kwargs.keys() & {"n_landmarks", "waypoint_reach"})):
            raise ValueError(f"{names} in policy_kwargs have no use without stitching=True.")
        if self.stitching and self._has_custom_goals():
            raise ValueError(
                "With stitching, the policy itself must compute the goal that an observation achieves, and a zip holds "
                "no code. Use goal_columns, or put the goals in an 'achieved_goal' entry."
            )

    def _make_buffer(self, dataset: OfflineDataset) -> OfflineBuffer:
        return self._make_outcome_buffer(dataset, self.replay_buffer_class)

    def _adapt_policy(self, buffer: OfflineBuffer) -> None:
        super()._adapt_policy(buffer)
        if self.policy.waypoints is not None:
            self.policy.waypoints.fit(buffer)
        if (cap := _compute_return_cap(buffer, None)) is not None:
            self.policy.raise_max_outcome(cap)

    def _set_target_return(self, value: float | None) -> None:
        super()._set_target_return(value)
        cap, scale = self.policy.max_outcome, self._get_command("return", "target_return").scale.item()
        if cap is not None and self.target_return / scale > cap + 1e-6 * abs(cap):
            warnings.warn(
                f"This model acts alike for all targets from {cap * scale:.6g} up, where its data ends. "
                "To extrapolate, train with this target_return, or with cap_returns=False.",
                stacklevel=3,
            )

    def _after_load(self, **settings: object) -> None:
        super()._after_load(**settings)
        waypoints = self.policy.waypoints
        if waypoints is not None and not math.isclose(waypoints.reach, waypoints.fitted_reach, rel_tol=1e-6):
            raise ValueError(
                f"waypoint_reach={waypoints.reach} differs from the saved value {waypoints.fitted_reach.item()}. "
                "Also pass dataset= to load, which rebuilds the waypoint graph."
            )


def _compute_return_cap(buffer: OfflineBuffer, target_return: object) -> float | None:
    """Return the larger of the default target and ``target_return`` as a label, or None for other outcomes."""
    if not isinstance(buffer, ReturnRelabelingBuffer) or buffer.cumulative or buffer.outcomes.shape[1] != 1:
        return None
    default = float(np.ravel(buffer.default_command())[0])
    return max(default, float(target_return) if isinstance(target_return, Real) else default) / buffer.command_scale


class RvSG(RvS):
    """``RvS(conditioning="goal")``."""

    _required_conditioning = "goal"


class RvSR(RvS):
    """``RvS(conditioning="return")``."""

    _required_conditioning = "return"
