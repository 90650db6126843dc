"""Write a saved model's predictions: as rows beside the `--keep` columns, or on a cube's grid.

The pieces of a large table are predicted side by side. Each task writes a part, and the driver joins those.
"""

import re
import uuid
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from bigkrr.arrays import Indices, Matrix
from bigkrr.data.data_file import DataFile
from bigkrr.data.encoding.drift import DriftCheck
from bigkrr.data.files.array_files import ArraySource
from bigkrr.data.files.finding import find_files
from bigkrr.data.files.opening import JoinedTable, require_cube_libraries
from bigkrr.data.files.writing import (
    ARRAY_SUFFIXES,
    CUBE_SUFFIXES,
    DELIMITERS,
    read_part,
    require_partitionable,
    require_writable,
    write_part,
    write_partitions,
    write_predictions,
)
from bigkrr.data.tables.header import Columns
from bigkrr.data.tables.spelling import Spelling
from bigkrr.data.tables.table import Batch, Table
from bigkrr.errors import BigKRRError, InputError
from bigkrr.jobs.applied_model import AppliedModel, open_model, row_positions
from bigkrr.jobs.inputs import locations_of
from bigkrr.jobs.kept_columns import KeptColumns
from bigkrr.jobs.options import JobSettings
from bigkrr.runtime.mapping import Tasks
from bigkrr.runtime.scratch import Scratch
from bigkrr.runtime.worker_cache import WorkerCache
from bigkrr.storage.folder import Folder, Location
from bigkrr.storage.outputs import parts_beside

NONCE = "nonce"


def predict_to_file(
    model: Location,
    data: Any,
    keep: Sequence[str],
    settings: JobSettings,
    extra: str | None = None,
    keep_types: bool = False,
    level: float | None = None,
    partition_by: Sequence[str] = (),
) -> dict[str, Any]:
    """Write one prediction for each row to the settings' `out`, and return the counts of rows and odd cells.

    `extra` adds columns: "std", "scaled_std" or "proba". A `level` adds those of an interval.
    With `partition_by`, `out` is a folder of Parquet files. A cube's predictions may be written as a cube.
    """
    out = Folder(settings["out"], settings["storage_options"])
    (require_partitionable if partition_by else require_writable)(out, settings["overwrite"])
    with open_model(model, settings) as applied:
        if extra is not None:
            applied.add_columns(extra)
        if level is not None:
            applied.add_intervals(level)
        applied.fills_gaps = True
        keep = [*keep, *(key for key in partition_by if key not in _names_of(applied))]
        source = applied.open(data, keep)
        if isinstance(source, Table) and source.coordinates is not None and out.suffix in CUBE_SUFFIXES:
            _write_on_grid(applied, source, keep, out, extra == "scaled_std")
        else:
            locations = locations_of(data) if keep_types else None
            typed = find_files(locations, settings["storage_options"]) if locations else []
            kept = _kept_columns(applied, source, keep, typed, out, bool(partition_by))
            keys = Columns([*kept.names, *_names_of(applied)], "The output").find_all(partition_by)
            _write_rows(applied, source, kept, keys, out)
        return {"n_samples": applied.n_rows, **applied.drift.counts()}


