"""The leave-one-out error of a batch of rows, and the parameters that minimise it over fresh batches.

The Gaussian likelihood takes a region of one class for proof that there is no noise, and follows heavy tails. This
error does neither. It has a closed form, and so has its gradient (Rasmussen and Williams, section 5.4.2).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from bigkrr.arrays import Vector
from bigkrr.kernels.geometry import Geometry
from bigkrr.kernels.kernel import Kernel
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.selection.likelihood import BOUND, NOISE, Estimate, Subset, terms_of
from bigkrr.selection.parametrised import ParametrisedKernel

BATCH_ROWS = 256
STEPS = 160
SEARCH_STEPS = 20  # After so many, neighbours are looked for again, under the kernel as it is then.
LEARNING_RATE = 0.1
MOMENTUM, SQUARES_MOMENTUM = 0.9, 0.98


def squared_error(
    kernel: ParametrisedKernel, theta: Vector, noise: float, batch: Subset
) -> tuple[float, Vector]:
    """The weighted mean of the squared leave-one-out errors, and its gradient in (theta, log noise)."""
    terms = terms_of(kernel, batch, theta, noise)
    P, C, diagonal = terms.precision, terms.coefficients, terms.precision.diagonal()[:, None]
    errors = C / diagonal
    slopes = errors * batch.weights[:, None] * (2 / errors.size)
    squares = (slopes * errors).sum(axis=1, keepdims=True)
    rooted, pulled = P * np.sqrt(squares / diagonal), P @ (slopes / diagonal) / 2
    G = rooted.T @ rooted
    G -= np.hstack([pulled, C]) @ np.hstack([C, pulled]).T
    return float(squares.sum() / 2), terms.gradient(G, noise, batch.weights)


def minimise(
    kernel: ParametrisedKernel,
    subsets: Sequence[Subset],
    start: Estimate,
    prior_deviation: float,
    steps: int,
    goes_on: Callable[[], bool],
    threads: int = 1,
) -> Estimate:
    """Minimise the error, with the prior, by so many steps of Adam, while it `goes_on`.

    Each step takes a batch of random rows from the first subset, and one of neighbours. Those are the further subsets
    in turn, or if there are none, also from the first.
    """
    point = np.append(start.theta, math.log(start.noise))
    precisions = np.append(kernel.precisions(prior_deviation), 0) / len(subsets[0].Y)
    low, high = (
        np.append(np.full(kernel.size, side * BOUND), end) for side, end in zip((-1, 1), NOISE, strict=True)
    )
    mean, squares, error = np.zeros(len(point)), np.zeros(len(point)), math.nan
    batches = _batches(subsets, lambda: kernel.kernel(point[:-1]))
    with single_threaded_blas(), ThreadPoolExecutor(threads) as pool:
        for step in range(1, steps + 1):
            if not goes_on():
                break
            of_batch = partial(squared_error, kernel, point[:-1], math.exp(point[-1]))
            found, gradient = (
                np.mean(parts, axis=0) for parts in zip(*pool.map(of_batch, next(batches)), strict=True)
            )
            error = found if step == 1 else MOMENTUM * error + (1 - MOMENTUM) * found
            gradient = gradient / (2 * max(error, 1e-30)) + precisions * point
            mean += (1 - MOMENTUM) * (gradient - mean)
            squares += (1 - SQUARES_MOMENTUM) * (gradient**2 - squares)
            direction = (
                mean / (1 - MOMENTUM**step) / (np.sqrt(squares / (1 - SQUARES_MOMENTUM**step)) + 1e-12)
            )
            rate = LEARNING_RATE * (1 + math.cos(math.pi * (step - 1) / steps)) / 2
            point = np.clip(point - rate * direction, low, high)
    return Estimate(point[:-1], math.exp(point[-1]), error=math.sqrt(error) if error >= 0 else 1.0)


def _batches(subsets: Sequence[Subset], kernel: Callable[[], Kernel]) -> Iterator[list[Subset]]:
    """Pairs of batches: random rows, and rows that the present `kernel` finds near each other."""
    (pool, *given), random = subsets, np.random.default_rng(0)
    count, size = len(pool.Y), min(BATCH_ROWS, len(pool.Y))

    def taken(rows: Vector) -> Subset:
        return Subset(pool.X[rows], pool.Y[rows], pool.weights[rows])

    while True:
        if given:
            near = [given[index] for index in random.permutation(len(given))]
        else:
            points = Geometry.of(kernel(), pool.X[:1000]).place(pool.X)
            anchors = points[random.integers(count, size=SEARCH_STEPS)]
            distances = np.square(points).sum(axis=1) - 2 * anchors @ points.T
            near = [taken(np.sort(rows[:size])) for rows in np.argpartition(distances, size - 1)]
        for batch in near:
            yield [taken(random.choice(count, size, replace=False)), batch]
