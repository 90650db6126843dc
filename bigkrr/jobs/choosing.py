"""The estimator that a job's options and target call for, and what it takes over from a base model.

A base model is an earlier one that `kernel` or `warm_start` names.
"""

import os
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from bigkrr.data.encoding.encoding import Target
from bigkrr.data.training.training_set import TrainingSet
from bigkrr.errors import InputError
from bigkrr.estimators.auto import AutoKernelRidge, AutoKernelRidgeClassifier
from bigkrr.estimators.classifiers import KernelLogisticRegression, KernelRidgeClassifier
from bigkrr.estimators.estimator import KernelEstimator
from bigkrr.estimators.loading import load
from bigkrr.estimators.loss_regressors import KernelHuberRegressor
from bigkrr.estimators.ridge import KernelRidge
from bigkrr.jobs.options import LOSS_OPTIONS, OPTIONS, JobSettings, in_groups, names_a_model
from bigkrr.kernels.kernel import Clipped, Kernel, On, Precomputed, Warped, within
from bigkrr.kernels.registry import class_of, is_on_sphere
from bigkrr.kernels.sphere import Sphere, has_sphere

ESTIMATOR_OPTIONS = (
    *(
        name
        for name in in_groups("model", "route", "solving")
        if name not in ("intercept", "max_time", "warm_start", "std_method", *LOSS_OPTIONS)
    ),
    *("memory_limit", "disk_limit", "storage_options", "random_state"),
)
KERNEL_OPTIONS = {"kernel", "gamma", "degree", "coef0", "kernel_params"}
ROUTE_OPTIONS = {"route", "solver", "gram", "preconditioner"}
KERNELS_ON_SPHERE = ("abel", "matern", "rbf")
MOST_NUMBERS_AS_CLASSES = 20
# Whether the target holds classes, by loss; `None` says so of text.
TAKES_LABELS = {"squared": None, "huber": False, "logistic": True}


def shared_parameters(settings: JobSettings) -> dict[str, Any]:
    own = {"fit_intercept": settings["intercept"], "kernel": kernel_parameter(settings["kernel"], settings)}
    return {name: settings[name] for name in ESTIMATOR_OPTIONS} | own


def kernel_parameter(kernel: Any, settings: JobSettings) -> Any:
    """The estimator's `kernel`: as given, or with `lat_lon` the same kernel on the sphere."""
    is_placed = is_on_sphere(kernel) or (isinstance(kernel, Kernel) and has_sphere(kernel))
    if settings["lat_lon"] is None:
        if is_placed:
            raise InputError(
                "A kernel on the sphere takes degrees. Name its two columns with --lat-lon LAT,LON."
            )
        return kernel
    if is_placed:
        return kernel
    if isinstance(kernel, Kernel):
        return Sphere(kernel)
    if not is_on_sphere(name := f"sphere_{kernel}"):
        raise InputError(f"With --lat-lon, --kernel must be rbf, abel or matern, not {kernel}.")
    return name


