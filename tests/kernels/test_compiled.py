"""The compiled loops against scikit-learn's kernels."""

import os
import platform
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from bigkrr.kernels import Gaussian, Matern, RationalQuadratic
from bigkrr.kernels.engine import Engine
from bigkrr.kernels.formula import Operands
from bigkrr.kernels.registry import make_kernel
from tests import oracle

TOLERANCES = {np.float64: 1e-12, np.float32: 2e-5}


def check_products(name, dtype, n_rows, n_columns, width, targets, reach=0):
    random = np.random.default_rng(n_rows)
    X, Z = (random.random((n, width)) / np.sqrt(width) for n in (n_rows, n_columns))
    left, right = (random.normal(size=(n, targets)) for n in (n_rows, n_columns))
    given = oracle.KERNELS[name]
    kernel = make_kernel(name, given.get("gamma"), given.get("degree", 3), given.get("coef0", 1), None, width)
    engine = Engine(kernel, dtype, compiled=True, reach=reach)
    K = oracle.gram(X, Z, name, **given)
    close = {"atol": TOLERANCES[dtype] * max(np.abs(K).max(), 1) * np.sqrt(n_rows + n_columns), "rtol": 0}
    assert_allclose(engine.tile(X, Z), K, **close)

    padded = np.zeros((640, 640), dtype)
    padded[:n_rows, :n_columns] = K
    for apply in (lambda o: engine.multiply(X, Z, o), lambda o: engine.multiply_stored(padded, o)):
        operands = Operands(right, np.ones_like(left), left, np.ones_like(right))
        apply(operands)
        assert_allclose(operands.row_sums, 1 + K @ right, **close)
        assert_allclose(operands.column_sums, 1 + K.T @ left, **close)

    diagonal = Operands(left, np.zeros_like(left))
    engine.multiply(X, X, diagonal)
    assert_allclose(diagonal.row_sums, oracle.gram(X, X, name, **given) @ left, **close)


@pytest.mark.parametrize("name", oracle.KERNELS)
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("width", [3, 70, 140])  # From 128 on, BLAS fills the tile.
def test_every_kernel(name, dtype, width):
    check_products(name, dtype, 601, 533, width, 3)


@given(
    st.sampled_from(["rbf", "laplacian", "poly"]),
    st.sampled_from(list(TOLERANCES)),
    st.integers(1, 640),
    st.integers(1, 640),
    st.sampled_from([1, 2, 9, 33, 300]),
    st.integers(1, 11),
    st.sampled_from([0, 0.1, 100]),  # Of no strip, of some, and of all.
)
def test_ragged_shapes(name, dtype, n_rows, n_columns, width, targets, reach):
    check_products(name, dtype, n_rows, n_columns, width, targets, reach)


# With their formulas in the squared distance. Only abel's slope at 0 is too steep for dot products.
RADIAL = {
    "rbf": (Gaussian(0.5), lambda s: np.exp(-s / 2)),
    "abel": (Matern(1, 0.5), lambda s: np.exp(-np.sqrt(s))),
    "matern": (Matern(0.5), lambda s: (1 + np.sqrt(0.75 * s)) * np.exp(-np.sqrt(0.75 * s))),
    "rational": (RationalQuadratic(0.5, 0.2), lambda s: (1 + 2.5 * s) ** -0.2),
}
PLACES = {
    "near": lambda X: X,
    "shifted": lambda X: X + 1e6,
    "twins": lambda X: np.repeat(X[::2], 2, axis=0) * 3,
    "outlying twins": lambda X: np.vstack([X[:101], 300 + X[:2] / 100, X[103:]]),
    "two clusters": lambda X: X + 15 * (np.arange(len(X)) % 2)[:, None],
}


