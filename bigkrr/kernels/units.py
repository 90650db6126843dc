"""The columns that a kernel names, and those that it has to see in their own units."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from bigkrr.kernels.builtin import AdditiveChi2, Chi2, Periodic, Tanimoto
from bigkrr.kernels.converting import converted
from bigkrr.kernels.kernel import Combination, Kernel
from bigkrr.kernels.mapped import Mapped, On, within
from bigkrr.kernels.registry import class_of, is_on_sphere
from bigkrr.kernels.sphere import Sphere

# Degrees, a period, bits and counts: a shift or a scale would make each of these another kernel.
WITH_UNITS = Sphere, Periodic, Tanimoto, Chi2, AdditiveChi2


class KernelColumns(NamedTuple):
    """Names are as the user wrote them, so they may be a feature's, such as "town=Oslo", or no column's."""

    named: list[str]  # An encoding must not leave these out.
    unscaled: list[str]  # It must not standardise these, be they numbers or dates.
    all_unscaled: bool  # Whether it must standardise no column at all.


def columns_of(kernel: Any) -> KernelColumns:
    """What an encoding owes to a `kernel` parameter: a name, an object, or a list of those."""
    given = kernel if isinstance(kernel, list | tuple) else [kernel]
    objects = [one if isinstance(one, Kernel) else converted(one, 1) for one in given]
    kernels = [one for one in objects if one is not None]
    named = [
        column
        for one in kernels
        for part in within(one)
        for column in (part.columns if isinstance(part, On) else _named_in_gamma(part))
        if isinstance(column, str)
    ]
    unscaled = [column for one in kernels for column in _with_units(one, (None,))]
    # By name, the chi-squared kernels are scaled without centring, which they allow.
    by_name = any(
        is_on_sphere(one) or class_of(one) in (Periodic, Tanimoto) for one in given if isinstance(one, str)
    )
    names = [column for column in unscaled if isinstance(column, str)]
    return KernelColumns(named, names, by_name or len(names) < len(unscaled))


def _named_in_gamma(kernel: Kernel) -> list[Any]:
    gamma = getattr(kernel, "gamma", None)
    return [name for name, value in gamma.items() if value] if hasattr(gamma, "items") else []  # type: ignore[union-attr]


def _with_units(kernel: Kernel, columns: tuple[Any, ...]) -> Iterator[Any]:
    """Of the `columns` that this kernel is on. `None` stands for all, and a number for a feature's position."""
    if isinstance(kernel, WITH_UNITS):
        yield from columns
    elif isinstance(kernel, Mapped):
        yield from _with_units(kernel.kernel, kernel.columns if isinstance(kernel, On) else columns)
    elif isinstance(kernel, Combination):
        for part in kernel.parts:
            yield from _with_units(part, columns)
