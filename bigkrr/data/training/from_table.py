"""Learn a table's encoding from its staged training rows, say what was chosen, and encode the rows as they are read."""

import shlex
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial, reduce
from typing import Literal, NamedTuple

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, spans
from bigkrr.data.encoding.encoding import Column, Target, places_of
from bigkrr.data.encoding.table_encoding import TableEncoding
from bigkrr.data.passes import Passes
from bigkrr.data.tables.column_reader import ColumnReader
from bigkrr.data.tables.header import MAX_COLUMNS
from bigkrr.data.tables.spelling import MAX_LEVELS, MAX_NAMED_LEVELS, are_among, listed
from bigkrr.data.tables.table import Table
from bigkrr.data.training.enriching import Enrichment, describe_derived, enrich
from bigkrr.data.training.identifiers import find_ids, may_be_id
from bigkrr.data.training.levels import Respellings, count_codes, order_labels, recoding
from bigkrr.data.training.missing_codes import MissingCode, find_code
from bigkrr.data.training.moments import Moments, Scaling
from bigkrr.data.training.pieces import read_table
from bigkrr.data.training.sampling import Sampling, Split, describe_rows
from bigkrr.data.training.scanning import Roles, TableScan
from bigkrr.data.training.training_set import EMPTY, Examples, RowSample, TrainingSet
from bigkrr.errors import InputError
from bigkrr.kernels.sphere import in_space
from bigkrr.rows.copies import Copies, find_copies
from bigkrr.rows.sources import EVERYTHING, BlockMap, Rows
from bigkrr.rows.views import CellwiseRows

MEMORY_SHARE = 0.15  # Features that take less of the free memory are encoded once and kept.
DATE_ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
IDLE = "many levels that say nothing of the target"

LEAST_SPREAD = 1e-3  # In km. All the rows may be at one place.

CACHED_CELLS, LEAST_ROWS = 64_000, 2000

Statistics = tuple[Moments, dict[int, Vector]]  # And for each text column, the rows with each spelling.


class Choice(NamedTuple):
    encoding: TableEncoding
    used: list[int]  # The places of its columns among the staged ones.
    rich: Enrichment


def learn_table(
    table: Table, roles: Roles, scaling: Scaling, sampling: Sampling, passes: Passes
) -> TrainingSet:
    """Read the table once and stage its values. The features are made from those as they are read."""
    staged = StagedTable(TableScan(table, roles), sampling, passes)
    return staged.encode(staged.choose(scaling))


