"""The factor's rows: each detail less its best prediction from its family's members, over its deviation."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix, Vector
from bigkrr.kernels.compiled.compiling import compiled
from bigkrr.kernels.compiled.simd import Array, Code, Variable, emitted, lane_sums
from bigkrr.kernels.compiled.strips import LOG2_E, STRIP_ROWS, profile_strip
from bigkrr.kernels.formula import Profile
from bigkrr.kernels.radial import Term
from bigkrr.operators.vecchia.merging import Nodes

WIDTHS = (16, 32, 48, 64)  # The members that a family may have.
MOST_DETAILS = 16
JITTER = 2e-13  # Of the diagonal: more than a small Cholesky factorisation rounds.
INFLATION = 1.0


def term_table(terms: Sequence[Term]) -> Matrix:
    """For each term: the scale and offset that `profile_strip` takes, its profile, its factor, and its stretch."""
    table = np.zeros((len(terms), 7))
    for row, term in zip(table, terms, strict=True):
        scale = term.scale * (-LOG2_E if term.profile == Profile.DECAY else 1)
        row[: 4 + len(term.stretch)] = scale, 0, term.profile, term.factor, *term.stretch
    return table


@emitted
def _subtract_rows(
    code: Code, width: Any, matrix: Array, row: Any, factors: Array, first: Any, count: Any
) -> None:
    """matrix[row] −= factors[first : first + count] @ matrix[first : first + count]"""
    for lanes in WIDTHS:
        with code.when(width, lanes):
            total = Variable(matrix.zeros(lanes))
            with code.loop(count) as step:
                other = code.index(first, step)
                total.set(
                    matrix.load(lanes, other, 0).times_plus(factors.load_repeated(lanes, other), total.get())
                )
            matrix.store(matrix.load(lanes, row, 0) - total.get(), row, 0)


@emitted
def _normal_product(code: Code, width: Any, values: Array, first: Any, count: Any, vector: Array) -> None:
    """vector = UᵀU vector in float64, with U = values[first : first + count]"""
    lanes = WIDTHS[0]
    for size in WIDTHS:
        with code.when(width, size):
            offsets = range(0, size, lanes)
            parts = [vector.load(lanes, offset) for offset in offsets]
            totals = [Variable(vector.zeros(lanes)) for _ in offsets]
            with code.loop(count) as step:
                row = [values.load(lanes, code.index(first, step), offset).to_double() for offset in offsets]
                products = vector.zeros(lanes)
                for entries, part in zip(row, parts, strict=True):
                    products = entries.times_plus(part, products)
                dot = lane_sums([products])
                for entries, total in zip(row, totals, strict=True):
                    total.set(entries.times_plus(dot.pick(dot, [0] * lanes), total.get()))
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
    """Fill the rows of `out` that belong to these families."""
    width, last = members.shape[1], states.shape[1] - 1
    strip = _aligned(STRIP_ROWS * -(-width * width // (32 * STRIP_ROWS)) * 32).reshape((STRIP_ROWS, -1))
    squares = strip.reshape(-1)[: width * width].reshape((width, width))
    matrix = _aligned(width * width).reshape((width, width))
    solved = _aligned(width * MOST_DETAILS).reshape((width, MOST_DETAILS))
    near, strengths, factors = np.zeros((3, width)), np.zeros(width), np.zeros(width)
    for family in range(len(members)):
        first, count = np.int64(starts[family]), np.int64(starts[family + 1] - starts[family])
        for slot in range(width):
            node = members[family, slot]
            strengths[slot] = states[node, last] * math.sqrt(INFLATION) if node < len(states) else 0.0
            for axis in range(last):
                near[axis, slot] = states[min(node, len(states) - 1), axis]
        for term in range(len(terms)):
            _fill_squares(near, terms[term, 4], terms[term, 5], terms[term, 6], squares)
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
                    matrix[slot, kept], matrix[slot, gone] = (
                        cosine * one + sine * other,
                        cosine * other - sine * one,
                    )
        _invert_last(matrix, count, factors, solved)
        for detail in range(count):
            node, kept = details[first + detail, 0], details[first + detail, 1]
            _rotate(solved, kept, base + detail, rotations[node, 0], -rotations[node, 1])
        for detail in range(count):
            noise = 0.0
            for slot in range(width):
                noise += solved[slot, detail] ** 2
            scale = 1 / math.sqrt(noise + (1 - noise) / INFLATION)
            for slot in range(width):
                out[first + detail, slot] = scale * solved[slot, detail]


@compiled
def _aligned(size: int) -> Vector:
    memory = np.zeros(size + 8)
    start = (-np.int64(memory.ctypes.data) & 63) // 8
    return memory[start : start + size]


@compiled(fastmath=True)
def _fill_squares(near: Matrix, along_x: float, along_y: float, along_z: float, out: Matrix) -> None:
    for row in range(len(out)):
        x, y, z = near[0, row], near[1, row], near[2, row]
        for slot in range(len(out)):
            out[row, slot] = (
                (along_x * (near[0, slot] - x)) ** 2
                + (along_y * (near[1, slot] - y)) ** 2
                + (along_z * (near[2, slot] - z)) ** 2
            )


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
def _invert_last(matrix: Matrix, count: int, factors: Vector, out: Matrix) -> None:
    """Factorise matrix = RᵀDR in place, with R upper and unit. Put the last columns of R⁻¹/√D in `out`."""
    width = len(matrix)
    inverses = np.empty(width)
    for row in range(width):
        for earlier in range(row):
            factors[earlier] = matrix[earlier, row] * inverses[earlier]
        _subtract_rows((width, matrix, row, factors, 0, row))
        inverses[row] = 1 / max(matrix[row, row], 1.0)  # The noise alone leaves this much.
    for row in range(width - 1, -1, -1):
        for detail in range(MOST_DETAILS):
            out[row, detail] = 0
        if row >= width - count:
            out[row, row - width + count] = 1 / math.sqrt(inverses[row])
        _subtract_rows((MOST_DETAILS, out, row, matrix[row], row + 1, width - row - 1))
        for detail in range(MOST_DETAILS):
            out[row, detail] *= inverses[row]


@compiled
def multiply(members: Nodes, starts: Nodes, values: Matrix, vectors: Matrix, out: Matrix) -> None:
    """out += vectors UᵀU"""
    width = members.shape[1]
    near = np.empty(width)
    for family in range(len(members)):
        first, count = np.int64(starts[family]), np.int64(starts[family + 1] - starts[family])
        for column in range(len(vectors)):
            for slot in range(width):
                near[slot] = vectors[column, np.uint32(members[family, slot])]
            _normal_product((width, values, first, count, near))
            for slot in range(width):
                out[column, np.uint32(members[family, slot])] += near[slot]
