"""What the tile loops take: a kernel's `Formula`, and the `Operands` that a tile multiplies.

Every built-in kernel is profile(scale · metric(x, z) + offset), with a metric that sums over columns.
"""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from bigkrr.arrays import Matrix, Vector, ratio


class Metric(IntEnum):
    """How two rows are compared."""

    DOT = 0  # Σ x z
    SQUARED = 1  # Σ (x − z)²
    ABSOLUTE = 2  # Σ |x − z|
    CHI2 = 3  # Σ (x − z)² / (x + z)
    TANIMOTO = 4  # x·z / (‖x‖² + ‖z‖² − x·z)


class Profile(IntEnum):
    """The function that turns the scaled metric s into the kernel's value."""

    POWER = 0  # s^degree
    DECAY = 1  # exp(−s)
    MATERN_1 = 2  # exp(−r), with r = √s
    MATERN_3 = 3  # (1 + r) exp(−r)
    MATERN_5 = 4  # (1 + r + r²/3) exp(−r)
    TANH = 5
    RATIONAL = 6  # (1 + s)^−exponent


@dataclass(frozen=True)
class Formula:
    """A built-in kernel as a metric and a profile."""

    metric: Metric
    profile: Profile
    scale: float = 1.0
    offset: float = 0.0
    degree: float = 1.0
    column_scale: Vector | None = None  # Multiplies x and z.
    unit_rows: bool = False  # Divides x and z by their lengths first.
    period: float | None = None  # Each column first becomes a sine and a cosine.
    exponent: float = 1.0

    @property
    def has_differences(self) -> bool:
        """Whether the metric subtracts the rows as they are. Scaling or rounding them first would lose close pairs."""
        return self.period is None and self.metric in (Metric.SQUARED, Metric.ABSOLUTE, Metric.CHI2)

    @property
    def difference_scale(self) -> Vector | None:
        """The columns' scales, if they are applied after the subtraction."""
        return self.column_scale if self.has_differences else None

    def apply_profile(self, values: Matrix) -> Matrix:
        """Turn values of the metric into kernel values, in place if possible: the planner budgets few tiles."""
        if self.scale != 1:
            values *= self.scale
        if self.offset:
            values += self.offset
        if self.profile == Profile.POWER:
            return values if self.degree == 1 else _power(values, self.degree)
        if self.profile == Profile.TANH:
            return np.tanh(values, out=values)
        if self.profile == Profile.RATIONAL:
            return np.exp(np.multiply(np.log1p(values, out=values), -self.exponent, out=values), out=values)
        if self.profile != Profile.DECAY:
            np.sqrt(values, out=values)
        if self.profile in (Profile.DECAY, Profile.MATERN_1):
            return np.exp(np.negative(values, out=values), out=values)
        np.minimum(values, 1e3, out=values)  # Or an infinite distance would give ∞ · 0.
        polynomial = 1 + (values * (1 + values / 3) if self.profile == Profile.MATERN_5 else values)
        polynomial *= np.exp(np.negative(values, out=values), out=values)
        return polynomial

    def slope(self, values: Matrix) -> Matrix:
        """The kernel's derivative with respect to the metric; zero where it is infinite."""
        s = self.scale * values + self.offset
        if self.profile == Profile.POWER:
            slope = self.degree * s ** (self.degree - 1) if self.degree else np.zeros_like(s)
        elif self.profile == Profile.TANH:
            slope = 1 - np.tanh(s) ** 2
        elif self.profile == Profile.RATIONAL:
            slope = -self.exponent * np.exp(-(self.exponent + 1) * np.log1p(s))
        elif self.profile == Profile.DECAY:
            slope = -np.exp(-s)
        else:
            r = np.minimum(np.sqrt(s), 1e3)
            factor = {Profile.MATERN_3: 0.5, Profile.MATERN_5: (1 + r) / 6}.get(self.profile)
            slope = -np.exp(-r) * (ratio(np.array(0.5), r) if factor is None else factor)
        return self.scale * slope


def _power(values: Matrix, degree: float) -> Matrix:
    if degree not in range(2, 9):
        return np.power(values, degree, out=values)
    result = values * values  # Several times faster than `power`.
    for _ in range(int(degree) - 2):
        result *= values
    return result


@dataclass(frozen=True)
class Operands:
    """What a tile T multiplies: `row_sums += T @ right`, and `column_sums += T.T @ left` if they are given.

    All are C-ordered float64, with one column for each target.
    """

    right: Matrix
    row_sums: Matrix
    left: Matrix | None = None
    column_sums: Matrix | None = None

    def scaled(self, factor: float) -> "Operands":
        """The operands that give the products of `factor` times the tile."""
        return replace(
            self, right=factor * self.right, left=None if self.left is None else factor * self.left
        )

    def apply(self, tile: Matrix) -> None:
        self.row_sums[...] += tile @ self.right.astype(tile.dtype, copy=False)
        if self.left is not None and self.column_sums is not None:
            self.column_sums[...] += (self.left.T.astype(tile.dtype, copy=False) @ tile).T
