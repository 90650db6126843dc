"""How cells are written. Kept apart from the Arrow readers, since loading any model imports it."""

import json
from dataclasses import dataclass
from typing import Literal

Kind = Literal["number", "date", "text", "nested"]

NO_VALUE = frozenset(
    {"", "na", "n/a", "n.a.", "n.a", "#n/a", "#na", "<na>", "nan", "nat", "null", "\\n", "?"}
)
# In a text column these are levels like any other.
NO_NUMBER = NO_VALUE | {"none", "nil", "missing", "-", "--", "–", "—", ".", "..", "-nan"}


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
    """With escapes for control characters, which a terminal would hide or obey."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
