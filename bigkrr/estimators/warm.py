"""Estimators that can begin where an earlier model ended."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkrr.data.dataset import Dataset
from bigkrr.data.tables.containers import is_dask_frame, is_frame
from bigkrr.errors import InputError
from bigkrr.estimators.estimator import KernelEstimator
from bigkrr.kernels.kernel import Kernel, Precomputed
from bigkrr.kernels.registry import is_on_sphere
from bigkrr.model.function import Fit
from bigkrr.routes.session import Session


@dataclass(eq=False, repr=False, kw_only=True)
class WarmStarting(KernelEstimator):
    warm_start: bool = False

    def check_parameters(self) -> None:
        super().check_parameters()
        if not isinstance(self.warm_start, bool | np.bool_):
            raise InputError(
                f"warm_start must be True or False, not {self.warm_start!r}. Give a model to fit, as start."
            )

    def _earlier(self, start: Any, X: Any) -> tuple[Fit | None, Any, Any]:
        """The model to start from, X in its encoding, and that encoding. Rows that it cannot serve get no model."""
        if start is None and self.warm_start and self.__sklearn_is_fitted__():
            start = self
        if start is None or isinstance(start, Fit):
            return _if_as_wide(start, X), X, None
        if not (isinstance(start, KernelEstimator) and start.__sklearn_is_fitted__()):
            raise InputError(
                f"start must be a fitted bigkrr estimator, not {start!r}. bigkrr.load opens a saved one."
            )
        if any(one.kind == "effect" for one in getattr(start.encoding_, "derived", ())):
            raise InputError(
                "This model's encoding depends on its targets. Start from it with bigkrr.Job(..., warm_start=model)."
            )
        if (encoding := start.encoding_) is None:
            return _if_as_wide(start.model_, X), X, None
        if is_frame(X) and not is_dask_frame(X) and hasattr(encoding, "columns"):
            from bigkrr.data.encoding.reusing import reuse_for_frame  # With pandas, which is slow to import.

            data = reuse_for_frame(X, encoding, self._settings().budget)
            return start.model_ if data.is_encoded_as_before else None, data.train.X, data.encoding
        return start.model_, encoding.apply(X), encoding

    def _kernel_after(self, earlier: Fit | None, session: Session, dataset: Dataset) -> Kernel:
        """A gamma that is taken from the rows stays as it came out before."""
        gamma = self.gamma
        is_from_rows = (isinstance(gamma, str) and gamma == "median") or (
            gamma is None and is_on_sphere(self.kernel)
        )
        # A precomputed matrix gains a column with each row.
        if earlier is not None and not isinstance(earlier.kernel, Precomputed):
            earlier.require_features(dataset.X.shape[1])
            found = getattr(getattr(earlier.kernel, "kernel", earlier.kernel), "gamma", None)
            if (
                is_from_rows
                and found is not None
                and self._kernel_for(session, dataset, found) == earlier.kernel
            ):
                return earlier.kernel
        return self._kernel_for(session, dataset, gamma)


def _if_as_wide(earlier: Fit | None, X: Any) -> Fit | None:
    if earlier is None or isinstance(earlier.kernel, Precomputed):
        return earlier
    return earlier if getattr(X, "shape", ())[1:] in ((), (earlier.basis.n_features,)) else None
