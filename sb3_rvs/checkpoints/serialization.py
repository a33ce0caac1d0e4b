"""Settings as JSON, so that neither saving nor loading needs a pickle."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.type_aliases import Schedule

from sb3_rvs.common import json_codec

# The class registry holds the imported subclasses of these. Loading never imports a module that a file names.
REGISTERED_BASES = (th.nn.Module, th.optim.Optimizer, BaseBuffer)
SCHEDULE_POINTS = 257


@dataclass(frozen=True)
class Missing:
    """Placeholder for a function or object that a file does not hold, or for a class that is not imported."""

    name: str
    is_class: bool = False


@dataclass(frozen=True)
class TabulatedSchedule:
    """Interpolates linearly between ``values`` at evenly spaced values of ``progress_remaining``, from 0 to 1."""

    values: tuple[float, ...]

    def __call__(self, progress_remaining: float) -> float:
        position = min(max(progress_remaining, 0), 1) * (len(self.values) - 1)
        index = min(int(position), len(self.values) - 2)
        return self.values[index] + (position - index) * (self.values[index + 1] - self.values[index])


def tabulate_schedule(schedule: float | Schedule | None) -> float | TabulatedSchedule | None:
    """Replace a function by ``SCHEDULE_POINTS`` of its values, or by one value if it is constant."""
    if not callable(schedule):
        return schedule
    values = tuple(float(schedule(progress)) for progress in np.linspace(0, 1, SCHEDULE_POINTS).tolist())
    return values[0] if len(set(values)) == 1 else TabulatedSchedule(values)


def get_registry_name(named: Any) -> str:
    """Return the bare name of one of this package's classes, which may thus move, and the dotted path of others."""
    is_own = named.__module__.startswith("sb3_rvs.")
    return named.__qualname__ if is_own else f"{named.__module__}.{named.__qualname__}"


def encode_setting(name: str, value: object, allow_placeholders: bool = False) -> object:
    """Return ``value`` as JSON data.

    :param allow_placeholders: Store :class:`Missing` for a part that JSON cannot hold, instead of raising.
    """

    def encode_other(part: object) -> object:
        match part:
            case np.ndarray() if part.dtype.kind in "biuf":
                return {":array:": [part.tolist(), part.dtype.name]}
            case TabulatedSchedule():
                return {":schedule:": part.values}
            case type() if issubclass(part, REGISTERED_BASES):
                return {":class:": get_registry_name(part)}
            case Missing():
                return {":class:" if part.is_class else ":missing:": part.name}
        if not allow_placeholders:
            raise ValueError(
                f"Cannot save {name}: it contains {part!r:.100}, but a file holds only numbers, text, containers, "
                "spaces and the names of nn.Module, optimizer and buffer classes. Use such a class, or call "
                f"model.save(path, exclude=['{name}']) and pass the value to load."
            )
        return {":missing:": get_registry_name(part if hasattr(part, "__qualname__") else type(part))}

    return json_codec.encode(value, encode_other)


def _decode_other(value: dict) -> object:
    match value:
        case {":array:": [items, dtype]}:
            if np.dtype(dtype).kind not in "biuf":  # other dtypes can declare any item size
                raise ValueError(f"A saved array has the non-numeric dtype {dtype!r}. Load an unedited file.")
            return np.array(items, dtype)
        case {":schedule:": values}:
            return TabulatedSchedule(tuple(values))
        case {":class:": name}:
            registry = {get_registry_name(cls): cls for base in REGISTERED_BASES for cls in _iter_subclasses(base)}
            return registry.get(name, Missing(name, is_class=True))
        case {":missing:": name}:
            return Missing(name)
    return value


#: Inverts :func:`encode_setting`. It imports and calls nothing that the data names.
decode_setting = partial(json_codec.decode, decode_other=_decode_other)


def check_not_missing(**settings: object) -> None:
    """Raise ``ValueError`` if a setting of a loaded model contains a :class:`Missing`."""
    for name, value in settings.items():
        if missing := next(_iter_missing(value), None):
            remedy = "import that class before loading, or pass" if missing.is_class else "a zip holds no code, so pass"
            raise ValueError(f"The saved {name} needs {missing.name}: {remedy} {name}= to load.")


def _iter_missing(value: object) -> Iterator[Missing]:
    if isinstance(value, Missing):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_missing(item)


def _iter_subclasses(base: type) -> Iterator[type]:
    yield base
    children: list[type] = base.__subclasses__()
    for child in children:
        yield from _iter_subclasses(child)
