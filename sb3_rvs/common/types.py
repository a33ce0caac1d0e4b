"""Type aliases that several packages share. They are evaluated lazily, so this module imports no torch."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from stable_baselines3.common.type_aliases import GymEnv

#: An environment, a ``VecEnv`` or an id.
type EnvSource = GymEnv | str
#: Whatever :func:`load_dataset` reads: a path, an id, a DataFrame, a mapping of arrays, a replay buffer or a dataset.
type DatasetSource = object
type Kwargs = dict[str, Any]
type Names = tuple[str, ...]
#: What a policy passes from one call of ``predict`` to the next.
type State = tuple[np.ndarray, ...]
