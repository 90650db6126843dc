"""Centres, and the features φ = k(·, centres) L⁻ᵀ that they give, where L Lᵀ is their own Gram matrix."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from bigkrr.arrays import Block, Indices, Matrix, spans
from bigkrr.errors import InputError
from bigkrr.kernels.engine import Engine, finite
from bigkrr.operators.streamed.draws import Sample
from bigkrr.operators.streamed.scan import stacked
from bigkrr.operators.streamed.spaces import KernelFunctions, Space
from bigkrr.progress import Progress

JITTERS = 1e-13 * 100.0 ** np.arange(5)  # Of the diagonal. The later ones are for kernels with few digits.
LEAST_PIVOT = 1e-11  # Of its own diagonal entry.
REDUNDANT = 0.1  # A candidate is dropped if the others of its block leave only this share of its variance.
NEGATIVE = 1e-3  # No rounding makes a variance so negative.
NOT_DEFINITE = 'The kernel is not positive definite, so centres cannot approximate it. Leave route at "auto".'


@dataclass(frozen=True)
class Centres:
    indices: Indices
    functions: KernelFunctions
    whitener: Matrix

    @classmethod
    def of(cls, engine: Engine, indices: Indices, rows: Block, entry_flops: float = 0.0) -> "Centres":
        """Earlier centres keep their features, whatever follows them."""
        functions = KernelFunctions(engine, rows, entry_flops)
        if not len(indices):
            return cls(indices, functions, np.zeros((0, 0)))
        for jitter in JITTERS:
            gram = np.empty((len(indices), len(indices)))
            for span, tile in functions.tiles(rows):
                gram[span] = finite(tile)
            gram.flat[:: len(gram) + 1] *= 1 + jitter
            root, failed = lapack.dpotrf(gram.T, lower=True, overwrite_a=True)
            if not failed:
                return cls(indices, functions, lapack.dtrtri(root, lower=True, overwrite_c=True)[0].T)
        raise InputError(NOT_DEFINITE)

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def space(self) -> Space:
        return Space(self.functions, self.whitener)

    def extended(self, pool: Sample, count: int, seed: list[int], progress: Progress) -> "Centres":
        """To `count`, or until they explain the pool, by randomly pivoted Cholesky among its rows.

        A row is drawn in proportion to the variance that is left there, times the weight that it stands for.
        """
        engine, X, random = self.functions.engine, pool.rows.X, np.random.default_rng(seed)
        weights = pool.rows.weights[:, 0]
        masses = (weights + np.average(weights, weights=1 / pool.chances)) / pool.chances
        diagonal = finite(engine.kernel.diagonal(X.astype(np.float64, copy=False)))
        F, rank = np.empty((X.shape[0], count)), len(self)
        picked: list[int] = []
        for span in spans(len(F), 1024):
            F[span, :rank] = self.space.design(X[span])[:, 1:]
        left = diagonal - np.einsum("ij,ij->i", F[:, :rank], F[:, :rank])
        left[np.isin(pool.rows.indices, self.indices)] = 0
        while rank < count:
            progress.report("choosing centres", rank / count)
            # Negative variances show how many digits the kernel has.
            noise = -np.min(left / np.where(diagonal == 0, 1, np.abs(diagonal)))
            if noise > NEGATIVE:
                raise InputError(NOT_DEFINITE)
            floor = max(LEAST_PIVOT, 30 * noise) * diagonal
            if not len(open_rows := np.flatnonzero(left > floor)):
                break
            odds = (masses * left)[open_rows]
            clocks = random.exponential(size=len(left))[open_rows] / (odds / odds.max())
            drawn = open_rows[np.argsort(clocks)[: min(int(np.clip(rank // 4, 16, 256)), count - rank)]]
            known = F[drawn, :rank]
            scale = np.sqrt(np.maximum(floor[drawn], REDUNDANT * left[drawn]))
            block = (finite(engine.tile(X[drawn], X[drawn])) - known @ known.T) / scale / scale[:, None]
            kept, inverse = _independent(block)
            left[drawn[0]] *= bool(len(kept))  # Its variance was only rounding.
            if len(kept):
                new = slice(rank, rank + len(kept))
                remainder = engine.tile(X, X[drawn[kept]]) - F[:, :rank] @ known[kept].T
                F[:, new] = remainder @ (inverse / scale[kept, None])
                left -= np.einsum("ij,ij->i", F[:, new], F[:, new])
                left[drawn[kept]], rank = 0, new.stop
                picked.extend(drawn[kept])
        if not picked:
            return self
        del F
        indices = np.concatenate([self.indices, pool.rows.indices[picked]])
        return Centres.of(
            engine, indices, stacked([self.functions.centres, X[picked]]), self.functions.entry_flops
        )


def _independent(block: Matrix) -> tuple[Indices, Matrix]:
    """The candidates whose pivots stay above 1, in the order of their draw, and the inverse of their factor."""
    factor: Matrix = np.zeros(block.shape)
    kept: list[int] = []
    for index in range(len(block)):
        column = block[index, index:] - factor[: len(kept), index] @ factor[: len(kept), index:]
        if column[0] > 1:
            factor[len(kept), index:] = column / np.sqrt(column[0])
            kept.append(index)
    triangle = factor[: len(kept), kept]
    return np.array(kept, np.intp), lapack.dtrtri(triangle)[0] if kept else triangle
