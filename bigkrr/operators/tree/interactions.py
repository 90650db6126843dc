"""The interaction lists: which boxes act on which, for one block of rows.

A *group* is a leaf's points, or a box's nodes. Within a tree or a piece, the groups of points are numbered first.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, places_of
from bigkrr.kernels.compiled.compiling import compiled
from bigkrr.operators.tree.boxes import Boxes, Tree

NEAR = -1  # In place of the code of a far pair.
SIDE = 7  # Far pairs lie up to three boxes apart along each axis.
CODES = SIDE**3
FEW_POINTS = {1: 12, 2: 24, 3: 120}  # A leaf with no more is cheaper than its nodes would be.


class BoxLevel(NamedTuple):
    """Boxes of one level, and the groups that each stands for."""

    level: int
    parents: Indices
    ends: Indices
    members: Indices

    def renumbered(self, numbers: Indices) -> "BoxLevel":
        return BoxLevel(self.level, numbers[self.parents], self.ends, numbers[self.members])


class Piece(NamedTuple):
    """All the geometry that the sums at a block's rows take. It does not depend on their accuracy."""

    points: Matrix  # (d, n_points)
    leaf_ends: Indices
    centres: Matrix  # For each group of nodes.
    levels: Indices
    near: Matrix  # (target group, source group, whether the two act on each other), by target.
    far: list[tuple[int, Matrix]]  # By level: the same with a code for their offset, by that code.
    box_levels: list[BoxLevel]  # From the top down.
    slots: Indices  # For each row, its point.
    given: Indices  # The groups whose charges it has a part of, and other pieces need.
    taken: Indices  # The groups whose charges it needs from outside.

    def __sizeof__(self) -> int:
        return sum(one.nbytes for one in (self.points, self.near, self.slots, *(p for _, p in self.far)))


@dataclass(frozen=True)
class InteractionLists:
    """Sources and targets as one table of boxes, from which each piece's near and far pairs are found."""

    sources: Tree
    targets: Tree
    boxes: Boxes
    top: int  # The highest level that has nodes.

    @classmethod
    def of(cls, sources: Tree, targets: Tree, top: int) -> "InteractionLists":
        own, other = sources.boxes, targets.boxes
        if targets is sources:
            return cls(sources, targets, own, top)
        other = other._replace(
            children=other.children + len(own.levels), leaves=other.leaves + sources.n_leaves
        )
        return cls(sources, targets, Boxes(*map(np.concatenate, zip(own, other, strict=True))), top)

    @property
    def n_leaves(self) -> int:
        return int(self.boxes.leaves[self._root, 1])

    def box_levels(self, is_used: Vector) -> list[BoxLevel]:
        """These boxes, which include their ancestors, level by level."""
        boxes, box_levels = self.boxes, []
        used = np.flatnonzero(is_used & (boxes.levels <= self.top))
        for parents in np.split(used, np.flatnonzero(np.diff(boxes.levels[used])) + 1) if len(used) else ():
            start, stop = boxes.children[parents].T
            is_leaf, sizes = start == stop, np.maximum(stop - start, 1)
            owners = np.repeat(np.arange(len(parents)), sizes)
            children = np.arange(len(owners)) + (start - sizes.cumsum() + sizes)[owners]
            is_kept = is_leaf[owners] | is_used[np.minimum(children, len(is_used) - 1)]
            members = np.where(is_leaf[owners], boxes.leaves[parents, 0][owners], self.n_leaves + children)
            ends = np.searchsorted(owners[is_kept], np.arange(len(parents) + 1))
            box_levels.append(
                BoxLevel(int(boxes.levels[parents[0]]), self.n_leaves + parents, ends, members[is_kept])
            )
        return box_levels

    def piece(self, rows: Indices, reach: float) -> tuple[Piece, Indices]:
        """The piece for these rows of the targets; and the sources' number of each of its groups, or −1.

        It has all the points in their leaves. It gives the groups above those, and takes all the sources' groups.
        """
        boxes, n_leaves, n_sources = self.boxes, self.n_leaves, self.sources.n_leaves
        skipped, points = n_leaves - self.targets.n_leaves, self.targets.slots[rows]
        own, is_used = self._leaves_of_points[points], np.zeros(n_leaves + len(boxes.levels), bool)
        is_used[skipped:][own] = True
        before = np.append(0, is_used[:n_leaves].cumsum())
        wanted = before[boxes.leaves[:, 1]] - before[boxes.leaves[:, 0]]
        pairs, box_levels = self._pairs(wanted, reach), self.box_levels(wanted > 0)
        for box_level in box_levels:
            is_used[box_level.parents] = True
        given = np.flatnonzero(is_used)
        is_used[pairs[:, :2]] = True
        numbers, groups = np.cumsum(is_used) - 1, np.flatnonzero(is_used)
        leaves, with_nodes = groups[groups < n_leaves], groups[groups >= n_leaves] - n_leaves
        parts = [
            _points(self.sources, leaves[leaves < n_sources]),
            _points(self.targets, leaves[leaves >= n_sources] - n_sources),
        ]
        leaf_ends = np.cumsum(np.concatenate([[0], *(counts for _, counts in parts)]))
        levels = boxes.levels[np.maximum(pairs[:, 0] - n_leaves, 0)]
        pairs[:, :2] = numbers[pairs[:, :2]]
        near = pairs[pairs[:, 3] == NEAR, :3]
        far = [(one.level, pairs[(pairs[:, 3] != NEAR) & (levels == one.level)]) for one in box_levels]
        is_source = np.concatenate([leaves < n_sources, with_nodes < len(self.sources.boxes.levels)])
        shifts = leaf_ends[numbers[skipped:n_leaves]] - self.targets.leaf_ends[:-1]
        piece = Piece(
            np.hstack([points for points, _ in parts]),
            leaf_ends,
            boxes.centres[with_nodes],
            boxes.levels[with_nodes],
            np.ascontiguousarray(near[np.argsort(near[:, 0], kind="stable")]),
            [
                (level, each[np.argsort((2 * each[:, 3] + each[:, 2]).astype(np.int16), kind="stable")])
                for level, each in far
                if len(each)
            ],
            [box_level.renumbered(numbers) for box_level in box_levels],
            (points + shifts[own]).astype(np.int32),
            numbers[given],
            np.flatnonzero(is_source),
        )
        return piece, np.where(is_source, np.concatenate([leaves, n_sources + with_nodes]), -1)

    @property
    def _root(self) -> int:
        """The number of the targets' root box."""
        return len(self.boxes.levels) - len(self.targets.boxes.levels)

    @cached_property
    def _leaves_of_points(self) -> Indices:
        return np.repeat(np.arange(self.targets.n_leaves, dtype=np.int32), np.diff(self.targets.leaf_ends))

    def _pairs(self, wanted: Indices, reach: float) -> Matrix:
        """The pairs that act on some leaves, of which each box has `wanted`."""
        d, count = self.boxes.centres.shape[1], 0
        arguments = *self.boxes, self._root, self.n_leaves, wanted, self.top, reach, FEW_POINTS[d]
        pairs = np.empty((6**d * wanted[self._root] + 64, 4), np.int32)
        while (count := _traverse(*arguments, pairs)) > len(pairs):
            pairs = np.empty((count, 4), np.int32)
        return pairs[:count]


