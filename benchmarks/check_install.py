"""Run the install commands of docs/install.md outside the checkout, and smoke-test each installation.

    python benchmarks/check_install.py [--sources wheel git pip] [--extras zoo control ...]

Each extra is installed alone into a new environment, from the commit at HEAD. "core" is the package with no extra.
The source "pip" runs the page's pip commands in a clone, after uv has linked torch into the environment to save a
download of 3 GB. It needs uv, git, a C++ compiler and a POSIX shell. Without a Vulkan driver, the maniskill check
verifies only the imports and the error message, and reports that.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INSTALL_PAGE = (ROOT / "docs/install.md").read_text(encoding="utf-8")
EXTRAS = ["core", *tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]]
PIP_EXTRAS = ["zoo", "control", "pusht", "lunar", "all"]
TIMEOUT_SECONDS = 900

PRELUDE = """
import subprocess, sys
from importlib.metadata import version
from pathlib import Path
import gymnasium as gym, numpy as np, sb3_rvs
from sb3_rvs.envs.lookup import make_env

assert Path(sb3_rvs.__file__).is_relative_to(sys.prefix), sb3_rvs.__file__

def run_python(*arguments):
    subprocess.run([sys.executable, *arguments], check=True)

def run_cli(*arguments):
    subprocess.run(["sb3-rvs", *arguments], check=True)

def collect_dataset():
    return sb3_rvs.collect("CartPole-v1", "random", 200, seed=0)

def make_model(**kwargs):
    return sb3_rvs.RvS("MlpPolicy", gym.make("CartPole-v1"), dataset=collect_dataset(), **kwargs)

def step_envs(*env_ids):
    for env_id in env_ids:
        with make_env(env_id) as env:
            env.reset(seed=0)
            for _ in range(5):
                assert np.isfinite(env.step(env.action_space.sample())[1]), env_id

def report_versions(*names):
    print("NOTE", ", ".join(f"{name} {version(name)}" for name in names))
"""
TRAIN_AND_LOAD = """
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor
evaluation = EvalCallback(Monitor(gym.make("CartPole-v1")), eval_freq=10, n_eval_episodes=1)
make_model().learn(20, callback=[evaluation, CheckpointCallback(10, "checkpoints")]).save("model")
assert evaluation.last_mean_reward > 0 and len(list(Path("checkpoints").iterdir())) == 2
run_python("-c", "from sb3_rvs import RvS; assert RvS.load('model.zip').predict([0.0] * 4)[0] in (0, 1)")
"""
TRAIN_IN_ZOO = """
run_python("-m", "rl_zoo3.train", "--algo", "rvs_g", "-n", "20")
assert Path("logs/rvs_g/CartPole-v1_1/CartPole-v1.zip").is_file()
"""
RUN_SWEEP = """
Path("study.yml").write_text(
    "{n_timesteps: 5, eval_episodes: 1, algorithms: [bc],"
    " datasets: [{env: CartPole-v1, collect: [random], n_steps: 200}]}"
)
run_cli("sweep", "study.yml", "-j", "1")
"""
STEP_SIMULATORS = """
from sb3_rvs.envs.control.tasks import TASKS
step_envs(*TASKS, "gym_pusht/PushT-v0", "sb3_rvs/LunarGoal-v0")
report_versions("mujoco", "dm_control")
"""
STEP_ROBOTICS = """
step_envs("PointMaze_UMaze-v3", "sb3_rvs/Kitchen-v0", "FetchReach-v4")
"""
SMOKE_TESTS = {
    "core": TRAIN_AND_LOAD,
    "hdf5": "collect_dataset().save('data'); assert sb3_rvs.load_dataset('data').n_episodes",
    "arrow": """
from minari.dataset.minari_storage import MinariStorage
data = collect_dataset()
storage = MinariStorage.new(Path("data").resolve(), data.observation_space, data.action_space, data_format="arrow")
assert type(storage).__name__ == "ArrowStorage"
import pyarrow.parquet
""",
    "download": "import h5py, minari.storage.remotes.huggingface",  # no request is sent
    "tables": """
