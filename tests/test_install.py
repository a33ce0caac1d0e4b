"""The lock file, the extras, the Makefile's setup and the install commands. Nothing here uses the network."""

import json
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sb3_rvs.common import extras
from sb3_rvs.envs.maniskill import make_peg_insertion

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
LOCK_TEXT = (ROOT / "requirements.lock").read_text()
CHECK_SCRIPT = runpy.run_path(ROOT / "benchmarks/check_install.py")
WHEEL_URL = "file:///wheels/sb3_rvs.whl"


def expand_extras(*names):
    """Yield the third-party requirements of these extras, including those of nested extras."""
    for name in names:
        for requirement in map(Requirement, EXTRAS[name]):
            yield from expand_extras(*requirement.extras) if requirement.name == "sb3_rvs" else [requirement]


@pytest.fixture
def set_origin(monkeypatch):
    """Return a function that mocks the content of direct_url.json, and whether gymnasium-robotics is installed."""

    def mock_metadata(origin, has_robotics=False):
        distribution = SimpleNamespace(read_text=lambda name: origin and json.dumps(origin))
        mock = SimpleNamespace(
            distribution=lambda name: distribution,
            distributions=lambda name: [distribution] * has_robotics,
            PackageNotFoundError=metadata.PackageNotFoundError,
        )
        monkeypatch.setattr(extras, "metadata", mock)

    return mock_metadata


def test_lock_satisfies_pyproject():
    pins = dict(re.findall(r"^(\S+)==(\S+)", LOCK_TEXT, re.MULTILINE))
    for requirement in [*map(Requirement, PROJECT["dependencies"]), *expand_extras("dev", "simulators")]:
        version = pins.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"{requirement} is locked at {version}: run `make lock`"
    assert {"dm-control", "gym-pusht", "box2d-py"} <= pins.keys()
    assert not {"labmaze", "pygame", "mplib"} & pins.keys()


def test_lock_names_no_index_or_path():
    assert not re.search(r"[/\\]|^-", LOCK_TEXT, re.MULTILINE)


def test_only_extras_with_robotics_bound_mujoco():
    for extra in EXTRAS:
        requirements = list(expand_extras(extra))
        is_bounded = any(item.name == "mujoco" and item.specifier for item in requirements)
        assert is_bounded == any(item.name == "gymnasium-robotics" for item in requirements), extra


def test_other_extras_omit_the_simulators_that_pip_cannot_install():
    names = {canonicalize_name(item.name) for item in expand_extras(*EXTRAS.keys() - {"simulators"})}
    assert not names & {"dm-control", "gym-pusht", "box2d-py"}


def test_every_extra_is_documented_and_checked():
    assert list(CHECK_SCRIPT["SMOKE_TESTS"].keys() ^ {"core", *EXTRAS}) == []
    table_rows = re.findall(r"^\| (`.*?`) \|", CHECK_SCRIPT["INSTALL_PAGE"], re.MULTILINE)
    assert EXTRAS.keys() <= set(re.findall(r"`(\w+)`", " ".join(table_rows)))


@pytest.mark.parametrize("extra", sorted(EXTRAS.keys() - {"all", "dev", "simulators"}))
def test_error_gives_the_documented_command(extra, set_origin):
    set_origin({"url": WHEEL_URL, "archive_info": {}})
    with pytest.raises(ImportError, match="A feature needs absent_module") as raised:
        extras.import_optional("absent_module", extra, "A feature")
    lines = str(raised.value).splitlines()
    assert lines[1] == "  With uv: " + CHECK_SCRIPT["find_uv_command"](extra).replace("$SOURCE", WHEEL_URL)
    pip_commands = CHECK_SCRIPT["find_pip_command"](extra).split(" && ")[2:]
    expected = " && ".join(pip_commands).replace(f".[{extra}]", f"sb3_rvs[{extra}] @ {WHEEL_URL}")
    assert lines[2:] == ([] if (extra, sys.platform) == ("maniskill", "linux") else [f"  With pip: {expected}"])


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({"url": "file:///clone", "dir_info": {}}, '"sb3_rvs[zoo] @ file:///clone"'),
        ({"url": "file:///clone", "dir_info": {"editable": True}}, '--editable "sb3_rvs[zoo] @ file:///clone"'),
        ({"url": "file:///git", "vcs_info": {"vcs": "git", "commit_id": "c0"}}, '"sb3_rvs[zoo] @ git+file:///git@c0"'),
        (None, '"sb3_rvs[zoo] @ <wheel, clone or git URL>"'),
    ],
)
def test_command_names_the_installed_source(origin, expected, set_origin):
    set_origin(origin)
    assert extras.build_install_commands("zoo")["uv"] == f"uv pip install {expected}"


def test_adding_control_keeps_the_mujoco_bound_of_robotics(set_origin):
    set_origin({"url": WHEEL_URL}, has_robotics=True)
    [bound] = [item for item in EXTRAS["robotics"] if item.startswith("mujoco")]
    assert extras.build_install_commands("control")["uv"].endswith(f' dm_control "{bound}"')


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("vk::createInstanceUnique: ErrorIncompatibleDriver", "no usable Vulkan driver"),
        ("failed to find a rendering device", "no usable Vulkan driver"),
        ("unrelated", "^unrelated$"),
    ],
)
def test_maniskill_error_names_vulkan(message, expected, monkeypatch):
    def raise_error(**kwargs):
        raise RuntimeError(message)

    monkeypatch.setitem(sys.modules, "mani_skill.envs", SimpleNamespace(PegInsertionSideEnv=raise_error))
    monkeypatch.setitem(sys.modules, "mani_skill.utils.wrappers", SimpleNamespace(CPUGymWrapper=None))
    with pytest.raises(RuntimeError, match=expected):
        make_peg_insertion()


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("has_uv", [False, True])
@pytest.mark.parametrize(("target", "requirement"), [("demo", ".[demo]"), ("test", ".[dev,simulators]")])
def test_make_sets_up_a_new_clone(target, requirement, has_uv, tmp_path):
    for name in ("Makefile", "pyproject.toml", "requirements.lock", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "cat").symlink_to(shutil.which("cat"))
    if has_uv:
        (tmp_path / "uv").touch(mode=0o755)
    arguments = [shutil.which("make"), "--dry-run", target]
    commands = subprocess.check_output(arguments, cwd=tmp_path, env={"PATH": str(tmp_path)}, text=True)
    assert (".uv/bin/pip install" in commands) != has_uv
    assert f"requirements.lock --editable '{requirement}'" in commands
