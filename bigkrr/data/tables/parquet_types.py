"""Columns that writers store in a form of their own: pandas' periods, Spark's dates and vectors."""

import json
import re
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigkrr.arrays import Matrix
from bigkrr.data.tables.header import Columns

Decoder = Callable[[pa.Array], pa.Array]

VECTOR_FIELDS = ["type", "size", "indices", "values"]
FIRST_GREGORIAN_DAY = -141_427  # 1582-10-15, in days since 1970.
FIRST_JULIAN_MARCH = -719_470  # 0000-03-01 of the Julian calendar.
TICKS_IN_A_DAY = {"s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}


class VectorColumns(Columns):
    """In a flag, the name of a vector stands for its elements: features[0], features[1], …"""

    def find_all(self, wanted: Iterable[str]) -> list[str]:
        parts = [part for entry in wanted for part in ([entry] if entry in self else entry.split(","))]
        return super().find_all(name for part in parts for name in self._elements(part) or [part])

    def _elements(self, wanted: str) -> list[str]:
        if wanted in self or f"{wanted}[0]" not in self:
            return []
        start = self.find(f"{wanted}[0]").removesuffix("0]")
        return [name for name in self.names if name.startswith(start)]


def decoders(reader: Any, numbers: Collection[str]) -> dict[str, Decoder]:
    """For each field that needs one. A model that takes a period among its `numbers` was fitted on ordinals."""
    metadata, schema = reader.metadata.metadata or {}, reader.schema_arrow
    found: dict[str, Decoder] = {
        field.name: _ordinals if field.name in numbers else partial(_period_starts, frequency)
        for field in schema
        if (frequency := period_frequency(field))
    }
    if version := metadata.get(b"org.apache.spark.version"):
        int96 = {column.path for column in reader.schema if column.physical_type == "INT96"}
        for field in schema:
            key, fixed_in = (b"legacyINT96", b"3.1") if field.name in int96 else (b"legacyDateTime", b"3.0")
            is_legacy = b"org.apache.spark." + key in metadata or _release(version) < _release(fixed_in)
            has_zone = pa.types.is_timestamp(field.type) and (field.type.tz or field.name in int96)
            if is_legacy and (pa.types.is_date32(field.type) or has_zone):
                found[field.name] = _from_julian
    return found


def range_index(schema: pa.Schema, n_rows: int) -> dict[str, range]:
    """A named index of evenly spaced integers, which pandas keeps only in the metadata."""
    found = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict) and index.get("kind") == "range" and index["name"] is not None
    }
    # A part of a table carries the range of the whole.
    return {name: rows for name, rows in found.items() if len(rows) == n_rows and name not in schema.names}


def as_periods(frequency: str, cells: pa.Array) -> pa.Array:
    """The inverse of either decoder of periods."""
    import pandas as pd

    if pa.types.is_integer(cells.type):
        periods = pd.PeriodIndex.from_ordinals(cells.fill_null(pd.NaT.value).to_numpy(), freq=frequency)
    else:
        periods = pd.DatetimeIndex(cells.to_pandas()).to_period(frequency)
    return pa.array(periods.array)


def is_vector(dtype: pa.DataType) -> bool:
    """Whether the column holds Spark ML's vectors, of which each is dense or sparse."""
    return pa.types.is_struct(dtype) and [child.name for child in dtype] == VECTOR_FIELDS


def vector_sizes(cells: pa.Array) -> pa.Array:
    _, sizes, _, values = cells.flatten()
    return pc.coalesce(sizes, pc.list_value_length(values))


def vector_elements(cells: pa.Array, size: int) -> Matrix:
    """(size, rows), with NaN for a null vector."""
    kinds, _, indices, values = cells.flatten()
    lengths = pc.list_value_length(values).fill_null(0).to_numpy()
    rows = np.repeat(np.arange(len(cells)), lengths)
    places = np.arange(len(rows)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    places[kinds.fill_null(1).to_numpy()[rows] == 0] = indices.flatten().to_numpy()
    elements = np.zeros((size, len(cells)))
    elements[places, rows] = values.flatten().to_numpy(zero_copy_only=False)
    elements[:, cells.is_null().to_numpy(zero_copy_only=False)] = np.nan
    return elements


def period_frequency(field: pa.Field) -> str | None:
    """Arrow knows pandas' type for periods only in a process that has written or read one with pandas."""
    if getattr(field.type, "extension_name", None) == "pandas.period":
        return field.type.freq
    if (field.metadata or {}).get(b"ARROW:extension:name") == b"pandas.period":
        return json.loads(field.metadata[b"ARROW:extension:metadata"])["freq"]
    return None


def _ordinals(cells: pa.Array) -> pa.Array:
    return getattr(cells, "storage", cells)


def _period_starts(frequency: str, cells: pa.Array) -> pa.Array:
    import pandas as pd

    ordinals = _ordinals(cells).fill_null(pd.NaT.value).to_numpy()
    return pa.array(pd.PeriodIndex.from_ordinals(ordinals, freq=frequency).to_timestamp(), from_pandas=True)


def _from_julian(cells: pa.Array) -> pa.Array:
    """Spark's legacy mode counts the days before 1582-10-15 in the Julian calendar."""
    is_date = pa.types.is_date32(cells.type)
    integers, per_day = (pa.int32(), 1) if is_date else (pa.int64(), TICKS_IN_A_DAY[cells.type.unit])
    ticks = cells.view(integers)
    days = ticks.fill_null(0).to_numpy() // per_day
    year = (4 * (days - FIRST_JULIAN_MARCH) + 3) // 1461
    ahead = np.where(days < FIRST_GREGORIAN_DAY, year // 100 - year // 400 - 2, 0)
    return pc.subtract(ticks, pa.array(ahead * per_day, integers)).view(cells.type)


def _release(version: bytes) -> list[int]:
    return list(map(int, re.findall(rb"\d+", version)[:2]))
