"""Stage a stream of examples, with some held out and the rest thinned to a number of rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bigkrr.arrays import Block, Vector
from bigkrr.data.staging import Stage
from bigkrr.errors import InputError
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.runtime.budget import Budget

STAGED_BLOCK_BYTES = 12_000_000
LEAST_HELD_OUT_CAP = 20_000  # With max_rows, so many rows may still be held out: scoring them is cheap.

Part = tuple[Block, ...]  # The same rows of X, of y, and of the weights if there are any.


@dataclass(frozen=True)
class Examples:
    X: Rows
    y: Rows
    weights: Rows | None = None

    def parts(self) -> Iterator[Part]:
        members = [rows for rows in (self.X, self.y, self.weights) if rows is not None]
        for span in max(members, key=lambda rows: rows.row_bytes).spans():
            yield tuple(rows.read(span)[:, 0] if rows.is_vector else rows.read(span) for rows in members)


@dataclass(frozen=True)
class Sampling:
    holdout: float | None = None
    max_rows: int | None = None
    seed: int = 0

    def split(
        self, parts: Iterable[Part], budget: Budget, name: str
    ) -> tuple[Examples, Examples | None, int]:
        """The training rows, the held-out rows, and how many rows there were. Both keep their order."""
        train = _Sample(self.max_rows, [self.seed, 1], budget)
        test = _Sample(self.max_rows and max(self.max_rows, LEAST_HELD_OUT_CAP), [self.seed, 2], budget)
        n_rows = 0
        for part in parts:
            if not (size := part[0].shape[0]):
                continue
            if self.holdout:
                is_held = held_out(n_rows, n_rows + size, self.holdout, self.seed)
                test.put(_select(part, is_held))
                part = _select(part, ~is_held)
            train.put(part)
            n_rows += size
        if not n_rows:
            raise InputError(
                f"{name} has no rows to fit: none at all, or none left after dropping empty cells."
            )
        if self.holdout and not (train.n_rows and test.n_rows):
            raise InputError(f"{name} has {n_rows} row(s), too few for --holdout {self.holdout}.")
        return train.finish(), test.finish() if self.holdout else None, n_rows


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

    def __init__(self, size: int | None, seed: list[int], budget: Budget) -> None:
        self.n_rows = 0
        self._size, self._budget = size, budget
        self._random = np.random.default_rng(seed)
        self._least = np.empty(0)
        self._keys: list[Vector] = []
        self._stages = _Stages(budget)

    def put(self, part: Part) -> None:
        self.n_rows += part[0].shape[0]
        if self._size is not None:
            keys = self._random.random(part[0].shape[0])
            self._least = np.append(self._least, keys)
            if len(self._least) > self._size:
                self._least = np.partition(self._least, self._size - 1)[: self._size]
            may_stay = keys <= self._least.max(initial=0)
            self._keys.append(keys[may_stay])
            part = _select(part, may_stay)
        self._stages.put(part)

    def finish(self) -> Examples:
        examples = self._stages.finish()
        if self._size is None or len(examples.X) <= self._size:
            return examples
        stays = np.concatenate(self._keys) <= self._least.max()
        stages, start = _Stages(self._budget), 0
        for part in examples.parts():
            stages.put(_select(part, stays[start : start + part[0].shape[0]]))
            start += part[0].shape[0]
        return stages.finish()


class _Stages:
    """One `Stage` for each member of the parts, fed with blocks that are large enough to store."""

    def __init__(self, budget: Budget) -> None:
        self._stages = [Stage(budget, name) for name in ("X", "y", "sample_weight")]
        self._waiting: list[Part] = []
        self._bytes = self._order = self._members = 0

    def put(self, part: Part) -> None:
        self._waiting.append(part)
        self._bytes += sum(MemoryRows(block).nbytes for block in part)
        if self._bytes >= STAGED_BLOCK_BYTES:
            self._flush()

    def finish(self) -> Examples:
        self._flush()
        return Examples(*(stage.finish() for stage in self._stages[: self._members]))

    def _flush(self) -> None:
        for member, blocks in enumerate(zip(*self._waiting, strict=True)):
            join = sparse.vstack if sparse.issparse(blocks[0]) else np.concatenate
            self._stages[member].put(self._order, blocks[0] if len(blocks) == 1 else join(blocks))
            self._members = member + 1
        self._waiting, self._bytes, self._order = [], 0, self._order + 1


def _select(part: Part, chosen: Vector) -> Part:
    return tuple(block[np.flatnonzero(chosen)] for block in part)
