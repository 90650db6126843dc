"""The Vecchia preconditioner is definite and keeps solves short, wherever it has to live."""

from contextlib import closing, contextmanager
from pathlib import Path

import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.special import softmax

from bigkrr.errors import BudgetError
from bigkrr.kernels import Abel, Gaussian, Matern
from bigkrr.kernels.geometry import Radial
from bigkrr.preconditioners.tree_vecchia.sizing import expected_iterations
from bigkrr.preconditioners.tree_vecchia.tree_factors import TreeVecchia
from bigkrr.progress import Progress
from bigkrr.rows.sources import MemoryRows
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.cells import CellSpace
from bigkrr.runtime.connect import open_client, open_runtime
from bigkrr.solvers.newton import SoftmaxHessian, SoftmaxSystem
from bigkrr.solvers.system import RidgeSystem

N = 1500
RNG = np.random.default_rng(0)
SQUARE = RNG.random((N, 2))
LARGE = RNG.random((20_000, 2))
CLOUDS = {
    "line": RNG.random((N, 1)),
    "square": SQUARE,
    "cube": RNG.random((N, 3)),
    "clusters": SQUARE[RNG.integers(20, size=N)] + 1e-5 * RNG.normal(size=(N, 2)),
    "stations": SQUARE[(100 * RNG.random(N) ** 3).astype(int)],
    "far out": 1e9 + SQUARE,
    "ever closer": 0.9 ** np.arange(N)[:, None],
}
KERNELS = {
    "abel": (Abel(2), lambda X: np.exp(-2 * cdist(X, X))),
    "sum": (
        3 * Gaussian(5) + Abel(1),
        lambda X: 3 * np.exp(-5 * cdist(X, X) ** 2) + np.exp(-cdist(X, X)),
    ),
    "matern": (Matern(gamma=2, nu=1.5), lambda X: (1 + (r := 12**0.5 * cdist(X, X))) * np.exp(-r)),
    "gaussian": (Gaussian(30), lambda X: np.exp(-30 * cdist(X, X) ** 2)),
}


@contextmanager
def vecchia_on(X, kernel, client=None, memory=10**9, disk=10**9, listener=None, n_blocks=3):
    with open_runtime(client, Budget(), Progress(listener)) as runtime:
        runtime.allow(memory, disk)
        space = CellSpace(runtime, MemoryRows(X), Radial.of(kernel, X.shape[1]), min(n_blocks, len(X)))
        with closing(space), closing(TreeVecchia(space)) as vecchia:
            yield vecchia


def ridge(n, alpha, weights=None, fit_intercept=False):
    y = np.random.default_rng(1).normal(1, size=(n, 1))
    return RidgeSystem.of(y, np.array([alpha]), weights, fit_intercept)


def iterations(K, system, preconditioner):
    """Of textbook conjugate gradients, until every true residual is under 1e-6."""
    B, columns = system.right_side, np.arange(len(system.alphas))
    R, U, P, last = B, np.zeros(B.shape), 0, 1

    def times(V):
        return system.lower(K @ system.lift(V)) + system.alphas * V

    for count in range(1, 500):
        Z = preconditioner.apply(R, columns)
        P = Z + (R * Z).sum(axis=0) / last * P
        last, AP = (R * Z).sum(axis=0), times(P)
        step = last / (P * AP).sum(axis=0)
        U, R = U + step * P, R - step * AP
        if (np.linalg.norm(B - times(U), axis=0) <= 1e-6 * np.linalg.norm(B, axis=0)).all():
            return count
    return np.inf


@pytest.mark.parametrize("cloud", CLOUDS)
@pytest.mark.parametrize(
    ("name", "alpha"), [("abel", 1e-3), ("sum", 1e-3), ("matern", 0.1), ("gaussian", 0.1)]
)
@pytest.mark.slow
def test_solves_are_short(cloud, name, alpha):
    X, (kernel, gram), system = CLOUDS[cloud], KERNELS[name], ridge(N, alpha)
    with vecchia_on(X, kernel) as vecchia:
        assert iterations(gram(X), system, vecchia.for_system(system)) <= 20


