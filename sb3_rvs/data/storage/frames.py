"""Camera frames: decoding of image files, resizing, and collection into one uint8 array."""

import io
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from sb3_rvs.common.checks import check_count
from sb3_rvs.common.extras import import_optional
from sb3_rvs.data.storage.memory import GrowableArray

#: ``(height, width)`` in pixels.
type ImageSize = tuple[int, int]

#: The metadata key for the original ``[height, width]`` of each camera that was resized, by observation key.
CAMERA_SIZES_KEY = "camera_sizes"
# An hour at 30 frames per second takes 3 GB per camera at this size, and 100 GB at 480 x 640.
MAX_DEFAULT_SIDE = 96
# Pillow would pass other formats, such as EPS, to external programs.
_IMAGE_FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "TIFF", "GIF", "PPM")


def check_image_size(image_size: object) -> ImageSize:
    """Return ``image_size`` as a tuple, or raise ``ValueError`` unless it is a pair of positive integers."""
    sides = image_size.tolist() if isinstance(image_size, np.ndarray) else image_size
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        raise ValueError(f"image_size must be (height, width), such as (96, 96), not {image_size!r}.")
    return check_count(sides[0], "The height in image_size"), check_count(sides[1], "The width in image_size")


def warn_about_camera_sizes(first: Mapping[str, Sequence[int]], later: Mapping[str, Sequence[int]]) -> None:
    """Warn if ``later`` has an original size that ``first`` lacks. A model takes raw frames of one size per camera."""
    if sizes := {key: size for key, size in later.items() if list(size) != list(first.get(key, ()))}:
        warnings.warn(
            f"These frames were resized from {sizes}, but predict and the ONNX graph take raw frames only at the first "
            f"dataset's sizes, {dict(first)}. To change that, pass policy_kwargs={{'camera_sizes': {sizes}}} to the "
            "algorithm or to load.",
            stacklevel=3,
        )


def get_default_size(original_size: Sequence[int]) -> ImageSize:
    """Return ``original_size`` with each side limited to ``MAX_DEFAULT_SIDE``."""
    return min(original_size[0], MAX_DEFAULT_SIDE), min(original_size[1], MAX_DEFAULT_SIDE)


def resize_frame(frame: np.ndarray, image_size: ImageSize) -> np.ndarray:
    """Resize a uint8 ``(H, W, C)`` frame by antialiased bilinear interpolation."""
    if frame.shape[:2] == image_size:
        return frame
    import torch as th  # Loading other data does not import it.

    batch = th.from_numpy(np.require(frame, requirements=("C", "W")))[None].permute(0, 3, 1, 2)
    resized = th.nn.functional.interpolate(batch, image_size, mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def stack_frames(frames: Iterable[np.ndarray], image_size: ImageSize | None) -> tuple[np.ndarray, ImageSize]:
    """Resize and stack ``frames``, of which only one is in memory at a time. A large result is memory-mapped.

    :param image_size: The default is :func:`get_default_size` of the first frame.
    :return: An array of shape ``(frame_count, height, width, C)``, and the original size of the first frame.
    """
    iterator = iter(frames)
    if (first := next(iterator, None)) is None:
        raise ValueError("There are no frames to read.")
    image_size = image_size or get_default_size(first.shape)
    stacked = GrowableArray(first_row := resize_frame(first, image_size)[None])
    stacked.append(first_row, "frames")
    for frame in iterator:
        stacked.append(resize_frame(frame, image_size)[None], "frames")
    return stacked.finish(), (first.shape[0], first.shape[1])


def decode_image(source: bytes | Path, name: str) -> np.ndarray:
    """Decode an image file or its content to RGB, with shape ``(H, W, 3)``. ``name`` identifies it in errors."""
    pillow = import_optional("PIL.Image", "video", "Reading images")
    try:
        with pillow.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_IMAGE_FORMATS) as image:
            if not image.mode.startswith(("I", "F")):
                return np.array(image.convert("RGB"))
    except PermissionError:
        raise
    except FileNotFoundError as error:
        raise ValueError(f"The image {name} does not exist.") from error
    except (OSError, SyntaxError, ValueError, pillow.DecompressionBombError) as error:
        raise ValueError(f"The image {name} is truncated, corrupted or in another format ({error}).") from error
    raise ValueError(f"The image {name} has more than 8 bits per channel, like a depth map. Convert it to 8 bits.")


def read_image_files(paths: Iterable[str | os.PathLike], image_size: ImageSize | None = None) -> np.ndarray:
    """Return the images as resized RGB frames of shape ``(path_count, height, width, 3)``. See :func:`stack_frames`."""
    frames = (decode_image(Path(path), str(path)) for path in paths)
    return stack_frames(frames, None if image_size is None else check_image_size(image_size))[0]


def read_image_size(path: str | os.PathLike) -> ImageSize:
    """Return the original size of the image file ``path``."""
    height, width, _ = decode_image(Path(path), str(path)).shape
    return height, width
