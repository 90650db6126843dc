"""Which examples a fit is given: some are held out, and the rest may be thinned to a number of rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse

from bigkrr.arrays import Matrix, Vector, dense, spans
from bigkrr.data.staging import (
    MEMORY_SHARE,
    MINOR_SHARE,
    Joiner,
    Part,
    Stages,
    chosen_rows,
    part_size,
)
from bigkrr.data.training.training_set import EMPTY, Examples, require_rows, staged
from bigkrr.errors import InputError
from bigkrr.rows.copies import Copies, find_copies
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.rows.views import MarkedRows, Marks, StackedRows, Submatrix
from bigkrr.runtime.budget import Budget

LEAST_HELD_OUT_CAP = 20_000  # With max_rows, so many rows may still be held out: scoring them is cheap.

CopyFinder = Callable[[Rows, Rows], Copies | None]
PATCHES = 100
LEAST_ROWS = 10  # In a patch, on average.
SAMPLE_ROWS = 2000
MOST_COLUMNS = 1000
MANY_ROWS = 2_000_000  # Of more rows with copies, a hold-out is drawn without an integer for each.


# The training rows, the held-out rows, and how many there were before any thinning.
Split = tuple[Examples, Examples | None, int]


@dataclass(frozen=True)
class Sampling:
    """The share of the rows to hold out and in what `order`, and the most rows to train on."""

    holdout: float | None = None
    max_rows: int | None = None
    seed: int = 0
    order: str = "shuffled"  # Or "blocks". Any other holds out the last rows.
    is_grouped: bool = False

    @property
    def thins_as_it_reads(self) -> bool:
        """Whether only a sample is staged. The last rows, and a group's size, are known only at the end."""
        return bool(self.max_rows) and (not self.holdout or self._is_random)

    @property
    def _is_random(self) -> bool:
        return not self.is_grouped and self.order == "shuffled"

    def stage_and_split(
        self, parts: Iterable[Part], budget: Budget, name: str, find: CopyFinder = find_copies
    ) -> Split:
        """Stage these parts, and `split` them. With `thins_as_it_reads`, only a sample is staged."""
        if not self.thins_as_it_reads:
            return self.split(staged(parts, budget, name), budget, name, find)
        train, test, n_rows = self._thinned(filter(part_size, parts), None, budget, name)
        if test is not None:
            whole = _stacked(train, test)
            if copies := find(whole.X, whole.y):
                marks = self._marks(whole, copies, len(test.X) / len(whole.X))
                train, test, _ = self._thinned(whole.parts(), marks, budget, name)
        return train, test, n_rows

    def split(self, whole: Examples, budget: Budget, name: str, find: CopyFinder = find_copies) -> Split:
        """Hold rows out, with no second copy on disk. The copies that `find` finds of a row stay together with it."""
        n_rows = len(whole.X)
        if not self.holdout:
            return whole, None, n_rows
        copies = find(whole.X, whole.y)
        rule: Marks = partial(held_out, fraction=self.holdout, seed=self.seed)
        if copies or not self._is_random:
            marks = self._marks(whole, copies, self.holdout)
            if self.max_rows:
                return self._thinned(whole.parts(), marks, budget, name)
            if (cut := int(marks.argmax())) and marks[cut:].all():
                train, test = (partial(Submatrix, rows=span) for span in (slice(cut), slice(cut, None)))
                return whole.viewed(train), whole.viewed(test), n_rows
            rule = partial(_unpacked, np.packbits(marks))
        sides = [whole.viewed(partial(MarkedRows, marks=rule, wanted=is_held)) for is_held in (False, True)]
        self._require_both(len(sides[0].X), len(sides[1].X), name)
        return sides[0], sides[1], n_rows

    def _require_both(self, n_train: int, n_test: int, name: str) -> None:
        require_rows(n_train + n_test, name)
        if self.holdout and not (n_train and n_test):
            raise InputError(f"{name} has {n_train + n_test} row(s), too few for --holdout {self.holdout}.")

    def _thinned(self, parts: Iterable[Part], marks: Vector | None, budget: Budget, name: str) -> Split:
        """Stage samples of the training and the held-out rows. Without `marks`, those are drawn as the rows go by."""
        assert self.max_rows
        train = _Sample(self.max_rows, [self.seed, 1], budget)
        test = _Sample(max(self.max_rows, LEAST_HELD_OUT_CAP), [self.seed, 2], budget, MINOR_SHARE)
        n_rows = 0
        for part in parts:
            start, n_rows = n_rows, n_rows + part_size(part)
            if self.holdout:
                is_held = (
                    held_out(start, n_rows, self.holdout, self.seed) if marks is None else marks[start:n_rows]
                )
                test.put(chosen_rows(part, is_held))
                part = chosen_rows(part, ~is_held)
            train.put(part)
        self._require_both(train.n_rows, test.n_rows, name)
        return train.finish(), test.finish() if self.holdout else None, n_rows

    def _marks(self, whole: Examples, copies: Copies | None, fraction: float) -> Vector:
        """Which rows are held out. A copy goes where its original goes."""
        groups = None if whole.groups is None else whole.groups.read()[:, 0]
        groups, order = whole_units(whole.X, groups, self.order, self.seed)
        if copies is None:
            return held_out_whole(len(whole.X), groups, fraction, order, self.seed)
        if groups is None and order == "shuffled":
            if copies.n_rows <= MANY_ROWS:
                return held_out_whole(copies.n_rows, copies.codes, fraction, order, self.seed)
            marks = [held_out(span.start, span.stop, fraction, self.seed) for span in whole.X.spans()]
            return copies.aligned(np.concatenate(marks))
        groups = None if groups is None else np.delete(groups, copies.repeats)
        return copies.spread(
            held_out_whole(copies.n_rows - len(copies.repeats), groups, fraction, order, self.seed)
        )