def _write_on_grid(
    applied: AppliedModel, cube: Any, keep: Sequence[str], out: Folder, has_scaled_std: bool
) -> None:
    """Write the predictions as the variables of a cube, with their units, and with labels of text as CF's flags."""
    require_cube_libraries(f"{out} is a cube", is_netcdf=out.suffix == ".nc")
    from bigkrr.data.files.cube_writing import write_cube

    if isinstance(cube, JoinedTable):
        raise InputError(
            f"{out} can hold the grid of one cube. Predict the files one by one, or write a table."
        )
    target, names, inputs = applied.target, _names_of(applied), applied.inputs
    cube.require_on_grid(kept := cube.columns.find_all(keep))
    attributes: dict[str, dict[str, Any]] = {name: {} for name in names}
    for name in () if target.labels else target.names:
        units = cube.options.at_fit.get("units", {}).get(name) or cube.reading["units"].get(name)
        for end in ("pred", "low", "high", *["std"] * has_scaled_std):
            if units and f"{name}_{end}" in attributes:
                attributes[f"{name}_{end}"]["units"] = units
    is_text = target.decode(np.zeros(1)).dtype.kind == "U"
    if is_text and target.labels:
        attributes[names[0]]["flag_values"] = np.arange(len(target.labels), dtype=float)
        attributes[names[0]]["flag_meanings"] = " ".join(re.sub(r"\s", "_", label) for label in target.labels)

    def blocks(predictions: Iterator[tuple[Matrix, Any]]) -> Iterator[tuple[Indices, Matrix]]:
        for predicted, batch in predictions:
            values = np.array(predicted, np.float64).reshape(len(predicted), -1)
            if not is_text:
                values[:, 0] = target.decode(values[:, 0])
            yield batch.positions, values

    write_cube(
        blocks(applied.predict(cube)),
        cube,
        attributes,
        kept,
        out,
        inputs.budget,
        inputs.settings["overwrite"],
    )


def _kept_columns(
    applied: AppliedModel,
    source: Table | ArraySource,
    keep: Sequence[str],
    typed: Sequence[DataFile],
    out: Folder,
    is_partitioned: bool,
) -> KeptColumns:
    """The columns to copy, if `out` can hold them. A cube's rows would be lost without their coordinates."""
    suffix, coordinates = out.suffix, getattr(source, "coordinates", None)
    if suffix == ".nc":
        raise InputError(f"{source.name} is no cube, so it has no grid for {out}. Write .csv or .parquet.")
    if suffix in ARRAY_SUFFIXES and coordinates is not None:
        raise InputError(
            f"{source.name} is a cube, whose grid {out} would lose. Write .nc, .zarr or a table."
        )
    if suffix in ARRAY_SUFFIXES and (keep or applied.target.decode(np.zeros(1)).dtype.kind == "U"):
        raise InputError(f"{out} can hold numbers, but not labels or --keep columns. Write .csv or .parquet.")
    if keep and not isinstance(source, Table):
        flag = "--partition-by takes" if is_partitioned else "--keep copies"
        raise InputError(f"{flag} columns of a table, but {source.name} is an array.")
    names = []
    if isinstance(source, Table):
        names = source.columns.find_all([*(coordinates or ()), *keep], splits=False)
    if doubled := set(_names_of(applied)) & set(names):
        raise InputError(f'"{doubled.pop()}" is the name of the predictions, so --keep cannot copy it.')
    return KeptColumns(names, typed, suffix != ".parquet" and not is_partitioned, coordinates is not None)


def _write_rows(
    applied: AppliedModel,
    source: Table | ArraySource,
    kept: KeptColumns,
    keys: Sequence[str],
    out: Folder,
) -> None:
    """Write a table or an array; with `keys`, a folder that is partitioned by those columns."""
    budget, overwrite = applied.inputs.budget, applied.inputs.settings["overwrite"]

    def write(tables: Generator[Any, None, None]) -> None:
        with closing(tables):
            if keys:
                write_partitions(tables, keys, out, budget, overwrite)
            else:
                write_predictions(tables, out, applied.is_vector, budget, overwrite)

    if not (isinstance(source, Table) and _written_in_parts(applied, source, kept, out, write)):
        write(_prediction_tables(applied, source, kept))


class _Part(NamedTuple):
    """The predictions that a task has written for one piece of a table, and what it found in the cells."""

    file: Folder
    size: int  # In bytes.
    n_rows: int
    drift: DriftCheck
    spellings: list[Spelling]


class _InDoubt(BigKRRError):
    """A piece has failed, or has read a column unlike the others. The rows above it may settle that."""


