"""Decoding of the video frames at given times, with PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sb3_rvs.common.extras import import_optional

if TYPE_CHECKING:
    from av.container import InputContainer

# FFmpeg also reads playlists, which could make it open other files or URLs.
_OPTIONS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "file"}


class Video:
    """The index of a video file's frames. Building it reads the packets, but decodes none.

    A frame is identified by its presentation timestamp (PTS), because B-frames are not stored in display order.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as container:
            stream = container.streams.video[0]
            packets = [
                (packet.pts, packet.pts if packet.dts is None else packet.dts, packet.is_keyframe, packet.is_discard)
                for packet in container.demux(stream)
                if packet.pts is not None and not packet.is_corrupt
            ]
            time_base = float(stream.time_base or 0)
        pts, dts, is_keyframe, is_discarded = np.array(sorted(packets), np.int64).reshape(-1, 4).T
        self._keyframe_pts, self._keyframe_dts = pts[is_keyframe == 1], dts[is_keyframe == 1]
        self._pts = pts[is_discarded == 0]
        if not (len(self._pts) and len(self._keyframe_pts)):
            raise ValueError("it has no frames.")
        self._times = (self._pts - self._pts[0]) * time_base

    @contextmanager
    def _open(self) -> Iterator[InputContainer]:
        av = import_optional("av", "video", "Reading a video")
        try:
            with av.open(str(self.path.absolute()), container_options=_OPTIONS) as container:
                if not container.streams.video:
                    raise ValueError("it has no video stream.")
                yield container
        except av.FFmpegError as error:
            raise ValueError(f"it is truncated, corrupted or in another format ({error.strerror}).") from error

    def find_frames(self, times: np.ndarray, tolerance: float) -> np.ndarray:
        """Return the PTS of the frame at each time. ``times`` and ``tolerance`` are seconds from the first frame."""
        indices = np.minimum(np.searchsorted(self._times, times - tolerance), len(self._times) - 1)
        errors = self._times[indices] - times
        if (missing := np.flatnonzero(np.abs(errors) > tolerance)).size:
            time, end = times[missing[0]], self._times[-1]
            if time > end:
                raise ValueError(f"it is truncated: its last frame is at {end:.3f} s, but a row is at {time:.3f} s.")
            raise ValueError(f"it has no frame for the row at {time:.3f} s.")
        return self._pts[indices]

    def iter_frames(self, pts: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the frames with the strictly increasing ``pts``, as RGB arrays of shape ``(H, W, 3)``."""
        keyframe_index, count = int(np.searchsorted(self._keyframe_pts, pts[0], "right")) - 1, 0
        with self._open() as container:
            from av.video.reformatter import VideoReformatter

            stream, reformatter = container.streams.video[0], VideoReformatter()
            stream.codec_context.thread_type = "AUTO"
            if keyframe_index > 0:  # Demuxers seek by PTS or by DTS, and the DTS is never the later one.
                container.seek(int(self._keyframe_dts[keyframe_index]), stream=stream)
            for frame in container.decode(stream):
                if frame.pts is None or frame.pts < pts[count]:
                    continue
                if frame.pts > pts[count] or frame.is_corrupt:
                    break
                yield reformatter.reformat(frame, format="rgb24").to_ndarray()
                if (count := count + 1) == len(pts):
                    return
        time = self._times[np.searchsorted(self._pts, pts[count])]
        raise ValueError(f"it is corrupted: the frame at {time:.3f} s cannot be decoded.")
