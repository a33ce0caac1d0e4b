"""``mix``, which samples episodes from several datasets in given proportions."""

from collections.abc import Sequence

import numpy as np

from sb3_rvs.common.checks import check_count
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.loading import load_dataset


def mix(
    datasets: Sequence[object], shares: Sequence[float], n_episodes: int | None = None, seed: int | None = 0
) -> OfflineDataset:
    """Sample whole episodes without replacement, and concatenate them in the order of ``datasets``.

    :param datasets: Sources for :func:`load_dataset`. If a sampled one has no rewards, the result has none.
    :param shares: The fraction of the episodes that comes from each dataset. The values are normalized to sum to 1.
    :param n_episodes: The total number of episodes. The default is the largest number that ``shares`` allows.
    :param seed: The seed for sampling.
    """
    if isinstance(datasets, str) or not isinstance(datasets, Sequence) or not datasets:
        raise ValueError(f"datasets must be a list of one or more datasets, not {datasets!r:.80}.")
    weights = np.asarray(shares)
    if weights.dtype.kind not in "iuf" or weights.shape != (len(datasets),):
        raise ValueError(f"shares must contain one number for each of the {len(datasets)} datasets, not {shares!r}.")
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise ValueError(f"shares must be finite, non-negative and not all zero, but are {shares!r}.")
    weights = weights / weights.sum(dtype=np.float64)
    loaded = [load_dataset(source) for source in datasets]
    sizes = np.array([len(dataset) for dataset in loaded])
    max_count = int(np.round(sizes[weights > 0] / weights[weights > 0], 6).min())
    total = max_count if n_episodes is None else check_count(n_episodes, "n_episodes")
    remainders, counts = np.modf(np.round(total * weights, 6))
    counts[np.argsort(-remainders, kind="stable")[: total - int(counts.sum())]] += 1  # The largest remainder method.
    if (counts > sizes).any():
        index = np.argmax(counts - sizes)
        raise ValueError(
            f"{n_episodes} episodes with these shares need {counts[index]:.0f} from dataset {index}, which has "
            f"{sizes[index]}. Lower its entry in shares, or n_episodes to {max_count}."
        )
    rng = np.random.default_rng(seed)
    parts = [data.select(rng.permutation(len(data)) < n) for data, n in zip(loaded, counts, strict=True) if n]
    if not all(part.has_rewards for part in parts):
        parts = [part.without_rewards() for part in parts]
    return parts[0].join(*parts[1:])
