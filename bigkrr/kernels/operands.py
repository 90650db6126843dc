"""The vectors that meet one tile."""

from dataclasses import dataclass, replace

from bigkrr.arrays import Matrix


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
        """For a tile that is to count so many times."""
        return replace(
            self, right=factor * self.right, left=None if self.left is None else factor * self.left
        )

    def apply(self, tile: Matrix) -> None:
        self.row_sums[...] += tile @ self.right.astype(tile.dtype, copy=False)
        if self.left is not None and self.column_sums is not None:
            self.column_sums[...] += (self.left.T.astype(tile.dtype, copy=False) @ tile).T