def describe_rows(n_rows: int, train: Examples, test: Examples | None, sampling: Sampling) -> str:
    n_test = len(test.X) if test else 0
    note = f"Training rows: {len(train.X):,}"
    if len(train.X) + n_test < n_rows:
        note += f", drawn at random from {n_rows:,} (--max-rows {sampling.max_rows})"
    which = {"shuffled": "", "blocks": ", in whole blocks"}.get(sampling.order, " from the end")
    which += ", in whole groups" * sampling.is_grouped
    return f"{note}. Held out: {n_test:,}{which}." if test else f"{note}."


def _unpacked(bits: Vector, start: int, stop: int) -> Vector:
    return np.unpackbits(bits[start // 8 : -(-stop // 8)])[start % 8 :][: stop - start].view(bool)


def whole_units(X: Rows, groups: Vector | None, order: str, seed: int) -> tuple[Vector | None, str]:
    """The groups that are held out whole, and the order in which they are. Blocks are shuffled groups."""
    if order != "blocks":
        return groups, order
    if groups is not None:
        raise InputError("Blocks and groups both say which rows are held out together. Give one of them.")
    return _patches_of(X, seed), "shuffled"


def held_out_whole(n_rows: int, groups: Vector | None, fraction: float, order: str, seed: int) -> Vector:
    """Which rows are held out: the last ones, or whole groups with as nearly this share of the rows as can be."""
    if groups is None:
        n_held = round(fraction * n_rows)
        return np.repeat([False, True], [n_rows - n_held, n_held])
    codes = number_groups(groups, order)
    if not codes.any():
        raise InputError("All the rows are in one group, so none can be held out. Choose other --groups.")
    sizes = np.bincount(codes)
    ranks = (
        np.random.default_rng(seed).permutation(len(sizes)) if order == "shuffled" else np.arange(len(sizes))
    )
    trained = np.cumsum(sizes[np.argsort(ranks)])[:-1]
    return (ranks > np.abs(trained - (1 - fraction) * n_rows).argmin())[codes]


def number_groups(groups: Vector, order: str) -> Vector:
    """Each row's group as 0, 1, …, in the order of the groups' first rows."""
    codes = pd.factorize(np.asarray(groups), use_na_sentinel=False)[0]
    if order == "time" and (codes[1:] < codes[:-1]).any():
        raise InputError(
            "--split time needs the rows of each of the --groups to stand together, as those of a day do, but "
            "here a group comes back after another has begun. Leave out --groups to test on later rows, or "
            "--split time to test on new groups."
        )
    return codes


def held_out(start: int, stop: int, fraction: float, seed: int) -> Vector:
    """Which of these rows are held out: a random one of every 1 / fraction in turn.

    So the count is right to one row, although the number of rows is not known in advance.
    """
    runs = np.arange(max(int(start * fraction) - 1, 0), int(stop * fraction) + 2)
    edges = np.floor(np.append(runs, runs[-1] + 1) / fraction)
    draws = np.random.Generator(np.random.PCG64(seed).advance(int(runs[0]))).random(len(runs))
    chosen = (edges[:-1] + np.floor(draws * np.diff(edges))).astype(np.intp)
    is_held = np.zeros(stop - start, bool)
    is_held[chosen[(start <= chosen) & (chosen < stop)] - start] = True
    return is_held


class _Sample:
    """Keeps the `size` rows with the least random keys, and stages only rows that may yet be among them."""

    def __init__(self, size: int, seed: list[int], budget: Budget, share: float = MEMORY_SHARE) -> None:
        self.n_rows = 0
        self._size, self._budget, self._share = size, budget, share
        self._random = np.random.default_rng(seed)
        self._least = np.empty(0)
        self._keys: list[Vector] = []
        self._stages, self._joiner = Stages(budget, share), Joiner()

    def put(self, part: Part) -> None:
        self.n_rows += part_size(part)
        keys = self._random.random(part_size(part))
        self._least = np.append(self._least, keys)
        if len(self._least) > self._size:
            self._least = np.partition(self._least, self._size - 1)[: self._size]
        may_stay = keys <= self._least.max(initial=0)
        self._keys.append(keys[may_stay])
        for joined in self._joiner.put(chosen_rows(part, may_stay)):
            self._stages.put(len(self._keys), joined)

    def finish(self) -> Examples:
        for joined in self._joiner.rest():
            self._stages.put(len(self._keys), joined)
        examples = Examples(**self._stages.finish())
        if len(examples.X) <= self._size:
            return examples
        stays = np.concatenate(self._keys) <= self._least.max()
        return staged(_kept(examples.parts(), stays), self._budget, examples.X.name, share=self._share)


def _kept(parts: Iterable[Part], stays: Vector) -> Iterator[Part]:
    stop = 0
    for part in parts:
        yield chosen_rows(part, stays[stop : (stop := stop + part_size(part))])


def _stacked(first: Examples, second: Examples) -> Examples:
    def stack(*pair: Rows) -> Rows:
        if pair[0].is_sparse:
            return MemoryRows(sparse.vstack([rows.read() for rows in pair]))
        return StackedRows(pair)

    return Examples(
        **{name: rows and stack(rows, getattr(second, name)) for name, rows in vars(first).items()}
    )


def _patches_of(X: Rows, seed: int) -> Vector:
    """Each row's nearest among a few random ones, in standardised columns."""
    if X.shape[1] > MOST_COLUMNS:
        raise InputError(f"Blocks are cut in at most {MOST_COLUMNS:,} columns. Give groups instead.")
    chosen = np.random.default_rng([seed, 4]).choice(len(X), min(len(X), SAMPLE_ROWS), replace=False)
    sample = np.ma.masked_equal(dense(X.take(chosen)).astype(np.float64), EMPTY)
    mean, deviation = sample.mean(axis=0).filled(0), sample.std(axis=0).filled(0)

    def placed(values: Matrix) -> Matrix:
        return np.where(values == EMPTY, 0, values - mean) / np.where(deviation > 0, deviation, 1)

    centres = placed(sample.data[: int(np.clip(len(X) // LEAST_ROWS, 2, PATCHES))])
    squares = np.square(centres).sum(axis=1) / 2
    blocks = (dense(X.read(span)) for span in spans(len(X), min(X.block_rows(), 20_000)))
    return np.concatenate([(placed(b) @ centres.T - squares).argmax(axis=1).astype(np.uint8) for b in blocks])
