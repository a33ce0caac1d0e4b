"""Conversion between Python values and JSON. A type that JSON lacks becomes a dict with one key between colons."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from minari.serialization import deserialize_space, serialize_space

from sb3_rvs.common.checks import check_structure, make_depth_error


def encode(value: object, encode_other: Callable[[Any], object]) -> Any:
    """Return ``value`` as JSON data. ``encode_other`` converts arrays and all types that are not handled here."""
    match value:
        case np.generic():
            return encode(value.item(), encode_other)
        case None | bool() | int() | float() | str():
            return value
        case os.PathLike():
            return os.fspath(value)
        case bytes():
            return {":bytes:": value.hex()}
        case spaces.Space():
            return {":space:": serialize_space(value)}
        case Mapping() if all(isinstance(key, str) for key in value):
            return {key: encode(item, encode_other) for key, item in value.items()}
        case list() | range() | set():
            return [encode(item, encode_other) for item in value]
        case tuple():
            return {":tuple:": [encode(item, encode_other) for item in value]}
    return encode_other(value)


def decode(value: object, decode_other: Callable[[dict[str, Any]], object]) -> Any:
    """Invert :func:`encode`. ``decode_other`` receives every other dict, with decoded values, and may return it."""
    match value:
        case {":bytes:": digits}:
            return bytes.fromhex(digits)
        case {":space:": text}:
            return _decode_space(text)
        case {":tuple:": items}:
            return tuple(decode(items, decode_other))
        case dict():
            return decode_other({key: decode(item, decode_other) for key, item in value.items()})
        case list():
            return [decode(item, decode_other) for item in value]
    return value


def _decode_space(text: str) -> spaces.Space:
    def get_subspaces(description: dict) -> Iterable[dict]:
        subspaces = description.get("subspaces", ())
        return subspaces.values() if isinstance(subspaces, dict) else subspaces

    try:
        description = json.loads(text)
    except RecursionError as error:
        raise make_depth_error("A saved space") from error
    # Bounds are skipped: an image has millions, and NumPy limits their depth.
    check_structure(description, "A saved space", get_children=get_subspaces)
    return deserialize_space(description)
