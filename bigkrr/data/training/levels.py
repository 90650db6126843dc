"""The levels of text and the classes of a target: which spellings are one level, and how levels are numbered.

Oslo and oslo are one level, but AA, Aa and aa may stay apart.
"""

import shlex
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa

from bigkrr.arrays import Matrix, Vector
from bigkrr.data.staging import Stage
from bigkrr.data.tables.column_reader import ColumnReader
from bigkrr.data.tables.spelling import (
    UNSEEN,
    Levels,
    is_symbol,
    level_key,
    quoted,
)
from bigkrr.data.training.level_effects import (
    MOST_OTHERS,
    Categorical,
    additive_fit,
    leading_targets,
    linear_residuals,
    told_apart,
    with_interactions,
)
from bigkrr.data.training.scanning import TableScan
from bigkrr.data.training.training_set import Examples, RowSample
from bigkrr.errors import InputError
from bigkrr.rows.sources import Rows
from bigkrr.runtime.budget import Budget


class Respellings:
    """A feature's spellings stay apart if the target differs between them, and classes if the features do."""

    def __init__(self, scan: TableScan, sample: RowSample, ids: Sequence[int]) -> None:
        self._scan, self._sample = scan, sample
        usable = (i for i, reader in enumerate(scan.features) if reader.kind in ("number", "date", "text"))
        self._usable = [index for index in usable if index not in ids][:MOST_OTHERS]
        self.notes: list[str] = []

    def levels(self, index: int, counts: Vector) -> tuple[str, ...]:
        """The levels of a feature, from the number of training rows with each spelling."""
        return self._settled(self._scan.features[index], counts, index)

    def labels(self, counts: Vector) -> tuple[str, ...]:
        """The classes, from the number of training rows with each spelling."""
        reader = self._scan.targets[0]
        for word in reader.levels.doubtful:
            is_word = 1.0 * (self._sample.y[:, 0] == reader.levels.spellings.index(word))
            if is_word.any() and not told_apart(is_word, np.zeros(2, np.intp), self._features).any():
                raise InputError(
                    f'{self._scan.table.name}: in column "{reader.name}", {quoted(word)} could be a class or an '
                    f"empty cell.\nGive --real-values {shlex.quote(word)} if it is a class, or --na-values "
                    f"{shlex.quote(word)} if it is empty."
                )
        return self._settled(reader, counts, None)

    def _settled(self, reader: ColumnReader, counts: Vector, index: int | None) -> tuple[str, ...]:
        spellings, rule = reader.levels.spellings, self._scan.roles.spellings
        # A spelling that no training row has is in a set of its own.
        sets, keys = pd.factorize(
            np.array([level_key(one) if counts[code] else code for code, one in enumerate(spellings)], object)
        )
        has_several = np.bincount(sets) > 1
        stays_apart = has_several & (rule == "keep")
        if rule == "auto" and not self._scan.targets and reader.name in self._scan.earlier:
            known = Counter(map(level_key, self._scan.earlier[reader.name].levels))
            stays_apart = has_several & np.array([known[key] > 1 for key in keys])
        elif rule == "auto" and has_several.any():
            if index is None:
                stays_apart = told_apart(self._sample.y[:, 0], sets, self._features)
            elif self._scan.targets:
                stays_apart = told_apart(self._sample.values[:, index], sets, self._residuals(index))
            for one in (one for one in np.flatnonzero(has_several & ~stays_apart) if is_symbol(keys[one])):
                if len(set(sets[counts > 0])) == 1:  # Nobody keeps a column of one symbol.
                    stays_apart[one] = True
                elif index is None or not self._scan.targets:
                    raise InputError(
                        f'{self._scan.table.name}: in column "{reader.name}", {_pair(spellings, sets == one)} could '
                        "be one value or two.\nGive --spellings merge if they are one, or --spellings keep."
                    )
        for one in np.flatnonzero(stays_apart)[:1]:
            self.notes.append(f"Different levels of {reader.name}: {_pair(spellings, sets == one)}.")
        for one in np.flatnonzero(has_several & ~stays_apart)[:1]:
            warnings.warn(
                f'In column "{reader.name}", {_pair(spellings, sets == one)} count as one level.',
                stacklevel=2,
            )
        by_count = np.argsort(-counts, kind="stable")
        is_level = stays_apart[sets]
        is_level[by_count[np.unique(sets[by_count], return_index=True)[1]]] = True  # Each set's commonest.
        return sorted_levels([spellings[code] for code in np.flatnonzero(is_level & (counts > 0))])

    @cached_property
    def _features(self) -> Matrix:
        """The columns, and the products of the first few, in which classes that lie crosswise differ."""
        ranks = pd.DataFrame(self._sample.values[:, self._usable]).rank(pct=True)
        centred = (ranks - ranks.mean()).fillna(0).to_numpy()
        first, second = np.triu_indices(min(centred.shape[1], 6), 1)
        return np.column_stack([np.zeros(len(centred)), centred, centred[:, first] * centred[:, second]])

    def _residuals(self, index: int) -> Matrix:
        """What the other columns leave of the targets."""
        effects, residuals = self._fit
        others = self._sample.values[:, [other for other in self._usable if other != index]]
        return with_interactions(residuals + effects.get(index, 0), others)

    @cached_property
    def _fit(self) -> tuple[dict[int, Matrix], Matrix]:
        sample, readers = self._sample, self._scan.features
        # Numbers go first, so that a spelling that changed with the date gets none of the date's effect.
        numbers = [index for index in self._usable if readers[index].kind != "text"]
        order = [*numbers, *(index for index in self._usable if index not in numbers)]
        factors = [Categorical.of(sample.values[:, i], len(readers[i].levels.spellings)) for i in order]
        Y = linear_residuals(sample.values[:, numbers], leading_targets(sample.targets))
        effects, residuals = additive_fit(factors, Y, sample.weights)
        return dict(zip(order, effects, strict=True)), residuals


