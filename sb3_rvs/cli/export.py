"""``sb3-rvs export``: write a saved policy as ONNX."""

import importlib
import sys
from pathlib import Path

from sb3_rvs.algorithms.registry import get_saved_class
from sb3_rvs.checkpoints.archive import read_checkpoint


def run(model: Path, target: Path, modules: list[str]) -> None:
    sys.path.append(str(Path.cwd()))
    for module in modules:
        if not all(map(str.isidentifier, module.split("."))) or module.endswith(".py"):
            raise ValueError(f"--import takes a module's name, such as my_features, not the path {module}.")
        importlib.import_module(module)
    name = read_checkpoint(model, {}).algorithm
    if (algorithm := get_saved_class(name)) is None:
        raise ValueError(f"{model} holds a {name} model, which this package lacks. Load it, and call its export.")
    print(f"Wrote {algorithm.load(model, device='cpu').export(target)}")
