"""Which objects name their columns, and the columns of those that plain Python holds. Imports no frame library."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from bigkrr.arrays import is_sparse
from bigkrr.data.tables.header import Columns, name_key, whole_of
from bigkrr.errors import InputError
from bigkrr.rows.conversion import is_instance

HOLDER = "the frame"
# The usual ones, to spare a closer look.
SCALARS = frozenset({float, int, str, bool, type(None), np.float64})


def is_dask_frame(data: Any) -> bool:
    return is_instance(data, "dask.dataframe", "DataFrame")


def is_lazy_polars(data: Any) -> bool:
    return is_instance(data, "polars", "LazyFrame")


def is_series(data: Any) -> bool:
    return is_instance(data, "pandas", "Series")


def is_dataset(data: Any) -> bool:
    return is_instance(data, "xarray", "Dataset")


def is_labelled_array(data: Any) -> bool:
    """An xarray matrix or row whose last dimension has text for labels."""
    if not is_instance(data, "xarray", "DataArray") or data.ndim not in (1, 2):
        return False
    return any(isinstance(label, str) for label in data.indexes.get(data.dims[-1], ()))


def is_records(data: Any) -> bool:
    """A dict of columns, a dict that is one row, a list of rows that name their cells, or a structured array."""
    if isinstance(data, np.ndarray | np.void):
        return data.dtype.names is not None
    return _is_named_row(data) or (
        isinstance(data, list | tuple) and bool(data) and (_is_named_row(data[0]) or is_series(data[0]))
    )


def is_frame(data: Any) -> bool:
    """Records, a Dask frame, or whatever streams several columns to Arrow, as pandas, polars and DuckDB do."""
    is_one_column = hasattr(type(data), "dtype") or is_instance(data, "pyarrow", "ChunkedArray")
    is_stream = hasattr(data, "__arrow_c_stream__") and not is_one_column
    return is_stream or is_records(data) or is_dask_frame(data) or is_lazy_polars(data)


def has_names(data: Any) -> bool:
    """A frame or a row, unless its columns are only numbered, as those of `pandas.DataFrame(array)` are."""
    if is_series(data):
        return any(isinstance(name, str) for name in (data.name, *data.index[:1]))
    if is_instance(data, "pandas", "DataFrame") or is_dask_frame(data):
        return any(isinstance(name, str) for name in data.columns)
    return is_frame(data) or is_labelled_array(data)


def pick(records: Any, names: tuple[str, ...]) -> Any:
    """The cells under each of these names. A Series is one row, unless it is the only column wanted.

    If some are the elements of lists or dicts, the result is a frame, whose reader splits those.
    """
    if type(records) is list and len(records) == 1 and type(records[0]) is dict:
        records = records[0]
    if is_series(records):
        is_column = len(names) == 1 and names[0] not in _header(tuple(records.index))
        records = {records.name: records} if is_column else records.to_dict()
    columns = records if type(records) is dict else _as_mapping(records)
    try:
        return {name: columns[name] for name in names}
    except KeyError:
        keys = _keys(tuple(columns), names)
    cells = {name: columns[key] for name, key in keys.items()}
    if tuple(keys) == names:
        return cells
    import pandas as pd

    # A list is one row's if it is no deeper than the names of its elements say.
    depths = dict.fromkeys(keys, 0) | {whole_of(n, keys): n.count("[") for n in names if n not in keys}
    is_one_row = not isinstance(records, list) and all(
        _depth(cells[n]) <= depth for n, depth in depths.items()
    )
    return pd.DataFrame([cells] if is_one_row else as_columns(cells))


def as_columns(records: Any) -> Mapping[Any, Any]:
    """Each column's cells, or its one value for all rows."""
    columns = _as_mapping(records)
    if is_row(columns):
        return {key: [cell] for key, cell in columns.items()}
    return {key: list(cells) if getattr(cells, "ndim", 1) > 1 else cells for key, cells in columns.items()}


def is_row(columns: Mapping[Any, Any]) -> bool:
    cells = columns.values()
    return all(type(cell) in SCALARS or not hasattr(cell, "__len__") or np.isscalar(cell) for cell in cells)


def _as_mapping(records: Any) -> dict[Any, Any]:
    if isinstance(records, np.ndarray | np.void):
        return {name: records[name] for name in records.dtype.names or ()}
    if _is_named_row(records) or is_series(records):
        return records._asdict() if hasattr(type(records), "_asdict") else dict(records.items())
    return _transposed(
        [row if type(row) is dict else _as_row(row, index) for index, row in enumerate(records)]
    )


def _as_row(row: Any, index: int) -> dict[Any, Any]:
    if not (_is_named_row(row) or is_series(row)):
        raise InputError(f"Row {index + 1} is a {type(row).__name__}, but the first row names its cells.")
    return _as_mapping(row)


def _transposed(rows: Sequence[dict[Any, Any]]) -> dict[Any, list[Any]]:
    """A key that a row lacks is an empty cell, unless the row spells it in another way."""
    keys = {key: name_key(str(key)) for key in {key: None for row in rows for key in row}}
    columns = {}
    for key, alike in keys.items():
        columns[key] = [row[key] if key in row else _cell_alike(row, alike, keys) for row in rows]
    return columns


def _cell_alike(row: dict[Any, Any], alike: str, keys: dict[Any, str]) -> Any:
    return next((cell for key, cell in row.items() if keys[key] == alike), None)


def _is_named_row(data: Any) -> bool:
    if isinstance(data, np.void):
        return data.dtype.names is not None
    if isinstance(data, Mapping):
        return not (is_sparse(data) or is_dataset(data))  # SciPy's DOK matrix is a dict.
    return isinstance(data, tuple) and hasattr(data, "_asdict")


def _header(keys: tuple[Any, ...]) -> Columns:
    return Columns(list(map(str, keys)), HOLDER)


@lru_cache(maxsize=64)
def _keys(keys: tuple[Any, ...], names: tuple[str, ...]) -> dict[str, Any]:
    """The key of each of these columns, or of the column that it is an element of."""
    header = _header(keys)
    found = (name if name in header else whole_of(name, header) for name in names)
    return {name: keys[header.positions[header.find(name)]] for name in found}


def _depth(cell: Any) -> int:
    """How many lists lie within each other."""
    if isinstance(cell, Mapping):
        return max(map(_depth, cell.values()), default=0)
    if isinstance(cell, str | bytes) or not hasattr(cell, "__len__"):
        return 0
    return 1 + next((_depth(item) for item in cell if item is not None), 0)
