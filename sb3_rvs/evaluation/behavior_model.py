"""A model of the logging policy, which finds the actions that it would practically never have taken."""

import copy

import numpy as np
import torch as th
from gymnasium import spaces
from torch.nn import functional as F

from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.evaluation.vectors import Vectorizer
from sb3_rvs.networks.mlp import make_mlp

NET_ARCH, BATCH_SIZE, LEARNING_RATE, MAX_STEPS = (64, 64), 128, 1e-2, 30_000
# There is one update per this many logged steps, within these limits. The best of several checkpoints is kept.
STEPS_PER_UPDATE, MIN_UPDATES, MAX_UPDATES, CHECKPOINT_INTERVAL = 8, 25, 500, 25
VALIDATION_FRACTION, MAX_VALIDATION_STEPS = 0.2, 1024
# A discrete value needs this multiple of the uniform probability.
MIN_RELATIVE_PROBABILITY = 0.03
# A continuous action may be this multiple of this quantile of the held-out residuals' Mahalanobis distances away.
DISTANCE_FACTOR, DISTANCE_QUANTILE = 1.5, 0.99
# The lowest spread of the residuals in any direction, in standard deviations of the actions.
MIN_RESIDUAL_STD = 0.02


class BehaviorModel:
    """Predicts the logged actions. Unlike a neighbor search, it learns which observation columns determine them."""

    def __init__(self, data: OfflineDataset, encode_observations: Vectorizer, encode_actions: Vectorizer) -> None:
        steps = np.random.default_rng(0).permutation(data.n_transitions)[:MAX_STEPS]
        columns = data.actions.reshape(data.n_transitions, -1).T
        #: The logged values of each discrete dimension. It is empty for continuous actions.
        self._values = [] if isinstance(data.action_space, spaces.Box) else [np.unique(x) for x in columns]
        self._encode_actions = encode_actions
        inputs = encode_observations(data.observations, steps + data.step_episodes[steps])
        targets = self._encode_targets(data.actions[steps])
        count = int(np.clip(VALIDATION_FRACTION * len(steps), 1, MAX_VALIDATION_STEPS))
        with th.random.fork_rng(devices=[]), th.enable_grad():
            th.default_generator.manual_seed(0)
            self._network = make_mlp(inputs.shape[1], NET_ARCH, sum(map(len, self._values)) or targets.shape[1])
            self._train(inputs, targets, count)
        if not self._values:
            residuals = targets[:count] - self._network(inputs[:count]).detach()
            covariance = residuals.T @ residuals / count + MIN_RESIDUAL_STD**2 * th.eye(residuals.shape[1])
            self._whitening = th.linalg.cholesky(covariance.double()).inverse().T.float()
            distances = (residuals @ self._whitening).norm(dim=1)
            self._limit = DISTANCE_FACTOR * distances.quantile(DISTANCE_QUANTILE).clamp(min=2)

    def _encode_targets(self, actions: np.ndarray) -> th.Tensor:
        """Return standardized continuous actions, or the index of each discrete value, which is -1 if never logged."""
        if not self._values:
            return self._encode_actions(actions)
        pairs = zip(actions.reshape(len(actions), -1).T, self._values, strict=True)
        indices = [np.where(np.isin(column, values), values.searchsorted(column), -1) for column, values in pairs]
        return th.from_numpy(np.stack(indices, axis=1))

    def _compute_losses(self, inputs: th.Tensor, targets: th.Tensor) -> th.Tensor:
        """Return the absolute error or the negative log probability of each row and action dimension."""
        outputs = self._network(inputs)
        if not self._values:
            return (outputs - targets).abs()
        pairs = zip(outputs.split([len(values) for values in self._values], dim=1), targets.clamp(min=0).T, strict=True)
        return th.stack([F.cross_entropy(logits, labels, reduction="none") for logits, labels in pairs], dim=1)

    def _train(self, inputs: th.Tensor, targets: th.Tensor, validation_count: int) -> None:
        update_count = int(np.clip(len(inputs) // STEPS_PER_UPDATE, MIN_UPDATES, MAX_UPDATES))
        optimizer, best_loss, best_network = (
            th.optim.Adam(self._network.parameters(), fused=True),
            np.inf,
            self._network,
        )
        batches = th.randint(min(validation_count, len(inputs) - 1), len(inputs), (update_count, BATCH_SIZE))
        for update, batch in enumerate(batches):
            if update % CHECKPOINT_INTERVAL == 0 or update == update_count - 1:
                loss = self._compute_losses(inputs[:validation_count], targets[:validation_count]).mean().item()
                if loss < best_loss:
                    best_loss, best_network = loss, copy.deepcopy(self._network)
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - update / update_count)
            optimizer.zero_grad()
            self._compute_losses(inputs[batch], targets[batch]).mean().backward()
            optimizer.step()
        self._network = best_network

    @th.no_grad()
    def find_supported(self, inputs: th.Tensor, actions: np.ndarray) -> np.ndarray:
        """Return whether the logging policy could have taken each of ``actions`` at the encoded ``inputs``."""
        targets = self._encode_targets(actions)
        if not self._values:
            return (((targets - self._network(inputs)) @ self._whitening).norm(dim=1) <= self._limit).numpy()
        limits = th.tensor([len(values) / MIN_RELATIVE_PROBABILITY for values in self._values]).log()
        return ((self._compute_losses(inputs, targets) <= limits) & (targets >= 0)).all(dim=1).numpy()
