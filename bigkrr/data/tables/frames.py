"""Tables that are already in this process or on a cluster: pandas, Arrow and Dask frames, and arrays."""

import pickle
import re
import shlex
import weakref
from collections.abc import Collection, Generator, Iterator, Sequence
from datetime import date
from functools import cached_property, partial
from operator import length_hint
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bigkrr.arrays import dense, spans
from bigkrr.data.tables.containers import HOLDER, as_columns, is_dask_frame, is_lazy_polars, is_records
from bigkrr.data.tables.header import keys_of, name_key
from bigkrr.data.tables.nested import UnnestedTable, is_nested
from bigkrr.data.tables.spelling import NO_VALUE
from bigkrr.data.tables.table import Batch, ReadOptions, Table, as_array, batch_rows, range_index, row_place
from bigkrr.errors import InputError
from bigkrr.progress import Progress
from bigkrr.rows.sources import Rows
from bigkrr.storage.folder import Folder

if TYPE_CHECKING:
    from bigkrr.runtime.budget import Budget

MIXED_DATES = ("date", "mixed")  # Arrow would give all the first one's type, and so cut times to their days.
LIST_AS_TEXT = re.compile(r"\[[-+\de\s,]*\.[-+\d.e\s,]*\]")


class FrameTable(UnnestedTable):
    """Anything that `is_frame`. pandas' index is no column, unless it is `wanted` by its name."""

    def __init__(
        self,
        frame: Any,
        wanted: Collection[str] = (),
        options: ReadOptions | None = None,
        client: Any = None,
        budget: "Budget | None" = None,
    ) -> None:
        super().__init__(_StoredFrame(frame, wanted, options or ReadOptions(), client, budget), wanted)
        self._named = keys_of(wanted)

    def batches(self, names: Sequence[str], sections: range | None = None) -> Generator[Batch, None, None]:
        for batch in super().batches(names):
            for name, cells in batch.cells.items():
                is_text = pa.types.is_string(cells.type) and name_key(name) not in self._named
                if is_text and LIST_AS_TEXT.fullmatch(cells[0].as_py() or ""):
                    raise InputError(
                        f'{batch.place(0)}: column "{name}" holds lists of numbers as text, or among other values. '
                        f"Make each cell a list, or leave the column out with --drop {shlex.quote(name)}. Dask turns "
                        'lists into text unless its setting "dataframe.convert-string" is off.'
                    )
            yield batch


class _StoredFrame(Table):
    """A frame with its lists and structs still whole."""

    def __init__(
        self, frame: Any, wanted: Collection[str], options: ReadOptions, client: Any, budget: "Budget | None"
    ) -> None:
        frame = _with_wanted_index(as_frame(frame), wanted)
        if not is_dask_frame(frame) and frame.shape == (0, 0):  # As one made from no records is.
            frame = pd.DataFrame(columns=list(wanted))
        self._is_arrow = isinstance(frame, pa.Table | pa.RecordBatch)
        super().__init__(HOLDER, frame.schema.names if self._is_arrow else list(map(str, frame.columns)))
        self.options, self._frame, self._client, self._budget = options, frame, client, budget
        self.columns.nested = [self.columns.names[position] for position in _nested_positions(frame)]

    def batches(self, names: Sequence[str], sections: range | None = None) -> Generator[Batch, None, None]:
        positions = {name: self.columns.positions[self.columns.find(name)] for name in names}
        start = 0
        for part in self._parts():
            lists = (
                () if self._is_arrow else (p for name, p in positions.items() if name in self.columns.nested)
            )
            n_elements = sum(length_hint(_first_cell(part.iloc[:, position])) for position in lists)
            for span in spans(len(part), batch_rows(len(names) + n_elements)):
                rows = part[span] if self._is_arrow else part.iloc[span]
                cells = {
                    name: as_array(
                        rows.column(position) if self._is_arrow else _cells(rows.iloc[:, position])
                    )
                    for name, position in positions.items()
                }
                yield Batch(cells, len(rows), partial(row_place, self.name, start))
                start += len(rows)

    def _parts(self) -> Iterator[Any]:
        if not is_dask_frame(self._frame):
            yield self._frame
        elif self._client is not None:
            from bigkrr.runtime.cluster.connection import Connection

            connection = Connection(self._client, Progress())
            for future in self._futures:
                yield from connection.wait([self._client.gather(future, asynchronous=True)], needed=None)
        else:
            folder = self._spilled.path
            yield from (
                pd.read_pickle(folder / str(number)) for number in range(len(list(folder.glob("[0-9]*"))))
            )

    def _partitions(self) -> Sequence[Any]:
        from bigkrr.data.dask_input import checked_partitions

        return checked_partitions(self._frame)

    @cached_property
    def _futures(self) -> list[Any]:
        return self._client.compute(self._partitions())

    @cached_property
    def _spilled(self) -> Any:
        """All partitions, computed together and once: one by one, each would repeat any shuffle."""
        import dask

        from bigkrr.runtime.scratch import Scratch

        scratch = Scratch()

        def spill(part: Any, number: int) -> None:
            content = pickle.dumps(part, pickle.HIGHEST_PROTOCOL)
            if self._budget is not None:
                weakref.finalize(scratch, self._budget.release_disk, len(content))
                self._budget.claim_disk(len(content), "The Dask frame")
            (scratch.path / str(number)).write_bytes(content)

        parts = enumerate(self._partitions())
        writes = [dask.delayed(spill, pure=False)(part, number) for number, part in parts]
        with Folder(scratch.path).explaining("write"):
            dask.compute(*writes, scheduler="threads")
        return scratch


