"""From a path, folder, glob or URL to an ordered list of files of one kind."""

import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from posixpath import basename, dirname
from typing import Any

import fsspec

from bigkrr.data.data_file import DataFile, partitions_in, suffix_of, way_out
from bigkrr.data.files.selection import (
    WILDCARD,
    ZARR_METADATA,
    data_among,
    each_once,
    files_below,
    files_matching,
    has_hidden,
    is_hidden,
    names_in,
    pattern_of,
    root_of,
    zarr_stores,
)
from bigkrr.data.files.table_formats import current_files, may_be_marked, stale_files, table_format
from bigkrr.errors import InputError, redact
from bigkrr.storage.folder import Folder, Location


def find_files(locations: Sequence[Location], options: Mapping[str, Any] | None = None) -> list[DataFile]:
    """The files at these places, in the order given; those of one folder or glob in natural order."""
    found = [file for location in locations for file in _find(location, options)]
    found = _as_in_their_tables(found) if len(locations) > 1 else found
    files = [member for file in found for member in _unpack(file)]
    files = [file for file in files if file.kind != "empty"] or files[:1]
    for file in files:
        if file.kind != files[0].kind:
            raise InputError(
                f"{files[0].name} and {file.name} are files of different kinds. Convert them to one kind, or name "
                f"the files that you mean, as with a glob such as '*{suffix_of(files[0].plain_path)}*'."
            )
    if advice := way_out(files[0].kind):
        raise InputError(f"{files[0].name} is {files[0].kind}, which bigkrr does not read. {advice}.")
    return each_once(files)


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
            files = _listed(named, files_below(filesystem, path), lambda each: each.startswith(f"{path}/"))
            return data_among(files, name)
        if filesystem.exists(path):
            raise InputError(f"{name} is a pipe or a device, which cannot be read twice. Save it to a file.")
        if WILDCARD.search(path) and (matches := files_matching(filesystem, path)):
            root = root_of(path)
            files = _listed(replace(named, name=redact(root), path=root), matches, pattern_of(path).match)
            return data_among(files, name, [part for part in path[len(root) :].split("/") if is_hidden(part)])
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


def _listed(holder: DataFile, paths: list[str], is_meant: Callable[[str], object]) -> dict[str, DataFile]:
    """These files by their paths within `holder`, in natural order, but for those that a log or a marker leaves out.

    A file that a log lists must be among them, if it `is_meant`.
    """
    root = holder.path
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
            table = replace(holder, name=holder.name if folder == root else redact(folder), path=folder)
            held = {path: files.pop(path) for path in list(files) if path.startswith(f"{folder}/")}
            for file in current_files(table, kind):
                if file.path in held:
                    files[file.path] = replace(file, name=held[file.path].name)
                elif is_meant(file.path):
                    raise InputError(
                        f"{table.name} is {kind} that has lost its file {file.path[len(folder) + 1 :]}."
                    )
    left = _stale_beside(holder, paths)
    return {end: files[path] for path, end in ends.items() if path in files and path not in left}


def _stale_beside(holder: DataFile, paths: Sequence[str]) -> set[str]:
    """The `stale_files` in the folders of these paths. A glob may not match the markers, so those are listed."""
    folders = {dirname(path) for path in paths if may_be_marked(path)}
    beside = [f"{folder}/{name}" for folder in folders for name in names_in(holder.filesystem, folder)]
    return stale_files(beside, holder.filesystem.cat_file, holder.name)


def _possible_tables(root: str, paths: Sequence[str]) -> list[str]:
    """`root`, the folders between it and these files, and the table of which it may be a part."""
    # Iceberg keeps its files in data/, and Delta Lake may spread its own over folders of two random letters.
    top = re.sub(r"(?<=.)(/data|/\w\w)?(/[^/]+=[^/]*)*$", "", root, count=1)
    folders = {root, top, _unpartitioned(root)}
    for folder in set(map(dirname, paths)):
        while len(folder) > len(root):
            folders |= set() if "=" in basename(folder) else {folder}
            folder = dirname(folder)
    return sorted(filter(None, folders))


def _as_in_their_tables(files: list[DataFile]) -> list[DataFile]:
    """A shell turns table/*.parquet into the names of all the files that the table ever had."""
    named: dict[tuple[Any, str], list[DataFile]] = defaultdict(list)
    for file in files:
        is_named = file.place.location.endswith(file.path) and "://" not in file.path and not file.is_zarr
        if is_named and (file.kind == "parquet" or may_be_marked(file.path)):
            named[file.filesystem, _unpartitioned(dirname(file.path))].append(file)
    current = {}
    for (_, folder), group in named.items():
        holder = replace(group[0], name=redact(folder), path=folder)
        with holder.place.explaining("read"):
            listed = {f.path: f for f in _listed(holder, [f.path for f in group], lambda _: False).values()}
        for file in group:
            if file.path not in listed:
                raise InputError(
                    f"{file.name} holds rows that are not part of its table. Name the table's folder."
                )
            if listed[file.path].schema:
                current[id(file)] = replace(listed[file.path], name=file.name)
    return [current.get(id(file), file) for file in files]


def _unpartitioned(folder: str) -> str:
    return re.sub(r"(/[^/]+=[^/]*)*$", "", folder, count=1)


def _unpack(file: DataFile) -> list[DataFile]:
    if file.kind != "zip":
        return [file]
    with file.open() as content, zipfile.ZipFile(content) as archive:
        if file.member or any(entry.flag_bits & 1 for entry in archive.infolist()):
            raise InputError(f"{file.name} is in another archive, or has a password. Unpack it first.")
        left = stale_files(archive.namelist(), archive.read, file.name)
        names = sorted((name for name in archive.namelist() if name not in left), key=natural_key)
    if len(set(names)) < len(names):
        raise InputError(f"{file.name} holds several files of one name. Unpack those that you mean.")
    if any(re.search(r"(^|/)(_delta_log|\.hoodie)/|\.metadata\.json$", name) for name in names):
        raise InputError(f"{file.name} holds a Delta Lake, Hudi or Iceberg table. Unpack it first.")
    members = {
        name: replace(
            file, name=f"{file.name}/{name}", member=name, partitions=file.partitions | partitions_in(name)
        )
        for name in names
    }
    return [inner for member in data_among(members, file.name) for inner in _unpack(member)]
