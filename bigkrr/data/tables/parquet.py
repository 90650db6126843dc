"""Parquet files, a batch of rows at a time."""

import re
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from bigkrr.data.data_file import DataFile
from bigkrr.data.tables import parquet_types as types
from bigkrr.data.tables.frames import batch_rows, row_place
from bigkrr.data.tables.header import Columns
from bigkrr.data.tables.limits import MAX_COLUMNS
from bigkrr.data.tables.partitioned import named_among
from bigkrr.data.tables.table import Batch, ReadOptions, Table, as_array, read_ahead
from bigkrr.errors import InputError
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.scratch import Scratch
from bigkrr.storage.folder import Folder

UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
BUFFER_BYTES = 65_536
OPEN_COLUMN_BYTES = 2_500_000  # A column that is being read holds its dictionary and a page.
MEMORY_SHARE = 0.2
MOST_VECTOR_SIZE = MAX_COLUMNS // 2


class ParquetTable(Table):
    """One or more Parquet files. As in a frame, pandas' index is no column, unless it is `wanted` by name."""

    def __init__(
        self, files: Sequence[DataFile], wanted: Collection[str], options: ReadOptions, budget: Budget
    ) -> None:
        self.options, self._files, self._budget = options, files, budget
        self._room = MEMORY_SHARE * budget.free_memory()
        for file in files:  # Dask and Spark write parts without rows, and some without columns.
            with _open(file) as reader:
                fields, index = _fields(reader)
                self._sizes = _vector_sizes(reader, wanted)
                if reader.metadata.num_rows:
                    break
        unused = [name for name in index if name not in named_among(index, wanted)]
        names = [name for field in fields if field not in unused for name in self._names_of(field)]
        super().__init__(file.name, ())
        self.columns = types.VectorColumns(names or list(wanted), self.name)
        self._known = Columns(fields, self.name)
        if unused:
            self.notes.append(f"Left out, as pandas' index: {', '.join(unused)}. --features can name it.")

    def batches(self, names: Sequence[str]) -> Generator[Batch, None, None]:
        return read_ahead(self._batches(names))

    def _names_of(self, field: str) -> list[str]:
        return [f"{field}[{i}]" for i in range(self._sizes[field])] if field in self._sizes else [field]

    def _batches(self, names: Sequence[str]) -> Generator[Batch, None, None]:
        elements = {name: (v, i) for v in self._sizes for i, name in enumerate(self._names_of(v))}
        sources = {name: elements.get(name, (name, None)) for name in names}
        vectors = {field: self._sizes[field] for field, place in sources.values() if place is not None}
        size = batch_rows(len(names) + sum(vectors.values()))
        for number, file in enumerate(self._files):
            with _open(file) as reader:
                if not reader.metadata.num_rows:
                    continue
                spelled = self._spelled(reader, file, {field: None for field, _ in sources.values()})
                decoders, start = types.decoders(reader, self.options.numbers), 0
                counted = types.range_index(reader.schema_arrow, reader.metadata.num_rows)
                fields = [field for field in dict.fromkeys(spelled.values()) if field not in counted]
                for stored, n_rows in self._read(reader, fields, size):
                    for field in counted.keys() & spelled.values():
                        stored[field] = pa.array(counted[field][start : start + n_rows], pa.int64())
                    place = partial(row_place, file.name, start)
                    cells = {
                        name: decoders.get(field, as_array)(stored[field]) for name, field in spelled.items()
                    }
                    for field, length in vectors.items():
                        cells[field] = _elements(cells[field], field, length, place)
                    chosen = {
                        name: cells[field] if at is None else pa.array(cells[field][at], from_pandas=True)
                        for name, (field, at) in sources.items()
                    }
                    start += n_rows
                    yield Batch(
                        chosen, n_rows, place, (number + start / reader.metadata.num_rows) / len(self._files)
                    )

    def _spelled(self, reader: Any, file: DataFile, names: Collection[str]) -> dict[str, str]:
        """Each of these columns as this file names it."""
        fields, index = _fields(reader)
        self._known.warn_of_others((field for field in fields if field not in index), file.name)
        columns = Columns(fields, file.name)
        return {name: fields[columns.positions[columns.find(name)]] for name in names}

    def _read(self, reader: Any, fields: list[str], size: int) -> Iterator[tuple[dict[str, pa.Array], int]]:
        metadata = reader.metadata
        for group in range(metadata.num_row_groups):
            read = partial(reader.iter_batches, size, [group], use_threads=False)
            column_bytes = min(
                2 * metadata.row_group(group).total_byte_size / metadata.num_columns, OPEN_COLUMN_BYTES
            )
            at_once = max(int(self._room / (column_bytes + BUFFER_BYTES)), 1)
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
        scratch = Scratch()
        with ExitStack() as stack:
            stack.callback(scratch.close)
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
def _open(file: DataFile) -> Iterator[Any]:
    try:
        with file.open() as (content, _):
            yield parquet.ParquetFile(
                content,
                buffer_size=BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",  # Nanoseconds wrap round before 1677 and after 2262.
            )
    except pa.ArrowException as error:
        raise InputError(f"{file.name} is damaged, or is not a Parquet file: {error}") from None


def _fields(reader: Any) -> tuple[list[str], list[str]]:
    """The file's named columns, and those of them that are pandas' index."""
    schema = reader.schema_arrow
    fields = [name for name in schema.names if not UNNAMED_INDEX.fullmatch(name)]
    index = [name for name in (schema.pandas_metadata or {}).get("index_columns", ()) if name in fields]
    counted = types.range_index(schema, reader.metadata.num_rows)
    return [*fields, *counted], [*index, *counted]


def _vector_sizes(reader: Any, wanted: Collection[str]) -> dict[str, int]:
    """The length of each column's first vector; without any, as many as a model asks for."""
    sizes = {}
    for name in (field.name for field in reader.schema_arrow if types.is_vector(field.type)):
        found = (
            types.vector_sizes(batch[name]).drop_null() for batch in reader.iter_batches(64, columns=[name])
        )
        size = next(
            (each[0].as_py() for each in found if len(each)), sum(w.startswith(f"{name}[") for w in wanted)
        )
        if 0 < size <= MOST_VECTOR_SIZE:  # Any other is left out, as a column of lists is.
            sizes[name] = size
    return sizes


def _elements(cells: pa.Array, name: str, size: int, place: Callable[[int], str]) -> Any:
    row = (
        pc.index(pc.equal(types.vector_sizes(cells), size), False).as_py()
        if types.is_vector(cells.type)
        else 0
    )
    if row >= 0:
        raise InputError(
            f'{place(row)}: column "{name}" does not hold a vector of {size:,}, as its first row does.'
        )
    return types.vector_elements(cells, size)
