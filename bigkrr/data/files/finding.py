"""From a path, folder, glob or URL to an ordered list of files of one kind."""

import os
import re
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from posixpath import basename, dirname
from typing import Any

import fsspec

from bigkrr.data import formats
from bigkrr.data.data_file import DataFile, partitions_in
from bigkrr.data.files.commit_markers import disowned, may_be_marked
from bigkrr.data.files.selection import (
    ZARR_METADATA,
    data_among,
    has_hidden,
    is_hidden,
    visible,
    warn_of_left,
    zarr_stores,
)
from bigkrr.data.files.table_formats import current_files, names_in, table_format
from bigkrr.errors import InputError, redact
from bigkrr.storage.folder import Folder, Location


def find_files(locations: Sequence[Location], options: Mapping[str, Any] | None = None) -> list[DataFile]:
    """The files at these places, in the order given; those of one folder or glob in natural order."""
    found = [_find(location, options) for location in locations]
    _warn_of_tables([files[0] for files in found if len(found) > 1 and len(files) == 1])
    files = [member for files in found for file in files for member in _unpack(file)]
    files = [file for file in files if file.kind != "empty"] or files[:1]
    for file in files:
        if advice := formats.way_out(file.kind):
            raise InputError(f"{file.name} is {file.kind}, which bigkrr does not read. {advice}.")
        if file.kind != files[0].kind:
            raise InputError(f"{files[0].name} and {file.name} are files of different kinds. Give one kind.")
    return files


def natural_key(path: str) -> list[tuple[Any, ...]]:
    """Sorts part-2 before part-10, folder by folder."""
    return [
        tuple(int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]+)", part)))
        for part in path.split("/")
    ]


def _find(location: Location, options: Mapping[str, Any] | None) -> list[DataFile]:
    place = Folder(location, options)
    name = redact(os.fspath(location))
    with place.explaining("read"):
        filesystem, path = _resolve(place, name)
        named = DataFile(name, path, filesystem, place)
        if filesystem.isfile(path):
            return [named]
        if filesystem.isdir(path):
            if any(filesystem.exists(f"{path}/{metadata}") for metadata in ZARR_METADATA):
                return [replace(named, is_zarr=True)]
            return data_among(_listed(named, path, filesystem.find(path), is_whole=True), name)
        if filesystem.exists(path):
            raise InputError(f"{name} is a pipe or a device, which cannot be read twice. Save it to a file.")
        if re.search(r"[*?\[]", path) and (matches := _matches(named)):
            return matches
    raise InputError(f"{name}: there is no such file or folder.")


def _resolve(place: Folder, name: str) -> tuple[Any, str]:
    """fsspec shares its filesystems, with what they have listed: others may have written since."""
    if place.is_local:
        return fsspec.filesystem("file"), place.location
    try:
        if "::" in place.location and "://" in (innermost := place.location.rpartition("::")[2]):
            inner_options = place.options.get(innermost.partition("://")[0], {})
            fsspec.url_to_fs(innermost, **inner_options)[0].invalidate_cache()
        filesystem, path = fsspec.url_to_fs(place.location, **place.options)
    except ValueError as error:  # An unknown protocol.
        raise InputError(f"{name} is not a usable URL: {redact(str(error))}.") from None
    filesystem.invalidate_cache()
    return filesystem, path


def _matches(glob: DataFile) -> list[DataFile]:
    """The files that match; or, if only folders do, the data in those."""
    filesystem, root = glob.filesystem, dirname(re.split(r"[*?\[]", glob.path)[0])
    named = [part for part in glob.path[len(root) :].split("/") if is_hidden(part)]
    matches = filesystem.glob(glob.path, detail=True)
    folders = [path for path, entry in matches.items() if entry["type"] == "directory"]
    holder = replace(glob, name=redact(root))
    files = _listed(holder, root, [path for path in matches.keys() - folders if filesystem.isfile(path)])
    shown = visible(files, glob.name, named)
    folders = [] if "**" in glob.path else [path for path in folders if not is_hidden(basename(path))]
    if folders and not shown:
        inside = [path for folder in folders for path in filesystem.find(folder)]
        return data_among(_listed(holder, root, inside), glob.name)
    warn_of_left(glob.name, list(map(basename, folders)), "they are folders, among files")
    return list(shown.values())


