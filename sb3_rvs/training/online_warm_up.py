"""Preparing a model from ``to_sb3`` with logged data: its replay buffer and its value networks."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.logger import Logger
from torch.nn import functional as F

from sb3_rvs.buffers.transition import TransitionBuffer
from sb3_rvs.common.trees import take_rows, tree_map
from sb3_rvs.data.dataset import OfflineDataset

BLOCK_ROWS = 1024
# The target networks are replaced after each block of this many updates, which propagates values by one step.
TARGET_UPDATE_INTERVAL = 20
# The state values of on-policy algorithms are fitted to returns of this many steps.
VALUE_STEPS, VALUE_BATCH_SIZE, VALUE_LEARNING_RATE = 10, 256, 1e-3


def compute_value_scale(data: OfflineDataset, gamma: float) -> tuple[float, float]:
    """Return the mean discounted return of ``data``, and the spread that it would have with independent rewards."""
    mean_length = data.n_transitions / max(data.terminations.sum(), 1)
    horizon = min(mean_length, data.horizon if gamma == 1 else 1 / (1 - gamma))
    mean_square = float(np.square(data.rewards, dtype=np.float64).mean())
    mean_return = TransitionBuffer(data, "cpu", gamma=gamma).reference_returns["data_return"]
    return mean_return, (mean_square * horizon) ** 0.5 or 1.0


def fill_replay_buffer(model: Any, data: OfflineDataset) -> None:
    """Add the latest steps that fit. Each of the model's environments gets a contiguous segment of them."""
    logged, buffer = TransitionBuffer(data, "cpu", gamma=model.gamma), model.replay_buffer
    row_count = min(data.n_transitions // buffer.n_envs, buffer.buffer_size)
    steps = data.n_transitions + th.arange(-row_count * buffer.n_envs, 0).view(buffer.n_envs, row_count).T
    # A segment ends with a truncation, so that no n-step window extends into new data.
    ends = np.diff(data.step_episodes[steps], axis=0, append=-1) != 0
    ends |= data.terminations[steps]
    buffer.is_online = False
    for start in range(0, row_count, BLOCK_ROWS):
        block = steps[start : start + BLOCK_ROWS]
        samples = logged.get_windows(block.flatten())._asdict()
        samples = tree_map(lambda x, shape=block.shape: x.unflatten(0, shape).numpy(), samples)
        if model.policy.squash_output:
            samples["actions"] = model.policy.scale_action(samples["actions"]).clip(-1, 1)
        for index, dones in enumerate(ends[start : start + BLOCK_ROWS]):
            row = take_rows(samples, index)
            infos = [{"TimeLimit.truncated": flag} for flag in dones & (row["dones"][:, 0] == 0)]
            observations, next_observations = row["observations"], row["next_observations"]
            buffer.add(observations, next_observations, row["actions"], row["rewards"][:, 0], dones, infos)
    buffer.is_online = True


@th.enable_grad()
def warm_up_q_networks(model: Any, update_count: int) -> None:
    """Fit Q of the offline policy to the replay buffer, with the model's own ``train`` and a radius of 0."""
    networks = dict(model.policy.named_children())
    name = next(name for name in ("critic", "q_net", "quantile_net") if name in networks)
    trust_region, actor = model.policy.reference.trust_region, networks.get("actor", th.nn.Module())
    model._logger = Logger(None, [])  # learn replaces it
    trust_region.is_frozen = True
    actor.requires_grad_(False)
    for start in range(0, update_count, TARGET_UPDATE_INTERVAL):
        model.train(min(TARGET_UPDATE_INTERVAL, update_count - start), model.batch_size)
        networks[f"{name}_target"].load_state_dict(networks[name].state_dict())
    actor.requires_grad_(True)
    trust_region.is_frozen, model._n_updates = False, 0


@th.enable_grad()
def warm_up_value_network(model: Any, data: OfflineDataset, update_count: int) -> None:
    """Fit the V of an on-policy algorithm to the logged returns."""
    buffer, network = TransitionBuffer(data, model.device, VALUE_STEPS, model.gamma), model.policy.value_net
    optimizer = th.optim.Adam(network.parameters(), VALUE_LEARNING_RATE)
    for _ in range(update_count):
        batch = buffer.sample(VALUE_BATCH_SIZE)
        with th.no_grad():
            targets = batch.rewards + batch.discounts * (1 - batch.dones) * network(batch.next_observations)
        F.mse_loss(network(batch.observations), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
