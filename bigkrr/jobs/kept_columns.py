"""The columns that `predict --keep` copies beside the predictions: as text, or with the types that they had."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from bigkrr.data.data_file import DataFile
from bigkrr.data.tables.cells import as_text
from bigkrr.data.tables.table import Batch, as_array
from bigkrr.errors import InputError


class KeptColumns:
    """`typed` are the files whose types are kept. A text file that is written holds only numbers and text."""

    def __init__(self, names: Sequence[str], typed: Sequence[DataFile], writes_text: bool) -> None:
        self.names = names
        self._writes_text = writes_text
        self._stored = _first_cells(typed, names) if names else {}
        self._types: dict[str, pa.DataType] = {}

    def of(self, batch: Batch | None) -> list[pa.Array]:
        """Without a batch, columns of no rows."""
        if batch is None:
            stored = (self._stored.get(name, pa.array([], pa.string())) for name in self.names)
            return [
                self._copy(name, as_array(cells[:0])) for name, cells in zip(self.names, stored, strict=True)
            ]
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
        if stored is None or pa.types.is_null(dtype) or (self._writes_text and not is_number):
            return as_text(cells)
        cells = cells.cast(dtype)
        if self._writes_text or as_array(stored).type != dtype:  # A period has been read as its start.
            return cells
        if not pa.types.is_dictionary(stored.type):
            return cells.cast(stored.type)
        # In their order.
        levels = pa.concat_arrays([as_array(stored.dictionary), cells.drop_null()]).unique()
        return pa.DictionaryArray.from_arrays(pc.index_in(cells, levels), levels).cast(stored.type)


def _first_cells(files: Sequence[DataFile], names: Sequence[str]) -> dict[str, pa.Array]:
    """The first row of these columns as Parquet stores them, or no row if there is none."""
    cells: dict[str, pa.Array] = {}
    for file in (file for file in files if file.kind == "parquet"):
        with file.open() as (content, _):
            reader = parquet.ParquetFile(content)
            fields = [field for field in reader.schema_arrow if field.name.strip() in names]
            row = next(reader.iter_batches(1, columns=[field.name for field in fields]), None)
        cells |= {f.name.strip(): pa.nulls(0, f.type) if row is None else row[f.name] for f in fields}
        if row is not None:
            break
    return cells
