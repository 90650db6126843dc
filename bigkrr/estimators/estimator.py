"""What all the estimators share: parameters, input checks, prediction and saving."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from bigkrr.arrays import Matrix, read_only_view
from bigkrr.data.dataset import Dataset
from bigkrr.data.encoding.columns import by_name
from bigkrr.data.tables.containers import has_names, is_frame, is_labelled_array
from bigkrr.errors import BigKRRError, InputError, redact
from bigkrr.estimators import state
from bigkrr.kernels.builtin import Linear
from bigkrr.kernels.columns import Names, bind, needs_names
from bigkrr.kernels.foreign import Pairwise, converted
from bigkrr.kernels.kernel import Kernel, Mapped
from bigkrr.kernels.metrics import FEW_ROWS
from bigkrr.kernels.registry import is_on_sphere, make_kernel, takes_gamma
from bigkrr.model.bases import RowBasis
from bigkrr.model.format import save_model
from bigkrr.model.function import CentresRecord, Fit, PrimalRecord
from bigkrr.model.report import Report
from bigkrr.routes.prediction import predict
from bigkrr.routes.session import Session, open_session
from bigkrr.routes.settings import Projection, Settings
from bigkrr.rows.conversion import as_rows, is_dask, is_lazy, is_zarr
from bigkrr.rows.sources import MemoryRows
from bigkrr.runtime.budget import Size
from bigkrr.selection.gamma import median_gamma
from bigkrr.storage.folder import Folder, Location

# Live connections and secrets: `clone` shares them, and nothing else shows or stores them.
PRIVATE_PARAMETERS = ("client", "storage_options")
SMALL_MODEL = 100_000  # Coefficients. For a few rows, opening a runtime would take longer than the product.


@dataclass(eq=False, repr=False, kw_only=True)
class _Parameters(BaseEstimator):
    """The keywords of every estimator, which `KernelRidge` explains. A subclass adds its own as further fields."""

    kernel: Any = "rbf"
    gamma: Any = None
    degree: float = 3
    coef0: float = 1
    kernel_params: Mapping[str, Any] | None = None
    fit_intercept: bool = True
    route: str = "auto"
    solver: str = "auto"
    gram: str = "auto"
    preconditioner: str = "auto"
    precision: str = "auto"
    tol: float = 1e-6
    max_iter: int | None = None
    tile_size: int | None = None
    rank: int | None = None
    max_distance: float = 0.01
    n_centres: int | None = None
    memory_limit: Size = None
    disk_limit: Size = None
    workdir: Location | None = None
    storage_options: Mapping[str, Any] | None = None
    client: Any = None
    progress: Any = False
    random_state: Any = 0


class KernelEstimator(_Parameters):
    encoding_: Any = None  # Turns a table's raw columns into X, if the model was fitted from one.
    model_: Fit
    _target_is_vector: bool
    _lost: frozenset[str] = frozenset()  # The private parameters that a pickle has dropped.

    def check_parameters(self) -> None:
        """Raise `InputError` for a parameter that no data could make valid."""
        self._settings()
        if not isinstance(self.fit_intercept, bool | np.bool_):
            raise InputError(f"fit_intercept must be True or False, not {self.fit_intercept!r}.")
        for kernel, gamma in self._kernel_choices():
            make_kernel(
                kernel, None if _is_median(gamma) else gamma, self.degree, self.coef0, self.kernel_params, 1
            )

    def predict_encoded(self, X: Any) -> Matrix:
        """The fitted function on numeric rows, with no table encoding applied and nothing left lazy."""
        check_is_fitted(self)
        Z, model = as_rows(X), self.model_
        if 0 < len(Z) <= FEW_ROWS and not Z.is_vector and len(model.coefficients) <= SMALL_MODEL:
            return self._shaped(model.predict(Z.read()))
        with open_session(self._settings()) as session:
            return self._shaped(predict(model, Z, session.runtime))

    def save(
        self, path: Location, storage_options: Mapping[str, Any] | None = None, overwrite: bool = True
    ) -> None:
        """Write the model as a zarr group, whole or not at all. Only an earlier model is ever replaced."""
        check_is_fitted(self)
        folder = Folder(path, storage_options) if storage_options else self._settings().folder(path)
        save_model(self.model_, state.describe(self), folder, overwrite)

    @property
    def report_(self) -> Report:
        return self._fitted.report

    @property
    def n_iter_(self) -> int:
        return self.report_.n_iter

    @property
    def history_(self) -> list[tuple[int, float]]:
        """(iteration, residual), for the iterations of this run."""
        return list(self._fitted.history)

    @property
    def kernel_(self) -> Kernel:
        return self._fitted.kernel

    @property
    def gamma_(self) -> Any:
        """The kernel's gamma, as the default or "median" came out; `None` if it has none."""
        kernel = self.kernel_
        return getattr(kernel.kernel if isinstance(kernel, Mapped) else kernel, "gamma", None)

    @property
    def intercept_(self) -> Any:
        return self._shaped(read_only_view(self._fitted.intercept)[None])[0]

    @property
    def rkhs_norm_(self) -> Any:
        """‖f‖ for each target; NaN where an indefinite kernel makes its square negative."""
        return self._shaped(read_only_view(self._fitted.rkhs_norm)[None])[0]

    @property
    def coef_(self) -> Matrix:
        """For the linear kernel: (n_features,), or (n_targets, n_features) as in scikit-learn's `Ridge`."""
        model = self._fitted
        if type(model.kernel) is not Linear:
            raise AttributeError("coef_ exists only for the linear kernel.")
        basis, coefficients = model.basis, model.coefficients
        return self._shaped(
            basis.rows.read().T @ coefficients
            if isinstance(basis, RowBasis)
            else read_only_view(coefficients)
        ).T

    @property
    def dual_coef_(self) -> Matrix:
        coefficients = self._fitted.record.dual_coef
        return self._shaped(
            read_only_view(self._primal_dual_coef() if coefficients is None else coefficients)
        )

    @property
    def X_fit_(self) -> Any:
        """The training rows: an array if they are in memory, and otherwise an object that `np.asarray` reads."""
        rows = self._fitted.record.rows
        if rows is None:
            raise AttributeError(
                "X_fit_ was not saved or pickled: this model predicts without its training rows."
            )
        return read_only_view(rows.read()) if rows.in_memory else rows

    @property
    def centres_(self) -> Any:
        """The training rows that a fit on centres kept; with a precomputed kernel, a column of their numbers."""
        if not isinstance(self._fitted.record, CentresRecord):
            raise AttributeError('centres_ exists only after a fit with route="centres".')
        return self.X_fit_

    # What subclasses build on.

    def _settings(self) -> Settings:
        given = {field.name: getattr(self, field.name) for field in fields(Settings) if field.name != "lost"}
        return Settings(**given, lost=self._lost)

    @contextmanager
    def _opened(
        self, X: Any, y: Any, sample_weight: Any, needs_target: bool = True
    ) -> Iterator[tuple[Session, Dataset]]:
        """Check the parameters and the data, without touching the estimator's fitted state."""
        self.check_parameters()
        if y is None and needs_target:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        names, X = _column_names(X), _checked(_Columns(), X, reset=True)
        with open_session(self._settings()) as session:
            dataset = session.dataset(X, y, sample_weight)
            yield session, dataset if names is None else replace(dataset, given_names=Names.plain(names))

    def _kernel_choices(self) -> list[tuple[Any, Any]]:
        """Each pair of `kernel` and `gamma` that a fit may use."""
        return [(self.kernel, self.gamma)]

    def _kernel_for(self, session: Session, dataset: Dataset, gamma: Any, kernel: Any = None) -> Kernel:
        kernel = self.kernel if kernel is None else kernel
        if _is_median(gamma) or (gamma is None and is_on_sphere(kernel)):  # In km, 1/p would mean nothing.
            gamma = (
                median_gamma(dataset.X, kernel, session.seed, dataset.weights)
                if takes_gamma(kernel)
                else None
            )
        made = make_kernel(kernel, gamma, self.degree, self.coef0, self.kernel_params, dataset.X.shape[1])
        if (
            isinstance(made, Pairwise)
            and not made.parameters
            and (ours := converted(kernel, dataset.X.shape[1]))
        ):
            made.mention_noise()
            return ours
        return bind(made, dataset.names) if needs_names(made) else made

    def _adopt(self, model: Fit, X: Any, target_is_vector: bool) -> Self:
        """Become fitted. Called last, so that a failed fit leaves an earlier one whole."""
        for name in ("feature_names_in_", "encoding_"):
            self.__dict__.pop(name, None)
        if (names := _column_names(X)) is not None:
            self.feature_names_in_ = names
        self.n_features_in_ = model.basis.n_features
        self.model_, self._target_is_vector = model, target_is_vector
        return self

    def _adopt_encoding(self, encoding: Any) -> Self:
        if encoding is not None:
            self.encoding_ = encoding
        return self

    def _numeric(self, X: Any) -> Any:
        """New rows as the model takes them: encoded, and checked against the training columns."""
        width = self._fitted.basis.n_features
        if self.encoding_ is not None:
            return _checked(_Columns(), self.encoding_.apply(X), reset=False)  # The encoding knows the names.
        is_plain = type(X) is np.ndarray and X.dtype == np.float64 and X.shape[1:] == (width,)
        if (
            is_plain
            and len(X) <= FEW_ROWS
            and not hasattr(self, "feature_names_in_")
            and np.isfinite(X).all()
        ):
            return X  # scikit-learn's checks would take longer than the answer.
        # scikit-learn itself checks the names of a pandas frame.
        if hasattr(self, "feature_names_in_") and has_names(X) and not (is_frame(X) and hasattr(X, "iloc")):
            return by_name(X, self.feature_names_in_)
        return _checked(self, X, reset=False)

    def _evaluate(self, X: Any) -> Any:
        """The fitted function on raw rows; a lazy Dask array for Dask or zarr input."""
        X = self._numeric(X)
        if not (is_dask(X) or is_zarr(X)):
            return KernelEstimator.predict_encoded(self, X)
        from bigkrr.routes.lazy import predict_lazily

        return self._shaped(predict_lazily(self.model_, X))

    def _shaped(self, columns: Any) -> Any:
        return columns[:, 0] if self._target_is_vector else columns

    def _primal_dual_coef(self) -> Matrix:
        raise AttributeError("This model was fitted on the primal route, and has no dual_coef_.")

    def _saved_state(self) -> dict[str, Any]:
        """Fitted attributes beyond the model, as JSON."""
        return {}

    def _restore_state(self, saved: dict[str, Any]) -> None:
        """The inverse of `_saved_state`."""

    @property
    def _fitted(self) -> Fit:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)  # Its error is an AttributeError too, so `hasattr` works.
        return self.model_

    # scikit-learn's protocols.

    def __sklearn_is_fitted__(self) -> bool:
        return "model_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = isinstance(self.kernel, str) and self.kernel == "precomputed"
        return tags

    def __sklearn_clone__(self) -> Self:
        shared = {name: getattr(self, name) for name in (*PRIVATE_PARAMETERS, "progress")}
        others = {name: value for name, value in self.get_params(deep=False).items() if name not in shared}
        twin = type(self)(**{name: clone(value, safe=False) for name, value in others.items()}, **shared)
        if self._lost:
            twin._lost = self._lost
        if hasattr(self, "_metadata_request"):
            twin._metadata_request = deepcopy(self._metadata_request)
        return twin

    def __dir__(self) -> list[str]:
        """Without what would take a pass over the rows: scikit-learn and notebooks read every name that is listed."""
        costly: set[str] = set()
        if (model := vars(self).get("model_")) is not None:
            record = model.record
            if isinstance(record, PrimalRecord):
                if record.training and not record.training.is_small:
                    costly = {"X_fit_", "dual_coef_"} if record.dual_coef is None else {"X_fit_"}
            elif record.rows is not None and not isinstance(record.rows, MemoryRows):
                costly = {"X_fit_", "coef_"} if isinstance(model.basis, RowBasis) else {"X_fit_"}
        return [name for name in object.__dir__(self) if name not in costly and hasattr(self, name)]

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        public = object.__new__(type(self))
        public.__dict__.update(vars(self), **dict.fromkeys(PRIVATE_PARAMETERS))
        return redact(BaseEstimator.__repr__(public, N_CHAR_MAX))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "storage_options" and type(value) is dict and value:
            value = _Secrets(value)
        elif name in ("workdir", "client") and type(value) is str and _without_secrets(value) != value:
            value = _SecretUrl(value)
        if name in self._lost:
            self._lost -= {name}
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), **dict.fromkeys(PRIVATE_PARAMETERS)}
        if lost := {name for name in PRIVATE_PARAMETERS if getattr(self, name)}:
            state["_lost"] = self._lost | lost
        return state | {"progress": False} if callable(state["progress"]) else state


