"""The rows that the learning holds out to validate on."""

from dataclasses import dataclass

import numpy as np

from bigkrr.arrays import Indices, Vector, spans
from bigkrr.data.dataset import Dataset
from bigkrr.data.training.sampling import number_groups, whole_units
from bigkrr.errors import InputError
from bigkrr.operators.streamed.sampling import row_uniforms

SPLITS = "shuffled", "ordered", "time", "blocks"
SHARE = 0.2
MOST_ROWS = 10_000
SMALL_TABLE = 2000  # Rows. A fifth of so few tells too little, so each fifth is held out in turn.
SMALL_BYTES = 16_000_000  # Wider rows make five folds too slow.
HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 2_000_000


@dataclass(frozen=True)
class Holdout:
    """One fold: the rows that its fit leaves out, and those of them that are scored. Both are rising."""

    excluded: Indices
    scored: Indices
    is_series: bool = False  # Whether they follow each other in a series, so that their errors may too.
    # Of the excluded rows, if whole groups are held out. A group's errors are alike.
    groups: Indices | None = None


def make_holdouts(
    dataset: Dataset, groups: Vector | None, split: str, seed: int, most_rows: int = 2 * MOST_ROWS
) -> list[Holdout]:
    """One hold-out of a fifth of the rows, or for a small table each fifth in turn. At most `most_rows` are scored."""
    n, random = len(dataset.X), np.random.default_rng([seed, 6])
    is_small = n <= min(SMALL_TABLE, most_rows) and dataset.X.nbytes <= SMALL_BYTES
    groups, order = whole_units(dataset.X, groups, split, seed)
    if groups is None and not is_small:
        size = min(round(SHARE * n), MOST_ROWS, most_rows)
        rows = (
            np.sort(random.choice(n, size, replace=False)) if order == "shuffled" else np.arange(n - size, n)
        )
        return [Holdout(rows, rows, order != "shuffled")]
    codes = np.arange(n) if groups is None else number_groups(groups, order)
    if not codes.any():
        raise InputError("All the rows are in one group, so none can be held out. Choose other groups.")
    if order == "shuffled":
        codes = random.permutation(codes.max() + 1)[codes]
    sizes = np.bincount(codes)
    fifths = np.maximum(((np.cumsum(sizes) - sizes / 2) / n / SHARE).astype(np.intp), 1)
    fifths[np.cumsum(sizes) <= max(SHARE * n, sizes[0])] = 0
    folds = np.unique(fifths)[::-1]
    holdouts = []
    for fold in folds[: 1 if not is_small else min(3, len(folds) - 1) if order == "time" else None]:
        scored = np.flatnonzero(fifths[codes] == fold)
        excluded = np.flatnonzero(fifths[codes] >= fold) if order == "time" else scored
        scored = np.sort(random.permutation(scored)[: min(most_rows, 2 * MOST_ROWS)])
        holdouts.append(
            Holdout(excluded, scored, order != "shuffled", None if groups is None else codes[excluded])
        )
    return holdouts


def other_fifths(holdout: Holdout, n_rows: int) -> list[Holdout]:
    """Four random hold-outs that cover the rest of the rows."""
    rest = np.random.default_rng(0).permutation(np.delete(np.arange(n_rows), holdout.excluded))
    return [Holdout(np.sort(rows), np.sort(rows)) for rows in np.array_split(rest, 4)]


def dense_holdout(n_rows: int, seed: int) -> Holdout:
    """Random rows, so many that every region has dozens."""
    share, blocks = min(HELD_OUT_SHARE, MOST_HELD_OUT / n_rows), spans(n_rows, 1_000_000)
    numbers = (np.arange(span.start, span.stop) for span in blocks)
    rows = np.concatenate([own[row_uniforms(own, [seed, 15]) < share] for own in numbers])
    return Holdout(rows, np.sort(np.random.default_rng(seed).permutation(rows)[:MOST_ROWS]))
