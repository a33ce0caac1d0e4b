"""What RvS and the chunk learners share: training on hindsight outcomes, and commanding one when acting."""

from typing import ClassVar, Literal, Unpack

from gymnasium import spaces

from sb3_rvs.buffers.base import OfflineBuffer, OutcomeBuffer
from sb3_rvs.buffers.batches import Batch, Loss
from sb3_rvs.buffers.goal import GoalRelabelingBuffer, has_goals
from sb3_rvs.buffers.returns import ReturnRelabelingBuffer
from sb3_rvs.common.trees import Tree, iter_leaves
from sb3_rvs.common.types import DatasetSource, EnvSource, Kwargs, Names
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.networks.command import Command
from sb3_rvs.policies.conditioned import ConditionedPolicy
from sb3_rvs.policies.raw_frames import resize_raw_frames
from sb3_rvs.training.algorithm import OfflineAlgorithm, OfflineKwargs
from sb3_rvs.training.model import OfflineModel
from sb3_rvs.training.named_columns import get_column_names, is_pandas, match_columns

_BUFFERS: dict[str, type] = {"goal": GoalRelabelingBuffer, "return": ReturnRelabelingBuffer, "outcome": OutcomeBuffer}


class ConditionedKwargs(OfflineKwargs, total=False):
    conditioning: Literal["goal", "return"] | None
    target_return: float | None
    goal: Tree


