"""The factor's rows: each detail less its best prediction from its supernode's members, over its deviation.

A supernode is conditioned on the nearest nodes that have not yet merged away.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector
from bigkrr.kernels.compiled.compiling import compiled
from bigkrr.kernels.compiled.simd import Array, Code, Lanes, Variable, emitted, lane_sums
from bigkrr.kernels.compiled.strips import LOG2_E, STRIP_ROWS, profile_strip
from bigkrr.kernels.formula import Profile
from bigkrr.kernels.geometry import Term
from bigkrr.preconditioners.tree_vecchia.hierarchy import Nodes

OPENING = 0.1  # A node whose diagonal is less than this share of its distance counts as one neighbour.
CENTRE_SHARE = 0.1
PLACE_BITS = 10
QUEUE = 1 << PLACE_BITS

WIDTHS = (16, 32, 48, 64)  # The members that a supernode may have.
LANES = 16  # It divides every width, and no supernode has more details.
PANEL = 4  # Rows that are eliminated together.
JITTER = 2e-13  # Of the diagonal: more than a small Cholesky factorisation rounds.


@compiled
def search(
    children: Nodes, times: Indices, supernodes: Indices, states: Matrix, width: int
) -> tuple[Nodes, Nodes, Nodes]:
    """Each supernode's `width` members, where its details start, and for each detail its merge and its parent's slot.

    A supernode's last slots are those that its merges turn into details. A spare slot names the node after the last.
    """
    n_merges = len(children)
    boxes = _boxes(children, states)
    members, starts = np.empty((len(supernodes), width), np.int32), np.empty(len(supernodes) + 1, np.int32)
    details = np.empty((n_merges, 2), np.int32)
    nodes, slots = np.empty(QUEUE, np.int32), np.empty(2 * width, np.int32)
    keys = np.empty(QUEUE, np.int64)
    starts[0] = 0
    for supernode in range(len(supernodes)):
        time, top = supernodes[supernode, 0], supernodes[supernode, 1]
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
                members[supernode, slots[place]] = node
                continue
            slots[child] = slots[place]
            if times[node] == time:
                slots[child + 1] = width - n_details + detail
                details[starts[supernode] + detail, 0] = node
                details[starts[supernode] + detail, 1] = slots[place]
                detail += 1
            else:
                slots[child + 1] = n_filled
                n_filled += 1
            child += 2
        starts[supernode + 1] = starts[supernode] + n_details
        _nearest(
            children, times, boxes, time, top, nodes, keys, members[supernode, n_filled : width - n_details]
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
    times: Indices,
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
                nodes[n_queued] = children[node, side]
                squares[n_queued] = _square(boxes, children[node, side], top)
                keys[n_queued] = keys[n_queued] & -QUEUE | n_queued
                n_queued += 1
        else:
            out[n_found] = node
            n_found += 1
    for spare in range(n_found, len(out)):
        out[spare] = len(boxes)


@compiled(inline="always")
def _square(boxes: Matrix, node: int, top: int) -> float:
    """How near a node comes to a supernode's box, and a little to its centre. Never a slow denormal, once keyed."""
    square = 1e-300
    for axis in range(3):
        gap = math.fabs(boxes[node, axis] - boxes[top, axis]) - boxes[node, 3 + axis]
        square += max(gap - boxes[top, 3 + axis], 0.0) ** 2 + CENTRE_SHARE * max(gap, 0.0) ** 2
    return square


def term_table(terms: Sequence[Term]) -> Matrix:
    """For each term: the scale and offset that `profile_strip` takes, its profile, its factor, and its stretch."""
    table = np.zeros((len(terms), 7))
    for row, term in zip(table, terms, strict=True):
        scale = term.scale * (-LOG2_E if term.profile == Profile.DECAY else 1)
        row[: 4 + len(term.stretch)] = scale, 0, term.profile, term.factor, *term.stretch
    return table