import pandas
columns = {"observations": np.arange(8.0), "actions": np.linspace(0, 1, 8), "rewards": 1.0}
pandas.DataFrame(columns | {"terminals": np.arange(8) % 4 == 3}).to_parquet("log.parquet")
assert sb3_rvs.load_dataset("log.parquet").n_episodes == 2
""",
    "video": """
import av, pyarrow
from PIL import Image
from sb3_rvs.data.storage.frames import read_image_files
Image.new("RGB", (64, 48)).save("frame.png")
assert read_image_files(["frame.png"], (36, 36)).shape == (1, 36, 36, 3) and av.Codec("libdav1d", "r")
""",
    "timm": """
log = {"observations": np.zeros((4, 64, 64, 3), np.uint8), "actions": np.arange(4) / 4, "terminals": np.arange(4) == 3}
sb3_rvs.BC("CnnPolicy", None, log, batch_size=2, policy_kwargs={"image_encoder": "resnet18.a1_in1k"}).learn(1)
""",
    "zarr": """
import zarr
group, rows = zarr.open_group("demos.zarr", mode="w"), np.linspace(0, 1, 16).reshape(8, 2)
for name, array in {"data/state": rows, "data/action": rows, "meta/episode_ends": np.array([4, 8])}.items():
    group.create_array(name, data=array)
assert sb3_rvs.load_dataset("demos.zarr").n_episodes == 2
""",
    "onnx": "import onnxruntime; make_model().learn(1).export('a.onnx'); onnxruntime.InferenceSession('a.onnx')",
    "plot": """
np.savez("log.npz", observations=np.eye(4), actions=np.eye(4) / 2, rewards=np.ones(4), terminals=np.arange(4) == 3)
run_cli("inspect", "log.npz", "--plot", "plot.png")
assert Path("plot.png").is_file()
""",
    "progress": "make_model().learn(2, progress_bar=True)",
    "tensorboard": "make_model(tensorboard_log='events').learn(2); assert any(Path('events').rglob('events.*'))",
    "mujoco": """
step_envs("Hopper-v5", "HalfCheetah-v5", "Walker2d-v5", "sb3_rvs/Door-v0", "sb3_rvs/Pusher-v0", "sb3_rvs/Claw-v0")
report_versions("mujoco")
""",
    "robotics": STEP_ROBOTICS + "report_versions('mujoco')",
    "maniskill": """
try:
    step_envs("sb3_rvs/PegInsertionSide-v0")
except RuntimeError as error:
    if "no usable Vulkan driver" not in str(error):
        raise
    print("NOTE imported, but not stepped: no Vulkan driver")
""",
    "lunar": "step_envs('sb3_rvs/LunarGoal-v0')",
    "pusht": "step_envs('gym_pusht/PushT-v0')",
    "control": """
from sb3_rvs.envs.control.tasks import TASKS
step_envs(*TASKS)
report_versions("mujoco", "dm_control")
""",
    "zoo": TRAIN_AND_LOAD + TRAIN_IN_ZOO,
    "sweep": RUN_SWEEP,
    # No cluster is started, because a Ray head contacts cloud metadata services. tests/test_sweeps.py runs one.
    "ray": "import ray, sb3_rvs.sweeps.workers; assert ray.remote(lambda: 0).remote",
    "demo": "run_cli('demo', '--data-steps', '1000', '--updates', '5', '--episodes', '1')",
    "all": STEP_ROBOTICS + STEP_SIMULATORS,
    "simulators": STEP_SIMULATORS,
    "docs": """
Path("docs").mkdir()
Path("docs/index.md").write_text("::: sb3_rvs.common.extras")
Path("mkdocs.yml").write_text("{site_name: check, theme: material, plugins: [mkdocstrings]}")
run_python("-m", "mkdocs", "build", "--quiet")
""",
    "dev": "for tool in ('pytest', 'ruff', 'mypy', 'mkdocs'): run_python('-m', tool, '--version')",
}


def find_uv_command(extra: str) -> str:
    """Return the documented uv command for ``extra``, which reads the package's URL from ``$SOURCE``."""
    commands = {
        match[1]: match[0] for match in re.finditer(r'^.*uv pip install.* "sb3_rvs\[(.*)\] @ .*', INSTALL_PAGE, re.M)
    }
    if extra in ("all", "dev", "simulators"):
        names = extra if extra == "simulators" else f"{extra},simulators"
        return commands["all,simulators"].replace("all,simulators", names)
    return commands.get(extra) or commands["zoo"].replace("[zoo]", "" if extra == "core" else f"[{extra}]")


