"""Columns that name or count the rows, and say nothing of new ones."""

import re
import shlex
from collections.abc import Iterator

import numpy as np

from bigkrr.arrays import Vector
from bigkrr.data.encoding.column_names import is_named_as_axis, is_named_as_id
from bigkrr.data.encoding.moments import Moments
from bigkrr.data.encoding.row_sample import RowSample
from bigkrr.data.encoding.scanning import Scan
from bigkrr.errors import InputError

UNIQUE_SHARE = 0.95
LEAST_ROWS = 20  # Fewer may be in the target's order by chance.
IRREGULAR = 0.3  # The change from one of the target's steps to the next, over their size.


def are_ids(values: Vector) -> bool:
    """Whether these are whole numbers or codes, nearly all different. float64 loses the last digits of long ones."""
    values = values[~np.isnan(values)]
    is_unique = len(np.unique(values)) >= UNIQUE_SHARE * len(values) or np.abs(values).min() >= 2**53
    return len(values) > 1 and is_unique and bool((values == np.floor(values)).all())


def find_ids(scan: Scan, moments: Moments, sample: RowSample) -> Iterator[int]:
    """The features that are IDs. Those that the user has named never are."""
    deviations = moments.deviation
    for index, reader in enumerate(scan.features):
        if (
            reader.name in scan.named
            or reader.kind not in ("number", "text", "date")
            or not moments.count[index]
        ):
            continue
        is_unnamed, (low, high) = reader.name in scan.table.columns.unnamed, moments.ranges[index]
        if is_named_as_id(reader.name) or is_unnamed:
            is_time = reader.kind == "date" and (is_unnamed or "index" in reader.name.lower())
            if not is_time and (reader.levels.are_unique or are_ids(sample.values[:, index])):
                yield index
            elif is_unnamed and reader.kind == "number" and low in (0, 1) and _counts_rows(sample, index):
                yield index  # That of frames which were joined end to end.
        elif reader.kind == "number" and len(scan.features) > 1 and not is_named_as_axis(reader.name):
            may_count = (
                low.is_integer() and high.is_integer() and LEAST_ROWS <= high - low + 1 <= 2 * scan.n_rows
            )
            is_even = abs(deviations[index] * 12**0.5 - (high - low)) < 0.2 * (high - low)
            if may_count and is_even and _ranks_target(sample, index):
                if not re.fullmatch(r"column\d+|\d+", reader.name):
                    name = shlex.quote(reader.name)
                    raise InputError(
                        f'{scan.table.name}: column "{reader.name}" counts the rows in the order of the target, as '
                        f"an ID in a sorted file does, and would leak it.\nLeave it out with --drop {name}. If new "
                        "rows have it with the same meaning, list it with the others in --features."
                    )
                yield index


def _counts_rows(sample: RowSample, index: int) -> bool:
    order = np.argsort(sample.rows)
    steps, distances = np.diff(sample.values[order, index]), np.diff(sample.rows[order])
    return bool(np.mean(steps >= distances) > 0.8)


def _ranks_target(sample: RowSample, index: int) -> bool:
    """Whether a target is in this column's order with the uneven steps of sorted values, which no formula has."""
    if len(values := sample.values[:, index]) < LEAST_ROWS or np.isnan(values).any() or not are_ids(values):
        return False
    values, first = np.unique(values, return_index=True)
    slopes = np.diff(sample.y[first], axis=0) / np.diff(values)[:, None]
    if sample.has_labels:
        return 0 < int(np.count_nonzero(slopes)) < min(len(np.unique(sample.y)), len(values) / 3)
    is_sorted = (slopes >= 0).all(axis=0) != (slopes <= 0).all(axis=0)
    changes, sizes = (np.median(np.abs(steps), axis=0) for steps in (np.diff(slopes, axis=0), slopes))
    return bool((is_sorted & (changes >= IRREGULAR * sizes)).any())
