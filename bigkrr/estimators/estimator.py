"""The base of every estimator: it opens a fit's session and data, and then holds, uses and saves the `Model`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from bigkrr.arrays import Matrix, read_only_view
from bigkrr.data.dataset import Dataset
from bigkrr.data.encoding.table_encoding import by_name
from bigkrr.data.tables.containers import has_names, is_frame
from bigkrr.data.training.tails import linked
from bigkrr.errors import InputError
from bigkrr.estimators.inputs import Encoded, as_encoded, checked_rows, column_names, with_mean_factor
from bigkrr.estimators.parameters import Parameters
from bigkrr.kernels.builtin import Linear
from bigkrr.kernels.columns import Names
from bigkrr.kernels.kernel import Kernel, Mapped
from bigkrr.kernels.metrics import FEW_ROWS
from bigkrr.model.bases import RowBasis
from bigkrr.model.function import Fit
from bigkrr.model.model import Model
from bigkrr.model.report import Report
from bigkrr.routes.prediction import predict
from bigkrr.routes.session import Session, open_session
from bigkrr.rows.conversion import as_rows, is_dask, is_zarr
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.storage.folder import Folder, Location

SMALL_MODEL = 100_000  # Coefficients. For a few rows, opening a runtime would take longer than the product.


class KernelEstimator(Parameters):
    """Every `fit` takes the same three steps: `_opened`, a route that gives a `Fit`, and `_adopt(_model_of(fit))`."""

    def predict_encoded(self, X: Any) -> Matrix:
        """The predictions for numeric rows, with no table encoding applied and nothing left lazy."""
        return self.model_.decision_function(X, self._compute)

    def save(
        self, path: Location, storage_options: Mapping[str, Any] | None = None, overwrite: bool = True
    ) -> None:
        """Write the model as a zarr group, whole or not at all. Only an earlier model is ever replaced."""
        model = self.model_
        folder = Folder(path, storage_options) if storage_options else self._settings().folder(path)
        kind = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("bigkrr."))
        own = {"class": kind.__name__, "parameters": self._parameters_to_json(), "state": self._saved_state()}
        model.save(folder, own, overwrite)

    @property
    def model_(self) -> Model:
        """The fitted model, which all predictions go through."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)  # Its error is an AttributeError too, so `hasattr` works.
        return self._model

    @model_.setter
    def model_(self, model: Model) -> None:
        self._adopt(model)

    @property
    def encoding_(self) -> Any:
        """What turns a table's raw columns into features, or `None` if the model was not fitted from one."""
        return self._model.encoding if self.__sklearn_is_fitted__() else None

    @property
    def report_(self) -> Report:
        return self.model_.fit.report

    @property
    def n_iter_(self) -> int:
        return self.report_.n_iter

    @property
    def history_(self) -> list[tuple[int, float]]:
        """(iteration, residual), for the iterations of this run."""
        return list(self.model_.fit.history)

    @property
    def kernel_(self) -> Kernel:
        return self.model_.fit.kernel

    @property
    def gamma_(self) -> Any:
        """The kernel's gamma, as the default or "median" came out; `None` if it has none."""
        kernel = self.kernel_
        return getattr(kernel.kernel if isinstance(kernel, Mapped) else kernel, "gamma", None)

    @property
    def intercept_(self) -> Any:
        return self.model_.shaped(read_only_view(self.model_.fit.intercept)[None])[0]

    @property
    def rkhs_norm_(self) -> Any:
        """‖f‖ for each target; NaN where an indefinite kernel makes its square negative."""
        return self.model_.shaped(read_only_view(self.model_.fit.rkhs_norm)[None])[0]

    @property
    def coef_(self) -> Matrix:
        """For the linear kernel: (n_features,), or (n_targets, n_features) as in scikit-learn's `Ridge`."""
        fit = self.model_.fit
        if type(fit.kernel) is not Linear or fit.report.n_regions:
            raise AttributeError("coef_ exists only for the linear kernel, and not by regions.")
        basis, coefficients = fit.basis, fit.coefficients
        return self.model_.shaped(
            basis.rows.read().T @ coefficients
            if isinstance(basis, RowBasis)
            else read_only_view(coefficients)
        ).T

    @property
    def dual_coef_(self) -> Matrix:
        if self.report_.n_regions:
            raise AttributeError(
                "A fit by regions has no dual_coef_: each region has coefficients of its own."
            )
        coefficients = self.model_.fit.record.dual_coef
        return self.model_.shaped(
            read_only_view(self._primal_dual_coef() if coefficients is None else coefficients)
        )

    @property
    def X_fit_(self) -> Any:
        """The training rows: an array if they are in memory, and otherwise an object that `np.asarray` reads."""
        rows = self.model_.fit.record.rows
        if rows is None:
            raise AttributeError(
                "This model has no X_fit_: it predicts without its training rows, or keeps them by region."
            )
        return read_only_view(rows.read()) if rows.in_memory else rows

    @property
    def centres_(self) -> Any:
        """The training rows that a fit on centres kept; with a precomputed kernel, a column of their numbers."""
        if self.report_.route != "centres":
            raise AttributeError('centres_ exists only after a fit with route="centres".')
        return self.X_fit_

    # Fitting.

    @contextmanager
    def _opened(
        self, X: Any, y: Any, sample_weight: Any, needs_target: bool = True
    ) -> Iterator[tuple[Session, Dataset]]:
        """Check the parameters and the data, and open a session on them. The fitted state is left alone."""
        self.check_parameters()
        if y is None and needs_target:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        given = as_encoded(X)
        names, X = column_names(given.rows), checked_rows(given.rows, reset=True)
        with open_session(self._settings()) as session:
            dataset = session.dataset(X, linked(y, given.link) if given.link else y, sample_weight)
            yield session, dataset if names is None else replace(dataset, given_names=Names.plain(names))

    def _model_of(self, fit: Fit, X: Any, y: Any, sample_weight: Any, **parts: Any) -> Model:
        """The model of a fit to these arguments of `fit`. `parts` are further fields of `Model`."""
        given = as_encoded(X)
        if given.link:
            function = partial(self._compute, fit, is_quiet=True)  # No listener may cost the finished fit.
            seed = self._settings().draw_seed()
            parts["link"] = with_mean_factor(given.link, function, given.rows, y, sample_weight, seed)
        parts.setdefault("encoding", given.encoding)
        return Model(fit, feature_names=column_names(given.rows), **parts)

    def _adopt(self, model: Model) -> Self:
        """Become fitted. A fit does this last, so that a failure leaves the earlier model whole."""
        self.__dict__.pop("feature_names_in_", None)
        if model.feature_names is not None:
            self.feature_names_in_ = model.feature_names
        self._model, self.n_features_in_ = model, model.n_features
        return self

    # Predicting.

    def _features(self, X: Any) -> Any:
        """New rows as the model takes them: encoded, and checked against the training columns."""
        model = self.model_
        if isinstance(X, Encoded):
            return X.rows
        if model.encoding is not None:
            return checked_rows(model.encoding.apply(X), reset=False)  # The encoding knows the names.
        if model.feature_names is None:
            is_plain = type(X) is np.ndarray and X.dtype == np.float64 and X.shape[1:] == (model.n_features,)
            if is_plain and len(X) <= FEW_ROWS and np.isfinite(X).all():
                return X  # scikit-learn's checks would take longer than the answer.
        elif has_names(X) and not (is_frame(X) and hasattr(X, "iloc")):
            return by_name(X, list(model.feature_names))  # scikit-learn checks a pandas frame's names.
        return checked_rows(X, reset=False, estimator=self)

    def _evaluate(self, fit: Fit, Z: Any) -> Any:
        """The fit's values at these features: a Dask array for Dask or zarr input, and otherwise computed now."""
        if not (is_dask(Z) or is_zarr(Z)):
            return self._compute(fit, Z)
        from bigkrr.routes.lazy import predict_lazily

        return predict_lazily(fit, Z)

    def _compute(self, fit: Fit, Z: Any, is_quiet: bool = False) -> Matrix:
        """The fit's values at these features, computed now: a few here, and many on the threads or the cluster."""
        rows = as_rows(Z)
        if 0 < len(rows) <= FEW_ROWS and not rows.is_vector and len(fit.coefficients) <= SMALL_MODEL:
            return fit.predict(rows.read())
        settings = self._settings()
        with open_session(replace(settings, progress=False) if is_quiet else settings) as session:
            return predict(fit, rows, session.runtime)

    @contextmanager
    def _opened_rows(self, Z: Any) -> Iterator[tuple[Session, Rows]]:
        """Open a session on rows that have no targets."""
        with self._opened(Z, None, None, needs_target=False) as (session, dataset):
            yield session, dataset.X

    # What subclasses fill in.

    def _primal_dual_coef(self) -> Matrix:
        raise AttributeError("This model was fitted on the primal route, and has no dual_coef_.")

    def _saved_state(self) -> dict[str, Any]:
        """The fitted attributes that the model does not hold, as JSON."""
        return {}

    def _restore_state(self, saved: dict[str, Any]) -> None:
        """Set the attributes that `_saved_state` gave."""

    # scikit-learn's protocols.

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    def __dir__(self) -> list[str]:
        """The attributes, without those that take a pass over the rows: notebooks read all that are listed."""
        costly: set[str] = set()
        if self.__sklearn_is_fitted__():
            record, basis = self._model.fit.record, self._model.fit.basis
            if record.training is not None:
                if not record.training.is_small:
                    costly = {"X_fit_", "dual_coef_"} if record.dual_coef is None else {"X_fit_"}
            elif record.rows is not None and not isinstance(record.rows, MemoryRows):
                costly = {"X_fit_", "coef_"} if isinstance(basis, RowBasis) else {"X_fit_"}
        return [name for name in object.__dir__(self) if name not in costly and hasattr(self, name)]
