"""Write a stream of predictions as CSV, Parquet, .npy or zarr, or as Hive's partitions: key=value/part-0.parquet."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import IO, Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from bigkrr.arrays import spans
from bigkrr.data.data_file import NULL_PARTITION
from bigkrr.data.staging import Stage
from bigkrr.errors import InputError, StorageError
from bigkrr.rows.sources import BLOCK_BYTES, MemoryRows, Rows
from bigkrr.runtime.budget import Budget
from bigkrr.storage.folder import PARTIAL_SUFFIX, Folder
from bigkrr.storage.marks import METADATA, read_mark
from bigkrr.storage.outputs import (
    require_absent,
    require_creatable,
    require_own,
    whole_file,
    whole_folder,
    whole_node,
)
from bigkrr.storage.zarr_arrays import create_array

MARK: dict[str, Any] = {"format": "predictions", "version": 1}
DELIMITERS = {".csv": ",", ".tsv": "\t"}
TABLE_SUFFIXES = (*DELIMITERS, ".parquet")
ARRAY_SUFFIXES = (".npy", ".zarr")
CUBE_SUFFIXES = (".nc", ".zarr")
SUFFIXES = (*TABLE_SUFFIXES, *ARRAY_SUFFIXES, ".nc")
CUBE_SOURCE = "bigkrr predictions"  # A cube's mark. NetCDF could not store a dictionary among its attributes.
TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())
FORMULA_START = r"^(\s*[=+\-@]|[\t\r])"
SIGNED_NUMBER = r"^\s*[+-][\d.,]*\d([eE][+-]?\d+)?\s*$"

SUCCESS, SIGNATURE = "_SUCCESS", b"bigkrr predictions\n"
OWN_NAME = re.compile(rf"[^=]+=.*|part-\d+\.parquet|{SUCCESS}|.*{PARTIAL_SUFFIX}")
MOST_PARTITIONS = 10_000
LONGEST_NAME = 255  # Of a folder, on most disks.
MEMORY_SHARE, MOST_HELD_BYTES = 0.1, 256_000_000  # Rows wait in memory, so that a partition gets few files.


def require_new(out: Folder, overwrite: bool) -> None:
    """Refuse, before any work, an output that exists or that could not be created."""
    if not overwrite:
        require_absent(out)
    require_creatable(out, is_file=out.suffix in (*TABLE_SUFFIXES, ".npy", ".nc"))


def require_writable(out: Folder, overwrite: bool) -> None:
    """Refuse a place to which predictions cannot go."""
    if out.suffix not in SUFFIXES:
        raise InputError(f"{out}: --out must end in one of {', '.join(SUFFIXES)}.")
    require_new(out, overwrite)
    if out.suffix == ".zarr":
        require_own(out, holds_predictions)
    elif out.is_dir():
        raise InputError(f"{out} is a folder, so it is left as it is. Choose another path.")


def require_partitionable(out: Folder, overwrite: bool) -> None:
    """Refuse, before any work, a place to which such a folder cannot go."""
    if out.suffix in SUFFIXES and out.suffix != ".parquet":
        raise InputError(f"--partition-by writes a folder of Parquet files, so --out cannot be {out}.")
    if not overwrite:
        require_absent(out)
    require_own(out, _holds_partitions)
    require_creatable(out, is_file=False)


def holds_predictions(store: Folder) -> bool:
    """Whether a zarr store is an array or a cube of predictions, to which nobody has added a variable."""
    if mark := read_mark(store):
        return mark.get("format") == MARK["format"]
    try:
        attributes = json.loads(store.read(METADATA) or b"")["attributes"]
        own = {METADATA, *attributes["variables"].split("/")}
    except (ValueError, KeyError, TypeError, AttributeError):
        return False
    return attributes.get("source") == CUBE_SOURCE and all(
        name in own or name[0] == "." for name in store.names()
    )


def _holds_partitions(folder: Folder) -> bool:
    return folder.read(SUCCESS) == SIGNATURE and all(map(OWN_NAME.fullmatch, folder.names()))


def write_predictions(
    batches: Iterator[pa.Table], out: Folder, is_vector: bool, budget: Budget, overwrite: bool = True
) -> None:
    """Write all of at least one batch, which may have no rows, or nothing.

    In a text file, a later batch may be the bytes of `read_part`. In an array, the one column of a vector has no axis.
    """
    suffix = out.suffix
    if suffix in ARRAY_SUFFIXES:
        rows = _gather(batches, is_vector, budget)  # An array's shape is written before its numbers.
    else:
        first = next(batches)
        batches = chain([first], batches)
    if suffix == ".zarr":
        with whole_node(out, MARK["format"], overwrite) as draft:
            _write_zarr(rows, draft)
        return
    with whole_file(out, overwrite) as draft, draft.create() as file:
        if suffix == ".npy":
            _write_npy(rows, file)
        elif suffix == ".parquet":
            with parquet.ParquetWriter(file, first.schema) as writer:
                for batch in batches:
                    writer.write_table(batch.cast(first.schema))
        else:
            names = as_inert_text(pa.array(first.column_names)).to_pylist()
            file.write(f"{DELIMITERS[suffix].join(map(_quoted_if_needed, names))}\n".encode())
            for batch in batches:
                file.write(batch if isinstance(batch, bytes) else _as_lines(batch, DELIMITERS[suffix]))


def write_part(batches: Iterable[pa.Table], part: Folder, suffix: str) -> int:
    """Write some rows of an output with this suffix, as its lines or as Arrow's streams, and return their bytes."""
    with part.explaining("write"), part.create() as file:
        for batch in batches:
            if suffix in DELIMITERS:
                file.write(_as_lines(batch, DELIMITERS[suffix]))
            else:
                # A stream for each, since their types may differ.
                with pa.ipc.new_stream(file, batch.schema) as writer:
                    writer.write_table(batch)
        return file.tell()


