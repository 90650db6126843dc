"""The factor does its job, wherever it has to live."""

from contextlib import closing
from pathlib import Path

import dask
import numpy as np
import pytest
from numpy.testing import assert_allclose

from bigkrr import KernelRidge
from bigkrr.kernels import Gaussian
from bigkrr.kernels.engine import Engine
from bigkrr.operators.tiles.tiled import TiledMatrix
from bigkrr.preconditioners.low_rank.pivoted_cholesky import LowRank
from bigkrr.preconditioners.low_rank.woodbury import Woodbury
from bigkrr.progress import Progress
from bigkrr.rows.blocks import Partition, RowBlocks
from bigkrr.rows.sources import MemoryRows
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.connect import open_runtime
from bigkrr.solvers.iterative import Goal, Iterate, solve
from bigkrr.solvers.system import RidgeSystem
from tests import oracle

X, y, _ = oracle.sample(600)
K = oracle.gram(X, X, "rbf", gamma=1)


def test_rank_buys_iterations():
    counts = [KernelRidge(0.01, kernel="rbf", gamma=1, rank=rank).fit(X, y).n_iter_ for rank in (0, 40, 200)]
    assert counts[0] > 2 * counts[1] > 8 * counts[2]


def test_outliers_are_found():
    rows = np.vstack([0.01 * X, 5.0 * np.arange(1, 21)[:, None] * np.ones(3)])
    model = KernelRidge(1e-6, kernel="rbf", gamma=1, rank=140).fit(rows, np.resize(y, len(rows)))
    assert model.n_iter_ <= 3


@pytest.mark.parametrize("partition", [Partition.even(600, 128), Partition(600, (0, 7, 200, 201, 450))])
@pytest.mark.parametrize("memory", [0, 200_000, 10**8])
def test_rows_and_factor_spill_to_disk(memory, partition, where, tmp_path):
    homes = (
        [tmp_path] if where is None else where.run(lambda dask_worker: dask_worker.local_directory).values()
    )
    system = RidgeSystem.of(y[:, None], np.array([0.01]), None)
    with (
        dask.config.set({"temporary-directory": str(tmp_path)}),
        open_runtime(where, Budget(), Progress()) as runtime,
        closing(TiledMatrix(runtime, RowBlocks(MemoryRows(X), partition), Engine(Gaussian(1)))) as matrix,
    ):
        runtime.allow(memory, 10**9)
        factor = LowRank(runtime, matrix, None, 0, (150, 150), lambda *_: 128).factor(
            np.ones(600), 0.01, False
        )
        solution = solve(
            system, matrix, lambda _: Woodbury(factor, system), Goal(1e-6), Iterate(np.zeros((600, 1)))
        )
        panels, rows = (
            [path for home in homes for path in Path(home).glob(f"*/{name}")]
            for name in ("panels-*/*/c/*/0", "rows-*/*")
        )
        assert_allclose(matrix.diagonal, 1)
    assert bool(panels) == (memory < 10**8)
    assert memory or where is None or rows
    assert oracle.residual(K, y, 0.01, solution.coefficients[:, 0]) <= 1e-6
    assert solution.n_iter <= 8


@pytest.mark.parametrize("n_vectors", [1, 2, 30, 31])
def test_products_with_any_number_of_vectors(n_vectors):
    blocks = RowBlocks(MemoryRows(X), Partition(600, (0, 7, 199, 450)))
    with (
        open_runtime(None, Budget(), Progress()) as runtime,
        closing(TiledMatrix(runtime, blocks, Engine(Gaussian(1)))) as matrix,
    ):
        runtime.allow(10**8, 0)
        factor = LowRank(runtime, matrix, None, 0, (200, 200), lambda *_: 64).factor(np.ones(600), 1, True)
        F, V = factor.take(np.arange(600)), K[:, :n_vectors]
        assert_allclose(F @ F.T, K, atol=1e-3)
        assert_allclose(factor.expand(factor.project(V)), F @ (F.T @ V), rtol=1e-10)


def test_ritz_pairs_help_an_indefinite_kernel():
    counts = [
        KernelRidge(kernel="sigmoid", gamma=1, coef0=-2, rank=rank).fit(X, y).n_iter_ for rank in (0, 100)
    ]
    assert counts[0] > 4 * counts[1]
