"""The orthogonal change of basis under the factor: rows merge in pairs, up a binary tree.

With m merges, nodes 0 to m − 1 are the merges, each before its children, and the leaves follow. A node stands for
strength · f(position) + unit noise. A merge rotates its two children into a parent and a detail. Where noise
dominates, the parent is their weighted mean, and so has less of it. Elsewhere it is just one of the two.

A *supernode* is a small subtree whose shortest merges happen together, and share one regression. Each has a
*time*, which orders them from fine to coarse.

Each block of rows builds its own subtree, and the subtrees join as the blocks' cells do. A *branch* is what one block
needs of the whole tree. The last few merges of each subtree are too few for a supernode, and fall to the first block.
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

HALO_REACH = 2.0  # A branch sees into a node that is nearer than this many of the node's diagonals.
MERGED_SHARE = 0.5

# A time holds a pass, a block and a supernode's number there, in so many bits.
BLOCK_BITS, NUMBER_BITS = 20, 24
LAST_PASSES = 1 << 62  # The time at which those of the first block's whole branch begin.
UNSCHEDULED = (1 << 63) - 1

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


class Subtree(NamedTuple):
    """The tree of a block's rows, or a pruned one."""

    children: Nodes  # (n_merges, 2)
    times: Indices  # Of each merge.
    sizes: Vector  # The squared diagonal of each merge's box.


class Grown(NamedTuple):
    """A block's own subtree, and what each other block needs of it."""

    tree: Subtree
    order: Nodes  # The row at each leaf.
    supernodes: Indices  # (n_supernodes, 2): its time, and its top node.
    pruned: list[Subtree | None]
    given: list[Nodes]  # The nodes that are the leaves of each of those.

    @classmethod
    def of(cls, points: Matrix, block: int, bounds: Matrix) -> "Grown":
        """Takes over this block's `points`. `bounds` are those of every block's."""
        n_merges, d = len(points) - 1, points.shape[1]
        order, children = np.arange(len(points), dtype=np.int32), np.empty((n_merges, 2), np.int32)
        boxes, sizes = np.empty((n_merges, 2, d)), np.empty(n_merges)
        _split(points, order, children, boxes, sizes, *np.empty((2, n_merges), np.int32))
        _put_central_first(points, children, boxes)
        tree = Subtree(children, np.full(n_merges, UNSCHEDULED), sizes)
        supernodes = _schedule(*tree, SHAPES[d][1], SHAPES[d][1], block << NUMBER_BITS)
        grown = cls(tree, order, supernodes, [], [])
        for other, own in enumerate(bounds):
            if other == block:
                grown.pruned.append(None)
                grown.given.append(order[:0].copy())
                continue
            pruned, merges, leaves = _prune(*tree, boxes, own, other == 0)
            grown.pruned.append(Subtree(pruned, tree.times[merges], sizes[merges]))
            grown.given.append(leaves)
        return grown


