"""What all policies share: validating observations, converting actions, and saving."""

import os
import pickle
import zipfile
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.utils import get_device

from sb3_rvs.buffers.base import OfflineBuffer
from sb3_rvs.buffers.batches import Batch
from sb3_rvs.buffers.tensors import as_tensor, get_widest_float
from sb3_rvs.checkpoints.archive import FORMAT_KEY, FORMAT_VERSION
from sb3_rvs.checkpoints.limits import SizeLimitedReader, limit_allocations
from sb3_rvs.checkpoints.migrations import migrate_state_dict, migrate_values
from sb3_rvs.checkpoints.serialization import check_not_missing, decode_setting, encode_setting
from sb3_rvs.common.files import write_atomically
from sb3_rvs.common.signatures import get_default_arguments
from sb3_rvs.common.spaces import BOUND_TOLERANCE, as_batch
from sb3_rvs.common.trees import Tree, tree_map
from sb3_rvs.common.types import State
from sb3_rvs.networks.normalizer import Normalizer

# float32 keeps seven digits. If a column's mean is this many standard deviations, too few remain for its changes.
MAX_FLOAT32_OFFSET = 1e4
_POSITIONAL_PARAMETERS = ("observation_space", "action_space", "lr_schedule")


class OfflinePolicy(BasePolicy):
    """An SB3 policy that holds everything it needs to act, including its normalizers."""

    normalizes_inputs = True
    #: Whether loaded weights replaced the set of logged actions since the last :meth:`add_actions`.
    has_replaced_actions = False
    #: The size of the axis after the batch axis in the observations of :meth:`graph_outputs`, if they have one.
    time_axis: tuple[int, ...] = ()
    #: Whether the policy was trained with action masks.
    uses_action_masks = False
    #: The constructor's keyword arguments, with defaults resolved.
    arguments: dict[str, Any]

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        policy = super().__new__(cls)
        passed = {name: value for name, value in kwargs.items() if name not in _POSITIONAL_PARAMETERS}
        policy.arguments = get_default_arguments(cls) | passed
        return policy

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_load_state_dict_pre_hook(migrate_state_dict)

    @abstractmethod
    def fit(self, buffer: Any) -> None:
        """Take statistics and defaults from the training buffer, once, before the first update."""

    @abstractmethod
    def prepare(self, samples: Any) -> Batch:
        """Convert a buffer's samples to a batch. This uses no weights, so it runs on many batches at once."""

    def check_actions(self, buffer: OfflineBuffer) -> None:
        """Raise ``ValueError`` if the policy cannot output the actions of new data."""
        masks = [mask.any(dim=1) for mask in self._find_out_of_range_actions(buffer)]
        if masks and (fraction := th.cat(masks).float().mean().item()) > BOUND_TOLERANCE:
            raise ValueError(
                f"{fraction:.0%} of these actions lie outside the range that the policy took from its first dataset. "
                "Train a new model on both datasets. Value-based learners also take a range from "
                "load_dataset(action_space=...)."
            )

    def add_actions(self, actions: th.Tensor) -> None:
        """Extend the set of discrete actions that the policy can output, if it is restricted to logged ones."""

    def _find_out_of_range_actions(self, buffer: OfflineBuffer) -> Iterator[th.Tensor]:
        """Yield masks of shape (row_count, action_dim), True where no weights can produce a logged value."""
        yield from ()

    def predict(
        self,
        observation: Tree,
        state: State | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, State | None]:
        """Return the action for one observation, or the actions for a batch, and ``state``."""
        batch, is_batch = self._check_observation(observation)
        if self.time_axis:
            batch, state = self._update_history(batch, state, episode_start)
        if action_masks is None and not self.uses_action_masks:
            actions = self._convert_actions(self._predict_arrays(batch, deterministic))
        else:
            actions = self._convert_actions(self._predict_with_masks(batch, deterministic, action_masks))
        return (actions if is_batch else actions.squeeze(axis=0)), state

    def require_masks(self, action_masks: object) -> None:
        """Raise ``ValueError`` if ``action_masks`` is None, although the policy was trained with masks."""
        if action_masks is None and self.uses_action_masks:
            raise ValueError(
                "The model was trained with action masks, so it needs action_masks=, with True for each valid action. "
                "In an environment, pass env.action_masks(), or use evaluate_policy from "
                "sb3_contrib.common.maskable.evaluation."
            )

    def _update_history(
        self, batch: Tree, state: State | None, episode_start: np.ndarray | None
    ) -> tuple[Tree, State | None]:
        """Return the windows that end with the observations in ``batch``, and the next state."""
        return batch, state

    def _predict_with_masks(self, batch: Tree, deterministic: bool, action_masks: object) -> th.Tensor:
        raise ValueError(f"{type(self).__name__} takes no action_masks, which need discrete actions.")

    def _predict_arrays(self, batch: Tree, deterministic: bool) -> th.Tensor | np.ndarray:
        with th.inference_mode():
            return self._predict(self._to_tensors(batch), deterministic)

    def graph_outputs(self, observations: Tree) -> dict[str, th.Tensor]:
        """Return the outputs of the ONNX graph by name, with flat actions."""
        return {"action": self._predict(observations, deterministic=True)}

    @th.inference_mode()
    def predict_stateless(self, observations: Tree, action_masks: np.ndarray | th.Tensor | None = None) -> np.ndarray:
        """Return the deterministic actions for a batch of inputs of :meth:`graph_outputs`."""
        if action_masks is not None:
            return self._convert_actions(self._predict_with_masks(observations, True, action_masks))
        return self._convert_actions(self.graph_outputs(observations)["action"])

    def _check_observation(self, observation: Tree) -> tuple[Tree, bool]:
        """Switch to evaluation mode, and return ``observation`` as a batch and whether it already was one."""
        if self.training:
            self.set_training_mode(False)
        if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError("predict got the (observation, info) of env.reset(). Pass only the observation.")
        return as_batch(observation, self.observation_space, "observation")

    def _to_tensors(self, arrays: Tree) -> Tree:
        device = self.device
        return tree_map(lambda x: x.to(device) if isinstance(x, th.Tensor) else as_tensor(x, device), arrays)

    def _convert_actions(self, flat: th.Tensor | np.ndarray) -> np.ndarray:
        """Give actions that are flat along the last axis the shape, bounds and dtype of the action space."""
        space = cast(spaces.Box, self.action_space)
        flat = flat if isinstance(flat, np.ndarray) else flat.numpy(force=True)
        actions = flat.reshape(flat.shape[:-1] + space.shape)
        dtype = np.dtype(space.dtype)
        actions = np.rint(actions) if actions.dtype.kind == "f" and dtype.kind != "f" else actions.astype(dtype)
        if isinstance(space, spaces.Box):
            np.maximum(actions, space.low, out=actions)
            np.minimum(actions, space.high, out=actions)
        return actions.astype(dtype, copy=False)

    def get_input_gain(self) -> float:
        """Return the largest factor by which an error in a standardized observation grows before the first layer."""
        return 1.0

    def needs_float64(self) -> bool:
        """Return whether a column has so large a mean that float32 would lose its changes."""
        normalizers = [module for module in self.modules() if isinstance(module, Normalizer)]
        limit = MAX_FLOAT32_OFFSET / self.get_input_gain()
        return any(((normalizer.mean * normalizer.inverse_std).abs() > limit).any() for normalizer in normalizers)

    def move_to_device(self, device: th.device) -> Self:
        """Move to ``device``, with float32 statistics if it has no float64."""
        return (self if get_widest_float(device) == th.float64 else self.float()).to(device)

    def check_precision(self) -> None:
        """Raise ``ValueError`` if the fitted normalizers need float64 and the device lacks it."""
        if get_widest_float(self.device) != th.float64 and self.needs_float64():
            raise ValueError(
                f"A column's mean is over {MAX_FLOAT32_OFFSET:,.0f} standard deviations from 0, which needs float64, "
                f"and device='{self.device.type}' has none. Subtract the column's mean, or pass device='cpu'."
            )

    def _get_constructor_parameters(self) -> dict[str, object]:
        positional = self.observation_space, self.action_space, self._dummy_schedule
        return dict(zip(_POSITIONAL_PARAMETERS, positional, strict=True)) | self.arguments

    def save(self, path: str | os.PathLike) -> None:
        """Write the policy alone, atomically. Unlike SB3's file, this one loads without unpickling."""
        data = encode_setting("policy_kwargs", self._get_constructor_parameters() | {"lr_schedule": None})
        saved = {FORMAT_KEY: FORMAT_VERSION, "class": type(self).__name__, "data": data}
        with write_atomically(Path(path)) as temporary_path, temporary_path.open("wb") as file:
            th.save(saved | {"state_dict": self.state_dict()}, file)

    @classmethod
    def load(
        cls, path: str | os.PathLike, device: th.device | str = "auto", allow_pickle: bool = False, **kwargs: object
    ) -> Self:
        """Load a file that :meth:`save` wrote.

        :param allow_pickle: Also load a file that holds pickles, which can run any code.
        :param kwargs: Constructor arguments that replace the saved ones.
        """
        try:
            with Path(path).open("rb") as file:
                saved = SizeLimitedReader(file).load_tensors(file, weights_only=not allow_pickle)
        except pickle.UnpicklingError as error:
            raise ValueError(f"{path} holds pickles, which can run any code. That needs allow_pickle=True.") from error
        except (RuntimeError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is damaged, or not from policy.save. Open a zip with its algorithm.") from error
        except ValueError as error:
            raise ValueError(f"Cannot load {path}. {error}") from error
        if (version := saved.get(FORMAT_KEY, 1)) > FORMAT_VERSION:
            raise ValueError(f"{path} has format version {version}, which this release cannot read. Upgrade sb3_rvs.")
        if saved.get("class", cls.__name__) != cls.__name__:
            raise ValueError(f"{path} holds a {saved['class']}, not a {cls.__name__}.")
        data = migrate_values(saved["data"]) if version == 1 else saved["data"]
        arguments = decode_setting(data) | {"lr_schedule": cls._dummy_schedule} | kwargs
        check_not_missing(**arguments)
        with limit_allocations(saved["state_dict"], cls, arguments, path):
            policy = cls(**arguments)
        try:
            policy.load_state_dict(saved["state_dict"])
        except RuntimeError as error:
            raise ValueError(f"The weights in {path} do not fit the policy's settings: {error}") from error
        policy.move_to_device(get_device(device)).check_precision()
        return policy
