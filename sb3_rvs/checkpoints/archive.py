"""Writing and reading zips in SB3's layout: a JSON entry ``data``, and one ``.pth`` file per state dict.

Since format 2, ``data`` holds the format version, the ``algorithm`` name, the model's ``config`` and ``state``, and any
further attributes that the user included.
"""

import io
import json
import os
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from stable_baselines3.common.save_util import json_to_data, save_to_zip_file

from sb3_rvs.checkpoints.limits import SizeLimitedReader
from sb3_rvs.checkpoints.migrations import find_attribute_names, migrate_entries, migrate_optimizer
from sb3_rvs.checkpoints.serialization import decode_setting
from sb3_rvs.common.checks import check_structure, make_depth_error
from sb3_rvs.common.files import write_atomically

FORMAT_KEY, FORMAT_VERSION = "sb3_rvs_format_version", 4
_CORRUPTION_ERRORS = (AttributeError, EOFError, KeyError, RuntimeError, TypeError, zipfile.BadZipFile, zlib.error)

type Location = str | os.PathLike | io.BufferedIOBase


class Checkpoint(NamedTuple):
    """The decoded entries of a zip.

    :param entries: Config, state and included attributes by their stored names.
    :param attribute_names: The entries that are neither config nor state.
    """

    algorithm: str
    entries: dict[str, Any]
    attribute_names: set[str]
    version: int


def write_archive(location: Location, data: Mapping[str, object], parameters: dict[str, dict]) -> None:
    """Write the encoded ``data`` and the state dicts. An existing file is replaced atomically."""
    data = {FORMAT_KEY: FORMAT_VERSION, **data}
    if not isinstance(location, str | os.PathLike):
        save_to_zip_file(location, data, parameters, pytorch_variables={})
        return
    path = Path(location).expanduser()
    with write_atomically(path if path.suffix else path.with_suffix(".zip")) as temporary, temporary.open("wb") as file:
        save_to_zip_file(file, data, parameters, pytorch_variables={})


def read_checkpoint(
    location: Location,
    overrides: Mapping[str, object],
    allow_pickle: bool = False,
    print_info: bool = False,
    cls: type = object,
) -> Checkpoint:
    """Read the entry ``data`` of a zip of any format version. Entries in ``overrides`` are replaced, not decoded.

    :param cls: The class that loads the zip. Format 1 implied policy arguments by it.
    """
    with _open_archive(location) as (reader, archive):
        data = json.loads(reader.read_entry(archive, "data"))
        check_structure(data, "Its entry 'data'")
        pickled = {key: item for key, item in data.items() if isinstance(item, dict) and ":serialized:" in item}
        pickled = {key: item for key, item in pickled.items() if key not in overrides}
        _check_readable(version := data.pop(FORMAT_KEY, None), [] if allow_pickle else list(pickled))
        if print_info and "system_info.txt" in archive.namelist():
            print("== SAVED MODEL SYSTEM INFO ==", reader.read_entry(archive, "system_info.txt").decode(), sep="\n")
        algorithm = data.pop("algorithm")
        if version > 1:
            stored = data.pop("config") | data.pop("state") | data
        else:
            stored = migrate_entries(data, cls if algorithm == getattr(cls, "saved_as", None) else object)
        entries = {key: overrides[key] if key in overrides else decode_setting(item) for key, item in stored.items()}
    attribute_names = find_attribute_names(data) if version == 1 else set(data)
    return Checkpoint(algorithm, entries | json_to_data(json.dumps(pickled)), attribute_names, version)


def read_parameters(location: Location) -> dict[str, Any]:
    """Read the state dicts of a zip onto the CPU."""
    with _open_archive(location) as (reader, archive):
        parameters = {
            name.removesuffix(".pth"): reader.load_tensors(io.BytesIO(reader.read_entry(archive, name)))
            for name in archive.namelist()
            if name.endswith(".pth") and name != "pytorch_variables.pth"
        }
        if not isinstance(parameters.get("policy"), dict):
            raise ValueError("It has no state dict in policy.pth. Load a zip from model.save.")
        migrate_optimizer(parameters)
    return parameters


@contextmanager
def _open_archive(location: Location) -> Iterator[tuple[SizeLimitedReader, zipfile.ZipFile]]:
    """Open a zip, and convert errors in reading it to a ``ValueError`` that names it."""
    path = _find_zip(Path(location).expanduser()) if isinstance(location, str | os.PathLike) else None
    with nullcontext(cast(IO[bytes], location)) if path is None else path.open("rb") as file:
        try:
            reader = SizeLimitedReader(file)
            with reader.open_zip(file) as archive:
                yield reader, archive
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"Cannot load {location}: its weights hold pickled objects, which even allow_pickle=True does not load."
            ) from error
        except RecursionError as error:
            raise make_depth_error(f"Cannot load {location}. Its entry 'data'") from error
        except (*_CORRUPTION_ERRORS, json.JSONDecodeError) as error:
            raise ValueError(
                f"Cannot load {location}: it is truncated, damaged or not a saved model ({error})."
            ) from error
        except ValueError as error:
            raise ValueError(f"Cannot load {location}. {error}") from error


def _find_zip(path: Path) -> Path:
    for candidate in (path, Path(f"{path}.zip")):
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(f"There is no saved model at {path}{'' if path.suffix == '.zip' else f' or {path}.zip'}.")


def _check_readable(version: int | None, pickled_names: list[str]) -> None:
    problems = []
    if version is None:
        problems.append("It was not saved by sb3_rvs; load it with the class that saved it.")
    elif version > FORMAT_VERSION:
        problems.append(f"It has format version {version}, but the limit here is {FORMAT_VERSION}. Upgrade sb3_rvs.")
    if pickled_names:
        problems.append(
            f"Its entries {pickled_names} are pickled, and unpickling can run any code. "
            "That needs allow_pickle=True, for files that you trust."
        )
    if problems:
        raise ValueError(" ".join(problems))