class ArrayTable(Table):
    """A matrix whose columns are column0, column1, … or have the names given."""

    def __init__(self, rows: Rows, names: Sequence[str] | None = None) -> None:
        super().__init__(rows.name, names or [""] * rows.shape[1])
        self._rows = rows

    def batches(self, names: Sequence[str], sections: range | None = None) -> Generator[Batch, None, None]:
        for span in spans(len(self._rows), batch_rows(self._rows.shape[1])):
            block = dense(self._rows.read(span))
            cells = {name: pa.array(block[:, self.columns.positions[name]]) for name in names}
            yield Batch(
                cells, len(block), partial(row_place, self.name, span.start), span.stop / len(self._rows)
            )


def as_frame(data: Any) -> Any:
    """A pandas, Dask or Arrow frame. A stream is read to its end, since it may not be read twice."""
    if isinstance(data, pd.DataFrame | pa.Table | pa.RecordBatch) or is_dask_frame(data):
        return data
    data = data.collect() if is_lazy_polars(data) else data
    try:
        return pd.DataFrame(as_columns(data)) if is_records(data) else pa.table(data)
    except (ValueError, TypeError) as error:
        raise InputError(f"The {type(data).__name__} cannot be read as a table: {error}") from None


def _with_wanted_index(frame: Any, wanted: Collection[str]) -> Any:
    keys = keys_of(wanted)
    if isinstance(frame, pa.Table | pa.RecordBatch):
        index = (frame.schema.pandas_metadata or {}).get("index_columns", ())
        for name, rows in range_index(frame.schema, len(frame)).items():
            if name_key(name) in keys:
                frame = frame.append_column(name, pa.array(rows, pa.int64()))
        names = enumerate(frame.schema.names)
        return frame.select([i for i, name in names if name not in index or name_key(name) in keys])
    index = (frame._meta if is_dask_frame(frame) else frame).index.names
    levels = [name for name in index if name is not None and name_key(str(name)) in keys]
    held = {name_key(str(name)) for name in frame.columns} if levels else ()
    if not (levels := [name for name in levels if name_key(str(name)) not in held]):
        return frame
    return (
        frame.map_partitions(pd.DataFrame.reset_index, levels)
        if is_dask_frame(frame)
        else frame.reset_index(levels)
    )


def _nested_positions(frame: Any) -> list[int]:
    """The positions of columns that may hold lists or structs. A Dask frame does not say what its objects are."""
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return [position for position, dtype in enumerate(frame.schema.types) if is_nested(dtype)]
    return [
        position
        for position, dtype in enumerate(frame.dtypes)
        if isinstance(dtype, pd.IntervalDtype)
        or (isinstance(dtype, pd.ArrowDtype) and is_nested(dtype.pyarrow_dtype))
        or (
            isinstance(dtype, np.dtypes.ObjectDType)
            and (is_dask_frame(frame) or pd.api.types.is_list_like(_first_cell(frame.iloc[:, position])))
        )
    ]


def _first_cell(series: pd.Series) -> Any:
    """The first cell that is not empty."""
    return next((cell for cell in series if pd.isna(cell) is not True), None)


def _cells(series: pd.Series) -> Any:
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    if isinstance(series.dtype, pd.PeriodDtype):
        series = series.dt.to_timestamp()
    if isinstance(series.dtype, pd.CategoricalDtype) and isinstance(
        series.dtype.categories, pd.IntervalIndex
    ):
        series = series.cat.rename_categories(str)  # The bins of pandas.cut are levels.
    if series.dtype == object and pd.api.types.infer_dtype(series) in MIXED_DATES:
        series = series.map(
            lambda cell: str(cell) if isinstance(cell, date | np.datetime64) else cell, "ignore"
        )
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # Objects of mixed types are read as a file's cells would be.
        if any(isinstance(cell, np.ndarray) for cell in series):  # Arrow takes only vectors, all of one type.
            return _cells(series.map(lambda cell: cell.tolist() if isinstance(cell, np.ndarray) else cell))
        texts = series[is_text := series.map(lambda cell: isinstance(cell, str))].astype("string").str.strip()
        if texts.str.lower().isin(NO_VALUE).all() and len(texts):
            return _cells(series.mask(is_text, None))
        cells = series.astype("string")
        # As text, the float 1.375 might be thousands.
        if len(texts) and texts.str.fullmatch(r"[-+\d.,e]*").all():
            is_float = series.map(lambda cell: isinstance(cell, float))
            cells = cells.mask(is_float, cells.str.replace(r"(\.\d{3})$", r"\g<1>0", regex=True))
        return pa.array(cells, from_pandas=True)
