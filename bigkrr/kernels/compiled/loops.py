"""Whole tiles, strip by strip: pack the rows, then measure, shape and multiply while a strip is in cache."""

from typing import Any

import numpy as np

from bigkrr.arrays import Matrix, Vector, aligned
from bigkrr.kernels.compiled.compiling import compiled
from bigkrr.kernels.compiled.packing import (
    GRAIN,
    PANEL_ROW_BYTES,
    RowPack,
    Shaping,
    VectorPack,
    find_centre,
    longest_expanded,
    pack_operand,
    pack_rows,
    pack_vectors,
    read_only,
    room_for_rows,
    room_for_vectors,
    round_up,
    shaping_of,
    unpack_sums,
)
from bigkrr.kernels.compiled.strips import (
    EXPANDED,
    STRIP_ROWS,
    measure_strip,
    multiply_stored_strip,
    multiply_strip,
    profile_strip,
)
from bigkrr.kernels.formula import Formula, Metric, Operands

DRAIN_STRIPS = 32  # A longer float32 sum would round more than its entries do.
BLAS_SIDE = 128  # From so many rows and columns on, BLAS multiplies faster than the strips do.
SQUARED = int(Metric.SQUARED)


def tile(formula: Formula, X: Matrix, Z: Matrix, dtype: Any) -> Matrix:
    out = aligned((len(X), len(Z)), dtype, np.empty)
    if min(*X.shape, len(Z)) < BLAS_SIDE or not _fill_by_blas(formula, X, Z, out):
        _fill(*room_for_rows(formula, X, Z, dtype), out)
    return out


def multiply(
    formula: Formula, X: Matrix, Z: Matrix, dtype: Any, reach: float, operands: Operands, symmetric: bool
) -> None:
    """Apply the tile to the operands. A `symmetric` tile has X = Z, and only its upper half is computed."""
    if symmetric:
        operands = Operands(operands.right, operands.row_sums, operands.right, operands.row_sums)
    *rows, strip = room_for_rows(formula, X, Z, dtype, reach)
    _multiply(*rows, strip, room_for_vectors(operands, dtype, strip.shape[1]), symmetric)


def there_and_back(
    formula: Formula, X: Matrix, Z: Matrix, right: Matrix, offset: Matrix, scale: Matrix
) -> tuple[Matrix, Matrix]:
    """V = T right and Tᵀ(offset + scale V), in float64. A strip spans the whole tile, and is computed once."""
    values, sums = np.zeros(offset.shape), np.zeros(right.shape)
    *rows, strip = room_for_rows(formula, X, Z, np.float64)
    vectors = room_for_vectors(Operands(right, values, offset, sums), np.float64, strip.shape[1])
    strips, scales = (
        aligned((len(vectors[4]), *strip.shape), np.float64, np.empty),
        np.zeros(vectors[5].shape),
    )
    _there_and_back(*rows, strips, vectors, read_only(scale), scales)
    return values, sums


