"""Giving the environment's action masks to a model that SB3's ``EvalCallback`` evaluates."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback

from sb3_rvs.envs.action_masks import find_mask_function
from sb3_rvs.training.callbacks import iter_callbacks
from sb3_rvs.training.model import OfflineModel


class _MaskedModel:
    """A proxy of ``model`` whose ``predict`` gets its default ``action_masks`` from ``get_masks``."""

    def __init__(self, model: OfflineModel, get_masks: Callable[[], np.ndarray]) -> None:
        vars(self).update(_model=model, _get_masks=get_masks)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._model, name, value)

    def predict(self, *args: object, action_masks: np.ndarray | None = None, **kwargs: object) -> object:
        masks = self._get_masks() if action_masks is None else action_masks
        return self._model.predict(*args, action_masks=masks, **kwargs)


@contextmanager
def pass_action_masks(callback: BaseCallback, model: OfflineModel) -> Iterator[None]:
    """Within this context, each ``EvalCallback`` passes its environment's masks, if ``model`` trains with masks."""
    candidates = iter_callbacks(callback) if model.policy.uses_action_masks else ()
    evaluations = [found for found in candidates if isinstance(found, EvalCallback)]
    try:
        for found in evaluations:
            if getattr(found, "use_masking", None) is not None:
                continue
            if (get_masks := find_mask_function(found.eval_env)) is None:
                raise ValueError(
                    "The model was trained with action masks, but the evaluation environment has no action_masks(). "
                    "Add that method, for example with sb3-contrib's ActionMasker, or omit the EvalCallback (in the "
                    "zoo, pass --eval-freq -1)."
                )
            found.model = cast(OfflineModel, _MaskedModel(model, get_masks))
        yield
    finally:
        for found in evaluations:
            found.model = model
