"""Vectors in blocks behave as NumPy's matrices do, and the solver gives the dense answer on them."""

from contextlib import closing
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from bigkrr.kernels import Abel
from bigkrr.kernels.geometry import Radial
from bigkrr.progress import Progress
from bigkrr.rows.sources import MemoryRows
from bigkrr.runtime.block_vectors import Here
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.cells import CellSpace
from bigkrr.runtime.connect import open_runtime
from bigkrr.solvers.iterative import Goal, Iterate, solve
from bigkrr.solvers.solution import Fallback
from bigkrr.solvers.system import RidgeSystem
from bigkrr.solvers.vectors import VectorsLost, are_nonzero, dots, norms, only_at, sums, take
from tests import oracle

N = 60
FEW = np.array([59, 0, 31])
X, Y, _ = oracle.sample(N, targets=3)
K = oracle.gram(X, X, "abel", gamma=2)


def space_on(runtime):
    return closing(CellSpace(runtime, MemoryRows(X[:, :2]), Radial.of(Abel(), 2), 3))


@pytest.fixture
def space():
    with open_runtime(None, Budget(), Progress()) as runtime, space_on(runtime) as space:
        yield space


def forget(space):
    space.runtime.forget(space.epoch)


def test_arithmetic_views_and_reductions(where):
    def compute(V, ones):
        factors = np.array([2.0, 1e200, 1e-200])
        W = factors * V - ones * 0
        factors[:] = 0  # After the product was asked for.
        view, copy = V[:, 1:], V[:, np.array([0])]
        view += ones
        copy *= 7
        V[:, np.array([False, False, True])] = 0
        spread = only_at(FEW, np.arange(3.0)[:, None], V)
        return V, [
            *norms(W),
            *dots((V, V), (copy, V)),
            are_nonzero(V),
            *sums(V),
            *take(V, FEW),
            *sums(V * spread),
        ]

    ones = np.broadcast_to(1.0, (N, 1))
    with open_runtime(where, Budget(), Progress()) as runtime, space_on(runtime) as space:
        (V, found), (right, expected) = compute(*map(space.scatter, (Y, ones))), compute(Y.copy(), ones)
        assert_array_equal(space.gather(V), right)
    assert_allclose(found, expected, rtol=1e-13)


def test_the_blocks_free_what_the_driver_drops(space):
    def count(here):
        return [len(held) for held in here.cache.notes(space.epoch).values()]

    def sizes():
        space.run()
        return {size for sizes in space.collect(count, Here) for size in sizes}

    space.gather(space.scatter(Y))
    (before,), V = sizes(), space.scatter(Y)
    for _ in range(5):
        V = 2 * V + 1
    space.gather(V)
    assert sizes() == {before + 1}


def test_each_block_gets_its_message_from_every_block(where):
    def messages(here, label):
        return [(label, here.block, other) for other in range(3)]

    with open_runtime(where, Budget(), Progress()) as runtime, space_on(runtime) as space:
        exchanges = {label: space.exchange(messages, Here, label) for label in "ab"}
        for label, received in exchanges.items():
            expected = [[(label, sender, block) for sender in range(3)] for block in range(3)]
            assert list(space.collect(list, received)) == expected


@settings(max_examples=25)
@given(n=st.integers(7, 30_000), n_blocks=st.integers(1, 7), levels=st.sampled_from([1, 3, 10**9]))
def test_cells_are_even_and_apart_however_many_rows_are_equal(n, n_blocks, levels):
    rows = np.sort(np.random.default_rng(n).integers(levels, size=(n, 2)), axis=0).astype(float)
    np.random.default_rng(0).shuffle(rows[:, 1])
    with open_runtime(None, Budget(), Progress()) as runtime:
        space = CellSpace(runtime, MemoryRows(rows), Radial.of(Abel(), 2), n_blocks)
        assert_array_equal(space.gather(space.rows), rows)
        assert_allclose(list(space.collect(len, space.rows)), n / n_blocks, rtol=0.1, atol=1)
        for one, other in combinations(space.bounds, 2):
            assert ((one[1] <= other[0]) | (other[1] <= one[0])).any()


def test_a_matrix_of_the_driver_and_single_rows_are_refused(space):
    V = space.scatter(Y)
    with pytest.raises(ValueError, match="broadcast"):
        V + Y
    with pytest.raises(IndexError, match="columns only"):
        V[:5, :]


def test_lost_vectors_are_never_taken_for_others(space):
    V = space.scatter(Y)
    space.gather(V)
    forget(space)
    first, second = norms(V), norms(V)
    for use in (lambda: next(first), lambda: next(second), lambda: space.scatter(Y) + V):
        with pytest.raises(VectorsLost):
            use()
    assert_array_equal(space.gather(space.scatter(Y)), Y)


class Dense:
    """K, and no preconditioner, for the vectors of a space."""

    sizes, error_share, rank, is_low_precision = np.ones(N), 0.0, 0, False

    def __init__(self, space):
        self.space = space

    def matmul(self, V, accuracy="verified"):
        return self.space.scatter(K @ self.space.gather(V))

    def error_estimate(self, C, products):
        return None

    def apply(self, R, columns):
        return 1 * R


def solved(space, taken, observe):
    weights, alphas = np.arange(N) % 4.0, np.array([0.3, 1, 30])
    system, dense = RidgeSystem.of(Y + 9, alphas, weights, True, has_targets=True), Dense(space)
    start = Iterate(np.zeros(Y.shape))
    solution = solve(system, dense, lambda _: dense, Goal(1e-8), start, taken, observe, space)
    for column, alpha in enumerate(alphas):
        c, b = oracle.solve(K, Y[:, column] + 9, alpha, weights, True)
        assert_allclose([*solution.coefficients[:, column], solution.intercept[column]], [*c, b], atol=1e-6)
    return solution


@pytest.mark.parametrize("taken", [Fallback.FLOAT64, Fallback.FLOAT64 | Fallback.MINRES])
def test_a_solve_goes_on_from_its_checkpoint(space, taken):
    steps = []

    def observe(iterate):
        steps.append(iterate.n_iter)
        if len(steps) == 2:
            iterate.checkpoint()
        if len(steps) == 4:
            forget(space)

    solution = solved(space, taken, observe)
    assert steps[:6] == [1, 2, 3, 4, 3, 4]
    assert [step for step, _ in solution.history] == list(range(1, solution.n_iter))


def test_a_solve_that_keeps_losing_its_vectors_ends_in_an_error(space):
    with pytest.raises(VectorsLost, match="keep losing"):
        solved(space, Fallback.FLOAT64, lambda _: forget(space))
