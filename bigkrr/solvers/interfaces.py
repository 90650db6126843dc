"""What the solvers need of a kernel matrix and of a preconditioner, wherever those live."""

from typing import Literal, Protocol

from bigkrr.arrays import Indices, Matrix, Vector

# "low" may be right to a few digits only. "verified" is "full", and trusts nothing that was stored.
Accuracy = Literal["low", "full", "verified"]


class KernelOperator(Protocol):
    """Products with the kernel matrix K. An operator knows no targets, penalties or settings."""

    @property
    def sizes(self) -> Vector:
        """s, with |Kᵢⱼ| about sᵢ sⱼ on average. It tells how a product is rounded."""

    def matmul(self, V: Matrix, accuracy: Accuracy = "verified") -> Matrix: ...

    def invalidate(self) -> bool:
        """Discard whatever may have made K seem indefinite, and say whether there was any."""

    # The rest is for an operator whose verified products are still approximate.
    error_share: float  # Of tol, left for their error.

    def error_estimate(self, C: Matrix, products: Matrix) -> Matrix | None:
        """A matrix whose norms are about those of `products` − K C, under any weights; `None` if that is exact."""

    def tighten(self, factor: float, may_give_up: bool = False) -> bool:
        """Multiply the error by this, or else give way to exact products. False if neither happens."""


class Preconditioner(Protocol):
    """An approximate inverse of one system."""

    rank: int
    is_low_precision: bool  # Whether its own rounding could stall a solve.

    def apply(self, R: Matrix, columns: Indices) -> Matrix:
        """A positive definite approximation of the inverse, for these columns of one system."""


class TallMatrix(Protocol):
    """A low-rank factor F, with K ≈ F Fᵀ."""

    @property
    def rank(self) -> int: ...

    @property
    def is_low_precision(self) -> bool: ...

    def project(self, V: Matrix) -> Matrix:
        """FᵀV"""

    def expand(self, C: Matrix) -> Matrix:
        """F @ C"""

    def weighted_products(self, weights: Vector) -> Matrix:
        """FᵀWF"""
