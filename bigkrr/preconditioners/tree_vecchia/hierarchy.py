"""The orthogonal change of basis under the factor: rows merge in pairs, up a binary tree.

With m merges, nodes 0 to m − 1 are the merges, each before its children, and the leaves follow. A node stands for
strength · f(position) + unit noise. A merge rotates its two children into a parent and a detail. Where noise
dominates, the parent is their weighted mean, and so has less of it. Elsewhere it is just one of the two.

A *supernode* is a small subtree whose shortest merges happen together, and share one regression. Supernodes are
numbered in the order in which they merge, from fine to coarse. A *branch* is what one block of rows needs of the tree.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bigkrr.arrays import Indices, Matrix, Vector
from bigkrr.kernels.compiled.compiling import compiled
from bigkrr.kernels.geometry import Term
from bigkrr.preconditioners.tree_vecchia.sizing import SHAPES
from bigkrr.rows.blocks import Partition
from bigkrr.runtime.block_vectors import Borders

HALO_REACH = 2.0  # A branch sees into a node that is nearer than this many of the node's diagonals.
MERGED_SHARE = 0.5


Nodes = NDArray[np.int32]

MEAN_ERROR = 0.1  # The variance, in units of the noise, that placing a mean at its centroid may get wrong.
STRONGER = 2.0  # A child this much stronger is kept, though the other is more central.
OCTAVES = 300  # Of squared distance, on either side of 1.


def mean_errors(terms: Sequence[Term]) -> Vector:
    """By octave of ‖a − b‖², the variance of the mean of f(a) and f(b), less f half way."""
    squares = 2.0 ** np.arange(-OCTAVES, OCTAVES + 1)
    at_zero, half_way, across = (
        sum(term.of_squares(squares * share * max(term.stretch) ** 2) for term in terms)
        for share in (0, 0.25, 1)
    )
    return np.maximum(1.5 * at_zero + 0.5 * across - 2 * half_way, 0) / MEAN_ERROR


@compiled
def merge(children: Nodes, states: Matrix, errors: Vector) -> Matrix:
    """Fill in the merges' states, which are a position and then a strength. Return each one's cosine and sine."""
    rotations = np.empty((len(children), 2), np.float32)
    last = states.shape[1] - 1
    for node in range(len(children) - 1, -1, -1):
        left, right = children[node, 0], children[node, 1]
        first, second = states[left, last], states[right, last]
        square = 2.0**-OCTAVES
        for axis in range(last):
            square += (states[left, axis] - states[right, axis]) ** 2
        total = first * first + second * second
        error = errors[min(math.frexp(square)[1], OCTAVES) + OCTAVES]
        if total > 0 and error * 4 * (first * second) ** 2 <= total:
            strength = math.sqrt(total)
            cosine, sine = first / strength, second / strength
        elif second > STRONGER * first:
            strength, cosine, sine = second, 0.0, 1.0
        else:
            strength, cosine, sine = first, 1.0, 0.0
        for axis in range(last):
            states[node, axis] = states[left, axis] + sine * sine * (states[right, axis] - states[left, axis])
        states[node, last], rotations[node, 0], rotations[node, 1] = strength, cosine, sine
    return rotations


@compiled
def climb(children: Nodes, rotations: Matrix, values: Matrix) -> None:
    """Fill in the merges' values from the leaves', for each row of `values`."""
    for column in range(len(values)):
        for node in range(len(children) - 1, -1, -1):
            values[column, node] = (
                rotations[node, 0] * values[column, children[node, 0]]
                + rotations[node, 1] * values[column, children[node, 1]]
            )


@compiled
def descend(children: Nodes, rotations: Matrix, values: Matrix) -> None:
    """The transpose of `climb`: add the merges' values into the leaves'."""
    for column in range(len(values)):
        for node in range(len(children)):
            value = values[column, node]
            values[column, children[node, 0]] += rotations[node, 0] * value
            values[column, children[node, 1]] += rotations[node, 1] * value


class Branch(NamedTuple):
    """The whole tree, pruned to a block's rows and what its supernodes need."""

    children: Nodes  # (n_merges, 2)
    times: Nodes  # The supernode of each merge.
    supernodes: Nodes  # (n_supernodes, 2): its number, and its top node.
    leaves: Nodes  # Their nodes in the whole tree: the block's own rows, and ever larger cells around them.


class BranchNodes(NamedTuple):
    """The nodes of a branch at which values come and go."""

    own: Nodes  # For each of the block's rows, its leaf.
    given: Nodes  # Those that hold some of its rows, and are leaves of other branches.
    taken: Nodes  # The leaves that hold other blocks' rows.

    def __sizeof__(self) -> int:
        return sum(nodes.nbytes for nodes in self)