class Branch(NamedTuple):
    """The whole tree, pruned to a block's rows and ever larger cells around them."""

    children: Nodes
    times: Indices
    supernodes: Indices  # The block's own.
    own: Nodes  # For each of the block's rows, its leaf.
    given: list[Nodes]  # For each block, the nodes of this one that are leaves of its branch.
    taken: list[slice]  # For each block, its leaves here.

    @classmethod
    def of(cls, grown: Grown, others: Sequence[Subtree | None], bounds: Matrix) -> "Branch":
        """The branch of the block that is `None` among the `others`."""
        block, parts = others.index(None), [part or grown.tree for part in others]
        tree, numbers = _joined(parts, bounds)
        supernodes, own = grown.supernodes.copy(), np.empty_like(grown.order)
        supernodes[:, 1] = numbers[block][supernodes[:, 1]]
        own[grown.order] = numbers[block][len(grown.tree.children) :]
        if not block:
            supernodes = np.vstack([supernodes, _schedule(*tree, SHAPES[bounds.shape[2]][1], 1, LAST_PASSES)])
        taken = [slice(nodes[len(nodes) // 2], nodes[-1] + 1) for nodes in numbers]
        taken[block] = slice(0, 0)
        return cls(
            tree.children, tree.times, supernodes, own, [numbers[block][one] for one in grown.given], taken
        )


def _joined(parts: Sequence[Subtree], bounds: Matrix) -> tuple[Subtree, list[Nodes]]:
    """The blocks' trees as one, in which they merge by halves; and the numbers there of each one's nodes."""
    firsts = np.cumsum([0, *(len(part.children) + 1 for part in parts)])  # Of their leaves.
    n_merges, numbers = firsts[-1] - 1, []
    tree = Subtree(np.empty((n_merges, 2), np.int32), np.full(n_merges, UNSCHEDULED), np.empty(n_merges))

    def place(start: int, stop: int, node: int) -> int:
        """Put the tree of these blocks among the merges from `node` on, and return its top."""
        if stop - start > 1:
            middle = (start + stop) // 2
            lower = place(start, middle, node + 1)
            tree.children[node] = lower, place(middle, stop, node + firsts[middle] - firsts[start])
            tree.sizes[node] = np.square(np.ptp(bounds[start:stop], axis=(0, 1))).sum()
            return node
        children, times, sizes = parts[start]
        merges = slice(node, node + len(children))
        numbers.append(np.r_[merges, n_merges + firsts[start] : n_merges + firsts[stop]].astype(np.int32))
        tree.children[merges], tree.times[merges], tree.sizes[merges] = numbers[-1][children], times, sizes
        return int(numbers[-1][0])

    place(0, len(parts), 0)
    return tree, numbers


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
def _schedule(
    children: Nodes, times: Indices, sizes: Vector, supernode_size: int, least: int, time: int
) -> Indices:
    """Give times from `time` on to the merges that have none, while the `least` are left. Each pass halves them.

    Returns each supernode's time and top node.
    """
    n_merges, n_waiting = len(children), 0
    supernodes, waiting = np.empty((n_merges, 2), np.int64), np.empty(n_merges, np.int32)
    for node in range(n_merges):
        waiting[n_waiting] = node
        n_waiting += times[node] == UNSCHEDULED
    near, below, n_supernodes = np.empty(supernode_size), np.zeros(n_merges, np.int32), 0
    while n_waiting >= least:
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
            supernodes[n_supernodes, 0], supernodes[n_supernodes, 1] = time + n_supernodes, waiting[place]
            for one in range(count):
                near[one] = sizes[waiting[place + one]]
            for one in range(count):
                node, rank = waiting[place + one], 0
                for other in range(count):  # Among equals, children go first.
                    rank += (near[other] < near[one]) | ((near[other] == near[one]) & (other > one))
                if rank < MERGED_SHARE * count:
                    times[node], below[node] = time + n_supernodes, 0
                else:
                    waiting[n_left] = node
                    n_left += 1
            place, n_supernodes = place + count, n_supernodes + 1
        n_waiting, time = n_left, time + (1 << (BLOCK_BITS + NUMBER_BITS))
    return supernodes[:n_supernodes].copy()


@compiled
def _prune(
    children: Nodes, times: Indices, sizes: Vector, boxes: Matrix, bounds: Matrix, with_unscheduled: bool
) -> tuple[Nodes, Nodes, Nodes]:
    """The tree of the merges that are near these bounds. Returns its children, and what its merges and leaves were."""
    merges, stack = [np.int32(0)], [np.int32(0)]
    merges.pop()
    while stack:
        node = stack.pop()
        if node >= len(children):
            continue
        gap = 0.0
        for axis in range(boxes.shape[2]):
            gap += (
                max(boxes[node, 0, axis] - bounds[1, axis], bounds[0, axis] - boxes[node, 1, axis], 0.0) ** 2
            )
        if gap < HALO_REACH**2 * sizes[node] or (with_unscheduled and times[node] == UNSCHEDULED):
            merges.append(node)
            stack.append(max(children[node, 0], children[node, 1]))
            stack.append(min(children[node, 0], children[node, 1]))
    count = len(merges)
    pruned = np.empty((count, 2), np.int32)
    kept = np.empty(count, np.int32)
    leaves = np.empty(count + 1, np.int32)
    n_leaves, leaves[0] = count + 1, 0  # The root, if no merge is kept to name it.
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
