"""Learn a table's encoding from its training rows, and say what was chosen."""

import shlex
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bigkrr.arrays import Vector
from bigkrr.data.encoding.columns import TableEncoding
from bigkrr.data.encoding.encoded_rows import EncodedRows, StagedValues, read_values
from bigkrr.data.encoding.encoding import Column, Target
from bigkrr.data.encoding.enriching import Enrichment, describe_derived, enrich
from bigkrr.data.encoding.moments import Moments
from bigkrr.data.encoding.sampling import Examples, Sampling
from bigkrr.data.encoding.scanning import Roles, Scan
from bigkrr.data.encoding.training import Scaling, TrainingSet, describe_rows, order_labels, order_levels
from bigkrr.data.tables.cells import ColumnReader, quoted
from bigkrr.data.tables.limits import MAX_COLUMNS, MAX_LEVELS, MAX_NAMED_LEVELS
from bigkrr.data.tables.table import Table
from bigkrr.errors import InputError
from bigkrr.progress import Progress
from bigkrr.rows.sources import Rows
from bigkrr.runtime.budget import Budget

MEMORY_SHARE = 0.15  # Features that take less of the free memory are encoded once and kept.
MOST_NAMES_IN_A_NOTE = 30
DATE_ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}


def learn_table(
    table: Table, roles: Roles, scaling: Scaling, sampling: Sampling, budget: Budget, progress: Progress
) -> TrainingSet:
    """Read the table once and stage its values. The features are made from those as they are read."""
    scan = Scan(table, roles)
    train, test, n_rows = sampling.split(scan.parts(progress), budget, table.name)
    labels = None
    if scan.has_labels:
        train, test, labels = order_labels(train, test, scan.targets[0].levels.spellings, budget)
    readers = scan.features
    moments, counts = measure(train.X, readers, progress)
    offsets, scales = scaling.of(moments, [reader.name for reader in readers])
    columns: dict[int, Column] = {}
    recodes: dict[int, Vector] = {}
    left_out: dict[str, list[str]] = defaultdict(list)
    if scan.row_names:
        left_out["row names (--features keeps them)"] = scan.row_names
    if scan.not_places:
        left_out["as --lat-lon takes only its two columns"] = scan.not_places
    for index, (reader, is_constant) in enumerate(zip(readers, moments.is_constant, strict=True)):
        if roles.lat_lon and len(train.X):  # Even a constant one is needed, and neither has a mean.
            columns[index] = Column(reader.name, spelling=reader.spelling)
        elif reason := _reason_to_leave_out(
            reader, moments.count[index], is_constant and reader.name not in roles.kept
        ):
            left_out[reason].append(reader.name)
        elif reader.kind == "text":
            levels, recodes[index] = order_levels(reader.levels.spellings, counts[index])
            shares = counts[index][np.argsort(recodes[index])[-len(levels) :]] / counts[index].sum()
            columns[index] = Column(reader.name, "text", levels=levels, shares=tuple(shares.tolist()))
        else:
            mean, offset, scale = (float(vector[index]) for vector in (moments.mean, offsets, scales))
            if reader.name in roles.unscaled and reader.kind == "number":
                offset, scale = 0.0, 1.0
            columns[index] = Column(
                reader.name, reader.kind or "number", mean, offset, scale, spelling=reader.spelling
            )
    rich = None
    if roles.is_rich and columns and not roles.lat_lon:
        progress.report("choosing features")

        take = StagedValues(train.X, list(columns), recodes).take
        rich = enrich(list(columns.values()), take, train, len(labels or ()), sampling, roles)
        if idle := [list(columns)[index] for index in rich.idle]:
            left_out["many levels that say nothing of the target"] = [
                columns.pop(index).name for index in idle
            ]
            rich = rich.without_idle()
    reasons = [f"Left out, {reason}: {listed(names)}." for reason, names in left_out.items()]
    if not columns:
        raise InputError(
            f"{table.name} has no usable feature in its {len(train.X):,} row(s). {' '.join(reasons)}"
        )
    notes = (
        *table.notes,
        describe_rows(n_rows, train, test, sampling),
        *(
            [
                f"Latitude and longitude, in degrees, with distances in km: {listed([r.name for r in readers])}."
            ]
            if roles.lat_lon
            else _describe_columns(list(columns.values()), scaling, rich)
        ),
        *reasons,
        *describe_empty_cells(scan, roles, list(columns)),
        *([f"Labels ({len(labels)}): {listed(labels)}."] if labels else []),
    )
    _warn(scan, [readers[index] for index in columns], bool(roles.lat_lon))
    encoding = TableEncoding(
        tuple(columns.values()),
        target_of(scan, labels),
        tuple(r.name for r in readers),
        notes,
        tuple((low, high) for low, high in moments.ranges[list(columns)].tolist()),
        tuple((1 - moments.count[list(columns)] / len(train.X)).tolist()),
        table.reading,
        bool(roles.lat_lon),
        *((tuple(rich.derived), tuple(rich.replaced)) if rich else ()),
    )
    if encoding.n_features > MAX_COLUMNS:
        raise InputError(
            f"{table.name} has {encoding.n_features:,} features after one-hot encoding, and the limit is "
            f"{MAX_COLUMNS:,}. Leave some text columns out with --drop or --features."
        )
    return encode(train, test, encoding, list(columns), recodes, rich, budget)


