"""Moving arrays to a device, and gathering their rows."""

import numpy as np
import torch as th
from torch.utils.weak import WeakTensorKeyDictionary

from sb3_rvs.common.trees import Tree, tree_map
from sb3_rvs.data.storage.memory import release_pages

#: A tensor, or a dict of them for a Dict space.
type TensorTree = th.Tensor | dict[str, TensorTree]
# Apple's MPS has no float64.
FLOAT32_DEVICE_TYPES = {"mps"}
# The array that each tensor of images shares its memory with. It may be memory-mapped.
_IMAGE_ARRAYS = WeakTensorKeyDictionary()


def get_widest_float(device: th.device) -> th.dtype:
    """Return float64, or float32 on a device that lacks it."""
    return th.float32 if device.type in FLOAT32_DEVICE_TYPES else th.float64


def as_tensor(array: np.ndarray, device: th.device, is_read_only: bool = False) -> th.Tensor:
    """Return the values of ``array`` on ``device``, sharing its memory where possible.

    :param is_read_only: Nothing will write to the tensor, so it may also share a read-only array.
    """
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if dtype.kind == "u" and dtype.itemsize > 1:  # torch cannot index these
        dtype = np.dtype(np.int64)
    elif dtype.itemsize == 8 and dtype.kind == "f" and device.type in FLOAT32_DEVICE_TYPES:
        dtype = np.dtype(np.float32)
    is_transposed_image = array.ndim > 3 and min(array.strides) > 0  # which is not worth a second copy
    array = np.asarray(array, dtype, None if is_transposed_image else "C")
    if array.flags.writeable:
        tensor = th.from_numpy(array)
    else:
        tensor = th.from_dlpack(array) if is_read_only else th.from_numpy(array.copy())
    if is_read_only and array.ndim > 3:
        _IMAGE_ARRAYS[tensor] = array
    return tensor if device.type == "cpu" else tensor.to(device)


def gather(tensors: Tree, rows: th.Tensor) -> Tree:
    """Return the given rows of every tensor, on the device of ``rows``."""

    def select_rows(tensor: th.Tensor) -> th.Tensor:
        if tensor.ndim > 3:
            return _gather_images(tensor, rows.to(tensor.device)).to(rows.device)
        if tensor.is_cpu == rows.is_cpu:
            return tensor.index_select(0, rows)
        return tensor.index_select(0, rows.to(tensor.device)).to(rows.device)

    return tree_map(select_rows, tensors)


def _gather_images(images: th.Tensor, rows: th.Tensor) -> th.Tensor:
    """Copy whole frames in their stored layout, and keep a memory-mapped file out of the resident memory."""
    if not images.is_contiguous() and (channels_last := images.movedim(-3, -1)).is_contiguous():
        selected = channels_last.index_select(0, rows).movedim(-1, -3)
    else:
        selected = images.index_select(0, rows)
    if images.is_cpu and (array := _IMAGE_ARRAYS.get(images)) is not None:
        release_pages(array)
    return selected


def gather_windows(tensors: Tree, rows: th.Tensor) -> Tree:
    """Apply :func:`gather` to ``rows`` of any shape, which replaces the first axis."""
    return tree_map(lambda flat: flat.unflatten(0, rows.shape), gather(tensors, rows.flatten()))
