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

if TYPE_CHECKING:
    from bigkrr.estimators.loading import load
    from bigkrr.estimators.ridge import KernelRidge
    from bigkrr.fitting.plan import Plan
    from bigkrr.jobs.job import Job
    from bigkrr.model.report import Report

__version__ = "0.1.0"

# Imported on first use, so that `bigkrr --help` does not wait for the numerical stack.
_LAZY = {
    "Job": "bigkrr.jobs.job",
    "KernelRidge": "bigkrr.estimators.ridge",
    "Plan": "bigkrr.fitting.plan",
    "Report": "bigkrr.model.report",
    "load": "bigkrr.estimators.loading",
}

__all__ = [
    "BigKRRError",
    "BudgetError",
    "ClusterError",
    "ConvergenceError",
    "FitInterrupted",
    "InputError",
    "Job",
    "KernelRidge",
    "Plan",
    "PrecisionWarning",
    "Report",
    "StorageError",
    "load",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return import_module("bigkrr.kernels")
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'bigkrr' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "kernels"]
