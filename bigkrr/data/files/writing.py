"""Write a stream of predictions as CSV, Parquet, .npy or zarr."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import PurePosixPath
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from bigkrr.arrays import spans
from bigkrr.data.staging import Stage
from bigkrr.errors import InputError, StorageError
from bigkrr.rows.sources import BLOCK_BYTES, MemoryRows, Rows
from bigkrr.runtime.budget import Budget
from bigkrr.storage.folder import Folder
from bigkrr.storage.marks import METADATA, read_mark
from bigkrr.storage.outputs import require_absent, require_creatable, require_own, whole_file, whole_node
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


def suffix_of(out: Folder) -> str:
    return PurePosixPath(out.name).suffix.lower()


def require_new(out: Folder, overwrite: bool) -> None:
    """Refuse, before any work, an output that exists or that could not be created."""
    if not overwrite:
        require_absent(out)
    require_creatable(out, is_file=suffix_of(out) in (*TABLE_SUFFIXES, ".npy", ".nc"))


def require_writable(out: Folder, overwrite: bool) -> None:
    """Refuse a place to which predictions cannot go."""
    if suffix_of(out) not in SUFFIXES:
        raise InputError(f"{out}: --out must end in one of {', '.join(SUFFIXES)}.")
    require_new(out, overwrite)
    if suffix_of(out) == ".zarr":
        require_own(out, holds_predictions)
    elif out.is_dir():
        raise InputError(f"{out} is a folder, so it is left as it is. Choose another path.")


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


def write_predictions(
    batches: Iterator[pa.Table], out: Folder, is_vector: bool, budget: Budget, overwrite: bool = True
) -> None:
    """Write all of at least one batch, which may have no rows, or nothing.

    In a text file, a later batch may be the bytes of `read_part`. In an array, the one column of a vector has no axis.
    """
    suffix = suffix_of(out)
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
                with pa.ipc.new_stream(
                    file, batch.schema
                ) as writer:  # One each, since their types may differ.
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