def find_pip_command(extra: str) -> str:
    """Return the documented pip commands for ``extra``, in the clone at ``$SOURCE``."""
    rows = re.findall(r"^\| `(\w+)` \| `(pip install .*?)` \|", INSTALL_PAGE, re.M)
    second_commands = [command for name, command in rows if extra in (name, "all")]
    return " && ".join(["uv pip install pip torch", 'cd "$SOURCE"', f'pip install ".[{extra}]"', *second_commands])


def check_extra(extra: str, command: str, source: str, uv_path: Path, temporary_directory: Path) -> str:
    """Install ``extra`` into a new environment and run its smoke test. Return the notes that it printed."""
    # Every check has the same paths, so that the bytecode under PYTHONPYCACHEPREFIX stays valid between checks.
    run_directory = temporary_directory / "run"
    venv = run_directory / "venv"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "PATH": os.pathsep.join([str(venv / "bin"), str(uv_path.parent), os.environ["PATH"]]),
        "VIRTUAL_ENV": str(venv),
        "SOURCE": source,
        "PYTHONPYCACHEPREFIX": str(temporary_directory / "bytecode"),
        "MINARI_DATASETS_PATH": str(run_directory / "minari"),
        "SDL_VIDEODRIVER": "dummy",
        "OMP_NUM_THREADS": "1",
    }
    run_directory.mkdir()
    try:
        for arguments in (
            [uv_path, "venv", "--python", (ROOT / ".python-version").read_text().strip(), venv],
            ["sh", "-c", command],
            [venv / "bin/python", "-c", PRELUDE + SMOKE_TESTS[extra]],
        ):
            output = run_command(arguments, cwd=run_directory, env=environment)
    finally:
        shutil.rmtree(run_directory)
    return "; ".join(re.findall(r"^NOTE (.*)", output, re.M))


def run_command(arguments: list, **kwargs) -> str:
    """Run a command, and return its stdout and stderr as one string."""
    return subprocess.check_output(arguments, stderr=subprocess.STDOUT, text=True, timeout=TIMEOUT_SECONDS, **kwargs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sources", nargs="+", choices=["wheel", "git", "pip"], default=["wheel", "git", "pip"])
    parser.add_argument("--extras", nargs="+", choices=EXTRAS, default=EXTRAS, metavar="EXTRA")
    arguments = parser.parse_args()
    uv = shutil.which("uv") or shutil.which(ROOT / ".uv/bin/uv")
    if uv is None:
        parser.error("uv is neither on PATH nor in .uv: run `make .uv/bin/uv`")
    failure_count = 0
    with tempfile.TemporaryDirectory() as name:
        temporary_directory = Path(name)
        clone = temporary_directory / "clone"
        run_command(["git", "clone", ROOT, clone])
        run_command([uv, "build", "--wheel", "--out-dir", temporary_directory, clone])
        [wheel] = temporary_directory.glob("*.whl")
        sources = {"wheel": wheel.as_uri(), "git": f"git+{clone.as_uri()}", "pip": str(clone)}
        for kind in arguments.sources:
            for extra in arguments.extras:
                if kind == "pip" and extra not in PIP_EXTRAS:
                    continue
                command = find_pip_command(extra) if kind == "pip" else find_uv_command(extra)
                start_time = time.monotonic()
                try:
                    result = "ok   " + check_extra(extra, command, sources[kind], Path(uv), temporary_directory)
                except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
                    failure_count += 1
                    result = f"FAILED ({type(error).__name__}) after: {command}\n{str(error.output)[-2000:]}"
                print(f"{kind:6}{extra:12}{time.monotonic() - start_time:4.0f} s  {result}".rstrip(), flush=True)
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
