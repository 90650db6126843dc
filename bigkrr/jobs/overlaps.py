"""Refuse, before any work, a job that would write one of its places over or into another."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from fsspec.utils import glob_translate

from bigkrr.errors import InputError
from bigkrr.storage.folder import Folder
from bigkrr.storage.marks import METADATA
from bigkrr.storage.workdir import RUNS

WRITTEN = {"out": "--out", "plot": "--plot", "workdir": "--workdir"}
READ = {"data": "the input", "model": "the model", "y": "--y", "weight": "--weight", "groups": "--groups"}
OFTEN_NAMES = ("y", "weight", "groups")  # Of a column, or of an array in a file.


def require_apart(given: Mapping[str, Any]) -> None:
    """`given` holds a job's keys, or a command's parameters."""
    written, read = list(_places(given, WRITTEN)), list(_places(given, READ))
    for index, (name, folder) in enumerate(written):
        for other_name, other in [*written[index + 1 :], *read]:
            ours, theirs = _resolved(folder), _resolved(other)
            if ours == theirs:
                relation = "is"
            elif _holds(other_name, theirs, ours):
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
    for name in names:
        value = given.get(name)
        for entry in value if isinstance(value, list | tuple) else [value]:
            if not isinstance(entry, str | os.PathLike):
                break
            if name not in OFTEN_NAMES or PurePosixPath(entry).suffix:
                yield name, Folder(entry)


def _resolved(folder: Folder) -> PurePosixPath:
    return PurePosixPath(os.path.realpath(folder.path) if folder.is_local else str(folder))


def _holds(name: str, outer: PurePosixPath, inner: PurePosixPath) -> bool:
    if name == "workdir":  # It leaves alone what is not its own.
        return inner.is_relative_to(outer / RUNS) or inner == outer / METADATA
    if inner.is_relative_to(outer):
        return True
    if name not in READ or os.path.exists(outer):
        return False
    try:
        pattern = re.compile(glob_translate(str(outer)))
    except (ValueError, re.error):  # Reading the input will say what is wrong with it.
        return False
    return any(pattern.match(str(path)) for path in (inner, *inner.parents))
