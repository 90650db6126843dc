"""A zarr array as a Dask array. `dask.array.from_zarr` gives fill values on a worker that cannot see the store."""

from typing import Any

import dask
import dask.array as da

from bigkrr.rows.conversion import as_rows
from bigkrr.rows.zarr_rows import StampedRows, with_absolute_path


def zarr_as_dask(array: Any) -> Any:
    """In blocks of whole rows. Each block has the array's values, or raises."""
    array = with_absolute_path(array)
    rows = StampedRows(as_rows(array), "The zarr array X", array)
    node = dask.delayed(rows, pure=False, traverse=False)
    shapes = ((span, (span.stop - span.start, rows.shape[1])) for span in rows.spans())
    blocks = [da.from_delayed(node.read(span), shape, rows.dtype) for span, shape in shapes]
    matrix = da.concatenate(blocks) if blocks else da.zeros(rows.shape)
    return matrix[:, 0] if rows.is_vector else matrix