class _WrongType(InputError, TypeError):
    """scikit-learn expects a `TypeError` here."""


class _Columns(BaseEstimator):
    """Takes what `validate_data` records, in place of an estimator whose fit may yet fail."""


class _Secrets(dict[str, Any]):
    """Storage options. A Pipeline prints its steps' parameters itself, so the value has to hide them."""

    def __repr__(self) -> str:
        return "{…}"


class _SecretUrl(str):
    def __repr__(self) -> str:
        return repr(_without_secrets(str(self)))


def _without_secrets(address: str) -> str:
    """A scheduler's address needs no scheme."""
    return redact(address) if "://" in address else re.sub(r"^[^/\s:]*:\S*@", "", address)


def flattened(y: Any) -> Any:
    """A single column as a vector, with scikit-learn's warning, for an estimator that has one target."""
    if y is None or is_lazy(y) or sparse.issparse(y) or np.ma.is_masked(y):
        return y
    return column_or_1d(y, warn=True) if np.asarray(y).shape[1:] == (1,) else y


def projection_of(given: Mapping[str, Any]) -> Projection | None:
    """From the keywords of `plan`."""
    return None if (projection := Projection(**given)) == Projection() else projection


def _is_median(gamma: Any) -> bool:
    return isinstance(gamma, str) and gamma == "median"


