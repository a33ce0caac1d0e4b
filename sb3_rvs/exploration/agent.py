"""The agent of ``collect``: TD3 on the shared update engine, trained online with an intrinsic reward."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecEnv

from sb3_rvs.algorithms.td3 import OfflineTD3
from sb3_rvs.buffers.base import OfflineBuffer
from sb3_rvs.buffers.batches import TransitionBatch
from sb3_rvs.buffers.transition import TransitionSamples
from sb3_rvs.common.checks import check_count
from sb3_rvs.common.spaces import get_bounds
from sb3_rvs.common.trees import Tree, take_rows
from sb3_rvs.common.types import Kwargs
from sb3_rvs.data.recording.rollouts import Step
from sb3_rvs.exploration.buffer import IntrinsicRewardBuffer
from sb3_rvs.exploration.rewards import IntrinsicReward, find_reward
from sb3_rvs.exploration.skills import Skills
from sb3_rvs.networks.critics import CriticEnsemble
from sb3_rvs.policies.actor_critic import ActorCriticPolicy
from sb3_rvs.training.engine import EngineSettings, UpdateEngine
from sb3_rvs.training.loop import CHECK_INTERVAL
from sb3_rvs.training.optimization import get_optimizers

#: The hyperparameters of ExORL's agent.
PAPER_SETTINGS: Kwargs = {
    "mixed_precision": False,
    "learning_rate": 1e-4,
    "batch_size": 1024,
    "n_steps": 3,
    "tau": 0.01,
    "policy_delay": 1,
    "steps_per_update": 2,
    "policy_kwargs": {"net_arch": [1024, 1024], "normalize": False},
}
# Arguments of OfflineTD3 that have no effect here.
_DATASET_OPTIONS = {"dataset", "hindsight", "replay_buffer_class", "replay_buffer_kwargs", "validation_fraction"}
_OFFLINE_ONLY = _DATASET_OPTIONS | {"tensorboard_log", "verbose"}
# The policy's normalizer is refitted every REFIT_INTERVAL updates, to about REFIT_STEPS stored steps.
REFIT_INTERVAL, REFIT_STEPS = 500, 20_000


class SuccessorCritics(CriticEnsemble):
    """Each critic outputs successor features, and Q is their dot product with the skill."""

    def forward(self, features: th.Tensor, actions: th.Tensor, first_only: bool = False) -> th.Tensor:
        outputs = self.compute_outputs(features, actions, first_only)
        return (outputs * features[:, -outputs.shape[-1] :]).sum(dim=-1)


@dataclass(frozen=True)
class ExplorerBatch(TransitionBatch):
    """:param raw: The fields of the ``ReplayBufferSamples``, from which each update computes its rewards."""

    raw: dict[str, th.Tensor]


class ExplorerPolicy(ActorCriticPolicy):
    """An actor-critic whose critics share their first layer, and whose observations end with the skill."""

    def __init__(self, *args: Any, skills: Skills | None, **kwargs: Any) -> None:
        self.skills = skills
        super().__init__(*args, **kwargs)

    def _make_critic(self, member_count: int) -> CriticEnsemble:
        size = self.skills.size if self.skills and not self.skills.one_hot else None
        networks = [self._make_q_network(size or 1) for _ in range(member_count)]
        return (SuccessorCritics if size else CriticEnsemble)(networks, share_first_layer=True)

    def fit_normalizer(self, buffer: IntrinsicRewardBuffer) -> None:
        """Fit the normalizer of the states, but not of the skills, to a sample of ``buffer``."""
        stored = buffer.observations[: buffer.size() : 1 + buffer.size() * buffer.n_envs // REFIT_STEPS]
        self._fit_encoder(buffer.to_torch(stored).flatten(end_dim=1))
        self.encoder.normalizer.disable_columns(slice(buffer.n_states, None))

    def prepare(self, samples: TransitionSamples) -> ExplorerBatch:
        raw = {name: getattr(samples, name) for name in ReplayBufferSamples._fields}
        return ExplorerBatch(**vars(super().prepare(samples)), raw=raw)


class _AgentBuffer(IntrinsicRewardBuffer):
    """Returns the stored rewards, because the engine samples many batches before their updates."""

    uses_host_memory = True

    def sample(self, batch_size: int, env: object = None, generator: object = None) -> TransitionSamples:  # type: ignore[override]
        samples = self.sample_windows(batch_size)
        unused = {"next_actions": samples.actions, "has_next_action": th.zeros_like(samples.dones)}
        return TransitionSamples(**samples._asdict(), **unused)


class ExplorationAgent(OfflineTD3):
    """Acts through :meth:`act` and learns through :meth:`observe`, in an environment or a ``VecEnv``.

    :param explorer: See :class:`IntrinsicRewardBuffer`, as for ``reward_kwargs`` and ``task_weight``.
    :param learning_starts: The number of steps with uniform actions before the first update.
    :param buffer_size: The capacity of the replay buffer.
    :param steps_per_update: The number of environment steps per update.
    :param action_noise: The standard deviation of the noise on actions, which are scaled to [-1, 1].
    :param kwargs: See :class:`OfflineTD3`.
    """

    policy: ExplorerPolicy

    def __init__(
        self,
        env: gym.Env | VecEnv,
        explorer: str | type[IntrinsicReward] | None,
        seed: int | None,
        reward_kwargs: Kwargs,
        task_weight: float,
        learning_starts: int,
        buffer_size: int,
        steps_per_update: int = 4,
        action_noise: float = 0.2,
        **kwargs: object,
    ) -> None:
        if not isinstance(env.action_space, spaces.Box):
            raise ValueError(f"This explorer needs Box actions, not {env.action_space}. Use 'random' instead.")
        if unused := [name for name, value in kwargs.items() if name in _OFFLINE_ONLY or callable(value)]:
            raise ValueError(f"An explorer takes no schedules and no dataset or logging options. Remove {unused}.")
        settings: Kwargs = {"learning_rate": 5e-4, "n_steps": 5, "tau": 0.05, "reward_scale": 1} | kwargs
        super().__init__(ExplorerPolicy, seed=seed, _init_setup_model=False, **settings)
        self.learning_starts = check_count(learning_starts, "learning_starts")
        self.steps_per_update, self.exploration_noise = check_count(steps_per_update, "steps_per_update"), action_noise
        self.n_envs, self._is_single = getattr(env, "num_envs", 1), isinstance(env, gym.Env)
        self._env_observation_space, self._env_action_space = env.observation_space, env.action_space
        self._action_range = _get_finite_bounds(env.action_space)
        self._rng = np.random.default_rng(seed).spawn(1)[0]

        self.skills = None if explorer is None else find_reward(explorer).get_skills(reward_kwargs)
        input_dim = spaces.flatdim(env.observation_space) + (self.skills.size if self.skills else 0)
        self.observation_space = spaces.Box(-np.inf, np.inf, (input_dim,))
        self.action_space = spaces.Box(-1, 1, (spaces.flatdim(env.action_space),))
        self._policy_defaults = self._infer_policy_arguments() | {"skills": self.skills}
        self._setup_model()
        capacity = max(check_count(buffer_size, "buffer_size"), self.n_envs)
        buffer_args = capacity, self.observation_space, self.action_space, self.device, self.n_envs
        reward_settings: Kwargs = {"explorer": explorer, "reward_kwargs": reward_kwargs, "task_weight": task_weight}
        self.experience = _AgentBuffer(*buffer_args, n_steps=self.n_steps, gamma=self.gamma, **reward_settings)
        # This copy shares the policy's tensors, so that it can act while the policy stays in training mode.
        shared = *self.policy.parameters(), *self.policy.buffers(), *get_optimizers(self.policy)
        self._acting_policy = copy.deepcopy(self.policy, {id(part): part for part in shared}).eval()
        self.policy.add_module("reward", self.experience.reward)  # so that the engine also sets its precision
        self._skill_iterators: dict[int, Iterator[np.ndarray]] = {}
        self._steps: list[Step] = []

    def _make_inputs(self, observations: list[Tree]) -> np.ndarray:
        states = np.array([spaces.flatten(self._env_observation_space, observation) for observation in observations])
        return np.concatenate([states, self._acting_skills], axis=1, dtype=np.float32)

    def act(self, observation: Tree, episode_start: np.ndarray | bool) -> np.ndarray:
        """Return the next action of each environment."""
        if self.skills:
            for index in np.flatnonzero(episode_start).tolist():
                self._skill_iterators[index] = self.skills.iter_episode(self._rng)
        self._acting_skills = [next(self._skill_iterators[i]) if self.skills else () for i in range(self.n_envs)]
        observations = [observation if self._is_single else take_rows(observation, i) for i in range(self.n_envs)]
        self._last_inputs = self._make_inputs(observations)
        shape = self.n_envs, len(self._action_range[0])
        if self._engine is None:
            self._actions = self._rng.uniform(-1, 1, shape)
        else:
            means, _ = self._acting_policy.predict(self._last_inputs, deterministic=True)
            if np.isnan(means).any():
                self._check_weights_finite()
            self._actions = (means + self.exploration_noise * self._rng.standard_normal(shape)).clip(-1, 1)
        low, high = self._action_range
        actions = (low + (self._actions + 1) / 2 * (high - low)).clip(low, high)
        actions = actions if self._env_action_space.dtype.kind == "f" else actions.round()
        actions = actions.astype(self._env_action_space.dtype).reshape(-1, *self._env_action_space.shape)
        return actions[0] if self._is_single else actions

    def observe(self, step: Step) -> None:
        """Store a step that followed :meth:`act`, and run the updates that are due."""
        self._steps.append(step)
        if len(self._steps) < self.n_envs:
            return
        steps, self._steps = self._steps, []
        next_inputs = self._make_inputs([step.next_observation for step in steps])
        rewards = np.array([step.reward for step in steps])
        if not (np.isfinite(next_inputs).all() and np.isfinite(rewards).all()):
            raise ValueError(f"The environment returned NaN or an infinite value after {self.num_timesteps} steps.")
        dones = np.array([step.terminated or step.truncated for step in steps])
        infos = [{"TimeLimit.truncated": step.truncated and not step.terminated} for step in steps]
        self.experience.add(self._last_inputs, next_inputs, self._actions, rewards, dones, infos)
        self.num_timesteps += self.n_envs
        while self._n_updates < (self.num_timesteps - self.learning_starts) // self.steps_per_update:
            with th.enable_grad():
                self._run_update()

    def _run_update(self) -> None:
        if self._n_updates % REFIT_INTERVAL == 0:
            self.policy.fit_normalizer(self.experience)
        if self._engine is None:
            seed = int(self._rng.integers(2**31))
            settings = EngineSettings(self.batch_size, seed, self.mixed_precision, max_grad_norm=self.max_grad_norm)
            self._engine = UpdateEngine(self.policy, cast(OfflineBuffer, self.experience), settings)
            self._engine.enable_training_mode()
        self._before_update()
        batch = cast(ExplorerBatch, self._engine.get_batch(self._n_updates, []))
        minimize = functools.partial(self._engine.minimize, "explorer_loss")
        rewards = self.experience.compute_rewards(ReplayBufferSamples(**batch.raw), minimize)[:, 0]
        fields = {name: value for name, value in vars(batch).items() if name not in ("raw", "rewards")}
        self._update(self._engine, TransitionBatch(**fields, rewards=rewards))
        self._n_updates += 1
        if self._n_updates % CHECK_INTERVAL == 0:
            self._engine.check_losses_finite(self._n_updates)


def _get_finite_bounds(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """Return flat bounds. One infinite bound is replaced by a value 2 from the other, and two by -1 and 1."""
    low, high = get_bounds(space)
    low = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high - 2, -1))
    return low, np.where(np.isfinite(high), high, low + 2)
