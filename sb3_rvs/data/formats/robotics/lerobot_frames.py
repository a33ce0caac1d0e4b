"""The frames of a LeRobot dataset's rows, from video files or from images inside the Parquet files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from sb3_rvs.data.formats.robotics.cameras import CameraReader
from sb3_rvs.data.formats.robotics.episode_selection import describe_omission
from sb3_rvs.data.formats.robotics.lerobot_metadata import Metadata, import_parquet
from sb3_rvs.data.storage import memory
from sb3_rvs.data.storage.frames import decode_image
from sb3_rvs.data.storage.video import Video
from sb3_rvs.data.validation import wrap_read_errors

type Table = dict[str, np.ndarray]

# The largest difference between the times of a row and its frame, as a fraction of the frame interval.
_TOLERANCE = 0.25
_IMAGE_BATCH_SIZE = 16


class FrameReader:
    """Locates the frame of each row of ``table``, which raises ``ValueError`` for a missing one, and reads frames.

    :param table: The selected rows of all files, in the order of the files.
    :param file_rows: The indices of the selected rows in each file.
    :param keys: The selected observation keys.
    """

    def __init__(
        self,
        metadata: Metadata,
        table: Table,
        file_rows: dict[Path, np.ndarray],
        keys: list[str],
        cameras: CameraReader,
    ) -> None:
        self._metadata, self._table, self._keys, self._cameras = metadata, table, keys, cameras
        self._episodes, self._frame_indices = table["episode_index"], table["frame_index"]
        self._videos: dict[Path, Video] = {}
        self._pts = self._find_video_frames([key for key in keys if metadata.cameras.get(key) == "video"])
        self._images = {
            key: cameras.stack(key, self._iter_images(key, file_rows))
            for key in keys
            if metadata.cameras.get(key) == "image"
        }

    def read(self, camera: str, rows: np.ndarray) -> np.ndarray:
        """Return the resized frames of ``rows``, which are consecutive frames of one episode."""
        if camera in self._images:
            return memory.gather_rows(self._images[camera], rows)
        path, _, _ = self._locate_video(episode := int(self._episodes[rows[0]]), camera)

        def iter_frames() -> Iterator[np.ndarray]:
            with self._explain_errors(episode, camera), wrap_read_errors(path):
                yield from self._videos[path].iter_frames(self._pts[camera][rows])

        return self._cameras.stack(camera, iter_frames())

    def _find_video_frames(self, cameras: list[str]) -> Table:
        """Return each row's PTS in each camera's video. All files are checked before any is decoded."""
        pts = {camera: np.zeros(len(self._episodes), np.int64) for camera in cameras}
        failures: dict[tuple[int, str], ValueError] = {}
        order = np.lexsort((self._frame_indices, self._episodes))
        for rows in np.split(order, np.flatnonzero(np.diff(self._episodes[order])) + 1):
            for camera in cameras:
                try:
                    pts[camera][rows] = self._find_episode_frames(camera, rows)
                except ValueError as error:
                    failures[int(self._episodes[rows[0]]), camera] = error
        if failures:
            raise self._make_error(failures) from next(iter(failures.values()))
        return pts

    def _find_episode_frames(self, camera: str, rows: np.ndarray) -> np.ndarray:
        path, start, end = self._locate_video(int(self._episodes[rows[0]]), camera)
        if not isinstance(fps := self._metadata.info.get("fps"), int | float) or not fps > 0:
            raise ValueError(f"'fps' in meta/info.json must be a positive number, not {fps!r}.")
        if not path.is_file():
            raise ValueError(f"The video {path} does not exist.")
        with wrap_read_errors(path):
            video = self._videos[path] = self._videos.get(path) or Video(path)
            times, tolerance = self._frame_indices[rows] / fps, _TOLERANCE / fps
            if "timestamp" in self._table:
                timestamps = self._table["timestamp"][rows, 0].astype(np.float64)
                # Irregular timestamps come from a recorder's clock, and its video has one frame per frame_index.
                times = timestamps if _is_regular(timestamps * fps) else times
            if start + times[-1] > end - tolerance:
                raise ValueError(f"the episode has {end - start:.3f} s of it, but a row is at {times[-1]:.3f} s.")
            return video.find_frames(start + times, tolerance)

    def _locate_video(self, episode: int, camera: str) -> tuple[Path, float, float]:
        """Return the video file, and the episode's start and end time in it."""
        info, row, prefix = self._metadata.info, self._metadata.episodes.get(episode, {}), f"videos/{camera}/"
        try:
            if info["codebase_version"].startswith("v2"):
                fields = {"episode_index": episode, "episode_chunk": episode // info.get("chunks_size", 1000)}
                start, end = 0.0, np.inf
            else:
                fields = {name: int(row[prefix + name]) for name in ("chunk_index", "file_index")}
                start, end = float(row[f"{prefix}from_timestamp"]), float(row.get(f"{prefix}to_timestamp", np.inf))
            return self._metadata.directory / info["video_path"].format(video_key=camera, **fields), start, end
        except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"meta/episodes and 'video_path' do not locate its video ({error!r}).") from error

    def _iter_images(self, camera: str, file_rows: dict[Path, np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the decoded image of each row of the table."""
        cells = (cell for path, rows in file_rows.items() for cell in _iter_cells(path, camera, set(rows.tolist())))
        for cell, episode, index in zip(cells, self._episodes.tolist(), self._frame_indices.tolist(), strict=True):
            with self._explain_errors(episode, camera):
                source = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
                if not isinstance(source, bytes | str):
                    raise ValueError(f"Frame {index} has no image.")
                source = source if isinstance(source, bytes) else self._metadata.directory / source
                yield decode_image(source, f"of frame {index}" if isinstance(source, bytes) else str(source))

    @contextmanager
    def _explain_errors(self, episode: int, camera: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise self._make_error({(episode, camera): error}) from error

    def _make_error(self, failures: dict[tuple[int, str], ValueError]) -> ValueError:
        (episode, camera), error = next(iter(failures.items()))
        others = (
            f" In all, {len(failures)} pairs of an episode and a camera are unreadable." if len(failures) > 1 else ""
        )
        remedy = describe_omission(failures, np.unique(self._episodes).tolist(), self._keys, self._metadata.cameras)
        return ValueError(f"In episode {episode}, camera '{camera}': {error}{others} {remedy}")


def _is_regular(positions: np.ndarray) -> bool:
    """Return whether ``positions`` are close to strictly increasing integers."""
    indices = np.rint(positions)
    errors = np.abs(positions - indices)
    return bool((errors <= _TOLERANCE).all() and (np.diff(indices) > 0).all())


def _iter_cells(path: Path, column: str, rows: set[int]) -> Iterator[object]:
    """Yield the cells of ``column`` in the given ``rows``, without loading the whole column."""
    with wrap_read_errors(path), import_parquet().ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
        if column not in file.schema_arrow.names:
            raise ValueError(f"It has no column '{column}'. Omit that camera from observation_keys.")
        batches = file.iter_batches(_IMAGE_BATCH_SIZE, columns=[column], use_threads=False)
        cells = (cell for batch in batches for cell in batch.column(0))
        yield from (cell.as_py() for index, cell in enumerate(cells) if index in rows)
