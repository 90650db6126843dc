"""The values of a cube's variable, by the CF conventions. xarray decodes them; here is what it leaves undone."""

import re
from typing import Any

import numpy as np
import xarray as xr

from bigkrr.arrays import Matrix
from bigkrr.rows.zarr_rows import valid_values

SINCE = re.compile(r"\s*\w+ since\s+(?P<year>-?\d+)", re.IGNORECASE)
DEGREES = re.compile(r"degrees?_?(?P<way>n|e)(orth|ast)?", re.IGNORECASE)
# Times wait until they are read: one that xarray cannot decode would keep the whole file from opening.
DECODING: dict[str, Any] = {
    "decode_times": False,
    "decode_timedelta": xr.coders.CFTimedeltaCoder(decode_via_units=False),
}


def values_of(variable: xr.Variable, name: str) -> Matrix:
    """A loaded variable as numbers, `datetime64` or text, with NaN or NaT for what is missing."""
    values = variable.to_numpy()
    if values.dtype.kind in "fiu":
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        low, high = valid_values({**variable.encoding, **variable.attrs}, values.dtype, name)
        if (is_invalid := (values < low) | (values > high)).any():
            values = np.where(is_invalid, np.nan, values)
        return _as_dates(values, variable.attrs) if holds_dates(variable) else values
    if values.dtype.kind == "m":
        return values / np.timedelta64(1, "s")
    if values.dtype.kind == "S":
        return np.char.decode(values, errors="replace")
    return _gregorian(values) if holds_dates(variable) else values


def holds_dates(variable: xr.Variable) -> bool:
    """Whether `values_of` gives dates. It leaves a time in a unit of no fixed length, such as months, as numbers."""
    if variable.dtype.kind == "O":
        return bool(variable.size) and hasattr(variable[(0,) * variable.ndim].values.item(), "calendar")
    if variable.dtype.kind in "fiu" and SINCE.match(str(variable.attrs.get("units"))):
        try:
            _as_dates(np.zeros(1), variable.attrs)
        except ValueError:
            return False
        return True
    return variable.dtype.kind == "M"


def units_of(variable: xr.Variable) -> str | None:
    """The units that its values are in. Dates have none, and the spellings of degrees are one."""
    units = str(variable.attrs.get("units", "")).strip()
    if degrees := DEGREES.fullmatch(units):
        return {"n": "degrees_north", "e": "degrees_east"}[degrees["way"].lower()]
    return units if units and not holds_dates(variable) else None


def _as_dates(numbers: Matrix, attributes: dict[Any, Any]) -> Matrix:
    units, calendar = str(attributes["units"]), str(attributes.get("calendar", "standard")).lower()
    # Climatologies count from the year 0, which the standard calendar lacks.
    if (since := SINCE.match(units)) and not int(since["year"]) and calendar in ("standard", "gregorian"):
        calendar = "proleptic_gregorian"
    dates, is_known = np.full(numbers.shape, np.datetime64("NaT", "us")), np.isfinite(numbers)
    if is_known.any():
        distinct, which = np.unique(numbers[is_known], return_inverse=True)
        stored = xr.Variable("time", distinct, {"units": units, "calendar": calendar})
        dates[is_known] = _gregorian(xr.coders.CFDatetimeCoder(use_cftime=True).decode(stored).to_numpy())[
            which
        ]
    return dates


def _gregorian(dates: Matrix) -> Matrix:
    """`datetime64` for dates of any calendar: the day at the same share of its year, and the same time of day."""
    if dates.dtype.kind == "M":
        return dates.astype("datetime64[us]")
    decembers = (date.replace(month=12, day=1) for date in {d.year: d for d in dates.flat}.values())
    lengths = {first.year: first.dayofyr + first.daysinmonth - 1 for first in decembers}
    fields = [
        (
            d.year,
            d.dayofyr,
            lengths[d.year],
            (3600 * d.hour + 60 * d.minute + d.second) * 10**6 + d.microsecond,
        )
        for d in dates.flat
    ]
    year, day, length, ticks = np.array(fields, np.int64).T
    first, end = ((year - 1970 + later).astype("datetime64[Y]").astype("datetime64[D]") for later in (0, 1))
    days = first + (day - 1) * (end - first).astype(np.int64) // length
    return (days + ticks.astype("timedelta64[us]")).reshape(dates.shape)
