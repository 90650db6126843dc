"""Run a saved model over new data a batch at a time, and write its predictions beside the `--keep` columns."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from bigkrr.arrays import Block, Indices, Matrix, is_sparse, spans
from bigkrr.data.data_file import DataFile
from bigkrr.data.encoding.array_encoding import FilledRows, require_width
from bigkrr.data.encoding.drift import DriftCheck, Expected
from bigkrr.data.encoding.encoding import Target
from bigkrr.data.encoding.table_encoding import TableEncoding
from bigkrr.data.files.array_files import ArraySource
from bigkrr.data.files.finding import find_files
from bigkrr.data.files.writing import (
    ARRAY_SUFFIXES,
    CUBE_SUFFIXES,
    require_partitionable,
    require_writable,
    write_partitions,
    write_predictions,
)
from bigkrr.data.tables.header import Columns
from bigkrr.data.tables.spelling import Spelling, are_among, codes_in
from bigkrr.data.tables.table import Batch, Table
from bigkrr.errors import InputError
from bigkrr.estimators.classifiers import ProbabilisticClassifier
from bigkrr.estimators.inputs import Encoded
from bigkrr.estimators.loading import load
from bigkrr.estimators.regressor import Regressor, RidgeRegressor
from bigkrr.jobs.inputs import Inputs, as_matrix, locations_of, open_context
from bigkrr.jobs.kept_columns import KeptColumns
from bigkrr.jobs.options import JobSettings
from bigkrr.jobs.prediction_cubes import write_on_grid
from bigkrr.jobs.prediction_parts import PieceOutcome, write_in_parts
from bigkrr.model.bases import FeatureBasis, RowBasis
from bigkrr.model.function import Fit, Record
from bigkrr.model.model import Model, codes_of
from bigkrr.progress import Listener
from bigkrr.rows.sources import BLOCK_BYTES, MemoryRows, Rows
from bigkrr.storage.folder import Folder, Location

MOST_SENT_ROWS = (
    20_000  # Of a model that goes whole to each task. A larger one shares out each batch's sums instead.
)


@contextmanager
def open_model(path: Location, settings: JobSettings) -> Iterator["AppliedModel"]:
    """Load a model, and open the cluster and the progress display that the settings ask for."""
    estimator = load(path, storage_options=settings["storage_options"])
    with open_context(settings) as (inputs, tell):
        limits = {name: settings[name] for name in ("memory_limit", "disk_limit")}
        estimator.set_params(client=inputs.client, **limits)
        if settings["std_method"] != "auto" and isinstance(estimator, RidgeRegressor):
            estimator.set_params(std_method=settings["std_method"])
        estimator.check_parameters()
        yield AppliedModel(estimator, inputs, tell)


class AppliedModel:
    """Reads files in batches as a model's features, and predicts them.

    The model may have a table's encoding, an array's, or none, as when an estimator was fitted to numbers.
    """

    def __init__(self, estimator: Any, inputs: Inputs, tell: Listener) -> None:
        model: Model = estimator.model_
        self.inputs, self._estimator, self._tell = inputs, estimator, tell
        self._encoding, self._n_features = estimator.encoding_, model.n_features
        self.options = inputs.read_options(at_fit=self._encoding.reading if self._encoding else {})
        self.target = _target_of(model)
        self.is_vector = model.is_vector or self.target.labels is not None
        self.n_rows = 0  # Those read so far, with the rows of bare separators.
        self.extra_names: list[str] = []  # Of the columns that follow the predictions.
        self.fills_gaps = False  # Whether a cube's cells that have no target are rows too.
        self.spellings: list[Spelling] = []  # What the cells of a table have settled.
        self._evaluate = estimator.predict_encoded
        self._report: Callable[[float | None], None] = partial(inputs.progress.report, "predicting")
        self._names = list(
            self._encoding.names if self._encoding else getattr(estimator, "feature_names_in_", ())
        )
        unknown = np.full(model.n_features, np.nan)
        self._expected = self._encoding.expected if self._encoding else Expected(None, unknown, unknown)
        self.drift = DriftCheck(self._expected)

    def for_tasks(self, n_pieces: int) -> "AppliedModel | None":
        """A copy that pickles and predicts in its own thread, if a task for each piece is the quicker way."""
        model, basis = self._estimator.model_, self._estimator.model_.fit.basis
        is_small = type(basis) is RowBasis and basis.rows.in_memory and len(basis.rows) <= MOST_SENT_ROWS
        if not n_pieces or self.extra_names:
            return None
        if not (
            isinstance(basis, FeatureBasis)
            or (is_small and n_pieces >= self.inputs.passes.resources(on_workers=True).threads)
        ):
            return None
        twin, model = (
            copy(self),
            replace(model, fit=replace(model.fit, record=Record(None)), calibration=None),
        )
        del twin.inputs, twin._estimator, twin._tell, twin._report
        twin._evaluate = partial(_predict_here, model)
        return twin

    def forked(self, check: Callable[[], None]) -> "AppliedModel":
        """A copy that has counted nothing, and calls `check` after each batch."""
        twin = copy(self)
        twin.n_rows, twin.drift, twin._report = 0, DriftCheck(self._expected), lambda _: check()
        return twin

    def add_columns(self, extra: str) -> None:
        """Follow each prediction with its "std" or "scaled_std", or with the "proba" of each class."""
        estimator, names = self._estimator, self.target.names

        def with_probabilities(Z: Any) -> Matrix:
            probabilities = estimator.predict_proba(Encoded(Z))
            return np.column_stack([probabilities.argmax(axis=1), probabilities])

        def with_std(Z: Any) -> Matrix:
            mean, std = estimator.predict(Encoded(Z), return_std=True)
            return np.column_stack([mean, std * (estimator.std_scale_ if extra == "scaled_std" else 1)])

        if extra == "proba" and hasattr(estimator, "predict_proba"):
            self.extra_names = [f"{names[0]}_proba_{label}" for label in self.target.labels or ()]
        elif extra != "proba" and isinstance(estimator, RidgeRegressor):
            self.extra_names = [f"{name}_std" for name in names]
            estimator.set_params(progress=self._tell)  # These solves are long enough to show their progress.
        elif extra == "proba" and isinstance(estimator, ProbabilisticClassifier):
            raise InputError(
                "This model was saved without probabilities. Fit it again, or give it to auto --warm-start."
            )
        else:
            needed = "a model with a numeric target and the squared loss"
            if extra == "proba":
                needed = "a logistic model (--loss logistic) or a model of auto on classes"
            flag, kind = extra.replace("_", "-"), type(estimator).__name__
            raise InputError(f"--{flag} needs {needed}, and this is a {kind}.")
        self._evaluate, self.is_vector = with_probabilities if extra == "proba" else with_std, False

    @property
    def estimator(self) -> Any:
        return self._estimator

    def evaluate_with(self, function: Callable[[Block], Matrix]) -> None:
        """Give this function of the features in place of the predictions."""
        self._evaluate = function

    def has_intervals(self, level: float) -> bool:
        return isinstance(self._estimator, Regressor) and self._estimator.has_ready_intervals(level)

    def add_intervals(self, level: float) -> None:
        """Follow the predictions with each target's low and high end."""
        estimator = self._estimator
        if not isinstance(estimator, Regressor):
            raise InputError(
                f"--interval needs a model of numbers, and this is a {type(estimator).__name__}."
            )
        estimator.check_interval(level)

        def with_intervals(Z: Any) -> Matrix:
            X = Encoded(Z)
            return np.column_stack(
                [estimator.predict(X), estimator.predict_interval(X, level).reshape(Z.shape[0], -1)]
            )

        self.extra_names = [f"{name}_{end}" for name in self.target.names for end in ("low", "high")]
        self._evaluate, self.is_vector = with_intervals, False

    def open(self, data: Any, others: Sequence[str] = ()) -> Table | ArraySource:
        """Open the data as this model reads it. `others` are columns that are wanted beside the features."""
        encoding = self._encoding
        of_model: dict[str, Any] = {"at_fit": self.options.at_fit, "keeps_gaps": self.fills_gaps}
        if isinstance(encoding, TableEncoding):
            of_model["targets"] = self.inputs.settings["target"] or self.target.names
            of_model["places"] = encoding.names[: 2 * encoding.lat_lon]
            of_model["offered"] = encoding.offered
            of_model["numbers"] = [column.name for column in encoding.columns if column.kind == "number"]
        source = self.inputs.open(data, [*self._names, *others], features=self._names, **of_model)
        if isinstance(source, Table):
            return source if isinstance(encoding, TableEncoding) else as_matrix(source)
        source.first_index = self.options.at_fit.get("first_index")
        if not isinstance(encoding, TableEncoding):
            source.n_features = self._n_features
        return self._as_table(source) if isinstance(encoding, TableEncoding) and not source.names else source

    def predict(
        self, source: Table | ArraySource, others: Sequence[str] = (), piece: range | None = None
    ) -> Iterator[tuple[Matrix, Batch | None]]:
        """Predictions in the order of the rows, each block beside its batch if the source is a table or its `piece`."""
        blocks: Iterator[tuple[Matrix, Batch | None]]
        if isinstance(source, Table):
            blocks = self._of_table(source, others, piece)
        elif isinstance(self._encoding, TableEncoding):
            blocks = self._of_table(self._as_table(source), ())
        else:
            blocks = ((predicted, None) for predicted in self._of_rows(source.get("X")))
        for predicted, batch in blocks:
            self.n_rows += len(predicted) + (
                0 if batch is None or batch.gaps is None else int(batch.gaps.sum())
            )
            yield predicted, batch
        if piece is None:
            self.drift.warn()

    def _as_table(self, source: ArraySource) -> Table:
        return self._encoding.as_table(source.get("X"), self.options.na_values)

    def _of_rows(self, X: Rows) -> Iterator[Matrix]:
        require_width(X, self._n_features)
        for span in spans(
            len(X), min(X.block_rows(4 * BLOCK_BYTES), BLOCK_BYTES // (8 * len(self.target.names)))
        ):
            yield self._evaluate(self._scaled(X.read(span)))
            self._report(span.stop / len(X))

    def _of_table(
        self, table: Table, others: Sequence[str], piece: range | None = None
    ) -> Iterator[tuple[Matrix, Batch]]:
        encoding = self._encoding
        if not isinstance(encoding, TableEncoding):
            encoding = TableEncoding.plain(self._names or self._names_by_position(table, others), self.target)
        reader = encoding.reader(table, self.drift if encoding is self._encoding else None)
        with closing(table.batches(list(dict.fromkeys([*reader.names, *others])), piece)) as batches:
            for batch in batches:
                values = reader.read(batch)
                blocks = (encoding.features(values[span]) for span in spans(len(values), encoding.block_rows))
                yield np.concatenate([self._evaluate(self._scaled(block)) for block in blocks]), batch
                self._report(batch.fraction)
        self.spellings = reader.spellings

    def _scaled(self, block: Block) -> Block:
        encoding = self._encoding
        if isinstance(encoding, TableEncoding):
            return block
        if codes := codes_in(self.options.na_values):
            means = encoding and (encoding.offset if encoding.means is None else encoding.means)
            if means is not None:
                block = FilledRows(MemoryRows(block), codes, means).read()
            elif are_among(block.data if is_sparse(block) else block, codes).any():
                raise InputError(
                    "A cell is in --na-values, but this model has no mean to put there. Fill it in."
                )
        if encoding is None:
            return block
        self.drift.add(block)
        return encoding.scaled(MemoryRows(block)).read()

    def _names_by_position(self, table: Table, others: Sequence[str]) -> list[str]:
        if table.coordinates is not None:
            raise InputError(
                f"{table.name} is a cube, but the model was fitted on an array, and names no columns."
            )
        for names in (table.data_names, [name for name in table.data_names if name not in others]):
            if len(names) == self._n_features:
                return names
        raise InputError(
            f"{table.name} has {len(table.data_names)} columns, but the model was fitted on an array, "
            f"and takes {self._n_features} in the same order."
        )


def _predict_here(model: Model, Z: Block) -> Matrix:
    values = model.decision_function(Z, Fit.predict)
    return values if model.classes is None else codes_of(values)


def _target_of(model: Model) -> Target:
    """The target's names and labels. A model that no job fitted has no names for it, and keeps its own labels."""
    if model.encoding and (model.encoding.target.labels or model.labels is None):
        return model.encoding.target
    if model.labels is not None:
        return Target.unnamed(1, tuple(map(str, model.labels.tolist())))
    return Target.unnamed(model.n_targets)


def row_positions(batch: Batch | None, n_rows: int) -> Indices:
    """Where each of a batch's rows stands, if the rows of bare separators before it count too."""
    return np.arange(n_rows) + (0 if batch is None or batch.gaps is None else batch.gaps.cumsum())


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
    if any(Folder(location).path.resolve() == out.path.resolve() for location in locations_of(data) or ()):
        raise InputError(f"{out} is the input. Choose another path for the predictions.")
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
            columns = applied.target, _names_of(applied), extra == "scaled_std"
            write_on_grid(applied.predict(source), source, *columns, keep, out, applied.inputs)
        else:
            locations = locations_of(data) if keep_types else None
            typed = find_files(locations, settings["storage_options"]) if locations else []
            kept = _kept_columns(applied, source, keep, typed, out, bool(partition_by))
            keys = Columns([*kept.names, *_names_of(applied)], "The output").find_all(partition_by)
            _write_rows(applied, source, kept, keys, out, settings["overwrite"])
        return {"n_samples": applied.n_rows, **applied.drift.counts()}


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
    overwrite: bool,
) -> None:
    """Write a table or an array; with `keys`, a folder that is partitioned by those columns."""

    def write(tables: Generator[Any, None, None]) -> None:
        with closing(tables):
            if keys:
                write_partitions(tables, keys, out, applied.inputs.budget, overwrite)
            else:
                write_predictions(tables, out, applied.is_vector, applied.inputs.budget, overwrite)

    if not (isinstance(source, Table) and _written_in_parts(applied, source, kept, out, write)):
        write(_prediction_tables(applied, source, kept))


