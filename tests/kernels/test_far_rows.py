"""Rows far from the origin, or from each other, against differences that are taken first and in extended precision."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from bigkrr import KernelRidge, Predictor
from bigkrr.kernels import Abel, Chi2, Gaussian, Laplacian, Matern, Periodic, RationalQuadratic, Sphere
from bigkrr.kernels.engine import Engine
from tests import oracle

GAMMA = np.array([0.7, 0.3])
OFFSETS = {"one cluster": [1.7e12], "three clusters": [1.7e12, 0, 9e11]}


def rows(n, offsets, width=2, seed=0):
    random = np.random.default_rng(seed)
    near = random.uniform(0, 10, (n, width)) * min(1, 3 / width)
    return near + np.resize(offsets, n)[:, None], np.sin(near[:, 0]) + 0.1 * random.normal(size=n)


def differences(X, Z):
    return X.astype(np.longdouble)[:, None] - Z


def matern(X, Z, gamma=GAMMA):
    r = np.sqrt(3 * ((gamma * differences(X, Z)) ** 2).sum(axis=2))
    return ((1 + r) * np.exp(-r)).astype(float)


FORMULAS = {
    Matern: matern,
    Gaussian: lambda X, Z, g: np.exp(-(differences(X, Z) ** 2) @ g),
    Abel: lambda X, Z, g: np.exp(-np.sqrt(differences(X, Z) ** 2 @ g**2)),
    Laplacian: lambda X, Z, g: np.exp(-abs(differences(X, Z)) @ g),
    RationalQuadratic: lambda X, Z, g: 1 / (1 + differences(X, Z) ** 2 @ g),
    Chi2: lambda X, Z, g: np.exp(-(differences(X, Z) ** 2 / (X[:, None] + Z)) @ g),
    Periodic: lambda X, Z, g: np.exp(-2 * np.sin(np.pi * differences(X % 1, Z % 1)) ** 2 @ g),
}


@pytest.mark.parametrize("kind", FORMULAS)
@pytest.mark.parametrize("offsets", OFFSETS.values(), ids=OFFSETS)
@pytest.mark.parametrize("width", [2, 6, 40])
def test_entries(kind, offsets, width):
    X, Z = rows(30, offsets, width)[0], rows(20, offsets, width, 1)[0]
    for gamma in (0.3, np.resize(GAMMA, width)):
        kernel, wanted = kind(gamma), FORMULAS[kind](Z, X, np.resize(gamma, width)).astype(float)
        for found in (
            kernel(Z, X),
            kernel(sparse.csr_array(Z), sparse.csr_array(X)),
            Engine(kernel, compiled=True).tile(Z, X),
            Engine(kernel).prepare(X)(Z),
        ):
            assert_allclose(found, wanted, rtol=0, atol=1e-12)
        assert_allclose(Engine(kernel, np.float32).tile(Z, X), wanted, rtol=0, atol=1e-4)


@pytest.mark.parametrize("offsets", OFFSETS.values(), ids=OFFSETS)
@pytest.mark.parametrize(
    "route",
    [{}, {"solver": "cg", "gram": "recompute"}, {"gram": "tree"}, {"route": "centres", "n_centres": 300}],
    ids=str,
)
@pytest.mark.slow
def test_fits(offsets, route, tmp_path):
    (X, y), Z = rows(300, offsets), rows(30, offsets, seed=1)[0]
    model = KernelRidge(0.01, kernel="matern", gamma=GAMMA, **route).fit(X, y)
    K, cross = matern(X, X), matern(Z, X)
    c = oracle.solve(K, y, 0.01)[0]
    model.save(tmp_path / "model")
    assert_allclose(model.predict(Z), cross @ c, atol=1e-5)
    assert_allclose(Predictor(tmp_path / "model").predict(Z[0]), cross[:1] @ c, atol=1e-5)
    D = differences(Z, X).astype(float)
    slopes = -3 * GAMMA**2 * D * np.exp(-np.sqrt(3 * D**2 @ GAMMA**2))[..., None]
    assert_allclose(model.predict_gradient(Z), np.einsum("ijk,j->ik", slopes, c), atol=2e-5)
    if "n_centres" not in route:
        assert oracle.residual(K, y, 0.01, model.dual_coef_) <= 1e-6
        variances = 1 - np.einsum("ij,ji->i", cross, oracle.solve(K, cross.T, 0.01)[0])
        assert_allclose(model.predict(Z, return_std=True)[1] ** 2, variances, rtol=2e-3)


def test_combined_kernels():
    X, y = rows(200, OFFSETS["three clusters"], 3)
    kernel = 2 * Matern(GAMMA).on([0, 2]) * Gaussian([0.1, 0, 0.2]) + Laplacian([0.3, 0.1]).on([1, 2])
    K = 2 * matern(X[:, ::2], X[:, ::2]) * FORMULAS[Gaussian](X, X, np.array([0.1, 0, 0.2]))
    K += FORMULAS[Laplacian](X[:, 1:], X[:, 1:], np.array([0.3, 0.1]))
    assert oracle.residual(K, y, 1e-3, KernelRidge(1e-3, kernel=kernel).fit(X, y).dual_coef_) <= 1e-9


@pytest.mark.parametrize("gram", ["auto", "tree"])
def test_places_a_metre_apart(gram):
    near, y = rows(300, [0])
    places = near / 111_000 + [47.3, -122.4]
    north, east = np.radians(places[:, None] - places).T
    rings = np.outer(*[np.cos(np.radians(places[:, 0]))] * 2)
    r = np.sqrt(3) * 200 * 2 * 6371 * np.sqrt(np.sin(north / 2) ** 2 + rings * np.sin(east / 2) ** 2)
    model = KernelRidge(1e-6, kernel=Sphere(Matern(200)), gram=gram).fit(places, y)
    assert oracle.residual((1 + r) * np.exp(-r), y, 1e-6, model.dual_coef_) <= 1e-6
    assert gram != "tree" or model.report_.gram == "tree"


def test_dense_rows_meet_wide_sparse_ones():
    X = sparse.random_array((5, 3000), density=0.01, rng=0, format="csr")
    assert_allclose(Gaussian(0.1)(X.toarray(), X), oracle.gram(X, X, "rbf", gamma=0.1))
