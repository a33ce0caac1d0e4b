"""Writers of small robot datasets whose frames show their own number."""

import io
import json

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

FPS, BIT_COUNT, SIZE = 30, 12, (48, 192)
FRONT, WRIST = "observation.images.front", "observation.images.wrist"


def get_number(episode, frame_index, camera_index=0):
    return 2048 * camera_index + 64 * episode + frame_index


def draw_number(number, size=SIZE):
    """Return an RGB frame with one stripe per bit of ``number``: yellow for 1, blue for 0."""
    bits = (number >> (np.arange(size[1]) * BIT_COUNT // size[1])) & 1
    return np.tile(np.array([[20, 20, 200], [235, 235, 40]], np.uint8)[bits], (size[0], 1, 1))


def read_numbers(frames):
    """Invert ``draw_number`` for ``(N, H, W, 3)`` frames of any size. Swapped color channels give other numbers."""
    centers = ((np.arange(BIT_COUNT) + 0.5) * frames.shape[2] / BIT_COUNT).astype(int)
    return ((frames[:, frames.shape[1] // 2, centers, 0] > 128) @ (1 << np.arange(BIT_COUNT))).tolist()


def encode_image(frame, image_format="PNG"):
    Image.fromarray(frame).save(buffer := io.BytesIO(), image_format)
    return buffer.getvalue()


def write_video(path, numbers, size=SIZE, first_pts=0, **container_options):
    """Write H.264 with B-frames and open groups of 10 pictures, so that decoding and display order differ."""
    path.parent.mkdir(parents=True, exist_ok=True)
    parameters = "keyint=10:scenecut=0:bframes=3:b-adapt=0:open-gop=1:threads=1"
    with av.open(str(path), "w", options=container_options) as container:
        stream = container.add_stream("libx264", FPS, {"preset": "superfast", "x264-params": parameters})
        stream.codec_context.height, stream.codec_context.width = size
        for index, number in enumerate(numbers):
            frame = av.VideoFrame.from_ndarray(draw_number(number, size))
            frame.pts = first_pts + index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def write_camera_lerobot(root, lengths, version="v3.0", dtype="video", edit=list, cameras=(FRONT, WRIST), size=SIZE):
    """Write a LeRobot dataset whose state and action are the frame's number. Version 3 has 3 episodes per file."""
    is_v3, rows, episodes, videos = version.startswith("v3"), [], [], {}
    video_path = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    video_path = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4" if is_v3 else video_path
    for episode, length in enumerate(lengths):
        episodes.append({"episode_index": episode, "length": length})
        for index in range(length):
            state = [float(get_number(episode, index))]
            row = {"observation.state": state, "action": state, "timestamp": np.float32(index / FPS), "task_index": 0}
            rows.append(row | {"episode_index": episode, "frame_index": index})
        for camera_index, camera in enumerate(cameras):
            numbers = [get_number(episode, index, camera_index) for index in range(length)]
            fields = {"chunk_index": 0, "file_index": episode // 3}
            path = video_path.format(video_key=camera, episode_chunk=episode // 2, episode_index=episode, **fields)
            start = len(videos.setdefault(path, [])) / FPS
            videos[path] += numbers
            fields |= {"from_timestamp": start, "to_timestamp": start + length / FPS}
            episodes[-1] |= {f"videos/{camera}/{name}": value for name, value in fields.items() if is_v3}
            for row, number in zip(rows[-length:], numbers, strict=True) if dtype == "image" else ():
                content = encode_image(draw_number(number, size), "JPEG" if camera_index else "PNG")
                row[camera] = {"bytes": content, "path": "frame.png"}
    for path, numbers in videos.items() if dtype == "video" else ():
        write_video(root / path, numbers, size)
    rows = edit(rows)
    (root / "data/chunk-000").mkdir(parents=True)
    for index in range(2):  # Each episode spans both files, and is stored in reverse.
        table = pa.Table.from_pylist(rows[index::2][::-1])
        pq.write_table(table, root / f"data/chunk-000/file-00{index}.parquet", row_group_size=20)
    (root / "meta/episodes/chunk-000").mkdir(parents=True)
    tasks = [{"task_index": index, "task": name} for index, name in enumerate(("push", "lift", "open"))]
    if is_v3:
        pq.write_table(pa.Table.from_pylist(episodes), root / "meta/episodes/chunk-000/file-000.parquet")
        pq.write_table(pa.Table.from_pylist(tasks), root / "meta/tasks.parquet")
    else:
        (root / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, episodes)))
        (root / "meta/tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    features = {name: {"dtype": "float32", "shape": [1]} for name in ("observation.state", "action", "task_index")}
    features |= {camera: {"dtype": dtype, "shape": [*size, 3]} for camera in cameras}
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 2, "video_path": video_path, "features": features}
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def write_aloha(directory, lengths, is_compressed=False):
    """Write the episodes 0, 1 and so on, with the cameras ``top`` and ``wrist``."""
    for episode, length in enumerate(lengths):
        with h5py.File(directory / f"episode_{episode}.hdf5", "w") as file:
            states = np.array([[get_number(episode, index), 0.0] for index in range(length)])
            file["action"], file["observations/qpos"], file["observations/qvel"] = states + 1, states, -states
            for camera_index, camera in enumerate(("top", "wrist")):
                frames = [draw_number(get_number(episode, index, camera_index)) for index in range(length)]
                if is_compressed:  # This equals cv2.imencode of an RGB frame, padded with zeros.
                    contents = [encode_image(frame[..., ::-1], "JPEG").ljust(4000, b"\0") for frame in frames]
                    frames = [np.frombuffer(content, np.uint8) for content in contents]
                file[f"observations/images/{camera}"] = np.array(frames)
    return directory
