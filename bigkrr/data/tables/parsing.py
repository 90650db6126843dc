"""Numbers and dates as people write them: decimal commas, grouped thousands, units, and the orders of a date.

Dates and times become seconds since 1970. A time without a zone is taken as UTC.
"""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bigkrr.arrays import Vector
from bigkrr.data.tables.spelling import NO_NUMBER

CURRENCY = "$€£¥₹"
WITH_UNIT = re.compile(
    rf"[-−(]?([{CURRENCY}])\s?-?[\d.,' ]+\)?|[-−+]?[\d.,' ]*\d\s?([%°{CURRENCY}]?[^\W\d_]*[\w/²³]?)"
)

PARTS = (
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<day>.*?)"
    r"(?:(?:^|[T ,]+)(?P<time>\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?) ?"
    r"(?:Z|UTC|GMT)?(?P<zone>[+-]\d\d(?::?\d\d)?)?)?$"
)
# After a day: 18.00.00, 18.00 and 18h00; and the comma in 18:00:00,250.
OTHER_TIMES = (
    (r"(\d\d[T ,]+\d\d?)\.(\d\d)\.(\d\d)(\D|$)", r"\1:\2:\3\4"),
    (r"(\d\d[T ,]+\d\d?)[.h](\d\d)([^\d.]|$)", r"\1:\2\3"),
    (r"( \d\d?:\d\d:\d\d|T\d\d:\d\d:\d\d),(\d)", r"\1.\2"),
)
DATED = re.compile(
    r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$"
    r"|((19|20)\d\d[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](19|20)\d\d)($|[ T])"
)
POINTED = r"^(\d\d?)\.(\d\d?)\.(\d+)"
# Slashes, dashes and commas have become spaces by the time that these are tried.
CLEAR_DAYS = (
    "%Y %m %d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", "%d %b %Y", "%d %B %Y", "%d %b %y", "%b %d %Y",
    "%B %d %Y", "%d%b%Y", "%Y %b %d", "%b %Y", "%B %Y",
)  # fmt: skip
ORDERED_DAYS = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y"), "ymd": ("%y %m %d",)}
TIMES = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M:%S%p", "%I:%M%p", "%I:%M:%S.%f%p")
SECONDS_FROM_1900 = 2_208_988_800  # pandas puts a bare time on 1 January 1900.
PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def present(text: pa.Array) -> pa.Array:
    """The cells trimmed, and null where they say that there is no number."""
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.is_in(pc.ascii_lower(text), _NO_NUMBER_CELLS), None, text)


def holds(text: pa.Array, mark: str) -> bool:
    """Whether any cell may hold this character: a search of the bytes, far faster than one of the cells."""
    data = text.buffers()[2]
    return data is not None and mark.encode() in data.to_pybytes()


def read_plain(text: pa.Array, decimal: str = ".") -> Vector | None:
    """The values, with NaN for null, if every cell is a number and nothing more."""
    if decimal == ",":
        if holds(text, "."):
            return None
        text = pc.replace_substring(text, ",", ".")
    try:
        return text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None


def read_numbers(
    text: pa.Array, decimal: str, thousands: str | None = None, unit: str | None = None
) -> Vector:
    """The values of trimmed cells, with NaN for each that is null or not a number."""
    text = pc.replace_substring(text, "−", "-")
    text = pc.replace_substring_regex(text, r"[\x{a0}\x{202f}\x{2009}]", " ")
    if unit is not None and unit not in CURRENCY:  # Beside 5k or 5%, a bare 300 could be either.
        text = pc.if_else(pc.ends_with(text, unit), text, None)
    if unit is not None:
        quoted = rf"\Q{unit}\E"
        text = pc.replace_substring_regex(text, rf"^([-(]?){quoted} ?| ?{quoted}$", r"\1")
    # As accountants write.
    text = pc.replace_substring_regex(text, r"^\(([\d.].*)\)$|^([\d.].*)-$", r"-\1\2")
    groupers = ",. '’" + (thousands or "")
    marks = "".join(f"\\x{{{ord(mark):x}}}" for mark in groupers if mark != decimal)
    whole = rf"(\d+|[1-9]\d{{0,2}}([{marks}]\d{{3}})+|[1-9]\d?([{marks}]\d\d)+[{marks}]\d{{3}})"
    number = rf"^[+-]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?$"
    text = pc.if_else(pc.match_substring_regex(text, number), text, None)
    text = pc.replace_substring(pc.replace_substring_regex(text, f"[{marks}]", ""), ",", ".")
    values = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return values / 100 if unit == "%" else values


def count_numbers(text: pa.Array, unit: str | None = None, thousands: str | None = None) -> dict[str, int]:
    """How many trimmed cells are numbers under each decimal mark."""
    return {
        mark: int(np.count_nonzero(~np.isnan(read_numbers(text, mark, thousands, unit)))) for mark in ".,"
    }


def proven_decimal(text: pa.Array, unit: str | None = None, thousands: str | None = None) -> str | None:
    """The decimal mark under which more of the cells are numbers: 0,5 proves a comma, and 1,234 nothing."""
    counts = count_numbers(text, unit, thousands)
    return None if counts["."] == counts[","] else max(counts, key=counts.__getitem__)


