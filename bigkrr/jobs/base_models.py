"""What a job takes over from its base model: an earlier one that `kernel` or `warm_start` names."""

import os
from collections.abc import Collection
from typing import Any

import numpy as np

from bigkrr.data.training.training_set import TrainingSet
from bigkrr.errors import InputError
from bigkrr.estimators.auto import AutoKernelRidge, AutoKernelRidgeClassifier
from bigkrr.estimators.estimator import KernelEstimator
from bigkrr.estimators.loading import load
from bigkrr.estimators.refreshing import require_refreshable
from bigkrr.jobs.inputs import training_groups
from bigkrr.jobs.options import (
    KERNELS_ON_SPHERE,
    OPTIONS,
    JobSettings,
    names_a_model,
)
from bigkrr.kernels.kernel import Clipped, Kernel, On, Precomputed, Warped, within
from bigkrr.kernels.registry import class_of
from bigkrr.kernels.sphere import Sphere
from bigkrr.selection.approximations import DUAL_CHOICES

KERNEL_OPTIONS = {"kernel", "gamma", "degree", "coef0", "kernel_params"}
REFRESH_OPTIONS = "split", "class_weight"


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


def inherited(
    settings: JobSettings, given: Collection[str], model: Any, is_refresh: bool = False
) -> JobSettings:
    """The settings, with the base model's in place of those that are not `given`.

    A refresh, which is `auto` with a warm start, also validates and weighs the rows as that model did.
    """
    kernel, alphas = model.kernel_, model.model_.fit.alphas.tolist()
    own: JobSettings = {"intercept": settings["intercept"] and bool(model.fit_intercept)}
    if getattr(model.encoding_, "lat_lon", False):
        own["lat_lon"] = list(model.encoding_.names[:2])
    if "alpha" not in given:
        own["alpha"] = alphas if len(set(alphas)) > 1 else alphas[0]
    if is_model(settings["kernel"]) and (idle := sorted(KERNEL_OPTIONS.intersection(given) - {"kernel"})):
        raise InputError(f"--{idle[0].replace('_', '-')} has no effect on a model's kernel. Leave it out.")
    kept = {}
    if is_refresh:
        require_refreshable(model)
        kept = {name: getattr(model, name) for name in REFRESH_OPTIONS if hasattr(model, name)}
    is_route_open = "route" not in given and all(settings[name] == "auto" for name in DUAL_CHOICES)
    if settings["warm_start"] is not None and is_route_open:
        kept |= _approximation_of(model, is_refresh)
    own |= {name: value for name, value in kept.items() if name not in given}
    name = settings["kernel"]
    if is_model(name) or KERNEL_OPTIONS.isdisjoint(given):
        own["kernel"] = kernel
    elif settings["gamma"] == "median" and isinstance(name, str):  # Other rows would have another median.
        is_alike = class_of(name) is type(kernel.kernel if isinstance(kernel, Sphere) else kernel)
        own["gamma"] = model.gamma_ if is_alike and model.gamma_ is not None else "median"
    return settings | own


def _approximation_of(model: Any, is_refresh: bool) -> JobSettings:
    """The settings that make a fit approximate as the model's was. An exact fit of its table could take days."""
    route = model.report_.route
    if route not in ("regions", "centres"):
        return {}
    accuracy = (
        {"region_size": model.region_size} if route == "regions" else {"max_distance": model.max_distance}
    )
    if is_refresh and model.route == "auto":  # The estimator keeps the route that it chose, and warns of it.
        return accuracy
    if route == "centres":
        accuracy["n_centres"] = model.n_centres if model.route == "centres" else model.report_.n_centres
    return {"route": route, **accuracy}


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
        shared["kernel"] = [f"sphere_{name}" for name in KERNELS_ON_SPHERE]
    learner = (AutoKernelRidgeClassifier if target.labels else AutoKernelRidge)(**shared, **resources)
    learner.fit(train.X, train.y, train.weights, training_groups(data))
    return own | {name: inherited(settings, given, learner)[name] for name in ("kernel", "alpha")}


def _goes_by_position(kernel: Any) -> bool:
    """Whether a kernel treats each feature in a way of its own, and knows it only by its place."""
    return isinstance(kernel, Kernel) and any(
        isinstance(part, Warped | Clipped)
        or (isinstance(part, On) and not all(isinstance(column, str) for column in part.columns))
        or np.ndim(getattr(part, "gamma", 0))
        for part in within(kernel)
    )
