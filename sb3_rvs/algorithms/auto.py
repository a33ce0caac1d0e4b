"""AutoLearner: a learner that is chosen from the log."""

import functools
from typing import ClassVar, Self, Unpack

from gymnasium import spaces

from sb3_rvs.algorithms.auto_selection import LEARNERS, can_center_rewards, resolve_ends, select_learner
from sb3_rvs.algorithms.bc import BC
from sb3_rvs.buffers.batches import Batch, Loss
from sb3_rvs.common.checks import check_count
from sb3_rvs.common.types import DatasetSource, EnvSource, Kwargs, Names
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.policies.encoding import EncoderPolicy
from sb3_rvs.training.algorithm import OfflineAlgorithm, OfflineKwargs


class AutoLearner(OfflineAlgorithm):
    """Examines the dataset, and becomes the learner that suits it. It never steps an environment.

    The model is also an instance of the chosen class, and has that class's attributes and methods.

    :param gamma: The discount factor, if the chosen learner learns values.
    :param kwargs: See :class:`OfflineAlgorithm`. They take precedence over the chosen settings.
    """

    saved_as = "AutoLearner"
    _state_attributes: ClassVar[dict[str, str]] = {"learner_name": "learner_name", "findings": "findings"}
    _fraction_settings: ClassVar[Names] = ("gamma",)
    #: The name of the class that was chosen.
    learner_name: str
    #: Sentences that say what the data showed, and what followed from it.
    findings: list[str]

    def __init__(
        self,
        policy: str | type[EncoderPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        gamma: float = 0.99,
        **kwargs: Unpack[OfflineKwargs],
    ) -> None:
        self.gamma, settings = gamma, dict(kwargs)
        if kwargs.get("_init_setup_model", True):
            reader = BC(policy if policy in BC.policy_aliases else "MlpPolicy", env, _init_setup_model=False)
            source = self._get_default_dataset() if dataset is None else dataset
            dataset = reader._read_source(source, None if env is None else reader.action_space)
            data, history = reader._read_first_dataset(dataset), check_count(kwargs.get("history", 1), "history")
            learner, chosen, self.findings = select_learner(data, gamma, history)
            buffer_kwargs = chosen.get("replay_buffer_kwargs", {}) | (kwargs.get("replay_buffer_kwargs") or {})
            self.learner_name, settings = learner.__name__, chosen | settings | {"replay_buffer_kwargs": buffer_kwargs}
            self.__class__ = _combine_classes(type(self), learner)
            if kwargs.get("verbose"):
                print(*self.findings, sep="\n")
        super().__init__(policy, env, dataset, **settings)  # type: ignore[arg-type]

    @classmethod
    def _get_saved_subclass(cls, entries: Kwargs) -> type[Self]:
        if (name := entries.get("learner_name")) not in LEARNERS:
            raise ValueError(f"The zip holds the learner {name!r}, which this release lacks. Upgrade sb3_rvs.")
        return _combine_classes(cls, LEARNERS[name])

    def __reduce__(self) -> tuple:
        """Let pickle, which finds classes by name, rebuild the combined class."""
        return _make_empty_model, (type(self).__bases__[0], self.learner_name), vars(self)

    def _loss(self, batch: Batch) -> Loss:
        """Return the chosen class's loss. Defining it here makes this class concrete."""
        return super()._loss(batch)  # type: ignore[safe-super]

    def _read_dataset(
        self, source: DatasetSource, action_space: spaces.Space | None, env_id: str | None
    ) -> OfflineDataset:
        return resolve_ends(super()._read_dataset(source, action_space, env_id), self.gamma)

    def _replace_data(self, dataset: OfflineDataset) -> None:
        if self.replay_buffer_kwargs.get("reward_shift") and not can_center_rewards(dataset):
            raise ValueError(
                "This model centers its rewards, which would change the best actions in this dataset, because its "
                "episodes terminate at different steps. Train a new AutoLearner on both datasets."
            )
        super()._replace_data(dataset)


def _make_empty_model(cls: type[AutoLearner], learner_name: str) -> AutoLearner:
    return object.__new__(_combine_classes(cls, LEARNERS[learner_name]))


@functools.cache
def _combine_classes[A: AutoLearner](cls: type[A], learner: type[OfflineAlgorithm]) -> type[A]:
    """Return a subclass of ``cls``, which is AutoLearner or a user's subclass, and of ``learner``."""
    if "_is_combined" in vars(cls):
        return _combine_classes(cls.__bases__[0], learner)
    return type(cls.__name__, (cls, learner), {"__module__": cls.__module__, "_is_combined": True})
