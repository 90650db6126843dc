"""Answers that owe nothing to bigkrr."""

import numpy as np
from scipy import linalg
from scipy.spatial.distance import cdist
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics.pairwise import pairwise_kernels

KERNELS = {
    "linear": {},
    "poly": {"gamma": 0.3, "degree": 3, "coef0": 0.7},
    "rbf": {"gamma": 0.8},
    "abel": {"gamma": 0.6},
    "laplacian": {"gamma": 0.4},
    "matern": {"gamma": 0.9},
    "sigmoid": {"gamma": 0.5, "coef0": -0.3},
    "cosine": {},
    "chi2": {"gamma": 0.5},
    "additive_chi2": {},
}


def gram(X, Z, kernel, nu=1.5, **parameters):
    if kernel == "abel":
        return np.exp(-parameters["gamma"] * cdist(X, Z))
    if kernel == "matern":
        return Matern(length_scale=1 / parameters["gamma"], nu=nu)(X, Z)
    return pairwise_kernels(X, Z, metric=kernel, **parameters)


def solve(K, y, alpha, weights=None, fit_intercept=False):
    """(c, b) from the optimality conditions W (y − K c − b) = alpha c and, with an intercept, Σ c = 0."""
    n = len(K)
    w = np.ones(n) if weights is None else np.asarray(weights, float)
    A, right = w[:, None] * K + alpha * np.eye(n), (w * np.transpose(y)).T
    if not fit_intercept:
        return linalg.solve(A, right), 0.0
    A = np.block([[A, w[:, None]], [np.ones((1, n)), np.zeros((1, 1))]])
    unknowns = linalg.solve(A, np.concatenate([right, np.zeros_like(right[:1])]))
    return unknowns[:-1], unknowns[-1]


def residual(K, y, alpha, c):
    return np.linalg.norm(y - K @ c - alpha * c) / np.linalg.norm(y)


def sample(n, p=3, targets=None, seed=0):
    """Non-negative rows, a smooth noisy target, and a few new rows."""
    random = np.random.default_rng(seed)
    X = 2 * random.random((n, p))
    Y = np.sin(X @ random.normal(size=(p, targets or 1))) + 0.1 * random.normal(size=(n, targets or 1))
    return X, Y if targets else Y[:, 0], 2 * random.random((7, p))


def chords(X, Z):
    """Between places in degrees, in km, by the haversine formula."""
    (lat, lon), (other_lat, other_lon) = np.radians(X, dtype=float).T[..., None], np.radians(Z, dtype=float).T
    east = np.cos(lat) * np.cos(other_lat) * np.sin((lon - other_lon) / 2) ** 2
    return 2 * 6371 * np.sqrt(np.sin((lat - other_lat) / 2) ** 2 + east)


def places(n):
    """Places all over the globe, a smooth noisy target, and new places at the poles and the date line."""
    random = np.random.default_rng(0)
    X = np.column_stack([np.degrees(np.arcsin(random.uniform(-1, 1, n))), random.uniform(-180, 180, n)])
    X[:4] = [90, 20], [-90, 0], [10, 179.9], [10, -179.9]
    y = np.cos(chords(X, [[20, 180]])[:, 0] / 3000) + 0.05 * random.normal(size=n)
    return X, y, np.array([[90, -100], [-89.9, 45], [10, 180], [10, -180], [11, -179], [0, 0], [-40, 100]])
