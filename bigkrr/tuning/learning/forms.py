"""The kernels that are worth learning for some rows, each from scales that suit those rows."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, column_norms, is_sparse, ratio
from bigkrr.data.encoding.enriching import TAIL_ROWS
from bigkrr.data.encoding.tails import is_straighter, limits_for, warp_for
from bigkrr.kernels import metrics
from bigkrr.kernels.builtin import Abel, Gaussian, Laplacian, Matern, Periodic, RationalQuadratic
from bigkrr.kernels.formula import Formula, Metric, Profile
from bigkrr.kernels.geometry import MAX_DIMENSIONS
from bigkrr.kernels.kernel import Clipped, Kernel, Mapped, Product, Scaled, Sum, Warp, Warped
from bigkrr.kernels.sphere import Sphere
from bigkrr.tuning.learning.parts import OF_SQUARES, Distance, Fixed, Pair, Part, Through, Varied, Weighted

DISTANCES = Abel, Gaussian, Laplacian, Matern, RationalQuadratic
PERIOD_UNIT = 0.005  # A period is learnt within about 5% of the one that is given.
OWN_COLUMNS = 2000  # More share one scale.
ABSOLUTE_COLUMNS = 128  # With more, the Laplacian kernel is far slower than the others.
MAP_ROWS = 20_000  # With so many in up to three columns, only a kernel that a tree can serve is quick.
SAMPLE_ROWS = 2000
FEW_ROWS = 3000  # On so few, a scale for each column may only fit the noise.
FREE, TIED = 1.5, 0.0  # Deviations of each column's log scale about the common one.


@dataclass(frozen=True)
class Form:
    name: str
    part: Part
    deviation: float

    def __str__(self) -> str:
        return self.name + ", a scale for each column" * bool(self.part.is_own.any())

    def clipped(self, limits: list[Any]) -> "Form":
        """The same, with the same parameters, on winsorised rows."""
        return replace(self, part=Through(Clipped(Gaussian(), limits), self.part))


def forms_for(
    kernels: dict[str, Kernel] | None, X: Block, Y: Matrix, n_rows: int, may_warp: bool
) -> tuple[Form, list[Form]]:
    """The one to learn first, and all of them from the simplest on. X and Y are a sample."""
    warps = warps_for(X[:TAIL_ROWS], Y[:TAIL_ROWS]) if may_warp else []
    kernels = kernels or usual_kernels(X, n_rows)

    def forms(warps: list[Warp], in_place: bool, deviation: float, suffix: str = "") -> list[Form]:
        seen = {
            name: Warped(kernel, warps, in_place) if warps else kernel for name, kernel in kernels.items()
        }
        parts = {name: _learnable(kernel, X[:SAMPLE_ROWS], deviation > 0) for name, kernel in seen.items()}
        return [Form(name + suffix, part, deviation) for name, part in parts.items()]

    if is_map(X, n_rows):  # A tree has no room for further columns.
        free = forms([], True, FREE) + (forms(warps, True, FREE, " of logarithms") if warps else [])
        return free[0], free
    free = forms(warps, False, FREE)
    tied = forms(warps, True, TIED) if n_rows <= FEW_ROWS else []
    return free[0], [one for one, other in zip(tied, free, strict=False) if other.part.is_own.any()] + free


def usual_kernels(X: Block, n_rows: int) -> dict[str, Kernel]:
    """A sum has both steps along the axes and smooth slopes."""
    kernels: dict[str, Kernel] = {"matern": Matern(), "abel": Abel(), "rbf": Gaussian()}
    if X.shape[1] <= ABSOLUTE_COLUMNS and not is_map(X, n_rows):
        kernels["laplacian + matern"] = Laplacian() + Matern()
    return kernels


def is_map(X: Block, n_rows: int) -> bool:
    return X.shape[1] <= MAX_DIMENSIONS and n_rows > MAP_ROWS


def warps_for(X: Block, Y: Matrix) -> list[Warp]:
    if is_sparse(X) or X.shape[1] > OWN_COLUMNS:
        return []
    warps = (warp_for(index, column) for index, column in enumerate(X.T))
    return [warp for warp in warps if warp and not is_straighter(warp, X[:, warp.column], Y)]


def limits_of(X: Block) -> list[Any]:
    if is_sparse(X) or X.shape[1] > OWN_COLUMNS:
        return []
    return list(filter(None, (limits_for(index, column) for index, column in enumerate(X[:TAIL_ROWS].T))))


def _learnable(kernel: Any, X: Block, has_own: bool | None) -> Part:
    """With `has_own` None, the columns are in one unit, and stay so."""
    if type(kernel) is Sum:
        left, right = (_learnable(part, X, has_own) for part in kernel.parts)
        if kernel.left == kernel.right and isinstance(right, Distance):  # Twins would never part.
            right = replace(right, start=4 * right.start)
        return Pair(
            Sum, *(part if isinstance(part, Weighted) else Weighted(part, 0.5) for part in (left, right))
        )
    if type(kernel) is Product:
        return Pair(Product, *(_learnable(part, X, has_own) for part in kernel.parts))
    if type(kernel) is Scaled and kernel.factor > 0:
        return Weighted(_learnable(kernel.kernel, X, has_own), kernel.factor)
    if isinstance(kernel, Mapped):
        return Through(
            kernel, _learnable(kernel.kernel, kernel.map(X), None if type(kernel) is Sphere else has_own)
        )
    if type(kernel) is Periodic:
        return Varied(Varied(Fixed(kernel), "gamma"), "period", PERIOD_UNIT)
    if type(kernel) is RationalQuadratic:
        return Varied(_distance(kernel, X, has_own), "alpha")
    if type(kernel) in DISTANCES:
        return _distance(kernel, X, has_own)
    return Weighted(Fixed(kernel), 1 / (float(np.abs(kernel.diagonal(X[:200])).mean()) or 1))


def _distance(kernel: Any, X: Block, has_own: bool | None) -> Distance:
    """A gamma other than the default is where it starts."""
    is_plain = has_own is None or is_sparse(X) or X.shape[1] > OWN_COLUMNS
    if kernel.gamma != 1.0:
        start = np.sqrt(kernel.gamma) if type(kernel) in OF_SQUARES else np.asarray(kernel.gamma)
        start = start if is_plain else np.broadcast_to(start, X.shape[1:])
    else:
        start = 1.0 if is_plain else _inverse_spreads(X)
        metric, few = kernel.formula.metric, X[:300] * start
        distances = metrics.measure(Formula(metric, Profile.POWER), few, few)
        typical = float(np.median(distances[distances > 0])) if distances.any() else 1.0
        start = start / (math.sqrt(typical) if metric == Metric.SQUARED else typical)
    return Distance(kernel, start, bool(has_own) and not is_plain and X.shape[1] > 1)


def _inverse_spreads(X: Matrix) -> Vector:
    """A rare level's column would become the largest if it were standardised."""
    low, high = X.min(axis=0), X.max(axis=0)
    is_binary = ((low == X) | (high == X)).all(axis=0)
    spreads = np.where(is_binary, (high - low) / 2, column_norms(X - X.mean(axis=0)) / math.sqrt(len(X)))
    return ratio(np.ones(len(spreads)), spreads)
