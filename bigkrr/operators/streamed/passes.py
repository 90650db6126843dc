"""Repeated passes over the same rows. Each worker keeps its share, so a pass moves only arguments and results."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy import sparse

from bigkrr.arrays import Block, Indices, Matrix, dense, is_sparse, spans
from bigkrr.rows.blocks import Partition, RowBlocks
from bigkrr.rows.sources import Rows
from bigkrr.runtime.rounds import Call, Runtime, Slot, unique_name
from bigkrr.runtime.worker_cache import WorkerCache

TARGET_BYTES = 4_000_000  # In one block.
BATCH_ROWS, BATCH_FLOPS = 16_384, 2e10
# A long pass is cut into waves, for progress to show. Their number is capped, and so is the driver's traffic.
WAVE_FLOPS, MOST_WAVES = 5e11, 10


@dataclass(frozen=True)
class RowBatch:
    """Some of the rows that have weight, with their targets."""

    indices: Indices
    X: Block
    Y: Matrix
    weights: Matrix  # (rows, 1)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, rows: Indices | slice) -> "RowBatch":
        return RowBatch(self.indices[rows], self.X[rows], self.Y[rows], self.weights[rows])

    @classmethod
    def joined(cls, batches: Sequence["RowBatch"]) -> "RowBatch":
        return cls(*map(stacked, zip(*(vars(batch).values() for batch in batches), strict=True)))


def stacked(blocks: Sequence[Block]) -> Block:
    return sparse.vstack(blocks, format="csr") if is_sparse(blocks[0]) else np.concatenate(blocks)


class RowPasses:
    """Runs passes over X, with targets and weights that may be exchanged between passes."""

    def __init__(
        self, runtime: Runtime, X: Rows, n_columns: int, threads: int, busy_threads: float = math.inf
    ) -> None:
        """There are so many `threads` in all, and at most `busy_threads` in one worker."""
        self.runtime, self.n_rows = runtime, len(X)
        self._threads, self._busy_threads = threads, busy_threads
        size = min(X.block_rows(), max(TARGET_BYTES // (8 * n_columns), 1))
        if len(X) < 8 * size * threads:  # Then equal shares matter more than whole chunks.
            size = -(-len(X) // (threads * math.ceil(len(X) / (size * threads))))
        self._partition = Partition.even(len(X), size)
        self._sources: list[Rows | None] = [None] * 3
        self._names: list[str | None] = [None] * 3
        self._put(0, X)

    def use(self, Y: Rows, weights: Rows | None) -> None:
        self._put(1, Y)
        self._put(2, weights)

    def take(self, indices: Indices) -> RowBatch:
        X, Y, weights = self._sources
        assert X is not None and Y is not None  # noqa: PT018
        return _batch(
            indices, X.take(indices), Y.take(indices), None if weights is None else weights.take(indices)
        )

    def sum(self, phase: str, row_flops: float, task: Callable[..., Any], *arguments: Any) -> Any:
        """The sum of `task(batches, *arguments)` over shares of the rows. A task may return `None` for no rows."""
        n_waves = min(math.ceil(self.n_rows * row_flops / self._threads / WAVE_FLOPS), MOST_WAVES) or 1
        height = int(np.clip(BATCH_FLOPS / max(row_flops, 1), 256, BATCH_ROWS))
        run = partial(_run, task, tuple(self._names), self._partition, height)

        def make_calls(wave: int, slots: list[Slot]) -> list[Call]:
            slots = [slot for slot in slots if slot.thread < self._busy_threads]
            # A wave's blocks do not depend on the workers, which may change before the next.
            shares = self._partition.deal(len(slots))
            assignments = (share[(wave - share.start) % n_waves :: n_waves] for share in shares)
            return [
                Call(
                    slot,
                    run,
                    (assigned, *arguments),
                    [(name, i) for name in self._names if name for i in assigned],
                )
                for slot, assigned in zip(slots, assignments, strict=True)
                if assigned
            ]

        total, n_waves = None, min(n_waves, len(self._partition))
        for wave in range(n_waves):
            if phase:
                self.runtime.progress.report(phase, wave / n_waves)
            total = _add(total, self.runtime.run("pass", partial(make_calls, wave), _add))
        return total

    def close(self) -> None:
        self.runtime.forget(*filter(None, self._names))

    def _put(self, place: int, rows: Rows | None) -> None:
        if rows is self._sources[place]:
            return
        if old := self._names[place]:
            self.runtime.forget(old)
        self._sources[place], self._names[place] = rows, None
        if rows is not None:
            self._names[place] = name = unique_name("rows")
            self.runtime.provide(name, RowBlocks(rows, self._partition))


def total_of(parts: Iterator[Any]) -> Any:
    return reduce(_add, parts, None)


def _add(one: Any, other: Any) -> Any:
    if one is None or other is None:
        return other if one is None else one
    return tuple(map(operator.add, one, other)) if type(one) is tuple else one + other


def _batch(indices: Indices, X: Block, Y: Block, weights: Matrix | None) -> RowBatch:
    weights = np.ones((len(indices), 1)) if weights is None else weights
    return RowBatch(indices, X, np.asarray(dense(Y), np.float64), np.asarray(weights, np.float64))


def _run(
    task: Callable[..., Any],
    names: tuple[str | None, ...],
    partition: Partition,
    height: int,
    cache: WorkerCache,
    assigned: range,
    *arguments: Any,
) -> Any:
    def batches() -> Iterator[RowBatch]:
        for index in assigned:
            rows = partition.span(index)
            parts: list[Any] = [name and cache.fetch(name, index) for name in names]
            block = _batch(np.arange(rows.start, rows.stop), *parts)
            if not block.weights.all():
                block = block[np.flatnonzero(block.weights)]
            for span in spans(len(block), height):
                cache.check()
                yield block[span]

    return task(batches(), *arguments)