class StagedTable:
    """A table's values, with each spelling of text as a code of its own, and what they show of its columns."""

    def __init__(self, scan: TableScan, sampling: Sampling, passes: Passes) -> None:
        self.scan, self.sampling, self._passes, self._on_workers = scan, sampling, passes, False
        self.train, self._test, self._n_rows = self._read()
        scan, readers = self.scan, self.scan.features
        self.moments, counts = self._measure()
        values = StagedValues(self.train.X, list(range(len(readers))), {})
        keys = sorted({*counts, *self._named_as_ids()})
        sample = RowSample(values, self.train, keys, scan.has_labels, sampling.seed, self._mapper)
        self.ids = list(find_ids(scan.table, readers, scan.named, self.moments, sample))
        self._refuse_codes([*counts, *self.ids])
        respellings = Respellings(scan, sample, self.ids)
        self.target = self._settle_target(respellings)
        self._texts: dict[int, Column] = {}
        for index, count in counts.items():
            if index not in self.ids and not readers[index].levels.are_unique:
                levels = respellings.levels(index, count) if count.any() else ()
                self._texts[index] = self._text_column(index, levels, count)
        self._notes = respellings.notes

    def _read(self) -> Split:
        """Stage the table's values, and hold rows out. Afterwards `scan` has seen all the rows."""
        passes, name = self._passes, self.scan.table.name
        passes.progress.report("reading", 0)
        if self.sampling.thins_as_it_reads:
            parts = self.scan.parts(partial(passes.progress.report, "reading"))
            return self.sampling.stage_and_split(parts, passes.budget, name, self._copies_in)
        self.scan, whole, self._on_workers = read_table(self.scan, passes)
        return self.sampling.split(whole, passes.budget, name, self._copies_in)

    def _settle_target(self, respellings: Respellings) -> Target:
        """The target. If it holds classes, the staged codes of their spellings become those of its labels."""
        readers, labels = self.scan.targets, None
        if self.scan.has_labels:
            spellings, budget = readers[0].levels.spellings, self._passes.budget
            labels = respellings.labels(count_codes(self.train.y, len(spellings)))
            self.train, self._test = order_labels(self.train, self._test, spellings, labels, budget)
        return Target(tuple(r.name for r in readers), labels, tuple(r.spelling for r in readers))

    @property
    def _mapper(self) -> BlockMap:
        return partial(self._passes.map_rows, self._on_workers, None)

    def _measure(self) -> Statistics:
        readers, phase = self.scan.features, "measuring columns"
        self._passes.progress.report(phase, 0)
        sizes = {i: len(reader.levels.spellings) for i, reader in enumerate(readers) if reader.kind == "text"}
        found = self._passes.map_rows(
            self._on_workers, phase, self.train.X, partial(_measured, sizes), _merged
        )
        moments = Moments(len(readers), np.array([reader.is_single for reader in readers]))
        return reduce(_merged, found, (moments, {index: np.zeros(size) for index, size in sizes.items()}))

    def _named_as_ids(self) -> list[int]:
        return [index for index, reader in enumerate(self.scan.features) if may_be_id(reader.name)]

    def _copies_in(self, X: Rows, y: Rows) -> Copies | None:
        """The copies among staged rows, whatever their IDs: a copy may have one of its own."""
        texts = [index for index, reader in enumerate(self.scan.features) if reader.kind == "text"]
        blank = self._named_as_ids()
        return find_copies(_Blanked(X, blank) if blank else X, y, texts, self._mapper)

    def choose(self, scaling: Scaling) -> Choice:
        """Choose the encoding: which columns are left out, how the others are scaled, and what is derived."""
        scan, roles, readers = self.scan, self.scan.roles, self.scan.features
        left_out: dict[str, list[str]] = defaultdict(list)
        if scan.row_names:
            left_out["row names (--features keeps them)"] = scan.row_names
        if scan.unasked:
            left_out["as --features does not name them"] = scan.unasked
        columns: dict[int, Column] = {}
        for index, found in enumerate(self._columns(scaling)):
            if isinstance(found, Column):
                columns[index] = found
            else:
                left_out[found].append(readers[index].name)
        rich = Enrichment()
        if len(columns) > len(roles.lat_lon):
            if roles.is_rich:
                self._passes.progress.report("choosing features")
            listing, named = (
                list(columns.values()),
                [] if roles.is_rich else [*roles.categorical, *roles.kept],
            )
            one_hot = [*named, *roles.one_hot] if roles.target else [column.name for column in listing]
            rich = enrich(listing, self.sample(listing, list(columns)), self.sampling.order, roles, one_hot)
            if idle := [list(columns)[index] for index in rich.idle]:
                left_out[IDLE] += [columns.pop(index).name for index in idle]
                rich = rich.without_idle()
        reasons = [f"Left out, {reason}: {listed(names)}." for reason, names in left_out.items()]
        if not columns:
            raise InputError(
                f"{scan.table.name} has no usable feature in its {len(self.train.X):,} row(s). {' '.join(reasons)}"
            )
        choices = list(_describe_columns(list(columns.values()), scaling, rich, len(roles.lat_lon)))
        km_per_unit = 1.0
        if roles.is_in_km and len(columns) > 2:
            km_per_unit = self._spread_of_places() if scaling.scale else 1.0
            unit = "standard deviation" if scaling.scale else "unit"
            choices.append(
                f"Beside the places, one {unit} of another feature is taken as {km_per_unit:,g} km."
            )
        _warn(scan, [readers[index] for index in columns])
        encoding = TableEncoding(
            tuple(columns.values()),
            self.target,
            tuple(r.name for r in readers),
            lat_lon=bool(roles.lat_lon),
            derived=tuple(rich.derived),
            replaced=tuple(rich.replaced),
            is_rich=roles.is_rich,
            km_per_unit=km_per_unit,
        )
        if encoding.n_features > MAX_COLUMNS:
            raise InputError(
                f"{scan.table.name} has {encoding.n_features:,} features after one-hot encoding, and the limit is "
                f"{MAX_COLUMNS:,}. Leave some text columns out with --drop or --features."
            )
        return Choice(self.described(encoding, list(columns), [*choices, *reasons]), list(columns), rich)

    def _spread_of_places(self) -> float:
        """The places' standard deviation in km, along each of a map's two directions."""
        places = self.sample([Column(reader.name) for reader in self.scan.features[:2]], [0, 1]).values
        spread = np.sqrt(in_space(places).var(axis=0).sum() / 2)
        return max(float(f"{spread:.3g}"), LEAST_SPREAD)

    def described(self, encoding: TableEncoding, used: list[int], choices: Sequence[str]) -> TableEncoding:
        """The encoding, with what it keeps of these rows, and with notes that tell of the `choices`."""
        labels, table = self.target.labels, self.scan.table
        notes = (
            *table.notes,
            describe_rows(self._n_rows, self.train, self._test, self.sampling),
            *choices,
            *self._notes,
            *_describe_dropped(self.scan, used),
            *([f"Labels ({len(labels)}): {listed(labels)}."] if labels else []),
        )
        return replace(
            encoding,
            target=self.target,
            notes=notes,
            ranges=tuple((low, high) for low, high in np.nan_to_num(self.moments.ranges[used]).tolist()),
            empty_shares=tuple((1 - self.moments.count[used] / len(self.train.X)).tolist()),
            reading=table.reading,
        )

    def sample(self, columns: Sequence[Column], used: list[int]) -> RowSample:
        """A sample of the values of these columns, which are the staged ones `used`."""
        values = StagedValues(self.train.X, used, self._recodes(columns, used))
        keys = [index for index, column in enumerate(columns) if len(column.levels) > MAX_LEVELS]
        return RowSample(values, self.train, keys, self.scan.has_labels, self.sampling.seed, self._mapper)

    def encode(self, choice: Choice) -> TrainingSet:
        """The staged rows under this encoding. Features that fit in memory are made now, and others when read."""
        encoding, used, rich = choice
        recodes = self._recodes(encoding.columns, used)

        def encoded(examples: Examples, out_of_fold: Enrichment | None = None) -> Examples:
            X: Rows = EncodedRows(StagedValues(examples.X, used, recodes), encoding, out_of_fold)
            if not self._on_workers and X.nbytes <= MEMORY_SHARE * self._passes.budget.free_memory():
                X = self._passes.load(X)
            X.names = encoding.feature_names
            return replace(examples, X=X)

        return TrainingSet(
            encoded(self.train, rich), self._test and encoded(self._test), encoding, mapper=self._mapper
        )

    def _recodes(self, columns: Sequence[Column], used: list[int]) -> dict[int, Vector]:
        return {
            index: recoding(self.scan.features[index].levels.spellings, column.levels)
            for index, column in zip(used, columns, strict=True)
            if column.kind == "text"
        }

    def _columns(self, scaling: Scaling) -> Iterator[Column | str]:
        """Each column's encoding, or the reason to leave it out."""
        moments, roles, readers = self.moments, self.scan.roles, self.scan.features
        offsets, scales = scaling.of(moments, [reader.name for reader in readers])
        for index, (reader, is_constant) in enumerate(zip(readers, moments.is_constant, strict=True)):
            has_gaps, text = moments.count[index] < len(self.train.X), self._texts.get(index)
            is_constant = len(text.levels) == 1 if text else is_constant and not reader.levels.are_unique
            if index < len(roles.lat_lon):  # Even a constant one is needed, and neither has a mean.
                yield Column(reader.name, spelling=reader.spelling)
            elif index in self.ids:
                yield "as an ID (--features keeps it)"
            elif reader.kind == "nested":
                yield "neither numbers, dates nor text"
            elif not moments.count[index]:
                yield "empty"
            elif is_constant and not has_gaps and reader.name not in roles.kept:
                yield "constant"
            elif reader.kind == "text":
                yield text if text and text.levels else "text of too many levels"
            else:
                mean, offset, scale = (float(vector[index]) for vector in (moments.mean, offsets, scales))
                if is_constant and has_gaps:  # The mean would hide its gaps, which are all that it tells.
                    mean, offset, scale = 1.0 * (mean == 0), 0.0, (abs(mean) or 1.0) if scaling.scale else 1.0
                if reader.name in roles.unscaled:
                    offset, scale = 0.0, 1.0
                yield Column(
                    reader.name, reader.kind or "number", mean, offset, scale, spelling=reader.spelling
                )

    def _text_column(self, index: int, levels: tuple[str, ...], counts: Vector) -> Column:
        reader, is_seen = self.scan.features[index], counts > 0
        codes = recoding(reader.levels.spellings, levels)[:-1][is_seen].astype(np.intp)
        counts = np.bincount(codes, counts[is_seen], len(levels))
        if (
            not self.scan.targets
            and len(levels) > MAX_LEVELS
            and reader.name not in self.scan.roles.categorical
        ):
            # With no target there are no effects, so the commonest levels that recur are one-hot.
            if self.scan.earlier and reader.name not in self.scan.earlier:
                counts = 0 * counts  # That fit found none.
            common = np.sort(np.argsort(-counts, kind="stable")[: min(MAX_NAMED_LEVELS, np.sum(counts > 1))])
            levels, counts = tuple(levels[code] for code in common), counts[common]
        is_flag = len(levels) == 1 and self.moments.count[index] < len(self.train.X)  # "yes" or blank.
        shares = 0 * counts if is_flag else counts / max(self.moments.count[index], 1)
        return Column(reader.name, "text", levels=levels, shares=tuple(shares.tolist()))

    def _refuse_codes(self, skipped: list[int]) -> None:
        """Refuse a number such as -9999 in the targets, or in a feature that is not `skipped`."""
        scan, parts = self.scan, [self.train, *filter(None, [self._test])]
        real = scan.table.options.real_values
        has_numeric_targets = scan.targets and not scan.has_labels
        if has_numeric_targets and (code := find_code([part.y for part in parts], real, mapper=self._mapper)):
            _refuse_first_cell(scan.table, scan.targets[code.column], code)
        skipped = [*skipped, *range(len(scan.roles.lat_lon))]
        if code := find_code(
            [part.X for part in parts], real, self.moments.ranges, skipped, EMPTY, self._mapper
        ):
            _refuse_first_cell(scan.table, scan.features[code.column], code)


