"""Families of nearby points, their order, and the earlier points that each is conditioned on."""

from dataclasses import dataclass

import numpy as np

from bigkrr.arrays import Indices, Matrix

CANDIDATE_MEMBERS = 6  # The nearest families are searched until they hold so many times a family's members.
NEAR_FAMILY, NEAR_POINT = 2, 8  # Each point measures distances in that to its so-manyth nearest.
GROUPS = 128


def bisect(points: Matrix, count: int) -> list[Indices]:
    """So many groups of equal size, by cuts across the widest direction. Neighbours in the list are near."""

    def cut(rows: Indices, count: int) -> list[Indices]:
        if count == 1:
            return [rows]
        centred = points[rows] - points[rows].mean(axis=0)
        direction = centred[np.einsum("ij,ij->i", centred, centred).argmax()]
        for _ in range(3):
            direction = centred.T @ (centred @ (direction / (np.abs(direction).max() or 1)))
        first = len(rows) * (count // 2) // count
        order = np.argpartition(centred @ (direction / (np.abs(direction).max() or 1)), first)
        return cut(rows[order[:first]], count // 2) + cut(rows[order[first:]], count - count // 2)

    return cut(np.arange(len(points)), count)


@dataclass(frozen=True)
class Families:
    """The widest come first in the order of conditioning, much as in a maximin ordering of single rows."""

    points: Matrix
    rows: list[Indices]
    centres: Matrix
    turns: Indices

    @classmethod
    def of(cls, points: Matrix, size: int) -> "Families":
        rows = bisect(points, -(-len(points) // size))
        centres = np.array([points[own].mean(axis=0) for own in rows])
        spreads = np.array([points[own].var(axis=0).sum() for own in rows])
        return cls(points, rows, centres, np.argsort(np.argsort(-spreads, kind="stable")))

    def members(self, family: int, most: int) -> Indices:
        """Its neighbours among the earlier rows, and then its own rows.

        Each own row has a say at its own density. The rows nearest to the family as a whole would leave its
        outliers without neighbours, and those decide the number of iterations.
        """
        own, centre = self.rows[family], self.centres[family]
        points, earlier = self.points[own] - centre, np.flatnonzero(self.turns < self.turns[family])
        count = CANDIDATE_MEMBERS * most // len(own) + NEAR_FAMILY
        earlier = earlier[_nearest(points, self.centres[earlier] - centre, count, NEAR_FAMILY)]
        candidates = np.concatenate([own[:0], *(self.rows[other] for other in earlier)])
        chosen = _nearest(points, self.points[candidates] - centre, most - len(own), NEAR_POINT)
        return np.concatenate([candidates[chosen], own])


def _nearest(points: Matrix, others: Matrix, count: int, near: int) -> Indices:
    if len(others) <= count:
        return np.arange(len(others))
    # (x, ‖x‖², 1)·(−2z, 1, ‖z‖²) = ‖x − z‖²
    left = np.column_stack([points, np.vecdot(points, points), np.ones(len(points), points.dtype)])
    right = np.column_stack([-2 * others, np.ones(len(others), others.dtype), np.vecdot(others, others)])
    squares = least = right @ left.T
    if len(others) >= 2 * GROUPS:  # A point's nearest few seldom share a group, and sorting them all is slow.
        least = squares[: len(others) // GROUPS * GROUPS].reshape(-1, GROUPS, len(points)).min(axis=0)
    near = min(near, len(others) - 1)
    units = np.partition(least.T, near, axis=1)[:, near]
    left /= np.maximum(units, max(1e-6 * units.max(), 1e-12))[:, None]
    return np.argpartition((left @ right.T).min(axis=0), count)[:count]
