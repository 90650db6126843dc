"""Kernel ridge regression."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from bigkrr.arrays import Vector
from bigkrr.errors import InputError
from bigkrr.estimators.estimator import projection_of
from bigkrr.estimators.process import RidgeRegressor
from bigkrr.estimators.warm import WarmStarting
from bigkrr.planning.plan import Plan
from bigkrr.planning.problem import Request
from bigkrr.routes.fitting import fit_ridge
from bigkrr.routes.gram_file import write_gram
from bigkrr.routes.planner import foresee
from bigkrr.runtime.budget import Size
from bigkrr.storage.folder import Location


@dataclass(eq=False, repr=False)
class KernelRidge(WarmStarting, RidgeRegressor):
    """Exact kernel ridge regression: minimises Σ w (y − f(x))² + alpha ‖f‖².

    A replacement for `sklearn.kernel_ridge.KernelRidge`, whose parameters it takes.

    Parameters
    ----------
    alpha : float, or one for each target
    kernel : a name, a `bigkrr.kernels.Kernel`, a Gaussian-process kernel, or a function of two rows
    gamma : float, one for each column (by place or by name), or "median"; by default 1 / n_features, 1 for "chi2"
    degree, coef0, kernel_params : as in scikit-learn; "matern" reads `kernel_params["nu"]`
    fit_intercept : add an exact, unpenalised intercept
    warm_start : start each fit from the one before, as `fit` does from its `start`
    std_method : "exact"; "nearest", a quick upper bound; or "auto", which takes that only for intervals that it suits
    route : "auto", "primal" or "dual", which are exact; or "centres", which takes time linear in the rows
    max_distance, n_centres : on centres, the distance from the exact model to reach, or else a fixed number
    solver : "auto", "direct", "cg" or "minres", on the dual route
    gram : "auto", "zarr" to store the tiles, "recompute", or "tree" for one to three columns
    preconditioner : "auto", "low_rank", "vecchia" or "combined"
    precision : "auto", "mixed" or "float64". The residual is always verified in float64, if only on a sample.
    tol, max_iter : limits on each target's true relative residual, and on the iterations of one run
    tile_size, rank : rows in a tile, and the preconditioner's rank; planned when None
    memory_limit, disk_limit : for each worker process, such as "2GB"; with threads, for this whole process
    workdir, storage_options : a path or URL at which work is kept, and resumed from
    client : a Dask `Client` or a scheduler's address; by default the active client, or else threads
    progress : True for a display, or a function that takes each `bigkrr.progress.Update`
    random_state : seeds the preconditioner and the planner's sample

    Attributes
    ----------
    dual_coef_, X_fit_, centres_, coef_, intercept_, gamma_, kernel_, rkhs_norm_, std_scale_,
    n_iter_, history_, report_
    """

    alpha: Any = 1
    _: KW_ONLY
    kernel: Any = "linear"
    fit_intercept: bool = False

    def check_parameters(self) -> None:
        super().check_parameters()
        penalties(self.alpha)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, start: Any = None) -> Self:
        """X, y and the weights may be arrays, frames, sparse matrices, Dask collections or zarr arrays.

        A fitted model to `start` from saves time after rows were appended or targets changed. Its encoding is kept,
        and so is its gamma where this one's is "median". The answer is the same to `tol`.
        """
        earlier, X, encoding = self._earlier(start, X)
        with self._opened(X, y, sample_weight) as (session, dataset):
            alphas = penalties(self.alpha, dataset.Y.shape[1])
            kernel = self._kernel_after(earlier, session, dataset)
            model = fit_ridge(session, dataset, kernel, alphas, self.fit_intercept, earlier)
        return self._adopt_ridge(model, X, dataset)._adopt_encoding(encoding)

    def plan(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        rows: int | None = None,
        workers: int | None = None,
        cores: int | None = None,
        bandwidth: Size = None,
    ) -> Plan:
        """What `fit` would do, and what it should take.

        The keywords make it a projection: to so many `rows` like these, on `workers` machines of so many `cores`,
        whose links carry `bandwidth` bytes a second. `memory_limit` and `disk_limit` then describe each machine.
        """
        projection = projection_of({"rows": rows, "workers": workers, "cores": cores, "bandwidth": bandwidth})
        with self._opened(X, y, sample_weight) as (session, dataset):
            kernel = self._kernel_for(session, dataset, self.gamma)
            alphas = penalties(self.alpha, dataset.Y.shape[1])
            return foresee(session, dataset, kernel, Request(alphas), projection, self.fit_intercept)

    def write_gram(self, X: Any, out: Location, overwrite: bool = False) -> None:
        """Write the whole symmetric matrix k(X, X) as a plain zarr array."""
        with self._opened(X, None, None, needs_target=False) as (session, dataset):
            kernel = self._kernel_for(session, dataset, self.gamma)
            write_gram(session, dataset.X, kernel, session.settings.folder(out), overwrite)


def one_penalty(alpha: Any, may_be_zero: bool = False) -> float:
    alphas = penalties(alpha)
    if len(alphas) > 1 or not (may_be_zero or alphas[0]):
        raise InputError(f"alpha must be one {'' if may_be_zero else 'positive '}number here, not {alpha!r}.")
    return float(alphas[0])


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
