"""Kernels by name, as JSON, and from what scikit-learn's users bring: a function of two rows, or a process's kernel.

A Gaussian-process kernel is converted to a built-in one where there is one, since those are fast and can be saved.
"""

import json
import math
import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, fields
from functools import partial, reduce
from operator import mul
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, is_sparse
from bigkrr.errors import InputError, suggest
from bigkrr.kernels import builtin
from bigkrr.kernels.kernel import Clipped, Kernel, On, Piecewise, Precomputed, Product, Scaled, Sum, Warped
from bigkrr.kernels.sphere import Sphere

NAMED: dict[str, Any] = {
    "linear": builtin.Linear,
    "polynomial": builtin.Polynomial,
    "poly": builtin.Polynomial,
    "rbf": builtin.Gaussian,
    "gaussian": builtin.Gaussian,
    "abel": builtin.Abel,
    "exponential": builtin.Abel,
    "laplacian": builtin.Laplacian,
    "matern": builtin.Matern,
    "sigmoid": builtin.Sigmoid,
    "cosine": builtin.Cosine,
    "chi2": builtin.Chi2,
    "additive_chi2": builtin.AdditiveChi2,
    "periodic": builtin.Periodic,
    "rational_quadratic": builtin.RationalQuadratic,
    "tanimoto": builtin.Tanimoto,
    "precomputed": Precomputed,
}
# These stand for Sphere(the named kernel), so that its gamma is a parameter that a search can walk.
ON_SPHERE = {f"sphere_{name}": name for name in ("rbf", "gaussian", "abel", "exponential", "matern")}
_STORABLE = {
    **NAMED,
    "sum": Sum,
    "product": Product,
    "scaled": Scaled,
    "sphere": Sphere,
    "on": On,
    "warped": Warped,
    "clipped": Clipped,
    "piecewise": Piecewise,
}
_SHAPES: dict[type, tuple[str, str]] = {
    builtin.Matern: ("Matérn", "nu"),
    builtin.Periodic: ("periodic", "period"),
    builtin.RationalQuadratic: ("rational quadratic", "alpha"),
}
_STORED_NAMES: dict[type, str] = {kind: name for name, kind in reversed(_STORABLE.items())}

MOST_FACTORS = 4


def make_kernel(
    kernel: Any,
    gamma: Any,
    degree: float,
    coef0: float,
    parameters: Mapping[str, Any] | None,
    n_features: int,
) -> Kernel:
    """The kernel that scikit-learn's parameters describe."""
    if parameters is not None and not isinstance(parameters, Mapping):
        raise InputError(f"kernel_params must be a dictionary, not {parameters!r}.")
    if isinstance(kernel, Kernel):
        return kernel
    if callable(kernel):
        # Copies, since the caller may change a Gaussian-process kernel or the parameters after the fit.
        return Pairwise(
            deepcopy(kernel) if is_process_kernel(kernel) else kernel, deepcopy(dict(parameters or {}))
        )
    if is_on_sphere(kernel):
        return Sphere(make_kernel(ON_SPHERE[kernel], gamma, degree, coef0, parameters, n_features))
    if not isinstance(kernel, str) or kernel not in NAMED:
        raise InputError(f'Unknown kernel "{kernel}". {suggest(kernel, [*NAMED, *ON_SPHERE])}')
    kind = NAMED[kernel]
    if gamma is None:
        gamma = 1.0 if kind is builtin.Chi2 else 1 / n_features
    values = {"gamma": gamma, "degree": degree, "coef0": coef0, "nu": 1.5, "period": 1.0, "alpha": 1.0}
    if kind in _SHAPES and parameters:
        title, own = _SHAPES[kind]
        if set(parameters) != {own}:
            raise InputError(
                f'The {title} kernel takes only "{own}" in kernel_params, not {list(parameters)}.'
            )
        values.update(parameters)
    return kind(**{field.name: values[field.name] for field in fields(kind)})


def takes_gamma(kernel: Any) -> bool:
    """Whether the `gamma` parameter has any effect on this `kernel` parameter."""
    return isinstance(kernel, str) and hasattr(class_of(kernel), "gamma")


