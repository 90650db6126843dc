"""Scorers and Gaussian-process kernels from scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import kernel_ridge, metrics
from sklearn.gaussian_process.kernels import RBF, DotProduct, WhiteKernel
from sklearn.model_selection import KFold

from bigkrr import InputError, KernelRidge, KernelRidgeCV
from tests import oracle

X, Y, Z = oracle.sample(60)
BINARY = 1.0 + (np.median(Y) < Y)
WEIGHTS = np.linspace(0.5, 2, 60)


def score(scoring, y, weights=None, kernel="rbf"):
    return (
        KernelRidgeCV([0.1], cv=3, scoring=scoring, kernel=kernel, gamma=0.1).fit(X, y, weights).best_score_
    )


def expected(metric, y, weights=None, kernel="rbf"):
    scores = []
    for train, test in KFold(3).split(X):
        model = kernel_ridge.KernelRidge(0.1, kernel=kernel, gamma=0.1)
        model.fit(X[train], y[train], None if weights is None else weights[train])
        scores.append(metric(y[test], model.predict(X[test])))
    return np.mean(scores)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.slow
def test_every_named_scorer_works_or_is_refused(weights):
    refused = set()
    for name in metrics.get_scorer_names():
        try:
            assert np.isfinite(score(name, BINARY, weights))
        except InputError:
            refused.add(name)
    assert refused >= {"accuracy", "f1", "neg_log_loss", "roc_auc_ovr"}
    assert not refused & {"roc_auc", "average_precision", "neg_max_error", "explained_variance", "rand_score"}


@pytest.mark.parametrize(
    ("scoring", "metric"),
    [
        ("roc_auc", metrics.roc_auc_score),
        (lambda model, X, y: model.score(X, y), metrics.r2_score),
        (
            lambda model, X, y: -np.abs(model.predict(X) - y).sum() / len(X),
            lambda y, p: -np.abs(p - y).mean(),
        ),
    ],
)
def test_rankings_and_functions_score_as_in_scikit_learn(scoring, metric):
    assert_allclose(score(scoring, BINARY), expected(metric, BINARY), rtol=1e-6)


@pytest.mark.parametrize("kernel", ["rbf", "poly"])
def test_a_scorer_that_takes_no_weights_says_so_once(kernel):
    with pytest.warns(UserWarning, match="takes no sample_weight") as caught:
        found = score("neg_max_error", Y, WEIGHTS, kernel)
    assert len(caught) == 1
    assert_allclose(found, -expected(metrics.max_error, Y, WEIGHTS, kernel), rtol=1e-6)


@pytest.mark.parametrize(
    "scoring", [lambda model, X, y: X.sum(), lambda model, X, y: model.dual_coef_.sum(), metrics.r2_score]
)
def test_a_scorer_that_needs_more_than_predictions_is_refused(scoring):
    with pytest.raises(InputError, match="GridSearchCV"):
        score(scoring, Y)


@pytest.mark.parametrize("solver", ["direct", "cg"])
@pytest.mark.parametrize(
    "kernel", [RBF() + WhiteKernel(), 2 * (WhiteKernel(0.3) + DotProduct()) ** 2 + RBF()]
)
def test_a_white_kernel_is_dropped_with_one_warning(kernel, solver, where):
    with pytest.warns(UserWarning, match="WhiteKernel.*alpha") as caught:
        predicted = KernelRidge(kernel=kernel, solver=solver, tol=1e-9, client=where).fit(X, Y).predict(Z)
    assert len(caught) == 1
    assert_allclose(predicted, kernel_ridge.KernelRidge(kernel=kernel).fit(X, Y).predict(Z), atol=1e-6)
