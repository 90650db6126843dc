"""Exact kernel ridge regression for data that does not fit in memory."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from bigkrr.errors import (
    BigKRRError,
    BudgetError,
    ClusterError,
    ConvergenceError,
    FitInterrupted,
    InputError,
    PrecisionWarning,
    StorageError,
)
from bigkrr.importing import uncollected

if TYPE_CHECKING:
    from bigkrr.estimators.auto import AutoKernelRidge, AutoKernelRidgeClassifier
    from bigkrr.estimators.classifiers import KernelLogisticRegression, KernelRidgeClassifier
    from bigkrr.estimators.loading import load
    from bigkrr.estimators.loss_regressors import KernelHuberRegressor, KernelLossRegressor
    from bigkrr.estimators.ridge import KernelRidge
    from bigkrr.estimators.ridge_cv import KernelRidgeCV
    from bigkrr.jobs.auto_job import AutoJob
    from bigkrr.jobs.job import Job
    from bigkrr.jobs.runs import Submission
    from bigkrr.jobs.tuning_job import TuningJob
    from bigkrr.model.report import Report
    from bigkrr.planning.plan import Plan
    from bigkrr.predictor import Predictor
    from bigkrr.solvers.losses import Loss

__version__ = "0.2.0"

# Imported on first use, so that `bigkrr --help` does not wait for the numerical stack.
_LAZY = {
    "AutoJob": "bigkrr.jobs.auto_job",
    "AutoKernelRidge": "bigkrr.estimators.auto",
    "AutoKernelRidgeClassifier": "bigkrr.estimators.auto",
    "Job": "bigkrr.jobs.job",
    "KernelHuberRegressor": "bigkrr.estimators.loss_regressors",
    "KernelLogisticRegression": "bigkrr.estimators.classifiers",
    "KernelLossRegressor": "bigkrr.estimators.loss_regressors",
    "KernelRidge": "bigkrr.estimators.ridge",
    "KernelRidgeCV": "bigkrr.estimators.ridge_cv",
    "KernelRidgeClassifier": "bigkrr.estimators.classifiers",
    "Loss": "bigkrr.solvers.losses",
    "Plan": "bigkrr.planning.plan",
    "Predictor": "bigkrr.predictor",
    "Report": "bigkrr.model.report",
    "Submission": "bigkrr.jobs.runs",
    "TuningJob": "bigkrr.jobs.tuning_job",
    "load": "bigkrr.estimators.loading",
}

__all__ = [
    "AutoJob",
    "AutoKernelRidge",
    "AutoKernelRidgeClassifier",
    "BigKRRError",
    "BudgetError",
    "ClusterError",
    "ConvergenceError",
    "FitInterrupted",
    "InputError",
    "Job",
    "KernelHuberRegressor",
    "KernelLogisticRegression",
    "KernelLossRegressor",
    "KernelRidge",
    "KernelRidgeCV",
    "KernelRidgeClassifier",
    "Loss",
    "Plan",
    "PrecisionWarning",
    "Predictor",
    "Report",
    "StorageError",
    "Submission",
    "TuningJob",
    "load",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return import_module("bigkrr.kernels")
    if name in _LAZY:
        with uncollected():
            return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'bigkrr' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "kernels"]
