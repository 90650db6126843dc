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
from bigkrr.tuning.learning.likelihood import Batch

POOL_ROWS = 200_000
POOL_BYTES = 128_000_000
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
    def of(cls, dataset: Dataset, memory: int, seed: int) -> "Pool":
        X, random = dataset.X, np.random.default_rng([seed, 5])
        most = int(
            np.clip(min(POOL_BYTES, memory // 8) // (X.row_bytes + dataset.Y.row_bytes), 50, POOL_ROWS)
        )
        rows, weights = random.choice(len(X), min(len(X), most), replace=False), dataset.weights
        own = np.ones(len(rows)) if weights is None else weights.take(rows)[:, 0].astype(np.float64)
        return cls(rows, X.take(rows).astype(np.float64), dense(dataset.Y.take(rows)).astype(np.float64), own)

    def __getitem__(self, places: Indices | slice) -> "Pool":
        return Pool(self.rows[places], self.X[places], self.Y[places], self.weights[places])

    def without(self, rows: Indices) -> "Pool":
        return self[np.flatnonzero(~np.isin(self.rows, rows))]

    def batches(self, link: Link, kernel: Kernel | None) -> list[Batch]:
        """Random rows, which show the long scales; and with a kernel, also rows that it finds near each other.

        Only those show the short scales and the noise, since a random sample has no close pairs.
        """
        count = len(self.rows)
        if count <= WHOLE_ROWS:
            chosen = [np.arange(count)]
        elif count <= WIDE_BATCHES * WHOLE_ROWS:
            chosen = (
                np.array_split(np.arange(count), WIDE_BATCHES) if kernel is None else self._near(kernel, 2)
            )
        else:
            chosen = list(np.arange(WIDE_BATCHES * WIDE_ROWS).reshape(WIDE_BATCHES, -1))
            if kernel is not None:
                near = self._near(kernel, -(-count // NEAR_ROWS))
                wanted = min(NEAR_BATCHES, len(near))
                chosen += [near[index] for index in (np.arange(wanted) * 2 + 1) * len(near) // (2 * wanted)]
        Y = standardised(link.to_function(self.Y)[:, :: 1 + (self.Y.shape[1] - 1) // MOST_TARGETS])
        weights = np.maximum(self.weights / self.weights.mean(), 1e-9)
        Y = Y[:, Y.any(axis=0) | ~Y.any()]
        return [Batch(self.X[places], Y[places], weights[places]) for places in chosen]

    def _near(self, kernel: Kernel, count: int) -> list[Indices]:
        geometry = Geometry(kernel, self.X[:1000])
        return bisect(
            np.vstack([geometry.place(self.X[span]) for span in spans(len(self.rows), 2000)]), count
        )
