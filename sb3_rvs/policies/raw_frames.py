"""Resizing raw camera frames as the dataset's frames were resized, in ``predict`` and in the ONNX graph."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch as th
from gymnasium import spaces
from torch.nn import functional as F

from sb3_rvs.common.trees import Tree
from sb3_rvs.data.formats.robotics.cameras import get_image_sizes
from sb3_rvs.data.storage.frames import ImageSize, resize_frame

#: The (height, width) of each camera whose frames were resized, by observation key. A single image has the key "".
type CameraSizes = Mapping[str, Sequence[int]]


def resize_raw_frames(observation: Tree, space: spaces.Space, camera_sizes: CameraSizes, key: str = "") -> Tree:
    """Resize the frames in ``observation`` that have their camera's size. Others are left to validation."""
    if isinstance(space, spaces.Dict) and isinstance(observation, Mapping):
        names = observation.keys() & camera_sizes.keys() & space.keys()
        return {**observation} | {x: resize_raw_frames(observation[x], space[x], camera_sizes, x) for x in names}
    if key not in camera_sizes or (frames := np.asarray(observation)).ndim < 3:
        return observation
    if frames.shape[-2:] == tuple(camera_sizes[key]):  # from SB3's VecTransposeImage
        frames = np.moveaxis(frames, -3, -1)
    if frames.shape[-3:-1] != tuple(camera_sizes[key]):
        return observation
    if frames.dtype != np.uint8:
        raise ValueError(f"Raw frames of the camera {key!r} must be uint8 from 0 to 255, not {frames.dtype}.")
    resized = np.stack([resize_frame(x, get_image_sizes(space)[""]) for x in frames.reshape(-1, *frames.shape[-3:])])
    return resized.reshape(*frames.shape[:-3], *resized.shape[1:])


def resize_in_graph(frames: th.Tensor, size: ImageSize) -> th.Tensor:
    """Apply ``resize_frame`` to (..., H, W, C) in float32, which differs by at most one gray level."""
    batch = frames.flatten(0, -4).movedim(-1, 1).float()
    resized = F.interpolate(batch, size, mode="bilinear", antialias=True).round().to(frames.dtype)
    return resized.movedim(1, -1).reshape(*frames.shape[:-3], *size, frames.shape[-1])
