"""Kernels on the sphere, against chords from the haversine formula."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bigkrr import InputError, KernelRidge, KernelRidgeCV, Predictor, load
from bigkrr.kernels import Abel, Gaussian, Matern, Sphere
from tests import oracle

X, y, Z = oracle.places(200)
D, D_NEW = oracle.chords(X, X), oracle.chords(Z, X)
SMOOTH = Sphere(Gaussian(1e-7))
KERNELS = {
    "abel": (Sphere(Abel(1e-3)), lambda d: np.exp(-1e-3 * d)),
    "rbf": (SMOOTH, lambda d: np.exp(-1e-7 * d**2)),
    "matern": (Sphere(Matern(1e-3)), lambda d: (1 + 3**0.5 * 1e-3 * d) * np.exp(-(3**0.5) * 1e-3 * d)),
    "sum inside": (
        Sphere(Abel(1e-3) + 2 * Gaussian(1e-7)),
        lambda d: np.exp(-1e-3 * d) + 2 * np.exp(-1e-7 * d**2),
    ),
    "sum outside": (Sphere(Abel(1e-3)) + 2 * SMOOTH, lambda d: np.exp(-1e-3 * d) + 2 * np.exp(-1e-7 * d**2)),
}
ABEL, abel = KERNELS["abel"]


def expected(profile):
    return profile(D_NEW) @ oracle.solve(profile(D), y, 0.1)[0]


@pytest.mark.parametrize(("kernel", "profile"), KERNELS.values(), ids=KERNELS)
def test_values_and_saved_models(kernel, profile, tmp_path):
    assert_allclose(kernel(Z, X), profile(D_NEW), atol=1e-12)
    assert_allclose(kernel.diagonal(Z), profile(np.zeros(len(Z))))
    KernelRidge(0.1, kernel=kernel).fit(X, y).save(tmp_path / "model")
    loaded, predictor = load(tmp_path / "model"), Predictor(tmp_path / "model")
    assert loaded.kernel_ == kernel
    for turn in (0, 360, -360):
        assert_allclose(loaded.predict(np.add(Z, [0, turn])), expected(profile), atol=1e-9)
    assert_allclose([predictor.predict(row)[0] for row in Z], expected(profile), atol=1e-9)


def test_one_place_is_one_point():
    one, other = [[90, 0], [-90, 10], [5, 180], [5, 0]], [[90, 123], [-90, -70], [5, -180], [5, 360]]
    assert np.diag(Sphere(Abel(1e6))(one, other)).tolist() == [1] * 4


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "direct"},
        {"solver": "cg", "gram": "zarr", "precision": "mixed"},
        {"solver": "minres", "gram": "recompute"},
        {"gram": "tree"},
    ],
    ids=str,
)
def test_solvers(options, where):
    model = KernelRidge(0.1, kernel=ABEL, tol=1e-9, tile_size=64, client=where, **options)
    mean, std = model.fit(np.column_stack([X[:, 0], X[:, 1] % 360]), y).predict(Z, return_std=True)
    assert_allclose(mean, expected(abel), atol=1e-7)
    explained = np.sum(abel(D_NEW).T * oracle.solve(abel(D), abel(D_NEW).T, 0.1)[0], axis=0)
    assert_allclose(std, np.sqrt(1 - explained), atol=1e-5)


def test_a_dense_town_on_the_date_line():
    """Its points are metres apart, and 6,371 km from the origin: float32 must not blur them."""
    random = np.random.default_rng(0)
    places = np.column_stack([random.normal(-17, 0.01, 2500), random.normal(0, 0.01, 2500) % 360 - 180])
    places, heights = places.astype(np.float32), random.normal(size=2500)
    model = KernelRidge(0.1, kernel=Sphere(Abel(1)), solver="cg", precision="mixed").fit(places, heights)
    K = np.exp(-oracle.chords(places, places))
    assert oracle.residual(K, heights, 0.1, model.dual_coef_) < 1e-6


def test_a_work_directory_tells_kernels_apart(tmp_path):
    options = {"solver": "cg", "gram": "zarr", "tile_size": 64, "tol": 1e-9, "workdir": tmp_path}
    KernelRidge(0.1, kernel=Abel(1e-3), **options).fit(X, y)
    first, second = (KernelRidge(alpha, kernel=ABEL, **options).fit(X, y) for alpha in (1, 0.1))
    assert first.report_.tiles_reused == 0 < second.report_.tiles_reused
    assert_allclose(second.predict(Z), expected(abel), atol=1e-7)


def test_names_take_gamma_in_km():
    median = KernelRidge(0.1, kernel="sphere_abel").fit(X, y)
    assert median.gamma_ == pytest.approx(1 / np.median(D[D > 1e-6]))
    assert median.kernel_ == Sphere(Abel(median.gamma_))
    search = KernelRidgeCV([0.1], kernel="sphere_rbf").fit(X, y)
    assert search.kernel_ == Sphere(Gaussian(search.gamma_))
    assert search.best_score_ > 0.8


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Sphere(Abel([1, 2])), "gamma must be one number"),
        (lambda: Sphere(Abel(1) + 2 * Matern([1, 2, 3])), "gamma must be one number"),
        (lambda: KernelRidge(kernel="sphere_rbf", gamma=[1, 2]).fit(X, y), "gamma must be one number"),
        (lambda: Sphere(ABEL), "points in space"),
        (lambda: Sphere("abel"), "takes a kernel"),
        (lambda: KernelRidge(kernel=ABEL).fit(X[:, ::-1], y), "Latitude comes first"),
        (lambda: KernelRidge(kernel=ABEL).fit(X[:, :1], y), "two columns"),
        (lambda: KernelRidge(kernel=ABEL).fit(X, y).predict([[91, 0]]), "one is 91"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(InputError, match=words):
        call()
