"""What a residual hides when wide rows' distances come from dot products.

Those round an entry by up to a few hundred ε. A solve cannot see that, since it checks itself on the same entries.
"""

from dataclasses import replace

import numpy as np

from bigkrr.arrays import Indices, Matrix, column_norms, ratio
from bigkrr.kernels.builtin import Builtin
from bigkrr.kernels.engine import Engine
from bigkrr.kernels.formula import Metric
from bigkrr.kernels.kernel import Kernel
from bigkrr.kernels.mapped import within
from bigkrr.kernels.metrics import DIFFERENCE_COLUMNS
from bigkrr.operators.spot_checks import estimated_errors
from bigkrr.rows.sources import Rows
from bigkrr.solvers.solution import DualSolution
from bigkrr.solvers.system import System

CHECKED_ROWS = 32
# Times the floor: what any two ways to sum a row differ by, and a few times the most that was seen to cancel.
USUAL_ROUNDING, WORST_ROUNDING = 4, 3000


def with_cancellation(
    solution: DualSolution, system: System, kernel: Kernel, rows: Rows, tol: float, seed: int
) -> DualSolution:
    """With that error in its residual and its floor. It is measured only if it could reach `tol`."""
    if not ((WORST_ROUNDING * solution.floor > tol).any() and _may_cancel(kernel, rows)):
        return solution
    C, engine = solution.coefficients, Engine(kernel)

    def exactly(indices: Indices) -> Matrix:
        Z, sums = rows.take(indices), np.zeros((len(indices), C.shape[1]))
        for span in rows.spans():
            X = rows.read(span)
            # A row on its own is its tile's centre, so that nothing cancels.
            sums += np.hstack([engine.tile(X, z[None]) for z in Z]).T @ C[span]
        return sums

    sampled = np.random.default_rng([seed, 10]).permutation(len(rows))[:CHECKED_ROWS]
    errors = estimated_errors(C, solution.products, sampled, sampled[:0], exactly)
    hidden = ratio(column_norms(system.lower(errors)), column_norms(system.right_side))
    hidden *= hidden > USUAL_ROUNDING * solution.floor
    residual = np.hypot(solution.residual, hidden)
    is_lost = solution.stop == "tolerance" and (residual > tol).any()
    stop = "precision" if is_lost else solution.stop
    return replace(solution, residual=residual, floor=np.maximum(solution.floor, hidden), stop=stop)


def _may_cancel(kernel: Kernel, rows: Rows) -> bool:
    has_distances = any(
        isinstance(part, Builtin) and part.formula.metric == Metric.SQUARED for part in within(kernel)
    )
    return has_distances and rows.shape[1] > DIFFERENCE_COLUMNS and not rows.is_sparse