def _refuse_first_cell(table: Table, reader: ColumnReader, code: MissingCode) -> None:
    """Read the column again, since staged values do not know their file and line."""
    with closing(table.batches([reader.name])) as batches:
        for batch in batches:
            if (is_code := are_among(reader.read(batch), [code.value])).any():
                place = batch.place(int(is_code.argmax()))
                raise code.error(f'{place}: column "{reader.name}"', reader.kind == "date")


class _Blanked(CellwiseRows):
    """Dense rows with zeros in some columns."""

    def __init__(self, rows: Rows, blank: Sequence[int]) -> None:
        super().__init__(rows)
        self._is_shown = ~np.isin(np.arange(rows.shape[1]), blank)

    def _changed(self, block: Block, columns: slice) -> Block:
        return block * self._is_shown[columns]


def _measured(n_spellings: dict[int, int], staged: Matrix) -> Statistics:
    # In one order, however the block was stored: sums depend on that in their last bits.
    values = np.array(staged, order="F")
    np.copyto(values, np.nan, where=values == EMPTY)
    codes = {index: values[values[:, index] >= 0, index].astype(np.intp) for index in n_spellings}
    return Moments.of(values), {i: np.bincount(codes[i], minlength=size) for i, size in n_spellings.items()}


def _merged(first: Statistics, later: Statistics) -> Statistics:
    first[0].merge(later[0])
    return first[0], {index: counts + later[1][index] for index, counts in first[1].items()}


