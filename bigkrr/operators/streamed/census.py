"""The first pass: the targets' means and deviations, and a plain sample of the rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix, Vector, column_norms
from bigkrr.operators.streamed.draws import Draw, Sample
from bigkrr.operators.streamed.scan import Batch, Scan, total_of

SAMPLE_ROWS = 2048


@dataclass(frozen=True)
class Spread:
    """Of each target. Roots are kept, since squares could leave float64's range."""

    weight: float
    mean: Vector
    norm: Vector  # √Σ w (y − mean)²

    @classmethod
    def of(cls, Y: Matrix, weights: Matrix) -> "Spread":
        origin, total = Y[weights.argmax()], float(weights.sum())  # A constant has exactly no spread.
        mean = origin + (weights[:, 0] / total) @ (Y - origin)
        return cls(total, mean, column_norms(np.sqrt(weights) * (Y - mean)))

    def __add__(self, other: "Spread") -> "Spread":
        light, heavy = sorted((self, other), key=lambda one: one.weight)
        share, gap = light.weight / (light.weight + heavy.weight), light.mean - heavy.mean
        norm = np.hypot(np.hypot(light.norm, heavy.norm), gap * np.sqrt(share * heavy.weight))
        return Spread(light.weight + heavy.weight, heavy.mean + share * gap, norm)

    @property
    def unit(self) -> Vector:
        """The standard deviation; for a constant its size, or else 1."""
        sizes = np.where(self.mean == 0, 1, np.abs(self.mean))
        return np.where(self.norm > 0, self.norm / np.sqrt(self.weight), sizes)


@dataclass(frozen=True)
class Census:
    weighted: Spread
    plain: Spread  # Each row that has any weight counts once.
    sample: Sample

    @classmethod
    def take(cls, scan: Scan, seed: int) -> "Census":
        weighted, plain, draw = scan.sum("sampling the rows", 0, _count, SAMPLE_ROWS, seed)
        return cls(weighted, plain, draw.sample())

    @property
    def mean_weight(self) -> float:
        return self.weighted.weight / self.plain.weight


def _count(batches: Iterator[Batch], size: int, seed: int) -> tuple[Spread, Spread, Draw] | None:
    spreads: Any = None

    def with_odds() -> Iterator[tuple[Batch, Matrix]]:
        nonlocal spreads
        for batch in batches:
            ones = np.ones(batch.weights.shape)
            spreads = total_of(iter([spreads, (Spread.of(batch.Y, batch.weights), Spread.of(batch.Y, ones))]))
            yield batch, np.hstack([ones, batch.weights])

    draw = Draw.among(with_odds(), size, [seed, 0])
    return None if spreads is None or draw is None else (spreads[0], spreads[1], draw)
