"""Weighted samples of streamed rows, and the first pass, which also finds the targets' means and deviations.

Samples are drawn by priority sampling (Duffield, Lund and Thorup). A row's random number follows from the seed and
its position alone, so a sample does not depend on blocks or workers.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, column_norms
from bigkrr.operators.streamed.passes import RowBatch, RowPasses, total_of

SAMPLE_ROWS = 2048


def row_uniforms(indices: Indices, seed: Sequence[int]) -> Vector:
    """A random number in (0, 1) for each of these rows, by SplitMix64."""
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

    rows: RowBatch
    chances: Vector

    @property
    def masses(self) -> Matrix:
        """The weight that each row stands for."""
        return self.rows.weights / self.chances[:, None]


@dataclass(frozen=True)
class Reservoir:
    """For each of several kinds of odds, the `size` rows of highest priority: odds / a uniform. It can be added."""

    rows: RowBatch
    odds: Matrix  # (rows, kinds)
    priorities: Matrix
    thresholds: Vector  # The highest priority of each kind that was left out.
    size: int

    @classmethod
    def among(
        cls, batches: Iterable[tuple[RowBatch, Matrix]], size: int, seed: Sequence[int]
    ) -> "Reservoir | None":
        waiting: list[Reservoir] = []
        for batch, odds in batches:
            thresholds = waiting[0].thresholds if waiting else np.zeros(odds.shape[1])
            waiting.append(
                cls(batch, odds, odds / row_uniforms(batch.indices, seed)[:, None], thresholds, size)._above(
                    thresholds
                )
            )
            if sum(len(one.rows) for one in waiting[1:]) > size:
                waiting = [_joined(waiting)]
        return _joined(waiting) if waiting else None

    def __add__(self, other: "Reservoir") -> "Reservoir":
        return _joined([self, other])

    def narrowed(self, size: int) -> "Reservoir":
        if len(self.rows) <= size:
            return self._above(self.thresholds)
        return self._above(
            np.maximum(self.thresholds, np.partition(self.priorities, -size - 1, axis=0)[-size - 1])
        )

    def sample(self, size: int | None = None) -> Sample:
        """The sampled rows in their own order, with their chances."""
        draw = self.narrowed(size or self.size)
        shares = np.divide(draw.odds, draw.thresholds, out=np.sign(draw.odds), where=draw.thresholds > 0)
        order = np.argsort(draw.rows.indices)
        return Sample(draw.rows[order], np.minimum(shares.max(axis=1), 1)[order])

    def _above(self, thresholds: Vector) -> "Reservoir":
        kept = np.flatnonzero((self.priorities > thresholds).any(axis=1))
        return Reservoir(self.rows[kept], self.odds[kept], self.priorities[kept], thresholds, self.size)


def _joined(draws: Sequence[Reservoir]) -> Reservoir:
    odds, priorities = (
        np.concatenate([getattr(one, name) for one in draws]) for name in ("odds", "priorities")
    )
    thresholds, size = np.max([one.thresholds for one in draws], axis=0), draws[0].size
    return Reservoir(
        RowBatch.joined([one.rows for one in draws]), odds, priorities, thresholds, size
    ).narrowed(size)


@dataclass(frozen=True)
class TargetMoments:
    """The mean and the spread of each target. Roots are kept, since squares could leave float64's range."""

    weight: float
    mean: Vector
    norm: Vector  # √Σ w (y − mean)²

    @classmethod
    def of(cls, Y: Matrix, weights: Matrix) -> "TargetMoments":
        origin, total = Y[weights.argmax()], float(weights.sum())  # A constant has exactly no spread.
        mean = origin + (weights[:, 0] / total) @ (Y - origin)
        return cls(total, mean, column_norms(np.sqrt(weights) * (Y - mean)))

    def __add__(self, other: "TargetMoments") -> "TargetMoments":
        light, heavy = sorted((self, other), key=lambda one: one.weight)
        share, gap = light.weight / (light.weight + heavy.weight), light.mean - heavy.mean
        norm = np.hypot(np.hypot(light.norm, heavy.norm), gap * np.sqrt(share * heavy.weight))
        return TargetMoments(light.weight + heavy.weight, heavy.mean + share * gap, norm)

    @property
    def unit(self) -> Vector:
        """The standard deviation; for a constant its size, or else 1."""
        sizes = np.where(self.mean == 0, 1, np.abs(self.mean))
        return np.where(self.norm > 0, self.norm / np.sqrt(self.weight), sizes)


@dataclass(frozen=True)
class TargetStatistics:
    """What the first pass finds: the targets' moments, and a plain sample of the rows."""

    weighted: TargetMoments
    plain: TargetMoments  # Each row that has any weight counts once.
    sample: Sample

    @classmethod
    def take(cls, passes: RowPasses, seed: int) -> "TargetStatistics":
        weighted, plain, draw = passes.sum("sampling the rows", 0, _count, SAMPLE_ROWS, seed)
        return cls(weighted, plain, draw.sample())

    @property
    def mean_weight(self) -> float:
        return self.weighted.weight / self.plain.weight


def _count(
    batches: Iterator[RowBatch], size: int, seed: int
) -> tuple[TargetMoments, TargetMoments, Reservoir] | None:
    spreads: Any = None

    def with_odds() -> Iterator[tuple[RowBatch, Matrix]]:
        nonlocal spreads
        for batch in batches:
            ones = np.ones(batch.weights.shape)
            spreads = total_of(
                iter([spreads, (TargetMoments.of(batch.Y, batch.weights), TargetMoments.of(batch.Y, ones))])
            )
            yield batch, np.hstack([ones, batch.weights])

    draw = Reservoir.among(with_odds(), size, [seed, 0])
    return None if spreads is None or draw is None else (spreads[0], spreads[1], draw)
