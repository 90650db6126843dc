"""One file of data, wherever it is stored; and what it is, told by its first bytes or else by its name."""

import lzma
import os
import re
import zipfile
import zlib
from codecs import BOM_UTF8
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from pathlib import PurePosixPath
from typing import IO, Any
from urllib.parse import unquote

from fsspec.compression import compr

from bigkrr.errors import InputError
from bigkrr.storage.chunks import fingerprint
from bigkrr.storage.folder import Folder

Partitions = dict[str, Any]  # Text or `None` from the name of a folder; an Arrow scalar from a table's log.

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
HEAD_BYTES = 32_768
COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "lz4": rb"\x04\x22\x4d\x18",
}
COMPRESSED_SUFFIXES = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".snappy", ".deflate", ".br"}
KINDS = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    **dict.fromkeys((".libsvm", ".svmlight"), "libsvm"),
    **dict.fromkeys((".nc", ".nc4", ".cdf"), "netcdf"),
    ".npy": "npy",
    ".npz": "npz",
    ".zip": "zip",
}
SIGNATURES = {
    "parquet": rb"PAR1[^ -~\s]",
    "npy": rb"\x93NUMPY",
    "netcdf": rb"CDF[\1\2\5]",
}


@dataclass(frozen=True)
class DataFile:
    """A file, a member of a zip archive, or a zarr folder."""

    name: str  # For messages: it holds no secret.
    path: str
    filesystem: Any = field(repr=False)
    place: Folder = field(repr=False)  # What the user named: this file, or the folder or glob that holds it.
    member: str | None = None
    is_zarr: bool = False
    partitions: Partitions = field(default_factory=dict)  # Columns that its folders, below `place`, hold.
    schema: Any = field(default=None, repr=False)  # Arrow's, of the Delta Lake table that it is a part of.

    @property
    def plain_path(self) -> str:
        """The path without the query of a URL."""
        return self.member or (self.path.partition("?")[0] if "://" in self.path else self.path)

    @property
    def all_partitions(self) -> Partitions:
        """The partitions, with those in the path that the user typed."""
        return partitions_in(self.plain_path) | self.partitions

    @property
    def kind(self) -> str:
        return self._format[0]

    @property
    def compression(self) -> str | None:
        return self._format[1]

    @cached_property
    def _format(self) -> tuple[str, str | None]:
        if self.is_zarr:
            return "zarr", None
        if self.plain_path.endswith(".parquet"):  # A folder may hold thousands, each a request away.
            return "parquet", None
        head = self.stored_head()
        if compression := compression_of(head):
            head = self._head(compression)
        return kind_of(self.plain_path, head, compression is not None), compression

    def head(self) -> bytes:
        """The first bytes of the content, unpacked."""
        return self._head(self.compression)

    def stored_head(self) -> bytes:
        """The first bytes, compressed or not."""
        return self._head(None)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The content, unpacked."""
        with self.open_with_stored() as (content, _):
            yield content

    def open_with_stored(self) -> AbstractContextManager[tuple[IO[bytes], IO[bytes]]]:
        """The content, unpacked, and the stored file, whose position tells how much has been read."""
        return self._open(self.compression)

    def size(self) -> int:
        with self.explaining():
            return int(self.filesystem.size(self.path))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
            cause = self.place.hide_secrets(str(getattr(error, "strerror", None) or error)).rstrip(".")
            raise InputError(f"{self.name} is damaged or unreadable: {cause}.") from None

    def _head(self, compression: str | None) -> bytes:
        with self._open(compression, block_size=HEAD_BYTES) as (content, _):
            return content.read(HEAD_BYTES)

    @contextmanager
    def _open(self, compression: str | None, **options: int) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        with self.explaining(), ExitStack() as stack:
            content = stored = stack.enter_context(self.filesystem.open(self.path, "rb", **options))
            if self.member is not None:
                content = stack.enter_context(stack.enter_context(zipfile.ZipFile(stored)).open(self.member))
            if compression in ("zstd", "lz4"):  # Arrow has these built in; fsspec needs more packages.
                import pyarrow

                content = stack.enter_context(pyarrow.CompressedInputStream(content, compression))
            elif compression is not None:
                content = stack.enter_context(compr[compression](content, mode="rb"))
            yield content, stored


def stamp_of(files: Sequence[DataFile]) -> Hashable | None:
    """A value that is equal in any process that sees these files as this one does; `None` if only this one can."""
    stamps: list[Hashable] = []
    for number, file in enumerate(files):
        # A workbook's sheet is held in memory.
        is_stored = hasattr(file.filesystem, "protocol") and "::" not in file.place.location
        try:
            if is_stored and file.place.is_local:
                status = os.stat(file.path)
                stamps.append((status.st_size, status.st_mtime_ns))
            elif not (is_stored and file.place.is_object_store):
                return None
            elif number == 0 or file.place is not files[number - 1].place:
                # A store shows all the same files, so one speaks for its place.
                stamps.append(zlib.crc32(file.stored_head()))
        except (OSError, InputError):
            return None
    return fingerprint(*stamps)


def partitions_in(path: str) -> Partitions:
    """The key=value folders of a file's path, as Hive, Spark, Dask and Arrow write them."""
    pairs = (map(unquote, folder.split("=", 1)) for folder in path.split("/")[:-1] if "=" in folder[1:])
    return {key: None if value == NULL_PARTITION else value for key, value in pairs}


