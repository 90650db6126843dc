"""bigkrr's peers. Each is imported only in its own process."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks import oracle
from benchmarks.cases import Case


class Peer(NamedTuple):
    make: Callable[..., Any]  # From a case and options to an estimator.
    package: str
    needs: Callable[..., float]  # About its peak in bytes, from the same arguments.
    kernels: tuple[str, ...]


class DenseSolve:
    """The textbook: form the upper triangle of K, and factorise it in place."""

    def __init__(self, case: Case) -> None:
        self._case = case

    def fit(self, X: np.ndarray, y: np.ndarray) -> "DenseSolve":
        from scipy.linalg import cho_solve

        K = np.zeros((len(X), len(X)))
        for rows in oracle.blocks(len(X), 128):
            K[rows, rows.start :] = oracle.kernel(self._case, X[rows], X[rows.start :])
        K.flat[:: len(X) + 1] += self._case.alpha
        self._X, self.dual_coef_ = X, cho_solve((self._factorise(K.T), True), y, check_finite=False)
        return self

    def predict(self, Z: np.ndarray) -> np.ndarray:
        return oracle.product(self._case, Z, self._X, self.dual_coef_)

    def _factorise(self, K: np.ndarray) -> np.ndarray:
        from scipy.linalg import cho_factor

        return cho_factor(K, lower=True, overwrite_a=True, check_finite=False)[0]


class BlockedSolve(DenseSolve):
    """The same, a panel at a time. Some OpenBLAS builds crash on one threaded call of the whole size."""

    def _factorise(self, K: np.ndarray) -> np.ndarray:
        from scipy.linalg import cholesky, solve_triangular

        for panel in oracle.blocks(len(K), min(1024, len(K) // 3 + 1)):
            done, rest = slice(panel.start), slice(panel.stop, None)
            K[panel.start :, panel] -= (K[panel, done] @ K[panel.start :, done].T).T
            K[panel, panel] = L = cholesky(K[panel, panel], lower=True, check_finite=False)
            K[rest, panel] = solve_triangular(L, K[rest, panel].T, lower=True, check_finite=False).T
        return K


class DaskRidge:
    def __init__(self, case: Case) -> None:
        from dask_ml.linear_model import LinearRegression

        # Its penalty is ‖β‖² / 2C. L-BFGS is quicker than its default, ADMM.
        self._model = LinearRegression(C=0.5 / case.alpha, fit_intercept=False, solver="lbfgs")

    def fit(self, X: np.ndarray, y: np.ndarray) -> "DaskRidge":
        import dask.array as da

        X, y = (da.from_array(part, chunks={0: 100_000}, name=False) for part in (X, y))
        self.coef_ = self._model.fit(X, y).coef_
        return self

    def predict(self, Z: np.ndarray) -> np.ndarray:
        return Z @ self.coef_


class Ferreus:
    """A fast multipole solver. Its exponential kernel is exp(−3r), whatever range it is given."""

    def __init__(self, case: Case) -> None:
        self._case, self._scale = case, case.gamma / 3

    def fit(self, X: np.ndarray, y: np.ndarray) -> "Ferreus":
        from ferreus_rbf import RBFInterpolator
        from ferreus_rbf import interpolant_config as config

        settings = config.InterpolantSettings(
            config.RBFKernelType.Exponential,
            drift=config.Drift.None_,
            nugget=self._case.alpha,
            fitting_accuracy=config.FittingAccuracy(self._case.tol, config.FittingAccuracyType.Relative),
        )
        self._model = RBFInterpolator(self._scale * X, y, settings)
        self.dual_coef_ = self._model.coefficients.point_coefficients.ravel()
        return self

    def predict(self, Z: np.ndarray) -> np.ndarray:
        return self._model.evaluate(self._scale * Z).ravel()


def _scikit_learn(case: Case) -> Any:
    from sklearn.kernel_ridge import KernelRidge

    return KernelRidge(alpha=case.alpha, kernel=case.kernel, gamma=case.gamma)


def _ridge(case: Case) -> Any:
    from sklearn.linear_model import Ridge

    return Ridge(alpha=case.alpha, fit_intercept=False)


def _himalaya(case: Case) -> Any:
    from himalaya.kernel_ridge import KernelRidge

    # Its tol bounds the largest relative step of any coefficient, which is far stricter than a residual.
    return KernelRidge(
        alpha=case.alpha,
        kernel=case.kernel,
        kernel_params=None if case.kernel == "linear" else {"gamma": case.gamma},
        solver="conjugate_gradient",
        solver_params={"tol": 1000 * case.tol, "max_iter": 2000},
        warn=False,
    )


def _nystroem(case: Case, features: int) -> Any:
    from sklearn.kernel_approximation import Nystroem
    from sklearn.pipeline import make_pipeline

    return make_pipeline(Nystroem(gamma=case.gamma, n_components=features, random_state=0), _ridge(case))


def _random_features(case: Case, features: int) -> Any:
    from sklearn.kernel_approximation import RBFSampler
    from sklearn.pipeline import make_pipeline

    return make_pipeline(RBFSampler(gamma=case.gamma, n_components=features, random_state=0), _ridge(case))


def _gram_matrices(count: float) -> Callable[[Case], float]:
    return lambda case: count * 8 * case.n**2


def _feature_matrices(case: Case, features: int | None = None) -> float:
    return 3 * 8 * case.n * (features or case.p)


PEERS = {
    "scikit-learn": Peer(_scikit_learn, "sklearn", _gram_matrices(3), ("rbf", "laplacian", "poly", "linear")),
    "himalaya": Peer(_himalaya, "himalaya", _gram_matrices(1.2), ("rbf", "poly", "linear")),
    "dense": Peer(DenseSolve, "scipy", _gram_matrices(1.2), oracle.KERNELS),
    "dense-blocked": Peer(BlockedSolve, "scipy", _gram_matrices(1.2), oracle.KERNELS),
    "ferreus-rbf": Peer(Ferreus, "ferreus_rbf", lambda case: 10_000 * case.n, ("abel",)),
    "Ridge": Peer(_ridge, "sklearn", _feature_matrices, ("linear",)),
    "dask-ml": Peer(DaskRidge, "dask_ml", _feature_matrices, ("linear",)),
    "Nystroem": Peer(_nystroem, "sklearn", _feature_matrices, ("rbf",)),
    "random features": Peer(_random_features, "sklearn", _feature_matrices, ("rbf",)),
}
EXACT_PEERS = ("scikit-learn", "himalaya", "dense")
