"""From a path, folder, glob or URL to an ordered list of files of one kind."""

import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import IO, Any
from zlib import error as ZlibError

import fsspec
from fsspec.compression import compr

from bigkrr.errors import InputError, redact
from bigkrr.storage.folder import Folder, Location

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
KINDS = {".parquet": "parquet", ".parq": "parquet", ".pq": "parquet", ".npy": "npy", ".npz": "npz"}
UNREADABLE = {".xlsx", ".xls", ".ods", ".json", ".jsonl", ".feather", ".arrow", ".h5", ".pkl", ".tar", ".tgz"}
ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
# A folder or an archive gives the first of these that it has, so that a README.txt is not taken for data.
PREFERRED = ((".parquet", ".parq", ".pq"), (".csv", ".tsv"), (".data",), (".txt",), (".npy",))


@dataclass(frozen=True)
class DataFile:
    """A file, a member of a zip archive, or a zarr folder."""

    name: str  # For messages: it holds no secret.
    path: str
    filesystem: Any = field(repr=False)
    place: Folder = field(repr=False)  # What the user named: this file, or the folder or glob that holds it.
    member: str | None = None
    is_zarr: bool = False

    @property
    def kind(self) -> str:
        return "zarr" if self.is_zarr else KINDS.get(_suffix(self.member or self.path), "text")

    @contextmanager
    def open(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """The content, unpacked, and the stored file, whose position tells how much has been read."""
        with self.explaining(), ExitStack() as stack:
            content = stored = stack.enter_context(self.filesystem.open(self.path, "rb"))
            if self.member is not None:
                content = stack.enter_context(stack.enter_context(zipfile.ZipFile(stored)).open(self.member))
            if compression := COMPRESSIONS.get(PurePosixPath(self.member or self.path).suffix.lower()):
                content = stack.enter_context(compr[compression](content, mode="rb"))
            yield content, stored

    def size(self) -> int:
        with self.explaining():
            return int(self.filesystem.size(self.path))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, zipfile.BadZipFile, ZlibError) as error:
            cause = redact(str(getattr(error, "strerror", None) or error)).rstrip(".")
            raise InputError(f"{self.name} is damaged or unreadable: {cause}.") from None


def find_files(locations: Sequence[Location], options: Mapping[str, Any] | None = None) -> list[DataFile]:
    """The files at these places, in the order given; those of one folder or glob in natural order."""
    files = [
        member for location in locations for file in _find(location, options) for member in _unpack(file)
    ]
    for file in files:
        if (suffix := _suffix(file.member or file.path)) in UNREADABLE and not file.is_zarr:
            raise InputError(f"{file.name}: bigkrr does not read {suffix} files. Save it as CSV or Parquet.")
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
        if place.is_local:
            filesystem, path = fsspec.filesystem("file"), place.location
        else:
            try:
                filesystem, path = fsspec.url_to_fs(place.location, **place.options)
            except ValueError as error:  # An unknown protocol.
                raise InputError(f"{name} is not a usable URL: {redact(str(error))}.") from None
        if filesystem.isfile(path):
            return [DataFile(name, path, filesystem, place)]
        if filesystem.isdir(path):
            if any(filesystem.exists(f"{path}/{metadata}") for metadata in ZARR_METADATA):
                return [DataFile(name, path, filesystem, place, is_zarr=True)]
            inside = _data_among([found[len(path) :].lstrip("/") for found in filesystem.find(path)], name)
            return [
                DataFile(f"{name.rstrip('/')}/{end}", f"{path}/{end}", filesystem, place) for end in inside
            ]
        if filesystem.exists(path):
            raise InputError(f"{name} is a pipe or a device, which cannot be read twice. Save it to a file.")
        matches = filesystem.glob(path) if re.search(r"[*?\[]", path) else []
        found = [
            match for match in matches if filesystem.isfile(match) and not _is_hidden(match.split("/")[-1])
        ]
    if not found:
        raise InputError(f"{name}: there is no such file or folder.")
    return [DataFile(redact(match), match, filesystem, place) for match in sorted(found, key=natural_key)]


def _unpack(file: DataFile) -> list[DataFile]:
    if file.is_zarr or not file.path.lower().endswith(".zip"):
        return [file]
    with file.open() as (content, _), zipfile.ZipFile(content) as archive:
        if any(entry.flag_bits & 1 for entry in archive.infolist()):
            raise InputError(f"{file.name} is protected by a password. Unpack it first.")
        members = _data_among(archive.namelist(), file.name)
    return [replace(file, name=f"{file.name}/{member}", member=member) for member in members]


def _data_among(paths: list[str], holder: str) -> list[str]:
    visible = [path for path in paths if not any(map(_is_hidden, path.split("/")))]
    for suffixes in PREFERRED:
        if chosen := [path for path in visible if _suffix(path) in suffixes]:
            return sorted(chosen, key=natural_key)
    raise InputError(
        f"{holder} holds no Parquet, CSV, TSV, .data, .txt or .npy file, and is not a zarr store."
    )


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_"))  # Such as _SUCCESS, _metadata and __MACOSX.


def _suffix(path: str) -> str:
    name = PurePosixPath(path.partition("?")[0].lower() if "://" in path else path.lower())
    return name.with_suffix("").suffix if name.suffix in COMPRESSIONS else name.suffix
