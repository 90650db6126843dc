"""The `Kernel` base class, and kernels made of others: sums, products, and kernels on a map of the rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, dense, spans
from bigkrr.errors import InputError

DIAGONAL_ROWS = 64


class Kernel(ABC):
    """A symmetric function k(x, z), evaluated on blocks of rows.

    Set `positive_definite` to False if a Gram matrix can have negative eigenvalues. Set `key` to a text that
    changes whenever the function does; without one, nothing is kept in or resumed from a work directory.
    """

    __array_ufunc__ = None  # Makes a NumPy scalar times a kernel a kernel.

    @abstractmethod
    def __call__(self, X: Block, Z: Block) -> Matrix:
        """The (len(X), len(Z)) matrix of k(x, z)."""

    @property
    def positive_definite(self) -> bool:
        return True

    key: str | None = None

    def diagonal(self, X: Block) -> Vector:
        """k(x, x) for each row."""
        parts = (X[span] for span in spans(X.shape[0], DIAGONAL_ROWS))
        return np.concatenate([np.diagonal(self(part, part)) for part in parts])

    def on(self, columns: Any) -> "Kernel":
        """This kernel on some of the columns, given as names or as positions from 0."""
        return On(self, columns)

    def __add__(self, other: object) -> "Kernel":
        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, other: object) -> "Kernel":
        if isinstance(other, Kernel):
            return Product(self, other)
        return Scaled(self, float(other)) if isinstance(other, Real) else NotImplemented

    __rmul__ = __mul__


class Combination(Kernel):
    """An entry-by-entry function of other kernels."""

    @property
    @abstractmethod
    def parts(self) -> tuple[Kernel, ...]: ...

    @abstractmethod
    def combine(self, evaluate: Callable[[Kernel], Matrix]) -> Matrix:
        """This kernel's values, given a function that evaluates one of its parts."""

    def __call__(self, X: Block, Z: Block) -> Matrix:
        return self.combine(lambda part: part(X, Z))

    def diagonal(self, X: Block) -> Vector:
        return self.combine(lambda part: part.diagonal(X))

    @property
    def positive_definite(self) -> bool:
        return all(part.positive_definite for part in self.parts)


@dataclass(frozen=True)
class _Pair(Combination):
    left: Kernel
    right: Kernel

    @property
    def parts(self) -> tuple[Kernel, ...]:
        return self.left, self.right


class Sum(_Pair):
    """left(x, z) + right(x, z)"""

    def combine(self, evaluate: Callable[[Kernel], Matrix]) -> Matrix:
        return evaluate(self.left) + evaluate(self.right)


class Product(_Pair):
    """left(x, z) · right(x, z)"""

    def combine(self, evaluate: Callable[[Kernel], Matrix]) -> Matrix:
        return evaluate(self.left) * evaluate(self.right)


@dataclass(frozen=True)
class Scaled(Combination):
    """factor · kernel(x, z)"""

    kernel: Kernel
    factor: float

    def __post_init__(self) -> None:
        if not math.isfinite(self.factor):
            raise InputError(f"A kernel can only be scaled by a finite number, not {self.factor}.")

    @property
    def parts(self) -> tuple[Kernel, ...]:
        return (self.kernel,)

    @property
    def positive_definite(self) -> bool:
        return self.factor >= 0 and self.kernel.positive_definite

    def combine(self, evaluate: Callable[[Kernel], Matrix]) -> Matrix:
        return self.factor * evaluate(self.kernel)


@dataclass(frozen=True)
class Precomputed(Kernel):
    """A Gram matrix that the user gives as X. Each training row carries its own number in its last column."""

    def __call__(self, X: Block, Z: Block) -> Matrix:
        return np.asarray(dense(X)[:, Z[:, -1].astype(np.intp)], np.float64)

    def diagonal(self, X: Block) -> Vector:
        return X[np.arange(len(X)), X[:, -1].astype(np.intp)]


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
        """The chain rule: turn gradients (targets, rows, columns) in map(X) into gradients in X."""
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
    """`kernel` on some of the columns, given as names or as positions from 0."""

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
class Piecewise(Mapped):
    """`kernel` on rows in which some columns go through piecewise-linear maps, which are flat beyond their knots.

    `maps` holds (column, rising knots, values there) for each.
    """

    maps: Any

    def __post_init__(self) -> None:
        maps = ((int(column), *(tuple(map(float, part)) for part in parts)) for column, *parts in self.maps)
        object.__setattr__(self, "maps", tuple(maps))

    @cached_property
    def _arrays(self) -> list[tuple[int, Vector, Vector]]:
        return [(column, np.array(knots), np.array(values)) for column, knots, values in self.maps]

    def map(self, X: Block) -> Block:
        mapped = np.array(dense(X), np.float64)
        for column, knots, values in self._arrays:
            mapped[:, column] = np.interp(mapped[:, column], knots, values)
        return mapped

    def pull(self, X: Matrix, G: Matrix) -> Matrix:
        whole = G.copy()
        for column, knots, values in self._arrays:
            slopes = np.pad(np.diff(values) / np.diff(knots), 1)
            whole[..., column] *= slopes[np.searchsorted(knots, X[:, column], "right")]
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
    """Yield the kernel and, recursively, every kernel that it is made of."""
    yield kernel
    inner = (kernel.kernel,) if isinstance(kernel, Mapped) else ()
    for part in kernel.parts if isinstance(kernel, Combination) else inner:
        yield from within(part)


def without_maps(kernel: Kernel, X: Block, kinds: Any = Mapped) -> tuple[Kernel, Block]:
    """The kernel inside the outer maps of these `kinds`, and X through those maps. Its Gram matrix is the same."""
    while isinstance(kernel, Mapped) and isinstance(kernel, kinds):
        X = kernel.about(X).map(X)
        kernel = kernel.kernel
    return kernel, X
