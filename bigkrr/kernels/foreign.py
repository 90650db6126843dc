"""Kernels that scikit-learn's users bring: a matrix, a function of two rows, a Gaussian-process kernel."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, dense, is_sparse
from bigkrr.kernels.kernel import Kernel


@dataclass(frozen=True)
class Precomputed(Kernel):
    """Looks values up. A training row carries its own number in its last column."""

    def __call__(self, X: Block, Z: Block) -> Matrix:
        return np.asarray(dense(X)[:, Z[:, -1].astype(np.intp)], np.float64)

    def diagonal(self, X: Block) -> Vector:
        return X[np.arange(len(X)), X[:, -1].astype(np.intp)]


@dataclass(frozen=True)
class Pairwise(Kernel):
    """A Gaussian-process kernel, or a function of two rows, called as scikit-learn would call it."""

    function: Callable[..., Any]
    parameters: Mapping[str, Any]

    def __post_init__(self) -> None:
        # Said at the first use, since checking an estimator's parameters makes kernels too.
        vars(self)["_has_unmentioned_noise"] = _holds_noise(self.function)

    def __call__(self, X: Block, Z: Block) -> Matrix:
        self.mention_noise()
        function = partial(self.function, **self.parameters)
        if is_process_kernel(self.function):
            return function(X, Z)
        left, right = ([B[[i]] for i in range(B.shape[0])] if is_sparse(B) else B for B in (X, Z))
        values = np.empty((X.shape[0], Z.shape[0]))
        for row, x in enumerate(left):
            first = row if X is Z else 0  # The lower triangle is known.
            values[row, :first] = values[:first, row] if first else 0
            values[row, first:] = np.ravel([function(x, z) for z in right[first:]])
        return values

    def __getstate__(self) -> dict[str, Any]:
        self.mention_noise()  # On a worker, nobody would hear it.
        return vars(self)

    def mention_noise(self) -> None:
        if vars(self).pop("_has_unmentioned_noise", False):
            warnings.warn(
                f"The WhiteKernel in {self.function} adds no noise here, as in scikit-learn's KernelRidge. "
                "Leave it out, and add its noise_level to alpha.",
                stacklevel=2,
            )


def _holds_noise(part: Any) -> bool:
    is_noise = any(kind.__name__ == "WhiteKernel" for kind in type(part).__mro__)
    return is_process_kernel(part) and (is_noise or any(map(_holds_noise, vars(part).values())))


def is_process_kernel(function: Any) -> bool:
    return hasattr(function, "is_stationary")
