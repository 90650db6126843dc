"""Columns whose numbers are no quantities, as their names and values show.

An ID names or counts the rows, and says nothing of new ones. Codes would lose their differences as numbers.
"""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bigkrr.arrays import Matrix, Vector
from bigkrr.data.tables.column_reader import ColumnReader, as_text
from bigkrr.data.tables.table import Table
from bigkrr.data.training.level_effects import linear_residuals, told_apart
from bigkrr.data.training.moments import Moments
from bigkrr.data.training.training_set import RowSample
from bigkrr.errors import InputError

THINGS = (
    "row|record|rec|line|entry|item|obs|observation|sample|case|order|invoice|ticket|transaction|serial|seq|sequence|"
    "customer|cust|client|user|member|account|patient|subject|participant|respondent|student|employee|person|"
    "passenger|product|listing|house|parcel|loan|policy|claim|booking|session|event|object|ref|reference|unique|s|sl|sr"
)
NAMED_AS_ID = re.compile(
    r"(.* )?(id|uid|uuid|guid|key|pk|identifier)( \d+)?|.* id .*|[fop]id|level 0|unnamed \d+( \d+)?"
    rf"|({THINGS}) ?(id|key|index|idx|number|num|no|nr|code|name)|(id|uuid) ({THINGS}|number|num|no|nr|code)"
    r"|[a-z]{3,}(?<![abmouv])(?<!ac|gr|br)(?<!lip|rap|val|sol)id"  # But not prepaid, centroid, liquid or hybrid.
)
# A measurement may have such a name too, as NO and ID_mm do.
NAMED_AS_COUNTER = re.compile(rf"(.* )?(no|nr|#)|(id|uuid) .*|{THINGS}|instant|index|idx|code|name|counter")
NAMED_AS_AXIS = re.compile(
    r"(.* )?([txyz]|time\w*|(step|tick|frame|epoch|iteration|period|cycle|generation|round|date|year|yr|quarter|month|"
    r"week|day|hour|minute|second|age|depth)s?)( (no|nr|#|index|idx|number|num|since .*|from .*|elapsed))?"
)

UNIQUE_SHARE = 0.95
LEAST_ROWS = 20  # Fewer may be in the target's order by chance.
TAIL = 2.0  # The steps in the first or last eighth of sorted values, over those between.
IRREGULAR = 0.3  # The change from one of the target's steps to the next, over their size.

FIRST_ROWS, FIRST_VALUES = 20_000, 1000
PADDED = r"^\s*0\d+\s*$|^\s*\d+\.\d*[1-9]0+\s*$"


def is_named_as_id(name: str) -> bool:
    return bool(NAMED_AS_ID.fullmatch(_words(name))) and not is_named_as_axis(name)


def is_named_as_counter(name: str) -> bool:
    """Whether a column is an ID if its values also look like one."""
    return bool(NAMED_AS_COUNTER.fullmatch(_words(name))) and not is_named_as_axis(name)


def may_be_id(name: str) -> bool:
    return is_named_as_id(name) or is_named_as_counter(name)


def is_named_as_axis(name: str) -> bool:
    return bool(NAMED_AS_AXIS.fullmatch(_words(name)))


def _words(name: str) -> str:
    """customerId, CUSTOMER_ID and "Customer ID." all as "customer id"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=[\d#])", " ", name)
    return " ".join(re.findall(r"[^\W_]+|#", spaced.lower()))


def are_ids(name: str, values: Vector) -> bool:
    """Whether a column's name and its numbers or codes, in the order of the rows, show it to be an ID."""
    values = values[~np.isnan(values)]
    if not _are_unique(values):
        return False
    is_dense = np.ptp(values) < 2 * len(values)
    return is_named_as_id(name) or (is_named_as_counter(name) and (is_dense or _rise(values)))


def find_ids(
    table: Table,
    features: Sequence[ColumnReader],
    named: Collection[str],
    moments: Moments,
    sample: RowSample,
) -> Iterator[int]:
    """The features that are IDs. Those that the user has `named` never are."""
    for index, reader in enumerate(features):
        if reader.name in named or reader.kind not in ("number", "text", "date") or not moments.count[index]:
            continue
        is_unnamed, (low, high) = reader.name in table.columns.unnamed, moments.ranges[index]
        if may_be_id(reader.name) or is_unnamed:
            is_time = reader.kind == "date" and (is_unnamed or "index" in reader.name.lower())
            values = sample.values[np.argsort(sample.rows), index]
            if not is_time and (
                reader.levels.are_unique or are_ids("id" if is_unnamed else reader.name, values)
            ):
                yield index
            elif is_unnamed and reader.kind == "number" and low in (0, 1) and _counts_rows(sample, index):
                yield index  # That of frames which were joined end to end.
        elif reader.kind == "number" and len(features) > 1 and not is_named_as_axis(reader.name):
            may_count = low.is_integer() and high.is_integer() and high - low + 1 >= LEAST_ROWS
            if may_count and _ranks_target(sample, index):
                name = shlex.quote(reader.name)
                raise InputError(
                    f'{table.name}: column "{reader.name}" counts the rows in the order of the target, as '
                    f"an ID in a sorted file does, and would leak it.\nLeave it out with --drop {name}. If new "
                    "rows have it with the same meaning, list it with the others in --features."
                )


def _are_unique(values: Vector) -> bool:
    """Whether these are whole numbers or codes, nearly all different. float64 loses the last digits of long ones."""
    if len(values) < 2 or (values != np.floor(values)).any():
        return False
    return len(np.unique(values)) >= UNIQUE_SHARE * len(values) or bool(np.abs(values).min() >= 2**53)


def _rise(values: Vector) -> bool:
    return bool(np.mean(np.diff(values) > 0) >= UNIQUE_SHARE)


def _counts_rows(sample: RowSample, index: int) -> bool:
    order = np.argsort(sample.rows)
    steps, distances = np.diff(sample.values[order, index]), np.diff(sample.rows[order])
    return bool(np.mean(steps >= distances) > 0.8)


def _ranks_target(sample: RowSample, index: int) -> bool:
    """Whether this column rises with the rows, and the file is sorted by a target.

    Sorted numbers have uneven steps, unlike a formula, and far larger ones at an end, unlike a running total.
    """
    order = np.argsort(sample.rows)
    values, steps = sample.values[order, index], np.diff(sample.y[order], axis=0)
    if len(values) < LEAST_ROWS or np.isnan(values).any() or not (_rise(values) and _are_unique(values)):
        return False
    if sample.has_labels:
        return 0 < int(np.count_nonzero(steps)) < min(len(np.unique(sample.y)), len(values) / 3)
    is_sorted = (steps >= 0).all(axis=0) != (steps <= 0).all(axis=0)
    slopes = np.abs(steps) / np.maximum(np.abs(np.diff(values)), 1)[:, None]
    changes, sizes = (np.median(np.abs(part), axis=0) for part in (np.diff(slopes, axis=0), slopes))
    first, *middle, last = (part.mean(axis=0) for part in np.array_split(np.abs(steps), 8))
    has_tail = np.maximum(first, last) >= TAIL * np.mean(middle, axis=0)
    return bool((is_sorted & (changes >= IRREGULAR * sizes) & has_tail).any())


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
