"""The factor does its job, wherever it has to live."""

from dataclasses import replace

import numpy as np
import pytest

from bigkrr import KernelRidge
from bigkrr.kernels import Gaussian
from bigkrr.planning.settings import Settings
from bigkrr.routes.route import fit_ridge
from bigkrr.routes.session import open_session
from bigkrr.routes.task import plan_task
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


@pytest.mark.parametrize("memory", [0, 200_000])
def test_rows_and_factor_spill_to_disk(memory, where):
    alphas = np.array([0.01])
    with open_session(Settings(rank=150, tile_size=128, gram="recompute", client=where)) as session:
        task = plan_task(session, session.dataset(X, y, None), Gaussian(1), alphas)
        model = fit_ridge(replace(task, plan=replace(task.plan, memory_allowance=memory)), alphas, False)
    assert oracle.residual(K, y, 0.01, model.dual_coef[:, 0]) <= 1e-6
    assert model.report.n_iter <= 8


def test_ritz_pairs_help_an_indefinite_kernel():
    counts = [
        KernelRidge(kernel="sigmoid", gamma=1, coef0=-2, rank=rank).fit(X, y).n_iter_ for rank in (0, 100)
    ]
    assert counts[0] > 4 * counts[1]