def _describe_columns(
    columns: list[Column], scaling: Scaling, rich: Enrichment, n_places: int
) -> Iterator[str]:
    treatment = (
        "as they are" if not scaling.scale else "standardised" if scaling.centre else "scaled, not centred"
    )
    groups: dict[str, list[str]] = defaultdict(list)
    for index, column in enumerate(columns):
        spelling = column.spelling
        if index < n_places:
            groups["Latitude and longitude, in degrees, with distances in km"].append(column.name)
        elif column.kind == "text":
            is_one_hot = index not in rich.replaced
            groups["Text" + ", one-hot" * is_one_hot].append(f"{column.name} ({column.width:,} levels)")
        elif column.kind == "date":
            order = f", {DATE_ORDERS[spelling.date_order]}" if spelling.date_order else ""
            groups[f"Dates and times{order}, in seconds, {treatment}"].append(column.name)
        else:
            comma = " with a decimal comma" if spelling.decimal == "," else ""
            name = f"{column.name} (in {spelling.unit})" if spelling.unit else column.name
            groups[f"Numbers{comma}, {treatment}"].append(name)
    groups |= describe_derived(rich.derived, columns)
    return (f"{title}: {listed(names)}." for title, names in groups.items())


def _describe_dropped(scan: TableScan, used: list[int]) -> Iterator[str]:
    roles = scan.roles
    if scan.n_weightless:
        yield f"Rows dropped for having no weight: {scan.n_weightless:,}."
    if scan.n_without_target:
        yield f"Rows dropped for having no target: {scan.n_without_target:,}."
    if scan.n_incomplete:
        cells = "empty cells" + " or an impossible coordinate" * bool(roles.lat_lon)
        yield f"Rows dropped for having {cells}: {scan.n_incomplete:,}."
    gaps = [f"{scan.features[index].name} ({scan.n_empty[index]:,})" for index in used if scan.n_empty[index]]
    if gaps:
        yield f"Empty cells{', filled with the mean' if roles.missing == 'mean' else ''}: {listed(gaps)}."


