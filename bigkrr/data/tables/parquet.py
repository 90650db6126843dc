"""A Parquet file, a batch of rows at a time, with pandas' periods decoded and Spark's old dates refused."""

import json
import re
import shlex
from collections.abc import Callable, Collection, Generator, Hashable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import date
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from bigkrr.data.data_file import DataFile, stamp_of
from bigkrr.data.tables.header import named_among
from bigkrr.data.tables.nested import is_nested
from bigkrr.data.tables.table import (
    Batch,
    ReadOptions,
    Table,
    as_array,
    batch_rows,
    range_index,
    read_ahead,
    row_place,
)
from bigkrr.errors import InputError
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.scratch import Scratch
from bigkrr.storage.folder import Folder

UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
BUFFER_BYTES = 65_536
OPEN_COLUMN_BYTES = 2_500_000  # A column that is being read holds its dictionary and a page.
MEMORY_SHARE = 0.2
# The footer of more row groups is kept, since parsing it for each piece would take as long as the piece.
MANY_GROUPS = 100

Decoder = Callable[[pa.Array], pa.Array]

# Before these days, Spark's legacy mode counts in the Julian calendar, and with Java's own offsets of time zones.
FIRST_GREGORIAN_DAY, FIRST_STANDARD_TIME = date(1582, 10, 15), date(1900, 1, 1)


