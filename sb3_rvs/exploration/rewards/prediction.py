"""Curiosity rewards, which are based on a model's prediction error or uncertainty."""

from typing import Any, ClassVar

import torch as th
from torch import nn

from sb3_rvs.checkpoints.migrations import unpickle_reward_module
from sb3_rvs.common.checks import check_count
from sb3_rvs.exploration.rewards.base import IntrinsicReward, RunningMoments, Steps, make_reward_mlp, standardize


class Dynamics(nn.Module):
    """A forward model of ``n_targets`` values, and an inverse model."""

    __setstate__ = unpickle_reward_module

    def __init__(self, n_states: int, n_actions: int, n_targets: int, width: int) -> None:
        super().__init__()
        self.forward_model = make_reward_mlp(n_states + n_actions, width, n_targets)
        self.inverse = make_reward_mlp(2 * n_states, width, n_actions)

    def forward(self, steps: Steps, targets: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Return the loss of both models, and the forward model's error for each step."""
        errors = (self.forward_model(th.cat([steps.states, steps.actions], dim=1)) - targets).norm(dim=1)
        predicted_actions = self.inverse(th.cat([steps.states, steps.next_states], dim=1)).tanh()
        return errors.mean() + (predicted_actions - steps.actions).norm(dim=1).mean(), errors


class ForwardReward(IntrinsicReward):
    """Has forward models that predict the next state or its features.

    :param n_features: They predict this many random Fourier features of it or, with None, the state itself. That is
        easy to predict even in unvisited states, so the agent would only seek out collisions.
    """

    paper_settings: ClassVar = IntrinsicReward.paper_settings | {"n_features": None}

    def __init__(self, n_states: int, n_actions: int, n_features: int | None = 32, **kwargs: Any) -> None:
        super().__init__(n_states, n_actions, **kwargs)
        self.n_targets, self.projection = n_states, None
        if n_features is not None:
            self.n_targets = check_count(n_features, "n_features")
            self.projection = nn.Linear(n_states, self.n_targets).requires_grad_(False)
            self.projection.weight.normal_(std=n_states**-0.5)
            self.projection.bias.uniform_(0, 2 * th.pi)

    def _compute_targets(self, steps: Steps) -> th.Tensor:
        return steps.next_states if self.projection is None else self.projection(steps.next_states).sin()


class ICM(ForwardReward):
    """Intrinsic curiosity (Pathak et al., 2017): log(1 + a forward model's error)."""

    def __init__(self, n_states: int, n_actions: int, **kwargs: Any) -> None:
        super().__init__(n_states, n_actions, **kwargs)
        self.dynamics = Dynamics(n_states, n_actions, self.n_targets, self.width)

    def compute(self, steps: Steps) -> tuple[th.Tensor, th.Tensor]:
        loss, errors = self.dynamics(steps, self._compute_targets(steps))
        return loss, errors.log1p()


class Disagreement(ForwardReward):
    """The variance across ``n_models`` forward models (Pathak et al., 2019)."""

    def __init__(self, n_states: int, n_actions: int, n_models: int = 5, **kwargs: Any) -> None:
        super().__init__(n_states, n_actions, **kwargs)
        widths, count = (n_states + n_actions, self.width, self.n_targets), check_count(n_models, "n_models", minimum=2)
        self.models = nn.ModuleList(make_reward_mlp(*widths, default_init=True) for _ in range(count))

    def compute(self, steps: Steps) -> tuple[th.Tensor, th.Tensor]:
        inputs = th.cat([steps.states, steps.actions], dim=1)
        predictions = th.stack([model(inputs) for model in self.models])
        variances = (predictions - predictions.mean(dim=0)).square().sum(dim=0) / (len(predictions) - 1)
        return (predictions - self._compute_targets(steps)).norm(dim=2).mean(), variances.mean(dim=1)


class RND(IntrinsicReward):
    """Random network distillation (Burda et al., 2019): the error in imitating a fixed random network."""

    def __init__(self, n_states: int, n_actions: int, **kwargs: Any) -> None:
        super().__init__(n_states, n_actions, **kwargs)
        widths = self.width, self.width, -(-self.width // 2)
        self.predictor = make_reward_mlp(n_states, *widths)
        self.target = make_reward_mlp(n_states, *widths).requires_grad_(False)
        self.error_moments = RunningMoments()

    def compute(self, steps: Steps) -> tuple[th.Tensor, th.Tensor]:
        states = standardize(steps.states, epsilon=1e-5).clamp_(-5, 5)
        errors = (self.predictor(states) - self.target(states)).square().mean(dim=1)
        self.error_moments.update(errors)
        return errors.mean(), errors / (self.error_moments.variance.sqrt() + 1e-8)
