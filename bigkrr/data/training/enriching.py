"""Choose an encoding's further features, from a sample of the training rows."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bigkrr.arrays import Matrix, Vector
from bigkrr.data.encoding.encoding import (
    CYCLES,
    DAY,
    Column,
    Derived,
    IsEmpty,
    LevelEffects,
    Logarithm,
    Phase,
)
from bigkrr.data.tables.spelling import MAX_LEVELS, MAX_NAMED_LEVELS
from bigkrr.data.training.level_effects import (
    FOLDS,
    Categorical,
    leading_targets,
    learn_effects,
    told_apart,
    with_interactions,
)
from bigkrr.data.training.sampling import number_groups
from bigkrr.data.training.scanning import Roles
from bigkrr.data.training.tails import is_straighter, suggest_link, warp_for
from bigkrr.data.training.training_set import RowSample

TAIL_ROWS = 20_000
LEAST_EMPTY = 3
FEW_LEVELS = 12  # With more, one-hot features alone do not tell which levels are alike.
LEAST_TURNS = {"hour": 2, "weekday": 2, "season": 0.75}  # Over fewer, a phase only repeats the time itself.
TITLES = {
    "empty": "With a feature for whether the cell is empty",
    "log": "With a long tail, so on a logarithmic scale",
    "phase": "With the phases of their cycles",
    "effect": "With each level's effect on the target, learnt out of fold",
}


@dataclass
class Enrichment:
    derived: list[Derived] = field(default_factory=list)
    replaced: list[int] = field(default_factory=list)  # Columns that have only their derived features.
    folds: Vector | None = None  # Of each training row.
    by_fold: dict[int, Matrix] = field(default_factory=dict)  # By column, as `learn_effects` gives them.

    @property
    def idle(self) -> list[int]:
        """Columns of many levels, for which no effect was found."""
        return sorted(set(self.replaced) - {one.column for one in self.derived})

    def without_idle(self) -> "Enrichment":
        idle = self.idle

        def place(column: int) -> int:
            return column - bisect(idle, column)

        return Enrichment(
            [replace(one, column=place(one.column)) for one in self.derived],
            [place(column) for column in self.replaced if column not in idle],
            self.folds,
            {place(column): table for column, table in self.by_fold.items()},
        )


def enrich(
    columns: Sequence[Column], sample: RowSample, order: str, roles: Roles, one_hot: Sequence[str]
) -> Enrichment:
    """Choose the further features of these columns.

    The basic encoding derives only what stands in for text of too many levels. Columns in `one_hot` may have more.
    """
    found = Enrichment()
    limits = [MAX_NAMED_LEVELS if column.name in one_hot else MAX_LEVELS for column in columns]
    wide = [index for index, column in enumerate(columns) if len(column.levels) > limits[index]]
    for index in range(len(roles.lat_lon), len(columns)) if roles.is_rich else wide:
        column, cells = columns[index], sample.values[:, index]
        is_flag = np.fmin.reduce(cells) == np.fmax.reduce(cells)  # Its own feature tells whether it is empty.
        if LEAST_EMPTY <= np.count_nonzero(np.isnan(cells)) <= len(cells) - LEAST_EMPTY and not is_flag:
            found.derived.append(IsEmpty(index))
        if column.kind == "date":
            found.derived += (Phase(index, cycle) for cycle in _cycles_in(cells))
        may_warp = roles.takes_logs and column.kind == "number" and column.name not in roles.unscaled
        if may_warp and (warp := warp_for(index, cells[:TAIL_ROWS])):
            found.derived.append(Logarithm(*warp))
            plain_targets = leading_targets(sample.targets[:TAIL_ROWS])
            found.replaced += [index] * (not is_straighter(warp, cells[:TAIL_ROWS], plain_targets))
    found.replaced += wide
    many = [index for index, column in enumerate(columns) if len(column.levels) > FEW_LEVELS]
    if (many := many if roles.is_rich else wide) and roles.target:
        residuals = add_effects(found, columns, many, sample, order, roles.is_rich)
        for index in (
            i for i in wide if i not in found.by_fold and len(columns[i].levels) <= MAX_NAMED_LEVELS
        ):
            responses = with_interactions(residuals, np.delete(sample.values, wide, axis=1))
            if told_apart(sample.values[:, index], np.zeros(columns[index].width, np.intp), responses).any():
                found.replaced.remove(index)  # Its levels change what other columns do.
    found.derived += (IsEmpty(index) for index in found.idle if columns[index].name in roles.kept)
    return found


def add_effects(
    found: Enrichment,
    columns: Sequence[Column],
    many: list[int],
    sample: RowSample,
    order: str,
    has_link: bool,
) -> Matrix:
    """Learn the effects of the levels of the columns `many`. Returns what the others leave of the targets."""
    Y, factors = sample.targets, list(map(Categorical.of, sample.values.T, (len(c.levels) for c in columns)))
    found.folds = _folds(sample, order)
    if has_link and not sample.has_labels:
        Y = suggest_link(sample.train.y, Y).to_function(Y)
    others = [factor for index, factor in enumerate(factors) if index not in many]
    tables, residuals = learn_effects(
        [factors[i] for i in many], others, leading_targets(Y), sample.weights, found.folds[sample.rows]
    )
    found.by_fold = {index: table for index, table in zip(many, tables, strict=True) if table is not None}
    found.derived += (LevelEffects(i, table[-1, :-1].T.tolist()) for i, table in found.by_fold.items())
    return residuals


def describe_derived(derived: Sequence[Derived], columns: Sequence[Column]) -> dict[str, list[str]]:
    """Names under titles."""
    cycles: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for one in derived:
        cycles[TITLES[one.kind]][columns[one.column].name] += [one.cycle] if isinstance(one, Phase) else []
    return {
        title: [name + f" ({', '.join(own)})" * bool(own) for name, own in names.items()]
        for title, names in cycles.items()
    }


def _cycles_in(seconds: Vector) -> Iterator[str]:
    seconds = seconds[~np.isnan(seconds)]
    if len(seconds):
        days = np.unique(seconds // DAY)
        varies = {
            # A monthly mean is stamped with the middle of its month, at whatever hour that is.
            "hour": np.ptp(seconds % DAY) > 0 and not _are_monthly(seconds),
            "weekday": np.ptp(days % 7) > 0 and np.diff(days).min() < 7,
            "season": np.diff(days).min(initial=365) < 365,
        }
        turns = {cycle: np.ptp(seconds) / length for cycle, length in CYCLES.items()}
        yield from (cycle for cycle in CYCLES if varies[cycle] and turns[cycle] >= LEAST_TURNS[cycle])


def _are_monthly(seconds: Vector) -> bool:
    return bool(np.diff(np.unique(seconds)).min() >= 28 * DAY)


def _folds(sample: RowSample, order: str) -> Vector:
    """Rows that are held out together are in one fold here too, and a copy is in that of its original."""
    train, n_rows = sample.train, len(sample.train.X)
    if train.groups is not None:
        codes = number_groups(train.groups.read()[:, 0], "shuffled")
        folds = (sample.random.permutation(codes.max() + 1) % FOLDS).astype(np.uint8)[codes]
    elif order in ("ordered", "time"):
        folds = np.repeat(np.arange(FOLDS, dtype=np.uint8), np.diff(np.arange(FOLDS + 1) * n_rows // FOLDS))
    else:
        folds = sample.random.integers(FOLDS, size=n_rows, dtype=np.uint8)
    return sample.copies.aligned(folds) if sample.copies else folds
