"""A sample of the training rows in memory, and the batches that a likelihood takes from it."""

from dataclasses import dataclass

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, dense, spans
from bigkrr.data.dataset import Dataset
from bigkrr.data.encoding.tails import standardised
from bigkrr.kernels.geometry import Geometry
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.link import Link
from bigkrr.operators.families.grouping import bisect
from bigkrr.planning.room import USABLE, refusal
from bigkrr.routes.session import Session
from bigkrr.tuning.learning.likelihood import Batch

POOL_ROWS = 200_000
POOL_BYTES = 128_000_000
LEAST_ROWS = 100
SAMPLE_COPIES, MATRIX_BYTES = 10, 50_000_000
MOST_TARGETS = 64
WHOLE_ROWS = 600  # So few are one batch.
WIDE_ROWS, WIDE_BATCHES = 400, 2
NEAR_ROWS, NEAR_BATCHES = 200, 24


@dataclass(frozen=True)
class Pool:
    """A sample of the training rows, in random order."""

    rows: Indices
    X: Block
    Y: Matrix
    weights: Vector

    @classmethod
    def of(cls, dataset: Dataset, most_rows: int, seed: int) -> "Pool":
        X, random = dataset.X, np.random.default_rng([seed, 5])
        most = min(max(POOL_BYTES // (X.row_bytes + dataset.Y.row_bytes), LEAST_ROWS), POOL_ROWS, most_rows)
        rows, weights = random.choice(len(X), min(len(X), most), replace=False), dataset.weights
        own = np.ones(len(rows)) if weights is None else weights.take(rows)[:, 0].astype(np.float64)
        return cls(
            rows,
            X.take(rows).astype(np.float64, copy=False),
            dense(dataset.Y.take(rows)).astype(np.float64),
            own,
        )

    def places_without(self, rows: Indices) -> Indices:
        return np.flatnonzero(~np.isin(self.rows, rows))

    def choose(self, places: Indices, kernel: Kernel | None) -> list[Indices]:
        """Batches of these places: random rows, which show the long scales; and with a kernel, also rows that it
        finds near each other. Only those show the short scales and the noise, since a sample has no close pairs.
        """
        count = len(places)
        if count <= WHOLE_ROWS:
            return [places]
        if count <= WIDE_BATCHES * WHOLE_ROWS:
            return np.array_split(places, WIDE_BATCHES) if kernel is None else self._near(places, kernel, 2)
        chosen = list(places[: WIDE_BATCHES * WIDE_ROWS].reshape(WIDE_BATCHES, -1))
        if kernel is not None:
            near = self._near(places, kernel, -(-count // NEAR_ROWS))
            wanted = min(NEAR_BATCHES, len(near))
            chosen += [near[index] for index in (np.arange(wanted) * 2 + 1) * len(near) // (2 * wanted)]
        return chosen

    def batches(self, places: Indices, chosen: list[Indices], link: Link) -> list[Batch]:
        """The targets and weights are measured over `places`, among which the batches were `chosen`."""
        Y = standardised(link.to_function(self.Y[places])[:, :: 1 + (self.Y.shape[1] - 1) // MOST_TARGETS])
        weights = np.maximum(self.weights / self.weights[places].mean(), 1e-9)
        Y = Y[:, Y.any(axis=0) | ~Y.any()]
        return [Batch(self.X[own], Y[np.searchsorted(places, own)], weights[own]) for own in chosen]

    def _near(self, places: Indices, kernel: Kernel, count: int) -> list[Indices]:
        geometry = Geometry(kernel, self.X[places[:1000]])
        points = np.vstack([geometry.place(self.X[places[span]]) for span in spans(len(places), 2000)])
        return [places[own] for own in bisect(points, count)]


def rows_in_memory(dataset: Dataset, session: Session) -> int:
    """How many rows a sample may have. The learning holds several copies of one, beside its matrices."""
    row_bytes, free = dataset.X.row_bytes + dataset.Y.row_bytes, session.resources().driver_memory
    if (needed := MATRIX_BYTES + SAMPLE_COPIES * row_bytes * min(LEAST_ROWS, len(dataset.X))) > USABLE * free:
        raise refusal("Learning a kernel", needed, free)
    return int(USABLE * free - MATRIX_BYTES) // (SAMPLE_COPIES * row_bytes)
