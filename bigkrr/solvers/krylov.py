"""What the Krylov methods share. Columns are independent systems that advance in lockstep, one sweep a step."""

from typing import Protocol

from bigkrr.arrays import Indices, Matrix


class Operator(Protocol):
    """A symmetric matrix for each column. `columns` says which systems the vectors belong to."""

    is_rough: bool  # Whether `apply` works in float32. It may be switched off.

    def apply(self, V: Matrix, columns: Indices) -> Matrix: ...

    def apply_exactly(self, V: Matrix, columns: Indices) -> Matrix:
        """In float64, whatever `apply` does."""

    def precondition(self, R: Matrix, columns: Indices) -> Matrix:
        """A positive definite approximation of the inverse."""


class Method(Protocol):
    def restart(self, R: Matrix, columns: Indices, keep_directions: bool) -> None:
        """Go on from these true residuals."""

    def step(self, columns: Indices) -> tuple[Matrix, Matrix]:
        """What to add to these columns of X, and their residuals then, as the recurrence has them."""


class NegativeCurvature(Exception):
    """Conjugate gradient met a direction along which the matrix is not positive."""
