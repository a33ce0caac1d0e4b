"""Offline reinforcement learning for Stable-Baselines3."""

import importlib

import lazy_loader

from sb3_rvs.envs import register_tasks

# The names in __init__.pyi load on first use, so that the command line and the data tools start without torch.
_load_export, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    return _load_export(name)


register_tasks()
