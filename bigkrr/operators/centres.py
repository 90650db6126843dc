"""Nyström centres: choosing them among the rows, and estimating how far a fit on them is from the exact fit.

Centres give the features φ = k(·, centres) L⁻ᵀ, where L Lᵀ is their own Gram matrix.

With c = −w ℓ′ / α and e = (K − Φ Φᵀ) c, the fitted values differ by d = α (K W + α)⁻¹ e. So in the weighted
norm, 1 / ‖d‖² ≥ 1 / ‖e‖² + 1 / (α cᵀe). By duality the objective may stand in for ‖e‖².
One entry of e costs one row of K.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack

from bigkrr.arrays import Block, Indices, Matrix, Vector, spans
from bigkrr.errors import InputError
from bigkrr.kernels.engine import Engine, finite
from bigkrr.operators.streamed.passes import RowBatch, stacked, total_of
from bigkrr.operators.streamed.risk import Risk, ScaledLoss
from bigkrr.operators.streamed.sampling import Reservoir, Sample, TargetStatistics
from bigkrr.operators.streamed.spaces import KernelFunctions, Space
from bigkrr.progress import Progress
from bigkrr.solvers.descent import Descent

JITTERS = 1e-13 * 100.0 ** np.arange(5)  # Of the diagonal. The later ones are for kernels with few digits.
LEAST_PIVOT = 1e-11  # Of its own diagonal entry.
REDUNDANT = 0.1  # A candidate is dropped if the others of its block leave only this share of its variance.
NEGATIVE = 1e-3  # No rounding makes a variance so negative.
NOT_DEFINITE = 'The kernel is not positive definite, so centres cannot approximate it. Leave route at "auto".'

STANDARD_ERRORS = 3
ROBUST_DEVIATIONS = 4.5  # Median absolute ones: three standard deviations of a normal target.


@dataclass(frozen=True)
class Centres:
    """Chosen rows, the kernel's functions at them, and the whitener L⁻ᵀ."""

    indices: Indices
    functions: KernelFunctions
    whitener: Matrix

    @classmethod
    def of(cls, engine: Engine, indices: Indices, rows: Block, entry_flops: float = 0.0) -> "Centres":
        """Factorise these centres' Gram matrix. Earlier centres keep their features, whatever follows them."""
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
        """More centres, up to `count` or until they explain the pool, by randomly pivoted Cholesky among its rows.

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


def survey(
    risk: Risk, centres: Centres, point: Matrix, statistics: TargetStatistics, size: int, seed: list[int]
) -> Reservoir:
    """Sample plain rows, rows that are fitted badly, and rows that the centres cover badly.

    A row's true variance would cost r² to find. How well the centres interpolate √k(x, x) there costs r, and
    rises and falls with it.
    """
    functions, rows, scaled_loss = centres.functions, statistics.sample.rows, risk.scaled_loss
    heights = np.sqrt(functions.engine.kernel.diagonal(functions.centres.astype(np.float64)))
    B = np.column_stack(
        [centres.space.on_functions(point), centres.whitener @ (centres.whitener.T @ heights)]
    )
    slopes = scaled_loss.loss.gradient(
        scaled_loss.targets(rows), functions.times(rows.X, B[:, :-1]) + point[0]
    )
    usual = np.average(np.square(slopes), axis=0, weights=1 / statistics.sample.chances)
    arguments = (
        functions,
        scaled_loss,
        B,
        point[0],
        np.where(usual > 0, usual, 1),
        statistics.mean_weight,
        size,
        seed,
    )
    return risk.passes.sum("surveying the rows", risk.row_flops, _survey, *arguments)


def distances(
    risk: Risk, centres: Centres, state: Descent, statistics: TargetStatistics, checked: Sample
) -> Vector:
    """Each column's distance from the exact fit in its target's deviations: the weighted or plain RMS, if larger."""
    scaled_loss, rows, space, point = risk.scaled_loss, checked.rows, centres.space, state.point
    both = replace(centres.functions, centres=stacked([centres.functions.centres, rows.X]))
    B = np.vstack([space.on_functions(point), np.zeros((len(rows), point.shape[1]))])
    flops = risk.row_flops * both.width / max(len(centres), 1)
    sums = finite(risk.passes.sum("measuring the distance", flops, _products, both, scaled_loss, B, point[0]))
    design = space.design(rows.X)
    errors = (sums[len(centres) :] - design[:, 1:] @ space.on_features(sums[: len(centres)])) / risk.alphas
    squares = np.square(errors)
    weighted = _upper_totals(rows.weights * squares, checked.chances)[-1]
    # Other losses are flat at some rows, where nothing is known to shrink the error.
    if scaled_loss.is_quadratic:
        terms = rows.weights * (scaled_loss.targets(rows) - design @ point) * errors
        gap = _upper_totals(terms, checked.chances)[-1]
        assert state.value is not None
        gap, misfit = np.where(gap > 0, gap, np.inf), np.maximum(2 * state.value, 0)
        least = np.minimum(weighted, misfit)
        weighted = least / (1 + least / gap)
    found = [
        np.sqrt(total / spread.weight)
        * np.tile(scaled_loss.unit / _unit(scaled_loss, statistics, spread.unit), scaled_loss.repeats)
        for total, spread in (
            (weighted, statistics.weighted),
            (_plain(weighted, squares, checked), statistics.plain),
        )
    ]
    return np.maximum(*found)


def _plain(weighted: Vector, squares: Matrix, checked: Sample) -> Vector:
    """A bound on the unweighted distance.

    The weighted bound covers the rows above any one weight. A lighter one keeps all of its e, and may be moved as far
    again by the heavy rows around it.
    """
    order = np.argsort(checked.rows.weights[:, 0])
    lighter = 2 * _upper_totals(squares[order], checked.chances[order])
    with np.errstate(over="ignore"):
        heavier = np.vstack([weighted / checked.rows.weights[order], np.zeros(len(weighted))])
    return np.min(lighter + heavier, axis=0)


def _unit(scaled_loss: ScaledLoss, statistics: TargetStatistics, deviation: Vector) -> Vector:
    """The deviation that distances are set against. Wild targets, which a robust loss ignores, must not inflate it."""
    if scaled_loss.is_quadratic:
        return deviation
    Y = statistics.sample.rows.Y
    robust = ROBUST_DEVIATIONS * np.median(np.abs(Y - np.median(Y, axis=0)), axis=0)
    return np.where(robust > 0, np.minimum(robust, deviation), deviation)


def _upper_totals(terms: Matrix, chances: Vector) -> Matrix:
    """What none, one, two, … and all of the sampled terms stand for, by Horvitz and Thompson's estimate."""
    terms = terms / chances[:, None]
    variances = np.cumsum((1 - chances[:, None]) * np.square(terms), axis=0)
    totals = np.cumsum(terms, axis=0) + STANDARD_ERRORS * np.sqrt(variances)
    return np.vstack([np.zeros(terms.shape[1]), totals])


