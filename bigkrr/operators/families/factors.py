"""The families' shape, and the driver's part of their factors."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from bigkrr.arrays import Vector

OWN_SHARE = 4  # One member in so many is the family's own.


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
