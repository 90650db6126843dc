"""One file of data, wherever it is stored and however it is packed."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Any
from urllib.parse import unquote

from fsspec.compression import compr

from bigkrr.data import formats
from bigkrr.errors import InputError
from bigkrr.storage.folder import Folder

Partitions = dict[str, Any]  # Text or `None` from the name of a folder; an Arrow scalar from a table's log.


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
        head = self.head(None)
        if compression := formats.compression_of(head):
            head = self.head(compression)
        return formats.kind_of(self.plain_path, head, compression is not None), compression

    def head(self, compression: str | None) -> bytes:
        with self._open(compression, block_size=formats.HEAD_BYTES) as (content, _):
            return content.read(formats.HEAD_BYTES)

    @contextmanager
    def open(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """The content, unpacked, and the stored file, whose position tells how much has been read."""
        with self._open(self.compression) as streams:
            yield streams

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


def partitions_in(path: str) -> Partitions:
    """The key=value folders of a file's path, as Hive, Spark, Dask and Arrow write them."""
    pairs = (map(unquote, folder.split("=", 1)) for folder in path.split("/")[:-1] if "=" in folder[1:])
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}