class Hierarchy:
    """Which rows merge and when, and a branch for each block. `order` lists the rows, and the blocks cut that."""

    def __init__(self, points: Matrix, terms: Sequence[Term], blocks: Partition) -> None:
        # Near is measured as the kernel does, where it falls fastest.
        falls = np.sqrt(sum(term.factor * term.scale * np.square(term.stretch) for term in terms))
        self.stretch = np.maximum(falls / falls.max(), 1e-9) if falls.any() else np.ones(len(falls))
        n_merges, stretched = len(points) - 1, np.multiply(points, self.stretch, order="C")
        self.blocks = blocks
        self.order: Indices = np.arange(len(points), dtype=np.int32)
        self.children = np.empty((n_merges, 2), np.int32)
        boxes, sizes = np.empty((n_merges, 2, points.shape[1])), np.empty(n_merges)
        firsts, counts = np.empty((2, n_merges), np.int32)
        _split(stretched, self.order, self.children, boxes, sizes, firsts, counts)
        _put_central_first(stretched, self.children, boxes)
        del stretched
        times, tops = _schedule(self.children, sizes, SHAPES[points.shape[1]][1], MERGED_SHARE)

        owners = blocks.locate(firsts[tops])[0]
        by_owner = np.argsort(owners, kind="stable").astype(np.int32)
        ends = np.cumsum(np.bincount(owners, minlength=len(blocks)))
        self.branches, merged = list[Branch](), []
        for rows, own in zip(blocks, np.split(by_owner, ends), strict=False):
            # A supernode that reaches into the next block sees around its top, and the rest around their subtrees.
            across = own[firsts[tops[own]] + counts[tops[own]] > rows.stop]
            centres = [(root, own[0]) for root in _subtrees(self.children, firsts, counts, rows)]
            centres += zip(tops[across], across, strict=True)
            tree = self.children, boxes, sizes, times, firsts, counts
            children, merges, leaves = _prune(
                *tree, rows.start, rows.stop, np.array(centres, np.int32).reshape(-1, 2)
            )
            supernodes = np.column_stack([own, np.searchsorted(merges, tops[own])]).astype(np.int32)
            self.branches.append(Branch(children, times[merges], supernodes, leaves))
            merged.append(merges)
        self.nodes, self.borders = _connect(self.branches, merged, blocks, firsts, counts)


def _subtrees(children: Nodes, firsts: Nodes, counts: Nodes, rows: slice) -> list[int]:
    """The merges at the top of the largest subtrees within these rows."""
    found, waiting = [], [0]
    while waiting:
        if (node := waiting.pop()) < len(children):
            first, end = firsts[node], firsts[node] + counts[node]
            if rows.start <= first and end <= rows.stop:
                found.append(node)
            elif first < rows.stop and end > rows.start:
                waiting += children[node].tolist()
    return found


def _connect(
    branches: list[Branch], merged: list[Nodes], blocks: Partition, firsts: Nodes, counts: Nodes
) -> tuple[list[BranchNodes], Borders]:
    """Each branch's nodes, and their borders: a node's value is the sum of what each block's rows give it."""
    n_merges, is_shared = len(firsts), np.zeros(2 * len(firsts) + 1, bool)

    def are_own(leaves: Nodes, rows: slice) -> Vector:
        return (leaves >= n_merges + rows.start) & (leaves < n_merges + rows.stop)

    for branch, rows in zip(branches, blocks, strict=True):
        is_shared[branch.leaves[~are_own(branch.leaves, rows)]] = True
    shared, nodes, given, taken = np.flatnonzero(is_shared), [], [], []
    for (*_, leaves), merges, rows in zip(branches, merged, blocks, strict=True):
        is_own, whole = are_own(leaves, rows), np.concatenate([merges, leaves])
        own = np.empty(rows.stop - rows.start, np.int32)
        own[leaves[is_own] - (n_merges + rows.start)] = len(merges) + np.flatnonzero(is_own)
        has_own = (firsts[merges] < rows.stop) & (firsts[merges] + counts[merges] > rows.start)
        gives = np.flatnonzero(np.concatenate([has_own, is_own]) & is_shared[whole])
        takes = len(merges) + np.flatnonzero(~is_own)
        nodes.append(BranchNodes(own, gives.astype(np.int32), takes.astype(np.int32)))
        given.append(np.searchsorted(shared, whole[gives]))
        taken.append(np.searchsorted(shared, whole[takes]))
    return nodes, Borders(len(shared), given, taken)


@compiled
def _split(
    points: Matrix, order: Nodes, children: Nodes, boxes: Matrix, sizes: Matrix, firsts: Nodes, counts: Nodes
) -> None:
    """Halve each box across its longest side. A subtree's merges are consecutive."""
    n_merges, dimensions = len(children), points.shape[1]
    for node in range(n_merges):
        if node == 0:
            firsts[0], counts[0] = 0, len(points)
        first, end = np.int64(firsts[node]), np.int64(firsts[node] + counts[node])
        across, longest, size = 0, 0.0, 0.0
        for axis in range(dimensions):
            low = high = points[first, axis]
            for row in range(first + 1, end):
                low, high = min(low, points[row, axis]), max(high, points[row, axis])
            boxes[node, 0, axis], boxes[node, 1, axis] = low, high
            size += (high - low) ** 2
            if high - low > longest:
                across, longest = axis, high - low
        sizes[node] = size
        cut, middle = boxes[node, 0, across] + longest / 2, first
        for row in range(first, end):
            is_below = points[row, across] < cut
            order[row], order[middle] = order[middle], order[row]
            for axis in range(dimensions):
                points[row, axis], points[middle, axis] = points[middle, axis], points[row, axis]
            middle += is_below
        if not first < middle < end:  # Duplicates.
            middle = (first + end) // 2
        for side in range(2):
            start, count = (middle, end - middle) if side else (first, middle - first)
            child = n_merges + start if count == 1 else node + (middle - first if side else 1)
            children[node, side] = child
            if count > 1:
                firsts[child], counts[child] = start, count


