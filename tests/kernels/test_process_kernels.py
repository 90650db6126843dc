"""The periodic, rational quadratic and Tanimoto kernels, and those that are converted from scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import kernel_ridge
from sklearn.gaussian_process import kernels as theirs

from bigkrr import InputError, KernelRidge, KernelRidgeCV, Predictor, load
from bigkrr.kernels import Periodic, RationalQuadratic, Tanimoto
from bigkrr.kernels.engine import Engine
from tests import oracle

X, y, Z = oracle.sample(90)
BITS = 1.0 * (np.random.default_rng(0).random((90, 40)) < 0.1)
BITS[:2] = 0


def by_column(A, B):
    parts = (theirs.ExpSineSquared(length, 0.7)(A[:, [i]], B[:, [i]]) for i, length in enumerate([1, 0.5, 2]))
    return np.prod(list(parts), axis=0)


CASES = {
    "periodic": (Periodic([1, 4, 0.25], 0.7), X + 1000, by_column),
    **{
        f"rational {alpha}": (RationalQuadratic(2, alpha), X * spread, theirs.RationalQuadratic(0.5, alpha))
        for alpha, spread in ((0.1, 1e4), (1.5, 1), (1e5, 1))
    },
    "tanimoto": (Tanimoto(), BITS, lambda A, B: 1 - cdist(A > 0, B > 0, "jaccard")),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("compiled", [False, True])
def test_entries(case, compiled):
    kernel, rows, peer = CASES[case]
    for dtype, atol in ((np.float64, 1e-10), (np.float32, 3e-6)):
        for make in (np.asarray, sparse.csr_array):
            found = Engine(kernel, dtype, compiled).tile(make(rows), make(rows[:70]))
            assert_allclose(found, peer(rows, rows[:70]), atol=atol)
    assert_allclose(kernel.diagonal(rows), 1)


@pytest.mark.parametrize("case", CASES)
def test_an_iterative_fit_is_saved(case, tmp_path):
    kernel, rows, peer = CASES[case]
    KernelRidge(0.1, kernel=kernel, preconditioner="combined", tol=1e-9).fit(rows, y).save(tmp_path / "model")
    wanted = peer(rows[:5], rows) @ oracle.solve(peer(rows, rows), y, 0.1)[0]
    assert_allclose(Predictor(tmp_path / "model").predict(rows[:5]), wanted, atol=1e-6)


def test_by_name():
    model = KernelRidgeCV([0.1], [2], kernel="periodic", kernel_params={"period": 3}).fit(X, y)
    assert model.kernel_ == Periodic(2, 3)
    with pytest.raises(InputError, match="period must be a positive"):
        Periodic(period=0)
    with pytest.raises(InputError, match='only "alpha"'):
        KernelRidge(kernel="rational_quadratic", kernel_params={"nu": 1}).fit(X, y)


@pytest.mark.parametrize(
    ("kernel", "width"),
    [
        (2 * theirs.RBF([1, 2, 3]) ** 1.5 + 3 + theirs.Matern(0.7, nu=np.inf), 3),
        (theirs.Matern([1, 2, 3], nu=2.5) ** 2 * theirs.RationalQuadratic(2, 0.3), 3),
        ((2 * theirs.DotProduct(0.5)) ** 2, 3),
        (theirs.ConstantKernel(2), 3),
        (theirs.RBF(9) * theirs.ExpSineSquared(0.8, 0.6), 1),
    ],
    ids=str,
)
def test_scikit_learns_kernels_can_be_saved(kernel, width, tmp_path):
    rows, new = X[:, :width], Z[:, :width]
    KernelRidge(kernel=kernel).fit(rows, y).save(tmp_path / "model")
    wanted = kernel_ridge.KernelRidge(kernel=kernel).fit(rows, y).predict(new)
    assert_allclose(load(tmp_path / "model").predict(new), wanted, atol=1e-8)
    assert_allclose(load(tmp_path / "model").fit(rows, y).predict(new), wanted, atol=1e-8)


@pytest.mark.parametrize("kernel", [theirs.ExpSineSquared(3, 9), theirs.Matern(nu=0.9)], ids=str)
def test_others_stay_as_they_are(kernel):
    wanted = kernel_ridge.KernelRidge(kernel=kernel).fit(X, y).predict(Z)
    assert_allclose(KernelRidge(kernel=kernel).fit(X, y).predict(Z), wanted, atol=1e-8)
