"""The paths below a folder, or that match a glob. fsspec passes over local links and unreadable folders."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import accumulate
from pathlib import PurePath
from posixpath import dirname
from typing import Any

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from bigkrr.data.files.selection import NO_DATA, is_hidden
from bigkrr.errors import InputError

WILDCARD = re.compile(r"[*?\[]")


def files_below(filesystem: Any, folder: str) -> list[str]:
    if isinstance(filesystem, LocalFileSystem):
        return list(_walk(folder, (), (os.path.realpath(folder),)))
    if filesystem.async_impl:  # An object store or a web server has neither links nor closed folders.
        return filesystem.find(folder)
    entries = filesystem.find(folder, detail=True, on_error="raise")
    _refuse_linked_folders(filesystem, entries)
    return list(entries)


def files_matching(filesystem: Any, glob: str) -> list[str]:
    """The files that match, and those in the folders that match."""
    if isinstance(filesystem, LocalFileSystem):
        root, pattern = root_of(glob), pattern_of(glob)
        parts = glob[len(root) :].strip("/").partition("**")[0].split("/")[: -1 if "**" in glob else None]
        paths = _walk(root, parts, (os.path.realpath(root),)) if os.path.isdir(root) else ()
        return list(filter(pattern.match, paths))
    matches = filesystem.glob(glob, detail=True)
    for start in (
        () if filesystem.async_impl else filter(WILDCARD.search, accumulate(glob.split("/"), "{}/{}".format))
    ):
        _refuse_linked_folders(filesystem, matches if start == glob else filesystem.glob(start, detail=True))
    folders = {path for path, entry in matches.items() if entry["type"] == "directory"}
    outermost = (folder for folder in folders if dirname(folder) not in folders)
    return list(
        matches.keys() - folders | {p for folder in outermost for p in files_below(filesystem, folder)}
    )


def root_of(glob: str) -> str:
    return dirname(WILDCARD.split(glob)[0])


def pattern_of(glob: str) -> re.Pattern[str]:
    """Matches the paths that the glob does, and those below them."""
    try:
        return re.compile(f"{glob_translate(glob)}|{glob_translate(f'{glob}/**')}")
    except (ValueError, re.error) as error:
        raise InputError(f"A glob cannot be used: {error}.") from None


def names_in(filesystem: Any, folder: str) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return [path.rstrip("/").rpartition("/")[2] for path in filesystem.ls(folder, detail=False)]
    return []


def _refuse_linked_folders(filesystem: Any, entries: dict[str, Any]) -> None:
    for path, entry in entries.items():
        if entry["type"] == "link" and filesystem.isdir(path):
            raise InputError(
                f"{path} is a link to a folder, which is not followed on a server. Name the folders."
            )


def _walk(folder: str, parts: Sequence[str], above: tuple[str, ...]) -> Iterator[str]:
    """The local files below `folder` whose first names match `parts`. `above` are the real folders on the way."""
    for entry in list(os.scandir(folder)):
        if parts and not fnmatchcase(entry.name, parts[0]):
            continue
        is_marked = is_hidden(entry.name) and "=" not in entry.name
        if entry.is_symlink() and not os.path.exists(entry):
            if not (is_marked or NO_DATA.fullmatch(entry.name)):
                raise InputError(
                    f"{entry.path} is a link to {os.readlink(entry)}, which is not there. "
                    "Restore that, or remove the link."
                )
        elif entry.is_file():
            yield entry.path
        elif entry.is_dir() and not NO_DATA.fullmatch(f"{entry.name}/file"):
            real = os.path.realpath(entry)
            if (real in above and not parts) or (is_marked and not os.access(entry, os.R_OK)):
                continue
            if not parts[1:] and PurePath(real) in PurePath(above[0]).parents:
                raise InputError(
                    f"{entry.path} is a link to a folder that holds the source. Remove the link."
                )
            yield from _walk(entry.path, parts[1:], (*above, real))
