"""SB3's ``learn`` over the update engine: the learning rate schedule, callbacks, logs and divergence checks."""

import math
import os
import time
from abc import abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import ClassVar, Literal, Self, cast

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import LinearSchedule, configure_logger

from sb3_rvs.buffers.base import OfflineBuffer
from sb3_rvs.buffers.batches import Batch, Loss
from sb3_rvs.common.checks import check_count
from sb3_rvs.common.extras import import_optional
from sb3_rvs.common.signatures import check_boolean
from sb3_rvs.common.trees import iter_leaves
from sb3_rvs.training.callbacks import SpacesOnlyEnv, add_progress_bar, report_success
from sb3_rvs.training.cuda_graphs import GraphKey, should_use_cuda_graphs
from sb3_rvs.training.engine import EngineSettings, UpdateEngine, make_divergence_error, set_noise_generator
from sb3_rvs.training.masked_evaluation import pass_action_masks
from sb3_rvs.training.optimization import set_learning_rate
from sb3_rvs.training.saving import SavableModel

# The initial default learning rate with a CNN or a features extractor. A higher one leaves dead ReLU units.
CNN_LEARNING_RATE = 1e-3
# The number of updates between two checks of the losses. Each check waits for the device.
CHECK_INTERVAL = 100
# The number of samples for the validation loss, and that number if a CNN or a features extractor encodes them.
VALIDATION_SAMPLES, ENCODED_VALIDATION_SAMPLES = 8192, 1024
# The number of timesteps over which the peak learning rate of short `learn` calls falls by a factor of sqrt(2).
RESTART_DECAY_TIMESTEPS = 1000
_NOT_IN_GRAPHS = ("num_timesteps", "learning_rate", "actor_learning_rate")


