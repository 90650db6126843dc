"""scikit-learn's Gaussian-process kernels as ours, which are fast and can be saved."""

import math
from functools import reduce
from operator import mul
from typing import Any

import numpy as np

from bigkrr.kernels.builtin import Gaussian, Matern, Periodic, Polynomial, RationalQuadratic
from bigkrr.kernels.kernel import Kernel, Scaled

MOST_FACTORS = 4


class _Unknown(Exception):
    pass


def converted(theirs: Any, n_features: int) -> Kernel | None:
    """The same function between two sets of rows, in which white noise is zero; `None` if we have none."""
    try:
        return _as_kernel(_convert(theirs, n_features))
    except _Unknown:
        return None


def _convert(theirs: Any, n_features: int) -> Kernel | float:
    """A constant stays a number for as long as it can."""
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