def _written_in_parts(
    applied: AppliedModel, table: Table, kept: KeptColumns, out: Folder, write: Callable[[Any], None]
) -> bool:
    """Whether a task for each piece of the table has predicted it, and `write` has joined their parts."""
    if (light := applied.for_tasks(len(pieces := table.pieces()))) is None:
        return False
    if kept.names:
        with closing(table.batches(kept.names, range(pieces[-1].stop))) as batches:
            kept.of(next(batches, None))  # The first rows settle the types.
    task, empty = partial(_predict_piece, light, table, kept), _table_of(applied, kept, None, None)
    with applied.inputs.passes.reporting_to(applied.inputs.progress):
        outcomes = write_in_parts(applied.inputs.passes, table, task, out, empty, write)
    for outcome in outcomes:
        applied.n_rows += outcome.n_rows
        applied.drift.merge(outcome.drift)
    applied.drift.warn()
    return bool(outcomes)


def _predict_piece(
    light: AppliedModel,
    table: Table,
    kept: KeptColumns,
    piece: range,
    check: Callable[[], None],
    write: Callable[[Iterator[pa.Table]], int],
) -> PieceOutcome:
    applied = light.forked(check)
    size = write(_prediction_tables(applied, table, kept, piece))
    return PieceOutcome(size, applied.n_rows, applied.drift, applied.spellings)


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
