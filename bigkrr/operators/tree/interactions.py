"""The interaction lists: which boxes act on which, for one piece of the work.

A *group* is a leaf's points, or a box's nodes. Within a tree or a piece, the groups of points are numbered first.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bigkrr.arrays import Indices, Matrix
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
    """All the geometry that the sums at some leaves take. It does not depend on their accuracy."""

    points: Matrix  # (d, n_points)
    leaf_ends: Indices
    centres: Matrix  # For each group of nodes.
    levels: Indices
    near: Matrix  # (target group, source group, whether the two act on each other), by target.
    far: list[tuple[int, Matrix]]  # By level: the same with a code for their offset, by that code.
    box_levels: list[BoxLevel]  # From the top down.
    own: slice  # The points whose sums are wanted.

    def __sizeof__(self) -> int:
        return self.points.nbytes + self.near.nbytes + sum(pairs.nbytes for _, pairs in self.far)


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

    def box_levels(self, first: int, last: int) -> list[BoxLevel]:
        """The boxes above these leaves, level by level."""
        boxes, box_levels = self.boxes, []
        is_used = (boxes.leaves[:, 0] < last) & (boxes.leaves[:, 1] > first)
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

    def piece(self, first: int, last: int, reach: float) -> tuple[Piece, Indices]:
        """The piece for these leaves of the targets; and the sources' number of each of its groups, or −1."""
        boxes, n_leaves, n_sources = self.boxes, self.n_leaves, self.sources.n_leaves
        skipped = n_leaves - self.targets.n_leaves
        pairs, box_levels = (
            self._pairs(first + skipped, last + skipped, reach),
            self.box_levels(first + skipped, last + skipped),
        )
        is_used = np.zeros(n_leaves + len(boxes.levels), bool)
        is_used[first + skipped : last + skipped] = True
        for groups in (pairs[:, 0], pairs[:, 1], *(box_level.parents for box_level in box_levels)):
            is_used[groups] = True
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
            slice(int(leaf_ends[numbers[first + skipped]]), int(leaf_ends[numbers[last + skipped - 1] + 1])),
        )
        is_source = np.concatenate([leaves < n_sources, with_nodes < len(self.sources.boxes.levels)])
        return piece, np.where(is_source, np.concatenate([leaves, n_sources + with_nodes]), -1)

    @property
    def _root(self) -> int:
        """The number of the targets' root box."""
        return len(self.boxes.levels) - len(self.targets.boxes.levels)

    def _pairs(self, first: int, last: int, reach: float) -> Matrix:
        d, count = self.boxes.centres.shape[1], 0
        arguments = *self.boxes, self._root, self.n_leaves, first, last, self.top, reach, FEW_POINTS[d]
        pairs = np.empty((6**d * (last - first) + 64, 4), np.int32)
        while (count := _traverse(*arguments, pairs)) > len(pairs):
            pairs = np.empty((count, 4), np.int32)
        return pairs[:count]


def _points(tree: Tree, leaves: Indices) -> tuple[Matrix, Indices]:
    counts = np.diff(tree.leaf_ends)[leaves]
    points = np.empty((len(tree.points), counts.sum()))
    gather(tree.points, tree.leaf_ends, leaves, np.append(0, counts.cumsum()), points)
    return points, counts


@compiled
def gather(values: Matrix, ends: Indices, groups: Indices, new_ends: Indices, out: Matrix) -> None:
    """Copy these groups' columns side by side. A negative group is left as it is."""
    for row in range(len(values)):
        for index, group in enumerate(groups):
            if group >= 0:
                source, target = values[row, ends[group] : ends[group + 1]], out[row, new_ends[index] :]
                for column in range(len(source)):
                    target[column] = source[column]


@compiled
def _traverse(
    levels: Indices,
    centres: Matrix,
    children: Matrix,
    leaves: Matrix,
    counts: Indices,
    root: int,
    n_leaves: int,
    first: int,
    last: int,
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
        if leaves[target, 0] >= last or leaves[target, 1] <= first:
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
        is_target_leaf, is_source_leaf = (
            children[target, 0] == children[target, 1],
            children[source, 0] == children[source, 1],
        )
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
        is_mutual = target != source and min(leaves[target, 0], leaves[source, 0]) >= first
        is_mutual &= max(leaves[target, 1], leaves[source, 1]) <= last
        if is_mutual and (code < SIDE**d // 2 if is_far else column < row):
            continue
        if count < len(pairs):
            pairs[count, 0], pairs[count, 1], pairs[count, 2] = row, column, is_mutual
            pairs[count, 3] = code if is_far else NEAR
        count += 1
    return count
