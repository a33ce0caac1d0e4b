"""Which cameras of a robot dataset are read, and at which size."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from gymnasium import spaces

from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.demonstrations import Keys, get_entry_name, select_keys
from sb3_rvs.data.storage import memory
from sb3_rvs.data.storage.frames import CAMERA_SIZES_KEY, ImageSize, stack_frames

#: The metadata keys for the cameras that were not read, and for whether training needs the user to confirm that.
OMITTED_CAMERAS_KEY, UNCONFIRMED_KEY = "omitted_cameras", "omitted_cameras_unconfirmed"


class StoredArray(Protocol):
    """A NumPy, hdf5 or zarr array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: slice, /) -> object: ...


def is_camera(array: StoredArray, channel_counts: Collection[int] = (3,)) -> bool:
    """Return whether the rows of ``array`` are uint8 images, with their channels first or last."""
    shape = array.shape
    return array.dtype == np.uint8 and len(shape) == 4 and (shape[1] in channel_counts or shape[3] in channel_counts)


def get_image_sizes(space: spaces.Space | None) -> dict[str, ImageSize]:
    """Return the size of each uint8 image in ``space`` by its key, which is empty unless ``space`` is a Dict."""
    sizes = {}
    for key, part in space.items() if isinstance(space, spaces.Dict) else [("", space)]:
        if isinstance(part, spaces.Box) and part.dtype == np.uint8 and len(part.shape) == 3:
            height, width = part.shape[:2] if part.shape[2] <= part.shape[0] else part.shape[1:]
            sizes[key] = height, width
    return sizes


