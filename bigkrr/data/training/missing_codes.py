"""Find numbers such as -9999 that stand for "missing", by how far they lie from all the others."""

import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, dense, is_sparse
from bigkrr.data.tables.spelling import are_among, codes_in
from bigkrr.data.training.moments import Moments
from bigkrr.data.training.training_set import EMPTY
from bigkrr.errors import InputError
from bigkrr.rows.sources import BlockMap, Rows, map_blocks

LAST_DAY = 253_402_214_400  # 9999-12-31, in seconds.
NINES = [10.0**digits - last for digits in range(3, 11) for last in (1, 0.1, 0.01)[: 1 + 2 * (digits < 7)]]
SMALL_CODES = [*NINES, 7777, 8888, 9997, 9998, 77777, 99997, 88888, 99998, 32767, 2**31 - 1]
FILL_VALUES = [
    *(10.0**power for power in (*range(6, 39), 99, 100)),
    2**63,
    9.96921e36,
    -EMPTY,
    3.4e38,
    sys.float_info.max,
]
CODES = [
    *(sign * code for code in (*SMALL_CODES, *FILL_VALUES) for sign in (-1, 1)),
    *(
        -99,
        -99.9,
        -99.99,
        -666,
        -777,
        -888,
        -997,
        -998,
        -1111,
        -5555,
        -6666,
        -999.25,
        -6999,
        -32768,
        -(2**31),
        65535,
        2**32 - 1,
        LAST_DAY,
    ),
]
LEAST_OTHERS = 8
FEW_VALUES, LEAST_STEP = 12, 0.3  # A ladder such as 9, 19, 49, 99, 999 has steps nearly as large as its last.
# The least gap between a code and the other values, in units of their range.
GAP_BELOW, GAP_ABOVE, GAP_PAST_A_TAIL, GAP_TO_A_FILL_VALUE = 2.0, 5.0, 20.0, 1e4
TAIL_SHARE = 0.85  # Of the range. So much of it on one side of the mean is a long tail.


class MissingCode(NamedTuple):
    column: int
    value: float
    others: tuple[float, float]  # The least and greatest of the column's other values.

    def error(self, place: str, is_date: bool = False) -> InputError:
        def shown(value: float, digits: int) -> str:
            if is_date:
                return str(np.datetime64(int(value), "s").astype("M8[D]"))
            return f"{value:.{digits}g}".replace("e+", "e")

        code, (low, high) = shown(self.value, 13), (shown(end, 6) for end in self.others)
        return InputError(
            f"{place} holds {code}, far from its other values ({low} to {high}), and looks like a code for "
            f'"missing".\nIf it is one, give --na-values {code}. If it is a real value, give --real-values {code}.'
        )


