"""What users hand over, as `Rows`."""

import sys
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix, is_sparse
from bigkrr.errors import InputError
from bigkrr.rows.sources import MappedRows, MemoryRows, Rows
from bigkrr.rows.zarr_rows import ZarrRows


def as_rows(source: Any, name: str = "X") -> Rows:
    """Anything but a Dask collection, without reading or copying it where that can be avoided."""
    if isinstance(source, Rows):
        return source
    if is_zarr(source):
        return ZarrRows(source, name)
    if isinstance(source, np.memmap):
        return MappedRows(source, name)
    return MemoryRows(source if is_sparse(source) else as_array(source, name), name)


def is_dask(source: Any) -> bool:
    return hasattr(source, "__dask_graph__") and hasattr(source, "to_delayed")


def is_zarr(source: Any) -> bool:
    return is_instance(source, "zarr", "Array")


def is_instance(source: Any, module: str, name: str) -> bool:
    """`isinstance` for a library's class, without importing the library."""
    return isinstance(source, getattr(sys.modules.get(module), name, ()))


def is_lazy(source: Any) -> bool:
    """Whether converting the source to one array could exhaust the memory."""
    return isinstance(source, Rows | np.memmap) or is_dask(source) or is_zarr(source)


def as_array(source: Any, name: str) -> Matrix:
    if np.ma.is_masked(source):
        raise InputError(f"{name} contains masked values. Remove or fill in such values.")
    try:
        array = np.asarray(source)
        return array.astype(np.float64) if array.dtype.kind == "O" else array
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold numbers, with none missing: {error}") from None
