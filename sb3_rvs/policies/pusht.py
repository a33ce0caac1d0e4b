"""A features extractor for PushT's state."""

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor


class PushTFeatures(BaseFeaturesExtractor):
    """Both positions, the block's direction, and the pusher's offset from the block in the world's and its frame.

    It has no weights, and knows neither the goal's pose nor the task's symmetry.
    """

    def __init__(self, observation_space: spaces.Space) -> None:
        if observation_space.shape != (5,):
            raise ValueError(f"PushTFeatures reads PushT's state of 5 numbers, not {observation_space}.")
        super().__init__(observation_space, features_dim=10)

    def forward(self, states: th.Tensor) -> th.Tensor:
        cos, sin = states[:, 4:].cos(), states[:, 4:].sin()
        offset = states[:, :2] - states[:, 2:4]
        x, y = offset[:, :1], offset[:, 1:]
        return th.cat([states[:, :4], cos, sin, offset, cos * x + sin * y, cos * y - sin * x], dim=1)
