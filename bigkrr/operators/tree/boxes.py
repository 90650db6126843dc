"""Points sorted into a tree of cubes, each split in halves until it holds few.

A box of level L has the side 2^L. All but the root lie on one grid, so the boxes of two trees can meet.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bigkrr.arrays import EPSILON, Indices, Matrix, Vector
from bigkrr.kernels.compiled.compiling import compiled

LEAF_POINTS = {1: 96, 2: 160, 3: 640}  # At most, by dimension. They balance the near sums against the far.
FARTHEST = 2.0**1000  # The root's side must be finite.


class Boxes(NamedTuple):
    """A tree's boxes, from the root down, level by level. A box's children are consecutive, and so are its leaves."""

    levels: Indices
    centres: Matrix  # (n_boxes, d)
    children: Matrix  # (n_boxes, 2): the first, and the one after the last.
    leaves: Matrix  # The same, in the order of the points.
    counts: Indices


@dataclass(frozen=True)
class Tree:
    """Points in an adaptive tree of cubes."""

    boxes: Boxes
    points: Matrix  # (d, n_points), leaf by leaf. A crowd of coincident rows is one point.
    leaf_ends: Indices  # (n_leaves + 1,)
    slots: Indices  # For each row, its point.

    @classmethod
    def of(cls, points: Matrix, resolution: float, least_root: int) -> "Tree":
        """Takes over `points`, which are (n, d) and lie about 0. Closer than `resolution`, they coincide."""
        n, d = np.clip(points, -FARTHEST, FARTHEST, out=points).shape
        order: Indices = np.arange(n, dtype=np.int32 if n < 2**31 else np.int64)
        level = max(math.frexp(max(points.max(), -points.min(), resolution))[1] + 1, least_root)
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
            np.searchsorted(leaf_ends, spans),
            np.diff(spans)[:, 0],
        )
        return cls(boxes, np.ascontiguousarray((points[is_kept] if crowds else points).T), leaf_ends, slots)

    @property
    def n_leaves(self) -> int:
        return len(self.leaf_ends) - 1

    @property
    def order(self) -> Indices:
        """The rows along a curve that fills space."""
        if self.points.shape[1] < len(self.slots):
            return np.argsort(self.slots, kind="stable")
        order = np.empty(len(self.slots), np.intp)
        order[self.slots] = np.arange(len(order))
        return order

    def extreme_rows(self) -> Indices:
        """A row from each of the smallest and the largest leaves: in the tightest cluster, and the most alone."""
        boxes = self.boxes
        leaves = boxes.leaves[boxes.children[:, 0] == boxes.children[:, 1], 0]
        firsts = self.leaf_ends[np.concatenate([leaves[:4], leaves[-4:]])]
        rows = np.flatnonzero(np.isin(self.slots, firsts, kind="table"))
        return rows[np.unique(self.slots[rows], return_index=True)[1]]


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
