"""Points sorted into a tree of cubes, each split in halves until it holds few.

A box of level L has the side 2^L. The root lies about 0. All others lie on one grid, so two trees' boxes can meet.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bigkrr.arrays import EPSILON, Indices, Matrix, Vector, places_of
from bigkrr.kernels.compiled.compiling import compiled

LEAF_POINTS = {1: 96, 2: 160, 3: 640}  # At most, by dimension. They balance the near sums against the far.
APART = (
    1 + 1e-9
)  # Sides of a box. From there its nodes stand for its points, however the distance is rounded.


class Boxes(NamedTuple):
    """A tree's boxes, from the root down, level by level. A box's children are consecutive."""

    levels: Indices
    centres: Matrix  # (n_boxes, d)
    children: Matrix  # (n_boxes, 2): the first, and the one after the last.
    leaves: Indices  # Its number among the leaves, which are in the order of the points; or −1.
    counts: Indices  # Of its points.


@dataclass(frozen=True)
class Tree:
    """Points in an adaptive tree of cubes."""

    boxes: Boxes
    points: Matrix  # (d, n_points), leaf by leaf. A crowd of coincident rows is one point.
    leaf_ends: Indices  # (n_leaves + 1,)
    slots: Indices  # For each row, its point.

    @classmethod
    def of(cls, points: Matrix, resolution: float, level: int) -> "Tree":
        """Takes over `points`, which are (n, d) and lie in a root of this level. Within `resolution`, they coincide."""
        n, d = points.shape
        order: Indices = np.arange(n, dtype=np.int32 if n < 2**31 else np.int64)
        corners = (np.arange(2**d)[:, None] >> np.arange(d) & 1) - 0.5
        starts = np.zeros(1, np.intp)
        counts = np.array([n])
        centres = np.zeros((1, d))
        is_only_child = np.ones(1, bool)
        scratch = np.empty_like(points), np.empty_like(order), np.empty(n, np.uint8)
        found, crowds = [], list[tuple[int, int]]()
        while len(starts):
            is_split = counts > LEAF_POINTS[d]
            suspects = np.flatnonzero(is_split & is_only_child)
            crowd = suspects[_extents(points, starts[suspects], counts[suspects]) <= resolution]
            crowds += zip(starts[crowd].tolist(), counts[crowd].tolist(), strict=True)
            is_split[crowd] = False
            is_split &= 2.0**level > 16 * EPSILON * np.abs(centres).max(
                axis=1
            )  # Or centres would be rounded.
            parts = np.zeros((len(starts), 2**d), np.intp)
            _split(points, order, starts, counts * is_split, centres, parts, *scratch)
            parents, corner = np.nonzero(parts)
            n_children = np.count_nonzero(parts, axis=1)
            found.append((np.full(len(starts), level), centres, starts, counts, n_children))
            starts = (starts[:, None] + parts.cumsum(axis=1) - parts)[parents, corner]
            counts, is_only_child, level = parts[parents, corner], n_children[parents] == 1, level - 1
            centres = centres[parents] + corners[corner] * 2.0**level
        del scratch
        levels, centres, starts, counts, n_children = map(np.concatenate, zip(*found, strict=True))
        is_kept = np.ones(n, bool)
        for start, count in crowds:
            is_kept[start + 1 : start + count] = False
        numbers = np.cumsum(is_kept, dtype=order.dtype) - 1
        slots = np.empty_like(order)
        slots[order] = numbers
        spans = np.column_stack([numbers[starts], numbers[starts + counts - 1] + 1]).astype(np.intp)
        leaf_ends = np.append(0, np.sort(spans[n_children == 0, 1]))
        ends = 1 + n_children.cumsum()
        boxes = Boxes(
            levels,
            centres,
            np.column_stack([ends - n_children, ends]),
            np.where(n_children == 0, np.searchsorted(leaf_ends, spans[:, 0]), -1),
            np.diff(spans)[:, 0],
        )
        return cls(boxes, np.ascontiguousarray((points[is_kept] if crowds else points).T), leaf_ends, slots)

    @property
    def n_leaves(self) -> int:
        return len(self.leaf_ends) - 1

    @property
    def crowds(self) -> Indices:
        """The most points in a box, for each level from the root down."""
        levels = self.boxes.levels
        return np.maximum.reduceat(self.boxes.counts, np.flatnonzero(np.diff(levels, prepend=levels[0] + 1)))

    def extreme_rows(self) -> tuple[Indices, Indices]:
        """Rows of the smallest and the largest leaves, in the tightest cluster and the most alone; and their levels."""
        boxes = np.flatnonzero(self.boxes.leaves >= 0)
        boxes = np.union1d(boxes[:4], boxes[-4:])
        firsts = self.leaf_ends[self.boxes.leaves[boxes]]
        return np.array([(self.slots == first).argmax() for first in firsts]), self.boxes.levels[boxes]

    def pruned(self, bounds: Matrix, top: int, reach: float) -> tuple["Tree", Indices]:
        """The locally essential tree for targets within these bounds; and the numbers here of its leaves and boxes.

        A box that lies apart, and has nodes as those up to the level `top` do, loses its children and its points.
        One that lies out of `reach` also counts as empty. In the numbers, the boxes follow the leaves.
        """
        levels, centres, children, leaves, counts = self.boxes
        sides, n_children = 2.0**levels, children[:, 1] - children[:, 0]
        gaps = np.maximum(bounds[0] - centres, centres - bounds[1]).max(axis=1) - sides / 2
        is_open = (gaps <= reach) & ((gaps <= APART * sides) | (levels > top))
        kept = np.flatnonzero(np.append(True, np.repeat(is_open, n_children)))
        n_children, has_points = (n_children * is_open)[kept], (is_open & (leaves >= 0))[kept]
        ends, own = 1 + n_children.cumsum(), leaves[kept[has_points]]
        boxes = Boxes(
            levels[kept],
            centres[kept],
            np.column_stack([ends - n_children, ends]),
            np.where(has_points, has_points.cumsum() - 1, -1),
            (counts * (gaps <= reach))[kept],
        )
        points = self.points.take(places_of(own, self.leaf_ends), axis=1)
        leaf_ends = np.append(0, np.diff(self.leaf_ends)[own].cumsum())
        return Tree(boxes, points, leaf_ends, self.slots[:0]), np.append(own, self.n_leaves + kept)


@compiled
def _extents(points: Matrix, starts: Indices, counts: Indices) -> Vector:
    extents = np.zeros(len(starts))
    for box in range(len(starts)):
        for row in range(starts[box], starts[box] + counts[box]):
            for axis in range(points.shape[1]):
                extents[box] = max(extents[box], abs(points[row, axis] - points[starts[box], axis]))
    return extents


@compiled
def _split(
    points: Matrix,
    order: Indices,
    starts: Indices,
    counts: Indices,
    centres: Matrix,
    parts: Matrix,
    moved: Matrix,
    moved_order: Indices,
    corners: Indices,
) -> None:
    """Sort each box's points by corner, and count those in `parts`."""
    d, places = points.shape[1], np.empty(parts.shape[1], np.intp)
    for box in range(len(starts)):
        start, stop = starts[box], starts[box] + counts[box]
        for row in range(start, stop):
            corner = 0
            for axis in range(d):
                corner |= (points[row, axis] >= centres[box, axis]) << axis
            corners[row] = corner
            parts[box, corner] += 1
        if parts[box, corners[start]] == counts[box] if counts[box] else True:
            continue
        place = start
        for corner in range(len(places)):
            places[corner] = place
            place += parts[box, corner]
        for row in range(start, stop):
            place = places[corners[row]]
            places[corners[row]] = place + 1
            moved_order[place] = order[row]
            for axis in range(d):
                moved[place, axis] = points[row, axis]
        for row in range(start, stop):
            order[row] = moved_order[row]
            for axis in range(d):
                points[row, axis] = moved[row, axis]
