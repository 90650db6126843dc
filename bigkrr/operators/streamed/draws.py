"""Weighted samples of streamed rows, by priority sampling (Duffield, Lund and Thorup).

A row's luck follows from the seed and its number alone, so a sample does not depend on blocks or workers.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector
from bigkrr.operators.streamed.scan import Batch


def luck(indices: Indices, seed: Sequence[int]) -> Vector:
    """Uniform on (0, 1), by SplitMix64."""
    bits = indices.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits += np.random.SeedSequence(seed).generate_state(1, np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return ((bits >> np.uint64(12)) + 0.5) * 2.0**-52


@dataclass(frozen=True)
class Sample:
    """Rows, and the chance that each had of being drawn."""

    rows: Batch
    chances: Vector

    @property
    def masses(self) -> Matrix:
        """The weight that each row stands for."""
        return self.rows.weights / self.chances[:, None]


@dataclass(frozen=True)
class Draw:
    """For each of several kinds of odds, the `size` rows with the highest odds / luck. Draws can be added."""

    rows: Batch
    odds: Matrix  # (rows, kinds)
    priorities: Matrix
    bars: Vector  # The highest priority of each kind that was left out.
    size: int

    @classmethod
    def among(cls, batches: Iterable[tuple[Batch, Matrix]], size: int, seed: Sequence[int]) -> "Draw | None":
        waiting: list[Draw] = []
        for batch, odds in batches:
            bars = waiting[0].bars if waiting else np.zeros(odds.shape[1])
            waiting.append(
                cls(batch, odds, odds / luck(batch.indices, seed)[:, None], bars, size)._above(bars)
            )
            if sum(len(one.rows) for one in waiting[1:]) > size:
                waiting = [_joined(waiting)]
        return _joined(waiting) if waiting else None

    def __add__(self, other: "Draw") -> "Draw":
        return _joined([self, other])

    def narrowed(self, size: int) -> "Draw":
        if len(self.rows) <= size:
            return self._above(self.bars)
        return self._above(np.maximum(self.bars, np.partition(self.priorities, -size - 1, axis=0)[-size - 1]))

    def sample(self, size: int | None = None) -> Sample:
        """In the order of the rows."""
        draw = self.narrowed(size or self.size)
        shares = np.divide(draw.odds, draw.bars, out=np.sign(draw.odds), where=draw.bars > 0)
        order = np.argsort(draw.rows.indices)
        return Sample(draw.rows[order], np.minimum(shares.max(axis=1), 1)[order])

    def _above(self, bars: Vector) -> "Draw":
        kept = np.flatnonzero((self.priorities > bars).any(axis=1))
        return Draw(self.rows[kept], self.odds[kept], self.priorities[kept], bars, self.size)


def _joined(draws: Sequence[Draw]) -> Draw:
    odds, priorities = (
        np.concatenate([getattr(one, name) for one in draws]) for name in ("odds", "priorities")
    )
    bars, size = np.max([one.bars for one in draws], axis=0), draws[0].size
    return Draw(Batch.joined([one.rows for one in draws]), odds, priorities, bars, size).narrowed(size)