class ParquetTable(Table):
    """A Parquet file. As in a frame, pandas' index is no column, unless it is `wanted` by name.

    A file of a Delta Lake table has the table's columns and types. Those that it was written without are empty.
    """

    def __init__(self, file: DataFile, wanted: Collection[str], options: ReadOptions, budget: Budget) -> None:
        self.options, self._file, self._budget, self._footer = options, file, budget, None
        with _open(file) as reader:
            schema, self._n_rows = file.schema or reader.schema_arrow, reader.metadata.num_rows
            groups = map(reader.metadata.row_group, range(reader.metadata.num_row_groups))
            self._group_rows = [group.num_rows for group in groups]
        index = (schema.pandas_metadata or {}).get("index_columns", ())
        self._range_index = range_index(schema, self._n_rows)
        fields = [*(name for name in schema.names if not UNNAMED_INDEX.fullmatch(name)), *self._range_index]
        index = [name for name in fields if name in index or name in self._range_index]
        unused = [name for name in index if name not in named_among(index, wanted)]
        self._fields = [name for name in fields if name not in unused] or list(wanted)
        super().__init__(file.name, self._fields)
        self.is_known_empty = not self._n_rows
        self.columns.nested = [field.name.strip() for field in schema if is_nested(field.type)]
        if unused:
            self.notes.append(f"Left out, as pandas' index: {', '.join(unused)}. --features can name it.")

    @property
    def section_bytes(self) -> list[int]:
        return [8 * len(self._fields) * n_rows for n_rows in self._group_rows]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_footer": None}

    def stamp(self) -> Hashable | None:
        return stamp_of([self._file])

    def batches(self, names: Sequence[str], sections: range | None = None) -> Generator[Batch, None, None]:
        fields = {name: self._fields[self.columns.positions[name]] for name in names}
        groups = range(len(self._group_rows)) if sections is None else sections
        return read_ahead(self._batches(fields, groups), sections)

    def _batches(self, fields: dict[str, str], groups: range) -> Generator[Batch, None, None]:
        file, start = self._file, sum(self._group_rows[: groups.start])
        with _open(file, self._footer) as reader:
            if len(self._group_rows) > MANY_GROUPS:
                self._footer = reader.metadata
            decoders = _decoders(reader, file.name, self.options.numbers)
            held = set(reader.schema_arrow.names)
            for stored, n_rows in self._read(reader, [one for one in fields.values() if one in held], groups):
                stop = start + n_rows
                for field in self._range_index.keys() & fields.values():
                    stored[field] = pa.array(self._range_index[field][start:stop], pa.int64())
                stored |= {field: decoders[field](stored[field]) for field in stored if field in decoders}
                if file.schema:
                    stored = {field: _as_logged(file, field, stored, n_rows) for field in fields.values()}
                cells = {name: as_array(stored[field]) for name, field in fields.items()}
                yield Batch(cells, n_rows, partial(row_place, file.name, start), stop / self._n_rows)
                start = stop

    def _read(
        self, reader: Any, fields: list[str], groups: range
    ) -> Iterator[tuple[dict[str, pa.Array], int]]:
        """Batches of these fields as they are stored, each with its number of rows."""
        metadata, room = reader.metadata, MEMORY_SHARE * self._budget.free_memory()
        lists = tuple(f"{field}." for field in fields if field.strip() in self.columns.nested)
        leaves = (
            [index for index, leaf in enumerate(reader.schema) if leaf.path.startswith(lists)]
            if lists
            else []
        )
        for group in groups:
            sizes = metadata.row_group(group)
            n_elements = sum(sizes.column(leaf).num_values for leaf in leaves) // max(sizes.num_rows, 1)
            read = partial(
                reader.iter_batches, batch_rows(len(fields) + n_elements), [group], use_threads=False
            )
            column_bytes = min(2 * sizes.total_byte_size / max(metadata.num_columns, 1), OPEN_COLUMN_BYTES)
            at_once = max(int(room / (column_bytes + BUFFER_BYTES)), 1)
            if at_once >= len(fields):
                bands: Iterator[Sequence[Any]] = ([batch] for batch in read(columns=fields))
            else:
                starts = range(0, len(fields), at_once)
                bands = self._side_by_side(read(columns=fields[start : start + at_once]) for start in starts)
            for parts in bands:
                if parts[0].num_rows:
                    cells = {
                        k: v for part in parts for k, v in zip(part.schema.names, part.columns, strict=True)
                    }
                    yield cells, parts[0].num_rows

    def _side_by_side(self, bands: Iterator[Iterator[pa.RecordBatch]]) -> Iterator[Sequence[pa.RecordBatch]]:
        """Unpack bands of columns to disk one by one, where a row group has too many to hold open together."""
        with closing(Scratch()) as scratch, ExitStack() as stack:
            streams, claimed = [], 0
            stack.callback(lambda: self._budget.release_disk(claimed))
            for number, band in enumerate(bands):
                path = str(scratch.path / f"band-{number}")
                if (first := next(band, None)) is None:
                    return
                with (
                    Folder(scratch.path).explaining("write"),
                    pa.ipc.new_stream(path, first.schema) as writer,
                ):
                    for batch in chain([first], band):
                        claimed += batch.nbytes
                        self._budget.claim_disk(batch.nbytes, f"A row group of {self.name}")
                        writer.write_batch(batch)
                streams.append(pa.ipc.open_stream(stack.enter_context(pa.OSFile(path))))
            yield from zip(*streams, strict=True)


@contextmanager
def _open(file: DataFile, footer: Any = None) -> Iterator[Any]:
    try:
        with file.open() as content:
            yield parquet.ParquetFile(
                content,
                metadata=footer,
                buffer_size=BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",  # Nanoseconds wrap round before 1677 and after 2262.
            )
    except pa.ArrowException as error:
        raise InputError(f"{file.name} is damaged, or is not a Parquet file: {error}") from None


def _as_logged(file: DataFile, field: str, stored: dict[str, pa.Array], n_rows: int) -> pa.Array:
    """A field's cells in the type that a Delta Lake log gives it. The log also holds a partition's value."""
    dtype, cells = file.schema.field(field).type, stored.get(field)
    if cells is None or field in file.partitions:
        cells = pa.repeat(file.partitions.get(field, pa.scalar(None, dtype)), n_rows)
    return cells.cast(dtype, safe=False)


def _decoders(reader: Any, name: str, numbers: Collection[str]) -> dict[str, Decoder]:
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
