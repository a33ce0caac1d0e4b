"""Registers sb3_rvs with RL Zoo as soon as a program imports ``rl_zoo3``.

The zoo checks ``--algo`` before it imports any plug-in, so this is installed as a top-level module that
a ``.pth`` file loads when Python starts. It therefore imports nothing but ``sys``.
"""

import sys


class ZooFinder:
    """An import hook that leaves every import alone, but runs our registration after the zoo's."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "rl_zoo3":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, ZooFinder))
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: object) -> None:
                execute(module)  # type: ignore[arg-type]
                from sb3_rvs.zoo.register import register

                register()

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, ZooFinder())  # type: ignore[arg-type]