def make_estimator(settings: JobSettings, target: Target | None = None) -> Any:
    """The estimator for this loss and target. Without a target, it serves to check the parameters."""
    loss, parameters = settings["loss"], shared_parameters(settings)
    has_labels = loss == "logistic" if target is None else target.labels is not None
    if settings["delta"] is not None and loss != "huber":
        raise InputError("--delta belongs to --loss huber.")
    if settings["class_weight"] is not None and target is not None and not has_labels:
        raise InputError(
            "--class-weight needs classes. If the target's numbers are, name it in --categorical."
        )
    if loss == "huber":
        return KernelHuberRegressor(
            delta="auto" if settings["delta"] is None else settings["delta"], **parameters
        )
    if not has_labels:
        return KernelRidge(**parameters)
    if target is not None and target.labels is not None and len(target.labels) > MOST_NUMBERS_AS_CLASSES:
        fractions = [label for label in target.labels if re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", label)]
        if 2 * len(fractions) > len(target.labels):
            raise InputError(
                f"The target is continuous, with {len(target.labels):,} values such as {fractions[0]}, so it "
                "holds no classes. Use --loss squared or huber, and no classifier's --warm-start."
            )
    kind = KernelLogisticRegression if loss == "logistic" else KernelRidgeClassifier
    return kind(class_weight=settings["class_weight"], **parameters)


def base_model_of(settings: JobSettings) -> Any:
    """The base model that `kernel` or `warm_start` names, or `None`."""
    kernel, start = settings["kernel"], settings["warm_start"]
    if is_model(kernel) and start is not None and start != kernel:
        raise InputError("--warm-start keeps its own model's kernel, so --kernel cannot name another model.")
    if (given := kernel if is_model(kernel) else start) is None:
        return None
    model = given if isinstance(given, KernelEstimator) else load(given, settings["storage_options"])
    if not model.__sklearn_is_fitted__():
        raise InputError(
            f"This {type(model).__name__} has not been fitted, so there is nothing to take from it."
        )
    return model


def is_model(kernel: Any) -> bool:
    return isinstance(kernel, KernelEstimator | os.PathLike) or (
        isinstance(kernel, str) and names_a_model(kernel)
    )


def inherited(settings: JobSettings, given: Collection[str], model: Any) -> JobSettings:
    """The settings, with the base model's in place of the defaults."""
    kernel, alphas = model.kernel_, model.model_.fit.alphas.tolist()
    own: JobSettings = {"intercept": settings["intercept"] and bool(model.fit_intercept)}
    if getattr(model.encoding_, "lat_lon", False):
        own["lat_lon"] = list(model.encoding_.names[:2])
    if "alpha" not in given:
        own["alpha"] = alphas if len(set(alphas)) > 1 else alphas[0]
    if is_model(settings["kernel"]) and (idle := sorted(KERNEL_OPTIONS.intersection(given) - {"kernel"})):
        raise InputError(f"--{idle[0].replace('_', '-')} has no effect on a model's kernel. Leave it out.")
    if settings["warm_start"] is not None and ROUTE_OPTIONS.isdisjoint(given):
        own |= {name: value for name, value in _approximation_of(model).items() if name not in given}
    name = settings["kernel"]
    if is_model(name) or KERNEL_OPTIONS.isdisjoint(given):
        own["kernel"] = kernel
    elif settings["gamma"] == "median" and isinstance(name, str):  # Other rows would have another median.
        is_alike = class_of(name) is type(kernel.kernel if isinstance(kernel, Sphere) else kernel)
        own["gamma"] = model.gamma_ if is_alike and model.gamma_ is not None else "median"
    return settings | own


def _approximation_of(model: Any) -> JobSettings:
    """The settings that make a fit approximate as the model's was. An exact fit of its table could take days."""
    report = model.report_
    if report.route == "regions":
        return {"route": "regions", "region_size": model.region_size}
    if report.route == "centres":
        count = model.n_centres if model.route == "centres" else report.n_centres
        return {"route": "centres", "n_centres": count, "max_distance": model.max_distance}
    return {}


def suits(model: Any, data: TrainingSet) -> bool:
    """Whether the rows have the features that the model's kernel and coefficients are for."""
    if model.encoding_:
        return data.is_encoded_as_before
    return bool(model.n_features_in_ == data.train.X.shape[1]) or isinstance(model.kernel_, Precomputed)


def renewed(
    settings: JobSettings, given: Collection[str], model: Any, data: TrainingSet, **resources: Any
) -> JobSettings:
    """The settings for rows that do not suit the base model: what it took from its rows is taken from these."""
    own = inherited(settings, given, model)
    if own["kernel"] is not model.kernel_:
        return own | {"gamma": settings["gamma"]}
    is_chosen = hasattr(model, "best_params_") or hasattr(model, "scales_")
    stated = (
        {"kernel": model.kernel_} if is_chosen else {name: getattr(model, name) for name in KERNEL_OPTIONS}
    )
    if not _goes_by_position(stated["kernel"]) and not np.ndim(stated.get("gamma", 0)):
        return own | stated
    train, target = data.train, data.encoding.target
    if not target.names:
        return own | {"kernel": OPTIONS["kernel"].default}
    shared = {name: settings[name] for name in ("split", "memory_limit", "disk_limit", "random_state")}
    if own["lat_lon"]:
        shared["kernel"] = [kernel_parameter(name, own) for name in KERNELS_ON_SPHERE]
    learner = (AutoKernelRidgeClassifier if target.labels else AutoKernelRidge)(**shared, **resources)
    learner.fit(train.X, train.y, train.weights, None if train.groups is None else train.groups.read()[:, 0])
    return own | {name: inherited(settings, given, learner)[name] for name in ("kernel", "alpha")}


def _goes_by_position(kernel: Any) -> bool:
    """Whether a kernel treats each feature in a way of its own, and knows it only by its place."""
    return isinstance(kernel, Kernel) and any(
        isinstance(part, Warped | Clipped)
        or (isinstance(part, On) and not all(isinstance(column, str) for column in part.columns))
        or np.ndim(getattr(part, "gamma", 0))
        for part in within(kernel)
    )
