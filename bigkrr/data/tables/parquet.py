"""Parquet files, a batch of rows at a time."""

import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import parquet

from bigkrr.data.files.finding import DataFile
from bigkrr.data.tables.frames import batch_rows, row_place
from bigkrr.data.tables.table import Batch, Columns, ReadOptions, Table, as_array, read_ahead
from bigkrr.errors import InputError
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.scratch import Scratch
from bigkrr.storage.folder import Folder

UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
BUFFER_BYTES = 65_536
OPEN_COLUMN_BYTES = 2_500_000  # A column that is being read holds its dictionary and a page.
MEMORY_SHARE = 0.2


class ParquetTable(Table):
    """One or more Parquet files. Folders named key=value add a column, as in Hive, Spark and Dask."""

    def __init__(self, files: Sequence[DataFile], options: ReadOptions, budget: Budget) -> None:
        self.options = options
        self._files = files
        self._room = MEMORY_SHARE * budget.free_memory()
        with _open(files[0]) as reader:
            super().__init__(files[0].name, _names(reader, files[0]))

    def batches(self, names: Sequence[str]) -> Generator[Batch, None, None]:
        return read_ahead(self._batches(names))

    def _batches(self, names: Sequence[str]) -> Generator[Batch, None, None]:
        for number, file in enumerate(self._files):
            with _open(file) as reader:
                held = _names(reader, file)
                columns = Columns(held, file.name)
                spelled = {name: held[columns.positions[columns.find(name)]] for name in names}
                fields = set(reader.schema_arrow.names)
                stored = [field for field in spelled.values() if field in fields]
                folders, start = _partitions(file), 0
                for cells, n_rows in self._read(reader, stored):
                    for key in folders.keys() - fields:
                        cells[key] = pa.repeat(pa.scalar(folders[key], pa.string()), n_rows)
                    fraction = (number + (start + n_rows) / reader.metadata.num_rows) / len(self._files)
                    chosen = {name: as_array(cells[field]) for name, field in spelled.items()}
                    yield Batch(chosen, n_rows, partial(row_place, file.name, start), fraction)
                    start += n_rows

    def _read(self, reader: Any, fields: list[str]) -> Iterator[tuple[dict[str, pa.Array], int]]:
        metadata = reader.metadata
        size = batch_rows(len(fields))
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
                bands = _side_by_side(read(columns=fields[start : start + at_once]) for start in starts)
            for parts in bands:
                if parts[0].num_rows:
                    cells = {
                        k: v for part in parts for k, v in zip(part.schema.names, part.columns, strict=True)
                    }
                    yield cells, parts[0].num_rows


def _side_by_side(bands: Iterator[Iterator[pa.RecordBatch]]) -> Iterator[Sequence[pa.RecordBatch]]:
    """Unpack bands of columns to disk one by one, where a row group has too many to hold open together."""
    scratch = Scratch()
    with ExitStack() as stack:
        stack.callback(scratch.close)
        streams = []
        for number, band in enumerate(bands):
            path = str(scratch.path / f"band-{number}")
            if (first := next(band, None)) is None:
                return
            with Folder(scratch.path).explaining("write"), pa.ipc.new_stream(path, first.schema) as writer:
                writer.write_batch(first)
                for batch in band:
                    writer.write_batch(batch)
            streams.append(pa.ipc.open_stream(stack.enter_context(pa.OSFile(path))))
        yield from zip(*streams, strict=True)


@contextmanager
def _open(file: DataFile) -> Iterator[Any]:
    try:
        with file.open() as (content, _):
            yield parquet.ParquetFile(
                content, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
    except pa.ArrowException as error:
        raise InputError(f"{file.name} is damaged, or is not a Parquet file: {error}") from None


def _names(reader: Any, file: DataFile) -> list[str]:
    stored = [name for name in reader.schema_arrow.names if not UNNAMED_INDEX.fullmatch(name)]
    return stored + [key for key in _partitions(file) if key not in stored]


def _partitions(file: DataFile) -> dict[str, str | None]:
    """The key=value folders between the place that the user named and the file."""
    named = set(file.place.location.split("/"))
    folders = [folder for folder in file.path.split("/")[:-1] if "=" in folder and folder not in named]
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}
