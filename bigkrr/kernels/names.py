"""From columns by name, in `gamma` and in `on`, to features by position."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bigkrr.errors import InputError, suggest, warn_caller
from bigkrr.kernels.builtin import Builtin
from bigkrr.kernels.kernel import Kernel, Product, Scaled, Sum
from bigkrr.kernels.mapped import Mapped, On, within

OTHERS = "*"  # In gamma: all the columns that are not named.


@dataclass(frozen=True)
class Names:
    """Of each feature, and of the column that it comes from. A column of text or dates has several features."""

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
        """All the features of a column, or else the one of this name or position."""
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
