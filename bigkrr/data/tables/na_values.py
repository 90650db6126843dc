"""The numbers and dates that `--na-values` declares to be empty cells."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np

from bigkrr.arrays import Matrix

SINGLE_ROUNDING = 2e-7  # 9.96921e36 and -999.9 are usually stored as float32.


def codes_in(entries: Iterable[str], kind: str = "number") -> list[float]:
    """The entries that are numbers; or, for a column of dates, the seconds of those that are ISO dates."""
    codes = []
    for entry in entries:
        with suppress(ValueError):
            is_date = kind == "date"
            codes.append(
                datetime.fromisoformat(entry).replace(tzinfo=UTC).timestamp() if is_date else float(entry)
            )
    return codes


def are_among(values: Matrix, codes: Iterable[float]) -> Matrix:
    """Whether each value is one of these numbers."""
    found = np.zeros(values.shape, bool)
    for code in map(np.float64, codes):
        with np.errstate(over="ignore"):
            if 1e15 <= abs(code) < np.inf:
                found |= np.abs(values - code) <= SINGLE_ROUNDING * abs(code)
            else:
                found |= (
                    values == code if code.is_integer() else values.astype(np.float32) == np.float32(code)
                )
    return found


def emptied(values: Matrix, codes: Iterable[float]) -> Matrix:
    """The values, with NaN for each that is one of these numbers."""
    return np.where(are_among(values, codes), np.nan, values) if codes else values
