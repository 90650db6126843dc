"""What a fit is given: encoded rows, and the encoding that made them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bigkrr.arrays import Vector
from bigkrr.data.encoding.encoding import Encoding
from bigkrr.data.encoding.moments import Moments
from bigkrr.data.encoding.sampling import Examples, Sampling
from bigkrr.data.staging import Stage
from bigkrr.data.tables.levels import UNSEEN, Levels, level_key
from bigkrr.errors import InputError
from bigkrr.rows.sources import Rows
from bigkrr.runtime.budget import Budget


@dataclass(frozen=True)
class TrainingSet:
    train: Examples
    test: Examples | None
    encoding: Encoding
    is_encoded_as_before: bool = False  # Whether the features are those of an earlier model.


@dataclass(frozen=True)
class Scaling:
    centre: bool = True
    scale: bool = True
    measure: bool = True  # The columns of a precomputed kernel are no features, and have no ranges to keep.

    def of(self, moments: Moments, names: Sequence[str] | None = None) -> tuple[Vector, Vector]:
        """Each column's offset and scale."""
        deviation = moments.deviation
        is_too_small = (deviation == 0) & ~moments.is_constant & self.scale
        for size, is_refused in (("large", ~np.isfinite(deviation)), ("small", is_too_small)):
            if is_refused.any():
                column = int(is_refused.argmax())
                name = f'"{names[column]}"' if names else column
                raise InputError(f"Column {name} holds numbers too {size} to square in float64. Rescale it.")
        # The rounding in a large constant must stay small too.
        of_constant = np.where(np.ptp(moments.ranges, axis=1) > 0, np.maximum(np.abs(moments.mean), 1), 1)
        return (
            moments.mean if self.centre else np.zeros_like(deviation),
            np.where(deviation > 0, deviation, of_constant) if self.scale else np.ones_like(deviation),
        )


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


def describe_rows(n_rows: int, train: Examples, test: Examples | None, sampling: Sampling) -> str:
    n_test = len(test.X) if test else 0
    note = f"Training rows: {len(train.X):,}"
    if len(train.X) + n_test < n_rows:
        note += f", drawn at random from {n_rows:,} (--max-rows {sampling.max_rows})"
    which = {"shuffled": "", "blocks": ", in whole blocks"}.get(sampling.order, " from the end")
    which += ", in whole groups" * sampling.is_grouped
    return f"{note}. Held out: {n_test:,}{which}." if test else f"{note}."
