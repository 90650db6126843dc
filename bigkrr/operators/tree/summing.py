"""The compiled loops of a tree product. Charges and sums are (n_columns, n_places): points first, and then nodes."""

import math
from typing import Any, NamedTuple

import numpy as np

from bigkrr.arrays import Indices, Matrix, aligned
from bigkrr.kernels.compiled.compiling import compiled
from bigkrr.kernels.compiled.packing import PANEL_ROW_BYTES
from bigkrr.kernels.compiled.simd import REGISTER_BYTES, Array, Code, Variable, emitted
from bigkrr.kernels.compiled.strips import (
    GROUP_REGISTERS,
    LOG2_E,
    PROFILE_REGISTERS,
    STRIP_ROWS,
    multiply_strip,
    profile_strip,
)
from bigkrr.kernels.formula import Profile
from bigkrr.kernels.geometry import Term
from bigkrr.operators.tree.interactions import SIDE

ROWS = 1024  # Of a group, at a time.
FAR_BYTES = 400_000  # The far pairs that share one tile stay in the L2 cache.
PARENTS = 32  # At a time, for one matrix product.


class Groups(NamedTuple):
    """Where each group's places are."""

    points: Matrix  # (d, n_points)
    ends: Indices  # (n_groups + 1,)
    centres: Matrix  # For each group of nodes, which come last.
    shapes: Indices  # For each of those, its entry in `nodes`.
    nodes: Matrix  # (n_levels, d, the largest rank)