def common_unit(text: pa.Array) -> str | None:
    """The unit or currency sign that most of these trimmed cells have beside a number."""
    matches = (WITH_UNIT.fullmatch(re.sub(r"\s", " ", cell)) for cell in text.to_pylist())
    units = Counter(match[1] or match[2] for match in matches if match)
    for unit, count in units.most_common(1):
        if 2 * count > len(text) and unit and not unit[0].isdigit():
            return str(unit)
    return None


_NO_NUMBER_CELLS = pa.array(sorted(NO_NUMBER))


def typed_seconds(cells: pa.Array) -> Vector:
    """The values of an Arrow date, time, timestamp or duration, with NaN for null."""
    if pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("ms"))
    ticks = cells.view(pa.int32() if cells.type.bit_width == 32 else pa.int64())
    return ticks.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) / PER_SECOND[cells.type.unit]


def look_like_dates(text: pa.Array) -> bool:
    """Whether the cells are dates by their shape alone, even if they are numbers too, or prove unreadable."""
    return bool(len(text)) and all(DATED.match(cell.as_py()) for cell in text)


def read_iso(text: pa.Array) -> Vector | None:
    """The values, with NaN for null, if every cell is in ISO 8601."""
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            text.drop_null()[:1].cast(pa.timestamp("us", zone))  # Fails sooner than the whole would.
            return typed_seconds(text.cast(pa.timestamp("us", zone)))
    return None


def read_dates(text: pa.Array, order: str) -> Vector:
    """The values of trimmed cells, with NaN for each that is null or not a date in this order."""
    text = pc.replace_substring_regex(text, r"[\s\x{a0}\x{202f}]+", " ")
    for other, usual in OTHER_TIMES:
        text = pc.replace_substring_regex(text, other, usual)
    parts = pc.extract_regex(text, PARTS)
    day, time, zone = (pc.struct_field(parts, name) for name in ("day", "time", "zone"))
    day = pc.replace_substring_regex(day, r"^(\d{4})[-/](\d\d)$", r"\1-\2-01")
    day = pc.replace_substring_regex(day, r"^(\d\d?)[-/](\d\d?)[-/](\d+)$|^(\d+) \d+ \d+$", r"\1 \2 \3\4")
    day = pc.replace_substring_regex(day, r"\.?[-/, ]+", " ")
    day = pc.replace_substring_regex(day, r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3")
    days = _seconds(day, (*ORDERED_DAYS[order], *CLEAR_DAYS), 0)
    times = _seconds(pc.replace_substring(time, " ", ""), TIMES, -SECONDS_FROM_1900) + SECONDS_FROM_1900
    return days + times - _zone_seconds(zone)


def proven_order(text: pa.Array) -> str | None:
    """The order under which more of the cells are dates: 31/01/2024 proves one, and 01/02/2024 none."""
    day_first, month_first = (
        np.count_nonzero(~np.isnan(read_dates(text, order))) for order in ("dmy", "mdy")
    )
    return None if day_first == month_first else "dmy" if day_first > month_first else "mdy"


def year_may_lead(text: pa.Array, order: str) -> bool:
    """Whether all the dates read with the year first too, and then lie closer together, as 24-01-31 does."""
    as_ordered, year_first = read_dates(text, order), read_dates(text, "ymd")
    is_read = ~np.isnan(as_ordered)
    return bool(is_read.any() and np.ptp(year_first[is_read]) < np.ptp(as_ordered[is_read]))


def without_points(text: pa.Array) -> pa.Array:
    """01.02.2024 as 01/02/2024, which has no order by custom."""
    return pc.replace_substring_regex(text, POINTED, r"\1/\2/\3")


def has_points(text: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(text, POINTED)).as_py())


def _seconds(text: pa.Array, formats: Iterable[str], when_empty: float) -> Vector:
    """Read each distinct cell with the first format that fits it."""
    coded = text.dictionary_encode()
    cells = coded.dictionary.to_numpy(zero_copy_only=False)
    seconds = np.where(cells == "", when_empty, np.nan)
    # pandas would read "now" and "today" under any format.
    has_digit = pc.match_substring_regex(coded.dictionary, r"\d").to_numpy(zero_copy_only=False)
    for form in formats:
        if (left := np.isnan(seconds) & has_digit).any():
            moments = pd.to_datetime(cells[left], format=form, errors="coerce")
            seconds[left] = typed_seconds(pa.array(moments, from_pandas=True))
    return _spread(seconds, coded)


def _zone_seconds(zones: pa.Array) -> Vector:
    def seconds(zone: str) -> int:
        digits = zone[1:].replace(":", "").ljust(4, "0")
        return (-60 if zone.startswith("-") else 60) * (60 * int(digits[:2]) + int(digits[2:]))

    coded = zones.dictionary_encode()
    return _spread(np.array(list(map(seconds, coded.dictionary.to_pylist())), float), coded)


def _spread(values: Vector, coded: pa.DictionaryArray) -> Vector:
    return np.append(values, np.nan)[coded.indices.fill_null(-1).to_numpy()]
