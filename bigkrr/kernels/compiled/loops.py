"""Whole tiles, strip by strip: pack the rows, then measure, shape and multiply while a strip is in cache."""

import math
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix
from bigkrr.kernels.compiled.compiling import compiled
from bigkrr.kernels.compiled.simd import REGISTER_BYTES
from bigkrr.kernels.compiled.strips import (
    GROUP_REGISTERS,
    LOG2_E,
    STRIP_ROWS,
    measure_strip,
    multiply_strip,
    profile_strip,
)
from bigkrr.kernels.formula import Formula, Metric, Profile
from bigkrr.kernels.operands import Operands

GRAIN = 64  # Columns are padded to a multiple of this, which every vector width divides.
PANEL_ROW_BYTES = 2048  # The width of a strip.
PANEL_BYTES = 400_000  # The packed columns of one panel stay in the L2 cache.
DRAIN_STRIPS = 32  # A longer float32 sum would round more than its entries do.
DIFFERENCE_COLUMNS = 32  # Past this, a Gaussian goes through dot products where they keep their digits.
SAFE_EXPONENT = 500.0  # The largest γ‖x‖² for that: an entry's relative error is about ε times it.


def tile(formula: Formula, X: Matrix, Z: Matrix, dtype: Any) -> Matrix:
    out = np.empty((len(X), len(Z)), dtype)
    _fill(*_prepare(formula, X, Z, dtype), out)
    return out


def multiply(formula: Formula, X: Matrix, Z: Matrix, dtype: Any, operands: Operands, symmetric: bool) -> None:
    """Apply the tile to the operands. A `symmetric` tile has X = Z, and only its upper half is computed."""
    if symmetric:
        operands = Operands(operands.right, operands.row_sums, operands.right, operands.row_sums)
    prepared = _prepare(formula, X, Z, dtype)
    packed = _PackedOperands(operands, dtype, panel=prepared[-1].shape[1])
    _multiply(*prepared, *packed.arrays, packed.two_sided, symmetric)
    packed.add_to(operands)


def there_and_back(
    formula: Formula, X: Matrix, Z: Matrix, right: Matrix, offset: Matrix, scale: Matrix
) -> tuple[Matrix, Matrix]:
    """V = T right and Tᵀ(offset + scale V), in float64. A strip spans the whole tile, and is computed once."""
    *prepared, strip = _prepare(formula, X, Z, np.float64)
    origin = np.zeros(right.shape[1])
    across = _packed(right, origin, strip.shape[1], strip.shape[1], np.float64)
    offsets, scales = (_packed(part, origin, STRIP_ROWS, STRIP_ROWS, np.float64) for part in (offset, scale))
    strips = aligned_zeros((len(across), *strip.shape), np.float64)
    row_sums, column_sums = (aligned_zeros(part.shape, np.float64) for part in (offsets, across))
    _there_and_back(*prepared, strips, across, offsets, scales, row_sums, column_sums)
    values, sums = np.zeros(offset.shape), np.zeros(right.shape)
    _add_unpacked(row_sums, values)
    _add_unpacked(column_sums, sums)
    return values, sums


def multiply_stored(stored: Matrix, operands: Operands) -> None:
    panel = PANEL_ROW_BYTES // stored.itemsize
    packed = _PackedOperands(operands, stored.dtype, panel)
    width = _round_up(len(operands.right), GRAIN)
    _multiply_stored(_read_only(stored), width, *packed.arrays, packed.two_sided)
    packed.add_to(operands)


