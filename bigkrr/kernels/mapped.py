"""Kernels that see the rows through a map: some of the columns, or some of them compressed or clipped."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, dense
from bigkrr.errors import InputError
from bigkrr.kernels.foreign import Precomputed
from bigkrr.kernels.kernel import Combination, Kernel


@dataclass(frozen=True)
class Mapped(Kernel):
    """kernel(map(x), map(z))"""

    kernel: Kernel

    @abstractmethod
    def map(self, X: Block) -> Block: ...

    def about(self, X: Block) -> "Mapped":
        """The same kernel, with a map that keeps the most digits near these rows."""
        return self

    def pull(self, X: Matrix, G: Matrix) -> Matrix:
        """From gradients (targets, rows, columns) in map(X) to those in X."""
        raise NotImplementedError

    def __call__(self, X: Block, Z: Block) -> Matrix:
        near = self.about(Z)
        return self.kernel(near.map(X), near.map(Z))

    def diagonal(self, X: Block) -> Vector:
        return self.kernel.diagonal(self.map(X))

    @property
    def positive_definite(self) -> bool:
        return self.kernel.positive_definite


@dataclass(frozen=True)
class On(Mapped):
    """`kernel` on these columns alone. They are names, or positions from 0."""

    columns: Any

    def __post_init__(self) -> None:
        given = self.columns
        columns = list(given) if np.iterable(given) and not isinstance(given, str) else [given]
        are_valid = all(
            isinstance(one, str)
            or (isinstance(one, Integral) and not isinstance(one, bool) and int(one) >= 0)
            for one in columns
        )
        if not (columns and are_valid and len(set(columns)) == len(columns)):
            raise InputError(f"on() takes distinct columns, as names or as positions from 0, not {given!r}.")
        if isinstance(self.kernel, Precomputed):
            raise InputError("A precomputed kernel has no columns to choose among.")
        object.__setattr__(self, "columns", tuple(c if isinstance(c, str) else int(c) for c in columns))

    def map(self, X: Block) -> Block:
        if names := [column for column in self.columns if isinstance(column, str)]:
            raise InputError(f'The kernel names the column "{names[0]}", but these rows have no names.')
        X = X if hasattr(X, "shape") else np.asarray(X)
        if max(self.columns) >= X.shape[1]:
            raise InputError(
                f"The kernel is on column {max(self.columns)}, counting from 0, but X has {X.shape[1]} columns."
            )
        return X.take(self.columns, axis=1) if isinstance(X, np.ndarray) else X[:, list(self.columns)]

    def pull(self, X: Matrix, G: Matrix) -> Matrix:
        whole = np.zeros((len(G), *X.shape))
        whole[..., list(self.columns)] = G
        return whole


class Warp(NamedTuple):
    """(asinh((x − centre) / unit) − offset) / scale: a logarithm far from the centre, and a line through it."""

    column: int
    centre: float
    unit: float
    offset: float = 0.0
    scale: float = 1.0

    def of(self, values: Vector) -> Vector:
        return (np.arcsinh((values - self.centre) / self.unit) - self.offset) / self.scale

    def slope(self, warped: Vector) -> Vector:
        return 1 / (self.scale * self.unit * np.cosh(warped * self.scale + self.offset))


@dataclass(frozen=True)
class Warped(Mapped):
    """`kernel` on rows whose long-tailed columns are compressed: in place, or as further columns at the end."""

    warps: Any
    in_place: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "warps", tuple(Warp(*warp) for warp in self.warps))

    def map(self, X: Block) -> Block:
        width = X.shape[1]
        warped = np.empty((X.shape[0], width + len(self.warps) * (not self.in_place)))
        warped[:, :width] = dense(X)
        for place, warp in enumerate(self.warps, width):
            warped[:, warp.column if self.in_place else place] = warp.of(warped[:, warp.column])
        return warped

    def pull(self, X: Matrix, G: Matrix) -> Matrix:
        whole = G[..., : X.shape[1]].copy()
        for place, warp in enumerate(self.warps, X.shape[1]):
            slope = warp.slope(warp.of(X[:, warp.column]))
            if self.in_place:
                whole[..., warp.column] *= slope
            else:
                whole[..., warp.column] += slope * G[..., place]
        return whole


@dataclass(frozen=True)
class Clipped(Mapped):
    """`kernel` on rows in which some columns are winsorised. `limits` holds (column, low, high) for each."""

    limits: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "limits", tuple(map(tuple, self.limits)))

    def map(self, X: Block) -> Block:
        columns, low, high = map(list, zip(*self.limits, strict=True))
        clipped = np.array(dense(X), np.float64)
        clipped[:, columns] = np.clip(clipped[:, columns], low, high)
        return clipped

    def pull(self, X: Matrix, G: Matrix) -> Matrix:
        return G * (self.map(X) == X)


def within(kernel: Kernel) -> Iterator[Kernel]:
    """The kernel, and all that it is made of."""
    yield kernel
    inner = (kernel.kernel,) if isinstance(kernel, Mapped) else ()
    for part in kernel.parts if isinstance(kernel, Combination) else inner:
        yield from within(part)
