"""The rows that learnt kernels are validated on."""

from dataclasses import dataclass

import numpy as np

from bigkrr.arrays import Indices, Vector
from bigkrr.data.dataset import Dataset
from bigkrr.data.encoding.sampling import number_groups, whole_units
from bigkrr.errors import InputError

SPLITS = "shuffled", "ordered", "time", "blocks"
SHARE = 0.2
MOST_ROWS = 10_000
SMALL_TABLE = 2000  # Rows. A fifth of so few tells too little, so each fifth takes its turn.
SMALL_BYTES = 16_000_000  # Wider rows make five turns too slow.


@dataclass(frozen=True)
class Holdout:
    """Rising row numbers."""

    excluded: Indices
    scored: Indices
    is_run: bool = False  # Whether they follow each other in a series, so that their errors may too.


def make_holdouts(
    dataset: Dataset, groups: Vector | None, split: str, seed: int, most_rows: int = 2 * MOST_ROWS
) -> list[Holdout]:
    """At most `most_rows` are scored in all."""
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
    turns = np.unique(fifths)[::-1]
    holdouts = []
    for turn in turns[: 1 if not is_small else min(3, len(turns) - 1) if order == "time" else None]:
        scored = np.flatnonzero(fifths[codes] == turn)
        excluded = np.flatnonzero(fifths[codes] >= turn) if order == "time" else scored
        holdouts.append(
            Holdout(
                excluded,
                np.sort(random.permutation(scored)[: min(most_rows, 2 * MOST_ROWS)]),
                order != "shuffled",
            )
        )
    return holdouts


def other_fifths(holdout: Holdout, n_rows: int) -> list[Holdout]:
    rest = np.random.default_rng(0).permutation(np.delete(np.arange(n_rows), holdout.excluded))
    return [Holdout(np.sort(rows), np.sort(rows)) for rows in np.array_split(rest, 4)]