def is_on_sphere(kernel: Any) -> bool:
    """Whether this `kernel` parameter is one of the names in `ON_SPHERE`."""
    return isinstance(kernel, str) and kernel in ON_SPHERE


def class_of(name: str) -> Any:
    """The class of a named kernel, or on the sphere of the kernel inside; `None` for an unknown name."""
    return NAMED.get(ON_SPHERE.get(name, name))


def is_builtin(kernel: Kernel) -> bool:
    """Whether the kernel is made of bigkrr's own classes. A subclass may compute anything, so it is not."""
    parts = (part for part in vars(kernel).values() if isinstance(part, Kernel))
    return type(kernel) in _STORED_NAMES and all(map(is_builtin, parts))


def kernel_to_json(kernel: Kernel) -> dict[str, Any]:
    if type(kernel) not in _STORED_NAMES:
        raise InputError(
            "This model cannot be saved: its kernel is Python code, and a saved model holds no code, so that "
            "opening one is safe. Combine the kernels in bigkrr.kernels instead, or pickle the estimator."
        )
    return _describe(kernel, kernel_to_json)


def kernel_from_json(description: Mapping[str, Any]) -> Kernel:
    values: dict[str, Any] = {
        name: kernel_from_json(value) if isinstance(value, dict) else value
        for name, value in description.items()
    }
    if "gamma_by_name" in values:
        values["gamma"] = dict(values.pop("gamma_by_name"))
    return _STORABLE[values.pop("name")](**values)


def kernel_key(kernel: Kernel) -> str | None:
    """A text that identifies the function, or `None` if it is code that states no key."""
    if type(kernel) in _STORED_NAMES:
        description = _describe(kernel, kernel_key)
    elif isinstance(kernel, Pairwise):
        description = {"key": getattr(kernel.function, "key", None), "parameters": repr(kernel.parameters)}
    else:
        description = {"key": kernel.key}
    return None if None in description.values() else json.dumps(description, sort_keys=True)


def _describe(kernel: Any, describe_part: Any) -> dict[str, Any]:
    values = {field.name: getattr(kernel, field.name) for field in fields(kernel)}
    values.update({name: describe_part(part) for name, part in values.items() if isinstance(part, Kernel)})
    if isinstance(values.get("gamma"), dict):  # As pairs, since a JSON key cannot be a position.
        values["gamma_by_name"] = list(values.pop("gamma").items())
    return {"name": _STORED_NAMES[type(kernel)], **values}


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
        return builtin.Polynomial(1, 1, theirs.sigma_0**2)
    inverse = 1 / np.squeeze(np.asarray(getattr(theirs, "length_scale", 1) if name else 1, float))
    if name == "RBF" or (name == "Matern" and theirs.nu == math.inf):
        return builtin.Gaussian(inverse**2 / 2)
    if name == "Matern" and theirs.nu in (0.5, 1.5, 2.5):
        return builtin.Matern(inverse, theirs.nu)
    if name == "RationalQuadratic":
        return builtin.RationalQuadratic(inverse**2 / 2, theirs.alpha)
    if name == "ExpSineSquared" and n_features == 1:  # In more columns, theirs is not positive definite.
        return builtin.Periodic(inverse**2, theirs.periodicity)
    raise _Unknown


def _power(base: Kernel | float, exponent: float) -> Kernel | float:
    if isinstance(base, float) and base > 0:
        return float(base**exponent)
    if isinstance(base, Scaled) and base.factor > 0:
        return _power(base.kernel, exponent) * float(base.factor**exponent)
    if type(base) is builtin.Gaussian and exponent > 0:
        return builtin.Gaussian(np.multiply(base.gamma, exponent))
    if type(base) is builtin.Polynomial and exponent >= 1 and exponent % 1 == 0:
        return builtin.Polynomial(base.gamma, base.degree * exponent, base.coef0)
    if isinstance(base, Kernel) and exponent in range(1, 1 + MOST_FACTORS):
        return reduce(mul, [base] * int(exponent))
    raise _Unknown


def _as_kernel(part: Kernel | float) -> Kernel:
    return part if isinstance(part, Kernel) else builtin.Polynomial(0, 1, part)
