"""What is done with a saved model's predictions: they are written to a file, or scored."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from bigkrr.arrays import Indices, Matrix
from bigkrr.data.encoding.from_arrays import label_codes
from bigkrr.data.encoding.missing_codes import CodeFinder
from bigkrr.data.files.array_files import ArraySource
from bigkrr.data.files.finding import find_files
from bigkrr.data.files.writing import ARRAY_SUFFIXES, require_writable, suffix_of, write_predictions
from bigkrr.data.tables.cells import ColumnReader
from bigkrr.data.tables.levels import Levels
from bigkrr.data.tables.na_values import codes_in, emptied
from bigkrr.data.tables.table import Batch, Table
from bigkrr.errors import InputError
from bigkrr.jobs.applied_model import AppliedModel, open_model
from bigkrr.jobs.inputs import locations_of
from bigkrr.jobs.kept_columns import KeptColumns
from bigkrr.jobs.options import Settings
from bigkrr.jobs.plots import Comparison
from bigkrr.jobs.scores import Coverage, Scorer, Scores
from bigkrr.storage.folder import Folder, Location

USUAL_LEVEL = 0.95


def predict_to_file(
    model: Location,
    data: Any,
    keep: Sequence[str],
    settings: Settings,
    extra: str | None = None,
    keep_types: bool = False,
    level: float | None = None,
) -> dict[str, Any]:
    """Write one prediction for each row to the settings' `out`, and return the counts of rows and odd cells.

    `extra` adds columns: "std", "scaled_std" or "proba". A `level` adds those of an interval.
    """
    out = Folder(settings["out"], settings["storage_options"])
    if any(Folder(location).path.resolve() == out.path.resolve() for location in locations_of(data) or ()):
        raise InputError(f"{out} is the input. Choose another path for the predictions.")
    require_writable(out, settings["overwrite"])
    with open_model(model, settings) as applied:
        if extra is not None:
            applied.add_columns(extra)
        if level is not None:
            applied.add_intervals(level)
        has_text = keep or applied.target.decode(np.zeros(1)).dtype.kind == "U"
        if has_text and suffix_of(out) in ARRAY_SUFFIXES:
            raise InputError(
                f"{out} can hold numbers, but not labels or --keep columns. Write .csv or .parquet."
            )
        source = applied.open(data, keep)
        if keep and not isinstance(source, Table):
            raise InputError(f"--keep copies columns of a table, but {source.name} is an array.")
        names = source.columns.find_all(keep, splits=False) if isinstance(source, Table) else []
        locations = locations_of(data) if keep_types else None
        typed = find_files(locations, settings["storage_options"]) if locations else []
        kept = KeptColumns(names, typed, writes_text=suffix_of(out) != ".parquet")
        with closing(_prediction_tables(applied, source, kept)) as tables:
            write_predictions(tables, out, applied.is_vector, applied.inputs.budget, settings["overwrite"])
        return {"n_samples": applied.n_rows, **applied.watch.counts()}


def score_model(
    model: Location,
    data: Any,
    settings: Settings,
    plot: str | None = None,
    level: float | None = None,
    has_intervals: bool = True,
) -> Scores:
    """The model's scores on those rows of `data` that have a target."""
    with open_model(model, settings) as applied:
        if level is not None or (has_intervals and applied.has_intervals(USUAL_LEVEL)):
            applied.add_intervals(level or USUAL_LEVEL)
        wanted = settings["target"] or applied.target.names
        source = applied.open(data, wanted)
        if isinstance(source, Table) and settings["y"] is None:
            pairs = _pairs_in_table(applied, source, source.columns.find_all(wanted))
        else:
            pairs = _pairs_with_array(applied, source)
        scorer, comparison = Scorer(applied.target), Comparison(applied.target) if plot else None
        coverage = Coverage(level or USUAL_LEVEL)
        finder = CodeFinder(len(applied.target.names), applied.options.real_values)
        for actual, predicted in pairs:
            actual = actual if applied.target.labels else emptied(actual, codes_in(applied.options.na_values))
            if (has_target := ~np.isnan(actual).any(axis=1)).any():
                if applied.extra_names:
                    predicted, ends = np.split(predicted, [len(applied.target.names)], axis=1)
                    coverage.add(actual[has_target], ends[has_target])
                scorer.add(actual[has_target], predicted[has_target])
                finder.add(actual[has_target])
                if comparison:
                    comparison.add(actual[has_target], predicted[has_target])
        if not scorer.n_samples:
            raise InputError(f"{source.name}: no row has a value for the target.")
        if not applied.target.labels and (code := finder.found()):
            raise code.error(f'{source.name}: the target "{applied.target.names[code.column]}"')
        if comparison and plot:
            comparison.plot(plot)
        return {
            **scorer.scores(),
            **coverage.scores(),
            "n_without_target": applied.n_rows - scorer.n_samples,
            **applied.watch.counts(),
        }