def read_part(part: Folder, size: int, suffix: str) -> Iterator[Any]:
    """The batches in a part that had this size when it was written. It is then removed."""
    filesystem, path = part.resolve()
    with part.explaining("read"), filesystem.open(path, "rb") as file:
        if suffix in DELIMITERS:
            yield from iter(partial(file.read, BLOCK_BYTES), b"")
        while suffix not in DELIMITERS and file.tell() < size:
            yield pa.ipc.open_stream(file).read_all()
        if file.tell() != size:
            raise StorageError(
                f"{part} has {file.tell():,} of the {size:,} bytes that were written. Run this again."
            )
    part.remove()


def as_inert_text(cells: pa.Array) -> pa.Array:
    """An apostrophe before each cell that a spreadsheet would run as a formula."""
    is_formula = pc.and_not(
        pc.match_substring_regex(cells, FORMULA_START), pc.match_substring_regex(cells, SIGNED_NUMBER)
    )
    return pc.if_else(is_formula, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)


def _as_lines(batch: pa.Table, delimiter: str) -> bytes:
    columns, text = [_as_csv_cells(cells) for cells in batch.columns], io.BytesIO()
    options = csv.WriteOptions(include_header=False, delimiter=delimiter)
    csv.write_csv(pa.table(columns, batch.column_names), text, options)
    is_gappy = len(columns) == 1 and columns[0].null_count  # Readers skip a blank line.
    return re.sub(rb"(?m)^\n", b'""\n', text.getvalue()) if is_gappy else text.getvalue()


def _as_csv_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Text is made inert under whichever of Arrow's types it comes."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    return as_inert_text(cells.cast(pa.string())) if cells.type in TEXT_TYPES else cells