def _written_in_parts(
    applied: AppliedModel, table: Table, kept: KeptColumns, out: Folder, write: Callable[[Any], None]
) -> bool:
    """Whether a task for each piece of the table has predicted it, and `write` has joined their parts.

    If not, nothing is written, and the driver has to read the table in one pass.
    """
    if (light := applied.for_tasks(len(pieces := table.pieces()))) is None:
        return False
    if kept.names:
        with closing(table.batches(kept.names, range(pieces[-1].stop))) as batches:
            kept.of(next(batches, None))  # The first rows settle the types.
    passes, suffix, parts = applied.inputs.passes, out.suffix, list[_Part]()
    empty = _table_of(applied, kept, None, None)

    def joined(found: Iterator[_Part | None]) -> Generator[Any, None, None]:
        if suffix in DELIMITERS:
            yield empty  # For the header.
        spellings: list[Any] = []
        for part in found:
            if part is None:
                raise _InDoubt
            spellings = list(map(Spelling.joined, spellings or part.spellings, part.spellings))
            if None in spellings:
                raise _InDoubt
            parts.append(part)
            yield from read_part(part.file, part.size, suffix)
        if not any(part.n_rows for part in parts):
            yield empty

    with passes.reporting_to(applied.inputs.progress), ExitStack() as stack:
        if passes.has_cluster or out.is_local:
            folder = stack.enter_context(parts_beside(out))
        else:
            folder = Folder(stack.enter_context(closing(Scratch())).path)
        folder.write(NONCE, uuid.uuid4().bytes)
        task = partial(_predict_piece, light, table, kept, pieces, folder, suffix)
        tasks = Tasks(task, partial(_stamp, table, folder))
        if passes.has_cluster and not passes.workers_read(table, tasks):
            return False  # The workers then still do the sums.
        found = passes.map_pieces(passes.has_cluster, "predicting", table, tasks, len(pieces), in_order=True)
        stack.callback(found.close)
        try:
            write(joined(found))
        except _InDoubt:
            return False
    for part in parts:
        applied.n_rows += part.n_rows
        applied.drift.merge(part.drift)
    applied.drift.warn()
    return True


def _stamp(table: Table, folder: Folder) -> Hashable | None:
    """What a worker must find alike, to show that it sees both the table and the folder of parts."""
    return None if (own := table.stamp()) is None else (own, folder.read(NONCE))


def _predict_piece(
    light: AppliedModel,
    table: Table,
    kept: KeptColumns,
    pieces: list[range],
    folder: Folder,
    suffix: str,
    cache: WorkerCache,
    index: int,
) -> _Part | None:
    """The task that writes one piece's part. It gives `None` if it cannot read the piece."""
    applied = light.forked(cache.check)
    file = folder / uuid.uuid4().hex  # A worker that was given up for lost may still be writing its own.
    try:
        size = write_part(_prediction_tables(applied, table, kept, pieces[index]), file, suffix)
    except InputError:
        return None
    return _Part(file, size, applied.n_rows, applied.drift, applied.spellings)


def _prediction_tables(
    applied: AppliedModel, source: Table | ArraySource, kept: KeptColumns, piece: range | None = None
) -> Generator[pa.Table, None, None]:
    for predicted, batch in applied.predict(source, kept.names, piece):
        table, places = _table_of(applied, kept, batch, predicted), row_positions(batch, len(predicted))
        if places[-1] >= len(table):
            rows = np.full(places[-1] + 1, -1)
            rows[places] = np.arange(len(table))
            table = table.take(pa.array(rows, mask=rows < 0))
        yield table
    if not applied.n_rows and piece is None:
        yield _table_of(applied, kept, None, None)


def _names_of(applied: AppliedModel) -> list[str]:
    return [f"{name}_pred" for name in applied.target.names] + applied.extra_names


def _table_of(
    applied: AppliedModel, kept: KeptColumns, batch: Batch | None, predicted: Matrix | None
) -> pa.Table:
    """The output's rows for a batch; without predictions, its columns with no rows."""
    names, n_targets = _names_of(applied), len(applied.target.names)
    values = np.empty((len(names), 0)) if predicted is None else predicted.reshape(len(predicted), -1).T
    columns = [*applied.target.decode(values[:n_targets]), *values[n_targets:]]
    return pa.table([*kept.of(batch), *map(pa.array, columns)], [*kept.names, *names], metadata=kept.metadata)