def _pair(spellings: Sequence[str], is_in_set: Vector) -> str:
    return " and ".join(quoted(spellings[code]) for code in np.flatnonzero(is_in_set)[1::-1])


def sorted_levels(levels: Iterable[str]) -> tuple[str, ...]:
    """Levels in the order of their features. Numbers sort by value."""

    def rank(level: str) -> tuple[float, str, str]:
        key = level_key(level)
        return float(key) if key.removeprefix("-").replace(".", "", 1).isdecimal() else np.inf, key, level

    return tuple(sorted(levels, key=rank))


def recoding(spellings: Sequence[str], levels: Sequence[str]) -> Vector:
    """The code among `levels` of each spelling, as at predict; and last, that of `UNSEEN` itself."""
    return np.array([*map(Levels(levels).code, spellings), UNSEEN], np.float64)


def count_codes(codes: Rows, n_levels: int) -> Vector:
    counts = np.zeros(n_levels, np.intp)
    for span in codes.spans():
        counts += np.bincount(codes.read(span)[:, 0].astype(np.intp), minlength=n_levels)
    return counts


def order_labels(
    train: Examples, test: Examples | None, spellings: Sequence[str], labels: Sequence[str], budget: Budget
) -> tuple[Examples, Examples | None]:
    """Renumber the targets, which are codes of `spellings`, as codes of the training rows' `labels`."""
    recode = np.nan_to_num(recoding(spellings, labels), nan=UNSEEN)
    if len(labels) < 2:
        raise InputError(f'The target has only one label, "{labels[0]}", so there is nothing to learn.')

    def recoded(examples: Examples) -> Examples:
        stage = Stage(budget, "y")
        for span in examples.y.spans():
            stage.put(span.start, recode[examples.y.read(span)[:, 0].astype(np.intp)])
        return replace(examples, y=stage.finish())

    return recoded(train), test and recoded(test)


def label_codes(values: Vector, levels: Levels) -> Vector:
    return levels.read(pa.array(values).cast(pa.string()))
