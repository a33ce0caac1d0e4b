"""Networks that map standardized images to a feature map: a small built-in one, and timm's."""

import math
from typing import Any, Self

import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_rvs.common.extras import import_optional

#: The values of ``image_encoder`` that are not timm models.
BUILT_IN_ENCODERS = ("spatial_softmax", "nature")


class SmallBackbone(nn.Sequential):
    """Three convolutions, with one output position per 4 x 4 pixels. Each position sees 22 x 22 pixels."""

    channel_count = 16

    def __init__(self, input_channel_count: int) -> None:
        super().__init__()
        width = self.channel_count
        first = nn.Conv2d(input_channel_count, width, kernel_size=6, stride=4, padding=1)
        for layer in (first, nn.Conv2d(width, width, 3, padding=1), nn.Conv2d(width, width, 3, padding=1)):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.get_parameter("bias"))
            self.extend([layer, nn.ReLU(inplace=True)])


class TimmBackbone(nn.Module):
    """The last feature map of a timm model. Only :meth:`load_pretrained_weights` downloads anything.

    :param shape: The (C, H, W) of its inputs.
    :param pretrained: Whether it gets pretrained weights. Their batch statistics then stay fixed.
    :param is_frozen: Whether training leaves all weights unchanged.
    """

    def __init__(self, name: str, shape: tuple[int, int, int], pretrained: bool, is_frozen: bool) -> None:
        super().__init__()
        timm = import_optional("timm", "timm", f"image_encoder={name!r}, which is not one of {BUILT_IN_ENCODERS},")
        # For a name with a source, such as "hf-hub:", timm would fetch a config while a zip is loaded.
        if not isinstance(name, str) or ":" in name or not timm.is_model(name):
            raise ValueError(f"image_encoder must be in {BUILT_IN_ENCODERS} or in timm.list_models(), not {name!r}.")
        self.name, self.pretrained, self.is_frozen = name, pretrained, is_frozen
        self._arguments: dict[str, Any] = {"features_only": True, "out_indices": (-1,), "in_chans": shape[0]}
        try:
            if (config := timm.get_pretrained_cfg(name)) and config.fixed_input_size:  # a transformer: whole patches
                stride = timm.create_model(name, **self._arguments).feature_info.reduction()[-1]
                self._arguments["img_size"] = tuple(stride * math.ceil(side / stride) for side in shape[1:])
            self.model = timm.create_model(name, **self._arguments).requires_grad_(not is_frozen)
        except (AssertionError, RuntimeError, TypeError) as error:
            raise ValueError(f"timm cannot build image_encoder={name!r} for crops of shape {shape}: {error}") from error
        self.channel_count: int = self.model.feature_info.channels()[-1]

    def load_pretrained_weights(self) -> tuple[th.Tensor, th.Tensor]:
        """Load the published weights, and return the mean and standard deviation of their inputs in [0, 1]."""
        import timm

        try:
            published = timm.create_model(self.name, pretrained=True, **self._arguments)
        except Exception as error:  # the hub's client has error classes of its own
            raise ValueError(
                f"Cannot get pretrained weights for image_encoder={self.name!r}: {error}. To train it from "
                "scratch, add 'pretrained': False to policy_kwargs."
            ) from error
        self.model.load_state_dict(published.state_dict())
        config = timm.get_pretrained_cfg(self.name)
        assert config is not None
        return th.tensor(config.mean), th.tensor(config.std)

    def train(self, mode: bool = True) -> Self:
        """Keep pretrained or frozen layers in evaluation mode, because small correlated batches corrupt BatchNorm."""
        super().train(mode)
        self.model.train(mode and not (self.pretrained or self.is_frozen))
        return self

    def forward(self, images: th.Tensor) -> th.Tensor:
        if size := self._arguments.get("img_size"):
            images = F.interpolate(images, size, mode="bilinear")
        (features,) = self.model(images)
        return features.movedim(-1, 1) if getattr(self.model, "output_fmt", None) == "NHWC" else features
