"""The base class of the intrinsic rewards, and their shared helpers."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch as th
from torch import nn

from sb3_rvs.checkpoints.migrations import unpickle_reward_module
from sb3_rvs.common.checks import check_count
from sb3_rvs.common.types import Kwargs
from sb3_rvs.exploration.skills import Skills
from sb3_rvs.networks.encoder import CLIP
from sb3_rvs.networks.mlp import MLP, init_orthogonal, make_mlp
from sb3_rvs.policies.encoding import make_optimizer


class Steps(NamedTuple):
    """A batch of vectors. Actions lie in [-1, 1], and ``skills`` has no columns for an explorer without any."""

    states: th.Tensor
    actions: th.Tensor
    next_states: th.Tensor
    skills: th.Tensor


class RunningMoments(nn.Module):
    """The mean and variance of all rows so far."""

    mean: th.Tensor
    variance: th.Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count = 1e-4
        self.register_buffer("mean", th.zeros(shape))
        self.register_buffer("variance", th.ones(shape))

    @th.no_grad()
    def update(self, rows: th.Tensor) -> None:
        self.count += len(rows)
        weight, mean = len(rows) / self.count, rows.mean(dim=0)
        variance = (rows - mean).square().mean(dim=0) + (1 - weight) * (mean - self.mean).square()
        self.variance.lerp_(variance, weight)
        self.mean.lerp_(mean, weight)


class IntrinsicReward(nn.Module, ABC):
    """Learns from batches of steps, and returns an intrinsic reward for each. Subclass it to define your own.

    :param n_states: The size of an observation, without its skill.
    :param n_actions: The size of an action.
    :param width: The width of the hidden layers.
    :param learning_rate: Learning rate of the module's Adam optimizer.
    :param normalize: Standardize the states by running statistics, and each batch's rewards.
    :param skills: Replaces the class's default skills.
    """

    skills: Skills | None = None
    #: The hyperparameters of ExORL's module.
    paper_settings: ClassVar[Kwargs] = {"width": 1024, "learning_rate": 1e-4, "normalize": False}
    __setstate__ = unpickle_reward_module

    def __init__(
        self,
        n_states: int,
        n_actions: int,
        width: int = 256,
        learning_rate: float = 3e-4,
        normalize: bool = True,
        skills: Skills | None = None,
    ) -> None:
        super().__init__()
        self.width, self.learning_rate, self.normalize = check_count(width, "width"), learning_rate, normalize
        self.skills = skills or self.skills
        self.state_moments = RunningMoments(n_states)

    @classmethod
    def get_skills(cls, settings: Kwargs | None) -> Skills | None:
        """Return the skills of a module with these arguments."""
        return (settings or {}).get("skills") or cls.skills

    @abstractmethod
    def compute(self, steps: Steps) -> tuple[th.Tensor, th.Tensor]:
        """Return the loss to train this module on, and one reward per step."""

    def forward(self, steps: Steps) -> tuple[th.Tensor, th.Tensor]:
        """Apply :meth:`compute` with normalization. The rewards carry no gradient."""
        if not self.normalize:
            loss, rewards = self.compute(steps)
            return loss, rewards.detach()
        self.state_moments.update(steps.states)
        mean, scale = self.state_moments.mean, (self.state_moments.variance + 1e-12).rsqrt()
        states = ((steps.states - mean) * scale).clamp_(-CLIP, CLIP)
        next_states = ((steps.next_states - mean) * scale).clamp_(-CLIP, CLIP)
        loss, rewards = self.compute(steps._replace(states=states, next_states=next_states))
        return loss, standardize(rewards.detach())

    def make_optimizer(self) -> th.optim.Optimizer:
        return make_optimizer([p for p in self.parameters() if p.requires_grad], self.learning_rate)


def standardize(rows: th.Tensor, epsilon: float = 1e-20) -> th.Tensor:
    """Give each column of a batch mean 0 and variance 1."""
    centered = rows - rows.mean(dim=0)
    return centered * (centered.square().mean(dim=0) + epsilon).rsqrt()


def make_reward_mlp(input_dim: int, *widths: int, default_init: bool = False) -> MLP:
    """Return linear layers of these widths with ReLU between them, and orthogonal weights."""
    network = make_mlp(input_dim, widths[:-1], widths[-1])
    network.autocast_layers = slice(1, None)  # includes the output layer, which can also be wide
    for layer in () if default_init else network:
        if isinstance(layer, nn.Linear):
            init_orthogonal(layer, gain=1)
    return network
