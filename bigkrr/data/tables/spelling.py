"""Kept apart from the readers, since loading any model imports it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Spelling:
    """How a column's numbers or dates are written, as far as its cells have shown."""

    decimal: str | None = None
    unit: str | None = None
    date_order: str | None = None
    orders_points: bool = False  # 01.02.2024 follows `date_order` too, and is not taken as day first.
