"""A warning about precision says what is imprecise, and points at the line that asked for it."""

import sys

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


def test_of_standard_deviations():
    with pytest.warns(PrecisionWarning):
        model = KernelRidge(1e-14, kernel="rbf", gamma=0.01).fit(X, y)
    with pytest.warns(PrecisionWarning, match="every standard deviation") as caught:
        model.predict(Z, return_std=True)
    assert caught[0].filename == __file__
