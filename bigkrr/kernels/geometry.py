"""Rows as points, for the methods that need to know which rows are near each other.

`Geometry` gives approximate coordinates under any kernel, for neighbour searches and regions. `Radial` gives exact
ones, for the kernels that a tree can serve.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, dense
from bigkrr.errors import InputError
from bigkrr.kernels.builtin import Abel, Builtin, Gaussian, Matern
from bigkrr.kernels.formula import Formula, Metric, Profile
from bigkrr.kernels.kernel import Combination, Kernel, Mapped, Scaled, Sum, Warped
from bigkrr.kernels.metrics import require_columns, transformed
from bigkrr.kernels.sphere import Sphere

MOST_AXES = 48
FARTHEST = 1e14  # In typical distances from the centre.
WIDEST = 2048  # Wider rows are first summed into so many columns, with random signs.

MAX_DIMENSIONS = 3


@dataclass(frozen=True)
class Geometry:
    """Coordinates in which rows are near where the kernel finds them alike, on axes learnt from a sample."""

    kernel: Kernel
    centre: Vector
    unit: float  # Keeps squared distances inside float32's range.
    axes: Matrix | None = None

    @classmethod
    def of(cls, kernel: Kernel, sample: Block) -> "Geometry":
        points = coordinates(kernel, sample)
        centre = np.median(points, axis=0)  # An outlier would drag the mean, and the others' digits with it.
        sizes = np.abs(points - centre).max(axis=1)
        plain = cls(kernel, centre, np.median(sizes) or sizes.max() or 1.0)
        if points.shape[1] <= MOST_AXES:
            return plain
        # One round of subspace iteration finds the axes well enough.
        points = plain._in_units(points)
        points -= points.mean(axis=0)
        start = points.T @ np.random.default_rng(0).standard_normal((len(points), MOST_AXES))
        return replace(plain, axes=np.linalg.qr(points.T @ (points @ np.linalg.qr(start)[0]))[0])

    def place(self, X: Block, dtype: Any = np.float32) -> Matrix:
        points = self._in_units(coordinates(self.kernel, X))
        return np.ascontiguousarray(points if self.axes is None else points @ self.axes, dtype)

    def _in_units(self, points: Matrix) -> Matrix:
        with np.errstate(over="ignore"):
            return np.clip((points - self.centre) / self.unit, -FARTHEST, FARTHEST)


def coordinates(kernel: Kernel, X: Block) -> Matrix:
    """The rows in units of the kernel's length scales. Those of a combination's parts stand side by side."""
    if isinstance(kernel, Mapped):
        return coordinates(kernel.kernel, kernel.map(X))
    if isinstance(kernel, Scaled):
        return math.sqrt(abs(kernel.factor)) * coordinates(kernel.kernel, X)
    if isinstance(kernel, Combination):
        return np.hstack([coordinates(part, X) for part in kernel.parts])
    scales = np.ones(X.shape[1])
    if isinstance(kernel, Builtin):
        formula = kernel.formula
        if formula.period is not None:
            return np.sqrt(formula.scale) * transformed(formula, dense(X))
        scales *= formula.exponent**0.5
        scales *= abs(formula.scale) ** (0.5 if formula.metric in (Metric.SQUARED, Metric.DOT) else 1)
        scales *= 1 if formula.column_scale is None else formula.column_scale
    if X.shape[1] <= WIDEST:  # Sparse or not, a row must get the same point.
        return dense(X) * scales
    from scipy.sparse import csr_array

    columns, signs = np.arange(X.shape[1]), np.random.default_rng(0).choice([-1, 1], X.shape[1])
    return dense(X @ csr_array((signs * scales, (columns, columns % WIDEST))))


def bisect(points: Matrix, count: int) -> list[Indices]:
    """Split points into `count` equal groups, by cuts across the widest direction. Neighbours in the list are near."""

    def cut(rows: Indices, count: int) -> list[Indices]:
        if count == 1:
            return [rows]
        centred = points[rows] - points[rows].mean(axis=0)
        first = len(rows) * (count // 2) // count
        order = np.argpartition(centred @ widest_direction(centred), first)
        return cut(rows[order[:first]], count // 2) + cut(rows[order[first:]], count - count // 2)

    return cut(np.arange(len(points)), count)


def widest_direction(centred: Matrix) -> Vector:
    """About the first principal axis of centred points, by a few power iterations. Its largest entry is ±1."""
    direction = centred[np.einsum("ij,ij->i", centred, centred).argmax()]
    for _ in range(3):
        direction = centred.T @ (centred @ (direction / (np.abs(direction).max() or 1)))
    return direction / (np.abs(direction).max() or 1)


@dataclass(frozen=True)
class Term:
    """factor · profile(scale · ‖stretch ∘ (x − z)‖²). The largest stretch is 1."""

    factor: float
    profile: Profile
    scale: float
    stretch: tuple[float, ...]

    def of_squares(self, squares: Matrix) -> Matrix:
        """The term's values at these squared distances, which are stretched already."""
        return self.factor * Formula(Metric.SQUARED, self.profile).apply_profile(self.scale * squares)


