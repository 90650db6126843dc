"""Columns of codes that would lose their differences if they were read as numbers."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bigkrr.arrays import Matrix
from bigkrr.data.encoding.told_apart import linear_residuals, told_apart
from bigkrr.data.tables.cells import as_text

FIRST_ROWS, FIRST_VALUES = 20_000, 1000
PADDED = r"^\s*0\d+\s*$|^\s*\d+\.\d*[1-9]0+\s*$"


def have_letters(cells: pa.Array) -> bool:
    """Whether any cell is a code of letters and digits, other than a number or a time."""
    if not pa.types.is_string(cells.type):
        return False
    return bool(
        pc.any(pc.match_substring_regex(cells, r"^\s*([A-Za-z]+[-_]?\d+|\d+[-_]?[A-Za-z]+)\s*$")).as_py()
    )


def are_codes(cells: pa.Array, index: int, all_values: Matrix, y: Matrix, rule: str) -> bool:
    """Whether different cells have one value: recurring integers too long for float64, or 1.1 and 1.10, or 7
    and 07, which the target tells apart. The cells are those of the column `index` of the values.
    """
    cells, values, y = cells[:FIRST_ROWS], all_values[:FIRST_ROWS, index], y[:FIRST_ROWS]
    is_long = np.fmax.reduce(np.abs(values)) >= 2**53
    if not is_long and (rule == "merge" or not _may_have_twins(cells)):
        return False
    is_filled = ~np.isnan(values) & ~np.isnan(y).any(axis=1)
    coded = pc.utf8_trim_whitespace(as_text(cells.filter(is_filled))).dictionary_encode()
    codes = coded.indices.to_numpy()
    sets = pd.factorize(values[is_filled][np.unique(codes, return_index=True)[1]])[0]
    has_twin = np.bincount(sets, minlength=1)[sets] > 1
    twins = coded.dictionary.filter(has_twin)
    if 2 * len(sets) <= len(codes) and pc.any(pc.match_substring_regex(twins, r"^-?\d{16,}$")).as_py():
        return True
    if not pc.any(pc.match_substring_regex(twins, PADDED)).as_py():
        return False
    residuals = linear_residuals(all_values[:FIRST_ROWS][is_filled], y[is_filled, :4])
    return rule == "keep" or bool(told_apart(1.0 * codes, sets, residuals).any())


def _may_have_twins(cells: pa.Array) -> bool:
    """A quick look, which spares nearly all columns the test."""
    if not pa.types.is_string(cells.type) or 4 * len(distinct := cells.unique()) > 3 * len(cells):
        return False
    return any(re.search(PADDED, cell) for cell in distinct.drop_null()[:FIRST_VALUES].to_pylist())
