"""What a kernel is, and how kernels combine."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from numbers import Real
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, spans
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
        return import_module("bigkrr.kernels.mapped").On(self, columns)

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
        """This kernel's values, given a way to get those of a part."""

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
