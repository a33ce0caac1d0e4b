"""Skill-discovery rewards, which make the skills visit different states."""

import math
from typing import Any

import torch as th
from torch.nn import functional as F

from sb3_rvs.common.checks import check_count
from sb3_rvs.exploration.rewards.base import IntrinsicReward, RunningMoments, Steps, make_reward_mlp
from sb3_rvs.exploration.rewards.coverage import find_nearest_distances
from sb3_rvs.exploration.skills import Skills
from sb3_rvs.policies.encoding import make_optimizer

VAE_WIDTH, VAE_LATENTS = 150, 128


class SkillReward(IntrinsicReward):
    """Has a discriminator that predicts the skill from a state."""

    skills: Skills

    def __init__(self, n_states: int, n_actions: int, **kwargs: Any) -> None:
        super().__init__(n_states, n_actions, **kwargs)
        self.discriminator = make_reward_mlp(n_states, self.width, self.width, self.skills.size)

    def _compute_skill_nll(self, states: th.Tensor, skills: th.Tensor) -> th.Tensor:
        """Return -log q(skill | state)."""
        return F.cross_entropy(self.discriminator(states), skills, reduction="none")


class DIAYN(SkillReward):
    """Diversity is all you need (Eysenbach et al., 2019): how well the next state identifies the skill."""

    skills = Skills(16, period=50)

    def compute(self, steps: Steps) -> tuple[th.Tensor, th.Tensor]:
        skill_nll = self._compute_skill_nll(steps.next_states, steps.skills)
        return skill_nll.mean(), math.log(self.skills.size) - skill_nll


class SMM(SkillReward):
    """State marginal matching (Lee et al., 2019): a VAE's reconstruction error of the state and skill.

    :param reward_confusion: Add -log q(skill | state), as ExORL's code does. Otherwise subtract it.
    :param vae_learning_rate: Learning rate of the VAE. ``learning_rate`` is that of the discriminator.
    """

    skills = Skills(4)
    paper_settings = IntrinsicReward.paper_settings | {"learning_rate": 1e-3}

    def __init__(
        self,
        n_states: int,
        n_actions: int,
        reward_confusion: bool = True,
        vae_learning_rate: float = 1e-2,
        **kwargs: Any,
    ) -> None:
        super().__init__(n_states, n_actions, **kwargs)
        self.reward_confusion, self.vae_learning_rate = reward_confusion, vae_learning_rate
        self.encoder = make_reward_mlp(n_states + self.skills.size, VAE_WIDTH, VAE_WIDTH, 2 * VAE_LATENTS)
        self.decoder = make_reward_mlp(VAE_LATENTS, VAE_WIDTH, VAE_WIDTH, n_states + self.skills.size)

    def compute(self, steps: Steps) -> tuple[th.Tensor, th.Tensor]:
        inputs = th.cat([steps.states, steps.skills], dim=1)
        mean, log_variance = self.encoder(inputs).chunk(2, dim=1)
        std = (log_variance.clamp(max=20) / 2).exp()
        squared_errors = (self.decoder(mean + std * th.randn_like(std)) - inputs).square()
        divergence = (mean.square() + std.square() - log_variance - 1).sum(dim=1).mean() / 2
        skill_nll = self._compute_skill_nll(steps.states, steps.skills)
        skill_bonus = skill_nll if self.reward_confusion else -skill_nll
        rewards = squared_errors.sum(dim=1) + math.log(self.skills.size) + skill_bonus
        return divergence / 2 + squared_errors.mean() + skill_nll.mean(), rewards

    def make_optimizer(self) -> th.optim.Optimizer:
        optimizer = make_optimizer(self.discriminator.parameters(), self.learning_rate)
        vae = [*self.encoder.parameters(), *self.decoder.parameters()]
        optimizer.add_param_group({"params": vae, "lr": self.vae_learning_rate})
        return optimizer


class APS(SkillReward):
    """Active pre-training with successor features (Liu and Abbeel, 2021): similarity to the skill, plus APT's bonus.

    :param n_neighbors: The number of nearest neighbors, including the state itself.
    """

    skills = Skills(10, period=5, one_hot=False)

    def __init__(self, n_states: int, n_actions: int, n_neighbors: int = 12, **kwargs: Any) -> None:
        super().__init__(n_states, n_actions, **kwargs)
        self.n_neighbors = check_count(n_neighbors, "n_neighbors", minimum=2)
        self.distance_moments = RunningMoments()

    def compute(self, steps: Steps) -> tuple[th.Tensor, th.Tensor]:
        features = self.discriminator(steps.next_states)
        similarity = (F.normalize(features) * steps.skills).sum(dim=1)
        distances = find_nearest_distances(features, features, self.n_neighbors)
        self.distance_moments.update(distances.flatten())
        relative = distances / self.distance_moments.mean.clamp(min=1e-12)
        return -similarity.mean(), similarity + (relative - 1e-4).clamp(min=0).mean(dim=1).log1p()
