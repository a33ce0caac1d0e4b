"""The outcome that a conditioned policy is given when it acts."""

import math

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_rvs.buffers.base import OutcomeBuffer
from sb3_rvs.common.spaces import as_batch
from sb3_rvs.common.trees import Tree, iter_leaves, tree_map


class Command(nn.Module):
    """Holds a goal or a target return in the user's units, so that it is saved with the weights."""

    value: th.Tensor
    default: th.Tensor
    scale: th.Tensor  # value / scale is the outcome that the network receives
    supports_desired_goal: th.Tensor  # the observation's desired_goal is a valid command
    use_desired_goal: th.Tensor  # and no other has been set

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self.space = space
        self._sizes = [math.prod(part.shape) for _, part in iter_leaves(space)]
        for name in ("value", "default"):
            self.register_buffer(name, th.zeros(sum(self._sizes), dtype=th.float64))
        self.register_buffer("scale", th.ones((), dtype=th.float64))
        for name in ("supports_desired_goal", "use_desired_goal"):
            self.register_buffer(name, th.tensor(False))

    def fit(self, buffer: OutcomeBuffer) -> None:
        """Take the default command and its scale from the training data."""
        self.default.copy_(self._flatten(buffer.default_command(), "The default command"))
        self.scale.fill_(buffer.command_scale)
        self.supports_desired_goal.fill_(buffer.follows_desired_goal)
        self.set_value(None, "")

    def set_value(self, value: Tree, name: str) -> None:
        """Set the command. None selects the ``desired_goal``, or else the default. ``name`` is for error messages."""
        self.value.copy_(self.default if value is None else self._flatten(value, name))
        self.use_desired_goal.fill_(value is None and bool(self.supports_desired_goal))

    def get_value(self) -> Tree:
        """Return the fixed command, or None while each observation provides its own."""
        if self.use_desired_goal:
            return None
        return tree_map(lambda part: part.cpu().numpy().copy(), self._unflatten(self.value))

    def get_outcomes(self, observations: Tree) -> Tree:
        """Return the outcome for each of a batch of observations."""
        if self.use_desired_goal:
            return observations["desired_goal"]
        count = next(iter_leaves(observations))[1].shape[0]
        return tree_map(lambda part: part.expand(count, *part.shape), self._unflatten(self.value / self.scale))

    def get_numpy_outcome(self, observation: Tree) -> np.ndarray | None:
        """Return :meth:`get_outcomes` for one observation in NumPy, or None for a Dict space or off the CPU."""
        if isinstance(self.space, spaces.Dict) or not (value := self.value).is_cpu:
            return None
        return observation["desired_goal"] if self.use_desired_goal.numpy() else value.numpy() / self.scale.numpy()

    def _flatten(self, value: Tree, name: str) -> th.Tensor:
        flat = np.concatenate([part.ravel() for _, part in iter_leaves(as_batch(value, self.space, name)[0])])
        if len(flat) != len(self.value):
            raise ValueError(f"'{name}' must be one value of {self.space}, not a batch.")
        return th.as_tensor(flat.astype(np.float64), dtype=self.value.dtype)

    def _unflatten(self, flat: th.Tensor) -> Tree:
        if not isinstance(self.space, spaces.Dict):
            return flat if flat.shape == self.space.shape else flat.view(self.space.shape or ())
        parts = zip(self.space.items(), flat.split(self._sizes), strict=True)
        return {key: values.view(space.shape) for (key, space), values in parts}
