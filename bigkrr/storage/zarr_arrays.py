"""Folders as zarr stores, and arrays as bigkrr writes them: uncompressed, checksummed, with missing chunks showing."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np

from bigkrr.kernels.metrics import COLUMNS_AT_ONCE
from bigkrr.storage.filesystems import NO_LISTINGS
from bigkrr.storage.folder import Folder

CHUNK_BYTES = 4_000_000


def create_array(
    folder: Folder,
    shape: tuple[int, ...],
    dtype: Any,
    chunks: tuple[int, ...] | None = None,
    mark: dict[str, Any] | None = None,
    whole_rows: bool = False,
) -> Any:
    """A new array in an empty folder. A missing chunk reads as NaN, or as -1 among integers.

    With `whole_rows`, no chunk parts the columns, however many they are.
    """
    import zarr

    if whole_rows:
        chunks = _even_part(shape[0], CHUNK_BYTES // (np.dtype(dtype).itemsize * shape[1])), shape[1]
    return zarr.create_array(
        open_store(folder), **array_layout(shape, dtype, chunks, mark), config={"write_empty_chunks": True}
    )


def array_layout(
    shape: tuple[int, ...], dtype: Any, chunks: tuple[int, ...] | None, mark: dict[str, Any] | None
) -> dict[str, Any]:
    from zarr.codecs import Crc32cCodec

    dtype = np.dtype(dtype)
    return {
        "shape": tuple(map(int, shape)),
        "dtype": dtype,
        "chunks": tuple(map(int, chunks or _row_chunks(shape, dtype.itemsize))),
        # Compression saves 7% of a float64 tile, and makes writing it five times slower.
        "compressors": [Crc32cCodec()],
        "fill_value": np.nan if dtype.kind == "f" else -1,
        "attributes": {"bigkrr": mark} if mark else None,
    }


def _row_chunks(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Chunks of about equal height, since zarr pads the last one to full size. Wide rows are cut as they are read."""
    columns = tuple(
        COLUMNS_AT_ONCE if length > 2 * COLUMNS_AT_ONCE else max(length, 1) for length in shape[1:]
    )
    return (_even_part(shape[0], CHUNK_BYTES // (itemsize * int(np.prod(columns)))), *columns)


def _even_part(length: int, most: int) -> int:
    parts = max(-(-length // max(most, 1)), 1)
    return max(-(-length // parts), 1)


def open_store(folder: Folder, read_only: bool = False) -> Any:
    """The zarr store in a folder."""
    from zarr.storage import FsspecStore, LocalStore, MemoryStore

    if folder.is_local:
        return LocalStore(folder.location, read_only=read_only)
    if not folder.is_object_store:
        return MemoryStore(_FolderFiles(folder), read_only=read_only)
    with folder.explaining("open"):
        return FsspecStore.from_url(folder.location, {**NO_LISTINGS, **folder.options}, read_only=read_only)


class _FolderFiles(MutableMapping[str, Any]):
    """A folder's files by name. zarr's own fsspec store makes no directories, and shares one connection."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def __getitem__(self, key: str) -> Any:
        from zarr.core.buffer import default_buffer_prototype

        if (content := self._folder.read(key)) is None:
            raise KeyError(key)
        return default_buffer_prototype().buffer.from_bytes(content)

    def __setitem__(self, key: str, value: Any) -> None:
        self._folder.write(key, value.to_bytes())

    def __delitem__(self, key: str) -> None:
        (self._folder / key).remove()

    def __iter__(self) -> Iterator[str]:
        return iter(self._folder.files())

    def __len__(self) -> int:
        return sum(1 for _ in self)
