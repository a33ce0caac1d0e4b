"""LeRobot's videos, embedded images and tasks."""

import shutil
import tracemalloc

import av
import numpy as np
import pytest
from camera_files import (
    FPS,
    FRONT,
    SIZE,
    WRIST,
    get_number,
    read_numbers,
    write_camera_lerobot,
    write_video,
)
from gymnasium import spaces

from sb3_rvs import load_dataset
from sb3_rvs.data.storage import memory

LENGTHS = [13, 7, 24, 1, 19]
STATE = "observation.state"


def assert_aligned(data, cameras=(FRONT, WRIST)):
    numbers = data.observations[STATE][:, 0].astype(int)
    assert set(data.observations) - {"task_index"} == {STATE, *cameras}
    for camera in cameras:
        assert read_numbers(data.observations[camera]) == (numbers + get_number(0, 0, camera == WRIST)).tolist()
    np.testing.assert_array_equal(numbers[np.arange(data.n_transitions) + data.step_episodes], data.actions[:, 0])


def follow_remedy(path, error, index=0):
    """Load ``path`` with the arguments that the message of ``error`` suggests."""
    arguments = str(error.value).split("load_dataset with ")[index + 1].split(" to omit")[0]
    arguments = arguments.replace("no image_size", "image_size=None").replace(" and ", ", ")
    return load_dataset(path, **{"image_size": (8, 24)} | eval(f"dict({arguments})"))


@pytest.mark.parametrize("dtype", ["video", "image"])
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_frames_are_aligned_with_rows(tmp_path, version, dtype):
    data = load_dataset(write_camera_lerobot(tmp_path, LENGTHS, version, dtype), image_size=(20, 36))
    assert_aligned(data)
    assert data.episode_lengths.tolist() == LENGTHS
    assert data.observation_space[FRONT] == spaces.Box(0, 255, (20, 36, 3), np.uint8)
    assert data.metadata["camera_sizes"] == {FRONT: list(SIZE), WRIST: list(SIZE)}
    subset = load_dataset(tmp_path, observation_keys=[WRIST, STATE], episodes=np.array([4, 2]))
    assert_aligned(subset, [WRIST])
    assert subset.episode_lengths.tolist() == [24, 19] and subset.observation_space[WRIST].shape == (48, 96, 3)


def test_written_video_has_b_frames(tmp_path):
    write_video(tmp_path / "a.mp4", range(12))
    with av.open(tmp_path / "a.mp4") as container:
        pts = [packet.pts for packet in container.demux() if packet.pts is not None]
    assert pts != sorted(pts)


@pytest.mark.parametrize(("version", "dtype"), [("v2.1", "video"), ("v3.0", "video"), ("v3.0", "image")])
def test_frames_are_aligned_if_rows_are_missing(tmp_path, version, dtype):
    write_camera_lerobot(tmp_path, [13, 24], version, dtype, lambda rows: [r for r in rows if r["frame_index"] % 3])
    with pytest.warns(UserWarning, match="lack frames"):
        data = load_dataset(tmp_path, image_size=(8, 24))
    assert_aligned(data)
    assert data.n_transitions == 24


@pytest.mark.parametrize(
    "edit",
    [
        lambda rows: [row | {"frame_index": row["frame_index"] - 5} for row in rows if row["frame_index"] >= 5],
        lambda rows: [row | {"timestamp": row["frame_index"] / FPS * 1.13} for row in rows],
        lambda rows: [row | {"timestamp": 0.0} for row in rows],
        lambda rows: [{name: value for name, value in row.items() if name != "timestamp"} for row in rows],
    ],
    ids=["renumbered frames", "drifting clock", "constant timestamps", "no timestamps"],
)
@pytest.mark.filterwarnings("ignore:.*lack frames")
def test_regular_timestamps_locate_frames_and_otherwise_frame_indices(tmp_path, edit):
    assert_aligned(load_dataset(write_camera_lerobot(tmp_path, [13, 24], edit=edit), image_size=(8, 24)))


def test_video_may_start_at_a_later_time(tmp_path):
    write_camera_lerobot(tmp_path, [13, 24], cameras=[FRONT])
    write_video(next(tmp_path.rglob("*.mp4")), [*range(13), *range(64, 88)], first_pts=7)
    assert_aligned(load_dataset(tmp_path, image_size=(8, 24)), [FRONT])


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-400])


def truncate_streamable_file(path):
    write_video(path, range(24), movflags="faststart")
    truncate_file(path)


def overwrite_packet(path):
    with av.open(path) as container:
        start, size = [(packet.pos, packet.size) for packet in container.demux()][5]
    content = path.read_bytes()
    path.write_bytes(content[:start] + bytes(size) + content[start + size :])


@pytest.fixture(scope="module")
def version_2(tmp_path_factory):
    return write_camera_lerobot(tmp_path_factory.mktemp("lerobot"), LENGTHS, "v2.1")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "does not exist"),
        (lambda path: write_video(path, range(23)), r"truncated: its last frame is at 0\.733 s"),
        (truncate_file, "truncated"),
        (truncate_streamable_file, "truncated|no frame"),
        (overwrite_packet, "corrupted"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.write_text("ffconcat version 1.0\nfile episode_000003.mp4\n"), "another format"),
    ],
)
def test_unreadable_video_raises_with_working_remedies(version_2, tmp_path, damage, cause):
    path = shutil.copytree(version_2, tmp_path / "copy")
    damage(path / f"videos/chunk-001/{WRIST}/episode_000002.mp4")
    with pytest.raises(ValueError, match=f"In episode 2, camera '{WRIST}': .*episode_000002.mp4.*({cause})") as error:
        load_dataset(path, image_size=(8, 24))
    assert follow_remedy(path, error).episode_lengths.tolist() == [13, 7, 1, 19]
    assert_aligned(follow_remedy(path, error, 1), [FRONT])


