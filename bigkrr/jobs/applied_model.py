"""A saved model as `predict` and `score` run it over new data, a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, is_sparse, spans
from bigkrr.data.encoding.array_encoding import FilledRows, require_width
from bigkrr.data.encoding.drift import DriftCheck, Expected
from bigkrr.data.encoding.encoding import Target
from bigkrr.data.encoding.table_encoding import TableEncoding
from bigkrr.data.files.array_files import ArraySource
from bigkrr.data.tables.spelling import Spelling, are_among, codes_in
from bigkrr.data.tables.table import Batch, Table
from bigkrr.errors import InputError
from bigkrr.estimators.classifiers import ProbabilisticClassifier
from bigkrr.estimators.inputs import Encoded
from bigkrr.estimators.loading import load
from bigkrr.estimators.regressor import Regressor, RidgeRegressor
from bigkrr.jobs.inputs import Inputs, as_matrix, open_context
from bigkrr.jobs.options import JobSettings
from bigkrr.model.bases import FeatureBasis, RowBasis
from bigkrr.model.function import Fit, Record
from bigkrr.model.model import Model, codes_of
from bigkrr.progress import Listener
from bigkrr.rows.sources import BLOCK_BYTES, MemoryRows, Rows
from bigkrr.storage.folder import Location

# Of a model that goes whole to each task. A larger one shares out each batch's sums instead.
MOST_SENT_ROWS = 20_000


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
        self.inputs, self.estimator, self._tell = inputs, estimator, tell
        self._encoding, self._n_features = estimator.encoding_, model.n_features
        self.options = inputs.read_options(at_fit=self._encoding.reading if self._encoding else {})
        self.target = _target_of(model)
        self.is_vector = model.is_vector or self.target.labels is not None
        self.n_rows = 0  # Those read so far, with the rows of bare separators.
        self.extra_names: list[str] = []  # Of the columns that follow the predictions.
        self.fills_gaps = False  # Whether a cube's cells that have no target are rows too.
        self.spellings: list[Spelling] = []  # What the cells of a table have settled.
        self.evaluate: Callable[[Block], Matrix] = estimator.predict_encoded  # What is given for features.
        self._report: Callable[[float | None], None] = partial(inputs.progress.report, "predicting")
        self._names = list(
            self._encoding.names if self._encoding else getattr(estimator, "feature_names_in_", ())
        )
        unknown = np.full(model.n_features, np.nan)
        self._expected = self._encoding.expected if self._encoding else Expected(None, unknown, unknown)
        self.drift = DriftCheck(self._expected)

    def for_tasks(self, n_pieces: int) -> "AppliedModel | None":
        """A copy that pickles and predicts in its own thread, if a task for each piece is the quicker way."""
        model, basis = self.estimator.model_, self.estimator.model_.fit.basis
        is_small = type(basis) is RowBasis and basis.rows.in_memory and len(basis.rows) <= MOST_SENT_ROWS
        if not n_pieces or self.extra_names:
            return None
        if not (
            isinstance(basis, FeatureBasis)
            or (is_small and n_pieces >= self.inputs.passes.resources(on_workers=True).threads)
        ):
            return None
        twin = copy(self)
        model = replace(model, fit=replace(model.fit, record=Record(None)), calibration=None)
        del twin.inputs, twin.estimator, twin._tell, twin._report
        twin.evaluate = partial(_predict_here, model)
        return twin

    def forked(self, check: Callable[[], None]) -> "AppliedModel":
        """A copy that has counted nothing, and calls `check` after each batch."""
        twin = copy(self)
        twin.n_rows, twin.drift, twin._report = 0, DriftCheck(self._expected), lambda _: check()
        return twin

    def add_columns(self, extra: str) -> None:
        """Follow each prediction with its "std" or "scaled_std", or with the "proba" of each class."""
        estimator, names = self.estimator, self.target.names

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
        self.evaluate, self.is_vector = with_probabilities if extra == "proba" else with_std, False

    def has_intervals(self, level: float) -> bool:
        return isinstance(self.estimator, Regressor) and self.estimator.has_ready_intervals(level)

    def add_intervals(self, level: float) -> None:
        """Follow the predictions with each target's low and high end."""
        estimator = self.estimator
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
        self.evaluate, self.is_vector = with_intervals, False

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
            yield self.evaluate(self._scaled(X.read(span)))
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
                yield np.concatenate([self.evaluate(self._scaled(block)) for block in blocks]), batch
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
