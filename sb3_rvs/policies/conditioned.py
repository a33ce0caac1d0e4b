"""Policies that take an outcome beside the observation, and hold the outcome to act on."""

from abc import abstractmethod
from typing import Unpack

import torch as th
from gymnasium import spaces

from sb3_rvs.buffers.base import OfflineBuffer, OutcomeBuffer
from sb3_rvs.buffers.batches import Batch, EncoderInputs, Loss
from sb3_rvs.common.trees import Tree
from sb3_rvs.networks.command import Command
from sb3_rvs.policies.history import HistoryKwargs, HistoryPolicy


class ConditionedKwargs(HistoryKwargs, total=False):
    outcome_space: spaces.Space | None
    hindsight_goals: bool


class ConditionedPolicy[B: Batch](HistoryPolicy):
    """Learns by one supervised loss.

    :param outcome_space: Set by the algorithm. None for a policy without conditioning.
    :param hindsight_goals: Set by the algorithm. The logged ``desired_goal`` is then not an input.
    :param kwargs: See :class:`HistoryPolicy`.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        outcome_space: spaces.Space | None = None,
        hindsight_goals: bool = False,
        **kwargs: Unpack[HistoryKwargs],
    ) -> None:
        self.outcome_space, self.hindsight_goals = outcome_space, hindsight_goals
        super().__init__(observation_space, action_space, **kwargs)
        self.command = None if outcome_space is None else Command(outcome_space)

    def _get_input_spaces(self) -> dict[str, spaces.Space]:
        space = self.observation_space
        if self.hindsight_goals and isinstance(space, spaces.Dict):
            space = spaces.Dict({key: part for key, part in space.items() if key != "desired_goal"})
        return {"observation": space} | ({} if self.outcome_space is None else {"outcome": self.outcome_space})

    @abstractmethod
    def compute_loss(self, batch: B) -> Loss:
        """Return the mean loss of a batch from :meth:`prepare`, and its terms."""

    def _fit_inputs(self, buffer: OfflineBuffer) -> None:
        self._fit_encoder(buffer.observations, buffer.outcomes if isinstance(buffer, OutcomeBuffer) else None)
        if self.command is not None:
            assert isinstance(buffer, OutcomeBuffer)
            self.command.fit(buffer)

    def _get_condition(self, observations: Tree) -> Tree:
        return None if (command := self.command) is None else command.get_outcomes(observations)

    def _prepare_inputs(self, observations: Tree, outcomes: Tree = None) -> EncoderInputs:
        if (
            self.has_extractor
            and self.hindsight_goals
            and isinstance(observations, dict)
            and "desired_goal" in observations
        ):
            assert self.command is not None  # the extractor reads the hindsight goal in place of the logged one
            logged = observations["desired_goal"]
            has_goal_shape = isinstance(outcomes, th.Tensor) and outcomes.shape[1:] == logged.shape[1:]
            goals = outcomes * self.command.supports_desired_goal if has_goal_shape else th.zeros_like(logged)
            observations = observations | {"desired_goal": goals}
        return super()._prepare_inputs(observations, outcomes)
