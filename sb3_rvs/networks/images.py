"""Detection and preprocessing of images that are not SB3's uint8 ``(C, H, W)``."""

import math
from collections.abc import Sequence

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from sb3_rvs.common.trees import iter_leaves
from sb3_rvs.data.dataset import OfflineDataset

# NatureCNN's filters do not fit on smaller images.
MIN_IMAGE_SIDE = 36


def is_sb3_image(space: spaces.Space, normalize_images: bool) -> bool:
    """Return whether ``NatureCNN`` accepts values of ``space`` without a change of layout."""
    return is_image_space(space, False, not normalize_images) and min((space.shape or ())[1:]) >= MIN_IMAGE_SIDE


def _is_channels_last(shape: Sequence[int]) -> bool:
    return len(shape) > 2 and shape[-1] < MIN_IMAGE_SIDE


def get_cnn_shape(shape: Sequence[int]) -> tuple[int, int, int] | None:
    """Return ``(C, H, W)`` with stacked frames as channels, or None unless exactly two adjacent axes are spatial."""
    if not 2 <= len(shape) <= 4:
        return None
    *channels, height, width = (shape[-1], *shape[:-1]) if _is_channels_last(shape) else shape
    if min(height, width) < MIN_IMAGE_SIDE or max(channels, default=1) >= MIN_IMAGE_SIDE:
        return None
    return math.prod(channels), height, width


def find_image_shapes(dataset: OfflineDataset, require_cnn: bool, normalize_images: bool) -> list[tuple[int, ...]]:
    """Return the policy argument ``image_shapes`` for the observations of ``dataset``.

    :param require_cnn: Also treat 2D arrays other than uint8 as images, and raise ``ValueError`` if there is no image.
    """
    parts, arrays = dict(iter_leaves(dataset.observation_space)), dict(iter_leaves(dataset.observations))
    others = {name: part for name, part in parts.items() if not is_sb3_image(part, normalize_images)}
    shapes = [
        part.shape
        for name, part in others.items()
        if isinstance(part, spaces.Box)
        and get_cnn_shape(part.shape)
        and (require_cnn or len(part.shape) > 2 or arrays[name].dtype == np.uint8)
    ]
    if require_cnn and not shapes and len(others) == len(parts):
        found = {f"observations{name}": part.shape for name, part in parts.items()}
        remedy = "Resize the images or add them to the observations"
        if cameras := dataset.metadata.get("omitted_cameras"):
            remedy = f"The cameras {list(cameras)} were not read: pass image_size=(96, 96) to load_dataset"
        raise ValueError(
            f"'CnnPolicy' needs an image of at least {MIN_IMAGE_SIDE}x{MIN_IMAGE_SIDE} pixels, with shape (H, W), "
            f"(C, H, W) or (H, W, C) and an optional leading frame axis, but the shapes are {found}. "
            f"{remedy}, or use 'MlpPolicy'."
        )
    return shapes


class ImageLayout:
    """Converts batches of images of one ``shape`` to ``(C, H, W)``, with stacked frames as channels."""

    def __init__(self, shape: Sequence[int]) -> None:
        # SB3 also accepts (C, H, W) with many channels.
        is_channels_first = len(shape) == 3 and min(shape[1:]) >= MIN_IMAGE_SIDE
        if (cnn_shape := (shape[0], shape[1], shape[2]) if is_channels_first else get_cnn_shape(shape)) is None:
            raise ValueError(f"{tuple(shape)} is not the shape of an image. Remove it from image_shapes.")
        self.cnn_shape, self._is_channels_last = cnn_shape, _is_channels_last(shape)

    def convert(self, images: th.Tensor) -> th.Tensor:
        images = images.movedim(-1, -3) if self._is_channels_last else images
        return images.reshape(images.shape[0], *self.cnn_shape)


class ImageEncoder(nn.Module):
    """Converts a batch of images to ``(C, H, W)``, scales it by ``pixel_range`` to [0, 1], and applies NatureCNN."""

    pixel_range: th.Tensor

    def __init__(self, shape: Sequence[int], features_dim: int = 512) -> None:
        super().__init__()
        self.layout, self.features_dim = ImageLayout(shape), features_dim
        self.cnn = NatureCNN(spaces.Box(0, 1, self.layout.cnn_shape), features_dim, normalized_image=True)
        self.register_buffer("pixel_range", th.tensor([0.0, 1.0]))

    def fit(self, images: th.Tensor) -> None:
        """Set ``pixel_range`` to the minimum and maximum of ``images``, unless they are equal."""
        low, high = float(images.amin()), float(images.amax())
        self.pixel_range.copy_(th.tensor([low, high if high > low else low + 1]))

    def forward(self, images: th.Tensor) -> th.Tensor:
        low, high = self.pixel_range.unbind()
        return self.cnn((self.layout.convert(images) - low) / (high - low))