def test_a_gamma_for_each_column():
    X, system = SQUARE * [1, 1e4], ridge(N, 1e-3)
    with vecchia_on(X, Gaussian([300, 3e-6])) as vecchia:
        assert iterations(np.exp(-300 * cdist(SQUARE, SQUARE) ** 2), system, vecchia.for_system(system)) <= 40


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_folds_penalties_and_targets_at_once(fit_intercept):
    rng, (kernel, gram) = np.random.default_rng(2), KERNELS["abel"]
    weights = np.column_stack([rng.random(N) < 0.8, SQUARE[:, 0] < 0.5, 10 ** rng.uniform(-12, 2, N)])
    alphas, groups = np.tile([1e-3, 1e-3, 1], 3), np.repeat([2, 0, 1], 3)
    system = RidgeSystem(rng.normal(5, size=(N, 9)), alphas, weights, groups, fit_intercept)
    with vecchia_on(SQUARE, kernel) as vecchia:
        preconditioner, some = vecchia.for_system(system), np.array([1, 2, 7])
        assert iterations(gram(SQUARE), system, preconditioner) <= 20
        whole = preconditioner.apply(system.right_side, np.arange(9))
        assert_allclose(preconditioner.apply(system.right_side[:, some], some), whole[:, some], atol=1e-7)


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_many_classes(fit_intercept):
    rng, (kernel, gram) = np.random.default_rng(3), KERNELS["abel"]
    hessian = SoftmaxHessian(softmax((SQUARE - 0.5) @ rng.normal(0, 10, (2, 4)), axis=1), np.ones((N, 1)))
    system = SoftmaxSystem(hessian, rng.normal(size=(N, 4)), 1e-3, fit_intercept)
    with vecchia_on(SQUARE, kernel) as vecchia:
        assert iterations(gram(SQUARE), system, vecchia.for_system(system)) <= 35


@pytest.mark.parametrize("n", [1, 2, 3, 300])
@pytest.mark.parametrize("cloud", ["square", "stations", "line"])
@pytest.mark.parametrize("alpha", [1e-200, 1e-9, 1e6])
def test_it_is_symmetric_and_definite(n, cloud, alpha):
    system = RidgeSystem.of(np.eye(n), np.full(n, alpha), None)
    with vecchia_on(CLOUDS[cloud][:n], Gaussian(0.5)) as vecchia:
        inverse = vecchia.for_system(system).apply(np.eye(n), np.arange(n))
    assert_allclose(inverse, inverse.T, atol=1e-12 * inverse.max())
    assert np.linalg.eigvalsh(inverse)[0] > (0 if alpha > 1e-10 else -1e-13 * inverse.max())


@pytest.mark.parametrize("n_blocks", [1, 13])
def test_branches_join_up(n_blocks):
    X, system = LARGE[:4000], ridge(4000, 1e-3)
    with vecchia_on(X, Abel(2), n_blocks=n_blocks) as vecchia:
        assert iterations(KERNELS["abel"][1](X), system, vecchia.for_system(system)) <= 14


def applied(vecchia, system):
    return vecchia.for_system(system).apply(system.right_side, np.arange(1))


@pytest.mark.parametrize("memory", [0, 2_000_000, 10**8])
def test_it_spills_and_frees(memory, where, tmp_path):
    homes = (
        [tmp_path] if where is None else where.run(lambda dask_worker: dask_worker.local_directory).values()
    )
    system, updates = ridge(len(LARGE), 1e-3), []

    def spilled():
        return {path for home in homes for path in Path(home).glob("*/vecchia-*/*/zarr.json")}

    with vecchia_on(LARGE, Abel(2)) as vecchia:
        expected = applied(vecchia, system)
    with (
        dask.config.set({"temporary-directory": str(tmp_path)}),
        vecchia_on(LARGE, Abel(2), where, memory, listener=updates.append) as vecchia,
    ):
        assert_allclose(applied(vecchia, system), expected)
        first = spilled()
        assert bool(first) == (memory < 10**8)
        applied(vecchia, ridge(len(LARGE), 1e-3))
        assert spilled() == first
        applied(vecchia, ridge(len(LARGE), 1))
        assert not spilled() & first
    assert not spilled()
    assert {update.phase for update in updates} == {"preconditioning"}


def test_no_room_at_all():
    with vecchia_on(SQUARE, Abel(2), None, 0, 0) as vecchia, pytest.raises(BudgetError, match="disk_limit"):
        vecchia.for_system(ridge(N, 1))


@pytest.mark.slow
def test_a_lost_worker_costs_time_only():
    system = ridge(len(LARGE), 1e-3)
    with open_client(workers=2) as client, vecchia_on(LARGE, Abel(2), client) as vecchia:
        preconditioner = vecchia.for_system(system)
        before = preconditioner.apply(system.right_side, np.arange(1))
        client.restart_workers([min(client.nthreads())])
        assert_allclose(preconditioner.apply(system.right_side, np.arange(1)), before)


@pytest.mark.parametrize("cloud", ["line", "square", "cube"])
@pytest.mark.parametrize(
    ("name", "alpha"), [("abel", 1e-3), ("matern", 0.01), ("gaussian", 1), ("gaussian", 1e-4)]
)
def test_the_planner_expects_about_as_many_iterations(cloud, name, alpha):
    X, (kernel, gram), system = CLOUDS[cloud], KERNELS[name], ridge(N, alpha)
    expected = expected_iterations(X[:500], N, Radial.of(kernel, X.shape[1]).terms, alpha, 1e-6)
    with vecchia_on(X, kernel) as vecchia:
        assert expected / 3 < iterations(gram(X), system, vecchia.for_system(system)) < 3 * expected
