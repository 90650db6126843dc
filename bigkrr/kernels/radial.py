"""Kernels that fall smoothly with a Euclidean distance in up to three dimensions: those that a tree can serve."""

from dataclasses import dataclass, replace

import numpy as np

from bigkrr.arrays import Block, Matrix, dense
from bigkrr.errors import InputError
from bigkrr.kernels.builtin import Abel, Gaussian, Matern
from bigkrr.kernels.formula import Formula, Metric, Profile
from bigkrr.kernels.kernel import Kernel, Scaled, Sum
from bigkrr.kernels.mapped import Mapped, Warped
from bigkrr.kernels.metrics import require_columns
from bigkrr.kernels.sphere import Sphere

MAX_DIMENSIONS = 3


@dataclass(frozen=True)
class Term:
    """factor · profile(scale · ‖stretch ∘ (x − z)‖²). The largest stretch is 1."""

    factor: float
    profile: Profile
    scale: float
    stretch: tuple[float, ...]

    def of_squares(self, squares: Matrix) -> Matrix:
        """From squared distances, stretched already."""
        return self.factor * Formula(Metric.SQUARED, self.profile).apply_profile(self.scale * squares)


@dataclass(frozen=True)
class Radial:
    """A sum of terms."""

    terms: tuple[Term, ...]
    mapped: Mapped | None = None  # What makes points of the rows.

    @classmethod
    def of(cls, kernel: Kernel, n_columns: int) -> "Radial":
        """Raises `InputError` for any other kernel, and says why."""
        if isinstance(kernel, Mapped) and type(kernel) in (Sphere, Warped):
            inner = cls.of(
                kernel.kernel, kernel.map(np.zeros((1, 2 if type(kernel) is Sphere else n_columns))).shape[1]
            )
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

    def about(self, X: Block) -> "Radial":
        """With points that keep the most digits near these rows."""
        return replace(self, mapped=self.mapped and self.mapped.about(X))

    def points(self, X: Block) -> Matrix:
        """The rows as the terms take them, in float64."""
        return self.mapped.map(X) if self.mapped else np.asarray(dense(X), np.float64)
