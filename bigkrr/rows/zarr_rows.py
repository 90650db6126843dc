"""Rows in a zarr array."""

import os
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, release_freed_memory
from bigkrr.errors import BigKRRError, InputError, redact
from bigkrr.rows.anchoring import anchored
from bigkrr.rows.sources import BLOCK_BYTES, Rows


class ZarrRows(Rows):
    """A zarr array."""

    def __init__(self, array: Any, name: str = "X") -> None:
        super().__init__(array.shape, array.dtype, name)
        self._array = anchored(array)
        self.chunk_rows = array.chunks[0]

    def _read(self, rows: slice, columns: slice) -> Block:
        try:
            return self._array[rows][:, None] if self.is_vector else self._read_in_parts(rows, columns)
        except BigKRRError:
            raise
        except (ValueError, RuntimeError, OSError) as error:
            raise InputError(
                f"{self.name} is damaged or unreadable in rows {rows.start} to {rows.stop}: {redact(str(error))}"
            ) from None

    def _read_in_parts(self, rows: slice, columns: slice) -> Matrix:
        """zarr decodes all the chunks of a read at once, on threads whose freed memory the allocator keeps."""
        height, width = self._array.chunks
        chunk_bytes = height * width * self._array.dtype.itemsize
        first, last, _ = columns.indices(self.shape[1])
        if chunk_bytes * (2 + (last - first - 1) // width) <= 2 * BLOCK_BYTES:
            return self._array[rows, columns]
        block = np.empty((rows.stop - rows.start, last - first), self.dtype)
        for down in _on_grid(rows.start, rows.stop, height):
            for across in _on_grid(first, last, width * max(BLOCK_BYTES // chunk_bytes, 1)):
                target = block[down.start - rows.start : down.stop - rows.start]
                target[:, across.start - first : across.stop - first] = self._array[down, across]
        release_freed_memory()
        return block

    def stamp(self) -> Hashable | None:
        store = self._array.store
        if hasattr(store, "root"):
            directory = store.root / self._array.path
            status = os.stat(directory)
            return str(directory.absolute()), status.st_ino, status.st_mtime_ns
        if hasattr(store, "fs") and {"s3", "gs", "gcs", "abfs"} & set(np.atleast_1d(store.fs.protocol)):
            return self.read(slice(0, 1)).tobytes()
        return None


def _on_grid(start: int, stop: int, step: int) -> Iterator[slice]:
    """range(start, stop), cut at the multiples of `step`."""
    for edge in range(start - start % step, stop, step):
        yield slice(max(edge, start), min(edge + step, stop))
