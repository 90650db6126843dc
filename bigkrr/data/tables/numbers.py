"""Numbers as people write them: decimal commas, grouped thousands, units, and words for "no value"."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bigkrr.arrays import Vector
from bigkrr.data.tables.spelling import NO_NUMBER

CURRENCY = "$€£¥₹"
WITH_UNIT = re.compile(
    rf"[-−(]?([{CURRENCY}])\s?-?[\d.,' ]+\)?|[-−+]?[\d.,' ]*\d\s?([%°{CURRENCY}]?[^\W\d_]*[\w/²³]?)"
)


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
