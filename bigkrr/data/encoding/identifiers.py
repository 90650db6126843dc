"""Columns that name or count the rows, and say nothing of new ones."""

import shlex
from collections.abc import Iterator

import numpy as np

from bigkrr.arrays import Vector
from bigkrr.data.encoding.column_names import is_named_as_axis, is_named_as_counter, is_named_as_id, may_be_id
from bigkrr.data.encoding.moments import Moments
from bigkrr.data.encoding.row_sample import RowSample
from bigkrr.data.encoding.scanning import TableScan
from bigkrr.errors import InputError

UNIQUE_SHARE = 0.95
LEAST_ROWS = 20  # Fewer may be in the target's order by chance.
TAIL = 2.0  # The steps in the first or last eighth of sorted values, over those between.
IRREGULAR = 0.3  # The change from one of the target's steps to the next, over their size.


def are_ids(name: str, values: Vector) -> bool:
    """Whether a column's name and its numbers or codes, in the order of the rows, show it to be an ID."""
    values = values[~np.isnan(values)]
    if not _are_unique(values):
        return False
    is_dense = np.ptp(values) < 2 * len(values)
    return is_named_as_id(name) or (is_named_as_counter(name) and (is_dense or _rise(values)))


def find_ids(scan: TableScan, moments: Moments, sample: RowSample) -> Iterator[int]:
    """The features that are IDs. Those that the user has named never are."""
    for index, reader in enumerate(scan.features):
        if (
            reader.name in scan.named
            or reader.kind not in ("number", "text", "date")
            or not moments.count[index]
        ):
            continue
        is_unnamed, (low, high) = reader.name in scan.table.columns.unnamed, moments.ranges[index]
        if may_be_id(reader.name) or is_unnamed:
            is_time = reader.kind == "date" and (is_unnamed or "index" in reader.name.lower())
            values = sample.values[np.argsort(sample.rows), index]
            if not is_time and (
                reader.levels.are_unique or are_ids("id" if is_unnamed else reader.name, values)
            ):
                yield index
            elif is_unnamed and reader.kind == "number" and low in (0, 1) and _counts_rows(sample, index):
                yield index  # That of frames which were joined end to end.
        elif reader.kind == "number" and len(scan.features) > 1 and not is_named_as_axis(reader.name):
            may_count = low.is_integer() and high.is_integer() and high - low + 1 >= LEAST_ROWS
            if may_count and _ranks_target(sample, index):
                name = shlex.quote(reader.name)
                raise InputError(
                    f'{scan.table.name}: column "{reader.name}" counts the rows in the order of the target, as '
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
