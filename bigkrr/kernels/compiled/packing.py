"""Rows and operands, laid out as the loops walk them.

Python only finds the room, and compiled code fills it. So a tile takes one call: each return from one, and even
`np.zeros`, has to wait for the interpreter's lock.
"""

import math
import threading
from itertools import accumulate
from typing import Any

import numpy as np

from bigkrr.arrays import LINE_BYTES, Matrix, Vector, aligned, read_only_view
from bigkrr.kernels.compiled.compiling import compiled
from bigkrr.kernels.compiled.simd import REGISTER_BYTES
from bigkrr.kernels.compiled.strips import EXPANDED, GROUP_REGISTERS, LOG2_E, SCALED, STRIP_ROWS
from bigkrr.kernels.formula import Formula, Metric, Operands, Profile

GRAIN = 64  # Columns are padded to a multiple of this, which every vector width divides.
PANEL_ROW_BYTES = 2048  # The width of a strip.
PANEL_BYTES = 400_000  # The packed columns of one panel stay in the L2 cache.
DIFFERENCE_COLUMNS = 32  # Past this, a Gaussian goes through dot products where they keep their digits.
SAFE_EXPONENT = 500.0  # The largest γ‖x‖² for that: an entry's relative error is about ε times it.
FEWEST_EXPANDED = 3  # Columns. With fewer, differences are as quick.
CENTRE_ROWS = 32
REUSED_BYTES = 2_000_000
# Those with a finite slope at 0, so that a squared distance's rounding is not magnified.
SMOOTH = (Profile.DECAY, Profile.MATERN_3, Profile.MATERN_5, Profile.RATIONAL)

Shaping = tuple[int, Vector, int]  # The profile, its constants and its degree.
# X, Z, their centre, the room for the strips of X and the groups of Z, and the squared lengths to expand and to shift.
RowPack = tuple[Matrix, Matrix, Vector, Matrix, Matrix, float, float]
# The fields of `Operands`, the room for each, and that for the column sums until they are drained.
VectorPack = tuple[Matrix, Matrix, Matrix, Matrix, Matrix, Matrix, Matrix, Matrix, Matrix]

_reused, _ZEROS = threading.local(), memoryview(bytes(REUSED_BYTES))