def _prediction_tables(
    applied: AppliedModel, source: Table | ArraySource, kept: KeptColumns
) -> Generator[pa.Table, None, None]:
    names = [f"{name}_pred" for name in applied.target.names] + applied.extra_names
    n_targets = len(applied.target.names)
    if doubled := set(names) & set(kept.names):
        raise InputError(f'"{doubled.pop()}" is the name of the predictions, so --keep cannot copy it.')

    def table_of(batch: Batch | None, values: Matrix) -> pa.Table:
        columns = [*applied.target.decode(values[:n_targets]), *values[n_targets:]]
        return pa.table(
            [*kept.of(batch), *map(pa.array, columns)], [*kept.names, *names], metadata=kept.metadata
        )

    for predicted, batch in applied.predict(source, kept.names):
        table, places = (
            table_of(batch, predicted.reshape(len(predicted), -1).T),
            _places(batch, len(predicted)),
        )
        if places[-1] >= len(table):
            rows = np.full(places[-1] + 1, -1)
            rows[places] = np.arange(len(table))
            table = table.take(pa.array(rows, mask=rows < 0))
        yield table
    if not applied.n_rows:
        yield table_of(None, np.empty((len(names), 0)))


def _places(batch: Batch | None, n_rows: int) -> Indices:
    """Where each of a batch's rows stands, if the rows of bare separators before it count too."""
    return np.arange(n_rows) + (0 if batch is None or batch.gaps is None else batch.gaps.cumsum())


def _pairs_in_table(applied: AppliedModel, table: Table, names: list[str]) -> Iterator[tuple[Matrix, Matrix]]:
    """Blocks of actual values, with NaN where there is none, each beside its predictions."""
    target = applied.target
    spellings, levels = (
        dict(enumerate(target.spellings)),
        Levels(target.labels or (), applied.options.na_values),
    )
    readers = [
        ColumnReader(table, name, "text" if target.labels else "number", levels, spellings.get(i))
        for i, name in enumerate(names)
    ]
    for predicted, batch in applied.predict(table, names):
        assert batch is not None
        yield np.column_stack([reader.read(batch) for reader in readers]), predicted


def _pairs_with_array(applied: AppliedModel, source: Table | ArraySource) -> Iterator[tuple[Matrix, Matrix]]:
    y = applied.inputs.targets_beside(
        source if isinstance(source, ArraySource) else ArraySource(source.name, {})
    )
    if y is None:
        raise InputError(f"{source.name} holds no y. Give a file of targets with --y.")
    labels = applied.target.labels
    levels = Levels(labels or (), applied.options.na_values)
    for predicted, batch in applied.predict(source):
        if applied.n_rows > len(y):
            raise InputError(f"{source.name} has more rows than the {len(y):,} of {y.name}.")
        places = _places(batch, len(predicted))
        actual = y.read(slice(applied.n_rows - places[-1] - 1, applied.n_rows))[places]
        yield actual if labels is None else label_codes(actual[:, 0], levels)[:, None], predicted
    if applied.n_rows < len(y):
        raise InputError(f"{source.name} has {applied.n_rows:,} rows, but {y.name} has {len(y):,}.")
