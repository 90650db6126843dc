"""Kernels that scikit-learn's users bring: a matrix, a function of two rows, a Gaussian-process kernel."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector
from bigkrr.kernels.kernel import Kernel
from bigkrr.kernels.metrics import dense


@dataclass(frozen=True)
class Precomputed(Kernel):
    """Looks values up. A training row carries its own number in its last column."""

    def __call__(self, X: Block, Z: Block) -> Matrix:
        return np.asarray(dense(X)[:, Z[:, -1].astype(np.intp)], np.float64)

    def diagonal(self, X: Block) -> Vector:
        return X[np.arange(len(X)), X[:, -1].astype(np.intp)]


@dataclass(frozen=True)
class Pairwise(Kernel):
    """Anything that `sklearn.metrics.pairwise_kernels` can call."""

    function: Callable[..., Any]
    parameters: Mapping[str, Any]

    def __post_init__(self) -> None:
        # Said at the first use, since checking an estimator's parameters makes kernels too.
        vars(self)["_has_unmentioned_noise"] = _holds_noise(self.function)

    def __call__(self, X: Block, Z: Block) -> Matrix:
        from sklearn.metrics.pairwise import pairwise_kernels

        self._mention_noise()
        return pairwise_kernels(X, Z, metric=self.function, **self.parameters)

    def __getstate__(self) -> dict[str, Any]:
        self._mention_noise()  # On a worker, nobody would hear it.
        return vars(self)

    def _mention_noise(self) -> None:
        if vars(self).pop("_has_unmentioned_noise", False):
            warnings.warn(
                f"The WhiteKernel in {self.function} adds no noise here, as in scikit-learn's KernelRidge. "
                "Leave it out, and add its noise_level to alpha.",
                stacklevel=2,
            )


def _holds_noise(part: Any) -> bool:
    from sklearn.gaussian_process import kernels

    if isinstance(part, kernels.Kernel):
        return isinstance(part, kernels.WhiteKernel) or any(map(_holds_noise, vars(part).values()))
    return False
