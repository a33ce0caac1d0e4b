"""Rollouts of a policy in learned dynamics, for logs whose next observation and reward are predictable."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn
from torch.nn import functional as F

from sb3_rvs.common.trees import Tree, iter_leaves, tree_map
from sb3_rvs.evaluation.coverage import QUERY_COUNT, Coverage
from sb3_rvs.evaluation.logged_returns import LoggedReturns, ValueFit, compute_standard_error
from sb3_rvs.networks.critics import CriticEnsemble
from sb3_rvs.networks.mlp import make_mlp
from sb3_rvs.networks.normalizer import Normalizer

MAX_OBSERVATION_DIM, MAX_ROLLOUT_STEPS = 128, 5000
# Each member runs as many episodes as fit in this many steps, within these limits.
ROLLOUT_STEP_BUDGET, MIN_ROLLOUTS, MAX_ROLLOUTS = 40_000, 64, 512
MEMBER_COUNT, NET_ARCH, BATCH_SIZE, LEARNING_RATE = 3, (64, 64), 256, 8e-3
# There is one update per this many logged steps, within these limits.
STEPS_PER_UPDATE, MIN_UPDATES, MAX_UPDATES = 20, 300, 2500
VALIDATION_FRACTION, MAX_VALIDATION_STEPS = 0.1, 4096
# The logit of termination is (output - 1) times this, so that it starts low and can change sharply.
TERMINATION_GAIN = 4.0
# Below the first error, rollouts suffice for an estimate. Above the second, the error is noise that they must sample.
ACCURATE_ERROR, STOCHASTIC_ERROR = 0.08, 0.5
# The noise of a simulated step is the residual of the nearest among this many random held-out steps.
NOISE_CANDIDATES = 256


def can_simulate(log: LoggedReturns) -> bool:
    """Return whether the observations are small vectors, from which alone the policy acts."""
    data = log.data
    parts = [part for _, part in iter_leaves(data.observation_space)]
    is_vector = all(isinstance(part, spaces.Box) and len(part.shape) <= 1 for part in parts)
    if not is_vector or sum(map(spaces.flatdim, parts)) > MAX_OBSERVATION_DIM or data.action_masks is not None:
        return False
    return 1 < log.step_count <= MAX_ROLLOUT_STEPS


class DynamicsModel:
    """An ensemble that predicts the change of the observation, the reward and termination. The constructor fits it."""

    def __init__(self, log: LoggedReturns, coverage: Coverage) -> None:
        data, self.log, self.coverage = log.data, log, coverage
        leaves = [array.reshape(len(array), -1) for _, array in iter_leaves(data.observations)]
        self._states = states = th.from_numpy(np.hstack(leaves, dtype=np.float64))
        self._bounds, self._is_integer = states.aminmax(dim=0), (states % 1 == 0).all(dim=0)
        has_successor = th.ones(data.n_transitions, dtype=th.bool)
        has_successor[data.episode_ends[data.final_observation_missing] - 1] = False
        changes, rewards = states[log.rows + 1] - states[log.rows], th.from_numpy(data.rewards.astype(float))[:, None]
        self._state_scale, self._target_scale = Normalizer(states.shape[1]), Normalizer(states.shape[1] + 1)
        self._state_scale.fit([states])
        self._target_scale.fit([changes[has_successor] if has_successor.any() else changes, rewards])
        inputs, actions = self._state_scale(states[log.rows]), coverage.encode_actions(data.actions)
        targets, terminations = self._target_scale(th.cat([changes, rewards], dim=1)), th.tensor(log.terminations)
        input_dim, output_dim = inputs.shape[1] + actions.shape[1], targets.shape[1] + 1
        members = [make_mlp(input_dim, NET_ARCH, output_dim, activation_fn=nn.SiLU) for _ in range(MEMBER_COUNT)]
        self._network = CriticEnsemble(members)

        def compute_errors(steps: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
            outputs = self._network.compute_outputs(inputs[steps], actions[steps], first_only=False)
            errors, logits = outputs[..., :-1] - targets[steps], TERMINATION_GAIN * (outputs[..., -1] - 1)
            cross_entropy = F.binary_cross_entropy_with_logits(logits, terminations[steps].float().expand_as(logits))
            return errors[..., :-1] * has_successor[steps, None], errors[..., -1], cross_entropy

        order = th.randperm(data.n_transitions)
        count = int(np.clip(VALIDATION_FRACTION * len(order), 1, MAX_VALIDATION_STEPS))
        self._train(compute_errors, order[count:])
        with th.no_grad():
            state_errors, reward_errors, _ = compute_errors(order[:count])
        varying_count = self._target_scale.std[:-1].count_nonzero().clamp(min=1)
        mean_square = max(state_errors.square().sum(dim=2).mean() / varying_count, reward_errors.square().mean())
        #: The RMSE on held-out steps, in standard deviations, of the observation's change or the reward if larger.
        self.error = float(mean_square.sqrt())
        self.is_accurate = self.error < ACCURATE_ERROR
        self._residual_inputs = th.cat([inputs[order[:count]], actions[order[:count]]], dim=1)
        self._residuals = -th.cat([state_errors, reward_errors[..., None]], dim=2)

    def _sample_noise(self, inputs: th.Tensor) -> th.Tensor:
        candidates = th.randint(len(self._residual_inputs), (NOISE_CANDIDATES,))
        nearest = candidates[th.cdist(inputs, self._residual_inputs[candidates]).argmin(dim=1)]
        return self._residuals[th.arange(MEMBER_COUNT).repeat_interleave(len(inputs) // MEMBER_COUNT), nearest]

    def _train(self, compute_errors: Callable[[th.Tensor], tuple[th.Tensor, ...]], steps: th.Tensor) -> None:
        update_count = int(np.clip(len(steps) // STEPS_PER_UPDATE, MIN_UPDATES, MAX_UPDATES))
        optimizer = th.optim.Adam(self._network.parameters(), fused=True)
        for update, batch in enumerate(steps[th.randint(len(steps), (update_count, BATCH_SIZE))]):
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - update / update_count)
            state_errors, reward_errors, cross_entropy = compute_errors(batch)
            # Contacts cause rare large changes, under which a squared error would blur the common case.
            state_loss = F.smooth_l1_loss(state_errors, th.zeros_like(state_errors), beta=0.1)
            optimizer.zero_grad()
            (state_loss + reward_errors.square().mean() + 5 * cross_entropy).backward()
            optimizer.step()

    def _to_observations(self, states: th.Tensor) -> Tree:
        """Convert flat ``states`` to the structure and the dtypes of the logged observations."""
        sizes = [array[0].size for _, array in iter_leaves(self.log.data.observations)]
        parts = (part.numpy() for part in states.split(sizes, dim=1))
        return tree_map(lambda x: next(parts).reshape(-1, *x.shape[1:]).astype(x.dtype), self.log.data.observations)

    @th.no_grad()
    def fit_value(self, act: Callable[[Tree], np.ndarray]) -> ValueFit:
        """Run ``act``, which maps a batch of observations to actions, from logged first observations."""
        log = self.log
        count = int(np.clip(ROLLOUT_STEP_BUDGET // log.step_count, MIN_ROLLOUTS, MAX_ROLLOUTS))
        first_rows = th.from_numpy(log.first_rows)[th.randperm(len(log.first_rows))[:count]]
        states = self._states[first_rows].repeat(MEMBER_COUNT, 1)
        returns, weights, history = th.zeros(len(states), dtype=th.float64), th.ones(len(states)), []
        for _ in range(log.step_count):
            actions = act(self._to_observations(states))
            history.append((states, th.tensor(actions), weights))
            inputs = th.cat([self._state_scale(states), self.coverage.encode_actions(actions)], dim=1)
            outputs = self._network.layers(inputs.unflatten(0, (MEMBER_COUNT, -1))).flatten(end_dim=1)
            noise = self._sample_noise(inputs) if self.error > STOCHASTIC_ERROR else 0
            predictions = self._target_scale.unnormalize(outputs[:, :-1] + noise)
            returns += weights * predictions[:, -1].clamp(log.data.rewards.min(), log.data.rewards.max())
            survival = th.sigmoid(TERMINATION_GAIN * (1 - outputs[:, -1])) if log.terminations.any() else 1.0
            weights = weights * log.gamma * survival
            weights = weights * (weights > 1e-6)  # denormal numbers are slow
            states = (states + predictions[:, :-1]).clamp(*self._bounds)
            states = th.where(self._is_integer, states.round(), states)
            if not weights.any():
                break
        all_states, all_actions, all_weights = map(th.cat, zip(*history, strict=True))
        sample = th.multinomial(all_weights, QUERY_COUNT, replacement=True)
        is_covered = self.coverage.find_covered_pairs(
            self._to_observations(all_states[sample]), all_actions[sample].numpy()
        )
        by_member = returns.view(MEMBER_COUNT, -1).numpy()
        standard_error = compute_standard_error(by_member.mean(axis=0) / len(first_rows))
        if self.error > STOCHASTIC_ERROR:  # All rollouts share the sampling error of the residuals' mean.
            residual_error = self.error * log.get_return_scale() / len(self._residual_inputs) ** 0.5
            standard_error = float(np.hypot(standard_error, residual_error))
        values, method = by_member.mean(axis=1), "model rollouts"
        # Errors that all members share do not show in their spread, and matter only without a second estimator.
        scale = log.get_return_scale() + abs(values.mean() - log.fit_behavior().value)
        margin = float(np.ptp(values) + 2 * self.error * scale if self.is_accurate else np.ptp(values) / 2)
        fit = ValueFit(method, float(values.mean()), standard_error, (-margin, margin))
        return replace(fit, coverage=float(is_covered.mean()), problem=log.describe_unfinished(float(weights.mean())))
