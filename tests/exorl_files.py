"""A writer of ExORL episode files."""

import numpy as np


def write_exorl_episode(directory, index, length=3, name=None, **changes):
    """Write an episode with observations (index, row), actions row / 10, and the negated observations as physics."""
    rows = np.arange(length + 1, dtype=np.float32)[:, None]
    observation = np.hstack([np.full_like(rows, index), rows])
    arrays = {"observation": observation, "action": rows / 10, "reward": rows, "discount": np.ones_like(rows)}
    arrays |= {"physics": -observation.astype(np.float64)} | changes
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / (name or f"episode_{index}_{length}.npz")
    np.savez_compressed(path, **{key: value for key, value in arrays.items() if value is not None})
    return path