def _quoted_if_needed(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""')) if set(name) & set('",;\t\r\n') else name


def _gather(batches: Iterator[pa.Table], is_vector: bool, budget: Budget) -> Rows:
    stage, n_rows = Stage(budget, "the predictions"), 0
    for order, batch in enumerate(batches):
        block = np.column_stack([cells.to_numpy() for cells in batch.columns]).astype(np.float64)
        block = block[:, 0] if is_vector else block
        n_rows += len(block)
        stage.put(order, block)
    rows = stage.finish() if n_rows else MemoryRows(block)
    rows.is_checked = True  # NaN is the prediction for a row of bare separators.
    return rows


def _shape(rows: Rows) -> tuple[int, ...]:
    return rows.shape[:1] if rows.is_vector else rows.shape


def _write_npy(rows: Rows, file: IO[bytes]) -> None:
    header = {"descr": rows.dtype.str, "fortran_order": False, "shape": _shape(rows)}
    np.lib.format.write_array_header_1_0(file, header)
    for span in rows.spans():
        file.write(rows.read(span).tobytes())


def _write_zarr(rows: Rows, draft: Folder) -> None:
    array = create_array(draft, _shape(rows), rows.dtype, mark=MARK)
    for span in spans(len(rows), array.chunks[0]):
        block = rows.read(span)
        array[span] = block[:, 0] if rows.is_vector else block


def write_partitions(
    batches: Iterator[pa.Table], keys: Sequence[str], out: Folder, budget: Budget, overwrite: bool
) -> None:
    """Write all of at least one batch, which may have no rows, or nothing. A partition keeps the order of its rows."""
    for key in keys:
        if key.startswith(("_", ".")):
            raise InputError(f'Readers skip a folder whose name starts as "{key}" does. Rename that column.')
    n_files = Counter[tuple[str, ...]]()
    with whole_folder(out, SUCCESS, _holds_partitions, overwrite) as draft:
        for table in _concatenated(batches, min(MEMORY_SHARE * budget.free_memory(), MOST_HELD_BYTES)):
            if len(keys) == table.num_columns:
                raise InputError("--partition-by would leave no column in the files. Add one with --keep.")
            for folders, rows in _partitions_of(table, keys):
                with draft.joined(*folders, f"part-{n_files[folders]:05}.parquet").create() as file:
                    parquet.write_table(rows, file)
                n_files[folders] += 1
                _require_few(len(n_files))
        (draft / SUCCESS).put(SIGNATURE)


def _concatenated(batches: Iterator[pa.Table], most_bytes: float) -> Iterator[pa.Table]:
    """Runs of batches, in the types of the first."""
    held = [first := next(batches)]
    size = first.nbytes
    for batch in filter(len, batches):
        if size >= most_bytes:
            yield pa.concat_tables(held)
            held, size = [], 0
        held.append(batch.cast(first.schema))
        size += batch.nbytes
    yield pa.concat_tables(held)


def _partitions_of(table: pa.Table, keys: Sequence[str]) -> Iterator[tuple[tuple[str, ...], pa.Table]]:
    """The folders and the rows of each partition. An empty table is one file, for readers to find its columns in."""
    if not len(table):
        yield (), table
    texts = {str(number): table[key].cast(pa.string()) for number, key in enumerate(keys)}
    numbered = pa.table(texts | {"row": np.arange(len(table))})
    groups = numbered.group_by(list(texts), use_threads=False).aggregate([("row", "list")])
    _require_few(len(groups))
    rest = table.drop_columns(keys).combine_chunks()
    for *values, rows in zip(*(groups[name] for name in (*texts, "row_list")), strict=True):
        folders = (_folder_name(key, value.as_py()) for key, value in zip(keys, values, strict=True))
        yield tuple(folders), rest.take(rows.values)


def _folder_name(key: str, value: str | None) -> str:
    """One name, whatever the text holds: all but letters, digits and -._~ is escaped."""
    if value == NULL_PARTITION:
        raise InputError(
            f'Column "{key}" holds {value}, which readers take for an empty cell. Change that text.'
        )
    text = NULL_PARTITION if value is None else quote(value, safe="")
    if text.upper() == "NULL":  # DuckDB would read no value.
        text = f"%{ord(text[0]):X}{text[1:]}"
    if len(name := f"{quote(key, safe='')}={text}") > LONGEST_NAME:
        raise InputError(
            f'Column "{key}" holds a text that is too long to name a folder: {str(value)[:40]!r}… '
            "Partition by another column."
        )
    return name


def _require_few(n_partitions: int) -> None:
    if n_partitions > MOST_PARTITIONS:
        raise InputError(
            f"--partition-by would make more than {MOST_PARTITIONS:,} folders. Choose a column of fewer values."
        )
