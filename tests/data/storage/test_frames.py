"""Decoding, resizing and storage of camera frames."""

import numpy as np
import pytest
import torch as th
from PIL import Image

from sb3_rvs.data.storage import memory
from sb3_rvs.data.storage.frames import check_image_size, read_image_files, read_image_size, resize_frame


def make_noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


@pytest.mark.parametrize("image_size", [(24, 36), (96, 200)])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_resize_matches_float_interpolation(image_size, channel_count):
    frame = make_noise(120, 160, channel_count)
    batch = th.from_numpy(frame).permute(2, 0, 1)[None].float()
    expected = th.nn.functional.interpolate(batch, image_size, mode="bilinear", antialias=True)[0].permute(1, 2, 0)
    assert np.abs(resize_frame(frame, image_size) - expected.numpy()).max() < 1.1


def test_image_files_keep_order_and_become_rgb(tmp_path):
    paths = [tmp_path / name for name in ("a.png", "b.jpg", "c.png")]
    Image.new("RGBA", (200, 40), (1, 2, 3, 255)).save(paths[0])
    Image.new("RGB", (30, 30), (128, 128, 128)).save(paths[1])
    Image.new("L", (50, 60), 9).save(paths[2])
    frames = read_image_files(paths, (8, 12))
    assert frames.shape == (3, 8, 12, 3) and frames.dtype == np.uint8
    assert frames[:, 4, 4].tolist() == [[1, 2, 3], [128, 128, 128], [9, 9, 9]]
    assert read_image_files(paths).shape == (3, 40, 96, 3) and read_image_size(paths[0]) == (40, 200)


def test_unreadable_image_files_raise(tmp_path):
    Image.fromarray(make_noise(40, 40, 3)).save(path := tmp_path / "truncated.png")
    path.write_bytes(path.read_bytes()[:2000])
    Image.fromarray(np.full((8, 8), 999, np.uint16)).save(tmp_path / "depth.png")
    (tmp_path / "text.png").write_text("text")
    causes = {
        "truncated": "is truncated",
        "depth": "has more",
        "text": "is .*format",
        "absent": "does not exist",
    }
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=f"{name}.png {cause}"):
            read_image_files([tmp_path / f"{name}.png"])


@pytest.mark.parametrize("image_size", [96, "96", (96,), (96, 96, 3), (0, 96), (96, 9.5), ("96", "96")])
def test_invalid_image_size_raises(image_size):
    with pytest.raises(ValueError, match="image_size"):
        check_image_size(image_size)


@pytest.mark.parametrize(("free_memory", "is_mapped"), [(10**6, True), (10**18, False)])
def test_many_frames_are_memory_mapped_if_disk_is_larger(tmp_path, monkeypatch, free_memory, is_mapped):
    monkeypatch.setattr(memory, "UNCHECKED_BYTES", 1000)
    monkeypatch.setattr(memory, "get_available_memory", lambda: free_memory)
    expected = make_noise(9, 10, 10, 3)
    for index, frame in enumerate(expected):
        Image.fromarray(frame).save(tmp_path / f"{index}.png")
    frames = read_image_files(sorted(tmp_path.iterdir()))
    memory.release_pages(frames[2:])
    assert isinstance(frames, np.memmap) == is_mapped
    np.testing.assert_array_equal(frames, expected)


def test_release_pages_keeps_copy_on_write_changes(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(9))
    array = np.load(tmp_path / "a.npy", mmap_mode="c")
    array[:] = 1
    memory.release_pages(array[1:])
    assert array.all()