@compiled
def _put_central_first(points: Matrix, children: Nodes, boxes: Matrix) -> None:
    """A parent that keeps one child keeps the first, so that coarse rows are spread evenly."""
    n_merges = len(children)
    kept = np.empty(n_merges, np.int32)
    for node in range(n_merges - 1, -1, -1):
        left, right = children[node, 0], children[node, 1]
        first = kept[left] if left < n_merges else left - n_merges
        second = kept[right] if right < n_merges else right - n_merges
        excess = 0.0
        for axis in range(points.shape[1]):
            centre = (boxes[node, 0, axis] + boxes[node, 1, axis]) / 2
            excess += (points[first, axis] - centre) ** 2 - (points[second, axis] - centre) ** 2
        kept[node] = second if excess > 0 else first
        children[node, 0], children[node, 1] = (right, left) if excess > 0 else (left, right)


@compiled
def _schedule(children: Nodes, sizes: Matrix, supernode_size: int, share: float) -> tuple[Nodes, Nodes]:
    """The supernode of each merge, and the top node of each supernode. Each pass halves the nodes."""
    n_merges = len(children)
    times, tops = np.empty(n_merges, np.int32), np.empty(n_merges, np.int32)
    waiting, below = np.empty(n_merges, np.int32), np.empty(n_merges, np.int32)
    for node in range(n_merges):
        waiting[node] = node
    near, n_waiting, n_supernodes = np.empty(supernode_size), n_merges, 0
    while n_waiting:
        for place in range(n_waiting - 1, -1, -1):
            node, count = waiting[place], 1
            for side in range(2):
                count += below[children[node, side]] if children[node, side] < n_merges else 0
            below[node] = count
        place = n_left = 0
        while place < n_waiting:
            count = below[waiting[place]]
            if count >= supernode_size:
                waiting[n_left] = waiting[place]
                place, n_left = place + 1, n_left + 1
                continue
            tops[n_supernodes] = waiting[place]
            for one in range(count):
                near[one] = sizes[waiting[place + one]]
            for one in range(count):
                node, rank = waiting[place + one], 0
                for other in range(count):  # Among equals, children go first.
                    rank += (near[other] < near[one]) | ((near[other] == near[one]) & (other > one))
                if rank < share * count:
                    times[node], below[node] = n_supernodes, 0
                else:
                    waiting[n_left] = node
                    n_left += 1
            place, n_supernodes = place + count, n_supernodes + 1
        n_waiting = n_left
    return times, tops[:n_supernodes]


@compiled
def _prune(
    children: Nodes,
    boxes: Matrix,
    sizes: Matrix,
    times: Nodes,
    firsts: Nodes,
    counts: Nodes,
    start: int,
    stop: int,
    centres: Nodes,
) -> tuple[Nodes, Nodes, Nodes]:
    """The tree above the rows from `start` to `stop`, and near each of `centres`, a node and the time from which on.

    Returns its children, and what its merges and leaves were.
    """
    merges, stack = [np.int32(0)], [np.int32(0)]
    merges.pop()
    while stack:
        node = stack.pop()
        if node >= len(children):
            continue
        is_kept = firsts[node] < stop and firsts[node] + counts[node] > start
        for index in range(0 if is_kept else len(centres)):
            centre, gap = centres[index, 0], 0.0
            for axis in range(boxes.shape[2]):
                below = boxes[centre, 0, axis] - boxes[node, 1, axis]
                gap += max(boxes[node, 0, axis] - boxes[centre, 1, axis], below, 0.0) ** 2
            is_kept |= times[node] >= centres[index, 1] and gap <= HALO_REACH**2 * sizes[node]
        if is_kept:
            merges.append(node)
            stack.append(max(children[node, 0], children[node, 1]))
            stack.append(min(children[node, 0], children[node, 1]))
    count = len(merges)
    pruned = np.empty((count, 2), np.int32)
    kept = np.empty(count, np.int32)
    leaves = np.empty(count + 1, np.int32)
    n_leaves, leaves[0] = count + 1, 0  # A single row has no merge to name it.
    for place in range(count - 1, -1, -1):  # The stack holds the merges that still lack a parent.
        node = kept[place] = merges[place]
        lower = int(children[node, 1] < children[node, 0])
        for side in (lower, 1 - lower):
            if len(stack) and merges[stack[-1]] == children[node, side]:
                pruned[place, side] = stack.pop()
            else:
                n_leaves -= 1
                pruned[place, side], leaves[n_leaves] = count + n_leaves, children[node, side]
        stack.append(np.int32(place))
    return pruned, kept, leaves
