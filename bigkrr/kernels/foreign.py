"""Kernels that scikit-learn's users bring: a function of two rows, or a Gaussian-process kernel.

The second kind is converted to a built-in kernel where there is one, since those are fast and can be saved.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from operator import mul
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, is_sparse
from bigkrr.kernels.builtin import Gaussian, Matern, Periodic, Polynomial, RationalQuadratic
from bigkrr.kernels.kernel import Kernel, Scaled

MOST_FACTORS = 4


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


class _Unknown(Exception):
    pass


def converted(theirs: Any, n_features: int) -> Kernel | None:
    """The built-in equal of a Gaussian-process kernel, with white noise taken as zero; `None` if there is none."""
    try:
        return _as_kernel(_convert(theirs, n_features))
    except _Unknown:
        return None


def _convert(theirs: Any, n_features: int) -> Kernel | float:
    """Convert one part of a Gaussian-process kernel. A constant stays a number for as long as it can."""
    name = type(theirs).__name__ if type(theirs).__module__ == "sklearn.gaussian_process.kernels" else None
    if name in ("Sum", "Product"):
        left, right = (_convert(part, n_features) for part in (theirs.k1, theirs.k2))
        if name == "Product":
            return 0.0 if 0 in (left, right) else left * right
        if isinstance(left, float) and isinstance(right, float):
            return left + right
        return left if right == 0 else right if left == 0 else _as_kernel(left) + _as_kernel(right)
    if name == "Exponentiation":
        return _power(_convert(theirs.kernel, n_features), theirs.exponent)
    if name in ("ConstantKernel", "WhiteKernel"):
        return float(getattr(theirs, "constant_value", 0))
    if name == "DotProduct":
        return Polynomial(1, 1, theirs.sigma_0**2)
    inverse = 1 / np.squeeze(np.asarray(getattr(theirs, "length_scale", 1) if name else 1, float))
    if name == "RBF" or (name == "Matern" and theirs.nu == math.inf):
        return Gaussian(inverse**2 / 2)
    if name == "Matern" and theirs.nu in (0.5, 1.5, 2.5):
        return Matern(inverse, theirs.nu)
    if name == "RationalQuadratic":
        return RationalQuadratic(inverse**2 / 2, theirs.alpha)
    if name == "ExpSineSquared" and n_features == 1:  # In more columns, theirs is not positive definite.
        return Periodic(inverse**2, theirs.periodicity)
    raise _Unknown


def _power(base: Kernel | float, exponent: float) -> Kernel | float:
    if isinstance(base, float) and base > 0:
        return float(base**exponent)
    if isinstance(base, Scaled) and base.factor > 0:
        return _power(base.kernel, exponent) * float(base.factor**exponent)
    if type(base) is Gaussian and exponent > 0:
        return Gaussian(np.multiply(base.gamma, exponent))
    if type(base) is Polynomial and exponent >= 1 and exponent % 1 == 0:
        return Polynomial(base.gamma, base.degree * exponent, base.coef0)
    if isinstance(base, Kernel) and exponent in range(1, 1 + MOST_FACTORS):
        return reduce(mul, [base] * int(exponent))
    raise _Unknown


def _as_kernel(part: Kernel | float) -> Kernel:
    return part if isinstance(part, Kernel) else Polynomial(0, 1, part)
