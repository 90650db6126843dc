"""Lengths of time as people write them, and how long to wait for a scheduler, a worker or a store."""

import math
import re
from collections.abc import Callable
from datetime import timedelta

from bigkrr.errors import InputError
from bigkrr.progress import in_background, logger

TIME_UNITS = {
    "us|microseconds?": 1e-6,
    "ms|msecs?|milliseconds?": 1e-3,
    "|s|secs?|seconds?": 1,
    "m|mins?|minutes?": 60,
    "h|hrs?|hours?": 3_600,
    "d|days?": 86_400,
    "w|weeks?": 604_800,
}

REACH_SECONDS = 20.0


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


def patience() -> float:
    """How long to wait for a scheduler or a first worker: Dask's setting `bigkrr.patience`."""
    import dask.config  # Parsing the command line does without Dask.

    return parse_seconds(dask.config.get("bigkrr.patience", 60), "DASK_BIGKRR__PATIENCE, or bigkrr.patience,")


def how_to_wait_longer() -> str:
    return f"DASK_BIGKRR__PATIENCE={max(10, math.ceil(patience() / 12))}min waits longer."


def is_in_reach(look: Callable[[], bool], what: str) -> bool:
    """Whether `look` returns true in time. Stores' clients raise classes of their own, and retry for minutes."""
    try:
        return in_background(look).result(min(REACH_SECONDS, patience()))
    except Exception as error:
        # The error's text may quote a key.
        logger.info("this worker cannot reach %s (%s), and does without", what, type(error).__name__)
        return False
