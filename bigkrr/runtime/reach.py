"""How long to wait for others, and whether a worker gets an answer from a store in that time."""

import math
from collections.abc import Callable

import dask.config

from bigkrr.progress import in_background, logger
from bigkrr.runtime.durations import parse_seconds

REACH_SECONDS = 20.0


def patience() -> float:
    """How long to wait for a scheduler or a first worker: Dask's setting `bigkrr.patience`."""
    return parse_seconds(dask.config.get("bigkrr.patience", 60), "DASK_BIGKRR__PATIENCE, or bigkrr.patience,")


def how_to_wait_longer() -> str:
    return f"DASK_BIGKRR__PATIENCE={max(10, math.ceil(patience() / 12))}min waits longer."


def is_in_reach(look: Callable[[], bool], what: str) -> bool:
    """Whether `look` says so in time. Stores' clients raise classes of their own, and retry for minutes."""
    try:
        return in_background(look).result(min(REACH_SECONDS, patience()))
    except Exception as error:
        # The error's text may quote a key.
        logger.info("this worker cannot reach %s (%s), and does without", what, type(error).__name__)
        return False
