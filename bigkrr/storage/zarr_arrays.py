"""zarr arrays as bigkrr writes them: uncompressed, checksummed, and with missing chunks showing."""

from typing import Any

import numpy as np

from bigkrr.kernels.metrics import COLUMNS_AT_ONCE
from bigkrr.storage.folder import Folder

CHUNK_BYTES = 4_000_000


def create_array(
    folder: Folder,
    shape: tuple[int, ...],
    dtype: Any,
    chunks: tuple[int, ...] | None = None,
    mark: dict[str, Any] | None = None,
) -> Any:
    """A new array in an empty folder. A missing chunk reads as NaN, or as -1 among integers."""
    import zarr

    from bigkrr.storage.zarr_stores import open_store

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
