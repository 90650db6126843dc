"""The primal solve keeps its digits. The oracle is exact rational arithmetic."""

import re
from fractions import Fraction
from pathlib import Path

import dask.config
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import linalg, sparse
from sklearn.linear_model import Ridge

from bigkrr import KernelHuberRegressor, KernelRidge
from bigkrr.solvers.nogil_lapack import reflect_in_place
from tests.budgets import tight_limit

NIST = Path("/usr/share/gretl/data/nist")


def exact_ridge(X, y, alpha=0, fit_intercept=False):
    A = np.vectorize(Fraction, otypes=[object])(
        np.column_stack([np.ones((len(X), int(fit_intercept))), X, y])
    )
    rows = A[:, :-1].T @ A
    for i in range(int(fit_intercept), len(rows)):
        rows[i, i] += Fraction(alpha)
    for i in range(len(rows)):
        rows[i] = rows[i] / rows[i, i]
        for other in set(range(len(rows))) - {i}:
            rows[other] = rows[other] - rows[other, i] * rows[i]
    return rows[:, -1].astype(float)


def digits(found, true):
    return -np.log10(max(np.abs((found - true) / true).max(), 1e-15))


def coefficients(model):
    return np.append(model.intercept_, model.coef_) if model.fit_intercept else model.coef_


@pytest.mark.parametrize("fit_intercept", [False, True])
@pytest.mark.parametrize("alpha", [0, 1e-12])
def test_nearly_collinear_badly_scaled_columns(fit_intercept, alpha, where):
    random = np.random.default_rng(0)
    base = random.normal(size=(200, 4))
    X = np.column_stack(
        [base[:, 0], base[:, 0] + 1e-6 * base[:, 1], 1e9 * base[:, 2], 1e-5 * base[:, 3] + 1e-3]
    )
    y = X @ [1, 2, 3e-9, 4e5] + 5 * fit_intercept + 1e-7 * random.normal(size=200)
    model = KernelRidge(alpha, fit_intercept=fit_intercept, client=where).fit(X, y)
    assert model.report_.solver == "qr"
    assert digits(coefficients(model), exact_ridge(X, y, alpha, fit_intercept)) > 6.5


def test_timestamps_need_no_second_pass():
    random = np.random.default_rng(0)
    X = 1.7e9 + random.normal(size=(300, 2))
    y = (X - 1.7e9) @ [1, 2] + random.normal(size=300)
    model = KernelRidge(1, fit_intercept=True).fit(X, y)
    assert model.report_.solver == "cholesky"
    assert digits(coefficients(model), exact_ridge(X, y, 1, True)) > 12


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_sparse_rows_with_weights(fit_intercept):
    from sklearn.linear_model import Ridge

    X = sparse.random_array((3000, 60), density=0.02, rng=0, format="csr")
    y, weights = np.random.default_rng(0).random((2, 3000))
    ours = KernelRidge(0.5, fit_intercept=fit_intercept).fit(X, y, weights)
    theirs = Ridge(0.5, fit_intercept=fit_intercept).fit(X.toarray(), y, weights)
    np.testing.assert_allclose(coefficients(ours), coefficients(theirs), atol=1e-11)


@pytest.mark.skipif(not NIST.is_dir(), reason="needs Debian's gretl-data")
@pytest.mark.parametrize(
    "name",
    ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley", *(f"Wampler{i}" for i in range(1, 6))],
)
def test_nist_certified_regressions(name):
    text = (NIST / f"{name}.dat").read_text()
    certified = dict(re.findall(r"^\s+B(\d+)\s+(\S+)\s+\S+\s*$", text, re.MULTILINE))
    table = np.loadtxt(text.rpartition("Data:")[2].splitlines()[1:])
    y, X, true = table[:, 0], table[:, 1:], np.array(list(certified.values()), float)
    has_constant = "0" in certified
    if X.shape[1] == 1:
        X = X ** np.arange(1, len(true) + 1 - has_constant)
    design = np.column_stack([np.ones((len(X), int(has_constant))), X])
    wanted = digits(linalg.lstsq(design, y)[0], true) - 1
    assert digits(coefficients(KernelRidge(0, fit_intercept=has_constant).fit(X, y)), true) >= wanted
    assert digits(KernelRidge(0).fit(design, y).coef_, true) >= wanted


@given(st.integers(1, 90), st.integers(1, 70), st.integers(1, 80))
def test_reflections_keep_every_product(n_rows, n_columns, n_targets):
    whole = np.random.default_rng(0).normal(size=(n_rows, n_columns + n_targets))
    A, B = whole[:, :n_columns], whole[:, n_columns:]
    turned = np.array(B, order="F")
    R = reflect_in_place(np.array(A, order="F"), turned)
    assert_allclose(np.abs(R), np.abs(np.linalg.qr(A, mode="r")), atol=1e-9)
    assert_allclose(R.T @ turned[: len(R)], A.T @ B, atol=1e-11)
    assert_allclose(turned.T @ turned, B.T @ B, atol=1e-11)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_threads_share_the_qr_pass(threads):
    rows = np.random.default_rng(0).normal(size=(11_000, 6))
    rows += 1e4 * rows[:, :1]
    targets = np.sin(rows[:, 1] - rows[:, 0])
    with dask.config.set(num_workers=threads):
        model = KernelRidge(1e-3, fit_intercept=True).fit(rows, targets)
    assert model.report_.solver == "qr"
    assert model.model_.fit.record.runs[0][1] == 11_000 // threads
    assert_allclose(model.coef_, Ridge(1e-3, solver="svd").fit(rows, targets).coef_, rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("kind", [KernelRidge, KernelHuberRegressor])
def test_a_pass_takes_only_the_threads_that_the_memory_allows(kind):
    rows = np.random.default_rng(0).normal(size=(60_000, 20))
    targets, parameters = (
        rows @ np.arange(20) + np.sin(99 * rows[:, 0]),
        {"kernel": "linear", "route": "primal"},
    )
    expected = kind(**parameters).fit(rows, targets).coef_
    with dask.config.set(num_workers=16):
        model = kind(**parameters, memory_limit=tight_limit())
        assert model.plan(rows, targets).threads < 8
        assert_allclose(model.fit(rows, targets).coef_, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("shared", "shift", "options", "solver"),
    [
        (0, 0, {}, "cholesky"),
        (1e4, 0, {}, "qr"),
        (1e4, 0, {"alpha": 1e9}, "cholesky"),
        (0, 1e4, {}, "qr"),
        (0, 1e4, {"fit_intercept": True}, "cholesky"),
        (9, 0, {"kernel": "poly", "alpha": 1e-3}, "qr"),
    ],
)
def test_the_plan_foresees_the_qr_pass(shared, shift, options, solver):
    rows = np.random.default_rng(0).normal(size=(5000, 6))
    rows += shared * rows[:, :1] + shift
    model = KernelRidge(**options)
    assert ("second pass" in model.plan(rows, rows[:, 0]).reason) == (solver == "qr")
    assert model.fit(rows, rows[:, 0]).report_.solver == solver
