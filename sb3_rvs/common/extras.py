"""Optional dependencies, and the commands that install them."""

import importlib
import json
import sys
from importlib import metadata
from types import ModuleType

# uv's command for the extras that need options or a further package. docs/install.md has the same commands.
_UV_COMMANDS = {
    "control": "echo labmaze | uv pip install --excludes - {requirement} dm_control",
    "pusht": "echo pygame | uv pip install --excludes - {requirement} gym-pusht",
    "lunar": "uv pip install --no-build-isolation-package box2d-py {requirement} box2d-py",
    "maniskill": "echo mplib | uv pip install --excludes - {requirement}",
}
# pip can neither exclude a dependency nor order builds, so it installs these simulators in a second command.
_PIP_SECOND_COMMANDS = {
    "control": "pip install --no-deps dm_control",
    "pusht": "pip install --no-deps gym-pusht",
    "lunar": "pip install --no-build-isolation box2d-py",
}


def import_optional(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional module, or raise an ``ImportError`` with the commands that install ``extra``."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        commands = "".join(f"\n  With {name}: {command}" for name, command in build_install_commands(extra).items())
        raise ImportError(f"{purpose} needs {module} ({error}). Install the '{extra}' extra.{commands}") from error


def build_install_commands(extra: str) -> dict[str, str]:
    """Return the shell command that installs ``extra``, for each installer that supports it."""
    requirement = _format_requirement(extra)
    commands = {"uv": _UV_COMMANDS.get(extra, "uv pip install {requirement}").format(requirement=requirement)}
    if extra == "control" and any(metadata.distributions(name="gymnasium-robotics")):
        # Otherwise the latest dm_control upgrades MuJoCo beyond the robotics extra's upper bound.
        commands["uv"] += ' "mujoco<3.12"'
    if extra in _PIP_SECOND_COMMANDS:
        commands["pip"] = f"pip install {requirement} && {_PIP_SECOND_COMMANDS[extra]}"
    elif extra != "maniskill" or sys.platform != "linux":  # mani_skill requires mplib only on Linux
        commands["pip"] = f"pip install {requirement}"
    return commands


def _format_requirement(extra: str) -> str:
    """Return the installer's arguments for ``extra``, with the URL that this package was installed from (PEP 610).

    The package is not on PyPI, so a requirement without a URL could resolve to an unrelated distribution.
    """
    try:
        origin = json.loads(metadata.distribution("sb3_rvs").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError, json.JSONDecodeError:
        origin = {}
    url = origin.get("url", "<wheel, clone or git URL>")
    if vcs_info := origin.get("vcs_info"):
        url = f"{vcs_info['vcs']}+{url}@{vcs_info['commit_id']}"
    option = "--editable " if origin.get("dir_info", {}).get("editable") else ""
    return f'{option}"sb3_rvs[{extra}] @ {url}"'
