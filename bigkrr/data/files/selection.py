"""The paths below a folder or a glob: which of them are its data, and that none counts twice."""

import csv
import os
import re
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import accumulate
from pathlib import PurePath
from posixpath import basename, dirname, join
from typing import Any

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from bigkrr.data.data_file import COMPRESSED_SUFFIXES, JSON, KINDS, MARKUP, PICTURE, DataFile, suffix_of
from bigkrr.data.tables.spelling import listed
from bigkrr.errors import InputError

ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
PART = re.compile(r"(\d+\.part|part-[-\w]+|\d{6}_\d+\w*)(\.\w+)?")  # As Dask, Spark and Hive name theirs.
DATA_SUFFIXES = {".csv", ".tsv", ".data", ".jsonl", ".ndjson", *KINDS}
NO_DATA = re.compile(
    r"(.*/)?((__MACOSX|__pycache__|lost\+found|_delta_log|_spark_metadata|\.(ipynb_checkpoints|git|venv|hoodie))/.*"
    r"|(\._|~\$)[^/]*|(readme|licen[cs]e|version|changelog|authors|\w+sums)(\.txt)?|[^/]*(schema|metadata|manifest)\.json|thumbs\.db"
    r"|[^/]*(\.(md|rst|log|cff|names|crc|md5|sha256|py|ipynb|r|sh|sql|toml|ya?ml|ini|docx?|pptx?|html|svg)|_\$folder\$))|.*/|",
    re.IGNORECASE,
)
UNCOMMITTED = re.compile(r"(^|/)(_temporary|\.(spark|hive)-staging[^/]*)/")
# What a conversion, a compression or a backup adds to a name.
ENDINGS = DATA_SUFFIXES | COMPRESSED_SUFFIXES | {".txt", ".dat", ".bak", ".orig", ".old", ".tmp", "~"}
ENDING = re.compile(f"({'|'.join(map(re.escape, ENDINGS))})+$", re.IGNORECASE)
COPY = re.compile(r"( ?\(\d+\)| - Copy| copy)+$")  # As browsers and file managers name one.
JSON_ROWS = re.compile(
    r'\s*(\[|\{.*\}\s*\n\{|\{\s*"[^"]*":\s*(\{\s*"\d+":|\[\s*[-\d])|\{"(columns|schema)":.*"data":)'
)
MOST_NAMED = 5
LEAST_LINES_OF_WORDS = 10  # Fewer lines of prose may have equally many commas by chance.
WILDCARD = re.compile(r"[*?\[]")


def data_among(files: dict[str, DataFile], holder: str, named: Sequence[str] = ()) -> list[DataFile]:
    """All the files that may hold rows. `named` are the parts of a glob that ask for hidden names."""
    stores = zarr_stores(list(files))
    for end in (f"{store}{name}" for store in stores if not has_hidden(store) for name in ZARR_METADATA):
        # Models and work directories are no data.
        if end in files and b"bigkrr" not in files[end].stored_head():
            raise InputError(
                f"{holder} holds a zarr store, {dirname(end)}. "
                "Name the store's own folder, unpacked, or the other files that you mean."
            )
    files = {
        end: file for end, file in files.items() if not end.startswith(stores) and not NO_DATA.fullmatch(end)
    }
    hidden = {end: files.pop(end) for end in list(files) if has_hidden(end, named)}
    for end, file in hidden.items():
        is_text = suffix_of(end) in (".txt", ".dat")
        if not UNCOMMITTED.search(end) and (_is_named_as_data(end) or (is_text and _holds_rows(file))):
            raise InputError(
                f"{file.name} looks like data, but a name that starts with . or _ marks hidden or unfinished "
                "work. Rename it to have it read, or move it away, or name the files that you mean."
            )
    warn_of_left(holder, [e for e in hidden if _is_named_as_data(e)], "their writer has not committed them")
    if not files:
        raise InputError(f"{holder} holds no data file.")
    taken = {end for end in files if _is_named_as_data(end)}
    suffixes: set[str] = set()
    for end, file in files.items():  # One .txt file of rows speaks for all the others.
        if end not in taken and suffix_of(end) not in suffixes and _holds_rows(file):
            suffixes.add(suffix_of(end))
    taken = taken | {end for end in files if suffix_of(end) in suffixes} or set(files)
    warn_of_left(
        holder, [e for e in files if e not in taken and files[e].kind != "empty"], "they hold no rows"
    )
    return [file for end, file in files.items() if end in taken]


