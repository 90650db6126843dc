"""Which of the files in a folder or an archive are its data."""

import re
import warnings
from collections.abc import Sequence
from fnmatch import fnmatchcase
from posixpath import basename

from bigkrr.data import formats
from bigkrr.data.data_file import DataFile
from bigkrr.errors import InputError

ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")
PART = re.compile(r"(\d+\.part|part-[-\w]+|\d{6}_\d+\w*)(\.\w+)?")  # As Dask, Spark and Hive name theirs.
# A folder or an archive gives the first of these that it has; "part" is a PART that names no format.
PREFERRED = (
    (".parquet", ".parq", ".pq"),
    (".csv", ".tsv"),
    (".data",),
    ("part",),
    (".txt",),
    (".npy",),
    tuple(formats.KINDS),
)
NO_DATA = re.compile(
    r"(.*/)?(__MACOSX/.*|\.(ipynb_checkpoints|git|hoodie)/.*|_(delta_log|spark_metadata)/.*|(\._|~\$)[^/]*"
    r"|(readme|licen[cs]e)(\.txt)?|[^/]*(\.(md|rst|names|crc|md5|sha256)|_\$folder\$))|.*/|",
    re.IGNORECASE,
)
MOST_NAMED = 5


def data_among(files: dict[str, DataFile], holder: str) -> list[DataFile]:
    stores = zarr_stores(list(files))
    files = visible({end: file for end, file in files.items() if not end.startswith(stores)}, holder)
    if not files and stores:
        raise InputError(f"{holder} holds a zarr store. Name the store's own folder, unpacked.")
    if not files:
        raise InputError(f"{holder} holds no data file.")
    suffixes = {end: "part" if _is_bare_part(end) else formats.suffix_of(end) for end in files}
    preferred = next((group for group in PREFERRED if set(group) & set(suffixes.values())), None)
    chosen = [end for end in files if preferred is None or suffixes[end] in preferred]
    kind = next((files[end].kind for end in chosen if files[end].kind != "empty"), None)
    parts = [end for end in files if suffixes[end] == "part" and files[end].kind in (kind, "empty")]
    taken = {*chosen, *parts}
    left = [
        *(store for store in stores if not has_hidden(store)),
        *(end for end in files if end not in taken),
    ]
    warn_of_left(holder, left, f"only files such as {chosen[0]} are read")
    return [file for end, file in files.items() if end in taken]


def visible(files: dict[str, DataFile], holder: str, named: Sequence[str] = ()) -> dict[str, DataFile]:
    """Without notes and checksums, and without hidden names that match none of `named`."""
    files = {end: file for end, file in files.items() if not NO_DATA.fullmatch(end)}
    hidden = {end: None for end in files if has_hidden(end, named)}
    known = {suffix for group in PREFERRED for suffix in group}
    data = [end for end in hidden if formats.suffix_of(end) in known or _is_bare_part(end)]
    warn_of_left(holder, data, "names that start with . or _ mark hidden or unfinished work")
    return {end: file for end, file in files.items() if end not in hidden}


def zarr_stores(paths: Sequence[str]) -> tuple[str, ...]:
    """The outermost ones, each with its final slash."""
    stores = {path.removesuffix(basename(path)) for path in paths if basename(path) in ZARR_METADATA}
    return tuple(sorted(s for s in stores if not any(s.startswith(other) for other in stores - {s})))


def _is_bare_part(path: str) -> bool:
    return bool(PART.fullmatch(basename(path))) and formats.suffix_of(path) in ("", ".part")


def has_hidden(path: str, named: Sequence[str] = ()) -> bool:
    *folders, name = path.split("/")
    parts = [name, *(folder for folder in folders if "=" not in folder)]
    return any(is_hidden(part) and not any(fnmatchcase(part, each) for each in named) for part in parts)


def is_hidden(name: str) -> bool:
    return name.startswith((".", "_"))  # Such as _SUCCESS, _metadata and _temporary.


def warn_of_left(holder: str, left: Sequence[str], reason: str) -> None:
    if left:
        more = f" and {len(left) - MOST_NAMED:,} more" if len(left) > MOST_NAMED else ""
        warnings.warn(
            f"{holder}: left out {', '.join(left[:MOST_NAMED])}{more}, since {reason}. "
            "Name the files that you mean, or give a glob.",
            stacklevel=2,
        )
