"""The families' shape, the driver's part of their factors, and all of those as a later fit gets them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from dask.sizeof import sizeof

from bigkrr.arrays import Matrix, Vector
from bigkrr.operators.families.clans import Anchors, Clan
from bigkrr.operators.handover import Notes, bytes_of

OWN_SHARE = 4  # One member in so many is the family's own.
MOST_FAMILIES = 2  # Times the usual number, after many appends. Applying them takes time too.


class Shape(NamedTuple):
    width: int  # A family's members, its own rows among them.
    anchors: int  # The rank that is taken out first.

    @property
    def own(self) -> int:
        return self.width // OWN_SHARE


@dataclass
class FamilyFactor:
    """The driver's part of one. The workers know theirs by `name`."""

    name: str
    roots: Vector  # Of the weights.
    alpha: float
    core: Any = None  # The Cholesky factor of I + HᵀH.

    def products(self) -> Matrix:
        """HᵀH"""
        root = np.zeros((0, 0)) if self.core is None else np.tril(self.core[0])
        return root @ root.T - np.eye(len(root))


@dataclass(frozen=True)
class FamiliesBequest:
    """Factors for the first rows. Those stay valid when further rows come later in the order."""

    shape: Shape
    anchors: Anchors | None
    clans: list[Clan]
    factors: list[tuple[FamilyFactor, Notes]]

    @property
    def n_rows(self) -> int:
        return len(self.factors[0][0].roots)

    @property
    def nbytes(self) -> int:
        shared = 0 if self.anchors is None else int(sizeof(self.anchors.rows)) + self.anchors.inverse.nbytes
        shared += sum(clan.rows.nbytes for clan in self.clans)
        return shared + sum(
            bytes_of(notes) + 8 * (self.shape.anchors**2 + self.n_rows) for _, notes in self.factors
        )

    def suits(self, n_rows: int, alphas: Vector) -> bool:
        count, usual = sum(len(clan.counts) for clan in self.clans), n_rows / self.shape.own
        has_alphas = np.isin(alphas, [factor.alpha for factor, _ in self.factors]).all()
        return bool(has_alphas) and count <= MOST_FAMILIES * usual

    def of(self, later: FamilyFactor) -> tuple[FamilyFactor, Notes] | None:
        """The factor that this one continues."""
        for factor, notes in self.factors:
            if factor.alpha == later.alpha and np.array_equal(factor.roots, later.roots[: self.n_rows]):
                return factor, notes
        return None
