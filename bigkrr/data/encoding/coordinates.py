"""The checks on a table's latitude and longitude, at fit and at predict."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix

NAMES = ("latitude", "longitude")
LIMITS = np.array([90.0, 720.0])  # Grids may run on past 360, but -999 is a mark for "no value".


def are_off_the_earth(places: Matrix) -> Matrix:
    """For each cell. An empty one is not."""
    return np.abs(places) > LIMITS


def describe_limit(column: int) -> str:
    return f"but a {NAMES[column]} lies between {-LIMITS[column]:g} and {LIMITS[column]:g} degrees"


def require_degrees(readers: Sequence[Any], batch: Any, places: Matrix, advice: str = "") -> None:
    """`readers` are the two `ColumnReader`s that read `places` from `batch`."""
    for row, column in np.argwhere(are_off_the_earth(places))[:1].tolist():
        way_out = f"Correct the cell{advice}. In --lat-lon, the latitude comes first."
        raise readers[column].bad_cell(batch, row, f", {describe_limit(column)}", way_out)
