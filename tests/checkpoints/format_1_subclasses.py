"""User classes that the zips in fixtures/format-1/subclasses were saved with."""

import torch as th
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_rvs import TD3BC
from sb3_rvs.policies.actor_critic import ActorCriticPolicy


class ScaledExtractor(FlattenExtractor):
    def __init__(self, space, normalize):
        super().__init__(space)
        self.factor = 0.1 if normalize == "tenth" else 1

    def forward(self, observations):
        return self.factor * observations


class ExtendedPolicy(ActorCriticPolicy):
    def _add_parameters(self):
        self.extra = th.nn.Linear(3, 1)


class WithExpectile(TD3BC):
    def __init__(self, *args, expectile=0.5, **kwargs):
        self.expectile = expectile
        super().__init__(*args, **kwargs)


class WithTanh(TD3BC):
    def _policy_arguments(self):
        return super()._policy_arguments() | {"activation_fn": th.nn.Tanh}