@pytest.mark.parametrize("name", RADIAL)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("dtype", "reach"), [(np.float32, 3), (np.float32, 100), (np.float64, 100)])
def test_dot_products_cost_no_more_digits_than_the_reach_allows(name, place, dtype, reach):
    (kernel, formula), X = RADIAL[name], PLACES[place](np.random.default_rng(0).normal(size=(200, 5)))
    K = formula(cdist(X, X, "sqeuclidean"))

    def error(reach):
        operands = Operands(np.eye(200), np.zeros((200, 200)))
        Engine(kernel, dtype, compiled=True, reach=reach).multiply(X, X.copy(), operands)
        return np.abs(operands.row_sums - K).max() / np.finfo(dtype).eps

    assert error(reach) <= error(0) + 2 * reach * (name != "abel")


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.slow
def test_the_square_root_keeps_its_digits_over_its_range(dtype):
    Z = np.concatenate([[0], np.geomspace(1e-25, 50, 5000)]).astype(dtype)[:, None]
    values = Engine(Matern(1, 0.5), dtype, compiled=True).tile(Z, np.zeros((1, 1), dtype))
    assert values[0] == 1
    assert (np.abs(values / np.exp(-Z.astype(float)) - 1) <= 3 * np.finfo(dtype).eps * (1 + Z)).all()


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_matern_smoothness(nu):
    X, _, Z = oracle.sample(20)
    expected = oracle.gram(X, Z, "matern", nu=nu, gamma=0.7)
    for compiled in (False, True):
        assert_allclose(Engine(Matern(0.7, nu), compiled=compiled).tile(X, Z), expected, rtol=1e-13)


def test_the_exponential_keeps_its_digits_over_its_range():
    Z = np.sqrt(np.linspace(0, 600, 5001))[:, None]
    values = Engine(Gaussian(1), compiled=True).tile(np.zeros((1, 1)), Z)[0]
    exponents = Z[:, 0] ** 2
    assert (np.abs(values / np.exp(-exponents) - 1) <= 1e-15 * (1 + exponents)).all()
    assert 0 <= Engine(Gaussian(1), compiled=True).tile(np.zeros((1, 1)), np.array([[1e200]])) < 1e-250


@pytest.mark.parametrize("width", [1, 70, 140])
@pytest.mark.parametrize("compiled", [False, True])
def test_close_rows_far_from_the_rest(width, compiled):
    X = np.zeros((140, width))
    X[:, 0] = np.tile([0, 1, 1.7e9, 1.7e9 + 1], 35)
    expected = np.tile(np.kron(np.eye(2), [[1, np.exp(-0.5)], [np.exp(-0.5), 1]]), (35, 35))
    assert_allclose(Engine(Gaussian(0.5), compiled=compiled).tile(X, X), expected, atol=1e-14)


ASSEMBLY = """
from tests.kernels.test_compiled import check_products, np
from bigkrr.kernels.compiled import loops
for name in ("rbf", "matern", "sigmoid", "chi2"):
    for dtype in (np.float64, np.float32):
        check_products(name, dtype, 301, 270, 5, 2, reach=0.1)
print(*loops._multiply.inspect_asm().values())
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.parametrize(
    ("cpu", "features", "wanted", "unwanted"),
    [
        ("haswell", "+avx,+avx2,+fma", r"vfmadd\d+p[sd].*ymm", "zmm"),
        ("x86-64", "+sse2", r"mulp[sd].*xmm", "[yz]mm"),
    ],
)
@pytest.mark.slow
def test_the_loops_are_vector_code_without_avx512(cpu, features, wanted, unwanted, tmp_path, request):
    settings = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    assembly = subprocess.check_output(
        [sys.executable, "-c", ASSEMBLY], env=os.environ | settings, cwd=request.config.rootpath, text=True
    )
    assert len(re.findall(wanted, assembly)) > 200
    assert not re.search(f"%{unwanted}", assembly)


def test_long_float32_sums_round_no_more_than_their_entries():
    random = np.random.default_rng(0)
    X, Z, V = random.normal(size=(4096, 8)), random.normal(size=(256, 8)), random.normal(size=(4096, 1))
    operands = Operands(V[:256], np.zeros((4096, 1)), V, np.zeros((256, 1)))
    Engine(Gaussian(0.05), np.float32, compiled=True).multiply(X, Z, operands)
    error = operands.column_sums - oracle.gram(Z, X, "rbf", gamma=0.05) @ V
    assert np.linalg.norm(error) / np.sqrt(4096 * 256) < 1.5e-7