def target_of(scan: Scan, labels: tuple[str, ...] | None) -> Target:
    return Target(tuple(r.name for r in scan.targets), labels, tuple(r.spelling for r in scan.targets))


def encode(
    train: Examples,
    test: Examples | None,
    encoding: TableEncoding,
    used: list[int],
    recodes: dict[int, Vector],
    rich: Enrichment | None,
    budget: Budget,
) -> TrainingSet:
    def encoded(examples: Examples, out_of_fold: Enrichment | None = None) -> Examples:
        X: Rows = EncodedRows(StagedValues(examples.X, used, recodes), encoding, out_of_fold)
        X = X.load() if X.nbytes <= MEMORY_SHARE * budget.free_memory() else X
        X.names = encoding.feature_names
        return replace(examples, X=X)

    return TrainingSet(encoded(train, rich), test and encoded(test), encoding)


def measure(
    staged: Rows, readers: list[ColumnReader], progress: Progress
) -> tuple[Moments, dict[int, Vector]]:
    """Each column's moments, and for text the number of rows at each level."""
    moments = Moments(len(readers), np.array([reader.is_single for reader in readers]))
    counts = {i: np.zeros(len(r.levels.spellings)) for i, r in enumerate(readers) if r.kind == "text"}
    for span in staged.spans():
        values = read_values(staged, span)
        moments.add(values)
        for index, count in counts.items():
            codes = values[:, index]
            count += np.bincount(codes[codes >= 0].astype(np.intp), minlength=len(count))
        progress.report("measuring columns", span.stop / len(staged))
    return moments, counts


def _reason_to_leave_out(reader: ColumnReader, n_values: float, is_constant: bool) -> str | None:
    if reader.kind == "nested":
        return "neither numbers, dates nor text"
    if reader.levels.is_full:
        return f"text with more than {max(reader.levels.limit or 0, MAX_NAMED_LEVELS):,} levels"
    if reader.levels.overflowed:
        return f"text with more than {MAX_LEVELS} levels (--categorical keeps it)"
    if not n_values:
        return "empty"
    return "constant" if is_constant else None


def _describe_columns(columns: list[Column], scaling: Scaling, rich: Enrichment | None) -> Iterator[str]:
    treatment = (
        "as they are" if not scaling.scale else "standardised" if scaling.centre else "scaled, not centred"
    )
    groups: dict[str, list[str]] = defaultdict(list)
    for column in columns:
        spelling = column.spelling
        if column.kind == "text":
            is_one_hot = not rich or column.width <= MAX_LEVELS
            groups["Text" + ", one-hot" * is_one_hot].append(f"{column.name} ({column.width:,} levels)")
        elif column.kind == "date":
            order = f", {DATE_ORDERS[spelling.date_order]}" if spelling.date_order else ""
            groups[f"Dates and times{order}, in seconds, {treatment}"].append(column.name)
        else:
            comma = " with a decimal comma" if spelling.decimal == "," else ""
            name = f"{column.name} (in {spelling.unit})" if spelling.unit else column.name
            groups[f"Numbers{comma}, {treatment}"].append(name)
    groups |= describe_derived(rich.derived, columns) if rich else {}
    return (f"{title}: {listed(names)}." for title, names in groups.items())


def describe_empty_cells(scan: Scan, roles: Roles, used: list[int]) -> Iterator[str]:
    if scan.n_without_target:
        yield f"Rows dropped for having no target: {scan.n_without_target:,}."
    if scan.n_incomplete:
        cells = "an empty or impossible coordinate" if roles.lat_lon else "empty cells"
        yield f"Rows dropped for having {cells}: {scan.n_incomplete:,}."
    gaps = [f"{scan.features[index].name} ({scan.n_empty[index]:,})" for index in used if scan.n_empty[index]]
    if gaps:
        yield f"Empty cells{', filled with the mean' if roles.missing == 'mean' else ''}: {listed(gaps)}."


def _warn(scan: Scan, used: list[ColumnReader], are_places: bool) -> None:
    if scan.n_impossible:
        warnings.warn(
            f"{scan.n_impossible:,} of {scan.n_rows:,} rows were dropped for an impossible coordinate. "
            f'Check that "{used[0].name}" is the latitude and "{used[1].name}" the longitude, in degrees.',
            stacklevel=2,
        )
    for name in (reader.name for reader in used if reader.name in scan.doubtful_row_names):
        warnings.warn(
            f'The column "{name}" has no name in the header, and may be an index, which can leak the target. '
            f"If it is one, leave it out with --drop {shlex.quote(name)}.",
            stacklevel=2,
        )
    for name in (
        name for name in scan.likely_ids() if not are_places and name not in scan.doubtful_row_names
    ):
        warnings.warn(
            f'Column "{name}" holds unique rising integers and looks like an ID, which can leak the target. '
            f"If it is one, leave it out with --drop {shlex.quote(name)}.",
            stacklevel=2,
        )
    for reader in (*used, *scan.targets):
        if reader.levels.respelled:
            first, second = map(quoted, reader.levels.respelled)
            warnings.warn(
                f'In column "{reader.name}", {first} and {second} count as one level.', stacklevel=2
            )


def listed(names: Sequence[str]) -> str:
    more = len(names) - MOST_NAMES_IN_A_NOTE
    return ", ".join(names[:MOST_NAMES_IN_A_NOTE]) + (f" and {more:,} more" if more > 0 else "")
