"""Limits on what a file can declare, so that reading it takes time and memory in proportion to its size."""

import io
import math
import zipfile
from collections.abc import Mapping
from typing import IO, Any

import torch as th
from gymnasium import spaces
from torch.overrides import TorchFunctionMode

from sb3_rvs.common.checks import check_structure

MIB = 2**20
# A zip's entries may expand to MAX_COMPRESSION_RATIO times the file's size, plus EXPANSION_MARGIN bytes.
MAX_COMPRESSION_RATIO, EXPANSION_MARGIN = 20, 64 * MIB
# A policy's constructor may allocate MAX_ALLOCATION_RATIO times the stored bytes and tensors, plus these margins.
# A user's class gets a larger one, because it may build a whole backbone and keep only its first layers.
MAX_ALLOCATION_RATIO, TENSOR_COUNT_MARGIN = 4, 2000
BYTE_MARGIN, USER_CLASS_BYTE_MARGIN = 16 * MIB, 4096 * MIB
_LIBRARY_MODULES = ("sb3_rvs.", "stable_baselines3.", "torch.")
_TENSOR_FACTORIES = (th.empty, th.zeros, th.ones, th.full, th.rand, th.randn, th.eye, th.arange)


class SizeLimitedReader:
    """Reads a zip and the ``torch.save`` files in it, which are zips too, under one limit on their expanded size."""

    def __init__(self, file: IO[bytes]) -> None:
        self._max_bytes = MAX_COMPRESSION_RATIO * file.seek(0, io.SEEK_END) + EXPANSION_MARGIN
        self._expanded_bytes = 0

    def open_zip(self, file: IO[bytes]) -> zipfile.ZipFile:
        """Open ``file`` after checking the sizes that its entries declare."""
        archive = zipfile.ZipFile(file)
        self._expanded_bytes += sum(entry.file_size for entry in archive.infolist())
        if self._expanded_bytes > self._max_bytes:
            raise ValueError(
                f"Its entries expand to {self._expanded_bytes // MIB:,} MiB, above the limit of "
                f"{self._max_bytes // MIB:,} MiB for a file of this size. If you trust it, repack it uncompressed."
            )
        # zipfile does not bound the output of its other decompressors.
        if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in archive.infolist()):
            raise ValueError("Its compression method is not supported. Repack it uncompressed or with deflate.")
        return archive

    @staticmethod
    def read_entry(archive: zipfile.ZipFile, name: str) -> bytes:
        """Unlike ``ZipFile.read``, stop decompressing at the entry's declared size."""
        with archive.open(name) as entry:
            return entry.read(archive.getinfo(name).file_size + 1)

    def load_tensors(self, file: IO[bytes], weights_only: bool = True) -> Any:
        """Apply ``torch.load`` under the limits, onto the CPU."""
        self.open_zip(file).close()
        byte_count = file.seek(0, io.SEEK_END)
        file.seek(0)
        content = th.load(file, map_location="cpu", weights_only=weights_only)
        check_structure(content, "Its content", max_values=byte_count)
        return content


class _AllocationLimit(TorchFunctionMode):
    """Raises before a tensor factory of the current thread exceeds the remaining bytes or tensors."""

    def __init__(self, byte_count: int, tensor_count: int, message: str) -> None:
        super().__init__()
        self._byte_count, self._tensor_count, self._message = byte_count, tensor_count, message

    def __torch_function__(self, func: Any, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        kwargs = kwargs or {}
        if func in _TENSOR_FACTORIES and kwargs.get("out") is None:
            try:
                declared = func(*args, **kwargs | {"device": "meta"})
            except (OverflowError, RuntimeError, TypeError) as error:  # a size that overflows int64
                raise ValueError(self._message) from error
            self._byte_count -= declared.numel() * declared.element_size()
            self._tensor_count -= 1
            if min(self._byte_count, self._tensor_count) < 0:
                raise ValueError(self._message)
        return func(*args, **kwargs)


def limit_allocations(
    state_dict: Mapping[str, object], policy_class: type, arguments: Mapping[str, object], location: object
) -> TorchFunctionMode:
    """Return a context manager in which building a policy far larger than ``state_dict`` raises ``ValueError``.

    :param arguments: The policy's arguments, including ``action_space``.
    :param location: The file that ``state_dict`` was read from, for the error message.
    """
    storages = [value.untyped_storage() for value in state_dict.values() if isinstance(value, th.Tensor)]
    stored_bytes = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    message = (
        f"The weights in {location} do not fit the policy's settings: the spaces and policy_kwargs declare a far "
        f"larger policy than the stored {len(storages)} tensors of {stored_bytes:,} bytes. Load an unedited file, "
        "with the architecture that it was saved with."
    )
    # Heads allocate NumPy arrays of the action's shape before their first tensor.
    if isinstance(space := arguments["action_space"], spaces.Space) and math.prod(space.shape or ()) > stored_bytes:
        raise ValueError(message)
    classes = filter(None, (policy_class, arguments.get("features_extractor_class")))
    has_user_class = any(not getattr(cls, "__module__", "").startswith(_LIBRARY_MODULES) for cls in classes)
    byte_count = MAX_ALLOCATION_RATIO * stored_bytes + (USER_CLASS_BYTE_MARGIN if has_user_class else BYTE_MARGIN)
    return _AllocationLimit(byte_count, MAX_ALLOCATION_RATIO * len(storages) + TENSOR_COUNT_MARGIN, message)
