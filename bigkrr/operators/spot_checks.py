"""The error of an inexact product K @ C, estimated from rows that are computed exactly."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, spans
from bigkrr.kernels.builtin import Builtin
from bigkrr.kernels.engine import engine_for
from bigkrr.kernels.formula import Metric
from bigkrr.kernels.kernel import Kernel, within
from bigkrr.kernels.metrics import DIFFERENCE_COLUMNS
from bigkrr.rows.sources import Rows
from bigkrr.solvers.solution import DualSolution
from bigkrr.solvers.vectors import LOCAL, Vectors, only_at, rowwise, space_of, take

SAMPLED_ROWS = 1000
EXTREMES = 4  # At each end of each column.

CHECKED_ROWS = 32, 512
CLOSE_CALL = 4  # Within this factor of tol, the few rows cannot tell.
TREE_COLUMNS = 3  # A tree checks its own products.
# Times the floor: what any two ways to sum a row differ by, and a few times the most that was seen to cancel.
USUAL_ROUNDING, WORST_ROUNDING = 4, 3000


def estimated_errors(
    C: Vectors, products: Vectors, sampled: Indices, extremes: Indices, exactly: Callable[[Indices], Matrix]
) -> Vectors:
    """Vectors with about the error's norms: random rows stand for all, and extreme ones for themselves."""
    sizes = (rowwise(_sizes, values) for values in (C, products))
    rows = np.union1d(sampled, np.concatenate([extremes, *map(extreme_rows, sizes)]))
    errors = take(products, rows) - exactly(rows)
    errors[np.isin(rows, sampled)] *= np.sqrt(products.shape[0] / len(sampled))
    return only_at(rows, errors, products)


def extreme_rows(values: Vectors) -> Indices:
    """The rows with the least and the greatest values, in each of a few stretches of the rows or of the blocks."""
    if (space := space_of(values)) is not LOCAL:
        return most_extreme(space.collect(_block_extremes, space.numbers(values), values))
    parts = spans(len(values), -(-len(values) // EXTREMES))
    return np.concatenate(
        [part.start + find(values[part], axis=0) for part in parts for find in (np.argmin, np.argmax)]
    )


def most_extreme(candidates: Iterable[tuple[Indices, Matrix]]) -> Indices:
    """`extreme_rows` among those that the blocks have put forward, each with its values."""
    rows, values = map(np.concatenate, zip(*candidates, strict=True))
    return rows[extreme_rows(values)]


def _block_extremes(numbers: Matrix, values: Matrix) -> tuple[Indices, Matrix]:
    places = extreme_rows(values)
    return numbers[places, 0], values[places]


def _sizes(values: Matrix) -> Matrix:
    return np.abs(values).sum(axis=1, keepdims=True)


def with_rounding_error(
    solution: DualSolution,
    floor: Vector,
    effect_of: Callable[[Matrix], Vector],
    kernel: Kernel,
    rows: Rows,
    tol: float,
    seed: int,
) -> DualSolution:
    """Add to a solution's residual and floor the error of distances that come from dot products.

    Those round an entry by up to a few hundred ε. A solve cannot see that, since it checks itself on the same
    entries. The error is measured only if it could reach `tol`. `effect_of` tells what errors in K c do to the
    residual, and `floor` what the usual rounding does.
    """
    if not ((WORST_ROUNDING * floor > tol).any() and _may_cancel(kernel, rows)):
        return solution
    C, engine = solution.coefficients, engine_for(kernel)

    def exactly(indices: Indices) -> Matrix:
        Z, sums = rows.take(indices), np.zeros((len(indices), C.shape[1]))
        for span in rows.spans():
            X = rows.read(span)
            # Nothing cancels in the distances to a row on its own.
            sums += np.hstack([engine.tile(X, Z[[one]]) for one in range(len(indices))]).T @ C[span]
        return sums

    order = np.random.default_rng([seed, 10]).permutation(len(rows))
    for count in CHECKED_ROWS:
        hidden = effect_of(estimated_errors(C, solution.products, order[:count], order[:0], exactly))
        hidden *= hidden > USUAL_ROUNDING * floor
        if not tol / CLOSE_CALL < hidden.max() < tol * CLOSE_CALL:
            break
    residual = np.hypot(solution.residual, hidden)
    is_lost = solution.stop == "tolerance" and (residual > tol).any()
    stop = "precision" if is_lost else solution.stop
    return replace(solution, residual=residual, floor=np.maximum(solution.floor, hidden), stop=stop)


def _may_cancel(kernel: Kernel, rows: Rows) -> bool:
    has_distances = any(
        isinstance(part, Builtin) and part.formula.metric == Metric.SQUARED for part in within(kernel)
    )
    return has_distances and rows.shape[1] > (TREE_COLUMNS if rows.is_sparse else DIFFERENCE_COLUMNS)
