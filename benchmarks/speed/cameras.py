"""Memory and speed with a LeRobot dataset that has video."""

import json
import shutil
import tempfile
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from files import run_python
from learning import time_against_preloaded_batch
from timing import compute_speedup, format_rates, print_header, print_row

from sb3_rvs import BC, AtomsOfBehavior, load_dataset

FPS, EPISODE_LENGTH, VIDEO_SIZE, IMAGE_SIZE, BATCH_SIZE = 30, 300, (480, 640), (96, 96), 64
CAMERA = "observation.images.front"

MEMORY_SCRIPT = f"""
import json, sys, time
from pathlib import Path
from sb3_rvs import BC, load_dataset

def get_peak_memory():
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

start = time.perf_counter()
episodes, cache = range(int(sys.argv[2])), sys.argv[3] if sys.argv[3:] else None
data = load_dataset(sys.argv[1], image_size={IMAGE_SIZE}, episodes=episodes, cache=cache)
rate, loading_peak = data.n_transitions / (time.perf_counter() - start), get_peak_memory()
BC("MultiInputPolicy", None, data, batch_size={BATCH_SIZE}, device="cpu").learn(30)
print(json.dumps([rate, data.observations["{CAMERA}"].nbytes, loading_peak, get_peak_memory()]))
"""


def write_dataset(root, episode_count):
    """Write a LeRobot 2.1 dataset whose episodes are copies of one H.264 video of a moving pattern."""
    for name in ("meta", "data/chunk-000", "videos"):
        (root / name).mkdir(parents=True)
    rng = np.random.default_rng(0)
    pattern = rng.integers(256, size=(VIDEO_SIZE[0] // 32, VIDEO_SIZE[1] // 32, 3), dtype=np.uint8)
    pattern = pattern.repeat(32, axis=0).repeat(32, axis=1)
    with av.open(str(root / "video.mp4"), "w") as container:
        stream = container.add_stream("libx264", FPS, {"preset": "ultrafast"})
        stream.height, stream.width = VIDEO_SIZE
        for index in range(EPISODE_LENGTH):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(pattern, 2 * index, axis=1))))
        container.mux(stream.encode())
    vectors = ("observation.state", "action")
    for episode in range(episode_count):
        shutil.copy(root / "video.mp4", root / f"videos/{episode}.mp4")
        columns = {name: list(rng.random((EPISODE_LENGTH, 6), np.float32)) for name in vectors}
        columns |= {"episode_index": [episode] * EPISODE_LENGTH, "frame_index": np.arange(EPISODE_LENGTH)}
        pq.write_table(pa.table(columns), root / f"data/chunk-000/episode_{episode:06}.parquet")
    features = {name: {"dtype": "float32", "shape": [6]} for name in vectors}
    features[CAMERA] = {"dtype": "video", "shape": [*VIDEO_SIZE, 3]}
    info = {"codebase_version": "v2.1", "fps": FPS, "video_path": "videos/{episode_index}.mp4", "features": features}
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def measure_video_memory(options):
    """Peak resident memory of a process that loads 10 s episodes of 480 by 640 video, and then trains BC on them."""
    print_header("Cache", "Episodes", "Frames/s", "Frames (MB)", "Peak after loading (MB)", "Peak after training (MB)")
    with tempfile.TemporaryDirectory(dir=".") as directory:
        path = write_dataset(Path(directory, "data"), 30)
        for uses_cache, count in ((False, 3), (False, 30), (True, 3), (True, 30)):
            cache = [Path(directory, f"cache-{count}")] if uses_cache else []
            rate, *byte_counts = json.loads(run_python("-c", MEMORY_SCRIPT, path, str(count), *cache))
            print_row("yes" if uses_cache else "no", count, f"{rate:,.0f}", *(f"{x / 1e6:,.0f}" for x in byte_counts))


def measure_cached_training(options):
    """Training from a cache at batch size 64, against the forward pass, backward pass and step on a preloaded batch."""
    print_header("Algorithm", "Preloaded batch (steps/s)", "learn (steps/s)", "Relative speed")
    with tempfile.TemporaryDirectory(dir=".") as directory:
        path = write_dataset(Path(directory, "data"), 10)
        data = load_dataset(path, image_size=IMAGE_SIZE, cache=Path(directory, "cache"))
        for algorithm in (BC, AtomsOfBehavior):
            model = algorithm("MultiInputPolicy", None, data, batch_size=BATCH_SIZE, device="cpu")
            seconds = time_against_preloaded_batch(model, 20, options.rounds)
            print_row(algorithm.__name__, *format_rates(seconds), f"{compute_speedup(seconds):.0%}")
