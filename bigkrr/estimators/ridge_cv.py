"""Kernel ridge regression that chooses its own parameters."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.utils.metadata_routing import get_routing_for_object

from bigkrr.arrays import Vector
from bigkrr.data.dataset import Dataset
from bigkrr.errors import InputError, warn_caller
from bigkrr.estimators.cv_conventions import (
    check_splitter,
    folds_of,
    require_scorable,
    results_of,
    scoring_of,
    with_parameter_columns,
)
from bigkrr.estimators.inputs import as_encoded
from bigkrr.estimators.parameters import from_json, median_gamma, penalties, to_json
from bigkrr.estimators.regressor import RidgeRegressor
from bigkrr.kernels.registry import takes_gamma
from bigkrr.routes.session import Session
from bigkrr.routes.uncertainty import calibration_of, observations_of
from bigkrr.selection.grid_search import LEAST_ALPHA, Candidate, Grid, GridSearch

PRUNED_ROWS = 10_000  # With more rows, losers are pruned unasked.
FINDINGS = ("best_params_", "best_score_", "best_index_", "n_splits_")


@dataclass(eq=False, repr=False)
class KernelRidgeCV(RidgeRegressor):
    """`KernelRidge` with alpha, gamma and the kernel chosen by cross-validation, then refitted on all the rows.

    All the alphas and folds of one kernel share each sweep and one preconditioner. The scores are those of
    `GridSearchCV`.

    Parameters
    ----------
    alphas : the penalties to try; by default a walk in half decades, from min_alpha to 1e6
    min_alpha : how low the walk may go, for as long as that helps
    gammas : the gammas to try; by default `gamma` if that is given, and otherwise a walk over powers of two
    cv : a number of unshuffled folds, a fraction to hold out, a scikit-learn splitter, or pairs of row numbers
    scoring : "correlation", the name of a scikit-learn scorer, or one from `make_scorer`; by default R²
    alpha_per_target : choose alpha for each target alone
    prune : whether clear losers stop at a loose tolerance; "auto" says so without `alphas`, or above 10,000 rows
    kernel : as in `KernelRidge`, but "rbf" by default; or a list of kernels to choose from

    The others are those of `KernelRidge`.

    Attributes
    ----------
    alpha_, gamma_, best_params_, best_score_, best_index_, n_splits_, cv_results_, and those of `KernelRidge`
    """

    alphas: Any = None
    gammas: Any = None
    cv: Any = 5
    _: KW_ONLY
    scoring: Any = None
    alpha_per_target: bool = False
    prune: Any = "auto"
    min_alpha: float = LEAST_ALPHA
    fit_intercept: bool = False

    def check_parameters(self) -> None:
        super().check_parameters()
        self._alphas()
        check_splitter(self.cv)
        if (
            isinstance(self.min_alpha, bool)
            or not isinstance(self.min_alpha, Real)
            or not 0 < self.min_alpha <= 1e-6
        ):
            raise InputError(f"min_alpha must be above 0, and at most 1e-6, not {self.min_alpha!r}.")
        scoring_of(self.scoring, False)
        if not isinstance(self.alpha_per_target, bool | np.bool_):
            raise InputError(f"alpha_per_target must be True or False, not {self.alpha_per_target!r}.")
        if not isinstance(self.prune, bool | np.bool_) and self.prune != "auto":
            raise InputError(f'prune must be True, False or "auto", not {self.prune!r}.')

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Search, and refit the best. `groups` goes to the splitter. Weights count in the fits and the scores."""
        with self._opened(X, y, sample_weight) as (session, dataset):
            search = self._search(session, dataset, X, groups)
            fit, held_out = search.refit()
            observations = observations_of(fit, dataset, self.fit_intercept)
            calibration = calibration_of(session, fit, observations, held_out)
        model = self._model_of(
            fit, X, y, sample_weight, is_vector=dataset.Y.is_vector, observations=observations
        )
        self.__dict__.update(self._findings(search))
        return self._adopt_ridge(replace(model, calibration=calibration))

    def search(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> dict[str, Any]:
        """The search alone: `cv_results_`, `best_params_` and the like by name. The estimator is unchanged."""
        with self._opened(X, y, sample_weight) as (session, dataset):
            return self._findings(self._search(session, dataset, X, groups))

    def get_metadata_routing(self) -> Any:
        """Unless `set_fit_request` says otherwise, `fit` asks for the groups if its splitter does."""
        routing = deepcopy(super().get_metadata_routing())
        if routing.fit.requests["groups"] is None:
            wanted = get_routing_for_object(self.cv).split.requests.get("groups", False)
            routing.fit.add_request(param="groups", alias=wanted)
        return routing

    @property
    def alpha_(self) -> Any:
        """The chosen penalty: a float, or with `alpha_per_target` one for each target."""
        _ = self.model_
        return vars(self)["best_params_"]["alpha"]

    def _search(self, session: Session, dataset: Dataset, X: Any, groups: Any) -> GridSearch:
        folds = folds_of(self.cv, as_encoded(X).rows, dataset, groups, session.seed)
        scoring = scoring_of(self.scoring, self.alpha_per_target)
        require_scorable(scoring, folds)
        grid = Grid(
            self._kernels(),
            self._gammas(),
            self._alphas(),
            lambda kernel, gamma: self._kernel_for(session, dataset, gamma, kernel),
            lambda kernel: median_gamma(dataset.X, kernel, session.seed, dataset.weights),
            self.min_alpha,
        )
        is_costly = len(dataset.X) > PRUNED_ROWS or grid.alphas is None
        prune = is_costly if isinstance(self.prune, str) else bool(self.prune)
        search = GridSearch(session, dataset, grid, folds, scoring, self.fit_intercept, prune)
        search.run()
        return search

    def _findings(self, search: GridSearch) -> dict[str, Any]:
        """The search's results, by attribute name. As in `GridSearchCV`, rows go by alpha, then gamma, then kernel."""
        best, alphas = search.best, self._alphas()
        candidates = sorted(search.candidates, key=lambda one: (one.gamma_index, one.kernel_index))
        tried = sorted({alpha for one in candidates for alpha in one.scores})
        trials = [
            (self._parameters(one, alpha), one)
            for alpha in (tried if alphas is None else alphas.tolist())
            for one in candidates
            if alpha in one.scores
        ]
        results = results_of(trials)
        winners = set(best.best_alphas.tolist())
        rows = [row for row, (given, one) in enumerate(trials) if one is best and given["alpha"] in winners]
        chosen = self._parameters(
            best, best.best_alphas if len(best.best_alphas) > 1 else float(best.best_alphas[0])
        )
        for name, values in search.edges.items():
            shown = ", ".join(f"{value:g}" for value in sorted(set(values)))
            n_targets = len(best.best_alphas)
            count = f" for {len(values):,} of {n_targets:,} targets" * (name == "alpha" and n_targets > 1)
            where = f"at the edge of its grid{count}"
            advice = " Lower min_alpha to try." * (name == "alpha" and alphas is None and min(values) < 1)
            warn_caller(f"The best {name}, {shown}, is {where}. A better one may lie beyond it.{advice}")
        return {
            "cv_results_": results,
            "best_params_": chosen,
            "best_score_": best.score,
            "best_index_": max(rows, key=results["mean_test_score"].__getitem__),
            "n_splits_": len(next(iter(best.scores.values()))),
        }

    def _parameters(self, candidate: Candidate, alpha: Any) -> dict[str, Any]:
        """A trial's values of the parameters that were searched."""
        parameters = {"alpha": alpha}
        if self.gamma is None and takes_gamma(self._kernels()[candidate.kernel_index]):
            parameters["gamma"] = candidate.gamma
        if isinstance(self.kernel, list | tuple):
            parameters["kernel"] = self.kernel[candidate.kernel_index]
        return parameters

    def _alphas(self) -> Vector | None:
        try:
            return None if self.alphas is None else penalties(self.alphas)
        except InputError:
            raise InputError(f"alphas must be finite, non-negative numbers, not {self.alphas!r}.") from None

    def _gammas(self) -> list[Any] | None:
        if self.gammas is None:
            return None if self.gamma is None else [self.gamma]
        if self.gamma is not None:
            raise InputError("Give gamma or gammas, not both.")
        if not any(map(takes_gamma, self._kernels())):
            raise InputError(
                f"gammas has no effect on the kernel {self.kernel!r}. Leave it out, or list kernels."
            )
        is_one = isinstance(self.gammas, str | Mapping) or not np.iterable(self.gammas)
        gammas = [np.asarray(gamma).tolist() for gamma in ([self.gammas] if is_one else self.gammas)]
        if not gammas:
            raise InputError("gammas is empty.")
        return [float(gamma) if isinstance(gamma, int) else gamma for gamma in gammas]

    def _kernels(self) -> list[Any]:
        if not isinstance(self.kernel, list | tuple):
            return [self.kernel]
        if not self.kernel or any(isinstance(one, str) and one == "precomputed" for one in self.kernel):
            raise InputError('A list of kernels must hold at least one, and not "precomputed".')
        return list(self.kernel)

    def _kernel_choices(self) -> list[tuple[Any, Any]]:
        return [(kernel, gamma) for kernel in self._kernels() for gamma in self._gammas() or [None]]

    def _saved_state(self) -> dict[str, Any]:
        findings = {name: getattr(self, name) for name in FINDINGS}
        results = {name: values for name, values in vars(self)["cv_results_"].items() if "param_" not in name}
        return {
            "findings": to_json(findings),
            "results": to_json(results),
        }

    def _restore_state(self, saved: dict[str, Any]) -> None:
        if isinstance(self.kernel, list) and None in self.kernel:  # Kernels of code, which lost.
            self.kernel = [kernel for kernel in self.kernel if kernel is not None]
        findings, results = from_json(saved["findings"]), from_json(saved["results"])
        if isinstance(alphas := findings["best_params_"]["alpha"], list):
            findings["best_params_"]["alpha"] = np.array(alphas)
        results = {name: values if name == "params" else np.array(values) for name, values in results.items()}
        self.__dict__.update(findings, cv_results_=with_parameter_columns(results))