def _warn(scan: TableScan, used: list[ColumnReader]) -> None:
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


class StagedValues(Rows):
    """The staged columns `used`, with NaN for empty cells. `recodes` turns their spellings' codes into levels'."""

    is_checked = True

    def __init__(self, staged: Rows, used: list[int], recodes: dict[int, Vector]) -> None:
        super().__init__((len(staged), len(used)), staged.dtype, staged.name)
        self.staged, self.chunk_rows = staged, staged.chunk_rows
        self._recodes = {place: recodes[index] for place, index in enumerate(used) if index in recodes}
        self._used = None if used == list(range(staged.shape[1])) else used

    @property
    def row_bytes(self) -> int:
        return self.staged.row_bytes

    def stamp(self) -> Hashable | None:
        return self.staged.stamp()

    def take(self, indices: Indices) -> Matrix:
        return self.recoded(self.staged.take(indices))

    def _read(self, rows: slice, columns: slice) -> Matrix:
        return self.recoded(self.staged.read(rows))[:, columns]

    def recoded(self, staged: Matrix, order: Literal["K", "F"] = "K") -> Matrix:
        values = np.array(staged if self._used is None else staged[:, self._used], order=order)
        np.copyto(values, np.nan, where=values == EMPTY)
        for index, recode in self._recodes.items():
            codes = values[:, index]
            values[:, index] = np.where(np.isnan(codes), np.nan, recode[places_of(codes)])
        return values


class EncodedRows(Rows):
    """The features of staged values. Training rows come with the `Enrichment`, for the other folds' level effects."""

    def __init__(self, values: StagedValues, encoding: TableEncoding, rich: Enrichment | None) -> None:
        super().__init__((len(values.staged), encoding.n_features), np.float64, values.staged.name)
        self._values, self._encoding, self._rich = values, encoding, rich
        self.staged_bytes = values.staged.staged_bytes

    def stamp(self) -> Hashable | None:
        return self._values.staged.stamp()

    def take(self, indices: Indices) -> Matrix:
        X = np.empty((len(indices), self.shape[1]))
        self._encode(self._values.staged.take(indices), indices, EVERYTHING, X)
        return X

    def _read(self, rows: slice, columns: slice) -> Matrix:
        X = np.empty((max(rows.stop - rows.start, 0), len(range(*columns.indices(self.shape[1])))))
        for span in spans(len(X), 2 * self._values.staged.block_rows()):
            own = slice(rows.start + span.start, rows.start + span.stop)
            self._encode(self._values.staged.read(own), own, columns, X[span])
        return X

    def _encode(self, staged: Matrix, rows: slice | Indices, columns: slice, out: Matrix) -> None:
        """Write the features of these staged rows, a few at a time, so that the steps work inside the cache."""
        rich = self._rich
        size = min(max(CACHED_CELLS // self.shape[1], LEAST_ROWS), self._encoding.block_rows)
        folds = rich.folds[rows] if rich and rich.folds is not None else None
        for span in spans(len(staged), size):
            values, effects = self._values.recoded(staged[span], "F"), None
            if rich and folds is not None:
                effects = {
                    i: table[folds[span], places_of(values[:, i])] for i, table in rich.by_fold.items()
                }
            if columns == EVERYTHING:
                self._encoding.features(values, effects, out[span])
            else:
                out[span] = self._encoding.features(values, effects)[:, columns]
