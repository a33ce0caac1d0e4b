"""The default image encoder: a random crop, a backbone and a spatial softmax."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch as th
from torch import nn

from sb3_rvs.buffers.tensors import gather
from sb3_rvs.common.checks import check_count, check_range
from sb3_rvs.networks.backbones import BUILT_IN_ENCODERS, SmallBackbone, TimmBackbone
from sb3_rvs.networks.images import ImageLayout
from sb3_rvs.networks.mlp import Noise

# The pixel statistics come from up to this many evenly spaced images.
FIT_IMAGE_COUNT = 256


class ImageSettings(NamedTuple):
    """See :class:`EncoderPolicy`."""

    image_encoder: str
    crop_fraction: float
    pretrained: bool
    freeze_backbone: bool

    def check(self) -> None:
        """Raise ``ValueError`` if a setting is invalid, or would freeze random weights."""
        check_range(self.crop_fraction, "crop_fraction", 0.5, 1)
        if self.freeze_backbone and (self.image_encoder in BUILT_IN_ENCODERS or not self.pretrained):
            raise ValueError("freeze_backbone=True needs a timm model as image_encoder, with pretrained=True.")


class KeypointEncoder(nn.Module):
    """Returns the position of each learned keypoint in the whole image, and the strength of its response.

    The positions do not depend on the crop's offset, so a history can subtract those of separately cropped frames.

    :param shape: The shape of one image, in any layout of :class:`ImageLayout`.
    :param features_dim: The number of features, of which each keypoint has three.
    """

    pixel_mean: th.Tensor
    pixel_std: th.Tensor

    def __init__(self, shape: Sequence[int], settings: ImageSettings, features_dim: int = 48) -> None:
        super().__init__()
        self.layout, self.noise = ImageLayout(shape), Noise()
        channel_count, *size = self.layout.cnn_shape
        name, (height, width) = settings.image_encoder, (round(side * settings.crop_fraction) for side in size)
        self._size, self._crop_size = size, (height, width)
        self.backbone = (
            SmallBackbone(channel_count)
            if name in BUILT_IN_ENCODERS
            else TimmBackbone(name, (channel_count, height, width), settings.pretrained, settings.freeze_backbone)
        )
        keypoint_count = math.ceil(check_count(features_dim, "features_dim") / 3)
        self.features_dim = 3 * keypoint_count
        self.keypoints = nn.Linear(self.backbone.channel_count, keypoint_count, bias=False)
        self.register_buffer("pixel_mean", th.zeros(channel_count))
        self.register_buffer("pixel_std", th.ones(channel_count))

    def fit(self, images: th.Tensor, normalize: bool) -> None:
        """Load any pretrained weights. With ``normalize``, use their pixel statistics, or else those of ``images``."""
        statistics = None
        if isinstance(self.backbone, TimmBackbone) and self.backbone.pretrained:
            statistics = self.backbone.load_pretrained_weights()
        if not normalize:
            return
        if statistics and images.dtype == th.uint8 and len(statistics[0]) == len(self.pixel_mean):
            mean, std = (255 * values for values in statistics)
        else:
            rows = th.arange(0, len(images), 1 + len(images) // FIT_IMAGE_COUNT, device=images.device)
            sample = (gather(images, row) for row in rows.split(1))  # which keeps a memory map's pages nonresident
            moments = [th.var_mean(self.layout.convert(x).float(), dim=(0, 2, 3), correction=0) for x in sample]
            variances, means = map(th.stack, zip(*moments, strict=True))
            mean, std = means.mean(dim=0), (variances.mean(dim=0) + means.var(dim=0, correction=0)).sqrt()
            std = std.clamp(min=0.1 * float(std.max()) or 1.0)  # a nearly constant channel must not amplify its noise
        self.pixel_mean.copy_(mean)
        self.pixel_std.copy_(std)

    def crop(self, images: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Return crops of (B, H, W, C) ``images``, random in training and else central, and their (top, left)."""
        (height, width), margins = self._crop_size, [x - y for x, y in zip(self._size, self._crop_size, strict=True)]
        if not self.training:
            top, left = margins[0] // 2, margins[1] // 2
            corner = th.tensor([[top, left]], device=images.device)
            return images[:, top : top + height, left : left + width], corner
        tops, lefts = (self.noise.sample_integers(margin + 1, len(images)) for margin in margins)
        windows = images.unfold(1, height, 1).unfold(2, width, 1).movedim(3, -1)
        return windows[th.arange(len(images), device=images.device), tops, lefts], th.stack([tops, lefts], dim=1)

    def forward(self, images: th.Tensor) -> th.Tensor:
        crops, corners = self.crop(self.layout.convert(images).movedim(1, -1))
        # Whole rows, rather than three channels, are what the elementwise kernels vectorize over.
        mean, std = (values.repeat(crops.shape[2]) for values in (self.pixel_mean, self.pixel_std))
        rows = crops.flatten(2).to(th.float32, copy=True).sub_(mean).mul_(1 / std)
        features = self.backbone(rows.view(crops.shape).movedim(-1, 1))  # convolutions are faster with channels last
        logits = self.keypoints.weight.expand(images.shape[0], -1, -1) @ features.flatten(2)
        positions, strengths = compute_keypoints(logits, features.shape[2:])
        coordinates = [
            (corners[:, axis, None] + self._crop_size[axis] * positions[..., axis]) / self._size[axis]
            for axis in (0, 1)
        ]
        # These factors give each feature a range of about [-2, 2].
        return th.cat([4 * th.cat(coordinates, dim=1) - 2, 0.5 * strengths], dim=1)


def compute_keypoints(logits: th.Tensor, map_size: Sequence[int]) -> tuple[th.Tensor, th.Tensor]:
    """Apply a softmax over the last axis of ``logits``, which is a flat map of ``map_size``.

    :return: The expected (row, column) as fractions of the map's size, and the log of the mean of ``exp(logits)``. The
        latter shows how much of a feature is visible, which its position does not.
    """
    axes = [(th.arange(side, device=logits.device) + 0.5) / side for side in map_size]
    grid, weights = th.stack(th.meshgrid(axes, indexing="ij"), dim=2).flatten(0, 1), logits.softmax(dim=2)
    peaks, indices = logits.max(dim=2, keepdim=True)  # this reuses the softmax, and is far faster than logsumexp
    return weights @ grid, (peaks - (weights.gather(2, indices) * logits.shape[2]).log())[..., 0]
