"""Introspection and validation of constructor parameters."""

import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping

import numpy as np


@functools.cache
def get_parameters(owner: Callable[..., object]) -> dict[str, inspect.Parameter]:
    """Return the named parameters of a function, or of the constructors in a class's MRO, with string annotations.

    SB3's base classes are left out, because this package's classes do not forward arguments to them.
    """
    functions: list[object] = [owner]
    if isinstance(owner, type):
        bases = [base for base in owner.__mro__ if base is owner or not base.__module__.startswith("stable_baselines3")]
        functions = [vars(base).get("__init__") for base in reversed(bases)]
    return {
        name: parameter
        for function in functions
        if inspect.isfunction(function)
        for name, parameter in inspect.signature(function, annotation_format=Format.STRING).parameters.items()
        if name != "self" and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def get_default_arguments(cls: type) -> dict[str, object]:
    """Return the defaults of a built-in class's constructor. A user's class may override them, so it has none."""
    parameters = get_parameters(cls) if cls.__module__.startswith("sb3_rvs.") else {}
    return {
        name: x.default for name, x in parameters.items() if x.default is not x.empty and accepts_argument(cls, name)
    }


@functools.cache
def accepts_argument(cls: type, name: str) -> bool:
    """Return whether a constructor in the MRO of ``cls`` has the parameter ``name``, and the first can receive it."""
    parameters = inspect.signature(cls.__init__, annotation_format=Format.STRING).parameters  # type: ignore[misc]
    has_kwargs = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return name in (get_parameters(cls) if has_kwargs else parameters)


def check_boolean(value: object, name: str) -> None:
    """Raise ``ValueError`` unless ``value`` is a boolean, 0 or 1. A string such as ``"no"`` would be truthy."""
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise ValueError(f"{name} must be True or False, not {value!r}.")


def check_boolean_arguments(owner: Callable[..., object] | None, arguments: Mapping[str, object] | None) -> None:
    """Apply :func:`check_boolean` to the ``arguments`` other than None that ``owner`` declares as booleans."""
    if owner is None or not arguments:
        return
    for name, parameter in get_parameters(owner).items():
        is_unannotated_flag = parameter.annotation is parameter.empty and isinstance(parameter.default, bool)
        if (is_unannotated_flag or parameter.annotation in ("bool", "bool | None")) and arguments.get(name) is not None:
            check_boolean(arguments[name], name)