@emitted
def _factorise(code: Code, matrix: Array, inverses: Array) -> None:
    """matrix = RᵀR, with R in its upper triangle, and the inverses of R's diagonal apart."""
    width = matrix.shape[0]
    with code.loop(width, LANES) as corner, code.loop(LANES, PANEL) as offset:
        rows = [code.index(code.index(corner, offset), i) for i in range(PANEL)]
        extent = code.index(width, corner, -1)
        with code.loop(extent, LANES) as step:
            column = code.index(corner, step)
            sums = [Variable(matrix.zeros(LANES)) for _ in rows]
            with code.loop(rows[0]) as earlier:
                entries = matrix.load(LANES, earlier, column)
                for row, total in zip(rows, sums, strict=True):
                    total.set(entries.times_plus(matrix.load_repeated(LANES, earlier, row), total.get()))
            for row, total in zip(rows, sums, strict=True):
                matrix.store(matrix.load(LANES, row, column) - total.get(), row, column)
        for place, row in enumerate(rows):
            pivot = matrix.load(1, row, row).at_least(1.0)  # The noise alone leaves this much.
            inverses.store(pivot.like(1) / pivot.sqrt(), row)
            inverse = inverses.load_repeated(LANES, row)
            later = [
                (other, matrix.load_repeated(LANES, row, other) * inverse) for other in rows[place + 1 :]
            ]
            with code.loop(extent, LANES) as step:
                column = code.index(corner, step)
                entries = matrix.load(LANES, row, column) * inverse
                matrix.store(entries, row, column)
                for other, factor in later:
                    matrix.store(matrix.load(LANES, other, column) - entries * factor, other, column)


@emitted
def _substitute(code: Code, matrix: Array, inverses: Array, sides: Array) -> None:
    """sides = R⁻¹ sides"""
    with code.loop(matrix.shape[0], PANEL) as done:
        end = code.index(matrix.shape[0], done, -1)
        rows = [code.index(end, -1 - i) for i in range(PANEL)]
        sums = [Variable(sides.zeros(LANES)) for _ in rows]

        def add(solved: Lanes, known: Any, first: int) -> None:
            for row, total in zip(rows[first:], sums[first:], strict=True):
                total.set(solved.times_plus(matrix.load_repeated(LANES, row, known), total.get()))

        with code.loop(done) as step:
            add(sides.load(LANES, code.index(end, step), 0), code.index(end, step), 0)
        for place, row in enumerate(rows):
            solved = (sides.load(LANES, row, 0) - sums[place].get()) * inverses.load_repeated(LANES, row)
            sides.store(solved, row, 0)
            add(solved, row, place + 1)


@emitted
def _fill_squares(code: Code, near: Array, term: Array, out: Array) -> None:
    """The squared distances among `near`, stretched for this term."""
    with code.loop(out.shape[0], LANES) as column:
        across = [(near.load(LANES, axis, column), term.load_repeated(LANES, 4 + axis)) for axis in range(3)]
        with code.loop(out.shape[0]) as row:
            total = out.zeros(LANES)
            for axis, (positions, stretch) in enumerate(across):
                gaps = (positions - near.load_repeated(LANES, axis, row)) * stretch
                total = gaps.times_plus(gaps, total)
            out.store(total, row, column)


@emitted
def _normal_product(code: Code, width: Any, values: Array, first: Any, count: Any, vector: Array) -> None:
    """vector = UᵀU vector in float64, with U = values[first : first + count]"""
    for size in WIDTHS:
        with code.when(width, size):
            offsets = range(0, size, LANES)
            parts = [vector.load(LANES, offset) for offset in offsets]
            totals = [Variable(vector.zeros(LANES)) for _ in offsets]
            with code.loop(count) as step:
                row = [values.load(LANES, code.index(first, step), offset).to_double() for offset in offsets]
                products = vector.zeros(LANES)
                for entries, part in zip(row, parts, strict=True):
                    products = entries.times_plus(part, products)
                dot = lane_sums([products])
                for entries, total in zip(row, totals, strict=True):
                    total.set(entries.times_plus(dot.pick(dot, [0] * LANES), total.get()))
            for offset, total in zip(offsets, totals, strict=True):
                vector.store(total.get(), offset)


