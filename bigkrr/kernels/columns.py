"""A kernel's columns: names in `gamma` and `on` resolved to positions, and the columns that must keep their units."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bigkrr.errors import InputError, suggest, warn_caller
from bigkrr.kernels.builtin import AdditiveChi2, Builtin, Chi2, Periodic, Tanimoto
from bigkrr.kernels.kernel import Combination, Kernel, Mapped, On, Product, Scaled, Sum, within
from bigkrr.kernels.registry import class_of, converted, is_on_sphere
from bigkrr.kernels.sphere import Sphere

OTHERS = "*"  # In gamma: all the columns that are not named.

# Degrees, a period, bits and counts: a shift or a scale would make each of these another kernel.
WITH_UNITS = Sphere, Periodic, Tanimoto, Chi2, AdditiveChi2


@dataclass(frozen=True)
class Names:
    """The name of each feature, and of the column that it comes from. A text or date column has several features."""

    features: tuple[str, ...]
    columns: tuple[str, ...]

    @classmethod
    def plain(cls, names: Sequence[str]) -> "Names":
        return cls(tuple(names), tuple(names))

    @classmethod
    def numbered(cls, count: int) -> "Names":
        return cls.plain([f"column{index}" for index in range(count)])

    @cached_property
    def by_column(self) -> dict[str, list[int]]:
        """The positions of each column's features, in the columns' order."""
        positions: dict[str, list[int]] = {}
        for position, column in enumerate(self.columns):
            positions.setdefault(column, []).append(position)
        return positions

    def find(self, name: str | int) -> list[int]:
        """The positions of all the features of a column, or else of the one feature of this name or position."""
        if not isinstance(name, str):
            if not 0 <= name < len(self.features):
                raise InputError(f"There is no column {name}, counting from 0, among {len(self.features)}.")
            return [int(name)]
        if name in self._positions:
            return self._positions[name]
        alike = [known for known in self._positions if known.strip().casefold() == name.strip().casefold()]
        if len(alike) != 1:
            raise InputError(
                f'The kernel names "{name}", which is no feature. {suggest(name, self._positions)}'
            )
        return self._positions[alike[0]]

    def only(self, positions: Sequence[int]) -> "Names":
        return Names(*(tuple(names[p] for p in positions) for names in (self.features, self.columns)))

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        return {name: [position] for position, name in enumerate(self.features)} | self.by_column


def needs_names(kernel: Kernel) -> bool:
    return any(
        isinstance(part, On) or isinstance(getattr(part, "gamma", 0), Mapping) for part in within(kernel)
    )


def bind(kernel: Any, names: Names) -> Kernel:
    """The same kernel, with positions for names."""
    if type(kernel) in (Sum, Product):
        return type(kernel)(*(bind(part, names) for part in kernel.parts))
    if type(kernel) is On:
        positions = list(dict.fromkeys(p for column in kernel.columns for p in names.find(column)))
        return On(bind(kernel.kernel, names.only(positions)), positions)
    if isinstance(kernel, Scaled | Mapped) and needs_names(kernel):
        return replace(kernel, kernel=bind(kernel.kernel, names))
    if isinstance(kernel, Builtin) and isinstance(gamma := getattr(kernel, "gamma", None), Mapping):
        return replace(kernel, gamma=_by_position(gamma, names))  # type: ignore[type-var]
    return kernel


def _by_position(gamma: Mapping[str | int, float], names: Names) -> list[float]:
    values = np.full(len(names.features), gamma.get(OTHERS, np.nan))
    found = [(names.find(name), value) for name, value in gamma.items() if name != OTHERS]
    for positions, value in sorted(found, key=lambda pair: -len(pair[0])):  # A feature's own value wins.
        values[positions] = value
    if unnamed := list(dict.fromkeys(names.columns[p] for p in np.flatnonzero(np.isnan(values)))):
        listed = ", ".join(unnamed[:10]) + ", …" * (len(unnamed) > 10)
        warn_caller(
            f"gamma does not name {listed}, which get 1 / features = {1 / len(values):.3g}. "
            f'Give "{OTHERS}" a value for all such columns; 0 leaves them out.'
        )
    return np.nan_to_num(values, nan=1 / len(values)).tolist()


class KernelColumns(NamedTuple):
    """The columns that an encoding must keep, or leave unscaled, for a kernel.

    Names are as the user wrote them, so they may be a feature's, such as "town=Oslo", or no column's.
    """

    named: list[str]  # An encoding must not leave these out.
    unscaled: list[str]  # It must not standardise these, be they numbers or dates.
    all_unscaled: bool  # Whether it must standardise no column at all.


def columns_of(kernel: Any) -> KernelColumns:
    """The columns that a `kernel` parameter needs. The parameter is a name, an object, or a list of those."""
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
    """Yield those of a kernel's `columns` that must keep their units. `None` is all, and a number a position."""
    if isinstance(kernel, WITH_UNITS):
        yield from columns
    elif isinstance(kernel, Mapped):
        yield from _with_units(kernel.kernel, kernel.columns if isinstance(kernel, On) else columns)
    elif isinstance(kernel, Combination):
        for part in kernel.parts:
            yield from _with_units(part, columns)
