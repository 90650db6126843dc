"""A log determinant by stochastic Lanczos quadrature, of only what a low-rank preconditioner leaves."""

import math
from collections.abc import Callable

import numpy as np
from scipy import linalg

from bigkrr.arrays import EPSILON, Matrix, column_dots
from bigkrr.errors import ConvergenceError
from bigkrr.solvers.iterative import MAX_ITER
from bigkrr.solvers.krylov import NegativeCurvature
from bigkrr.solvers.system import KernelOperator, RidgeSystem, TallMatrix

PROBES = 32
SQUARED_TOL = 1e-7  # The quadrature's error falls with the residual's square.


def log_determinant(
    system: RidgeSystem,
    operator: KernelOperator,
    factor: TallMatrix,
    seed: int,
    observe: Callable[[float], None],
) -> tuple[float, float]:
    """log |A| and its standard error, for A = P S K S P + αI. With M = G Gᵀ + αI, it is log |M| + tr log M⁻¹A."""
    n, alpha, random = len(system.Y), float(system.alphas[0]), np.random.default_rng([seed, 10])
    values, vectors = (
        linalg.eigh(next(system.factor_products(factor))) if factor.rank else (np.zeros(0), np.eye(0))
    )
    shift = max(alpha, 100 * EPSILON * values.sum())
    values = np.maximum(values, 0)[:, None] + shift

    def spanned(C: Matrix) -> Matrix:
        return system.lower(factor.expand(C)) if factor.rank else np.zeros((n, C.shape[1]))

    def preconditioned(R: Matrix) -> Matrix:
        C = factor.project(system.lift(R)) if factor.rank else np.zeros((0, R.shape[1]))
        return (R - spanned(vectors @ (vectors.T @ C / values))) / shift

    # With covariance M, the probes point evenly in all directions once they are whitened.
    R = spanned(random.standard_normal((factor.rank, PROBES))) + math.sqrt(shift) * random.standard_normal(
        (n, PROBES)
    )
    P = preconditioned(R)
    squares, steps, ratios = [column_dots(R, P)], list[Matrix](), list[Matrix]()
    while (is_open := squares[-1] > SQUARED_TOL * squares[0]).any():
        observe(math.log(max((squares[-1] / squares[0]).max(), SQUARED_TOL)) / math.log(SQUARED_TOL))
        if len(steps) == MAX_ITER:
            raise ConvergenceError(
                "The likelihood's quadrature does not converge. Raise rank or alpha.", None, 1.0
            )
        AP = system.lower(operator.matmul(system.lift(P), "full")) + alpha * P
        if ((curvature := column_dots(P, AP))[is_open] <= 0).any():
            raise NegativeCurvature
        steps.append(np.divide(squares[-1], curvature, out=np.zeros(PROBES), where=is_open))
        R -= steps[-1] * AP
        Z = preconditioned(R)
        squares.append(column_dots(R, Z) * is_open)
        ratios.append(np.divide(squares[-1], squares[-2], out=np.zeros(PROBES), where=is_open))
        P = Z + ratios[-1] * P
    estimates = n * np.array(
        [_mean_logarithm(*pair) for pair in zip(np.array(steps).T, np.array(ratios).T, strict=True)]
    )
    known = np.log(values).sum() + (n - factor.rank) * math.log(shift)
    return float(known + estimates.mean()), float(estimates.std(ddof=1)) / math.sqrt(PROBES)


def _mean_logarithm(steps: Matrix, ratios: Matrix) -> float:
    """Gauss quadrature on the Lanczos matrix, which follows from conjugate gradient's coefficients."""
    steps = steps[steps > 0]
    carried = ratios[: len(steps) - 1] / steps[:-1]
    nodes, vectors = linalg.eigh_tridiagonal(1 / steps + np.append(0, carried), np.sqrt(carried / steps[:-1]))
    return float(vectors[0] ** 2 @ np.log(nodes))
