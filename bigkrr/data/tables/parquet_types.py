"""Columns that writers store in a form of their own: pandas' periods, and Spark's old dates."""

import json
import re
import shlex
from collections.abc import Callable, Collection
from datetime import date
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from bigkrr.errors import InputError

Decoder = Callable[[pa.Array], pa.Array]

# Before these days, Spark's legacy mode counts in the Julian calendar, and with Java's own offsets of time zones.
FIRST_GREGORIAN_DAY, FIRST_STANDARD_TIME = date(1582, 10, 15), date(1900, 1, 1)


def decoders(reader: Any, name: str, numbers: Collection[str]) -> dict[str, Decoder]:
    """A decoder for each field that needs one. A period among a model's `numbers` was fitted as ordinals."""
    metadata, schema = reader.metadata.metadata or {}, reader.schema_arrow
    found: dict[str, Decoder] = {
        field.name: _ordinals if field.name in numbers else partial(_period_starts, frequency)
        for field in schema
        if (frequency := period_frequency(field))
    }
    if version := metadata.get(b"org.apache.spark.version"):
        int96 = {column.path.partition(".")[0] for column in reader.schema if column.physical_type == "INT96"}
        is_utc = metadata.get(b"org.apache.spark.timeZone") in (b"UTC", b"Etc/UTC", b"GMT")
        for field in schema:
            key, fixed_in = (b"legacyINT96", b"3.1") if field.name in int96 else (b"legacyDateTime", b"3.0")
            if b"org.apache.spark." + key in metadata or _release(version) < _release(fixed_in):
                found[field.name] = partial(_require_modern, name, field.name, is_utc)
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


def _require_modern(name: str, column: str, is_utc: bool, cells: pa.Array) -> pa.Array:
    """The cells, unless one is a date or a time that Spark's legacy mode stores as another."""
    if pa.types.is_struct(cells.type):
        for field in cells.flatten():
            _require_modern(name, column, is_utc, field)
    is_time = pa.types.is_timestamp(cells.type)
    first = FIRST_STANDARD_TIME if is_time and not is_utc else FIRST_GREGORIAN_DAY
    if (is_time or pa.types.is_date(cells.type)) and pc.less(pc.min(cells).cast(pa.date32()), first).as_py():
        raise InputError(
            f'{name}: column "{column}" has a date before {first}, which Spark 2 and its LEGACY mode store in a '
            "calendar of their own. Have Spark write it again in CORRECTED mode, or leave the column out with "
            f"--drop {shlex.quote(column)}."
        )
    return cells


def _release(version: bytes) -> list[int]:
    return list(map(int, re.findall(rb"\d+", version)[:2]))
