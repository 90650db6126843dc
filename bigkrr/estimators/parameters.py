"""The parameters that every estimator has: their checks, the kernel that they name, their secrets and their JSON."""

import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, clone

from bigkrr.arrays import Vector
from bigkrr.data.dataset import Dataset
from bigkrr.errors import InputError, redact
from bigkrr.kernels import metrics
from bigkrr.kernels.builtin import Abel, Matern, Periodic
from bigkrr.kernels.columns import bind, needs_names
from bigkrr.kernels.formula import Formula, Metric, Profile
from bigkrr.kernels.kernel import Kernel
from bigkrr.kernels.registry import (
    Pairwise,
    class_of,
    converted,
    is_builtin,
    is_on_sphere,
    is_process_kernel,
    kernel_from_json,
    kernel_to_json,
    make_kernel,
    takes_gamma,
)
from bigkrr.kernels.sphere import in_space
from bigkrr.routes.session import Session
from bigkrr.routes.settings import Projection, Settings
from bigkrr.rows.copies import weightless_rows
from bigkrr.rows.sources import Rows
from bigkrr.rows.views import RemainingRows
from bigkrr.runtime.budget import Size
from bigkrr.storage.folder import Location

# Live connections and secrets: `clone` shares them, and nothing else shows or stores them.
PRIVATE_PARAMETERS = ("client", "storage_options")
# A saved model leaves out what belongs to one run: its place, its listener, and how it was sped up.
UNSAVED = ("client", "storage_options", "workdir", "progress", "preconditioner", "warm_start")
MEDIAN_ROWS, MEDIAN_BYTES = 1000, 32_000_000  # The most in the sample that gamma="median" is taken from.


@dataclass(eq=False, repr=False, kw_only=True)
class Parameters(BaseEstimator):
    """The keywords of every estimator, which `KernelRidge` explains. A subclass adds its own as further fields."""

    kernel: Any = "rbf"
    gamma: Any = None
    degree: float = 3
    coef0: float = 1
    kernel_params: Mapping[str, Any] | None = None
    fit_intercept: bool = True
    route: str = Settings.route
    solver: str = Settings.solver
    gram: str = Settings.gram
    preconditioner: str = Settings.preconditioner
    precision: str = Settings.precision
    tol: float = Settings.tol
    max_iter: int | None = Settings.max_iter
    tile_size: int | None = Settings.tile_size
    rank: int | None = Settings.rank
    max_distance: float = Settings.max_distance
    n_centres: int | None = Settings.n_centres
    region_size: int = Settings.region_size
    memory_limit: Size = Settings.memory_limit
    disk_limit: Size = Settings.disk_limit
    workdir: Location | None = Settings.workdir
    storage_options: Mapping[str, Any] | None = Settings.storage_options
    client: Any = Settings.client
    progress: Any = Settings.progress
    random_state: Any = Settings.random_state

    _lost = frozenset[str]()  # The private parameters that a pickle has dropped.

    def check_parameters(self) -> None:
        """Raise `InputError` for a parameter that no data could make valid."""
        self._settings()
        if not isinstance(self.fit_intercept, bool | np.bool_):
            raise InputError(f"fit_intercept must be True or False, not {self.fit_intercept!r}.")
        for kernel, gamma in self._kernel_choices():
            make_kernel(
                kernel, None if is_median(gamma) else gamma, self.degree, self.coef0, self.kernel_params, 1
            )

    def _settings(self) -> Settings:
        given = {field.name: getattr(self, field.name) for field in fields(Settings) if field.name != "lost"}
        return Settings(**given, lost=self._lost)

    def _kernel_choices(self) -> list[tuple[Any, Any]]:
        """Each pair of `kernel` and `gamma` that a fit may use."""
        return [(self.kernel, self.gamma)]

    def _kernel_for(self, session: Session, dataset: Dataset, gamma: Any, kernel: Any = None) -> Kernel:
        """The kernel object for this gamma and these rows. By default it is the one that `self.kernel` names."""
        kernel = self.kernel if kernel is None else kernel
        if is_median(gamma) or (gamma is None and is_on_sphere(kernel)):  # In km, 1/p would mean nothing.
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

    def _parameters_to_json(self) -> dict[str, Any]:
        parameters = self.get_params(deep=False)
        return {name: to_json(value) for name, value in parameters.items() if name not in UNSAVED}

    # scikit-learn's protocols.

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


class _Secrets(dict[str, Any]):
    """Storage options. A Pipeline prints its steps' parameters itself, so the value has to hide them."""

    def __repr__(self) -> str:
        return "{…}"


class _SecretUrl(str):
    def __repr__(self) -> str:
        return repr(_without_secrets(str(self)))


def _without_secrets(address: str) -> str:
    """The address without its password. That of a scheduler may lack a scheme."""
    return redact(address) if "://" in address else re.sub(r"^[^/\s:]*:\S*@", "", address)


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


def projection_of(given: Mapping[str, Any]) -> Projection | None:
    """The projection that the keywords of `plan` ask for, if any."""
    return None if (projection := Projection(**given)) == Projection() else projection


def is_median(gamma: Any) -> bool:
    return isinstance(gamma, str) and gamma == "median"


def median_gamma(X: Rows, kernel: str, seed: int, weights: Rows | None = None) -> float:
    """One over the median of the distance that this kernel's gamma multiplies: squared, for dot products."""
    if weights is not None:
        weightless = weightless_rows(weights)
        X, weights = RemainingRows(X, weightless), RemainingRows(weights, weightless)
    size = min(len(X), MEDIAN_ROWS, max(MEDIAN_BYTES // X.row_bytes, 16))
    chosen = np.sort(np.random.default_rng(seed).choice(len(X), size, replace=False))
    sample = in_space(X.take(chosen)) if is_on_sphere(kernel) else X.take(chosen)
    kind = class_of(kernel)
    if kind is Periodic:  # Its distances are on a circle.
        return 1.0
    metric = kind().formula.metric
    distances = metrics.measure(
        Formula(Metric.SQUARED if metric == Metric.DOT else metric, Profile.POWER), sample, sample
    )
    pairs = None if weights is None else np.outer(*[weights.take(chosen)] * 2)
    is_used = distances > 0  # Duplicate rows say nothing about scale.
    if not is_used.any():
        return 1.0
    if pairs is None or not np.ptp(pairs):
        median = np.median(distances[is_used])
    else:
        median = np.quantile(distances[is_used], 0.5, weights=pairs[is_used], method="inverted_cdf")
    return float(median ** (-0.5 if kind in (Abel, Matern) else -1))


def to_json(value: Any) -> Any:
    """A parameter as JSON. An object such as a random generator or a splitter has done its work, and is dropped."""
    value = converted(value, 1) or value if is_process_kernel(value) else value
    if isinstance(value, Kernel):
        return {"kernel": kernel_to_json(value)} if is_builtin(value) else None
    if isinstance(value, Mapping):
        return {"items": [[to_json(key), to_json(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if hasattr(value, "tolist"):
        return to_json(value.tolist())
    return value if isinstance(value, str | int | float) else None


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "kernel" in value:
        return kernel_from_json(value["kernel"])
    return {key: from_json(item) for key, item in value["items"]}