def _prepare(formula: Formula, X: Matrix, Z: Matrix, dtype: Any) -> tuple[Any, ...]:
    """The leading arguments of `_fill` and `_multiply`."""
    n_columns, itemsize = X.shape[1], np.dtype(dtype).itemsize
    metric, scale = formula.metric, formula.scale
    group = GROUP_REGISTERS * REGISTER_BYTES // itemsize
    by_dots = metric == Metric.SQUARED and formula.profile == Profile.DECAY and n_columns > DIFFERENCE_COLUMNS
    # Distances do not change under a shift, and rounding to float32 or a dot product would lose them far out.
    shifts = metric in (Metric.SQUARED, Metric.ABSOLUTE) and (by_dots or itemsize == 4)
    centre = Z[:: 1 + len(Z) // 32].mean(axis=0, dtype=np.float64) if shifts else np.zeros(n_columns)
    spare = 2 if by_dots else int(metric == Metric.TANIMOTO)
    rows = _packed(X, centre, STRIP_ROWS, STRIP_ROWS, dtype, spare)
    groups = _packed(Z, centre, group, GRAIN, dtype, spare)
    for part in (rows, groups) if metric == Metric.TANIMOTO else ():
        part[:, -1] = np.einsum("gpl,gpl->gl", part, part)
    if by_dots:
        row_squares, column_squares = (np.einsum("gpl,gpl->gl", part, part) for part in (rows, groups))
        if scale * max(row_squares.max(), column_squares.max()) > SAFE_EXPONENT:
            rows = _packed(X, np.zeros(n_columns) if itemsize == 8 else centre, STRIP_ROWS, STRIP_ROWS, dtype)
            groups = _packed(Z, np.zeros(n_columns) if itemsize == 8 else centre, group, GRAIN, dtype)
        else:  # (x, ‖x‖², −½)·(z, −½, ‖z‖²) = −½‖x − z‖²
            rows[:, -2], rows[:, -1], groups[:, -2], groups[:, -1] = row_squares, -0.5, -0.5, column_squares
            metric, scale = Metric.DOT, -2 * scale
    if formula.profile == Profile.DECAY:
        scale *= -LOG2_E
    panel = min(PANEL_ROW_BYTES, PANEL_BYTES // n_columns) // itemsize // GRAIN * GRAIN
    strip = aligned_zeros((STRIP_ROWS, max(panel, GRAIN)), dtype)
    constants = np.array([scale, formula.offset, -formula.exponent], dtype)
    return int(metric), int(formula.profile), constants, int(formula.degree), rows, groups, strip


class _PackedOperands:
    """Operands cut as the loops walk them: by strip down the tile, and by panel across it."""

    def __init__(self, operands: Operands, dtype: Any, panel: int) -> None:
        n_rows, n_targets = operands.row_sums.shape
        origin = np.zeros(n_targets)
        right = _packed(operands.right, origin, panel, panel, dtype)
        self._row_sums = aligned_zeros((-(-n_rows // STRIP_ROWS), n_targets, STRIP_ROWS), np.float64)
        self._column_sums = np.zeros(right.shape)
        self.two_sided = operands.left is not None
        left = operands.row_sums if operands.left is None else operands.left
        self.arrays = (
            right,
            self._row_sums,
            _packed(left, origin, STRIP_ROWS, STRIP_ROWS, dtype),
            aligned_zeros(right.shape, dtype),
            self._column_sums,
        )

    def add_to(self, operands: Operands) -> None:
        _add_unpacked(self._row_sums, operands.row_sums)
        if operands.column_sums is not None:
            _add_unpacked(self._column_sums, operands.column_sums)


def _packed(X: Matrix, centre: Matrix, lanes: int, multiple: int, dtype: Any, spare: int = 0) -> Matrix:
    """X − centre as (n_groups, p + spare, lanes): neighbouring rows side by side, padded with zeros."""
    packed = aligned_zeros((_round_up(len(X), multiple) // lanes, X.shape[1] + spare, lanes), dtype)
    _pack(_read_only(X), centre, packed)
    return packed


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> Matrix:
    """Zeros on a cache line's edge: a vector that straddles two lines loads at half the speed."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.__array_interface__["data"][0] % 64)


def _read_only(array: Matrix) -> Matrix:
    """numba compiles again for each layout and writability; this leaves one."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def _round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


@compiled
def _pack(X: Matrix, centre: Matrix, packed: Matrix) -> None:
    lanes = packed.shape[2]
    for group in range(packed.shape[0]):
        for lane in range(min(lanes, X.shape[0] - group * lanes)):
            for column in range(X.shape[1]):
                packed[group, column, lane] = X[group * lanes + lane, column] - centre[column]


@compiled
def _add_unpacked(packed: Matrix, out: Matrix) -> None:
    lanes = packed.shape[2]
    for group in range(packed.shape[0]):
        for lane in range(min(lanes, out.shape[0] - group * lanes)):
            for column in range(out.shape[1]):
                out[group * lanes + lane, column] += packed[group, column, lane]


@compiled
def _drain(recent: Matrix, total: Matrix) -> None:
    for target in range(recent.shape[0]):
        for column in range(recent.shape[1]):
            total[target, column] += recent[target, column]
            recent[target, column] = 0


@compiled
def _fill(
    metric: int,
    profile: int,
    constants: Matrix,
    degree: int,
    rows: Matrix,
    groups: Matrix,
    strip: Matrix,
    out: Matrix,
) -> None:
    lanes, panel = groups.shape[2], strip.shape[1]
    for start in range(0, out.shape[1], panel):
        columns = groups[start // lanes : (start + panel) // lanes]
        width = min(panel, out.shape[1] - start)
        for index in range(len(rows)):
            measure_strip((metric, rows[index], columns, strip))
            profile_strip((profile, constants, degree, strip, len(columns) * lanes))
            for row in range(min(STRIP_ROWS, out.shape[0] - index * STRIP_ROWS)):
                source, target = strip[row], out[index * STRIP_ROWS + row, start:]
                for column in range(width):
                    target[column] = source[column]


@compiled
def _multiply(
    metric: int,
    profile: int,
    constants: Matrix,
    degree: int,
    rows: Matrix,
    groups: Matrix,
    strip: Matrix,
    right: Matrix,
    row_sums: Matrix,
    left: Matrix,
    recent: Matrix,
    column_sums: Matrix,
    two_sided: bool,
    symmetric: bool,
) -> None:
    lanes, panel = groups.shape[2], strip.shape[1]
    for part in range(len(right)):
        start = part * panel
        columns = groups[start // lanes : (start + panel) // lanes]
        width = len(columns) * lanes
        across, down = right[part], recent[part]
        for index in range(min(len(rows), (start + panel) // STRIP_ROWS) if symmetric else len(rows)):
            both_sides = index * STRIP_ROWS < start if symmetric else two_sided
            measure_strip((metric, rows[index], columns, strip))
            profile_strip((profile, constants, degree, strip, width))
            multiply_strip((both_sides, strip, 0, width, across, row_sums[index], left[index], down))
            if index % DRAIN_STRIPS == DRAIN_STRIPS - 1:
                _drain(down, column_sums[part])
        _drain(down, column_sums[part])


@compiled
def _there_and_back(
    metric: int,
    profile: int,
    constants: Matrix,
    degree: int,
    rows: Matrix,
    groups: Matrix,
    strips: Matrix,
    right: Matrix,
    offsets: Matrix,
    scales: Matrix,
    row_sums: Matrix,
    column_sums: Matrix,
) -> None:
    lanes, panel = groups.shape[2], strips.shape[2]
    left, unused = np.zeros(row_sums.shape[1:]), np.zeros(row_sums.shape[1:])
    for index in range(len(rows)):
        sums = row_sums[index]
        for part in range(len(right)):
            columns, strip = groups[part * panel // lanes : (part + 1) * panel // lanes], strips[part]
            width = len(columns) * lanes
            measure_strip((metric, rows[index], columns, strip))
            profile_strip((profile, constants, degree, strip, width))
            multiply_strip((False, strip, 0, width, right[part], sums, left, column_sums[part]))
        for target in range(len(left)):
            for row in range(STRIP_ROWS):
                left[target, row] = (
                    offsets[index, target, row] + scales[index, target, row] * sums[target, row]
                )
        for part in range(len(right) - 1, -1, -1):  # The latest is still in the cache.
            width = min(panel, len(groups) * lanes - part * panel)
            multiply_strip((True, strips[part], 0, width, right[part], unused, left, column_sums[part]))


@compiled
def _multiply_stored(
    stored: Matrix,
    width: int,
    right: Matrix,
    row_sums: Matrix,
    left: Matrix,
    recent: Matrix,
    column_sums: Matrix,
    two_sided: bool,
) -> None:
    panel = right.shape[2]
    for index in range(len(row_sums)):
        strip = stored[index * STRIP_ROWS : (index + 1) * STRIP_ROWS]
        sums, weights = row_sums[index], left[index]
        for part in range(len(right)):
            start = part * panel
            columns = min(panel, width - start)
            multiply_strip((two_sided, strip, start, columns, right[part], sums, weights, recent[part]))
            if index % DRAIN_STRIPS == DRAIN_STRIPS - 1 or index == len(row_sums) - 1:
                _drain(recent[part], column_sums[part])