class _Panel(NamedTuple):
    """Room for some rows against one panel of columns. Coordinates are in units of the term's length."""

    profile: int
    constants: Matrix
    rows: Matrix  # (d, n_rows)
    columns: Matrix  # (d, width)
    strip: Matrix
    right: Matrix  # (n_vectors, width)
    column_sums: Matrix
    left: Matrix  # (n_strips, n_vectors, STRIP_ROWS)
    row_sums: Matrix
    grain: int

    @classmethod
    def of(cls, term: Term, d: int, n_rows: int, n_columns: int, n_vectors: int, dtype: Any) -> "_Panel":
        itemsize = np.dtype(dtype).itemsize
        grain, n_strips = PROFILE_REGISTERS * REGISTER_BYTES // itemsize, -(-n_rows // STRIP_ROWS)
        n_panels = -(-n_columns * itemsize // PANEL_ROW_BYTES)
        width = -(-n_columns // (n_panels * grain)) * grain
        shapes = (d, n_strips * STRIP_ROWS), (d, width), (STRIP_ROWS, width), *[(n_vectors, width)] * 2
        arrays = [aligned(shape, dtype) for shape in (*shapes, (n_strips, n_vectors, STRIP_ROWS))]
        constants = np.array([-LOG2_E if term.profile == Profile.DECAY else 1, 0], dtype)
        return cls(int(term.profile), constants, *arrays, np.zeros(arrays[-1].shape), grain)  # type: ignore[call-arg, arg-type]


def add_near(term: Term, groups: Groups, pairs: Matrix, charges: Matrix, sums: Matrix, dtype: Any) -> None:
    panel = _Panel.of(term, len(groups.points), ROWS, PANEL_ROW_BYTES, len(charges), dtype)
    runs = np.empty((panel.columns.shape[1], 3), np.intp)
    _near(
        groups,
        pairs,
        math.sqrt(term.scale),
        term.factor,
        charges,
        sums,
        panel,
        np.empty(len(groups.points)),
        runs,
    )


def add_far(
    term: Term, nodes: Matrix, side: float, ends: Indices, pairs: Matrix, charges: Matrix, sums: Matrix
) -> None:
    """Add the sums between the nodes of boxes of one level. All the pairs with one offset share their tile."""
    d, rank = nodes.shape
    if rank:
        panel = _Panel.of(term, d, rank, rank, int(np.clip(FAR_BYTES // (32 * rank), 48, 128)), np.float64)
        scale = math.sqrt(term.scale)
        _far(nodes * scale, side * scale, term.factor, ends, pairs, charges, sums, panel)


@emitted
def _squares(code: Code, rows: Array, first: Any, columns: Array, width: Any, strip: Array) -> None:
    lanes = GROUP_REGISTERS * strip.register_lanes
    with code.loop(width, lanes) as column:
        totals = [Variable(strip.zeros(lanes)) for _ in range(STRIP_ROWS)]
        with code.loop(rows.shape[0]) as axis:
            z = columns.load(lanes, axis, column)
            for row, total in enumerate(totals):
                difference = rows.load_repeated(lanes, axis, code.index(first, row)) - z
                total.set(difference.times_plus(difference, total.get()))
        for row, total in enumerate(totals):
            strip.store(total.get(), row, column)


@compiled(_nrt=False)
def _multiply(panel: _Panel, n_rows: int, n_columns: int, n_vectors: int, is_mutual: bool) -> None:
    """Add to the row sums, and set the column sums."""
    width = -(-n_columns // panel.grain) * panel.grain
    right, column_sums = panel.right[:n_vectors], panel.column_sums
    for vector in range(n_vectors):
        _clear(right[vector, n_columns:width])
        _clear(column_sums[vector, : width * is_mutual])
    for index in range(-(-n_rows // STRIP_ROWS)):
        _squares((panel.rows, index * STRIP_ROWS, panel.columns, width, panel.strip))
        profile_strip((panel.profile, panel.constants, 1, panel.strip, width))
        multiply_strip(
            (is_mutual, panel.strip, 0, width, right, panel.row_sums[index], panel.left[index], column_sums)
        )


@compiled(_nrt=False, inline="always")
def _clear(values: Matrix) -> None:
    for index in range(len(values)):
        values[index] = 0


@compiled(_nrt=False, inline="always")
def _copy(source: Matrix, shift: float, factor: float, target: Matrix) -> None:
    for index in range(len(source)):
        target[index] = (source[index] + shift) * factor


@compiled(_nrt=False, inline="always")
def _add(source: Matrix, target: Matrix) -> None:
    for index in range(len(source)):
        target[index] += source[index]


@compiled(_nrt=False)
def _place(
    groups: Groups, group: int, start: int, stop: int, origin: Matrix, scale: float, out: Matrix, at: int
) -> None:
    """The coordinates of a group's places from `start` to `stop`, from `origin` and times `scale`."""
    first, box = groups.ends[group], group - (len(groups.ends) - 1 - len(groups.centres))
    for axis in range(len(origin)):
        if box < 0:
            _copy(groups.points[axis, start:stop], -origin[axis], scale, out[axis, at:])
        else:
            nodes = groups.nodes[groups.shapes[box], axis, start - first : stop - first]
            _copy(nodes, groups.centres[box, axis] - origin[axis], scale, out[axis, at:])


@compiled(_nrt=False)
def _take_left(panel: _Panel, vector: int, charges: Matrix, factor: float) -> None:
    for row in range(-(-len(charges) // STRIP_ROWS) * STRIP_ROWS):
        panel.left[row // STRIP_ROWS, vector, row % STRIP_ROWS] = (
            factor * charges[row] if row < len(charges) else 0
        )


@compiled(_nrt=False)
def _give_rows(panel: _Panel, vector: int, sums: Matrix) -> None:
    for index in range(-(-len(sums) // STRIP_ROWS)):
        part = panel.row_sums[index, vector]
        for row in range(min(STRIP_ROWS, len(sums) - index * STRIP_ROWS)):
            sums[index * STRIP_ROWS + row] += part[row]
        _clear(part)


@compiled(_nrt=False)
def _near(
    groups: Groups,
    pairs: Matrix,
    scale: float,
    factor: float,
    charges: Matrix,
    sums: Matrix,
    panel: _Panel,
    origin: Matrix,
    runs: Matrix,
) -> None:
    """Each target meets all its sources together, packed into panels. `runs` says where mutual sums go back to."""
    ends, width, last = groups.ends, panel.columns.shape[1], 0
    while (first := last) < len(pairs):
        target = pairs[first, 0]
        while last < len(pairs) and pairs[last, 0] == target:
            last += 1
        box = target - (len(ends) - 1 - len(groups.centres))
        for top in range(ends[target], ends[target + 1], ROWS):
            bottom = min(top + ROWS, ends[target + 1])
            for axis in range(len(origin)):  # From a place nearby, float32 keeps the differences.
                origin[axis] = groups.points[axis, top] if box < 0 else groups.centres[box, axis]
            _place(groups, target, top, bottom, origin, scale, panel.rows, 0)
            for vector in range(len(charges)):
                _take_left(panel, vector, charges[vector, top:bottom], factor)
            pair, start, filled, n_runs = first, ends[pairs[first, 1]], 0, 0
            while pair < last:
                source = pairs[pair, 1]
                stop = min(ends[source + 1], start + width - filled)
                _place(groups, source, start, stop, origin, scale, panel.columns, filled)
                for vector in range(len(charges)):
                    _copy(charges[vector, start:stop], 0.0, factor, panel.right[vector, filled:])
                if pairs[pair, 2] and stop > start:
                    runs[n_runs, 0], runs[n_runs, 1], runs[n_runs, 2] = filled, filled + stop - start, start
                    n_runs += 1
                filled, start = filled + stop - start, stop
                if stop == ends[source + 1]:
                    pair += 1
                    start = ends[pairs[min(pair, last - 1), 1]]
                if filled == width or pair == last:
                    _multiply(panel, bottom - top, filled, len(charges), n_runs > 0)
                    for run in range(n_runs):
                        for vector in range(len(charges)):
                            _add(
                                panel.column_sums[vector, runs[run, 0] : runs[run, 1]],
                                sums[vector, runs[run, 2] :],
                            )
                    filled = n_runs = 0
            for vector in range(len(charges)):
                _give_rows(panel, vector, sums[vector, top:bottom])


@compiled(_nrt=False)
def _far(
    nodes: Matrix,
    side: float,
    factor: float,
    ends: Indices,
    pairs: Matrix,
    charges: Matrix,
    sums: Matrix,
    panel: _Panel,
) -> None:
    (d, rank), width, n_columns, last = nodes.shape, panel.columns.shape[1], len(charges), 0
    for axis in range(d):
        _copy(nodes[axis], 0.0, 1.0, panel.rows[axis])
    while (first := last) < len(pairs):
        is_mutual, code = pairs[first, 2] > 0, pairs[first, 3]
        most = min(first + len(panel.right) // n_columns, len(pairs))
        while last < most and pairs[last, 3] == code and pairs[last, 2] == pairs[first, 2]:
            last += 1
        n_vectors = (last - first) * n_columns
        for vector in range(n_vectors * is_mutual):
            start = ends[pairs[first + vector // n_columns, 0]]
            _take_left(panel, vector, charges[vector % n_columns, start : start + rank], factor)
        for left in range(0, rank, width):
            count = min(width, rank - left)
            for axis in range(d):
                offset = code // SIDE ** (d - 1 - axis) % SIDE - 3
                _copy(nodes[axis, left : left + count], offset * side, 1.0, panel.columns[axis])
            for vector in range(n_vectors):
                start = ends[pairs[first + vector // n_columns, 1]] + left
                _copy(charges[vector % n_columns, start : start + count], 0.0, factor, panel.right[vector])
            _multiply(panel, rank, count, n_vectors, is_mutual)
            for vector in range(n_vectors * is_mutual):
                start = ends[pairs[first + vector // n_columns, 1]] + left
                _add(panel.column_sums[vector, :count], sums[vector % n_columns, start:])
        for vector in range(n_vectors):
            start = ends[pairs[first + vector // n_columns, 0]]
            _give_rows(panel, vector, sums[vector % n_columns, start : start + rank])


@compiled
def _polynomials(groups: Groups, parent: int, member: int, side: float, degree: int) -> tuple[Matrix, Matrix]:
    """Chebyshev polynomials at a member's places in its parent: their products over the first axes, and the last."""
    d, start, stop = len(groups.points), groups.ends[member], groups.ends[member + 1]
    places, head = np.empty((d, stop - start)), np.ones((1, stop - start))
    centre = groups.centres[parent - (len(groups.ends) - 1 - len(groups.centres))]
    _place(groups, member, start, stop, centre, 2 / side, places, 0)
    for axis in range(d):
        along, x = np.empty((degree, stop - start)), places[axis]
        for order in range(degree):
            for index in range(len(x)):
                if order < 2:
                    along[order, index] = x[index] if order else 1.0
                else:
                    along[order, index] = 2 * x[index] * along[order - 1, index] - along[order - 2, index]
        if axis < d - 1:
            head = along if axis == 0 else _outer(head, along)
    return head, along


@compiled
def _outer(left: Matrix, right: Matrix) -> Matrix:
    products = np.empty((len(left) * len(right), left.shape[1]))
    for one in range(len(left)):
        for other in range(len(right)):
            for index in range(left.shape[1]):
                products[one * len(right) + other, index] = left[one, index] * right[other, index]
    return products


@compiled
def ascend(
    groups: Groups,
    parents: Indices,
    ends: Indices,
    members: Indices,
    side: float,
    degree: int,
    weights: Matrix,
    charges: Matrix,
) -> None:
    """Give each parent's nodes the charges that stand for those of its members."""
    n_columns = len(charges)
    for first in range(0, len(parents), PARENTS):
        count = min(PARENTS, len(parents) - first)
        moments = np.zeros((count * n_columns, len(weights)))
        for index in range(count):
            for member in members[ends[first + index] : ends[first + index + 1]]:
                start, stop = groups.ends[member], groups.ends[member + 1]
                head, tail = _polynomials(groups, parents[first + index], member, side, degree)
                for column in range(n_columns * (stop > start)):
                    charged = _outer(charges[column, start:stop].reshape(1, -1), tail)
                    _add(np.dot(head, charged.T).reshape(-1), moments[index * n_columns + column])
        found = np.dot(moments, weights)
        for row in range(len(found)):
            _copy(
                found[row],
                0.0,
                1.0,
                charges[row % n_columns, groups.ends[parents[first + row // n_columns]] :],
            )


@compiled
def descend(
    groups: Groups,
    parents: Indices,
    ends: Indices,
    members: Indices,
    side: float,
    degree: int,
    weights: Matrix,
    sums: Matrix,
) -> None:
    """The transpose: interpolate each parent's sums at its members' places."""
    n_columns, rank = len(sums), weights.shape[1]
    for first in range(0, len(parents), PARENTS):
        count = min(PARENTS, len(parents) - first)
        found = np.empty((count * n_columns, rank))
        for row in range(len(found)):
            start = groups.ends[parents[first + row // n_columns]]
            _copy(sums[row % n_columns, start : start + rank], 0.0, 1.0, found[row])
        series = np.dot(found, weights.T)
        for index in range(count):
            for member in members[ends[first + index] : ends[first + index + 1]]:
                start, stop = groups.ends[member], groups.ends[member + 1]
                head, tail = _polynomials(groups, parents[first + index], member, side, degree)
                for column in range(n_columns * (stop > start)):
                    along = np.dot(series[index * n_columns + column].reshape(-1, degree).T, head)
                    target = sums[column, start:stop]
                    for order in range(degree):
                        for place in range(stop - start):
                            target[place] += along[order, place] * tail[order, place]
