"""A job that chooses its kernel, gamma and alpha by cross-validation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from sklearn.metrics import make_scorer
from sklearn.model_selection import KFold, TimeSeriesSplit

from bigkrr.arrays import Matrix, Vector
from bigkrr.data.encoding.encoding import Target
from bigkrr.data.training.sampling import held_out_whole, number_groups, whole_units
from bigkrr.errors import InputError
from bigkrr.estimators.inputs import Encoded
from bigkrr.estimators.labels import accuracy_name, signs_of, weigh_classes
from bigkrr.estimators.ridge_cv import FINDINGS, PRUNED_ROWS, KernelRidgeCV
from bigkrr.jobs.base_models import is_model
from bigkrr.jobs.estimator_choice import kernel_parameter, make_estimator, shared_parameters
from bigkrr.jobs.inputs import training_groups
from bigkrr.jobs.job import Job, Training
from bigkrr.jobs.options import KERNELS_ON_SPHERE, PLOT, SEARCH_OPTIONS, JobSettings
from bigkrr.jobs.plots import plot_search
from bigkrr.model.model import codes_of
from bigkrr.routes.dual.folds import LOOSE_TOL
from bigkrr.storage.folder import Location

NON_NEGATIVE = {"chi2", "additive_chi2"}


class TuningJob(Job):
    """All that `bigkrr tune` does. `alpha`, `gamma` and `kernel` list the values to try.

    After `run`, `findings` holds `cv_results_`, `best_params_`, `best_score_`, `best_index_` and `n_splits_`,
    and `scoring` names their score.
    """

    command = "tune"

    def __init__(self, data: Any = None, *, plot: Location | None = None, **options: Any) -> None:
        if options.get("lat_lon") is not None and options.get("kernel") is None:
            options["kernel"] = KERNELS_ON_SPHERE
        self.search = {name: option.read(options.pop(name, None)) for name, option in SEARCH_OPTIONS.items()}
        self.kernels = kernels = self.search["kernel"]
        if options.get("warm_start") is not None or (len(kernels) > 1 and any(map(is_model, kernels))):
            raise InputError("A search takes no --warm-start, and a model's kernel only as the one --kernel.")
        # One kernel stands for all when the columns are encoded, and those of chi-squared allow no centring.
        super().__init__(
            data, **options, kernel=next((k for k in kernels if str(k) in NON_NEGATIVE), kernels[0])
        )
        if self.settings["loss"] != "squared":
            raise InputError(
                f"Only the squared loss can be tuned, not {self.settings['loss']}: its folds share their sweeps. "
                "Tune without --loss, and give the kernel and gamma that it finds to fit."
            )
        self.findings: dict[str, Any] = {}
        self.scoring = self.search["scoring"] or "r2"
        self.settings["plot"] = PLOT.read(plot)

    def result_of(self, model: Any) -> dict[str, Any]:
        found = {name.removesuffix("_"): value for name, value in self.findings.items()}
        return super().result_of(model) | found | {"scoring": self.scoring}

    def _plot(self, path: str, model: Any) -> None:
        plot_search(path, self.findings, self.scoring)

    def plan(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InputError(
            "A search has no single plan. Plan a Job with one of its kernels and its least alpha."
        )

    def _estimator(self, settings: JobSettings, target: Target | None = None) -> Any:
        make_estimator(settings, target)  # For its checks of the options.
        search = self.search
        kernels = [settings["kernel"] if is_model(one) else one for one in search["kernel"]]
        kernels = [kernel_parameter(one, settings) for one in kernels]
        chosen: dict[str, Any] = {
            "gamma": None,
            "kernel": kernels[0] if kernels == ["precomputed"] else kernels,
        }
        parameters = shared_parameters(settings) | chosen
        del parameters["alpha"]
        return KernelRidgeCV(
            search["alpha"],
            search["gamma"],
            make_splitter(search["cv"], settings),
            scoring=search["scoring"],
            alpha_per_target=search["alpha_per_target"],
            min_alpha=search["min_alpha"],
            **parameters,
        )

    def _train(self, training: Training, X: Encoded) -> Any:
        """Search, and fit the best. Classes are searched as a regression on their signs, and fitted by a classifier."""
        settings, _, _, data, estimator = training
        train = data.train
        groups = whole_units(train.X, training_groups(data), settings["split"], settings["random_state"])[0]
        if (labels := data.encoding.target.labels) is None:
            estimator.fit(X, train.y, train.weights, groups)
            self.findings = {name: getattr(estimator, name) for name in ("cv_results_", *FINDINGS)}
            return estimator
        if self.search["scoring"] or self.search["alpha_per_target"]:
            raise InputError(
                "Classes are tuned for accuracy, so --scoring and --alpha-per-target do not apply."
            )
        self.scoring = accuracy_name(settings["class_weight"])
        codes = np.arange(len(labels))
        weights = weigh_classes(settings["class_weight"], codes, train.y, codes, train.weights)
        estimator.set_params(scoring=make_scorer(_accuracy))
        if len(train.y) > PRUNED_ROWS:  # Further digits change hardly any row's class.
            estimator.set_params(tol=max(estimator.tol, LOOSE_TOL))
        self.findings = estimator.search(train.X, signs_of(train.y, codes), weights, groups)
        classifier = make_estimator(settings, data.encoding.target).set_params(
            **self.findings["best_params_"], client=estimator.client, progress=estimator.progress
        )
        return classifier.fit(X, train.y, train.weights)


def _accuracy(signs: Matrix, scores: Matrix, sample_weight: Vector | None = None) -> float:
    return float(np.average(codes_of(signs) == codes_of(scores), weights=sample_weight))


def make_splitter(cv: int | float, settings: JobSettings) -> Any:
    """The scikit-learn splitter that `cv`, `split` and `groups` call for."""
    order, seed, is_grouped = settings["split"], settings["random_state"], settings["groups"] is not None
    if order == "blocks":  # The search is given them as its groups.
        order, is_grouped = "shuffled", True
    if isinstance(cv, float):
        return OneFold(cv, order, seed) if is_grouped or order != "shuffled" else cv
    if order == "ordered":
        return WholeGroups(KFold(cv), order) if is_grouped else cv
    splitter = TimeSeriesSplit(cv) if order == "time" else KFold(cv, shuffle=True, random_state=seed)
    return WholeGroups(splitter, order) if is_grouped else splitter


@dataclass(frozen=True)
class OneFold:
    """A splitter that validates on the rows that a hold-out of this `fraction` would take."""

    fraction: float
    order: str
    seed: int

    def split(self, X: Any, y: Any, groups: Vector | None = None) -> Iterator[tuple[Vector, Vector]]:
        is_held = held_out_whole(len(y), groups, self.fraction, self.order, self.seed)
        yield ~is_held, is_held


@dataclass(frozen=True)
class WholeGroups:
    """A splitter that splits the groups as `splitter` splits rows."""

    splitter: Any
    order: str

    def split(self, X: Any, y: Any, groups: Vector) -> Iterator[tuple[Vector, Vector]]:
        codes = number_groups(groups, self.order)
        n_groups, n_folds = codes.max() + 1, self.splitter.n_splits
        if n_groups < n_folds + (self.order == "time"):
            raise InputError(
                f"The training rows are in {n_groups} group(s), too few for {n_folds} folds. "
                "Lower --cv, or choose finer --groups."
            )
        for train, test in self.splitter.split(np.arange(n_groups)):
            yield np.isin(codes, train), np.isin(codes, test)
