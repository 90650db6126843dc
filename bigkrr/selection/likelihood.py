"""The Gaussian-process likelihood of a few subsets of the rows, and the parameters that maximise it.

The subsets count as independent, each with a mean of its own. Each target's amplitude is profiled out.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy import optimize

from bigkrr.arrays import Block, Matrix, Vector, column_dots
from bigkrr.kernels.engine import finite
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.selection.parametrised import ParametrisedKernel, Pullback
from bigkrr.solvers.nogil_lapack import cholesky_in_place, invert_in_place

BOUND = 9.0  # Of any parameter from zero.
NOISE = math.log(1e-9), math.log(1e3)
SCALE_PRICE = 2.0  # Nats for each column's scale, so that kernels with more and with fewer can be compared.
WORTHWHILE = 2e-4  # Nats a row, over a few steps.
PATIENCE = 3


@dataclass(frozen=True)
class Subset:
    """Rows whose likelihood is computed jointly."""

    X: Block
    Y: Matrix  # Standardised.
    weights: Vector  # Positive, and 1 on average.


@dataclass(frozen=True)
class Estimate:
    """The parameters and the noise that a likelihood gave."""

    theta: Vector
    noise: float  # Alpha, for a row of weight 1.
    cost: float = math.inf  # Nats a row, with the prior's.
    error: float = 1.0  # Of a row that is left out of its subset, in standard deviations.
    gain: float = 0.0  # By which the cost fell from that of the starting point.


class _Stop(Exception):
    """Leaves SciPy's optimiser from inside the objective."""


@dataclass(frozen=True)
class Terms:
    """What a subset's kernel matrix gives, with the noise added and the mean integrated out."""

    precision: Matrix  # Of the rows' contrasts.
    coefficients: Matrix
    log_determinant: float
    pullback: Pullback

    def gradient(self, G: Matrix, noise: float, weights: Vector) -> Vector:
        """The gradient in (theta, log noise), from a symmetric one in the matrix."""
        return np.append(self.pullback(G).theta, noise * (G.diagonal() / weights).sum())


def maximise(
    kernel: ParametrisedKernel,
    subsets: Sequence[Subset],
    start: Estimate,
    prior_deviation: float,
    steps: int,
    goes_on: Callable[[], bool],
    threads: int = 1,
) -> Estimate:
    """Maximise the likelihood times the prior by L-BFGS, in at most `steps` evaluations, while it `goes_on`.

    `prior_deviation` is that of the prior of each column's log scale, about the common one.
    """
    n_rows = sum(len(subset.Y) - 1 for subset in subsets)
    precisions = np.append(kernel.precisions(prior_deviation), 0)
    best = Estimate(start.theta, start.noise)
    costs: list[float] = []

    def objective(point: Vector) -> tuple[float, Vector]:
        nonlocal best
        if not (n_rows and goes_on()):
            raise _Stop
        theta, noise = point[:-1], math.exp(point[-1])
        cost, gradient, error = negative_log_likelihood(
            kernel, subsets, theta, noise, pool.map if len(subsets) > 1 else map
        )
        cost = (cost + precisions @ point**2 / 2 + SCALE_PRICE * kernel.is_column_scale.sum()) / n_rows
        if cost < best.cost:
            best = Estimate(theta.copy(), noise, cost, error, costs[0] - cost if costs else 0.0)
        costs.append(best.cost)
        is_flat = len(costs) > 2 * PATIENCE and costs[-1 - PATIENCE] - best.cost < WORTHWHILE
        if len(costs) >= steps or (is_flat and cost - best.cost < WORTHWHILE):
            raise _Stop
        return cost, (gradient + precisions * point) / n_rows

    point = np.append(start.theta, np.clip(math.log(start.noise), *NOISE))
    with single_threaded_blas(), ThreadPoolExecutor(threads) as pool, suppress(_Stop):
        bounds = [(-BOUND, BOUND)] * kernel.size + [NOISE]
        # The first step of a bounded search is as long as the gradient, which is short in these units.
        optimize.minimize(
            lambda point: tuple(10 * value for value in objective(point)),
            point,
            jac=True,
            method="L-BFGS-B",
            bounds=bounds,
        )
    return best


def negative_log_likelihood(
    kernel: ParametrisedKernel,
    subsets: Sequence[Subset],
    theta: Vector,
    noise: float,
    each: Callable[..., object],
) -> tuple[float, Vector, float]:
    """The negative log likelihood per target, its gradient in (theta, log noise), and the leave-one-out error."""
    terms: list[Terms] = list(each(lambda subset: terms_of(kernel, subset, theta, noise), subsets))  # type: ignore[call-overload]
    n_rows, n_targets = sum(len(subset.Y) - 1 for subset in subsets), subsets[0].Y.shape[1]
    squares = sum(column_dots(subset.Y, one.coefficients) for subset, one in zip(subsets, terms, strict=True))
    amplitudes = np.maximum(squares / n_rows, 1e-30)
    errors = np.vstack([one.coefficients / one.precision.diagonal()[:, None] for one in terms])

    def gradient(subset: Subset, one: Terms) -> Vector:
        G, scaled = one.precision, one.coefficients / np.sqrt(n_targets * amplitudes)
        G -= scaled @ scaled.T if n_targets > 1 else scaled * scaled.T
        return one.gradient(G, noise, subset.weights) / 2

    cost = (n_rows * np.log(amplitudes).mean() + sum(one.log_determinant for one in terms)) / 2
    return cost, sum(each(gradient, subsets, terms)), float(np.sqrt(np.mean(errors**2)))  # type: ignore[call-overload]


def terms_of(kernel: ParametrisedKernel, subset: Subset, theta: Vector, noise: float) -> Terms:
    K, pullback = kernel.evaluate(theta, subset.X)
    for jitter in (1e-13, 1e-8, 1e-3, len(K)):
        A = K.copy()
        A.flat[:: len(A) + 1] += noise / subset.weights + jitter * finite(np.abs(K.diagonal())).max()
        if cholesky_in_place(A.T):
            break
    log_determinant = 2 * np.log(A.diagonal()).sum()
    invert_in_place(A.T)
    P = np.where(np.tri(len(A), dtype=bool), A.T, A)
    sums = P.sum(axis=1)
    P -= sums[:, None] * (sums / sums.sum())
    return Terms(P, P @ subset.Y, log_determinant + math.log(max(sums.sum(), 1e-300)), pullback)