def each_once(files: Sequence[DataFile]) -> list[DataFile]:
    """The files, without those that are reached again by a name or link. What may be a copy is refused."""
    kept: dict[Hashable, DataFile] = {}
    for file in sorted(files, key=lambda file: not file.partitions):
        first = kept.setdefault(_identity(file), file)
        if file.partitions and first.all_partitions != file.all_partitions:
            raise InputError(f"{first.name} and {file.name} are one file in two partitions. Remove one link.")
    chosen = {id(file) for file in kept.values()}
    files = [file for file in files if id(file) in chosen]
    stems: dict[Hashable, DataFile] = {}
    for file in sorted(files, key=lambda file: (file.member is not None, len(file.path))):
        stem, member = ENDING.sub("", file.path), file.member and ENDING.sub("", file.member)
        twin = stems.setdefault((file.filesystem, f"{stem}/{member}" if member else stem), file)
        if member:  # An archive is unpacked into a folder of its name, or else beside itself.
            twin = stems.get((file.filesystem, join(dirname(stem), member)), twin)
        elif (original := stems.get((file.filesystem, COPY.sub("", stem)), twin)) is not twin:
            twin = original if original.size() == file.size() else twin
        if twin is not file:
            raise InputError(
                f"{twin.name} and {file.name} may hold the same rows, which would count twice. "
                "Name the files that you mean, or rename one if they differ."
            )
    return files


def _identity(file: DataFile) -> Hashable:
    with file.explaining():
        if not file.place.is_local:
            path = (
                file.filesystem.ftp.normalize(file.path) if "sftp" in file.filesystem.protocol else file.path
            )
            return file.filesystem, path, file.member
        status = os.stat(file.path)
    return status.st_dev, status.st_ino or os.path.realpath(file.path), file.member


def _is_named_as_data(path: str) -> bool:
    suffix = suffix_of(path)
    return suffix in DATA_SUFFIXES or (suffix in ("", ".part") and bool(PART.fullmatch(basename(path))))


def _holds_rows(file: DataFile) -> bool:
    """Whether a file whose name does not tell may be data, and not notes, settings or a picture."""
    if file.kind not in ("text", JSON):
        return file.kind not in ("empty", PICTURE, MARKUP)
    text = file.head().replace(b"\0", b"").decode("latin-1")
    if file.kind == JSON:
        return bool(JSON_ROWS.match(text))
    lines = [line.strip() for line in text.splitlines() if line.strip()][-50:]
    words = re.findall(r"[^\s,;|\x01]+", "\n".join(lines))
    n_numbers = sum(bool(re.fullmatch(r'"?[-+]?[.\d][-+.:\deE]*"?', word)) for word in words)
    if 2 * n_numbers > len(words) > 1:
        return True
    if not n_numbers and len(lines) < LEAST_LINES_OF_WORDS:
        return False
    for delimiter in ",;\t|\x01 ":
        rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in lines)
        if any(n > 1 and count > max(len(lines) * 2 / 3, 1) for n, count in Counter(map(len, rows)).items()):
            return True
    return False


def zarr_stores(paths: Sequence[str]) -> tuple[str, ...]:
    """The outermost ones, each with its final slash."""
    stores = {path.removesuffix(basename(path)) for path in paths if basename(path) in ZARR_METADATA}
    return tuple(sorted(s for s in stores if not any(s.startswith(other) for other in stores - {s})))


def has_hidden(path: str, named: Sequence[str] = ()) -> bool:
    *folders, name = path.split("/")
    parts = [name, *(folder for folder in folders if "=" not in folder)]
    return any(is_hidden(part) and not any(fnmatchcase(part, each) for each in named) for part in parts)


def is_hidden(name: str) -> bool:
    return name.startswith((".", "_"))  # Such as _SUCCESS, _metadata and _temporary.


def warn_of_left(holder: str, left: Sequence[str], reason: str) -> None:
    if left:
        warnings.warn(f"{holder}: left out {listed(left, MOST_NAMED)}, since {reason}.", stacklevel=2)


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
