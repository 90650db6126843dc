"""A warning about precision says what is imprecise, and points at the line that asked for it."""

import sys
import warnings

import numpy as np
import pytest

from bigkrr import (
    KernelLogisticRegression,
    KernelRidge,
    KernelRidgeClassifier,
    KernelRidgeCV,
    PrecisionWarning,
)
from tests import oracle

X, y, Z = oracle.sample(100)
SINGULAR = {"kernel": "linear", "route": "dual"}


@pytest.mark.parametrize(
    ("estimator", "targets", "words"),
    [
        (KernelRidge(0, **SINGULAR), y, "The system is singular"),
        (KernelRidgeClassifier(0, **SINGULAR), y > y.mean(), "The system is singular"),
        (KernelRidgeCV([0], **SINGULAR), y, "A fold's system is singular"),
        (KernelLogisticRegression(tol=1e-18), y > y.mean(), "The gradient's norm"),
    ],
)
def test_of_a_fit(estimator, targets, words):
    with pytest.warns(PrecisionWarning) as caught:
        line = (estimator.fit(X, targets), sys._getframe().f_lineno)[1]
    assert words in str(caught[0].message)
    assert {(warning.filename, warning.lineno) for warning in caught} == {(__file__, line)}


@pytest.mark.parametrize("asked", ["return_std", "return_cov"])
def test_of_standard_deviations(asked):
    with pytest.warns(PrecisionWarning):
        model = KernelRidge(1e-14, kernel="rbf", gamma=0.01).fit(X, y)
    for _ in ("a new factor", "a kept one"):
        with pytest.warns(PrecisionWarning, match="every standard deviation") as caught:
            model.predict(3 * Z, **{asked: True})
        assert caught[0].filename == __file__


@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="the oracle needs extended precision")
@pytest.mark.filterwarnings("ignore::bigkrr.PrecisionWarning")
@pytest.mark.parametrize("alpha", [1e-10, 1e-13, 1e-14, 3e-15])
@pytest.mark.parametrize("reach", [1, 3, 10])
def test_standard_deviations_are_precise_or_say_that_they_are_not(alpha, reach):
    rows, n = np.vstack([X, reach * Z]).astype(np.longdouble), len(X)
    K = np.exp(-0.01 * ((rows[:, None] - rows) ** 2).sum(axis=2))
    K[range(n), range(n)] += alpha
    for row in range(n):
        K -= np.outer(K[row], K[row]) / K[row, row]
    model = KernelRidge(alpha, kernel="rbf", gamma=0.01).fit(X, y)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PrecisionWarning)
        _, deviations = model.predict(reach * Z, return_std=True)
    if caught:
        assert alpha < 1e-12
    else:
        assert deviations == pytest.approx(np.sqrt(K.diagonal()[n:].astype(float)), rel=1e-3, abs=1e-6)
