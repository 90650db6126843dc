"""The columns that `predict --keep` copies from its input, as text or in their own types."""

import json
import re
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from bigkrr.data.data_file import DataFile
from bigkrr.data.tables.column_reader import as_text
from bigkrr.data.tables.parquet import as_periods, period_frequency
from bigkrr.data.tables.table import Batch, as_array, range_index
from bigkrr.errors import InputError


class KeptColumns:
    """The columns that `--keep` copies: as text, or with the types that they have in the `typed` files.

    Those of a cube keep their types. A text file that is written holds only numbers and text.
    """

    def __init__(
        self, names: Sequence[str], typed: Sequence[DataFile], writes_text: bool, is_cube: bool = False
    ) -> None:
        self.names, self._is_cube = names, is_cube
        self._writes_text = writes_text
        files = [file for file in typed if names and file.kind == "parquet"]
        self._stored, schema = _first_cells(files, names)
        self._periods = {field.name.strip(): period_frequency(field) for field in schema}
        pandas = schema.pandas_metadata or {}
        described = {str(one.get("field_name")).strip(): one for one in pandas.get("columns", ())}
        # Only from this does pandas know a column to be, say, Int64 and not float64.
        columns = [described[n] | {"name": n, "field_name": n} for n in self._stored if n in described]
        self.metadata = {"pandas": json.dumps({"index_columns": [], "columns": columns})} if columns else None
        self._types: dict[str, pa.DataType] = {}
        for name in names:
            if name not in self._stored and _is_integer_partition(name, files, described.get(name, {})):
                self._stored[name], self._types[name] = pa.nulls(0, pa.int64()), pa.int64()

    def of(self, batch: Batch | None) -> list[pa.Array]:
        """The kept columns of a batch; without one, columns of no rows."""
        if batch is None:
            stored = (self._stored.get(name, pa.array([], pa.string())) for name in self.names)
            empty = (as_array(getattr(cells, "storage", cells)[:0]) for cells in stored)
            return list(map(self._copy, self.names, empty))
        try:
            return [self._copy(name, batch.cells[name]) for name in self.names]
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise InputError(
                f"{batch.place(0)}: a --keep column has another type than in the first file: {error}\n"
                "Leave out --keep-types to copy it as text."
            ) from None

    def _copy(self, name: str, cells: pa.Array) -> pa.Array:
        stored, dtype = self._stored.get(name), self._types.setdefault(name, cells.type)
        is_number = pa.types.is_integer(dtype) or pa.types.is_floating(dtype) or pa.types.is_decimal(dtype)
        if self._is_cube and (is_number or not self._writes_text):
            return cells
        if stored is None or pa.types.is_null(dtype) or (self._writes_text and not is_number):
            return as_text(cells)
        cells = cells.cast(dtype)
        if not self._writes_text and (frequency := self._periods.get(name)):
            return as_periods(frequency, cells)
        if self._writes_text or as_array(stored).type != dtype:
            return cells
        if not pa.types.is_dictionary(stored.type):
            return cells.cast(stored.type)
        # In their order.
        levels = pa.concat_arrays([as_array(stored.dictionary), cells.drop_null()]).unique()
        return pa.DictionaryArray.from_arrays(pc.index_in(cells, levels), levels).cast(stored.type)


def _first_cells(files: Sequence[DataFile], names: Sequence[str]) -> tuple[dict[str, pa.Array], pa.Schema]:
    """The first row of these columns as Parquet stores them, or no row if there is none; and its file's schema."""
    cells: dict[str, pa.Array] = {}
    schema = pa.schema([])
    if files and (logged := files[0].schema):
        return {f.name.strip(): pa.nulls(0, f.type) for f in logged if f.name.strip() in names}, logged
    for file in files:
        with file.open() as content:
            reader = parquet.ParquetFile(content)
            schema = reader.schema_arrow if len(reader.schema_arrow) else schema
            fields = [field for field in reader.schema_arrow if field.name.strip() in names]
            row = next(reader.iter_batches(1, columns=[field.name for field in fields]), None)
            counted = range_index(schema, reader.metadata.num_rows)
        cells |= {name.strip(): pa.nulls(0, pa.int64()) for name in counted if name.strip() in names}
        cells |= {f.name.strip(): pa.nulls(0, f.type) if row is None else row[f.name] for f in fields}
        if row is not None:
            break
    return cells, schema


def _is_integer_partition(name: str, files: Sequence[DataFile], described: dict[str, Any]) -> bool:
    """Whether a partition column holds integers: its folders spell them, and no schema calls it text."""
    values = [value for file in files if (value := file.all_partitions.get(name)) is not None]
    if described.get("pandas_type") in ("unicode", "object"):
        return False
    return bool(values) and all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", str(value)) for value in values)
