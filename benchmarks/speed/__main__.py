"""Measure the speed of each feature through the public API, against a baseline in the same run.

    python benchmarks/speed [PART ...] [--d3rlpy PYTHON]

d3rlpy needs a separate virtual environment:

    python -m venv peer && peer/bin/pip install torch==2.16.0 d3rlpy==2.8.1

Use an idle machine. The measurements of a row are interleaved, and each speedup is the median over the rounds.
"""

import argparse
import os
import warnings

import acting
import cameras
import collecting
import files
import gpu
import learning
import tables
import torch as th

PARTS = {
    "learners": learning.compare_with_d3rlpy,
    "products": learning.compare_with_matmuls,
    "sb3": learning.compare_with_sb3,
    "zoo": learning.measure_zoo_overhead,
    "images": learning.measure_image_training,
    "video-memory": cameras.measure_video_memory,
    "video-training": cameras.measure_cached_training,
    "predict": acting.compare_with_sb3,
    "atoms": acting.measure_atoms_latency,
    "collect": collecting.measure_random_collection,
    "rnd": collecting.measure_rnd_collection,
    "relabel": collecting.measure_relabeling,
    "files": files.measure_save_and_load,
    "episodes": files.measure_many_episodes,
    "import": files.measure_import_time,
    "scale": files.measure_scaling,
    "tables": tables.measure_table_scaling,
    "gpu": gpu.compare_with_d3rlpy,
    "exorl": gpu.measure_exorl_training,
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("parts", nargs="*", help=f"by default all that this machine can run, of: {', '.join(PARTS)}")
parser.add_argument("--d3rlpy", metavar="PYTHON")
parser.add_argument("--rounds", type=int, default=3)
options = parser.parse_args()
has_gpu = th.cuda.is_available()
is_available = {"learners": options.d3rlpy, "gpu": has_gpu and options.d3rlpy, "exorl": has_gpu}
if invalid_parts := [name for name in options.parts if name not in PARTS or not is_available.get(name, True)]:
    parser.error(f"{invalid_parts[0]} is an unknown part, or requires --d3rlpy or a GPU")
warnings.simplefilter("ignore")
os.environ.setdefault("MUJOCO_GL", "off")
print(f"{th.get_num_threads()} threads, torch {th.__version__}")
for name in options.parts or [name for name in PARTS if is_available.get(name, True)]:
    print(f"\n## {name}: {' '.join(PARTS[name].__doc__.split())}\n")
    PARTS[name](options)
