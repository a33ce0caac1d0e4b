"""Selecting the best checkpoint without an environment."""

import os
from pathlib import Path
from typing import Any, cast

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EventCallback

from sb3_rvs.common.checks import check_count
from sb3_rvs.common.types import DatasetSource
from sb3_rvs.evaluation.fqe import fitted_q_evaluation
from sb3_rvs.evaluation.policy_actions import load_evaluation_dataset
from sb3_rvs.training.model import OfflineModel


class FQECallback(EventCallback):
    """SB3's ``EvalCallback``, with :func:`fitted_q_evaluation` in place of an environment. It logs ``eval/fqe_value``.

    Each checkpoint gets a new critic with the same seed, so that their estimates are comparable. One whose actions
    the data does not cover gets ``-inf``, and is never saved as the best.

    :param dataset: By default, the model's.
    :param eval_freq: The number of gradient steps between evaluations.
    :param best_model_save_path: A directory for ``best_model.zip``.
    :param callback_on_new_best: As in SB3, like ``callback_after_eval``. Both read the estimate as the mean reward.
    :param kwargs: See :func:`fitted_q_evaluation`.
    """

    def __init__(
        self,
        dataset: DatasetSource = None,
        eval_freq: int = 10_000,
        best_model_save_path: str | os.PathLike | None = None,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        verbose: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(callback_after_eval, verbose)
        self.dataset, self.eval_freq, self.settings = dataset, check_count(eval_freq, "eval_freq"), kwargs
        self.best_model_save_path, self.callback_on_new_best = best_model_save_path, callback_on_new_best
        self.best_mean_reward = self.last_mean_reward = -np.inf
        #: The estimate at each evaluated timestep.
        self.values: dict[int, float] = {}

    def _init_callback(self) -> None:
        self._data = load_evaluation_dataset(self.model, self.dataset)
        self._evaluate(n_updates=1)  # so that an invalid setting raises before training
        if self.callback_on_new_best is not None:
            self.callback_on_new_best.parent = self
            self.callback_on_new_best.init_callback(self.model)

    def _evaluate(self, **overrides: int) -> float:
        return fitted_q_evaluation(cast(OfflineModel, self.model), self._data, **self.settings | overrides)

    def _on_step(self) -> bool:
        if self.n_calls % self.eval_freq:
            return True
        self.values[self.num_timesteps] = self.last_mean_reward = value = self._evaluate()
        self.logger.record("eval/fqe_value", value)
        self.logger.dump(self.num_timesteps)
        if self.verbose:
            print(f"Fitted Q evaluation at step {self.num_timesteps}: {value:.2f}")
        should_continue = True
        if value > self.best_mean_reward:
            self.best_mean_reward = value
            if self.best_model_save_path is not None:
                self.model.save(Path(self.best_model_save_path, "best_model"))
            should_continue = self.callback_on_new_best is None or self.callback_on_new_best.on_step()
        return should_continue and self._on_event()