def _points(tree: Tree, leaves: Indices) -> tuple[Matrix, Indices]:
    return tree.points.take(places_of(leaves, tree.leaf_ends), axis=1), np.diff(tree.leaf_ends)[leaves]


@compiled
def _traverse(
    levels: Indices,
    centres: Matrix,
    children: Matrix,
    leaves: Matrix,
    counts: Indices,
    root: int,
    n_leaves: int,
    wanted: Indices,
    top: int,
    reach: float,
    few: int,
    pairs: Matrix,
) -> int:
    """Walk both trees at once, splitting the larger box until two are apart. Returns how many pairs there are.

    The rules are symmetric, so of two boxes that are both wholly in the piece, one direction stands for both.
    """
    d, count, waiting = centres.shape[1], 0, [(root, 0)]
    while waiting:
        target, source = waiting.pop()
        if not wanted[target]:
            continue
        target_side, source_side = 2.0 ** float(levels[target]), 2.0 ** float(levels[source])
        side, gap, squares, code = min(target_side, source_side), 0.0, 0.0, 0
        for axis in range(d):
            offset = centres[source, axis] - centres[target, axis]
            apart = max(abs(offset) - (target_side + source_side) / 2, 0.0)
            gap, squares = max(gap, apart), squares + apart * apart
            code = code * SIDE + int(min(max(offset / side, -3.0), 3.0)) + 3
        if squares > reach * reach:
            continue
        is_target_leaf = children[target, 0] == children[target, 1]
        is_source_leaf = children[source, 0] == children[source, 1]
        splits_target = not is_target_leaf and (target_side >= source_side or is_source_leaf)
        splits_source = not is_source_leaf and (source_side >= target_side or is_target_leaf)
        is_target_larger, is_source_larger = target_side > source_side, source_side > target_side
        is_apart = gap >= side and min(levels[target], levels[source]) <= top
        is_apart &= not (
            (is_target_larger and not is_target_leaf) or (is_source_larger and not is_source_leaf)
        )
        if not is_apart and (splits_target or splits_source):
            for one in (
                range(children[target, 0], children[target, 1])
                if splits_target
                else range(target, target + 1)
            ):
                for other in (
                    range(children[source, 0], children[source, 1])
                    if splits_source
                    else range(source, source + 1)
                ):
                    waiting.append((one, other))
            continue
        is_few = is_target_leaf and is_source_leaf and counts[target] * counts[source] <= few * few
        by_points = not is_apart or is_few
        target_by_points = (
            by_points
            or is_target_larger
            or (is_source_larger and is_target_leaf and counts[target] <= 2 * few)
        )
        source_by_points = (
            by_points
            or is_source_larger
            or (is_target_larger and is_source_leaf and counts[source] <= 2 * few)
        )
        row = leaves[target, 0] if target_by_points else n_leaves + target
        column = leaves[source, 0] if source_by_points else n_leaves + source
        is_far = not (target_by_points or source_by_points) and gap <= 2 * side
        is_mutual = target != source and wanted[target] == leaves[target, 1] - leaves[target, 0]
        is_mutual &= wanted[source] == leaves[source, 1] - leaves[source, 0]
        if is_mutual and (code < SIDE**d // 2 if is_far else column < row):
            continue
        if count < len(pairs):
            pairs[count, 0], pairs[count, 1], pairs[count, 2] = row, column, is_mutual
            pairs[count, 3] = code if is_far else NEAR
        count += 1
    return count
