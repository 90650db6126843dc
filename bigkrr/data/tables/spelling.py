"""How cells are written, and which are empty. Kept apart from the Arrow readers, since loading a model imports it."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

import numpy as np

from bigkrr.arrays import Matrix

Kind = Literal["number", "date", "text", "nested"]

NO_VALUE = frozenset(
    {"", "na", "n/a", "n.a.", "n.a", "#n/a", "#na", "<na>", "nan", "nat", "null", "\\n", "?"}
)
# In a text column these are levels like any other.
NO_NUMBER = NO_VALUE | {"none", "nil", "missing", "-", "--", "–", "—", ".", "..", "-nan"}
SINGLE_ROUNDING = 2e-7  # 9.96921e36 and -999.9 are usually stored as float32.


@dataclass(frozen=True)
class Spelling:
    """How a column's numbers or dates are written, as far as its cells have shown."""

    decimal: str | None = None
    unit: str | None = None
    date_order: str | None = None
    orders_points: bool = False  # 01.02.2024 follows `date_order` too, and is not taken as day first.


def quoted(cell: str) -> str:
    """A cell in a message: short, and with control characters made visible."""
    return json.dumps(cell if len(cell) <= 60 else f"{cell[:60]}…", ensure_ascii=False)


def printable(text: str) -> str:
    """The text with escapes for control characters, which a terminal would hide or obey."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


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
