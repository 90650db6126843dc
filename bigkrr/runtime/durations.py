"""Lengths of time, as people write them."""

import math
import re
from datetime import timedelta

from bigkrr.errors import InputError

TIME_UNITS = {
    "us|microseconds?": 1e-6,
    "ms|msecs?|milliseconds?": 1e-3,
    "|s|secs?|seconds?": 1,
    "m|mins?|minutes?": 60,
    "h|hrs?|hours?": 3_600,
    "d|days?": 86_400,
    "w|weeks?": 604_800,
}


def parse_seconds(duration: object, name: str) -> float:
    """Seconds, from a positive number, a `timedelta`, or a text such as "90", "10min" or "1h 30m"."""
    text = str(duration.total_seconds() if isinstance(duration, timedelta) else duration).strip().lower()
    term = r"\+?((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?) *([a-z]*) *"
    terms = [] if re.sub(term, "", text) else re.findall(term, text)
    seconds = sum(
        float(number)
        * next((size for names, size in TIME_UNITS.items() if re.fullmatch(names, unit)), math.nan)
        for number, unit in terms
    )
    # In "1h30", the 30 may be minutes or seconds.
    if not 0 < seconds < math.inf or (len(terms) > 1 and not all(unit for _, unit in terms)):
        raise InputError(f'{name} must be a positive time, such as 90, "10min" or "1h30m", not {duration!r}.')
    return seconds
