"""One small problem with many tiles and iterations, and ways to judge a fit of it."""

from copy import copy

import numpy as np

from bigkrr import KernelRidge
from tests import oracle

X, Y, Z = oracle.sample(600)
ALPHA, GAMMA, N_TILES = 0.05, 0.8, 55
SETTINGS = {
    "alpha": ALPHA,
    "kernel": "rbf",
    "gamma": GAMMA,
    "solver": "cg",
    "gram": "zarr",
    "precision": "float64",
    "tile_size": 60,
    "rank": 50,
    "tol": 1e-8,
}
# A job that fits the same model to the arrays as they are.
JOB = {**SETTINGS, "standardize": False, "intercept": False}


def fit(X=X, y=Y, **changes):
    return KernelRidge(**{**SETTINGS, **changes}).fit(X, y)


def assert_right(model, X=X, y=Y, alpha=ALPHA, gamma=GAMMA):
    K = oracle.gram(X, X, "rbf", gamma=gamma)
    assert oracle.residual(K, y, alpha, model.dual_coef_) < 1.01 * SETTINGS["tol"]
    expected = oracle.gram(Z, X, "rbf", gamma=gamma) @ oracle.solve(K, y, alpha)[0]
    np.testing.assert_allclose(copy(model).predict(Z), expected, atol=1e-5)  # A copy has no client.


def chunk_files(folder, pattern="*/gram-*/c/*/*"):
    """Each finished file, with what would change if it were written again."""
    paths = [path for path in folder.glob(pattern) if not path.name.startswith(".")]
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in paths}
