"""Job files: TOML, whose keys are `command`, `data` and the options of that command."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import bigkrr
from bigkrr.errors import InputError, suggest
from bigkrr.jobs.options import (
    AUTO_OPTIONS,
    OPTIONS,
    PLOT,
    SEARCH_OPTIONS,
    SWITCH,
    names_a_model,
    read_settings,
)
from bigkrr.storage.folder import Location, is_url, local_path

VERSION = 1
PATHS = ("data", "workdir", "out", "plot", "scheduler_file", "warm_start")
PATHS_OR_NAMES = ("y", "weight", "groups")  # These may name a column, or an array in a file or a store.
SWITCHED_OFF = [f"no_{name}" for name, one in OPTIONS.items() if one.kind is SWITCH]
KEYS = ("version", "command", "data", *OPTIONS, *SWITCHED_OFF)
# What each command takes beside `OPTIONS`, or in place of some.
OWN_OPTIONS = {"fit": {}, "auto": {**AUTO_OPTIONS, "plot": PLOT}, "tune": {**SEARCH_OPTIONS, "plot": PLOT}}
JOB_CLASSES = {"fit": "Job", "auto": "AutoJob", "tune": "TuningJob"}


def job_class(command: str) -> Any:
    """The public class of a command's job, imported on first use."""
    return getattr(bigkrr, JOB_CLASSES[_checked_command(command)])


def read_job_file(location: Location, command: str = "fit") -> dict[str, Any]:
    """The file's checked keys, with its paths made absolute. `command` applies if the file names none."""
    path = local_path(location)
    try:
        written = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the job file {os.fspath(location)}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{os.fspath(location)} is not valid TOML: {error}.") from None
    try:
        keys = _checked(written, command)
    except InputError as error:
        raise InputError(f"{os.fspath(location)}: {error}") from None
    return anchor_paths(keys, path.parent)


def anchor_paths(keys: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """The same keys, with each relative path taken from `base`."""

    def anchored(value: Any) -> Any:
        if isinstance(value, list | tuple) and all(isinstance(one, str | os.PathLike) for one in value):
            return [anchored(one) for one in value]
        if not isinstance(value, str | os.PathLike) or is_url(value):
            return value
        return str(base / Path(os.fspath(value).removeprefix("file://")).expanduser())

    def is_path(name: str, value: Any) -> bool:
        if name == "kernel" and isinstance(value, list) and len(value) == 1:
            value = value[0]
        if name == "kernel":
            return isinstance(value, os.PathLike) or (isinstance(value, str) and names_a_model(value))
        if name in PATHS_OR_NAMES and isinstance(value, str):
            return bool(Path(value).suffix) and os.path.exists(anchored(value))
        return name in PATHS + PATHS_OR_NAMES

    return {name: anchored(value) if is_path(name, value) else value for name, value in keys.items()}


def _checked_command(command: Any) -> str:
    if (name := str(command).lower()) not in OWN_OPTIONS:
        raise InputError(f'there is no command "{command}" for a job. {suggest(command, OWN_OPTIONS)}')
    return name


def _checked(written: Mapping[str, Any], command: str) -> dict[str, Any]:
    version = written.get("version", VERSION)
    if type(version) is not int or version < 1:
        raise InputError(f"version must be a whole number such as {VERSION}, not {version!r}.")
    if version > VERSION:
        raise InputError(f"its version is {version}, and this release reads up to {VERSION}. Upgrade bigkrr.")
    command = _checked_command({key.lower(): one for key, one in written.items()}.get("command", command))
    own, keys = OWN_OPTIONS[command], dict[str, Any]()
    for spelling, value in written.items():
        name = spelling.lower().replace("-", "_")
        if name not in (known := (*KEYS, *own)):
            if others := [f'command = "{other}"' for other, its in OWN_OPTIONS.items() if name in its]:
                raise InputError(f'{command} has no key "{spelling}". Write {" or ".join(others)}.')
            advice = "Put its keys at the top of the file." if isinstance(value, dict) else ""
            raise InputError(f'there is no key "{spelling}". {suggest(name, known)} {advice}'.strip())
        if name in keys:
            raise InputError(f'"{name}" is given twice.')
        keys[name] = value
    keys.pop("version", None)
    _require_options_outside_tables(keys, {"command", "data", *OPTIONS, *own})
    data = keys.get("data")
    locations = data if isinstance(data, list) else [data]
    if not locations or not all(isinstance(one, str) and one for one in locations):
        raise InputError('"data" must be a path or a URL, or a list of them.')
    for name, option in own.items():
        option.read(keys.get(name))
    read_settings({name: value for name, value in keys.items() if name not in ("command", "data", *own)})
    return keys


def _require_options_outside_tables(keys: Mapping[str, Any], options: set[str]) -> None:
    """Refuse an option below a [header]. In TOML it belongs to that table, which is easily overlooked."""
    for table, inside in keys.items():
        for name in sorted(inside.keys() & options) if isinstance(inside, dict) else ():
            if table != "gamma" and not (table == "kernel_params" and name in ("gamma", "degree", "coef0")):
                raise InputError(f'"{name}" stands below [{table}], and so belongs to it. Move it above.')
