"""Kernels and residuals in plain NumPy and SciPy. Nothing here comes from bigkrr."""

from collections.abc import Iterator
from itertools import combinations_with_replacement, permutations
from typing import Any

import numpy as np

from benchmarks.cases import Case, Data

KERNELS = ("rbf", "laplacian", "abel", "matern", "poly", "linear")
BLOCK = 512


def blocks(n: int, size: int = BLOCK) -> Iterator[slice]:
    return (slice(start, min(start + size, n)) for start in range(0, n, size))


def kernel(case: Case, X: Any, Z: Any) -> np.ndarray:
    """k(X, Z) in float64. Matérn has ν = 1.5, and the polynomial is (γ x·z + 1)³."""
    X, Z = X.astype(float, copy=False), Z.astype(float, copy=False)
    if case.kernel in ("laplacian", "abel", "matern"):
        from scipy.spatial.distance import cdist

        K = cdist(X, Z, "cityblock" if case.kernel == "laplacian" else "euclidean")
        K *= -case.gamma * (3**0.5 if case.kernel == "matern" else 1)
        return (1 - K) * np.exp(K) if case.kernel == "matern" else np.exp(K, out=K)
    K = X @ Z.T if isinstance(X, np.ndarray) else (X @ Z.T).toarray()
    if case.kernel == "linear":
        return K
    if case.kernel == "poly":
        K = case.gamma * K + 1
        return K * K * K
    K -= (X * X).sum(axis=1)[:, None] / 2
    K -= (Z * Z).sum(axis=1) / 2
    K *= 2 * case.gamma
    return np.exp(K, out=K)


def product(case: Case, Z: Any, X: Any, C: np.ndarray) -> np.ndarray:
    """k(Z, X) @ C"""
    if case.kernel == "linear":
        return Z.astype(float) @ _transposed_product(X, C)
    result = np.zeros((Z.shape[0], *C.shape[1:]))
    for columns in blocks(X.shape[0]):
        for rows in blocks(Z.shape[0]):
            result[rows] += kernel(case, Z[rows], X[columns]) @ C[columns]
    return result


def dual_residual(case: Case, data: Data, C: np.ndarray, most_rows: int) -> dict[str, Any]:
    """The worst target's ‖y − (K + αI) c‖ / ‖y‖; past `most_rows`, an estimate from a seeded sample."""
    n, rows = case.n, np.arange(case.n)
    if case.kernel == "linear":
        coef = _transposed_product(data.X, C)
        fitted = np.concatenate([data.X[span].astype(float) @ coef for span in blocks(n)])
    else:
        if n > most_rows:
            rows = np.sort(np.random.default_rng(0).choice(n, min(most_rows, 2_000), replace=False))
        fitted = product(case, data.X[rows], data.X, C)
    errors = data.y[rows] - fitted - case.alpha * C[rows]
    residual = np.linalg.norm(errors, axis=0) * (n / len(rows)) ** 0.5 / np.linalg.norm(data.y, axis=0)
    how = "all rows" if len(rows) == n else f"a sample of {len(rows):,} rows"
    return {"residual": float(np.max(residual)), "residual_of": how}


def primal_residual(case: Case, data: Data, coef: np.ndarray) -> dict[str, Any]:
    """‖Xᵀ(y − Xβ) − αβ‖ / ‖Xᵀy‖"""
    gradient = data.X.T @ (data.y - data.X @ coef) - case.alpha * coef
    residual = np.linalg.norm(gradient, axis=0) / np.linalg.norm(data.X.T @ data.y, axis=0)
    return {"residual": float(np.max(residual)), "residual_of": "the normal equations"}


def cubic_residual(case: Case, data: Data, fitted: np.ndarray) -> dict[str, Any]:
    """That of the normal equations over the monomials. In the dual system, rounding alone can pass `tol` here."""
    variables = np.column_stack([np.ones(case.n), case.gamma**0.5 * data.X])
    terms = combinations_with_replacement(range(case.p + 1), 3)
    features = np.column_stack(
        [len(set(permutations(term))) ** 0.5 * variables[:, term].prod(axis=1) for term in terms]
    )
    return primal_residual(
        case, Data(features, data.y, data.X_test, data.y_test), np.linalg.lstsq(features, fitted)[0]
    )


def held_out_errors(actual: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    errors = {"test_rmse": float(np.sqrt(np.mean((actual - predicted) ** 2)))}
    if actual.ndim == 2 and np.isin(actual, (0, 1)).all() and (actual.sum(axis=1) == 1).all():
        errors["misclassified"] = float(np.mean(actual.argmax(axis=1) != predicted.argmax(axis=1)))
    return errors


def _transposed_product(X: Any, C: np.ndarray) -> np.ndarray:
    total = np.zeros((X.shape[1], *C.shape[1:]))
    for span in blocks(len(C)):
        total += X[span].astype(float).T @ C[span]
    return total
