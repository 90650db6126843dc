"""The default intervals of many rows: the same in any batch, and near the exact ones. Copies do not narrow them."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg

from bigkrr import InputError, KernelRidge, load
from tests import oracle

MANY = 12_100  # Just too many for a dense factor.


def draw(n, width, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, width))
    return X, np.sin(X[:, 0]) + 0.3 * random.normal(size=n)


def widths(model, Z, **options):
    return np.diff(np.asarray(model.predict_interval(Z, **options)))[:, 0]


def assert_same_alone(model, Z, together, rtol=1e-7):
    assert_allclose([widths(model, Z[[row]])[0] for row in range(3)], together[:3], rtol=rtol)


@pytest.mark.slow
def test_a_smooth_kernel_in_eight_columns():
    (X, y), Z = draw(4100, 8), draw(40, 8, 1)[0]
    model = KernelRidge(1e-4, kernel="rbf", tol=1e-2).fit(X, y)
    cross = oracle.gram(X, Z, "rbf")
    solved = linalg.solve(oracle.gram(X, X, "rbf") + 1e-4 * np.eye(len(X)), cross, assume_a="pos")
    deviations = np.sqrt(1 + 1e-4 - (cross * solved).sum(axis=0))
    together = widths(model, Z)
    assert_allclose(together, 2 * 1.96 * model.std_scale_ * deviations, rtol=1e-3)
    assert_same_alone(model, Z, together)
    together = widths(model.calibrate(*draw(100, 8, 2)), Z)
    assert_same_alone(model, Z, together)
    assert_allclose(widths(model, da.from_array(Z, 15)), together, rtol=1e-7)


@pytest.mark.parametrize(("kernel", "gamma"), [("rbf", 0.5), ("abel", 1)])
@pytest.mark.slow
def test_a_map_with_a_gap_weights_and_an_intercept(kernel, gamma):
    (X, y), Z = draw(MANY, 2), np.array([[1, 1], [1.3, 1], [0, 0], [3.5, 0], [-3, -3]])
    weights = (1 + np.arange(MANY) % 3) * (np.hypot(*(X - 1).T) > 0.6)
    model = KernelRidge(1e-2, kernel=kernel, gamma=gamma, fit_intercept=True, tol=1e-2, gram="tree").fit(
        X, y, weights
    )
    together = widths(model, Z)
    assert_allclose(together, widths(model, Z, std_method="exact"), rtol=0.08)
    assert_same_alone(model, Z, together)
    assert model.has_ready_intervals(0.95)


@pytest.mark.slow
def test_solves_where_far_rows_matter_and_a_refusal_of_too_many():
    X, y = draw(MANY, 16)
    model, Z = KernelRidge(1e-2, kernel="rbf", gamma=0.02, tol=0.1).fit(X, y), draw(2, 16, 1)[0]
    assert not model.has_ready_intervals(0.95)
    assert_allclose(widths(model, Z), widths(model, Z, std_method="exact"), rtol=2e-3)
    with pytest.raises(InputError, match="--std-method"):
        model.predict_interval(draw(14_000, 16)[0])


@pytest.mark.parametrize(
    ("parameters", "count"),
    [({"kernel": "abel"}, 200), ({"kernel": "rbf", "gamma": 2}, 200), ({"kernel": "poly", "degree": 2}, 40)],
)
def test_copies_are_one_row_with_their_summed_weight(parameters, count, tmp_path):
    (X, y), Z = draw(count, 4), draw(50, 4, 1)[0]
    copied = KernelRidge(1e-3, **parameters).fit(np.tile(X, (3, 1)), np.tile(y, 3))
    plain = KernelRidge(1e-3, **parameters).fit(X, y)
    copied.save(tmp_path / "model")
    assert_allclose(widths(load(tmp_path / "model"), Z), widths(plain, Z), rtol=0.05)


def test_replicates_with_other_targets_all_count():
    X, y = draw(600, 2)
    X = np.tile(X[:200], (3, 1))
    c = oracle.solve(oracle.gram(X, X, "rbf"), y, 0.1)[0]
    assert KernelRidge(0.1, kernel="rbf").fit(X, y).std_scale_ == pytest.approx(np.sqrt(y @ c / 600))
