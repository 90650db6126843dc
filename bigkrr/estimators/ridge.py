"""Kernel ridge regression, and starting it from an earlier model."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np

from bigkrr.data.dataset import Dataset
from bigkrr.data.tables.containers import is_dask_frame, is_frame
from bigkrr.errors import InputError
from bigkrr.estimators.estimator import KernelEstimator
from bigkrr.estimators.inputs import Encoded
from bigkrr.estimators.parameters import is_median, penalties, projection_of
from bigkrr.estimators.regressor import RidgeRegressor
from bigkrr.kernels.kernel import Kernel, Precomputed
from bigkrr.kernels.registry import is_on_sphere
from bigkrr.model.function import Fit
from bigkrr.planning.plan import Plan
from bigkrr.planning.problem import Request
from bigkrr.routes.fitting import fit_ridge
from bigkrr.routes.gram_file import write_gram
from bigkrr.routes.planner import plan_fit
from bigkrr.routes.session import Session
from bigkrr.routes.uncertainty import observations_of
from bigkrr.runtime.budget import Size
from bigkrr.storage.folder import Location


@dataclass(eq=False, repr=False, kw_only=True)
class WarmStarting(KernelEstimator):
    """The base of the estimators that can begin where an earlier model ended."""

    warm_start: bool = False

    def check_parameters(self) -> None:
        super().check_parameters()
        if not isinstance(self.warm_start, bool | np.bool_):
            raise InputError(
                f"warm_start must be True or False, not {self.warm_start!r}. Give a model to fit, as start."
            )

    def _starting_point(self, start: Any, X: Any) -> tuple[Fit | None, Any]:
        """The fit to start from, and X in that model's encoding. There is no fit if it cannot serve these rows."""
        if start is None and self.warm_start and self.__sklearn_is_fitted__():
            start = self
        if start is None:
            return None, X
        if not (isinstance(start, KernelEstimator) and start.__sklearn_is_fitted__()):
            raise InputError(
                f"start must be a fitted bigkrr estimator, not {start!r}. bigkrr.load opens a saved one."
            )
        fit, encoding = start.model_.fit, start.encoding_
        if encoding is None or isinstance(X, Encoded):
            width = getattr(X.rows if isinstance(X, Encoded) else X, "shape", ())[1:]
            suits = isinstance(fit.kernel, Precomputed) or width in ((), (fit.basis.n_features,))
            return fit if suits else None, X
        if any(one.kind == "effect" for one in getattr(encoding, "derived", ())):
            raise InputError(
                "This model's encoding depends on its targets. Start from it with bigkrr.Job(..., warm_start=model)."
            )
        if is_frame(X) and not is_dask_frame(X) and hasattr(encoding, "columns"):
            from bigkrr.data.training.reusing import reuse_for_frame  # With pandas, which is slow to import.

            data = reuse_for_frame(X, encoding, self._settings().budget)
            rows, encoding, suits = data.train.X, data.encoding, data.is_encoded_as_before
        else:
            rows, suits = encoding.apply(X), True
        # The classes will be those of y, whatever labels the encoding was made with.
        encoding = replace(encoding, target=replace(encoding.target, labels=None))
        return fit if suits else None, Encoded(rows, encoding)

    def _kernel_after(self, earlier: Fit | None, session: Session, dataset: Dataset) -> Kernel:
        """The kernel for these rows. A gamma that is taken from the rows stays as it was in the earlier fit."""
        gamma = self.gamma
        is_from_rows = is_median(gamma) or (gamma is None and is_on_sphere(self.kernel))
        # A precomputed matrix gains a column with each row.
        if earlier is not None and not isinstance(earlier.kernel, Precomputed):
            earlier.require_features(dataset.X.shape[1])
            found = getattr(getattr(earlier.kernel, "kernel", earlier.kernel), "gamma", None)
            if (
                is_from_rows
                and found is not None
                and self._kernel_for(session, dataset, found) == earlier.kernel
            ):
                return earlier.kernel
        return self._kernel_for(session, dataset, gamma)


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
    route : "auto", "primal" or "dual", which are exact; or "centres" or "regions", in time linear in the rows
    max_distance, n_centres : on centres, the distance from the exact model to reach, or else a fixed number
    region_size : by regions, the rows in one local solve, with its halo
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
        """Fit the model. X, y and the weights may be arrays, frames, sparse matrices, Dask collections or zarr arrays.

        A fitted model to `start` from saves time after rows were appended or targets changed. Its encoding is kept,
        and so is its gamma where this one's is "median". The answer is the same to `tol`.
        """
        earlier, X = self._starting_point(start, X)
        with self._opened(X, y, sample_weight) as (session, dataset):
            alphas = penalties(self.alpha, dataset.Y.shape[1])
            kernel = self._kernel_after(earlier, session, dataset)
            fit = fit_ridge(session, dataset, kernel, alphas, self.fit_intercept, earlier)
        observations = observations_of(fit, dataset, self.fit_intercept)
        return self._adopt_ridge(
            self._model_of(fit, X, y, sample_weight, is_vector=dataset.Y.is_vector, observations=observations)
        )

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
            return plan_fit(session, dataset, kernel, Request(alphas), projection, self.fit_intercept)

    def write_gram(self, X: Any, out: Location, overwrite: bool = False) -> None:
        """Write the whole symmetric matrix k(X, X) as a plain zarr array."""
        with self._opened(X, None, None, needs_target=False) as (session, dataset):
            kernel = self._kernel_for(session, dataset, self.gamma)
            write_gram(session, dataset.X, kernel, session.settings.folder(out), overwrite)
