"""A frame that is given to a learning estimator with its targets beside it, encoded as a table is."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bigkrr.arrays import Vector
from bigkrr.data.dataset import Dataset
from bigkrr.data.encoding.encoding import Target
from bigkrr.data.encoding.table_encoding import TableEncoding
from bigkrr.data.passes import Passes
from bigkrr.data.tables.containers import is_dask_frame, is_frame
from bigkrr.data.tables.frames import ArrayTable, FrameTable
from bigkrr.data.tables.table import Batch, Table
from bigkrr.data.training.from_table import learn_table
from bigkrr.data.training.missing_codes import refuse_codes
from bigkrr.data.training.moments import Scaling
from bigkrr.data.training.sampling import Sampling
from bigkrr.data.training.scanning import Roles
from bigkrr.errors import InputError
from bigkrr.kernels.columns import columns_of
from bigkrr.routes.session import Session
from bigkrr.rows.sources import Rows
from bigkrr.selection.candidates import MOST_COLUMN_SCALES

BESIDE = "given beside the frame:"


def stand_in(X: Any) -> Any:
    """What to open a dataset with, for a frame that is not encoded yet. A Dask frame is computed with its targets."""
    return np.broadcast_to(0.0, (len(X), 1)) if is_frame(X) and not is_dask_frame(X) else X


def encode_frame(
    frame: Any,
    session: Session,
    dataset: Dataset,
    groups: Vector | None,
    kernels: list[Any],
    split: str,
    has_labels: bool,
) -> tuple[Rows, TableEncoding]:
    """The features of the rows that have weight, and their rich encoding. The dataset holds labels as numbers."""
    table = (
        ArrayTable(dataset.X, list(map(str, frame.columns))) if is_dask_frame(frame) else FrameTable(frame)
    )
    beside = {f"{BESIDE} y{index}": column for index, column in enumerate(dataset.read_targets().T)}
    wanted, (numbers, constants) = columns_of(kernels), _numbers_in(table)
    # A learnt scale undoes any unit. So the kernel sees numbers as it sees an array's, unless they share one scale.
    unscaled = table.columns.names if wanted.all_unscaled else numbers * (len(numbers) <= MOST_COLUMN_SCALES)
    roles = Roles(
        list(beside),
        labels=has_labels,
        drops_weightless=True,
        is_rich=True,
        kept=[*wanted.named, *constants],
        unscaled=[*wanted.unscaled, *unscaled],
    )
    if (weights := dataset.read_weights()) is not None:
        roles, beside[f"{BESIDE} weight"] = replace(roles, weight=f"{BESIDE} weight"), weights
    if groups is not None:
        roles, beside[f"{BESIDE} group"] = replace(roles, groups=f"{BESIDE} group"), groups
    sampling = Sampling(seed=session.seed, order=split, is_grouped=groups is not None)
    with _naming_the_job():
        data = learn_table(
            _Widened(table, beside),
            roles,
            Scaling(),
            sampling,
            Passes(session.runtime.budget, session.progress),
        )
    assert isinstance(data.encoding, TableEncoding)
    return data.train.X, replace(data.encoding, target=Target.unnamed(dataset.Y.shape[1]))


def refuse_missing_codes(dataset: Dataset, has_labels: bool) -> None:
    """Refuse a matrix or its targets if they hold a number such as -9999, as a frame would be."""
    with _naming_the_job():
        for rows in (dataset.X, dataset.Y)[: 2 - has_labels]:
            refuse_codes(rows, [rows], ())


@contextmanager
def _naming_the_job() -> Iterator[None]:
    """An estimator has no flags, so an error that names one says where it goes."""
    try:
        yield
    except InputError as error:
        if " --" not in str(error):
            raise
        raise type(error)(f"{error} bigkrr.AutoJob takes the same data, and such flags as keys.") from None


def group_codes(groups: Any, n_rows: int) -> Vector | None:
    if groups is None:
        return None
    groups = np.asarray(groups)
    if groups.shape not in ((n_rows,), (n_rows, 1)):
        raise InputError(
            f"groups must hold one value for each of {n_rows:,} rows, but its shape is {groups.shape}."
        )
    codes = pd.factorize(groups.ravel())[0]
    if codes.min() < 0:
        raise InputError(f"groups has no value at row {codes.argmin()}. Every row needs a group.")
    return codes


def _numbers_in(table: Table) -> tuple[list[str], list[str]]:
    """The columns of numbers; and if the table is a plain matrix, its constants, which keep their places in it."""
    with closing(table.batches(table.columns.names)) as batches:
        cells = next(batches).cells
    numbers = [
        name for name, one in cells.items() if pa.types.is_integer(one.type) or pa.types.is_floating(one.type)
    ]
    is_matrix = len(numbers) == len(cells) and not any(one.null_count for one in cells.values())
    return numbers, [name for name in numbers if is_matrix and len(cells[name].unique()) == 1]


class _Widened(Table):
    """A table with further columns, which are matched to its rows by position."""

    def __init__(self, table: Table, further: dict[str, Vector]) -> None:
        super().__init__(table.name, [*table.columns.names, *further])
        self._table, self._further, self.options = table, further, table.options

    def batches(self, names: Sequence[str], sections: range | None = None) -> Generator[Batch, None, None]:
        stop = 0
        with closing(self._table.batches([name for name in names if name not in self._further])) as batches:
            for batch in batches:
                span = slice(stop, stop := stop + batch.n_rows)
                further = {name: pa.array(self._further[name][span]) for name in self._further.keys() & names}
                yield replace(batch, cells=batch.cells | further)