@dataclass(frozen=True)
class Radial:
    """A sum of terms that fall smoothly with Euclidean distance in up to three dimensions."""

    terms: tuple[Term, ...]
    mapped: Mapped | None = None  # What makes points of the rows.

    @classmethod
    def of(cls, kernel: Kernel, n_columns: int) -> "Radial":
        """The kernel as a sum of radial terms. Raises `InputError`, with the reason, if a tree cannot serve it."""
        if isinstance(kernel, Mapped) and type(kernel) in (Sphere, Warped):
            inner = cls.of(kernel.kernel, kernel.map(np.zeros((1, n_columns))).shape[1])
            if inner.mapped is None:
                return replace(inner, mapped=replace(kernel, kernel=Abel()))
        if type(kernel) is Scaled and kernel.factor >= 0:
            inner = cls.of(kernel.kernel, n_columns)
            return replace(
                inner, terms=tuple(replace(one, factor=one.factor * kernel.factor) for one in inner.terms)
            )
        if type(kernel) is Sum:
            left, right = (cls.of(part, n_columns) for part in kernel.parts)
            if left.mapped == right.mapped:
                return replace(left, terms=left.terms + right.terms)
        if not isinstance(kernel, Gaussian | Abel | Matern) or type(kernel) not in (Gaussian, Abel, Matern):
            raise InputError(
                f'gram="tree" serves the Gaussian, abel and Matérn kernels and their sums, not {kernel!r}. '
                'Leave gram at "auto".'
            )
        if n_columns > MAX_DIMENSIONS:
            raise InputError(
                f'gram="tree" serves one to three columns, and X has {n_columns:,}. Leave gram at "auto".'
            )
        formula = kernel.formula
        require_columns(formula, n_columns)
        scales = np.ones(n_columns) if formula.column_scale is None else formula.column_scale
        largest = float(scales.max())
        stretch = tuple((scales / largest).tolist()) if largest else (1.0,) * n_columns
        return cls((Term(1.0, formula.profile, formula.scale * largest**2, stretch),))

    @property
    def dimensions(self) -> int:
        return len(self.terms[0].stretch)

    @property
    def stretch(self) -> Vector:
        """How fast the whole kernel falls along each axis, beside the fastest."""
        falls = np.sqrt(sum(term.factor * term.scale * np.square(term.stretch) for term in self.terms))
        return np.maximum(falls / falls.max(), 1e-9) if falls.any() else np.ones(len(falls))

    def about(self, X: Block) -> "Radial":
        """The same kernel, with coordinates that keep the most digits near these rows."""
        return replace(self, mapped=self.mapped and self.mapped.about(X))

    def points(self, X: Block) -> Matrix:
        """The rows as the terms take them, in float64."""
        return self.mapped.map(X) if self.mapped else np.asarray(dense(X), np.float64)
