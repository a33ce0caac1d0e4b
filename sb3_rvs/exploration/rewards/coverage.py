"""State-coverage rewards, which are based on nearest-neighbor distances."""

import copy
from typing import Any, ClassVar

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_rvs.common.checks import check_count
from sb3_rvs.exploration.rewards.base import IntrinsicReward, Steps, make_reward_mlp
from sb3_rvs.exploration.rewards.prediction import Dynamics
from sb3_rvs.training.optimization import polyak_update

TEMPERATURE, POLYAK_TAU, SINKHORN_ITERATIONS = 0.1, 0.05, 3


@th.no_grad()
def find_nearest_distances(points: th.Tensor, others: th.Tensor, count: int) -> th.Tensor:
    """Return each point's distances to its ``count`` nearest ``others``, in ascending order."""
    center = others.mean(dim=0)  # Centering avoids catastrophic cancellation in the products below.
    points, others = points - center, others - center
    squares = th.addmm(others.square().sum(dim=1), points, others.T, alpha=-2)
    nearest = squares.topk(min(count, len(others)), dim=1, largest=False).values
    return (nearest + points.square().sum(dim=1, keepdim=True)).clamp_(min=0).sqrt_()


class CoverageReward(IntrinsicReward):
    """Measures distances between learned features of states.

    :param with_states: Append the states to the features. Learned features soon discard what their loss does not
        need, such as the position of a body that is steered by its velocity.
    """

    paper_settings: ClassVar = IntrinsicReward.paper_settings | {"with_states": False}

    def __init__(self, n_states: int, n_actions: int, with_states: bool = True, **kwargs: Any) -> None:
        super().__init__(n_states, n_actions, **kwargs)
        self.with_states = with_states

    def _make_points(self, features: th.Tensor, states: th.Tensor) -> th.Tensor:
        return th.cat([features, states], dim=1) if self.with_states else features


class APT(CoverageReward):
    """Active pre-training (Liu and Abbeel, 2021): log(1 + the mean distance to the nearest states of the batch).

    :param n_features: The size of the space that distances are measured in, which is trained with ICM's loss.
    :param n_neighbors: The number of nearest neighbors, including the state itself.
    """

    paper_settings: ClassVar = CoverageReward.paper_settings | {"n_features": 512}

    def __init__(
        self, n_states: int, n_actions: int, n_features: int = 32, n_neighbors: int = 12, **kwargs: Any
    ) -> None:
        super().__init__(n_states, n_actions, **kwargs)
        self.n_neighbors = check_count(n_neighbors, "n_neighbors", minimum=2)
        self.encoder = nn.Sequential(make_reward_mlp(n_states, n_features), nn.LayerNorm(n_features), nn.Tanh())
        self.dynamics = Dynamics(n_features, n_actions, n_features, self.width)

    def compute(self, steps: Steps) -> tuple[th.Tensor, th.Tensor]:
        features, next_features = self.encoder(th.stack([steps.states, steps.next_states]))
        loss, _ = self.dynamics(steps._replace(states=features, next_states=next_features), next_features)
        points = self._make_points(features, steps.states)
        return loss, find_nearest_distances(points, points, self.n_neighbors).mean(dim=1).log1p()


class Proto(CoverageReward):
    """Prototypical representations (Yarats et al., 2021): the distance to a queue of recent, diverse states.

    :param n_features: The size of the space that distances are measured in.
    :param n_prototypes: The number of prototypes. Each adds one state per batch to the queue.
    :param queue_batches: The queue holds the selected states of this many batches.
    :param n_neighbors: The reward is the distance to the last of this many nearest entries.
    """

    paper_settings: ClassVar = CoverageReward.paper_settings | {"width": 512, "n_features": 128, "n_prototypes": 512}
    queue: th.Tensor

    def __init__(
        self,
        n_states: int,
        n_actions: int,
        n_features: int = 32,
        n_prototypes: int = 128,
        queue_batches: int = 4,
        n_neighbors: int = 3,
        **kwargs: Any,
    ) -> None:
        super().__init__(n_states, n_actions, **kwargs)
        self.n_neighbors, self.n_batches = check_count(n_neighbors, "n_neighbors"), 0
        self.encoder = make_reward_mlp(n_states, n_features)
        self.projector = make_reward_mlp(n_features, self.width, n_features)
        self.target_encoder = copy.deepcopy(self.encoder).requires_grad_(False)
        self.prototypes = nn.Parameter(nn.init.orthogonal_(th.empty(n_prototypes, n_features)))
        size = n_features + self.with_states * n_states
        self.register_buffer("queue", th.zeros(check_count(queue_batches, "queue_batches"), n_prototypes, size))

    def compute(self, steps: Steps) -> tuple[th.Tensor, th.Tensor]:
        with th.no_grad():
            polyak_update(self.target_encoder, self.encoder, POLYAK_TAU)
            self.prototypes.copy_(F.normalize(self.prototypes))
            target_scores = F.normalize(self.target_encoder(steps.next_states)) @ self.prototypes.T
            targets = _compute_sinkhorn_assignments(target_scores / TEMPERATURE)
            features = F.normalize(self.encoder(steps.next_states))
            points = self._make_points(features, steps.next_states)
            indices = th.multinomial((self.prototypes @ features.T).softmax(dim=1), 1, replacement=True)[:, 0]
            self.queue[self.n_batches % len(self.queue)] = points[indices]
            self.n_batches += 1
        scores = F.normalize(self.projector(self.encoder(steps.states))) @ self.prototypes.T
        distances = find_nearest_distances(points, self.queue.flatten(end_dim=1), self.n_neighbors)
        return F.cross_entropy(scores / TEMPERATURE, targets), distances[:, -1]


def _compute_sinkhorn_assignments(scores: th.Tensor) -> th.Tensor:
    """Return each sample's soft assignment to the prototypes, such that all prototypes are used about equally."""
    assignments = (scores - scores.max()).exp()
    for _ in range(SINKHORN_ITERATIONS):
        assignments /= assignments.sum(dim=0, keepdim=True)
        assignments /= assignments.sum(dim=1, keepdim=True)
    return assignments