def fit_camera_spaces(
    space: spaces.Space, resized: spaces.Space, camera_sizes: Mapping[str, Sequence[int]], key: str = ""
) -> spaces.Space:
    """Return ``space``, in which each image that has its camera's original size has its size in ``resized``."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(name, fit_camera_spaces(x, resized, camera_sizes, name)) for name, x in space.items()])
    original, size = get_image_sizes(space).get(""), get_image_sizes(resized).get(key)
    if size is None or original != tuple(camera_sizes.get(key, ())):
        return space
    assert space.shape is not None
    shape = (*size, space.shape[2]) if space.shape[:2] == original else (space.shape[0], *size)
    return spaces.Box(0, 255, shape, np.uint8)


def check_cameras_confirmed(dataset: OfflineDataset) -> None:
    """Raise ``ValueError`` if ``dataset`` lacks cameras that its source has, and the user did not choose that."""
    if dataset.metadata.get(UNCONFIRMED_KEY):
        raise ValueError(
            f"The dataset's cameras {dataset.metadata[OMITTED_CAMERAS_KEY]} were not read, so the policy could not see "
            "the scene. Pass its path to 'MultiInputPolicy', or image_size=(96, 96) to load_dataset (in a command, "
            "--image-size 96 96). To train without cameras, list the other observations in observation_keys."
        )


@dataclass
class CameraReader:
    """Selects and resizes the cameras during one read of a dataset.

    :param image_size: The user's size for all cameras.
    :param space: The observation space that the data must fit, if any. It determines the default keys and sizes.
    :param uses_images: Whether the policy is meant for images. This applies only if ``space`` is None.
    """

    image_size: ImageSize | None = None
    space: spaces.Space | None = None
    uses_images: bool = False
    _original_sizes: dict[str, ImageSize] = field(default_factory=dict, init=False)

    @property
    def is_enabled(self) -> bool:
        """Whether the default keys include the cameras."""
        return bool(self.image_size or (self.uses_images if self.space is None else get_image_sizes(self.space)))

    def select_keys(
        self, requested: Keys, available: Collection[str], default: Sequence[str], cameras: Sequence[str]
    ) -> list[str]:
        """Return the keys to read. ``default`` are the default low-dimensional keys, and ``cameras`` the images."""
        keys_by_name = {get_entry_name(key): key for key in available}
        if isinstance(self.space, spaces.Dict) and self.space.keys() <= keys_by_name.keys():
            default = [keys_by_name[name] for name in self.space]
        elif self.is_enabled or not default:
            default = cameras if "" in get_image_sizes(self.space) else [*default, *cameras]
        return select_keys(requested, available, default)

    def stack(self, key: str, frames: Iterable[np.ndarray]) -> np.ndarray:
        """Return the ``(H, W, C)`` ``frames`` of the camera ``key`` as one resized array."""
        sizes = get_image_sizes(self.space)
        size = self.image_size or sizes.get(get_entry_name(key)) or next(iter(sizes.values()), None)
        stacked, original_size = stack_frames(frames, size)
        self._original_sizes.setdefault(get_entry_name(key), original_size)
        return stacked

    def should_resize(self, array: StoredArray) -> bool:
        """Return whether to read ``array`` with :meth:`resize`. Otherwise, it keeps its stored size and layout."""
        return self.is_enabled and is_camera(array, (1, 3, 4)) and array.shape[0] > 0

    def resize(self, key: str, array: StoredArray) -> np.ndarray:
        """Read the camera ``key`` from ``array`` in chunks, and return its resized frames with their channels last."""
        chunks = (np.asarray(array[rows]) for rows in memory.iter_row_slices(array))
        if array.shape[1] < array.shape[3] and array.shape[3] > 4:
            chunks = (np.moveaxis(chunk, 1, 3) for chunk in chunks)
        return self.stack(key, (frame for chunk in chunks for frame in chunk))

    def report_omitted(
        self, dataset: OfflineDataset, requested: Keys, keys: list[str], cameras: list[str], has_frames: bool = True
    ) -> None:
        """Record the ``cameras`` that are not among ``keys``, and warn unless the user chose the keys."""
        if not (omitted := [name for name in cameras if name not in keys]):
            return
        dataset.metadata[OMITTED_CAMERAS_KEY] = omitted
        if requested is None and self.space is None and not self.is_enabled:
            dataset.metadata |= {UNCONFIRMED_KEY: True} if has_frames else {}
            remedy = "image_size=(96, 96) to read them" if has_frames else "a copy that has the video files"
            warnings.warn(
                f"The cameras {omitted} are not read, so a policy sees only {keys}. Pass {remedy}, or "
                f"observation_keys={keys} to confirm that.",
                stacklevel=2,
            )

    def finish(self, dataset: OfflineDataset) -> OfflineDataset:
        """Give the entries of ``dataset`` the names in ``space``, and record the original size of resized cameras."""
        if not self._original_sizes:
            if self.image_size:
                raise ValueError(
                    f"image_size={self.image_size} was passed, but no selected observation is a camera with 8-bit "
                    "frames. Add a camera to observation_keys, or remove image_size."
                )
            return dataset
        names, metadata = self._match_names(dataset.observation_space), dict(dataset.metadata)
        for name, size in self._original_sizes.items():
            if size != dataset.observations[name].shape[1:3]:
                metadata.setdefault(CAMERA_SIZES_KEY, {})[names[name]] = list(size)
        observations = {names[name]: rows for name, rows in dataset.observations.items()}
        entries = {new_name: dataset.observation_space[name] for name, new_name in names.items()}  # type: ignore[index]
        if entries.keys() == {""}:
            result = replace(dataset, observations=observations[""], observation_space=entries[""], metadata=metadata)
        else:
            result = replace(
                dataset, observations=observations, observation_space=spaces.Dict(entries), metadata=metadata
            )
        result.action_type_inferred = dataset.action_type_inferred
        return result

    def _match_names(self, own_space: spaces.Space) -> dict[str, str]:
        """Map each entry to its name in ``space``. A name changes only if it is the only image or the only vector."""
        assert isinstance(own_space, spaces.Dict)
        names = {name: name for name in own_space}
        own_images, images = get_image_sizes(own_space).keys(), get_image_sizes(self.space).keys()
        expected = set(self.space) if isinstance(self.space, spaces.Dict) else set(images)
        if len(expected) == len(names):
            for own, other in ((own_images, images), (names.keys() - own_images, expected - images)):
                names |= dict(zip(own, other, strict=True)) if len(own) == len(other) == 1 else {}
        return names if set(names.values()) == expected else {name: name for name in own_space}
