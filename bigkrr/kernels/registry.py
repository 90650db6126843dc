"""Kernels by name, and as JSON."""

import json
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import fields
from typing import Any

from bigkrr.errors import InputError, suggest
from bigkrr.kernels import builtin
from bigkrr.kernels.foreign import Pairwise, is_process_kernel
from bigkrr.kernels.kernel import Clipped, Kernel, On, Precomputed, Product, Scaled, Sum, Warped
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
}
_SHAPES: dict[type, tuple[str, str]] = {
    builtin.Matern: ("Matérn", "nu"),
    builtin.Periodic: ("periodic", "period"),
    builtin.RationalQuadratic: ("rational quadratic", "alpha"),
}
_STORED_NAMES: dict[type, str] = {kind: name for name, kind in reversed(_STORABLE.items())}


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