@compiled
def regress(
    members: Nodes,
    starts: Nodes,
    details: Nodes,
    states: Matrix,
    rotations: Matrix,
    terms: Matrix,
    out: Matrix,
) -> None:
    """Fill the rows of `out` that belong to these supernodes."""
    width, last = members.shape[1], states.shape[1] - 1
    memory = _aligned(width * width)
    strip, squares = memory.reshape((STRIP_ROWS, width * width // STRIP_ROWS)), memory.reshape((width, width))
    matrix = _aligned(width * width).reshape((width, width))
    solved = _aligned(width * LANES).reshape((width, LANES))
    near, strengths, inverses = np.zeros((3, width)), np.zeros(width), np.zeros(width)
    for supernode in range(len(members)):
        first, count = np.int64(starts[supernode]), np.int64(starts[supernode + 1] - starts[supernode])
        for slot in range(width):
            node = members[supernode, slot]
            strengths[slot] = states[node, last] if node < len(states) else 0.0
            for axis in range(last):
                near[axis, slot] = states[min(node, len(states) - 1), axis]
        for term in range(len(terms)):
            _fill_squares((near, terms[term], squares))
            profile_strip((np.int64(terms[term, 2]), terms[term], 0, strip, strip.shape[1]))
            _add_term(squares, strengths, terms[term, 3], term > 0, matrix)
        for slot in range(width):
            matrix[slot, slot] += 1 + JITTER * matrix[slot, slot]

        base = width - count
        for detail in range(count - 1, -1, -1):
            node, kept, gone = details[first + detail, 0], details[first + detail, 1], base + detail
            cosine, sine = rotations[node, 0], rotations[node, 1]
            if sine != 0:
                _rotate(matrix, kept, gone, cosine, sine)
                for slot in range(width):
                    one, other = matrix[slot, kept], matrix[slot, gone]
                    matrix[slot, kept] = cosine * one + sine * other
                    matrix[slot, gone] = cosine * other - sine * one
        for slot in range(width):
            for detail in range(LANES):
                solved[slot, detail] = slot == base + detail
        _factorise((matrix, inverses))
        _substitute((matrix, inverses, solved))
        for detail in range(count):
            node, kept = details[first + detail, 0], details[first + detail, 1]
            _rotate(solved, kept, base + detail, rotations[node, 0], -rotations[node, 1])
        for detail in range(count):
            for slot in range(width):
                out[first + detail, slot] = solved[slot, detail]


@compiled
def _aligned(size: int) -> Vector:
    memory = np.zeros(size + 8)
    start = (-np.int64(memory.ctypes.data) & 63) // 8
    return memory[start : start + size]


@compiled
def _add_term(values: Matrix, strengths: Vector, factor: float, adds: bool, out: Matrix) -> None:
    for row in range(len(out)):
        scale = factor * strengths[row]
        for slot in range(len(out)):
            out[row, slot] = scale * strengths[slot] * values[row, slot] + (out[row, slot] if adds else 0.0)


@compiled
def _rotate(matrix: Matrix, kept: int, gone: int, cosine: float, sine: float) -> None:
    for slot in range(matrix.shape[1]):
        one, other = matrix[kept, slot], matrix[gone, slot]
        matrix[kept, slot], matrix[gone, slot] = cosine * one + sine * other, cosine * other - sine * one


@compiled
def multiply(members: Nodes, starts: Nodes, values: Matrix, vectors: Matrix, out: Matrix) -> None:
    """out += vectors UᵀU"""
    width = members.shape[1]
    near = np.empty(width)
    for supernode in range(len(members)):
        first, count = np.int64(starts[supernode]), np.int64(starts[supernode + 1] - starts[supernode])
        for column in range(len(vectors)):
            for slot in range(width):
                near[slot] = vectors[column, np.uint32(members[supernode, slot])]
            _normal_product((width, values, first, count, near))
            for slot in range(width):
                out[column, np.uint32(members[supernode, slot])] += near[slot]
