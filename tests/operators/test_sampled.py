"""A loose solve in float32, whose residual is checked on exact rows."""

import numpy as np
import pytest

from bigkrr import KernelRidge
from bigkrr.kernels.engine import Engine
from tests import oracle

X, y, _ = oracle.sample(8200, 5)
OPTIONS = {"kernel": "rbf", "gamma": 2, "precision": "mixed", "gram": "recompute"}


def true_residual(model):
    parts = (oracle.gram(rows, X, "rbf", gamma=2) @ model.dual_coef_ for rows in np.array_split(X, 20))
    return np.linalg.norm(y - np.concatenate(list(parts)) - model.dual_coef_) / np.linalg.norm(y)


@pytest.mark.parametrize(("tol", "verified"), [(1e-3, "sampled rows"), (1e-5, "all rows")])
def test_the_report_says_how_it_was_checked(tol, verified, where):
    model = KernelRidge(**OPTIONS, tol=tol, client=where).fit(X, y)
    assert model.report_.verified == verified
    assert true_residual(model) <= 1.001 * model.report_.residual <= 1.001 * tol


def test_float64_takes_over_if_the_exact_rows_disagree(monkeypatch):
    multiply = Engine.multiply

    def biased(self, rows, columns, operands):
        multiply(self, rows, columns, operands.scaled(1.01) if self.dtype == np.float32 else operands)

    monkeypatch.setattr(Engine, "multiply", biased)
    model = KernelRidge(**OPTIONS, tol=1e-3).fit(X, y)
    assert model.report_.verified == "all rows"
    assert true_residual(model) <= 1e-3
