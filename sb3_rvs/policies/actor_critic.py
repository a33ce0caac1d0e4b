"""The policy of the value-based learners: critics, an actor, and their target networks."""

from functools import partial
from typing import Literal, Unpack

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule

from sb3_rvs.common.trees import Tree
from sb3_rvs.networks.actors import Actor, GaussianActor, SquashedActor
from sb3_rvs.networks.numpy_inference import apply_module, is_unmodified, unnormalize
from sb3_rvs.policies.q_function import QPolicy, QPolicyKwargs, make_target_network

_ACTORS: dict[str, type[Actor]] = {"deterministic": Actor, "gaussian": GaussianActor, "squashed": SquashedActor}


class ActorCriticPolicy(QPolicy):
    """Serves as ``"MlpPolicy"``, ``"CnnPolicy"`` and ``"MultiInputPolicy"`` of the value-based learners.

    :param actor: Set by the algorithm, like ``actor_target`` and ``value``, which add those networks.
    :param kwargs: See :class:`QPolicy`.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        *,
        actor: Literal["deterministic", "gaussian", "squashed"] = "deterministic",
        actor_target: bool = False,
        value: bool = False,
        **kwargs: Unpack[QPolicyKwargs],
    ) -> None:
        self._actor_class, self._has_actor_target, self._has_value = _ACTORS[actor], actor_target, value
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)

    def _build(self, learning_rate: float) -> None:
        self.actor = self._make_actor(self._actor_class)
        self.actor_target = make_target_network(self.actor) if self._has_actor_target else None
        self.value = self.make_mlp(self.n_features, self.net_arch["qf"], 1, is_critic=True) if self._has_value else None
        self._add_parameters()
        actor_parameters = dict.fromkeys(self.actor.parameters())
        others = [p for p in self.parameters() if p.requires_grad and p not in actor_parameters]
        self.actor_optimizer = self._make_optimizer([{"params": list(actor_parameters)}], learning_rate)
        self.optimizer = self._make_optimizer([{"params": others}], learning_rate)

    def _make_actor[A: Actor](self, actor_class: type[A]) -> A:
        output_dim = actor_class.outputs_per_action * self.action_dim
        return actor_class(self.make_mlp(self.n_features, self.net_arch["pi"], output_dim), self.action_dim)

    def _add_parameters(self) -> None:
        """Add a subclass's weights. Those under ``self.actor`` learn by the actor's loss, others by the critics'."""

    def forward(self, observations: Tree, deterministic: bool = False) -> th.Tensor:
        """Return flat actions, in the environment's units, for a batch of raw observations."""
        features = self.encode_observations(observations)
        if deterministic:
            return self.action_scale.unnormalize(self.actor(features))
        return self.action_scale.unnormalize(self.actor.sample(features, partial(th.randn, device=features.device)))

    def _predict_arrays(self, batch: Tree, deterministic: bool) -> th.Tensor | np.ndarray:
        actor = self.actor
        is_mean = is_unmodified(actor, self._actor_class) and (deterministic or type(actor) is Actor)
        if not is_mean or (features := self._encode_numpy(batch)) is None:
            return super()._predict_arrays(batch, deterministic)
        return unnormalize(self.action_scale, np.tanh(apply_module(actor.network, features)[:, : self.action_dim]))
