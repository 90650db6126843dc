"""The interaction lists: which boxes act on which, for one block of rows.

The block has a tree of its own points, and what it needs of each other block's tree. A *group* is a leaf's points, or
a box's nodes. Within a tree or a piece, the groups of points are numbered first.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bigkrr.arrays import Indices, Matrix
from bigkrr.kernels.compiled.compiling import compiled
from bigkrr.operators.tree.boxes import Boxes, Tree

NEAR = -1  # In place of the code of a far pair.
SIDE = 7  # Far pairs lie up to three boxes apart along each axis.
FEW_POINTS = {1: 12, 2: 24, 3: 120}  # A leaf with no more is cheaper than its nodes would be.


class BoxLevel(NamedTuple):
    """Boxes of one level, and the groups that each stands for."""

    level: int
    parents: Indices
    ends: Indices
    members: Indices


class Piece(NamedTuple):
    """All the geometry that the sums at a block's rows take. It does not depend on their accuracy."""

    points: Matrix  # (d, n_points)
    leaf_ends: Indices
    centres: Matrix  # For each group of nodes.
    levels: Indices
    near: Matrix  # (target group, source group, whether the two act on each other), by target.
    far: list[tuple[int, Matrix]]  # By level: the same with a code for their offset, by that code.
    box_levels: list[BoxLevel]  # Of the block's own tree, from the top down.
    slots: Indices  # For each row, its point.
    taken: Indices  # The groups of the other trees, tree by tree.

    @classmethod
    def of(cls, own: Tree, others: Sequence[Tree], top: int, reach: float, is_source: bool) -> "Piece":
        """The piece for sums at the points of `own`, over those of the `others`, and its own if it `is_source`.

        `top` is the highest level that has nodes.
        """
        trees = [own, *others]
        first_leaves = np.cumsum([0, *(tree.n_leaves for tree in trees)])
        first_boxes = np.cumsum([0, *(len(tree.boxes.levels) for tree in trees)])
        parts = map(_renumbered, (tree.boxes for tree in trees), first_leaves, first_boxes)
        boxes, n_leaves = Boxes(*map(np.concatenate, zip(*parts, strict=True))), int(first_leaves[-1])
        roots, d = first_boxes[int(not is_source) : -1], len(own.points)
        arguments = *boxes, roots, first_boxes[1], n_leaves, top, reach, FEW_POINTS[d]
        pairs = np.empty((6**d * own.n_leaves + 64, 4), np.int32)
        while (count := _traverse(*arguments, pairs)) > len(pairs):
            pairs = np.empty((count, 4), np.int32)
        is_near = pairs[:count, 3] == NEAR
        near, far = pairs[:count][is_near, :3], pairs[:count][~is_near]
        far = far[np.argsort((2 * far[:, 3] + far[:, 2]).astype(np.int16), kind="stable")]
        levels = boxes.levels[far[:, 0] - n_leaves]
        taken = [
            np.arange(*firsts[index : index + 2])
            for index in range(1, len(trees))
            for firsts in (first_leaves, n_leaves + first_boxes)
        ]
        return cls(
            np.hstack([tree.points for tree in trees]),
            np.cumsum(np.concatenate([[0], *(np.diff(tree.leaf_ends) for tree in trees)])),
            boxes.centres,
            boxes.levels,
            np.ascontiguousarray(near[np.argsort(near[:, 0], kind="stable")]),
            [(int(level), far[levels == level]) for level in np.unique(levels)],
            box_levels(own.boxes, n_leaves, top),
            own.slots,
            np.concatenate([np.zeros(0, np.intp), *taken]),
        )


def box_levels(boxes: Boxes, n_leaves: int, top: int) -> list[BoxLevel]:
    """The boxes that have nodes, level by level. Their groups follow those of so many leaves."""
    found, used = [], np.flatnonzero(boxes.levels <= top)
    for parents in np.split(used, np.flatnonzero(np.diff(boxes.levels[used])) + 1) if len(used) else ():
        start, stop = boxes.children[parents].T
        sizes = np.maximum(stop - start, 1)
        ends, firsts = (
            np.append(0, sizes.cumsum()),
            np.where(start == stop, boxes.leaves[parents], n_leaves + start),
        )
        members = np.arange(ends[-1]) + np.repeat(firsts - ends[:-1], sizes)
        found.append(BoxLevel(int(boxes.levels[parents[0]]), n_leaves + parents, ends, members))
    return found


def _renumbered(boxes: Boxes, first_leaf: int, first_box: int) -> Boxes:
    leaves = np.where(boxes.leaves < 0, -1, boxes.leaves + first_leaf)
    return boxes._replace(children=boxes.children + first_box, leaves=leaves)


@compiled
def _traverse(
    levels: Indices,
    centres: Matrix,
    children: Matrix,
    leaves: Indices,
    counts: Indices,
    roots: Indices,
    n_own: int,
    n_leaves: int,
    top: int,
    reach: float,
    few: int,
    pairs: Matrix,
) -> int:
    """Walk the first tree and each source at once, splitting the larger box until two are apart. Counts the pairs.

    The rules are symmetric, so of two boxes of the first tree, which has `n_own`, one direction stands for both.
    A pruned box is apart from every target that is no larger, so it never meets a smaller one.
    """
    d, count, waiting = centres.shape[1], 0, [(0, root) for root in roots]
    while waiting:
        target, source = waiting.pop()
        if not counts[source]:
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
        is_target_leaf, is_source_leaf = leaves[target] >= 0, leaves[source] >= 0
        is_pruned = not is_source_leaf and children[source, 0] == children[source, 1]
        splits_target = not is_target_leaf and (target_side >= source_side or is_source_leaf)
        splits_source = not (is_source_leaf or is_pruned) and (source_side >= target_side or is_target_leaf)
        is_target_larger, is_source_larger = target_side > source_side, source_side > target_side
        is_apart = gap >= side and min(levels[target], levels[source]) <= top
        is_apart &= not (
            (is_target_larger and not is_target_leaf) or (is_source_larger and not is_source_leaf)
        )
        is_apart |= is_pruned and is_target_leaf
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
        row = leaves[target] if target_by_points else n_leaves + target
        column = leaves[source] if source_by_points else n_leaves + source
        is_far = not (target_by_points or source_by_points) and gap <= 2 * side
        is_mutual = target != source and source < n_own
        if is_mutual and (code < SIDE**d // 2 if is_far else column < row):
            continue
        if count < len(pairs):
            pairs[count, 0], pairs[count, 1], pairs[count, 2] = row, column, is_mutual
            pairs[count, 3] = code if is_far else NEAR
        count += 1
    return count
