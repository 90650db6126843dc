"""Kernel ridge regression."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin

from bigkrr.data.dataset import Dataset
from bigkrr.errors import InputError
from bigkrr.estimators.base import KernelEstimator
from bigkrr.estimators.scoring import r2_score
from bigkrr.fitting.export import write_gram
from bigkrr.fitting.plan import Plan
from bigkrr.fitting.ridge import fit_ridge
from bigkrr.fitting.task import plan_task
from bigkrr.linalg.arrays import Matrix, Vector
from bigkrr.runtime.budget import Size
from bigkrr.storage.folder import Folder, Location


class KernelRidge(MultiOutputMixin, RegressorMixin, KernelEstimator):
    """Exact kernel ridge regression: minimises Σ w (y − f(x))² + alpha ‖f‖².

    A replacement for `sklearn.kernel_ridge.KernelRidge`, whose parameters it takes.

    Parameters
    ----------
    alpha : float, or one for each target
    kernel : a name, a `bigkrr.kernels.Kernel`, a Gaussian-process kernel, or a function of two rows
    gamma : float, one for each column, or "median"; by default 1 / n_features, and 1 for "chi2"
    degree, coef0, kernel_params : as in scikit-learn; "matern" reads `kernel_params["nu"]`
    fit_intercept : add an exact, unpenalised intercept
    route : "auto", "primal" or "dual"
    solver : "auto", "direct", "cg" or "minres", on the dual route
    gram : "auto", "zarr" to store the tiles, or "recompute"
    precision : "auto", "mixed" or "float64". The residual is always verified in float64.
    tol, max_iter : limits on each target's true relative residual, and on the iterations of one run
    tile_size, rank : rows in a tile, and the preconditioner's rank; planned when None
    memory_limit, disk_limit : for each worker process, such as "2GB"; with threads, for this whole process
    workdir, storage_options : a path or URL at which work is kept, and resumed from
    client : a Dask `Client` or a scheduler's address; by default the active client, or else threads
    progress : True for a display, or a function that takes each `bigkrr.progress.Update`
    random_state : seeds the preconditioner and the planner's sample

    Attributes
    ----------
    dual_coef_, X_fit_, coef_, intercept_, gamma_, kernel_, rkhs_norm_, n_iter_, history_, report_
    """

    _training: Dataset | None = None  # On the primal route, for `dual_coef_`.

    def __init__(
        self,
        alpha: Any = 1,
        *,
        kernel: Any = "linear",
        gamma: Any = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: Mapping[str, Any] | None = None,
        fit_intercept: bool = False,
        route: str = "auto",
        solver: str = "auto",
        gram: str = "auto",
        precision: str = "auto",
        tol: float = 1e-6,
        max_iter: int | None = None,
        tile_size: int | None = None,
        rank: int | None = None,
        memory_limit: Size = None,
        disk_limit: Size = None,
        workdir: Location | None = None,
        storage_options: Mapping[str, Any] | None = None,
        client: Any = None,
        progress: Any = False,
        random_state: Any = 0,
    ) -> None:
        self._keep_parameters(locals())

    def check_parameters(self) -> None:
        super().check_parameters()
        penalties(self.alpha)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """X, y and the weights may be arrays, frames, sparse matrices, Dask collections or zarr arrays."""
        with self._opened(X, y, sample_weight) as (session, dataset):
            alphas = penalties(self.alpha, dataset.Y.shape[1])
            task = plan_task(session, dataset, self._kernel_for(session, dataset, self.gamma), alphas)
            model = fit_ridge(task, alphas, self.fit_intercept)
        self._training = dataset if model.dual_coef is None else None
        return self._adopt(model, X, dataset.Y.is_vector)

    def predict(self, X: Any) -> Any:
        """A NumPy array for data in memory, and a lazy Dask array for Dask or zarr."""
        return self._evaluate(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², averaged over the targets, and streamed."""
        with self._opened(self._numeric(X), y, sample_weight) as (session, dataset):
            return r2_score(self.model_, dataset, session.runtime)

    def plan(self, X: Any, y: Any, sample_weight: Any = None) -> Plan:
        """What `fit` would do, and what it should take."""
        with self._opened(X, y, sample_weight) as (session, dataset):
            kernel = self._kernel_for(session, dataset, self.gamma)
            return plan_task(
                session, dataset, kernel, penalties(self.alpha, dataset.Y.shape[1]), always_measure=True
            ).plan

    def write_gram(self, X: Any, out: Location, overwrite: bool = False) -> None:
        """Write the whole symmetric matrix k(X, X) as a plain zarr array."""
        with self._opened(X, None, None, needs_target=False) as (session, dataset):
            kernel = self._kernel_for(session, dataset, self.gamma)
            write_gram(session, dataset.X, kernel, Folder(out, session.settings.storage_options), overwrite)

    def _primal_dual_coef(self) -> Matrix:
        """W (y − f(X)) / alpha. It takes a pass over the rows, so it waits until it is asked for."""
        dataset, model = self._training, self.model_
        if dataset is None:
            raise AttributeError(
                'dual_coef_ needs the training rows, which a primal model does not save. Use route="dual".'
            )
        if not model.alphas.all():
            raise AttributeError('With alpha = 0 the primal route has no dual_coef_. Use route="dual".')
        errors = dataset.read_targets() - self.predict_encoded(dataset.X).reshape(dataset.Y.shape)
        weights = dataset.read_weights()
        coefficients = (errors if weights is None else weights[:, None] * errors) / model.alphas
        self._training = None
        self.model_ = replace(model, dual_coef=coefficients)
        return coefficients

    def __getstate__(self) -> dict[str, Any]:
        state, dataset = super().__getstate__(), self._training
        if dataset is not None and not all(rows is None or rows.in_memory for rows in vars(dataset).values()):
            state["_training"] = None
        return state


def penalties(alpha: Any, n_targets: int | None = None) -> Vector:
    """One non-negative penalty for each target."""
    try:
        alphas = np.array(alpha, float) if not isinstance(alpha, str) else np.array(np.nan)
    except (TypeError, ValueError):
        alphas = np.array(np.nan)
    if alphas.ndim > 1 or not alphas.size or not (np.isfinite(alphas) & (alphas >= 0)).all():
        raise InputError(
            f"alpha must be a finite, non-negative number, or one for each target, not {alpha!r}."
        )
    if n_targets is None:
        return alphas.ravel()
    if alphas.size not in (1, n_targets):
        raise InputError(
            f"alpha has {alphas.size} values, but y has {n_targets} target{'s' * (n_targets > 1)}."
        )
    return np.resize(alphas, n_targets)
