"""Choose the rich encoding's further features, from a sample of the training rows."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, dense
from bigkrr.data.encoding.derived import CYCLES, DAY, Derived, IsEmpty, LevelEffects, Logarithm, Phase
from bigkrr.data.encoding.encoding import Column
from bigkrr.data.encoding.level_effects import FOLDS, Factor, leading_targets, learn_effects
from bigkrr.data.encoding.sampling import Examples, Sampling, number_groups
from bigkrr.data.encoding.scanning import Roles
from bigkrr.data.encoding.tails import is_straighter, suggest_link, warp_for
from bigkrr.data.tables.limits import MAX_LEVELS

SAMPLE_ROWS = 300_000
SAMPLE_BYTES = 48_000_000
TAIL_ROWS = 20_000
LEAST_EMPTY = 3
FEW_LEVELS = 12  # With more, one-hot features alone do not tell which levels are alike.
MOST_CLASSES = 20  # The commonest are the targets of the effects.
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
    columns: Sequence[Column],
    values_at: Callable[[Indices], Matrix],
    train: Examples,
    n_labels: int,
    sampling: Sampling,
    roles: Roles,
) -> Enrichment:
    """`values_at` gives these training rows' values, one for each column."""
    n_rows, random = len(train.X), np.random.default_rng([sampling.seed, 3])
    size = min(n_rows, SAMPLE_ROWS, max(SAMPLE_BYTES // (train.X.row_bytes + train.y.row_bytes), 100))
    chosen = random.choice(n_rows, size, replace=False)
    values, Y = np.asfortranarray(values_at(chosen)), np.asarray(dense(train.y.take(chosen)), np.float64)
    if n_labels:
        Y = 1.0 * (np.argsort(-np.bincount(Y[:, 0].astype(np.intp)))[: min(n_labels - 1, MOST_CLASSES)] == Y)
    found, plain_targets = Enrichment(), leading_targets(Y[:TAIL_ROWS])
    for index, column in enumerate(columns):
        cells = values[:, index]
        if LEAST_EMPTY <= np.count_nonzero(np.isnan(cells)) <= size - LEAST_EMPTY:
            found.derived.append(IsEmpty(index))
        if column.kind == "date":
            found.derived += (Phase(index, cycle) for cycle in _cycles_in(cells))
        elif column.name in roles.unscaled:
            continue
        elif roles.takes_logs and column.kind == "number" and (warp := warp_for(index, cells[:TAIL_ROWS])):
            found.derived.append(Logarithm(*warp))
            found.replaced += [index] * (not is_straighter(warp, cells[:TAIL_ROWS], plain_targets))
    found.replaced += [index for index, column in enumerate(columns) if len(column.levels) > MAX_LEVELS]
    if many := [index for index, column in enumerate(columns) if len(column.levels) > FEW_LEVELS]:
        found.folds = _folds(train, sampling, random)
        targets = leading_targets(Y if n_labels else suggest_link(train.y, Y).to_function(Y))
        weights = np.ones(size) if train.weights is None else train.weights.take(chosen)[:, 0] + 1e-300
        factors = [
            Factor.of_levels(cells, len(column.levels)) if column.levels else Factor.of_numbers(cells)
            for column, cells in zip(columns, values.T, strict=True)
        ]
        others = [factor for index, factor in enumerate(factors) if index not in many]
        tables = learn_effects([factors[i] for i in many], others, targets, weights, found.folds[chosen])
        found.by_fold = {index: table for index, table in zip(many, tables, strict=True) if table is not None}
        found.derived += (LevelEffects(i, table[-1, :-1].T.tolist()) for i, table in found.by_fold.items())
        found.derived += (
            LevelEffects(i, [[0.0] * len(columns[i].levels)])
            for i in found.idle
            if columns[i].name in roles.kept
        )
    return found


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
            "hour": np.ptp(seconds % DAY) > 0,
            "weekday": np.ptp(days % 7) > 0 and np.diff(days).min() < 7,
            "season": np.diff(days).min(initial=365) < 365,
        }
        turns = {cycle: np.ptp(seconds) / length for cycle, length in CYCLES.items()}
        yield from (cycle for cycle in CYCLES if varies[cycle] and turns[cycle] >= LEAST_TURNS[cycle])


def _folds(train: Examples, sampling: Sampling, random: np.random.Generator) -> Vector:
    """Rows that are held out together are in one fold here too."""
    if train.groups is not None:
        codes = number_groups(train.groups.read()[:, 0], "shuffled")
        return (random.permutation(codes.max() + 1) % FOLDS).astype(np.uint8)[codes]
    if sampling.order in ("ordered", "time"):
        return np.repeat(
            np.arange(FOLDS, dtype=np.uint8), np.diff(np.arange(FOLDS + 1) * len(train.X) // FOLDS)
        )
    return random.integers(FOLDS, size=len(train.X), dtype=np.uint8)
