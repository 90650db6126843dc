"""What each family is conditioned on: the nearest nodes that have not yet merged away."""

import math

import numpy as np

from bigkrr.arrays import Matrix
from bigkrr.kernels.compiled.compiling import compiled
from bigkrr.operators.vecchia.merging import Nodes

OPENING = 0.1  # A node whose diagonal is less than this share of its distance counts as one neighbour.
CENTRE_SHARE = 0.1
PLACE_BITS = 10
QUEUE = 1 << PLACE_BITS


@compiled
def search(
    children: Nodes, times: Nodes, families: Nodes, states: Matrix, width: int
) -> tuple[Nodes, Nodes, Nodes]:
    """Each family's `width` members, where its details start, and for each detail its merge and its parent's slot.

    A family's last slots are those that its merges turn into details. A spare slot names the node after the last.
    """
    n_merges = len(children)
    boxes = _boxes(children, states)
    members, starts = np.empty((len(families), width), np.int32), np.empty(len(families) + 1, np.int32)
    details = np.empty((n_merges, 2), np.int32)
    nodes, slots = np.empty(QUEUE, np.int32), np.empty(2 * width, np.int32)
    keys = np.empty(QUEUE, np.int64)
    starts[0] = 0
    for family in range(len(families)):
        time, top = families[family, 0], families[family, 1]
        nodes[0], n_own, n_details, place = top, 1, 0, 0
        while place < n_own:
            node = nodes[place]
            if node < n_merges and times[node] >= time:
                nodes[n_own], nodes[n_own + 1] = children[node, 0], children[node, 1]
                n_own, n_details = n_own + 2, n_details + (times[node] == time)
            place += 1
        slots[0], n_filled, detail, child = 0, 1, 0, 1
        for place in range(n_own):
            node = nodes[place]
            if node >= n_merges or times[node] < time:
                members[family, slots[place]] = node
                continue
            slots[child] = slots[place]
            if times[node] == time:
                slots[child + 1] = width - n_details + detail
                details[starts[family] + detail, 0], details[starts[family] + detail, 1] = node, slots[place]
                detail += 1
            else:
                slots[child + 1] = n_filled
                n_filled += 1
            child += 2
        starts[family + 1] = starts[family] + n_details
        _nearest(
            children, times, boxes, time, top, nodes, keys, members[family, n_filled : width - n_details]
        )
    return members, starts, details[: starts[-1]]


@compiled
def _boxes(children: Nodes, states: Matrix) -> Matrix:
    """Each node's centre and half sides, in three dimensions."""
    boxes = np.zeros((len(states), 6))
    for node in range(len(states) - 1, -1, -1):
        for axis in range(states.shape[1] - 1):
            if node >= len(children):
                boxes[node, axis] = states[node, axis]
                continue
            left, right = children[node, 0], children[node, 1]
            low = min(boxes[left, axis] - boxes[left, 3 + axis], boxes[right, axis] - boxes[right, 3 + axis])
            high = max(boxes[left, axis] + boxes[left, 3 + axis], boxes[right, axis] + boxes[right, 3 + axis])
            boxes[node, axis], boxes[node, 3 + axis] = (low + high) / 2, (high - low) / 2
    return boxes


@compiled
def _nearest(
    children: Nodes,
    times: Nodes,
    boxes: Matrix,
    time: int,
    top: int,
    nodes: Nodes,
    keys: Nodes,
    out: Nodes,
) -> None:
    """Best first. A key is a squared distance with its place in the lowest bits, so the least is found by SIMD."""
    squares = keys.view(np.float64)
    n_queued, n_found, node = 0, 0, 0
    while node != top:  # A subtree's merges are consecutive, and the leaves come after them all.
        lower, upper = min(children[node, 0], children[node, 1]), max(children[node, 0], children[node, 1])
        node, other = (upper, lower) if top >= upper else (lower, upper)
        n_queued = min(n_queued, QUEUE // 2)
        nodes[n_queued], squares[n_queued] = other, _square(boxes, other, top)
        keys[n_queued] = keys[n_queued] & -QUEUE | n_queued
        n_queued += 1
    while n_queued and n_found < len(out):
        least = keys[0]
        for place in range(n_queued):
            least = min(least, keys[place])
        place, n_queued = least & (QUEUE - 1), n_queued - 1
        node, square = nodes[place], squares[place]
        nodes[place], keys[place] = nodes[n_queued], keys[n_queued] & -QUEUE | place
        diagonal = 4 * (boxes[node, 3] ** 2 + boxes[node, 4] ** 2 + boxes[node, 5] ** 2)
        if diagonal > OPENING**2 * square and times[node] > time and n_queued + 2 <= QUEUE:
            for side in range(2):
                nodes[n_queued], squares[n_queued] = (
                    children[node, side],
                    _square(boxes, children[node, side], top),
                )
                keys[n_queued] = keys[n_queued] & -QUEUE | n_queued
                n_queued += 1
        else:
            out[n_found] = node
            n_found += 1
    for spare in range(n_found, len(out)):
        out[spare] = len(boxes)


@compiled(inline="always")
def _square(boxes: Matrix, node: int, top: int) -> float:
    """How near a node comes to a family's box, and a little to its centre. Never a slow denormal, once keyed."""
    square = 1e-300
    for axis in range(3):
        gap = math.fabs(boxes[node, axis] - boxes[top, axis]) - boxes[node, 3 + axis]
        square += max(gap - boxes[top, 3 + axis], 0.0) ** 2 + CENTRE_SHARE * max(gap, 0.0) ** 2
    return square
