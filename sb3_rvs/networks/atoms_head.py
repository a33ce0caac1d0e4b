"""The atoms decoder: several action chunks with a confidence each, trained by a winner-take-all loss."""

import math
from abc import ABC, abstractmethod
from typing import Literal

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_rvs.buffers.batches import Loss
from sb3_rvs.common.checks import check_count, check_range
from sb3_rvs.networks.mlp import init_orthogonal

# Atoms within this relative distance are duplicates.
DUPLICATE_RADIUS = 0.5
EPSILON = 1e-6


class ChunkDecoder(nn.Module, ABC):
    """Maps features to candidate chunks. Each chunk is one flat row of ``horizon * action_dim`` standardized values."""

    @abstractmethod
    def forward(self, features: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Return chunks of shape (B, candidate, chunk_size), and probabilities of shape (B, candidate)."""

    @abstractmethod
    def compute_loss(self, features: th.Tensor, targets: th.Tensor, weights: th.Tensor) -> Loss:
        """Return the loss for the ``targets`` and ``weights`` of a :class:`ChunkBatch`."""

    def sample(self, features: th.Tensor) -> th.Tensor:
        """Return a random chunk for each row: by default a candidate, in proportion to its probability."""
        chunks, probabilities = self(features)
        return select_candidates(chunks, probabilities.multinomial(1)[:, 0])


def select_candidates(chunks: th.Tensor, indices: th.Tensor) -> th.Tensor:
    """Return ``chunks[row, indices[row]]`` for each row."""
    return chunks.gather(1, indices.view(-1, *[1] * (chunks.ndim - 1)).expand(-1, 1, *chunks.shape[2:]))[:, 0]


class AtomsHead(ChunkDecoder):
    """Predicts all candidates with one linear layer. See :class:`AtomsOfBehavior` for the parameters."""

    def __init__(
        self,
        feature_dim: int,
        chunk_size: int,
        n_atoms: int,
        distance: Literal["l1", "l2"],
        relaxation: float,
        confidence_weight: float,
        merge_copies: bool,
        blend_radius: float,
    ) -> None:
        super().__init__()
        if distance not in ("l1", "l2"):
            raise ValueError(f"distance must be 'l1' or 'l2', not {distance!r}.")
        self.n_atoms, self.distance, self.merge_copies = check_count(n_atoms, "n_atoms"), distance, merge_copies
        self.relaxation = check_range(relaxation, "relaxation", 0, 0.5) if n_atoms > 1 else 0.0
        self.confidence_weight = check_range(confidence_weight, "confidence_weight", 0, math.inf)
        self.blend_radius = check_range(blend_radius, "blend_radius", 0, math.inf)
        self.linear = init_orthogonal(nn.Linear(feature_dim, self.n_atoms * (1 + chunk_size)), gain=0.2)

    def _compute_outputs(self, features: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        outputs = self.linear(features)
        return outputs[:, self.n_atoms :].unflatten(1, (self.n_atoms, -1)), outputs[:, : self.n_atoms]

    def compute_loss(self, features: th.Tensor, targets: th.Tensor, weights: th.Tensor) -> Loss:
        """Return the nearest atom's error plus the cross-entropy of the confidences on that atom's index."""
        atoms, logits = self._compute_outputs(features)
        residuals = atoms - targets[:, None]
        errors = ((residuals.abs() if self.distance == "l1" else residuals.square()) * weights[:, None]).sum(dim=2)
        winners = errors.argmin(dim=1, keepdim=True)
        chunk_loss = (errors * self.compute_atom_weights(errors.detach(), winners)).sum() / len(errors)
        confidence_loss = F.cross_entropy(logits, winners[:, 0])
        win_rates = th.zeros_like(errors).scatter_(1, winners, 1).mean(dim=0)
        metrics = {f"atom_{index}_wins": rate for index, rate in enumerate(win_rates.unbind())}
        metrics |= {"chunk_loss": chunk_loss, "confidence_loss": confidence_loss}
        return chunk_loss + self.confidence_weight * confidence_loss, metrics

    def compute_atom_weights(self, errors: th.Tensor, winners: th.Tensor) -> th.Tensor:
        """Return each atom's weight in the loss of each sample."""
        weights = th.full_like(errors, self.relaxation / max(self.n_atoms - 1, 1))
        return weights.scatter_(1, winners, 1 - self.relaxation)

    def forward(self, features: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        atoms, logits = self._compute_outputs(features)
        confidences = logits.softmax(dim=1)
        distances = compute_relative_distances(atoms, confidences)
        if self.blend_radius:
            weights = (distances <= self.blend_radius) * (confidences[:, None] + EPSILON)
            atoms = weights @ atoms / weights.sum(dim=2, keepdim=True)
        return atoms, merge_duplicate_confidences(distances, confidences) if self.merge_copies else confidences


def compute_relative_distances(atoms: th.Tensor, confidences: th.Tensor) -> th.Tensor:
    """Return the pairwise distances of the atoms, divided by their confidence-weighted mean."""
    distances = (atoms[:, :, None] - atoms[:, None]).square().sum(dim=3).sqrt()
    mean = (distances * confidences[:, None] * confidences[:, :, None]).sum(dim=(1, 2), keepdim=True)
    return distances / (mean + EPSILON)


def merge_duplicate_confidences(distances: th.Tensor, confidences: th.Tensor) -> th.Tensor:
    """Move the confidence of near-duplicate atoms to the most confident of them.

    Training assigns more atoms to a likelier mode, so each of them may win less often than a rare mode's only atom.
    """
    atom_count, row_confidences = confidences.shape[1], confidences[:, None]
    representative_indices = ((distances <= DUPLICATE_RADIUS) * row_confidences).argmax(dim=2)
    for _ in range((atom_count - 1).bit_length()):  # a representative may have a more confident duplicate itself
        representative_indices = representative_indices.gather(1, representative_indices)
    is_member = representative_indices[:, None] == th.arange(atom_count, device=confidences.device)[:, None]
    return (is_member * row_confidences).sum(dim=2)