def multiply_stored(stored: Matrix, operands: Operands) -> None:
    vectors = room_for_vectors(operands, stored.dtype, PANEL_ROW_BYTES // stored.itemsize)
    _multiply_stored(read_only(stored, stored.dtype), round_up(len(operands.right), GRAIN), vectors)


def _fill_by_blas(formula: Formula, X: Matrix, Z: Matrix, out: Matrix) -> bool:
    """False if the metric is no matrix product, or would lose digits as one."""
    longest, own = longest_expanded(formula, X.shape[1]), np.result_type(X, Z, out)
    if not longest and formula.metric != Metric.DOT:
        return False
    centre = np.zeros(X.shape[1])
    if longest:
        find_centre(read_only(Z, own), centre)

    def centred(A: Matrix) -> tuple[Matrix, Vector]:
        near = np.subtract(A, centre.astype(own), out=np.empty(A.shape, out.dtype))
        return near, np.vecdot(near, near) if longest else np.zeros(len(A), out.dtype)

    with np.errstate(over="ignore", invalid="ignore"):  # Callers refuse values that are not finite.
        left, row_squares = centred(X)
        right, column_squares = (left, row_squares) if Z is X else centred(Z)
        if not row_squares.max() <= longest:
            return False
        np.matmul(left, right.T, out=out)
    strip, factor = aligned((STRIP_ROWS, PANEL_ROW_BYTES // out.itemsize), out.dtype), -2 if longest else 1
    _finish(shaping_of(formula, out.dtype), out.dtype.type(factor), row_squares, column_squares, strip, out)
    return True


@compiled(inline="always")
def _compute(metric: int, shaping: Shaping, rows: Matrix, columns: Matrix, strip: Matrix) -> int:
    """Fill the strip, and say how much of its width."""
    is_far, width = metric == EXPANDED and rows[-1, 0] < 0, len(columns) * columns.shape[2]
    measure_strip((SQUARED if is_far else metric, shaping[1], rows[: len(rows) - is_far], columns, strip))
    profile_strip((*shaping, strip, width))
    return int(width)


@compiled
def _drain(recent: Matrix, total: Matrix) -> None:
    for target in range(recent.shape[0]):
        for column in range(recent.shape[1]):
            total[target, column] += recent[target, column]
            recent[target, column] = 0


@compiled
def _finish(
    shaping: Shaping, factor: float, row_squares: Vector, column_squares: Vector, strip: Matrix, out: Matrix
) -> None:
    """Turn a tile of dot products into kernel values."""
    for first in range(0, out.shape[0], STRIP_ROWS):
        height = min(STRIP_ROWS, out.shape[0] - first)
        for start in range(0, out.shape[1], strip.shape[1]):
            squares = column_squares[start : start + strip.shape[1]]
            for row in range(height):
                dots, values, square = out[first + row, start:], strip[row], row_squares[first + row]
                for column in range(len(squares)):
                    values[column] = square + squares[column] + factor * dots[column]
            profile_strip((*shaping, strip, len(squares)))
            _copy(strip, out, first, start)


@compiled
def _copy(strip: Matrix, out: Matrix, first: int, start: int) -> None:
    for row in range(min(STRIP_ROWS, len(out) - first)):
        source, target = strip[row], out[first + row, start:]
        for column in range(min(len(source), len(target))):
            target[column] = source[column]


@compiled
def _fill(metric: int, shaping: Shaping, room: RowPack, strip: Matrix, out: Matrix) -> None:
    rows, groups = pack_rows(room)
    lanes, panel = groups.shape[2], strip.shape[1]
    for start in range(0, out.shape[1], panel):
        columns = groups[start // lanes : (start + panel) // lanes]
        for index in range(len(rows)):
            _compute(metric, shaping, rows[index], columns, strip)
            _copy(strip, out, index * STRIP_ROWS, start)


@compiled
def _multiply(
    metric: int, shaping: Shaping, room: RowPack, strip: Matrix, vectors: VectorPack, symmetric: bool
) -> None:
    rows, groups = pack_rows(room)
    right, row_sums, left, column_sums, recent = pack_vectors(vectors)
    lanes, panel = groups.shape[2], strip.shape[1]
    for part in range(len(right)):
        start = part * panel
        columns = groups[start // lanes : (start + panel) // lanes]
        across, down = right[part], recent[part]
        for index in range(min(len(rows), (start + panel) // STRIP_ROWS) if symmetric else len(rows)):
            both_sides = index * STRIP_ROWS < start if symmetric else len(vectors[2]) > 0
            width = _compute(metric, shaping, rows[index], columns, strip)
            multiply_strip((both_sides, strip, 0, width, across, row_sums[index], left[index], down))
            if index % DRAIN_STRIPS == DRAIN_STRIPS - 1:
                _drain(down, column_sums[part])
        _drain(down, column_sums[part])
    unpack_sums(vectors)


@compiled
def _there_and_back(
    metric: int,
    shaping: Shaping,
    room: RowPack,
    strips: Matrix,
    vectors: VectorPack,
    scale: Matrix,
    scales: Matrix,
) -> None:
    rows, groups = pack_rows(room)
    right, row_sums, offsets, column_sums, _ = pack_vectors(vectors)
    pack_operand(scale, scales)
    lanes, panel, unused = groups.shape[2], strips.shape[2], np.zeros(row_sums.shape[1:])
    for index in range(len(rows)):
        sums, left = row_sums[index], offsets[index]
        for part in range(len(right)):
            columns, strip = groups[part * panel // lanes : (part + 1) * panel // lanes], strips[part]
            width = _compute(metric, shaping, rows[index], columns, strip)
            multiply_strip((False, strip, 0, width, right[part], sums, left, column_sums[part]))
        for target in range(len(left)):
            for row in range(STRIP_ROWS):
                left[target, row] += scales[index, target, row] * sums[target, row]
        for part in range(len(right) - 1, -1, -1):  # The latest is still in the cache.
            width = min(panel, len(groups) * lanes - part * panel)
            multiply_strip((True, strips[part], 0, width, right[part], unused, left, column_sums[part]))
    unpack_sums(vectors)


@compiled
def _multiply_stored(stored: Matrix, width: int, vectors: VectorPack) -> None:
    right, row_sums, left, column_sums, recent = pack_vectors(vectors)
    panel, two_sided = right.shape[2], len(vectors[2]) > 0
    for index in range(len(row_sums)):
        strip = stored[index * STRIP_ROWS : (index + 1) * STRIP_ROWS]
        sums, weights = row_sums[index], left[index]
        for part in range(len(right)):
            start = part * panel
            columns = min(panel, width - start)
            multiply_stored_strip(
                (two_sided, strip, start, columns, right[part], sums, weights, recent[part])
            )
            if index % DRAIN_STRIPS == DRAIN_STRIPS - 1 or index == len(row_sums) - 1:
                _drain(recent[part], column_sums[part])
    unpack_sums(vectors)