def _survey(
    batches: Iterator[RowBatch],
    functions: KernelFunctions,
    scaled_loss: ScaledLoss,
    B: Matrix,
    intercept: Vector,
    usual: Vector,
    mean_weight: float,
    size: int,
    seed: list[int],
) -> Reservoir | None:
    def with_odds(batch: RowBatch) -> tuple[RowBatch, Matrix]:
        values = finite(functions.times(batch.X, B))
        heights = np.sqrt(np.abs(functions.engine.kernel.diagonal(batch.X.astype(np.float64, copy=False))))
        slopes = scaled_loss.loss.gradient(scaled_loss.targets(batch), values[:, :-1] + intercept)
        misfit, gap = (np.square(slopes) / usual).max(axis=1), np.square(heights - values[:, -1])
        odds = np.column_stack([np.ones(len(batch)), misfit, gap * (1 + misfit)])
        return batch, (1 + batch.weights / mean_weight) * odds

    return Reservoir.among(map(with_odds, batches), size, seed)


def _products(
    batches: Iterator[RowBatch],
    functions: KernelFunctions,
    scaled_loss: ScaledLoss,
    B: Matrix,
    intercept: Vector,
) -> Matrix | None:
    return total_of(scaled_loss.descend(batch, functions, B, intercept)[1] for batch in batches)
