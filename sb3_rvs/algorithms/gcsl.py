"""Goal-conditioned supervised learning: RvS on goals, with data that it collects itself."""

from itertools import islice
from typing import Any, Self, Unpack

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from sb3_rvs.algorithms.rvs import RvSG, RvSKwargs
from sb3_rvs.buffers.base import OfflineBuffer
from sb3_rvs.buffers.goal import has_goals
from sb3_rvs.common.checks import check_count
from sb3_rvs.common.trees import Tree
from sb3_rvs.common.types import DatasetSource, EnvSource
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.recording.recorder import Recording, record_steps
from sb3_rvs.data.recording.rollouts import iter_steps, make_random_actor
from sb3_rvs.envs.action_masks import bind_action_masks
from sb3_rvs.networks.heads import GaussianHead
from sb3_rvs.policies.cloning import CloningPolicy
from sb3_rvs.training.algorithm import Buffers


class GCSL(RvSG):
    """Pursues the environment's goals, adds those steps to its dataset, clones, and repeats.

    One timestep is one gradient step here too, but this learner also steps ``env``.

    Paper: https://arxiv.org/abs/1912.06088

    :param learning_starts: The number of initial random steps, if there is no ``dataset``. They fit the normalizers.
    :param train_freq: The number of environment steps per round.
    :param gradient_steps: The number of timesteps per round.
    :param random_share: The probability of a uniformly random action. The other actions are deterministic.
    :param kwargs: See :class:`RvS`.
    """

    steps_env = True
    search_space = RvSG.search_space | {"random_share": [0.0, 0.1, 0.2, 0.5]}
    _count_settings, _fraction_settings = ("train_freq", "gradient_steps"), ("random_share",)

    def __init__(
        self,
        policy: str | type[CloningPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        learning_starts: int = 10_000,
        train_freq: int = 1000,
        gradient_steps: int = 1000,
        random_share: float = 0.1,
        **kwargs: Unpack[RvSKwargs],
    ) -> None:
        self.learning_starts, self.train_freq, self.gradient_steps = learning_starts, train_freq, gradient_steps
        self.random_share = random_share
        super().__init__(policy, env, dataset, **kwargs)

    def _change_setting(self, name: str, value: object) -> None:
        if name == "learning_starts" and self.dataset is not None:
            raise ValueError("learning_starts has no effect once there is a dataset. Pass it to the constructor.")
        super()._change_setting(name, value)

    def _make_buffers(self, dataset: OfflineDataset) -> Buffers:
        if self.validation_fraction:
            raise ValueError("GCSL's data keeps growing, so validation_fraction must be 0. Use EvalCallback.")
        return super()._make_buffers(dataset)

    def _adapt_policy(self, buffer: OfflineBuffer) -> None:
        if isinstance(head := self.policy.head, GaussianHead):
            # Exploration varies constant action columns, whose log_std has decayed to where it has no gradient.
            head.log_std.data[head.normalizer.fit_constant_columns([buffer.actions])] = 0
        super()._adapt_policy(buffer)

    def _get_goal_env(self) -> VecEnv:
        if self.env is None or not has_goals(self.observation_space):
            raise ValueError("GCSL steps an env with 'achieved_goal' and 'desired_goal'. RvSG learns from a log alone.")
        return self.env

    def _get_default_dataset(self) -> OfflineDataset:
        env, step_count = self._get_goal_env(), check_count(self.learning_starts, "learning_starts")
        return record_steps(env, make_random_actor(env, self._data_seed), step_count, self._data_seed)

    def set_dataset(self, dataset: DatasetSource) -> None:
        """Replace all steps so far by ``dataset`` or, if that is None, by new random steps."""
        super().set_dataset(dataset)
        if self._is_learning:  # called by a callback: later rounds extend this dataset
            self._initial_dataset, self._recording = self.dataset, Recording(self._get_goal_env())

    def learn(self, *args: Any, **kwargs: Any) -> Self:
        """See :meth:`OfflineAlgorithm.learn`. Each call starts new episodes."""
        env = self._get_goal_env()
        if self.dataset is None:
            self.set_dataset(None)
        rng = np.random.default_rng([self._data_seed, self._n_updates])
        sample_random_actions = make_random_actor(env, int(rng.integers(2**31)))
        predict = bind_action_masks(self.policy.predict, env) if self.policy.uses_action_masks else self.policy.predict
        state = None

        def select_actions(observations: Tree, starts: np.ndarray) -> np.ndarray:
            nonlocal state
            actions, state = predict(observations, state, starts, deterministic=True)
            is_random = rng.random(len(actions)) < self.random_share
            actions[is_random] = sample_random_actions(observations, starts)[is_random]
            return actions

        self._steps = iter_steps(env, select_actions, int(rng.integers(2**31)))
        self._initial_dataset, self._recording = self.dataset, Recording(env)
        return super().learn(*args, **kwargs)

    def _before_update(self) -> None:
        super()._before_update()
        if self._n_updates and self._n_updates % self.gradient_steps == 0:
            assert self._initial_dataset is not None
            self._recording.add(islice(self._steps, self.train_freq))
            initial, collected = self._initial_dataset, self._recording.dataset()
            super().set_dataset(initial.join(collected if initial.has_rewards else collected.without_rewards()))

    def _compute_diagnostics(self) -> dict[str, float]:
        assert self.dataset is not None
        return {"dataset_steps": self.dataset.n_transitions}
