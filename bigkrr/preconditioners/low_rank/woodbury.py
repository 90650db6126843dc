"""The low-rank preconditioner (G Gᵀ + αI)⁻¹ with G = P S F, by Woodbury's identity.

One factor F serves every alpha and all weights.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import linalg
from scipy.linalg import lapack
from scipy.linalg.blas import dtrsv

from bigkrr.arrays import EPSILON, Indices, Matrix, Vector, ratio
from bigkrr.solvers.system import Preconditioner, RidgeSystem, System, TallMatrix

EIGEN_ALPHAS = 6  # Past this, one eigendecomposition is worth its time, and saves memory.
LEAST_SHIFT = 100 * EPSILON  # Of GᵀG's trace. Below it, the identity's subtraction leaves only noise.
LEAST_ALPHA = 5e-12  # Of the trace of K. Below it, too few digits are left for CG to converge.

HEAVY = 1e8  # Times the median weight, and times the weight at which the penalty equals the kernel.


class Woodbury:
    """The `Preconditioner` of one system, from a low-rank factor of K."""

    def __init__(self, factor: TallMatrix, system: System) -> None:
        self._factor, self._system = factor, system
        self.rank, self.is_low_precision = factor.rank, factor.is_low_precision
        self._shifts = system.alphas.astype(np.float64)
        self._cores: list[tuple[Vector, Callable[[Matrix, Vector], Matrix]]] = []  # With the columns served.
        if factor.rank == 0:
            return
        for group, products in enumerate(system.factor_products(factor)):
            members = system.groups == group
            self._shifts[members] = np.maximum(self._shifts[members], LEAST_SHIFT * np.trace(products))
            self._add_cores(products, members)

    @staticmethod
    def driver_bytes(rank: int, n_systems: int) -> int:
        return 8 * rank**2 * (2 + min(n_systems, EIGEN_ALPHAS + 2))

    def apply(self, R: Matrix, columns: Indices) -> Matrix:
        shifts = self._shifts[columns]
        if not self._cores:
            return R / shifts
        # Where a system couples several outputs, their projections go one below another.
        C = self._factor.project(self._system.lift(R, columns)).reshape(-1, R.shape[1], order="F")
        for members, solve in self._cores:
            if (chosen := members[columns]).any():
                C[:, chosen] = solve(C[:, chosen], shifts[chosen])
        C = np.ascontiguousarray(C.reshape(self.rank, -1, order="F"))
        Z = self._system.lower(self._factor.expand(C), columns)
        Z -= R
        Z /= -shifts
        return Z

    def _add_cores(self, products: Matrix, members: Vector) -> None:
        shifts = np.unique(self._shifts[members])
        if len(shifts) <= EIGEN_ALPHAS:
            try:
                self._cores += [
                    (members & (self._shifts == shift), _by_cholesky(products, shift)) for shift in shifts
                ]
                return
            except linalg.LinAlgError:
                pass  # Rounding made GᵀG indefinite; its eigenvalues can be clipped.
        self._cores.append((members, _by_eigenvalues(products)))


def _by_cholesky(products: Matrix, shift: float) -> Callable[[Matrix, Vector], Matrix]:
    shifted = products.copy()
    shifted.flat[:: len(shifted) + 1] += shift
    L, _ = linalg.cho_factor(shifted.T, lower=True, overwrite_a=True, check_finite=False)

    def solve(C: Matrix, _: Vector) -> Matrix:
        if C.shape[1] > 2:
            return linalg.cho_solve((L, True), C, check_finite=False)
        # LAPACK would first repack the triangle, which costs several times a solve with one vector.
        return np.column_stack([dtrsv(L, dtrsv(L, column, lower=1), lower=1, trans=1) for column in C.T])

    return solve


def _by_eigenvalues(products: Matrix) -> Callable[[Matrix, Vector], Matrix]:
    values, vectors = linalg.eigh(products, check_finite=False, driver="evd")
    return lambda C, shifts: vectors @ (vectors.T @ C / (np.maximum(values, 0)[:, None] + shifts))


def with_capped_weights(
    make: Callable[[System], Preconditioner], system: System, peak: float
) -> Preconditioner:
    """Make a preconditioner that bears weights which dwarf the others. `peak` is the usual k(x, x).

    The system is S (K + α/W) S. Past some weight, α/W no longer matters, but Woodbury's identity would lose all its
    digits to S. So the preconditioner is made for capped weights, and its rows are scaled back.
    """
    if isinstance(system, RidgeSystem) and system.weights.max() * peak > HEAVY * system.alphas.max():
        cap = HEAVY * max(np.median(system.weights[system.weights > 0]), system.alphas.max() / peak)
        if system.weights.max() > cap:
            capped = replace(system, weights=np.minimum(system.weights, cap))
            return _Rescaled(make(capped), capped, system)
    return make(system)


class _Rescaled:
    def __init__(self, inner: Preconditioner, capped: RidgeSystem, system: RidgeSystem) -> None:
        self._inner, self._capped, self._system = inner, capped, system
        self.rank, self.is_low_precision = inner.rank, inner.is_low_precision

    def apply(self, R: Matrix, columns: Indices) -> Matrix:
        roots = self._system.roots[:, self._system.groups[columns]]
        Z = self._inner.apply(self._capped.lower(ratio(R, roots), columns), columns)
        return ratio(self._capped.lift(Z, columns), roots)


class DenseFactor:
    """The leading pivoted Cholesky columns of a matrix in memory: a `TallMatrix`."""

    is_low_precision = False

    def __init__(self, K: Matrix, most_rank: int) -> None:
        triangle, pivots, rank, _ = lapack.dpstrf(K, lower=True)
        self.rank = min(rank, most_rank)
        self._F = np.tril(triangle[:, : self.rank])[np.argsort(pivots)]

    def project(self, V: Matrix) -> Matrix:
        return self._F.T @ V

    def expand(self, C: Matrix) -> Matrix:
        return self._F @ C

    def weighted_products(self, weights: Vector) -> Matrix:
        return self._F.T @ (weights[:, None] * self._F)