def _convert(reader: str) -> str:
    return f"Read it with {reader}, and save it as Parquet or .npy"


JSON, MARKUP, PICTURE = "a JSON file", "an XML or HTML file", "a PDF or an image"
HDF5, NETCDF_4 = rb"\x89HDF", rb"_NCProperties|_Netcdf4"
# Formats that are not read: their suffixes, their first bytes, and the way out.
FOREIGN = {
    "a MATLAB file": (".mat", rb"MATLAB \d\.\d MAT", _convert("scipy.io.loadmat")),
    "a Stata file": (".dta", rb"<stata_dta>", _convert("pandas.read_stata")),
    "a SAS file": (".sas7bdat .xpt", rb"HEADER RECORD\*{7}", _convert("pandas.read_sas")),
    "an SPSS file": (".sav .zsav", rb"\$FL[23]@", _convert("pandas.read_spss")),
    "an R file": (".rds .rda .rdata", rb"(RDX\d\n)?X\n\0\0\0", "Save it with write.csv"),
    "an ARFF file": (".arff", rb"(?i)(\s|%[^\n]*\n)*@relation\s", _convert("scipy.io.arff.loadarff")),
    "a Matrix Market file": (".mtx", rb"%%MatrixMarket", "Convert it with scipy.io.mmread and save_npz"),
    "an HDF5 file": (".h5 .hdf5", HDF5, f"If it is NetCDF, end its name in .nc. If not: {_convert('h5py')}"),
    "an Arrow (Feather) file": (".feather .arrow", rb"ARROW1\0|FEA1\0|\xff{4}", _convert("pyarrow")),
    "an ORC file": (".orc", rb"ORC\n?[^ -~\t\r\n]", _convert("pandas.read_orc")),
    "an Avro file": (".avro", rb"Obj\x01", _convert("fastavro")),
    "a database": (".sqlite .duckdb", rb"(?s)SQLite format 3\0|.{8}DUCK.\0", "Export a table as CSV"),
    "a pickle": (".pkl .pickle .joblib", rb"\x80[\2-\5]", _convert("Python, if you trust it")),
    JSON: (".json .jsonl .ndjson", rb'[\s\[]*\{\s*"', _convert("pandas.read_json")),
    MARKUP: (".xml .html", rb"(?i)\s*<(\?xml|!doctype|html)", _convert("pandas")),
    "an .xls, .xlsb or .ods workbook": (".xls .xlsb .ods", rb"\xd0\xcf\x11\xe0", "Save it as CSV or .xlsx"),
    "a tar, 7z or RAR archive": (
        ".tar .tgz",
        rb"(?s).{257}ustar[\0 ]|7z\xbc\xaf|Rar!\x1a",
        "Unpack it first",
    ),
    PICTURE: (".pdf", rb"%PDF-|\x89PNG|\xff\xd8\xff|II\*\0|MM\0\*", "Give a table or an array"),
}
HADOOP_CODEC = "packed with a codec such as Hadoop's", "Write it with gzip, bzip2 or zstd, or as Parquet"