def test_rows_beyond_their_episode_in_a_shared_video_raise(tmp_path):
    write_camera_lerobot(
        tmp_path, [5, 5], cameras=[FRONT], edit=lambda rows: [*rows, rows[4] | {"frame_index": 5, "timestamp": 5 / FPS}]
    )
    with pytest.raises(ValueError, match=r"In episode 0, camera .* has 0\.167 s") as error:
        load_dataset(tmp_path, image_size=(8, 24))
    assert follow_remedy(tmp_path, error, 1).observation_space.shape == (1,)


@pytest.mark.parametrize("cell", [None, {"bytes": b"text", "path": None}, {"bytes": None, "path": "absent.png"}])
def test_unreadable_embedded_image_raises(tmp_path, cell):
    write_camera_lerobot(tmp_path, [3, 2], dtype="image", edit=lambda rows: [*rows[:-1], rows[-1] | {WRIST: cell}])
    with pytest.raises(ValueError, match=f"In episode 1, camera '{WRIST}'") as error:
        load_dataset(tmp_path, image_size=(8, 24))
    assert follow_remedy(tmp_path, error).episode_lengths.tolist() == [3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"episodes": [1, 9]}, r"episodes lists 9, but the dataset has only \[\*range\(0, 5\)\]"),
        *(({"episodes": value}, "episodes") for value in (3, "12", [], [-1], [0.5], [True, False])),
        ({"image_size": (8, 8), "observation_keys": STATE}, "no selected observation is a camera"),
    ],
)
def test_invalid_selection_raises(version_2, arguments, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(version_2, **arguments)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_several_tasks_become_a_discrete_entry(tmp_path, version):
    def edit(rows):
        return [row | {"task_index": row["episode_index"]} for row in rows]

    data = load_dataset(write_camera_lerobot(tmp_path, [3, 2], version, edit=edit, cameras=()))
    assert data.observation_space["task_index"] == spaces.Discrete(3)
    assert data.observations["task_index"].tolist() == [0, 0, 0, 0, 1, 1, 1]
    assert data.metadata["tasks"] == ["push", "lift", "open"]
    assert (
        load_dataset(tmp_path, observation_space=data.observation_space, episodes=[1])[0]
        .observations["task_index"]
        .all()
    )
    assert load_dataset(tmp_path, observation_keys=STATE).observation_space.shape == (1,)
    vector = load_dataset(tmp_path, observation_keys=[STATE, "task_index"], observation_space=spaces.Box(0, 99, (2,)))
    assert vector[1].observations[0].tolist() == [64, 1]
    with pytest.raises(ValueError, match=r"2 tasks.*'task_index'"):
        load_dataset(tmp_path, observation_space=spaces.Box(0, 99, (1,)))


@pytest.mark.parametrize("version", ["v2.2", "v3.10"])
def test_newer_minor_version_is_read(tmp_path, version):
    write_camera_lerobot(tmp_path, [3, 2], version)
    with pytest.warns(UserWarning, match=f"{version} is read as"):
        assert_aligned(load_dataset(tmp_path, image_size=(8, 24)))


def test_frames_and_camera_sizes_survive_cache_and_save(version_2, tmp_path):
    expected = load_dataset(version_2, image_size=(20, 36))
    load_dataset(version_2, image_size=(20, 36), cache=tmp_path / "cache").save(tmp_path / "saved")
    for data in (
        load_dataset(version_2, image_size=[20, 36], cache=tmp_path / "cache"),
        load_dataset(tmp_path / "saved"),
    ):
        np.testing.assert_equal(data.observations, expected.observations)
        assert data.metadata["camera_sizes"] == expected.metadata["camera_sizes"]
    with pytest.raises(ValueError, match="stale"):
        load_dataset(version_2, image_size=(20, 24), cache=tmp_path / "cache")


@pytest.mark.parametrize(("dtype", "uses_cache"), [("video", False), ("video", True), ("image", False)])
def test_allocated_memory_does_not_grow_with_episode_count(tmp_path, monkeypatch, dtype, uses_cache):
    monkeypatch.setattr(memory, "UNCHECKED_BYTES", 1 << 17)
    monkeypatch.setattr(memory, "get_available_memory", lambda: 1 << 23)
    path, peaks = write_camera_lerobot(tmp_path / "data", [4] * 30, dtype=dtype, cameras=[FRONT]), []
    load_dataset(path, image_size=(8, 24), episodes=[0], cache=tmp_path / "first")  # This does the lazy imports.
    for count in (3, 30):
        tracemalloc.start()
        cache = tmp_path / str(count) if uses_cache else None
        data = load_dataset(path, image_size=(120, 120), episodes=range(count), cache=cache)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert_aligned(data, [FRONT])
    assert peaks[1] - peaks[0] < data.observations[FRONT].nbytes / 2  # Chunk buffers take up to 2 MB.