def _listed(holder: DataFile, root: str, paths: list[str], is_whole: bool = False) -> dict[str, DataFile]:
    """These files by their paths within `root`, in natural order, but for those that a table's log disowns."""
    ends = {path: path[len(root) :].lstrip("/") for path in sorted(paths, key=natural_key)}
    files = {
        path: replace(
            holder, name=f"{holder.name.rstrip('/')}/{end}", path=path, partitions=partitions_in(end)
        )
        for path, end in ends.items()
    }
    stores = zarr_stores(paths)
    seen = [path for path in paths if not path.startswith(stores) and not has_hidden(ends[path])]
    for folder in _possible_tables(root, seen):
        if kind := table_format(holder.filesystem, folder):
            name = holder.name if folder == root else redact(folder)
            current = current_files(holder.filesystem, folder, kind, name)
            held = {path: files.pop(path) for path in list(files) if path.startswith(f"{folder}/")}
            for end, partitions in current.items():
                if (path := f"{folder}/{end}") in held:
                    given = partitions_in(f"{root[len(folder) :]}/")
                    below = {key: value for key, value in partitions.items() if key not in given}
                    files[path] = replace(held[path], partitions=below)
                elif is_whole and path.startswith(f"{root}/"):
                    raise InputError(f"{name} is {kind} that has lost its file {end}.")
    left = _disowned_beside(holder, paths)
    return {end: files[path] for path, end in ends.items() if path in files and path not in left}


def _disowned_beside(holder: DataFile, paths: Sequence[str]) -> set[str]:
    """A glob may not match the markers, so the folders are listed."""
    folders = {dirname(path) for path in paths if may_be_marked(path)}
    beside = [f"{folder}/{name}" for folder in folders for name in names_in(holder.filesystem, folder)]
    return disowned(beside, holder.filesystem.cat_file, holder.name)


def _possible_tables(root: str, paths: Sequence[str]) -> list[str]:
    """`root`, the folders between it and these files, and the table of which it may be a part."""
    top = re.sub(r"(?<=.)(/data)?(/[^/]+=[^/]*)*$", "", root, count=1)
    folders = {root, top, re.sub(r"(/[^/]+=[^/]*)*$", "", root, count=1)}
    for folder in set(map(dirname, paths)):
        while len(folder) > len(root):
            folders |= set() if "=" in basename(folder) else {folder}
            folder = dirname(folder)
    return sorted(filter(None, folders))


def _warn_of_tables(named: list[DataFile]) -> None:
    """A shell turns table/*.parquet into the names of all the files that the table ever had."""
    marked = [file for file in named if may_be_marked(file.path) and "://" not in file.path]
    for folder, file in {dirname(file.path): file for file in marked}.items():
        with file.place.explaining("read"):
            left = _disowned_beside(replace(file, name=redact(folder)), [file.path])
        if stale := [basename(each.path) for each in named if each.path in left]:
            warnings.warn(
                f"{redact(folder)}: by Databricks' markers, {stale[0]} holds deleted rows. Name the folder.",
                stacklevel=2,
            )
    files = {dirname(f.path): f for f in named if f.kind == "parquet" and f.name.endswith(basename(f.path))}
    folders = {table: file for folder, file in files.items() for table in _possible_tables(folder, ())}
    for folder, file in folders.items():
        with file.place.explaining("read"):
            kind = None if "://" in folder else table_format(file.filesystem, folder)
        if kind:
            warnings.warn(
                f"{redact(folder)} is {kind}, so the files named in it may hold deleted rows. Name the folder.",
                stacklevel=2,
            )


def _unpack(file: DataFile) -> list[DataFile]:
    if file.kind != "zip":
        return [file]
    with file.open() as (content, _), zipfile.ZipFile(content) as archive:
        if file.member or any(entry.flag_bits & 1 for entry in archive.infolist()):
            raise InputError(f"{file.name} is in another archive, or has a password. Unpack it first.")
        left = disowned(archive.namelist(), archive.read, file.name)
        names = sorted((name for name in archive.namelist() if name not in left), key=natural_key)
    if any(re.search(r"(^|/)(_delta_log|\.hoodie)/|\.metadata\.json$", name) for name in names):
        raise InputError(f"{file.name} holds a Delta Lake, Hudi or Iceberg table. Unpack it first.")
    members = {
        name: replace(
            file, name=f"{file.name}/{name}", member=name, partitions=file.partitions | partitions_in(name)
        )
        for name in names
    }
    return [inner for member in data_among(members, file.name) for inner in _unpack(member)]
