"""Encoding observations and outcomes of any space as one feature vector."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn
from torch.nn import functional as F

from sb3_rvs.buffers.batches import EncoderInputs
from sb3_rvs.common.checks import check_count
from sb3_rvs.common.spaces import get_discrete_ranges
from sb3_rvs.common.trees import iter_leaves
from sb3_rvs.networks.images import ImageEncoder, is_sb3_image
from sb3_rvs.networks.keypoints import ImageSettings, KeypointEncoder
from sb3_rvs.networks.normalizer import Normalizer
from sb3_rvs.networks.numpy_inference import apply_module

# Standardized inputs are clipped at this magnitude, so that one outlier cannot dominate an update.
CLIP = 10.0


class Encoder(nn.Module):
    """Standardizes continuous inputs, one-hot encodes discrete ones, and passes each image through a CNN.

    Inputs are named by their path in ``space``, such as ``/observation/achieved_goal``; others are ignored.
    :meth:`prepare` is the part without weights, which training runs on many batches at once.

    :param normalize: Whether to standardize continuous inputs.
    :param normalize_images: As in SB3: False if images are floats that are already scaled.
    :param cnn_kwargs: Arguments of each image's encoder.
    :param n_frequencies: The number of Fourier features: sines and cosines of each value times 1, 2, 4 and so on.
    :param image_shapes: Shapes of further Box spaces that get a CNN.
    :param image_settings: The kind of CNN.
    """

    def __init__(
        self,
        space: spaces.Dict,
        normalize: bool,
        normalize_images: bool,
        cnn_kwargs: Mapping[str, Any],
        n_frequencies: int,
        image_shapes: Sequence[Sequence[int]],
        image_settings: ImageSettings,
    ) -> None:
        super().__init__()
        image_settings.check()
        self.normalize, self.normalize_images = normalize, normalize_images
        self.n_frequencies = check_count(n_frequencies, "n_frequencies", minimum=0)
        self._continuous_names: list[str] = []
        self._discrete_columns: list[tuple[str, int, int, int]] = []  # name, column, first value, value count
        self._image_names: list[str] = []
        cnns: list[NatureCNN | ImageEncoder | KeypointEncoder] = []
        continuous_dim = 0
        for name, part in sorted(iter_leaves(space)):
            if isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
                starts, counts = get_discrete_ranges(part)
                self._discrete_columns += [(name, i, int(starts[i]), int(counts[i])) for i in range(len(counts))]
            elif (is_sb3 := is_sb3_image(part, normalize_images)) or part.shape in map(tuple, image_shapes):
                if image_settings.image_encoder != "nature":
                    cnns.append(KeypointEncoder(part.shape, image_settings, **cnn_kwargs))
                elif is_sb3:
                    cnns.append(NatureCNN(part, normalized_image=not normalize_images, **cnn_kwargs))
                else:
                    cnns.append(ImageEncoder(part.shape, **cnn_kwargs))
                self._image_names.append(name)
            else:
                self._continuous_names.append(name)
                continuous_dim += spaces.flatdim(part)
        self.cnns, self.normalizer = nn.ModuleList(cnns), Normalizer(continuous_dim)
        #: The number of features before those of the images.
        self.vector_dim = continuous_dim * (1 + 2 * self.n_frequencies) + sum(c[-1] for c in self._discrete_columns)
        self.features_dim = self.vector_dim + sum(cnn.features_dim for cnn in cnns)

    def fit(self, tables: Mapping[str, th.Tensor]) -> None:
        """Fit the normalizers to all rows that training samples from."""
        if self.normalize and self._continuous_names:
            self.normalizer.fit([tables[name] for name in self._continuous_names])
        for name, cnn in zip(self._image_names, self.cnns, strict=True):
            if isinstance(cnn, KeypointEncoder):
                cnn.fit(tables[name], self.normalize_images)
            elif self.normalize_images and isinstance(cnn, ImageEncoder):
                cnn.fit(tables[name])

    def fit_constant_columns(self, tables: Mapping[str, th.Tensor]) -> None:
        """Standardize the columns that were constant so far, and have other values in ``tables``."""
        self.normalizer.fit_constant_columns([tables[name] for name in self._continuous_names])

    def prepare(self, inputs: Mapping[str, th.Tensor]) -> EncoderInputs:
        """Return the images unchanged, and everything else as one float32 ``"vector"``."""
        parts = []
        if self._continuous_names:
            dtype = self.normalizer.mean.dtype  # torch would promote int64 and float32 to float32, and lose digits
            values = concatenate_features([_flatten(inputs[name]).to(dtype) for name in self._continuous_names])
            values = self.normalizer(values)
            parts.append(values.clamp_(-CLIP, CLIP) if self.normalize else values)
            parts += [wave(values * 2**power) for power in range(self.n_frequencies) for wave in (th.sin, th.cos)]
        for name, column, start, count in self._discrete_columns:
            parts.append(F.one_hot(_flatten(inputs[name])[:, column].long() - start, count).float())
        images = {name: inputs[name] for name in self._image_names}
        return images | {"vector": concatenate_features(parts)} if parts else images

    def encode_numpy(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """Return the features of a batch of one in NumPy, or None unless they are just its standardized values."""
        if self._image_names or self._discrete_columns or self.n_frequencies:
            return None
        parts = [inputs[name] for name in self._continuous_names]
        values = apply_module(self.normalizer, np.concatenate(parts, axis=None)[None])
        return np.minimum(np.maximum(values, -CLIP), CLIP) if self.normalize else values

    def encode(self, prepared: EncoderInputs) -> list[th.Tensor]:
        """Return the feature vectors to concatenate."""
        parts = [prepared["vector"]] if "vector" in prepared else []
        for index, name in enumerate(self._image_names):
            cnn, images = self.cnns[index], prepared[name]
            images = images if isinstance(cnn, KeypointEncoder) else images.float()  # the former crops first
            parts.append(cnn(images / 255 if self.normalize_images and isinstance(cnn, NatureCNN) else images))
        return parts


def _flatten(rows: th.Tensor) -> th.Tensor:
    return rows if rows.ndim == 2 else rows.reshape(rows.shape[0], -1)  # len() would fix an exported graph's batch size


def concatenate_features(parts: list[th.Tensor]) -> th.Tensor:
    """Concatenate along the second axis, without copying a single part."""
    return th.cat(parts, dim=1) if len(parts) > 1 else parts[0]