# Lines of text that do not begin as JSON, XML, ARFF or Matrix Market do.
PLAIN_TABLE = re.compile(rb"(?!(\xef\xbb\xbf)?\s*([\[{<%@]|\Z))(?=[^\r\n]*[\r\n])[^\0\2-\x08\x0e-\x1f]+")
NUMBER = rb"[-+]?(?:[\d.]+(?:[eE][-+]?\d+)?|(?i:nan|inf))"
LIBSVM_LINE = re.compile(rb"\s*(?:[-+\d.,eE]+(?=\s|$))?(?:\s+qid:\d+)?(?:(?:^|\s+)\d+:%b)*\s*" % NUMBER)
LIBSVM_PAIR = re.compile(rb"(?<!\S)(?!\d\d?:[0-5]\d(?!\S))\d+:")  # One that cannot be a time of day.


def suffix_of(name: str) -> str:
    """The suffix before that of any compression."""
    path = PurePosixPath(name.lower())
    return path.with_suffix("").suffix if path.suffix in COMPRESSED_SUFFIXES else path.suffix


def compression_of(head: bytes) -> str | None:
    return next((name for name, start in COMPRESSIONS.items() if re.match(start, head)), None)


def kind_of(name: str, head: bytes, is_compressed: bool) -> str:
    """A value of `KINDS`, "text", "empty", or what `way_out` explains. `head` is unpacked."""
    for kind, start in SIGNATURES.items():
        if re.match(start, head):
            return kind
    if head.startswith(b"PK\3\4"):
        return _kind_by_name(name) or _kind_of_zip(head)
    if re.match(HDF5, head) and (_kind_by_name(name) == "netcdf" or re.search(NETCDF_4, head)):
        return "netcdf"
    for kind, (_, start, _) in FOREIGN.items():
        if re.match(start, head):
            return kind
    if name.lower().endswith((".snappy", ".deflate", ".lz4", ".br", ".lzo")) and not is_compressed:
        return HADOOP_CODEC[0]
    if _is_libsvm(head):
        return "libsvm"
    if suffix_of(name) not in KINDS and PLAIN_TABLE.fullmatch(head):
        return "text"
    return _kind_by_name(name) or ("text" if head.strip() or len(head) == HEAD_BYTES else "empty")


def _kind_by_name(name: str) -> str | None:
    suffix = suffix_of(name)
    foreign = (kind for kind, (suffixes, _, _) in FOREIGN.items() if suffix in suffixes.split())
    return KINDS.get(suffix) or next(foreign, None)


def way_out(kind: str) -> str | None:
    """What to do with a file of a kind that is not read."""
    return FOREIGN[kind][2] if kind in FOREIGN else dict([HADOOP_CODEC]).get(kind)


def _kind_of_zip(head: bytes) -> str:
    first_member = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    if re.match(rb"\[Content_Types\]|docProps/|_rels/|xl/", first_member):
        return "xlsx"
    return "npz" if first_member.endswith(b".npy") else "zip"


def _is_libsvm(head: bytes) -> bool:
    text = re.sub(rb"#[^\n]*", b"", head.removeprefix(BOM_UTF8))
    if len(head) == HEAD_BYTES:
        text = text[: max(text.rfind(b" "), 0)]  # The last pair may be cut.
    # A fault further on is the reader's to name.
    lines = text.splitlines()
    first_lines = list(takewhile(LIBSVM_LINE.fullmatch, lines))
    if any(map(LIBSVM_PAIR.search, first_lines)):
        return True
    whole = first_lines[:-1] if len(head) == HEAD_BYTES else first_lines
    return len(first_lines) == len(lines) and _are_indices([line for line in whole if line.strip()])


def _are_indices(lines: list[bytes]) -> bool:
    """Whether what could be hours rises in each line, and is the same from 0 or 1 in all or fills no columns."""
    rows = {tuple(re.findall(rb"(?<!\S)(\d+):", line)) for line in lines}
    if any(re.match(rb"0\d", hour) for row in rows for hour in row):
        return False
    indices = [list(map(int, row)) for row in rows]
    if max(map(len, indices), default=0) < 2 or any(row != sorted(set(row)) for row in indices):
        return False
    return len(set(map(len, indices))) > 1 or (len(indices) == 1 and indices[0][0] <= 1)
