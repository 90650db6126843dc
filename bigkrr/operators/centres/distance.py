"""How far a fit on centres is from the exact one, from sampled rows of what the centres leave of K.

With c = −w ℓ′ / α and e = (K − Φ Φᵀ) c, the fitted values differ by d = α (K W + α)⁻¹ e. So in the weighted
norm, 1 / ‖d‖² ≥ 1 / ‖e‖² + 1 / (α cᵀe). By duality the objective may stand in for ‖e‖².
One entry of e costs one row of K.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bigkrr.arrays import Matrix, Vector
from bigkrr.kernels.engine import finite
from bigkrr.operators.centres.chosen import Centres
from bigkrr.operators.streamed.census import Census
from bigkrr.operators.streamed.draws import Draw, Sample
from bigkrr.operators.streamed.risk import Aim, Risk
from bigkrr.operators.streamed.scan import Batch, stacked, total_of
from bigkrr.operators.streamed.spaces import KernelFunctions
from bigkrr.solvers.descent import Descent

STANDARD_ERRORS = 3
ROBUST_DEVIATIONS = 4.5  # Median absolute ones: three standard deviations of a normal target.


def survey(risk: Risk, centres: Centres, point: Matrix, census: Census, size: int, seed: list[int]) -> Draw:
    """Draw plain rows, rows that are fitted badly, and rows that the centres cover badly.

    A row's true variance would cost r² to find. How well the centres interpolate √k(x, x) there costs r, and
    rises and falls with it.
    """
    functions, rows, aim = centres.functions, census.sample.rows, risk.aim
    heights = np.sqrt(functions.engine.kernel.diagonal(functions.centres.astype(np.float64)))
    B = np.column_stack(
        [centres.space.on_functions(point), centres.whitener @ (centres.whitener.T @ heights)]
    )
    slopes = aim.loss.gradient(aim.targets(rows), functions.times(rows.X, B[:, :-1]) + point[0])
    usual = np.average(np.square(slopes), axis=0, weights=1 / census.sample.chances)
    arguments = functions, aim, B, point[0], np.where(usual > 0, usual, 1), census.mean_weight, size, seed
    return risk.scan.sum("surveying the rows", risk.row_flops, _survey, *arguments)


def distances(risk: Risk, centres: Centres, state: Descent, census: Census, checked: Sample) -> Vector:
    """For each column, in units of its target's deviation: the larger of the weighted and the plain RMS."""
    aim, rows, space, point = risk.aim, checked.rows, centres.space, state.point
    both = replace(centres.functions, centres=stacked([centres.functions.centres, rows.X]))
    B = np.vstack([space.on_functions(point), np.zeros((len(rows), point.shape[1]))])
    flops = risk.row_flops * both.width / max(len(centres), 1)
    sums = finite(risk.scan.sum("measuring the distance", flops, _products, both, aim, B, point[0]))
    design = space.design(rows.X)
    errors = (sums[len(centres) :] - design[:, 1:] @ space.on_features(sums[: len(centres)])) / risk.alphas
    squares = np.square(errors)
    weighted = _upper_totals(rows.weights * squares, checked.chances)[-1]
    if aim.is_quadratic:  # Other losses are flat at some rows, where nothing is known to shrink the error.
        terms = rows.weights * (aim.targets(rows) - design @ point) * errors
        gap = _upper_totals(terms, checked.chances)[-1]
        assert state.value is not None
        gap, misfit = np.where(gap > 0, gap, np.inf), np.maximum(2 * state.value, 0)
        least = np.minimum(weighted, misfit)
        weighted = least / (1 + least / gap)
    found = [
        np.sqrt(total / spread.weight) * np.tile(aim.unit / _unit(aim, census, spread.unit), aim.repeats)
        for total, spread in ((weighted, census.weighted), (_plain(weighted, squares, checked), census.plain))
    ]
    return np.maximum(*found)


def _plain(weighted: Vector, squares: Matrix, checked: Sample) -> Vector:
    """The weighted bound covers the rows above any one weight. A lighter one keeps all of its e, and may be
    moved as far again by the heavy rows around it.
    """
    order = np.argsort(checked.rows.weights[:, 0])
    lighter = 2 * _upper_totals(squares[order], checked.chances[order])
    with np.errstate(over="ignore"):
        heavier = np.vstack([weighted / checked.rows.weights[order], np.zeros(len(weighted))])
    return np.min(lighter + heavier, axis=0)


def _unit(aim: Aim, census: Census, deviation: Vector) -> Vector:
    """Wild targets, which a robust loss ignores, must not make any model seem near."""
    if aim.is_quadratic:
        return deviation
    Y = census.sample.rows.Y
    robust = ROBUST_DEVIATIONS * np.median(np.abs(Y - np.median(Y, axis=0)), axis=0)
    return np.where(robust > 0, np.minimum(robust, deviation), deviation)


def _upper_totals(terms: Matrix, chances: Vector) -> Matrix:
    """What none, one, two, … and all of the sampled terms stand for, by Horvitz and Thompson's estimate."""
    terms = terms / chances[:, None]
    variances = np.cumsum((1 - chances[:, None]) * np.square(terms), axis=0)
    totals = np.cumsum(terms, axis=0) + STANDARD_ERRORS * np.sqrt(variances)
    return np.vstack([np.zeros(terms.shape[1]), totals])


def _survey(
    batches: Iterator[Batch],
    functions: KernelFunctions,
    aim: Aim,
    B: Matrix,
    intercept: Vector,
    usual: Vector,
    mean_weight: float,
    size: int,
    seed: list[int],
) -> Draw | None:
    def with_odds(batch: Batch) -> tuple[Batch, Matrix]:
        values = finite(functions.times(batch.X, B))
        heights = np.sqrt(np.abs(functions.engine.kernel.diagonal(batch.X.astype(np.float64, copy=False))))
        slopes = aim.loss.gradient(aim.targets(batch), values[:, :-1] + intercept)
        misfit, gap = (np.square(slopes) / usual).max(axis=1), np.square(heights - values[:, -1])
        odds = np.column_stack([np.ones(len(batch)), misfit, gap * (1 + misfit)])
        return batch, (1 + batch.weights / mean_weight) * odds

    return Draw.among(map(with_odds, batches), size, seed)


def _products(
    batches: Iterator[Batch], functions: KernelFunctions, aim: Aim, B: Matrix, intercept: Vector
) -> Matrix | None:
    return total_of(aim.descend(batch, functions, B, intercept)[1] for batch in batches)
