"""From the numbers in a zarr array to the values that they stand for, by the CF conventions that xarray follows."""

import base64
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix
from bigkrr.errors import InputError

MARKS = ("_FillValue", "missing_value")
ATTRIBUTES = {*MARKS, "scale_factor", "add_offset", "_Unsigned", "valid_range", "valid_min", "valid_max"}


@dataclass(frozen=True)
class Packing:
    """value = stored · scale + offset, unless the stored number is a mark or lies outside the valid range."""

    dtype: np.dtype  # What the stored bits are, which `_Unsigned` may change.
    scale: float
    offset: float
    marks: tuple[Any, ...]
    valid: tuple[float, float]
    is_valid_range_unpacked: bool

    @property
    def is_scaled(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    def missing(self, stored: Matrix, values: Matrix) -> list[tuple[Matrix, str]]:
        """Where values are missing, for each of the reasons."""
        judged = values if self.is_valid_range_unpacked else stored
        return [
            (np.isin(stored, self.marks), "is its _FillValue or missing_value"),
            ((judged < self.valid[0]) | (judged > self.valid[1]), "lies outside its valid range"),
        ]

    def unpack(self, stored: Matrix, name: str, first_row: int, first_column: int) -> Matrix:
        stored = stored.astype(self.dtype, copy=False)
        values = stored.astype(np.float64) * self.scale + self.offset if self.is_scaled else stored
        for is_missing, reason in self.missing(stored, values):
            if is_missing.any():
                row, column = np.argwhere(is_missing)[0]
                raise InputError(
                    f"{name} has a missing value at row {first_row + row}, column {first_column + column} "
                    f"(counting from 0): the stored {stored[row, column]} {reason}. "
                    "Remove or fill in such values."
                )
        return values


def is_mark(array: Any, number: Any) -> bool:
    """Whether this number, in the zarr array, stands for a missing value."""
    try:
        packing = packing_of(array, "")
    except InputError:
        return False
    return packing is not None and number in packing.marks


def packing_of(array: Any, name: str) -> Packing | None:
    """How a zarr array's values are packed; `None` if its numbers are its values."""
    attributes = dict(array.attrs)
    units = str(attributes.get("units"))
    if re.match(r"\s*\w+ since \s*-?\d", units) or str(attributes.get("dtype")).startswith("timedelta"):
        raise InputError(
            f'{name} holds times, stored as "{units}", and another array may count them otherwise. '
            "Save them as plain numbers, or in a column of a Parquet file."
        )
    if "_ARRAY_DIMENSIONS" in attributes and array.metadata.zarr_format == 2 and array.fill_value is not None:
        attributes.setdefault("_FillValue", array.fill_value)  # Where xarray keeps it in this version.
    attributes = {key: value for key, value in attributes.items() if key in ATTRIBUTES and value is not None}
    try:
        return _packing(attributes, np.dtype(array.dtype)) if attributes else None
    except (ValueError, TypeError, OverflowError):
        raise InputError(
            f"{name} has attributes that cannot be applied to its numbers: {attributes}."
        ) from None


def _packing(attributes: dict[str, Any], stored: np.dtype) -> Packing:
    sign = {"true": "u", "false": "i"}.get(str(attributes.get("_Unsigned")).lower())
    dtype = np.dtype(f"{sign}{stored.itemsize}") if sign and stored.kind in "iu" else stored

    def as_stored(number: Any) -> Any:
        """JSON widens a float32, and a mark may be written with either sign."""
        if dtype.kind == "f":
            with np.errstate(over="ignore"):
                return dtype.type(number)
        return np.array(number).astype(dtype)[()] if dtype != stored and isinstance(number, int) else number

    marks = [as_stored(mark) for key in MARKS for mark in _numbers(attributes.get(key, ()))]
    low, high = _numbers(attributes.get("valid_range", (-np.inf, np.inf)))
    (low,), (high,) = _numbers(attributes.get("valid_min", low)), _numbers(attributes.get("valid_max", high))
    (scale,) = _numbers(attributes.get("scale_factor", 1))
    (offset,) = _numbers(attributes.get("add_offset", 0))
    # A range has the type of the numbers that it bounds.
    is_unpacked = dtype.kind != "f" and any(
        isinstance(end, float) and np.isfinite(end) for end in (low, high)
    )
    slack = abs(scale) / 2 if is_unpacked and scale != 1 else 0  # Packing has rounded the values.
    valid = (low - slack, high + slack) if is_unpacked else (as_stored(low), as_stored(high))
    return Packing(dtype, scale, offset, tuple(m for m in marks if not np.isnan(m)), valid, is_unpacked)


def _numbers(attribute: Any) -> list[Any]:
    if isinstance(attribute, str) and re.fullmatch(r"[\w+/]{11}=", attribute):  # xarray's float in version 3.
        return np.frombuffer(base64.b64decode(attribute), "<f8").tolist()
    return [float(item) if isinstance(item, str) else item + 0 for item in np.ravel(attribute).tolist()]