class Conditioned[B: Batch](OfflineAlgorithm[B]):
    """A learner whose policy may take an outcome as a further input.

    :param conditioning: ``"goal"`` or ``"return"``. By default, whichever the other arguments imply.
    :param target_return: The episode return to command. By default, that of the best logged episodes.
    :param goal: The goal to command. By default the observation's ``desired_goal`` or, without one, the state in which
        the best logged episodes end.
    :param kwargs: See :class:`OfflineAlgorithm`. ``replay_buffer_kwargs`` takes ``horizon``, and ``goal_columns`` or
        ``goal_fn``.
    """

    policy: ConditionedPolicy[B]
    _fixed_settings: ClassVar[Names] = (*OfflineAlgorithm._fixed_settings, "conditioning")
    _state_attributes: ClassVar[dict[str, str]] = {"outcome_horizon": "_outcome_horizon"}
    #: The classes that ``replay_buffer_class`` may derive from.
    _buffer_bases: ClassVar[tuple[type, ...]] = (OutcomeBuffer,)
    _outcome_horizon: int | None = None

    def __init__(
        self,
        policy: str | type[ConditionedPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        conditioning: Literal["goal", "return"] | None = None,
        target_return: float | None = None,
        goal: Tree = None,
        **kwargs: Unpack[OfflineKwargs],
    ) -> None:
        if conditioning not in ("goal", "return", None):
            raise ValueError(f"conditioning must be 'goal' or 'return', not {conditioning!r}.")
        commands = {"target_return": target_return, "goal": goal}
        commands = {name: value for name, value in commands.items() if value is not None}
        implied = {"conditioning": conditioning} | {name: name.removeprefix("target_") for name in commands}
        self.conditioning = self._resolve_conditioning(self._get_implied_conditioning() | implied, kwargs)
        super().__init__(policy, env, dataset, **kwargs)
        for name, value in commands.items():
            setattr(self, name, value)

    def _get_implied_conditioning(self) -> dict[str, str | None]:
        """Return the kind of conditioning that the class, or each setting of its own, implies."""
        return {}

    def _resolve_conditioning(self, implied: dict[str, str | None], kwargs: OfflineKwargs) -> str | None:
        """Return the kind that all arguments imply, or raise ``ValueError`` if they disagree."""
        kinds = {name: kind for name, kind in implied.items() if kind}
        kinds |= dict.fromkeys({"goal_columns", "goal_fn"} & set(kwargs.get("replay_buffer_kwargs") or ()), "goal")
        if buffer_class := kwargs.get("replay_buffer_class"):
            if not issubclass(buffer_class, self._buffer_bases):
                bases = " or ".join(base.__name__ for base in self._buffer_bases)
                raise ValueError(f"replay_buffer_class must derive from {bases}, but is {buffer_class}.")
            kind = next((kind for kind, base in _BUFFERS.items() if issubclass(buffer_class, base)), None)
            if kind and (kind != "outcome" or not kinds):
                kinds["replay_buffer_class"] = kind
        if len(set(kinds.values())) > 1:
            reasons = ", ".join(f"{name} means {kind}s" for name, kind in kinds.items())
            raise ValueError(f"A policy conditions on goals or on returns, but {reasons}.")
        return next(iter(kinds.values()), None)

    def _infer_settings(self, dataset: OfflineDataset) -> Kwargs:
        return {"_outcome_horizon": dataset.horizon}

    def _infer_policy_arguments(self) -> Kwargs:
        buffer = getattr(self.replay_buffer, "labels", self.replay_buffer)
        space = buffer.outcome_space if isinstance(buffer, OutcomeBuffer) else None
        return {"outcome_space": space, "hindsight_goals": self.conditioning == "goal"}

    def _loss(self, batch: B) -> Loss:
        return self.policy.compute_loss(batch)

    def _make_outcome_buffer(self, dataset: OfflineDataset, buffer_class: type | None) -> OutcomeBuffer:
        """Return a buffer that labels steps with outcomes, by default the built-in one for ``conditioning``."""
        assert self.conditioning is not None
        arguments = {"horizon": self._outcome_horizon} | self.replay_buffer_kwargs
        return self._instantiate_buffer(buffer_class or _BUFFERS[self.conditioning], dataset, arguments)

    def _adapt_policy(self, buffer: OfflineBuffer) -> None:
        if isinstance(labels := getattr(buffer, "labels", buffer), OutcomeBuffer):
            command = self._get_command("outcome", "")
            learned, found = ({k: x.shape for k, x in iter_leaves(s)} for s in (command.space, labels.outcome_space))
            if learned != found:
                raise ValueError(f"The policy's outcomes are {command.space}, but these are {labels.outcome_space}.")
            if labels.command_scale != command.scale:
                raise ValueError(
                    "A trained policy must keep its horizon and cumulative, which scale its target return."
                )
        super()._adapt_policy(buffer)

    def _has_custom_goals(self) -> bool:
        """Return whether ``goal_fn`` or a user's buffer defines the goals, so that only Python can compute them."""
        built_in = GoalRelabelingBuffer.compute_outcomes
        is_overridden = getattr(self.replay_buffer_class, "compute_outcomes", built_in) is not built_in
        return is_overridden or bool(self.replay_buffer_kwargs.get("goal_fn"))

    def _get_command(self, kind: str, name: str) -> Command:
        if self.policy.command is None or kind not in ("outcome", self.conditioning):
            learned = f"{self.conditioning}s" if self.conditioning else "nothing"
            raise WrongConditioningError(f"This model conditions on {learned}, so it has no {name}.")
        return self.policy.command

    @property
    def outcome_space(self) -> spaces.Space | None:
        """The space of the outcomes that the policy takes, or None without conditioning."""
        return self.policy.outcome_space

    @property
    def target_return(self) -> float:
        """The commanded episode return. Set it at any time; None restores the default."""
        return self._get_command("return", "target_return").get_value().item()

    @target_return.setter
    def target_return(self, value: float | None) -> None:
        self._set_target_return(value)

    def _set_target_return(self, value: float | None) -> None:
        self._get_command("return", "target_return").set_value(value, "target_return")

    @property
    def goal(self) -> Tree:
        """The commanded goal, or None while the policy uses the observation's ``desired_goal``."""
        return self._get_command("goal", "goal").get_value()

    @goal.setter
    def goal(self, value: Tree) -> None:
        command = self._get_command("goal", "goal")
        value = self._match_goal_columns(value, command.space)
        command.set_value(resize_raw_frames(value, command.space, self.policy.camera_sizes), "goal")

    def _match_goal_columns(self, goal: Tree, space: spaces.Space) -> Tree:
        """Match a pandas goal by column name, unless the goals are custom ones."""
        layouts: Tree = self._observation_column_groups or self._observation_columns
        if not layouts or self._has_custom_goals():
            return goal
        indices = self.replay_buffer_kwargs.get("goal_columns")
        if indices is None and space == self.observation_space:
            return OfflineModel._match_columns(self, goal)  # A goal may be a category at which no step starts.
        if indices is not None and isinstance(self.observation_space, spaces.Dict):
            layouts = layouts.get("observation")
        elif has_goals(self.observation_space) and is_pandas(goal):
            names = set(get_column_names(goal))
            achieved, desired = (layouts.get(key, {}) for key in ("achieved_goal", "desired_goal"))
            if achieved != desired and names >= {*achieved, *desired}:
                raise ValueError(f"The goal is ambiguous. Pass the columns {[*achieved]} or {[*desired]}, not both.")
            layouts = achieved if names >= {*achieved} else desired
        return match_columns(goal, layouts, space, indices)

    def set_goal(self, goal: Tree) -> None:
        """Command ``goal`` from now on, even where there is a ``desired_goal``. None restores the default."""
        self.goal = goal

    def set_outcome(self, outcome: Tree) -> None:
        """Command a value of your own :class:`OutcomeBuffer`'s outcome. None restores the default."""
        self._get_command("outcome", "outcome").set_value(outcome, "outcome")


class WrongConditioningError(ValueError, AttributeError):
    """A goal was requested from a model that conditions on returns or on nothing, or the reverse."""
