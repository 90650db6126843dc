"""For each level of boxes, a few nodes that stand for all of a box's points when seen from afar.

Points are interpolated onto a Chebyshev grid (Fong and Darve, 2009). In three dimensions that grid is far larger
than the far field's rank, so an interpolative decomposition picks the nodes that matter among it, judged at random
places outside. Those nodes are points like any others, so one loop serves all the kinds of interaction.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from numpy.polynomial.chebyshev import chebpts1, chebvander
from scipy import linalg, sparse
from scipy.spatial.distance import cdist

from bigkrr.arrays import EPSILON, Matrix, Vector, spans
from bigkrr.kernels.formula import Profile
from bigkrr.kernels.geometry import Term

PROBES = {1: 32, 2: 56, 3: 24}  # In the nearest shell around a box, by dimension. Times degree^(d − 1).
USUAL_DEGREE = 6
MAX_DEGREE = {1: 26, 2: 22, 3: 16}
MAX_RANK = {1: 32, 2: 12, 3: 5}  # Times degree^(d − 1).
MIXED = 6  # The sums that each probe joins.
WORST = 2.0  # Times the usual error: that at the worst place in a box.
ROUNDING = 2 * EPSILON  # Of the first pivot.
TRIAL_DEGREE = 32
TRIAL_LINES = 6


class Expansion(NamedTuple):
    """The nodes that stand for the points of any box of one level."""

    degree: int  # Chebyshev polynomials along each axis.
    nodes: Matrix  # (d, rank), from the box's centre.
    weights: Matrix  # (degree^d, rank): from the points' Chebyshev moments to the nodes' charges.


@dataclass(frozen=True)
class Field:
    """Terms that share their stretch, and so are isotropic in stretched coordinates."""

    terms: Sequence[Term]

    @property
    def dimensions(self) -> int:
        return len(self.terms[0].stretch)

    @cached_property
    def reach(self) -> float:
        """Past this distance every term is below 1e-18 of its peak."""
        return max((6.5 if term.profile == Profile.DECAY else 48) * _length(term) for term in self.terms)

    @cached_property
    def resolution(self) -> float:
        """Across this distance no term changes in float64."""
        return EPSILON * min(map(_length, self.terms))

    def between(self, X: Matrix, Z: Matrix) -> Matrix:
        squares = cdist(X, Z, "sqeuclidean")
        return reduce(np.add, (term.of_squares(squares) for term in self.terms))

    def expansion(self, level: int, crowds: Vector, error: float) -> Expansion:
        """Random unit charges in the far field are felt with about this `error`.

        `crowds` has the most points in a box of this level, and of each one above it.
        """
        d, half, random = self.dimensions, 2.0 ** (level - 1), np.random.default_rng(0)
        probes, weights = self._probes(half, crowds, USUAL_DEGREE, random)
        error = max(error, EPSILON * float(np.linalg.norm(weights * self.between(probes, np.zeros((1, d))))))
        degree = self._degree(half, probes, weights, error, random)
        along = chebpts1(degree)
        grid = half * np.stack(np.meshgrid(*[along] * d, indexing="ij"), axis=-1).reshape(-1, d)
        probes, weights = self._probes(half, crowds, degree, random)
        # Random sums of the probes keep the rank, and are fewer to pivot on.
        most = MAX_RANK[d] * degree ** (d - 1) + 8
        places = random.integers(most, size=MIXED * len(probes)), np.repeat(np.arange(len(probes)), MIXED)
        signs = random.choice([-1.0, 1.0], (len(probes), MIXED)) * weights / math.sqrt(MIXED)
        mixing = sparse.csr_array((signs.ravel(), places), shape=(most, len(probes)))
        seen = np.hstack([mixing @ self.between(probes, grid[span]) for span in spans(len(grid), 64)])
        # Elimination picks about as well as a pivoted QR, several times faster. A plain QR then tells the errors.
        pivots = np.argsort(linalg.lu(seen.T, p_indices=True, check_finite=False)[0])
        triangle = np.asarray(np.linalg.qr(seen[:, pivots], mode="r"))
        rank = int((np.cumsum(triangle[::-1] ** 2, axis=0).max(axis=1) > (WORST * error) ** 2).sum())
        # A pivot that is only rounding, as in a box across which the kernel hardly changes, would magnify that.
        sizes = np.abs(triangle.diagonal()[:rank])
        rank = int(np.logical_and.accumulate(sizes > ROUNDING * sizes[:1]).sum())
        shares = np.empty((len(grid), rank))
        shares[pivots] = linalg.solve_triangular(
            triangle[:rank, :rank], triangle[:rank], check_finite=False
        ).T
        to_grid = np.linalg.inv(chebvander(along, degree - 1))
        for axis in range(d):
            shares = to_grid @ shares.reshape(degree**axis, degree, degree ** (d - 1 - axis) * rank)
        return Expansion(degree, np.ascontiguousarray(grid[pivots[:rank]].T), shares.reshape(len(grid), rank))

    def _probes(
        self, half: float, crowds: Vector, degree: int, random: np.random.Generator
    ) -> tuple[Matrix, Matrix]:
        """Places beyond a box's neighbours, in shells that double, each weighed by the points that it may stand for."""
        d = self.dimensions
        shells = np.arange(max(math.ceil(math.log2(self.reach / half)), 1))
        sizes = np.maximum(PROBES[d] * degree ** (d - 1) >> 2 * np.minimum(shells, 16), 2 * d)
        shell = np.repeat(shells, sizes)
        places = random.uniform(-1, 1, (len(shell), d))
        places[np.arange(len(shell)), np.arange(len(shell)) % d] = np.where(
            np.arange(len(shell)) // d % 2, 1, -1
        )
        places *= (3 * half * 2.0 ** (shell + random.random(len(shell)) ** 3))[:, None]
        weights = np.sqrt(np.minimum(3**d * crowds[np.minimum(shells, len(crowds) - 1)], crowds[-1]) / sizes)
        return places, weights[shell, None]

    def _degree(
        self, half: float, probes: Matrix, weights: Matrix, error: float, random: np.random.Generator
    ) -> int:
        """The degree that an accuracy needs, from how fast the Chebyshev coefficients fall along a few lines."""
        d, along = self.dimensions, chebpts1(TRIAL_DEGREE)
        lines = np.repeat(random.uniform(-1, 1, (TRIAL_LINES, 1, d)), TRIAL_DEGREE, axis=1)
        lines[:, :, 0] = along
        values = (weights * self.between(probes, half * lines.reshape(-1, d))).reshape(-1, TRIAL_DEGREE)
        sizes = np.linalg.norm(values @ chebvander(along, TRIAL_DEGREE - 1), axis=0) * 2 / TRIAL_DEGREE
        needed = np.flatnonzero(sizes[: MAX_DEGREE[d]] * math.sqrt(d / TRIAL_LINES) > error / 2)
        return int(needed.max(initial=0)) + 1


def _length(term: Term) -> float:
    return max(term.scale, 1e-200) ** -0.5