def _column_names(X: Any) -> Any:
    X = X[:0].to_pandas() if is_labelled_array(X) else X
    names = list(getattr(X, "column_names", None) or getattr(X, "columns", ()))
    return np.array(names, object) if names and all(isinstance(name, str) for name in names) else None


def _checked(estimator: BaseEstimator, X: Any, reset: bool) -> Any:
    """scikit-learn's checks and messages for data in memory; for the rest, those that read no rows."""
    is_table = reset and is_frame(X)
    try:
        if not is_lazy(X) and not np.ma.is_masked(X):
            # Training rows are checked for NaN as they are read, which saves a pass and names the place.
            X = validate_data(
                estimator,
                X,
                reset=reset,
                accept_sparse="csr",
                ensure_all_finite=not reset,
                ensure_min_samples=int(reset),
            )
            X = X.astype(np.float64) if X.dtype == object else X
        elif hasattr(X, "columns"):
            validate_data(estimator, X._meta, reset=reset, skip_check_array=True)
    except BigKRRError:
        raise
    except (ValueError, TypeError) as error:
        has_text = is_table and ("convert" in str(error) or isinstance(error, TypeError))
        advice = " An estimator takes numbers; bigkrr.Job encodes a raw table's text and dates." * has_text
        raise (_WrongType if isinstance(error, TypeError) else InputError)(f"{error}{advice}") from None
    return X