def room_for_rows(
    formula: Formula, X: Matrix, Z: Matrix, dtype: Any, reach: float = 0.0
) -> tuple[int, Shaping, RowPack, Matrix]:
    """The leading arguments of the loops that compute a tile. The last is a strip, and `reach` is `Engine`'s."""
    width, itemsize = X.shape[1], np.dtype(dtype).itemsize
    longest, own = longest_expanded(formula, width, reach), np.result_type(X, Z, np.float32)
    # Distances do not change under a shift, and rounding to float32 or a dot product would lose them far out.
    is_low_precision = itemsize == 4 and formula.metric in (Metric.SQUARED, Metric.ABSOLUTE)
    farthest = np.inf if is_low_precision else SAFE_EXPONENT**2 / _slope(formula) if longest else 0.0
    height = width + (bool(longest) or formula.metric == Metric.TANIMOTO)
    lanes = GROUP_REGISTERS * REGISTER_BYTES // itemsize
    panel = min(PANEL_ROW_BYTES, PANEL_BYTES // width) // itemsize // GRAIN * GRAIN
    rows, groups, strip, centre = _zeros(
        "rows",
        ((-(-len(X) // STRIP_ROWS), height, STRIP_ROWS), dtype),
        ((round_up(len(Z), GRAIN) // lanes, height, lanes), dtype),
        ((STRIP_ROWS, max(panel, GRAIN)), dtype),
        ((width,), np.float64),
    )
    room = read_only(X, own), read_only(Z, own), centre, rows, groups, longest, farthest
    metric = EXPANDED if longest else formula.metric + SCALED * (formula.difference_scale is not None)
    return metric, shaping_of(formula, dtype), room, strip


def room_for_vectors(operands: Operands, dtype: Any, panel: int) -> Any:
    """Allocate a `VectorPack`: by panel across the tile, and by strip down it."""
    right, row_sums, left, column_sums = (
        read_only(operands.right),
        operands.row_sums,
        operands.left,
        operands.column_sums,
    )
    if left is None or column_sums is None:
        left, column_sums = right[:0], row_sums[:0]
    across, down = (
        (-(-len(V) // lanes), V.shape[1], lanes) for V, lanes in ((right, panel), (row_sums, STRIP_ROWS))
    )
    room = _zeros(
        "vectors", (across, dtype), (down, np.float64), (down, dtype), (across, np.float64), (across, dtype)
    )
    return right, row_sums, read_only(left), column_sums, *room


def longest_expanded(formula: Formula, n_columns: int, reach: float = 0.0) -> float:
    """The squared distance from the centre, up to which a row's distances may come from dot products."""
    if formula.metric != Metric.SQUARED or formula.profile not in SMOOTH or n_columns < FEWEST_EXPANDED:
        return 0.0
    if formula.difference_scale is not None:
        return 0.0
    is_wide = formula.profile == Profile.DECAY and n_columns > DIFFERENCE_COLUMNS
    return min((SAFE_EXPONENT if is_wide else reach) / _slope(formula), 1e30)


def shaping_of(formula: Formula, dtype: Any) -> Shaping:
    scale = formula.scale * (-LOG2_E if formula.profile == Profile.DECAY else 1)
    by_column = () if formula.difference_scale is None else formula.difference_scale
    return (
        int(formula.profile),
        np.array([scale, formula.offset, -formula.exponent, *by_column], dtype),
        int(formula.degree),
    )


def read_only(array: Matrix, dtype: Any = np.float64) -> Matrix:
    """numba compiles again for each layout and writability; this leaves one."""
    return read_only_view(np.ascontiguousarray(array, dtype))


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def _zeros(purpose: str, *wanted: tuple[tuple[int, ...], Any]) -> list[Matrix]:
    """Aligned arrays of these shapes and types, which last until this thread asks again for that purpose.

    Small ones use the same memory each time: a Dask worker gives freed memory back, and takes it again page by page.
    """
    ends = list(
        accumulate(
            (round_up(math.prod(shape) * np.dtype(kind).itemsize, LINE_BYTES) for shape, kind in wanted),
            initial=0,
        )
    )
    if ends[-1] > REUSED_BYTES:
        memory = aligned((ends[-1],), np.uint8)
    else:
        if not hasattr(_reused, purpose):
            setattr(_reused, purpose, aligned((REUSED_BYTES,), np.uint8))
        memory = getattr(_reused, purpose)
        memory.data[: ends[-1]] = _ZEROS[: ends[-1]]
    return [np.ndarray(shape, kind, memory, end) for (shape, kind), end in zip(wanted, ends, strict=False)]


def _slope(formula: Formula) -> float:
    return max(float(formula.scale * max(formula.exponent, 1)), 1e-300)


@compiled(inline="always")
def pack_rows(room: RowPack) -> tuple[Matrix, Matrix]:
    """A strip within reach holds −2x. The others are marked by a negative squared length."""
    X, Z, centre, rows, groups, longest, farthest = room
    if farthest:
        find_centre(Z, centre)
    while _pack(X, centre, rows) > farthest > 0:  # The shift itself would cost digits.
        longest, farthest = -1.0, 0.0
        for column in range(len(centre)):
            centre[column] = 0
    _pack(Z, centre, groups)
    if longest:
        _expand(rows, longest)
    return rows, groups


@compiled(inline="always")
def pack_vectors(room: VectorPack) -> tuple[Matrix, Matrix, Matrix, Matrix, Matrix]:
    pack_operand(room[0], room[4])
    pack_operand(room[2], room[6])
    return room[4:]


@compiled(inline="always")
def unpack_sums(room: VectorPack) -> None:
    _add_unpacked(room[5], room[1])
    _add_unpacked(room[7], room[3])


@compiled
def find_centre(Z: Matrix, centre: Vector) -> None:
    """The mean of a few rows."""
    step = 1 + len(Z) // CENTRE_ROWS
    for column in range(len(centre)):
        total = 0.0
        for row in range(0, len(Z), step):
            total += Z[row, column]
        centre[column] = total / -(-len(Z) // step)


@compiled
def pack_operand(V: Matrix, out: Matrix) -> None:
    """Lay an operand out as (n_groups, targets, lanes), with neighbouring rows side by side."""
    group = lane = 0
    for row in range(len(V)):
        for target in range(V.shape[1]):
            out[group, target, lane] = V[row, target]
        group, lane = (group, lane + 1) if lane + 1 < out.shape[2] else (group + 1, 0)


@compiled
def _pack(X: Matrix, centre: Vector, out: Matrix) -> float:
    """X − centre, as an operand is. If there is room, the squared lengths follow; it returns the largest."""
    width, lanes, largest = X.shape[1], out.shape[2], 0.0
    for group in range(len(out)):
        for lane in range(min(lanes, len(X) - group * lanes)):
            square = 0.0
            for column in range(width):
                out[group, column, lane] = X[group * lanes + lane, column] - centre[column]
                square += np.float64(out[group, column, lane]) ** 2
            if out.shape[1] > width:
                out[group, width, lane], largest = square, max(largest, square)
    return largest


@compiled
def _expand(rows: Matrix, longest: float) -> None:
    for strip in range(len(rows)):
        is_near = True
        for lane in range(STRIP_ROWS):
            is_near &= rows[strip, -1, lane] <= longest
        for column in range(rows.shape[1] - 1 if is_near else 0):
            for lane in range(STRIP_ROWS):
                rows[strip, column, lane] *= -2
        if not is_near:
            rows[strip, -1, 0] = -1


@compiled
def _add_unpacked(sums: Matrix, out: Matrix) -> None:
    group = lane = 0
    for row in range(len(out)):
        for target in range(out.shape[1]):
            out[row, target] += sums[group, target, lane]
        group, lane = (group, lane + 1) if lane + 1 < sums.shape[2] else (group + 1, 0)
