"""The scaling of a table's load time with its rows and columns, and its peak memory. This needs Linux."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from timing import print_header, print_row

ROW_COUNT, ACTION_DIM, EPISODE_LENGTH = 50_000, 6, 1000
WIDE_ROW_COUNT, WIDE_COLUMN_COUNT = 2000, 500
LAYOUTS = {"CSV": "flat.csv", "Parquet, flat": "flat.parquet", "Parquet, lists": "lists.parquet"}

# Each file is loaded in a fork of an interpreter that has loaded only tiny files, so no load reuses another's memory.
LOAD_SCRIPT = """
import json, os, sys, time
from pathlib import Path
from sb3_rvs import load_dataset

def get_memory(key):
    return 1024 * int(Path("/proc/self/status").read_text().split(key + ":")[1].split()[0])

def load_tiny_files():
    for path in json.loads(sys.argv[1]):
        load_dataset(path)

load_tiny_files()
for path in sys.argv[2:]:
    if os.fork():
        assert os.wait()[1] == 0
        continue
    load_tiny_files()  # This maps the libraries' pages, which a fork does not count as resident.
    baseline, start = get_memory("VmRSS"), time.process_time()
    data = load_dataset(path)
    seconds, peak = time.process_time() - start, get_memory("VmHWM") - baseline
    arrays = data.observations, data.actions, data.rewards, data.terminations, data.truncations
    print(json.dumps([seconds, peak / sum(array.nbytes for array in arrays)]), flush=True)
    os._exit(0)
"""


def write_table(path, row_count, observation_dim, has_next=False):
    """Write random float64 steps with ids and a step counter. The name of ``path`` selects the layout."""
    rng, rows = np.random.default_rng(0), np.arange(row_count)
    observations = rng.random((row_count + 1, observation_dim))
    vectors = {"obs": observations[:-1], "action": rng.random((row_count, ACTION_DIM))}
    vectors |= {"next_obs": observations[1:]} if has_next else {}
    columns = {"episode": rows // EPISODE_LENGTH, "step": rows % EPISODE_LENGTH, "reward": rng.random(row_count)}
    for name, values in vectors.items():
        if "lists" in path.name:
            columns[name] = pa.ListArray.from_arrays(np.arange(row_count + 1) * values.shape[1], values.ravel())
        else:
            columns |= {f"{name}_{index}": column for index, column in enumerate(values.T)}
    (pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table)(pa.table(columns), path)
    return path


def measure_table_scaling(options):
    """CPU time of load_dataset for 4 times the rows and the columns, and its peak RSS over the size of the arrays."""
    print_header("File", "Rows", "Observation size", "Time (s)", "Time / previous row", "Peak memory / array size")
    shapes = [
        (ROW_COUNT, 17, False),
        (4 * ROW_COUNT, 17, False),
        (WIDE_ROW_COUNT, WIDE_COLUMN_COUNT, False),
        (WIDE_ROW_COUNT, 4 * WIDE_COLUMN_COUNT, False),
        (4 * ROW_COUNT, 17, True),
    ]
    cases = [(layout, shape) for layout in LAYOUTS for shape in shapes]
    with tempfile.TemporaryDirectory() as root:
        paths = [write_table(Path(root, f"{i}_{LAYOUTS[layout]}"), *shape) for i, (layout, shape) in enumerate(cases)]
        tiny_paths = [str(write_table(Path(root, name), 100, 2)) for name in LAYOUTS.values()]
        command = [sys.executable, "-W", "ignore", "-c", LOAD_SCRIPT, json.dumps(tiny_paths), *paths]
        results = dict(zip(cases, map(json.loads, subprocess.check_output(command).splitlines()), strict=True))
    baselines = {shapes[1]: shapes[0], shapes[3]: shapes[2]}
    for (layout, shape), (seconds, memory) in results.items():
        ratio = f"{seconds / results[layout, baselines[shape]][0]:.1f}" if shape in baselines else ""
        size = f"{shape[1]}, with next observations" if shape[2] else shape[1]
        print_row(layout, f"{shape[0]:,}", size, f"{seconds:.2f}", ratio, f"{memory:.1f}")