class TrainingLoop[B: Batch](SavableModel):
    """Trains the policy on batches of type ``B`` from ``replay_buffer``."""

    _initial_learning_rate: ClassVar[float] = 3e-3
    _state_attributes: ClassVar[dict[str, str]] = {
        "num_timesteps": "num_timesteps",
        "total_timesteps": "_total_timesteps",
        "n_updates": "_n_updates",
        "decay_span": "_decay_span",
        "data_seed": "_data_seed",
    }

    batch_size: int
    mixed_precision: bool | Literal["auto"]
    cuda_graph: bool | Literal["auto"]
    max_grad_norm: float | None
    replay_buffer: OfflineBuffer | None = None
    validation_buffer: OfflineBuffer | None = None
    #: Selects the validation episodes for the model's lifetime, and the batches if ``seed`` is None.
    _data_seed: int
    #: The first and last timestep of the default schedule's current linear decay.
    _decay_span: tuple[int, int] | None = None
    _engine: UpdateEngine[B] | None = None
    _is_learning = False

    @abstractmethod
    def _loss(self, batch: B) -> Loss:
        """Return the loss of a batch from the policy's ``prepare``, and its terms. It must not change any state."""

    def _update(self, engine: UpdateEngine[B], batch: B) -> None:
        """Run one timestep. A learner with several losses overrides this."""
        engine.minimize("loss", self._loss(batch), self.policy.optimizer)

    def _before_update(self) -> None:
        """Set the learning rates, and do whatever else a CUDA graph cannot."""
        set_learning_rate(self.policy.optimizer, self._get_learning_rate())

    def _update_kind(self) -> Hashable:
        """Return a value that distinguishes the timesteps at which :meth:`_update` takes different branches."""
        return None

    def _compute_diagnostics(self) -> dict[str, float]:
        """Return further values to log under ``train/``."""
        return {}

    def _setup_lr_schedule(self) -> None:
        if self.learning_rate is not None:
            super()._setup_lr_schedule()
            return
        self.lr_schedule = LinearSchedule(self._get_initial_learning_rate(), 0.0, 1.0)

    def _get_initial_learning_rate(self) -> float:
        arguments = self._policy_defaults | self.policy_kwargs
        is_mlp = not (self._has_images() or arguments.get("image_shapes") or arguments.get("features_extractor_class"))
        return self._initial_learning_rate if is_mlp else CNN_LEARNING_RATE

    def _has_images(self) -> bool:
        return any(len(part.shape) == 3 for _, part in iter_leaves(self.observation_space))

    def _get_decay_progress(self) -> float:
        """Return the progress remaining in ``_decay_span``, from 1 to 0. Built-in schedules use it."""
        start, end = self._decay_span or (0, self._total_timesteps)
        return 1 - (self.num_timesteps - start) / max(end - start, 1)

    def _get_learning_rate(self) -> float:
        """Evaluate a user's schedule as SB3 does, and the default one with warm restarts whose peaks decay."""
        if self.learning_rate is not None or self._decay_span is None:
            return self.lr_schedule(self._current_progress_remaining)
        start, end = self._decay_span
        peak_factor = 1 / math.sqrt(1 + start / max(end - start, RESTART_DECAY_TIMESTEPS))
        return peak_factor * self.lr_schedule(self._get_decay_progress())

    def _should_use_cuda_graphs(self) -> bool:
        buffers = [buffer for buffer in (self.replay_buffer, getattr(self.replay_buffer, "labels", None)) if buffer]
        return should_use_cuda_graphs(self.cuda_graph, self.policy, self.device, self, *buffers)

    def _get_graph_key(self) -> GraphKey:
        entries = [*vars(self).items(), *vars(self.replay_buffer).items()]
        public = [value for name, value in entries if name[0] != "_" and name not in _NOT_IN_GRAPHS]
        scalars: list[object] = [value for value in public if isinstance(value, int | float | str | np.generic)]
        return GraphKey(self._update_kind(), scalars, self._should_use_cuda_graphs)

    def _get_engine_settings(self) -> EngineSettings:
        seed, uses_graphs = self._data_seed if self.seed is None else self.seed, self._should_use_cuda_graphs()
        return EngineSettings(self.batch_size, seed, self.mixed_precision, uses_graphs, self.max_grad_norm)

    def _sync_buffers(self) -> None:
        """Give the policy the buffers' discrete actions if loading has replaced them, and the engine the buffer."""
        if self.replay_buffer is None:
            return
        is_stale = self.policy.has_replaced_actions
        for buffer in filter(None, (self.replay_buffer, self.validation_buffer)) if is_stale else ():
            self.policy.add_actions(buffer.actions)
        if self._engine is not None and (is_stale or self._engine.buffer is not self.replay_buffer):
            self._engine.configure(self.replay_buffer, self._engine.settings)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 1000,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """Take ``total_timesteps`` gradient steps.

        :param callback: SB3 callbacks, called after each step. To them, the steps between two logs are a rollout.
        :param log_interval: The number of steps between logs, or None for no logs.
        :param tb_log_name: The run's name in TensorBoard. By default, the class's name.
        :param reset_num_timesteps: False continues the step count, the TensorBoard run and the schedule. The default
            schedule restarts if the call goes beyond the last timestep of the previous call.
        :param progress_bar: Show a progress bar.
        """
        step_count = check_count(total_timesteps, "total_timesteps", minimum=0)
        if self.replay_buffer is None:
            raise ValueError("A zip holds no dataset. To resume training, pass dataset= to load, or call set_dataset.")
        check_boolean(reset_num_timesteps, "reset_num_timesteps")
        check_boolean(progress_bar, "progress_bar")
        self._engine = UpdateEngine(self.policy, self.replay_buffer, self._get_engine_settings())
        self._engine.enable_training_mode()
        with self._enter_training():
            name = tb_log_name or type(self).__name__
            total_timesteps, callback = self._setup_learn(step_count, callback, reset_num_timesteps, name, progress_bar)
            with report_success(callback), pass_action_masks(callback, self):
                dones = np.zeros(self.n_envs, dtype=bool)  # callbacks that count episodes read these two locals
                infos: list[dict] = [{} for _ in dones]
                callback.on_training_start(locals(), globals())
                should_continue = True
                while should_continue and self.num_timesteps < total_timesteps:
                    callback.on_rollout_start()
                    should_continue = self._train(self._engine, callback, log_interval or total_timesteps)
                    callback.on_rollout_end()
                    if log_interval:
                        self.dump_logs()
                self._check_divergence()
                callback.on_training_end()
        return self

    @contextmanager
    def _enter_training(self) -> Iterator[None]:
        placeholder_env = self._vectorize_env(SpacesOnlyEnv(self.observation_space, self.action_space))
        self.env, self._is_learning = self.env or placeholder_env, True
        try:
            with th.enable_grad():
                yield
        finally:
            self.env, self._is_learning = None if self.env is placeholder_env else self.env, False
            self.policy.set_training_mode(False)

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        self.start_time = time.time_ns()
        self.num_timesteps = self._num_timesteps_at_start = 0 if reset_num_timesteps else self.num_timesteps
        span = self._decay_span or (0, self._total_timesteps)
        self._total_timesteps = self.num_timesteps + total_timesteps
        is_resumed = not reset_num_timesteps and self._total_timesteps <= span[1]
        self._decay_span = span if is_resumed else (self.num_timesteps, self._total_timesteps)
        if not self._custom_logger:
            if self.tensorboard_log is not None:
                import_optional("tensorboard", "tensorboard", "tensorboard_log")
            self._logger = configure_logger(self.verbose, self.tensorboard_log, tb_log_name, reset_num_timesteps)
        callback = self._init_callback(callback)
        return self._total_timesteps, add_progress_bar(callback) if progress_bar else callback

    def _train(self, engine: UpdateEngine[B], callback: BaseCallback, interval: int) -> bool:
        """Step up to the next multiple of ``interval``. Return False if a callback stopped the run."""
        for _ in range(min(interval - self.num_timesteps % interval, self._total_timesteps - self.num_timesteps)):
            self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
            self._before_update()
            self._sync_buffers()
            if not self.policy.training:  # predict was called
                engine.enable_training_mode()
            engine.step(self._update, self._n_updates, self._get_graph_key)
            self._n_updates += 1
            self.num_timesteps += 1
            if self._n_updates % CHECK_INTERVAL == 0:
                engine.check_losses_finite(self._n_updates)
            if not callback.on_step():
                return False
        return True

    def validation_loss(self) -> float:
        """Return the loss on a fixed sample of the held-out episodes, without dropout."""
        if self.validation_buffer is None:
            raise ValueError("No episodes are held out. Pass validation_fraction= together with the dataset.")
        count = VALIDATION_SAMPLES
        if getattr(self.policy, "has_encoder_weights", False):
            count = min(ENCODED_VALIDATION_SAMPLES, 4 * self.validation_buffer.size())
        return self._compute_mean_loss(self.validation_buffer, max(1, count // self.batch_size))

    @th.no_grad()
    def _compute_mean_loss(self, buffer: OfflineBuffer, batch_count: int) -> float:
        self._sync_buffers()
        self.policy.set_training_mode(False)
        generator = th.Generator(self.device).manual_seed(0)
        set_noise_generator(generator, self.policy)
        batches = (self.policy.prepare(buffer.sample(self.batch_size, generator=generator)) for _ in range(batch_count))
        losses = [self._loss(cast(B, batch)) for batch in batches]
        return th.stack([loss[0] if isinstance(loss, tuple) else loss for loss in losses]).mean().item()

    def _check_divergence(self) -> None:
        if self._engine is not None and self.replay_buffer is not None:
            self._engine.check_losses_finite(self._n_updates)
            if not np.isfinite(loss := self._compute_mean_loss(self.replay_buffer, 1)):  # after the very last step
                raise make_divergence_error(self.policy, f"the loss was {loss}", self._n_updates)
        self._check_weights_finite()

    def _check_weights_finite(self) -> None:
        if not all(parameter.isfinite().all() for parameter in self.policy.parameters()):
            raise make_divergence_error(self.policy, "a weight was NaN or infinite", self._n_updates)

    def dump_logs(self) -> None:
        """Write the mean losses and metrics since the last log, and the speed."""
        assert self._engine is not None, "There is nothing to log before learn"
        for name, value in (self._engine.pop_metrics(self._n_updates) | self._compute_diagnostics()).items():
            self.logger.record(f"train/{name}", value)
        if self.validation_buffer is not None:
            self.logger.record("train/validation_loss", self.validation_loss())
        seconds = max(time.time_ns() - self.start_time, 1) / 1e9
        self.logger.record("train/learning_rate", self._get_last_learning_rate())
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / seconds))
        self.logger.record("time/time_elapsed", int(seconds), exclude="tensorboard")
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(step=self.num_timesteps)

    def _get_last_learning_rate(self) -> float:
        groups = self.policy.optimizer.param_groups
        return next((group for group in groups if group.get("lr_scale", 1) == 1), groups[0])["lr"]

    def save_replay_buffer(self, path: str | os.PathLike) -> None:
        """Write nothing, because the buffer is only a view of the dataset. SB3's checkpoints may call this."""
