"""The solvers on their own, with K a dense matrix."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from bigkrr import ConvergenceError, PrecisionWarning
from bigkrr.preconditioners.low_rank.woodbury import DenseFactor, Woodbury
from bigkrr.preconditioners.ritz import Ritz
from bigkrr.solvers.direct import Factorisations, solve_directly
from bigkrr.solvers.iterative import Goal, Hint, Iterate, solve
from bigkrr.solvers.krylov import NegativeCurvature
from bigkrr.solvers.nogil_lapack import eigh_in_place
from bigkrr.solvers.solution import Fallback, require_convergence
from bigkrr.solvers.system import RidgeSystem
from tests import oracle

X, Y, _ = oracle.sample(80, targets=2)
K = oracle.gram(X, X, "rbf")
SYSTEM = RidgeSystem.of(Y, np.array([0.01, 1]), None)


class Dense:
    error_share = 0

    def __init__(self, K, rough=None):
        self.K, self.rough, self.sizes = K, K.astype(np.float32) if rough is None else rough, np.ones(len(K))

    def matmul(self, V, accuracy="verified"):
        return (self.rough if accuracy == "low" else self.K) @ V

    def invalidate(self):
        return False

    def tighten(self, factor):
        return False


def iterate(system=SYSTEM, operator=None, rank=20, goal=None, taken=Fallback.FLOAT64, state=None):
    operator = operator or Dense(K)

    def preconditioner(taken):
        if Fallback.INDEFINITE in taken:
            return Ritz(operator, system, rank, 0)
        return Woodbury(DenseFactor(K, rank), system)

    state = state or Iterate(np.zeros(system.Y.shape))
    return solve(system, operator, preconditioner, goal or Goal(1e-9), state, taken)


METHODS = {
    "direct": lambda system: solve_directly(system, Dense(K), Factorisations(K, np.ones(len(K)), True), 1e-9),
    "cg": iterate,
    "plain cg": lambda system: iterate(system, rank=0),
    "mixed": lambda system: iterate(system, taken=Fallback.NONE),
    "minres": lambda system: iterate(system, taken=Fallback.MINRES | Fallback.INDEFINITE | Fallback.FLOAT64),
}


@pytest.mark.parametrize("method", METHODS)
@given(seed=st.integers(0, 999), fit_intercept=st.booleans())
def test_columns_with_their_own_penalties_and_weights(method, seed, fit_intercept):
    random = np.random.default_rng(seed)
    weights, alphas, groups = (
        random.integers(0, 4, (80, 2)).astype(float),
        10 ** random.uniform(-2, 1, 3),
        np.array([0, 1, 0]),
    )
    targets = random.normal(size=(80, 3))
    solution = METHODS[method](RidgeSystem(targets, alphas, weights, groups, fit_intercept))
    assert solution.stop == "tolerance"
    assert_allclose(solution.products, K @ solution.coefficients, atol=1e-9)
    for column, group in enumerate(groups):
        c, b = oracle.solve(K, targets[:, column], alphas[column], weights[:, group], fit_intercept)
        assert_allclose(solution.products[:, column] + solution.intercept[column], K @ c + b, atol=1e-7)


def test_a_rough_product_that_misleads_gives_way():
    assert iterate(taken=Fallback.NONE).fallbacks == Fallback.NONE
    solution = iterate(operator=Dense(K, rough=oracle.gram(X, X, "rbf", gamma=0.4)), taken=Fallback.NONE)
    assert solution.fallbacks == Fallback.FLOAT64
    assert oracle.residual(K, Y[:, 0], 0.01, solution.coefficients[:, 0]) <= 1e-9


@pytest.mark.parametrize("taken", [Fallback.NONE, Fallback.FLOAT64])
@pytest.mark.parametrize("scale", [0, 1e-7, 0.5, -1, 100, np.nan])
def test_a_false_hint_changes_nothing(scale, taken):
    start = iterate(goal=Goal(1e-2)).coefficients
    state = Iterate(start.copy(), hint=Hint(scale * SYSTEM.residuals(start, K @ start)))
    solution = iterate(taken=taken, state=state)
    assert (solution.stop, solution.fallbacks) == ("tolerance", taken)
    for target, alpha in enumerate(SYSTEM.alphas):
        assert oracle.residual(K, Y[:, target], alpha, solution.coefficients[:, target]) <= 1e-9


def test_minres_takes_over_unless_the_matrix_has_to_be_definite():
    indefinite = Dense(K - 3 * oracle.gram(X, X, "rbf", gamma=5))
    solution = iterate(operator=indefinite)
    assert Fallback.MINRES in solution.fallbacks
    assert oracle.residual(indefinite.K, Y[:, 1], 1, solution.coefficients[:, 1]) <= 1e-9
    with pytest.raises(NegativeCurvature):
        iterate(operator=indefinite, goal=Goal(1e-9, is_definite=True))


def test_a_solve_that_is_cut_short_raises_and_can_go_on():
    state = Iterate(np.zeros(Y.shape))
    short = iterate(rank=0, goal=Goal(1e-9, max_iter=3), state=state)
    with pytest.raises(ConvergenceError, match="after 3 iterations") as caught:
        require_convergence(short, 1e-9)
    true = max(oracle.residual(K, Y[:, t], SYSTEM.alphas[t], short.coefficients[:, t]) for t in (0, 1))
    assert caught.value.residual == pytest.approx(true)
    rest = iterate(state=state)
    assert (rest.stop, rest.resumed_from, rest.history[0][0]) == ("tolerance", 3, 4)


def test_a_singular_matrix_gives_the_least_norm_and_a_warning():
    singular = X @ X.T
    system = RidgeSystem.of(Y, np.zeros(2), None)
    solution = solve_directly(system, Dense(singular), Factorisations(singular, np.ones(80), True), 1e-9)
    assert_allclose(solution.coefficients, np.linalg.pinv(singular, 1e-12) @ Y, atol=1e-10)
    with pytest.warns(PrecisionWarning, match="singular"):
        require_convergence(solution, 1e-9)


def test_eigenvalues():
    values, vectors = eigh_in_place(np.array(K, order="F"))
    assert_allclose(values, np.linalg.eigvalsh(K), atol=1e-12)
    assert_allclose(vectors * values @ vectors.T, K, atol=1e-12)