class CodeFinder:
    """Looks for codes in the blocks of a few columns."""

    def __init__(self, n_columns: int, real_values: Sequence[str], empty: float = np.nan) -> None:
        """`empty` marks a cell that has no value."""
        self._empty, self._distinct = empty, [np.zeros(0)] * n_columns
        real = [*codes_in(real_values), *codes_in(real_values, "date")]
        self._codes = np.array(CODES)[~are_among(np.array(CODES), real)]
        self._others = Moments(n_columns)
        self._seen = np.zeros((n_columns, len(self._codes)), bool)

    def add(self, values: Matrix) -> None:
        values = np.array(values, np.float64)
        values[values == self._empty] = np.nan
        ends = [float(extreme.reduce(values, axis=None)) for extreme in (np.fmin, np.fmax)]
        for index, code in enumerate(self._codes.tolist()):
            if ends[0] - 1e-6 * abs(code) <= code <= ends[1] + 1e-6 * abs(code):
                is_code = are_among(values, [code])
                self._seen[:, index] |= is_code.any(axis=0)
                values[is_code] = np.nan
        self._others.add(values)
        for index, known in enumerate(self._distinct):
            if len(known) <= FEW_VALUES:
                self._distinct[index] = np.union1d(known, values[~np.isnan(values[:, index]), index])[
                    : FEW_VALUES + 1
                ]

    def merge(self, later: "CodeFinder") -> None:
        self._seen |= later._seen
        self._others.merge(later._others)
        for index, known in enumerate(self._distinct):
            self._distinct[index] = np.union1d(known, later._distinct[index])[: FEW_VALUES + 1]

    def _continues_ladder(self, column: int, code: float) -> bool:
        """Whether a code is the next of a few positive values that grow by large factors."""
        rungs = self._distinct[column]
        if len(rungs) > FEW_VALUES or not 0 < rungs[0] <= rungs[-1] < code or len(rungs) < 3:
            return False
        return bool(
            np.diff(np.log(rungs)).max() >= LEAST_STEP * np.log(code / rungs[-1]) > 0
            and rungs[-1] > 10 * rungs[0]
        )

    def found(self) -> MissingCode | None:
        others = self._others
        for column in np.flatnonzero(
            (others.count >= LEAST_OTHERS) & (np.ptp(others.ranges, axis=1) > 0)
        ).tolist():
            low, high = others.ranges[column].tolist()
            for code in sorted(self._codes[self._seen[column]].tolist(), key=abs):
                end, least = (low, GAP_BELOW) if code < low else (high, GAP_ABOVE)
                if self._continues_ladder(column, code):
                    break
                if is_fill_value := abs(code) in FILL_VALUES:
                    least = GAP_TO_A_FILL_VALUE
                elif abs(end - others.mean[column]) > TAIL_SHARE * (high - low):
                    least = GAP_PAST_A_TAIL
                if (code < 0 <= low and not is_fill_value) or max(low - code, code - high) > least * (
                    high - low
                ):
                    return MissingCode(column, code, (low, high))
                low, high = min(low, code), max(high, code)  # It is a value like the others.
        return None


def find_code(
    parts: Sequence[Rows],
    real_values: Sequence[str],
    ranges: Matrix | None = None,
    skipped: Iterable[int] = (),
    empty: float = np.nan,
    mapper: BlockMap = map_blocks,
) -> MissingCode | None:
    """The first code in the columns of these matrices. Known `ranges` of the first one spare a pass over it."""
    ends = [] if ranges is None else [ranges.T]
    for rows in parts[ranges is not None :]:
        ends += mapper(rows, partial(_ends, empty))
    is_suspect: Any = are_among(np.concatenate(ends), CODES).any(axis=0)
    is_suspect[list(skipped)] = False
    if not len(suspects := np.flatnonzero(is_suspect)):
        return None
    finder = CodeFinder(len(suspects), real_values, empty)
    for rows in parts:
        for found in mapper(rows, partial(_searched, suspects, real_values, empty)):
            finder.merge(found)
    code = finder.found()
    return code and code._replace(column=int(suspects[code.column]))


def refuse_codes(given: Rows, parts: list[Rows], real: Sequence[str], ranges: Matrix | None = None) -> None:
    if code := find_code(parts, real, ranges):
        for span in given.spans():
            rows, columns = cells_holding(given.read(span), [code.value])
            for row in rows[columns == code.column]:
                raise code.error(
                    f"{given.name}, row {span.start + row} (counting from 0): column {code.column}"
                )


def cells_holding(block: Block, codes: Sequence[float]) -> tuple[Any, ...]:
    """The rows and the columns of the cells that hold these numbers."""
    if not is_sparse(block):
        return np.nonzero(are_among(block, codes))
    cells = block.tocoo()
    return tuple(axis[are_among(cells.data, codes)] for axis in (cells.row, cells.col))


def _searched(columns: Indices, real_values: Sequence[str], empty: float, block: Block) -> CodeFinder:
    finder = CodeFinder(len(columns), real_values, empty)
    finder.add(dense(block[:, columns]))
    return finder


def _ends(empty: float, block: Matrix) -> Matrix:
    if isinstance(block, np.ndarray):
        return np.array([block.min(axis=0, initial=np.inf, where=block != empty), block.max(axis=0)])
    return np.array([end(axis=0).toarray().ravel() for end in (block.min, block.max)])
