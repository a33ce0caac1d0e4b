"""Behavior cloning, plain and filtered by return."""

from typing import Unpack

import numpy as np

from sb3_rvs.buffers.batches import CloningBatch, Loss
from sb3_rvs.common.types import DatasetSource, EnvSource
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.policies.cloning import CloningPolicy
from sb3_rvs.training.algorithm import OfflineAlgorithm, OfflineKwargs
from sb3_rvs.training.model import make_policy_aliases


class BC(OfflineAlgorithm[CloningBatch]):
    """Maximizes the likelihood of the logged actions. It needs no rewards, unless it filters.

    :param top_fraction: Learn only from this fraction of the episodes, those with the highest returns.
    :param kwargs: See :class:`OfflineAlgorithm`.
    """

    saved_as = "BC"
    policy: CloningPolicy
    policy_aliases = make_policy_aliases(CloningPolicy)
    search_space = OfflineAlgorithm.search_space | {"dropout": [0.0, 0.1, 0.2], "top_fraction": [0.1, 0.25, 0.5, 1.0]}
    _buffer_settings = (*OfflineAlgorithm._buffer_settings, "top_fraction")

    def __init__(
        self,
        policy: str | type[CloningPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        top_fraction: float = 1.0,
        **kwargs: Unpack[OfflineKwargs],
    ) -> None:
        self.top_fraction = top_fraction
        super().__init__(policy, env, dataset, **kwargs)

    def _loss(self, batch: CloningBatch) -> Loss:
        return self.policy.compute_loss(batch)

    def _filter_episodes(self, dataset: OfflineDataset) -> OfflineDataset:
        return dataset if self.top_fraction == 1 else dataset.select(np.sort(dataset.best_episodes(self.top_fraction)))
