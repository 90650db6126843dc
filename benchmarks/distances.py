"""Seeded problems with outliers, weights and small penalties, each fitted on centres and by a dense solve."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg

from benchmarks import oracle
from benchmarks.cases import Case


class Distances(NamedTuple):
    reported: float
    true: float


def on_hard_problems(seeds: range, most_rows: int) -> Iterator[Distances]:
    from bigkrr import ConvergenceError, KernelRidge

    for seed in seeds:
        random = np.random.default_rng(seed)
        case, X, y, weights = _problem(random, int(random.integers(most_rows // 2, most_rows)))
        model = KernelRidge(**case.parameters, route="centres", random_state=seed, progress=False)
        if seed % 2:
            model.set_params(n_centres=int(len(X) * 10 ** random.uniform(-2, -0.7)) + 1)
        else:
            model.set_params(max_distance=10 ** random.uniform(-2.5, -1))
        try:
            model.fit(X, y, weights)
        except ConvergenceError:  # A refusal claims no distance, so the same problem gets a fixed count.
            model.set_params(n_centres=len(X) // 4).fit(X, y, weights)
        gap = oracle.product(case, X, model.centres_, model.dual_coef_) - _exact(case, X, y, weights)
        true = max(_relative(gap, y, weights), _relative(gap, y, None))
        yield Distances(model.report_.distance, true)


def _problem(random: np.random.Generator, n: int) -> tuple[Case, np.ndarray, np.ndarray, np.ndarray]:
    p = int(random.integers(2, 9))
    X = random.standard_t(random.choice([3, 30]), (n, p))
    y = np.sin(X @ random.normal(0, p**-0.5, p)) + random.normal(0, 10 ** random.uniform(-2, -0.5), n)
    X[: random.integers(6)] *= 10 ** random.uniform(0.5, 2)
    wild = random.choice(n, random.integers(6))
    y[wild] += random.normal(0, 10 ** random.uniform(0, 1.5), len(wild))
    weights = np.exp(random.normal(0, random.choice([0, 1, 2.5]), n))
    kernel = str(random.choice(["rbf", "rbf", "matern", "abel"]))
    gamma, alpha = 10 ** random.uniform(-1.5, 0) / p, 10 ** random.uniform(-5, 0)
    return Case("hard", n, p, NotImplemented, kernel, gamma, alpha), X, y, weights


def _exact(case: Case, X: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    K = oracle.kernel(case, X, X)
    K.flat[:: len(K) + 1] += case.alpha / weights
    root = linalg.cho_factor(K, overwrite_a=True, check_finite=False)
    return y - case.alpha / weights * linalg.cho_solve(root, y)


def _relative(gap: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> float:
    spread = np.average((y - np.average(y, weights=weights)) ** 2, weights=weights)
    return float(np.sqrt(np.average(gap**2, weights=weights) / spread))
