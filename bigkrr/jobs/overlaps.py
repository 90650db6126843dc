"""Refuse, before any work, a job that would destroy one of its places, or read its own output as data."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from fsspec.utils import glob_translate

from bigkrr.data.files.finding import find_files
from bigkrr.data.files.selection import has_hidden
from bigkrr.errors import InputError
from bigkrr.jobs.options import read_settings
from bigkrr.storage.folder import Folder
from bigkrr.storage.marks import METADATA
from bigkrr.storage.workdir import RUNS

WRITTEN = {"out": "--out", "plot": "--plot", "workdir": "--workdir"}
READ = {"data": "the input", "model": "the model", "y": "--y", "weight": "--weight", "groups": "--groups"}
OFTEN_NAMES = ("y", "weight", "groups")  # Of a column, or of an array in a file.


def require_apart(given: Mapping[str, Any]) -> None:
    """Refuse outputs that overlap each other or an input. `given` holds a job's keys, or a command's."""
    written, read = list(_places(given, WRITTEN)), list(_places(given, READ))
    for index, (name, folder) in enumerate(written):
        for other_name, other in [*written[index + 1 :], *read]:
            ours, theirs = _resolved(folder), _resolved(other)
            if ours == theirs:
                relation = "is"
            elif _holds(other_name, theirs, ours) if other_name in WRITTEN else _is_read(name, folder, other):
                relation = "lies within"
            elif _holds(name, ours, theirs):
                relation = "would hold"
            else:
                continue
            raise InputError(
                f"{WRITTEN[name]} {folder} {relation} {(WRITTEN | READ)[other_name]} {other}, so one could "
                f"replace the other or be read as part of it. Choose another path for {WRITTEN[name]}."
            )


def _places(given: Mapping[str, Any], names: Mapping[str, str]) -> Iterator[tuple[str, Folder]]:
    options = read_settings({"storage_options": given.get("storage_options")})["storage_options"]
    for name in names:
        value = given.get(name)
        for entry in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(entry, str | os.PathLike):
                break
            if name not in OFTEN_NAMES or PurePosixPath(entry).suffix:
                yield name, Folder(entry, options)


def _resolved(folder: Folder) -> PurePosixPath:
    return PurePosixPath(os.path.realpath(folder.path) if folder.is_local else str(folder))


def _holds(name: str, outer: PurePosixPath, inner: PurePosixPath) -> bool:
    if name == "workdir":  # It leaves alone what is not its own.
        return inner.is_relative_to(outer / RUNS) or inner == outer / METADATA
    return inner.is_relative_to(outer)


def _is_read(name: str, output: Folder, source: Folder) -> bool:
    """Whether the output is among the files of the source at the time when those are listed."""
    inner, outer = _resolved(output), _resolved(source)
    root = PurePosixPath(re.split(r"/[^/]*[*?\[]", str(outer))[0] or "/")
    if not inner.is_relative_to(root):
        return False
    if name == "workdir":  # It is made first. In a folder it is passed over, as any zarr store is.
        if os.path.exists(outer) or has_hidden(str(inner.relative_to(root))):
            return False
        try:
            pattern = re.compile(glob_translate(str(outer)))
        except (ValueError, re.error):  # Reading the input will say what is wrong with it.
            return False
        return any(pattern.match(str(inner / end)) for end in (METADATA, f"{RUNS}/run.json"))
    if not output.exists():
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            files = find_files([source.location], source.options)
    except InputError:  # Reading the input will say so, before anything is written.
        return False
    if output.is_local:
        return any(PurePosixPath(os.path.realpath(file.path)).is_relative_to(inner) for file in files)
    path = files[0].filesystem._strip_protocol(output.location)
    return any(PurePosixPath(file.path).is_relative_to(path) for file in files)
