"""The estimator, and its parameters, that a job's options and target call for."""

import re
from typing import Any

from bigkrr.data.encoding.encoding import Target
from bigkrr.errors import InputError
from bigkrr.estimators.classifiers import KernelLogisticRegression, KernelRidgeClassifier
from bigkrr.estimators.loss_regressors import KernelHuberRegressor
from bigkrr.estimators.ridge import KernelRidge
from bigkrr.jobs.options import LOSS_OPTIONS, JobSettings, in_groups
from bigkrr.kernels.kernel import Kernel
from bigkrr.kernels.registry import is_on_sphere
from bigkrr.kernels.sphere import Sphere, has_sphere

ESTIMATOR_OPTIONS = (
    *(
        name
        for name in in_groups("model", "route", "solving")
        if name not in ("intercept", "max_time", "warm_start", "std_method", *LOSS_OPTIONS)
    ),
    *("memory_limit", "disk_limit", "storage_options", "random_state"),
)
MOST_NUMBERS_AS_CLASSES = 20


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
