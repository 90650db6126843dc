"""The tree's product against a dense one, on points that are hard to sort into boxes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from bigkrr.kernels import Abel, Gaussian, Matern
from bigkrr.kernels.engine import Engine
from bigkrr.kernels.geometry import Radial
from bigkrr.operators.tiles.tiled import TiledMatrix
from bigkrr.operators.tree.multipole import Grid, TreeProduct
from bigkrr.operators.tree.tree_matrix import TreeMatrix, sources_of, sums_at
from bigkrr.preconditioners.low_rank.woodbury import DenseFactor, Woodbury
from bigkrr.progress import Progress
from bigkrr.rows.blocks import Partition, RowBlocks
from bigkrr.rows.sources import MemoryRows
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.cells import CellSpace
from bigkrr.runtime.connect import open_runtime
from bigkrr.solvers.iterative import Goal, Iterate, solve
from bigkrr.solvers.system import RidgeSystem
from bigkrr.solvers.vectors import space_of
from tests import oracle

SHAPES = {
    "uniform": lambda random, n, d: random.random((n, d)),
    "grid": lambda random, n, d: random.integers(0, round(n ** (1 / d)), (n, d)) / 64,
    "clusters": lambda random, n, d: (
        random.random((4, d))[np.arange(n) % 4]
        + 10.0 ** -(1 + 3 * (np.arange(n) % 4))[:, None] * random.normal(size=(n, d))
    ),
    "duplicates": lambda random, n, d: random.random((n, d))[np.arange(n) * (np.arange(n) % 3 == 0)],
    "outliers": lambda random, n, d: random.standard_cauchy((n, d)) ** 3,
    "line": lambda random, n, d: 1e6 + random.random((n, 1)) * np.arange(d, 0, -1) * (np.arange(d) != 1),
    "one point": lambda random, n, d: np.full((n, d), 7.0),
}
PROFILES = {
    Gaussian: lambda r: np.exp(-(r**2)),
    Abel: lambda r: np.exp(-r),
    Matern: lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
}


def gram(Z, X, kind, scales):
    origin = np.median(X, axis=0)
    return PROFILES[kind](cdist((Z - origin) * scales, (X - origin) * scales))


def through_tree(kernel, X, Z, V, error, client=None, in_float32=False, memory=10**9, n_blocks=3):
    with ExitStack() as stack:
        runtime = stack.enter_context(open_runtime(client, Budget(), Progress()))
        runtime.allow(memory, 10**9)
        pool, radial = stack.enter_context(ThreadPoolExecutor(2)), Radial.of(kernel, X.shape[1])
        if Z is not None:
            return sums_at(Z, radial, sources_of(radial, X), V, error, runtime, pool)
        space = stack.enter_context(closing(CellSpace(runtime, MemoryRows(X), radial, min(n_blocks, len(X)))))
        out = space.scatter(np.zeros(V.shape))
        for grid in Grid.for_each_field(radial, X, np.vstack(space.bounds)):
            product = stack.enter_context(closing(TreeProduct(space, pool, grid)))
            product.add_to(out, space.scatter(V), error, in_float32)
        return space.gather(out)


def rms(values):
    return np.sqrt(np.mean(values**2))


@settings(max_examples=60)
@given(
    shape=st.sampled_from(list(SHAPES)),
    other=st.sampled_from([None, None, *SHAPES]),
    kind=st.sampled_from(list(PROFILES)),
    d=st.integers(1, 3),
    n=st.sampled_from([1, 50, 3000, 9000]),
    n_blocks=st.sampled_from([1, 3, 16]),
    log_scale=st.floats(-2, 3),
    seed=st.integers(0, 999),
)
@pytest.mark.slow
def test_any_points_and_any_targets(shape, other, kind, d, n, n_blocks, log_scale, seed):
    random = np.random.default_rng(seed)
    X, V, error = SHAPES[shape](random, n, d), random.normal(size=(n, 2)), 1e-4 if d == 3 else 1e-8
    Z = None if other is None else np.vstack([SHAPES[other](random, 5000, d), X[:50]])
    scales = 10 ** (log_scale + random.uniform(-1, 1, d))
    found = through_tree(kind(scales ** (1 + (kind is Gaussian))), X, Z, V, error, n_blocks=n_blocks)
    rows = np.r_[random.integers(len(found), size=300), -1]
    assert rms(found[rows] - gram((X if Z is None else Z)[rows], X, kind, scales) @ V) < 20 * error


@pytest.mark.parametrize(("d", "errors"), [(1, [1e-4, 1e-11]), (2, [1e-4, 1e-8, 1e-11]), (3, [1e-3, 1e-6])])
def test_the_error_follows_what_is_asked(d, errors):
    random = np.random.default_rng(0)
    X, V = random.random((12_000, d)), random.normal(size=(12_000, 1))
    right = gram(X[:300], X, Matern, 3) @ V
    found = [rms(through_tree(Matern(3), X, None, V, error)[:300] - right) for error in errors]
    assert (np.array(found) < 10 * np.array(errors)).all()
    assert d == 1 or found[0] > 100 * found[-1]  # On a line, this kernel's far field has an exact low rank.


@pytest.mark.parametrize("in_float32", [False, True])
def test_sums_with_different_stretches_and_many_columns(where, in_float32):
    random = np.random.default_rng(0)
    X, V = 1000 + random.random((13_000, 2)), random.normal(size=(13_000, 17))
    kernel = 2 * Abel([1, 30]) + Gaussian(9) + 0.5 * Matern(20)
    K = (
        2 * gram(X[:200], X, Abel, [1, 30])
        + gram(X[:200], X, Gaussian, 3)
        + 0.5 * gram(X[:200], X, Matern, 20)
    )
    found = through_tree(kernel, X, None, V, 1e-8, where, in_float32, memory=0)
    assert rms(found[:200] - K @ V) < (3e-5 if in_float32 else 2e-7)


class OnDriver:
    """A preconditioner of matrices, for the vectors of any space."""

    is_low_precision = False

    def __init__(self, preconditioner):
        self._preconditioner = preconditioner

    def apply(self, R, columns):
        return space_of(R).scatter(self._preconditioner.apply(space_of(R).gather(R), columns))


def solved(radial_of, kind, caplog):
    """With a tree that may be made for another kernel than the exact rows'."""
    X, y, _ = oracle.sample(2500, p=2)
    K, system = (
        oracle.gram(X, X, "abel", gamma=2),
        RidgeSystem.of(y[:, None], np.array([0.05]), None, has_targets=True),
    )
    with ExitStack() as stack, caplog.at_level("INFO", "bigkrr"):
        runtime = stack.enter_context(open_runtime(None, Budget(), Progress()))
        tiles = TiledMatrix(
            runtime, RowBlocks(MemoryRows(X), Partition.even(2500, 1250)), Engine(Abel(2), compiled=True)
        )
        space = CellSpace(runtime, MemoryRows(X), Radial.of(radial_of, 2), 3)
        matrix = stack.enter_context(kind(space, tiles, 1e-6, 1, 0))
        woodbury = OnDriver(Woodbury(DenseFactor(K, 600), system))
        solution = solve(
            system, matrix, lambda _: woodbury, Goal(1e-6), Iterate(np.zeros((2500, 1))), space=space
        )
    assert oracle.residual(K, y, 0.05, solution.coefficients[:, 0]) <= 1.1 * solution.residual[0] <= 1.1e-6
    return matrix


def test_too_coarse_an_order_is_found_out_and_raised(caplog):
    class Careless(TreeMatrix):
        def __init__(self, space, tiles, tol, gain, seed):
            super().__init__(space, tiles, 1e4 * tol, gain, seed)

    assert not solved(Abel(2), Careless, caplog).is_given_up
    assert "times the error allowed" in caplog.text


def test_a_tree_that_stays_wrong_gives_way_to_tiles(caplog):
    assert solved(Abel(2.001), TreeMatrix, caplog).is_given_up
    assert "tiles take over" in caplog.text
