"""How many centres to try next, or why to stop."""

import math
from collections.abc import Callable, Sequence

from bigkrr.planning.centres_plan import MOST_GROWTH

LEAST_GROWTH = 1.25
AIM = 0.75  # Of max_distance, so that the next try is likely to be the last.
HOPE = 1.5  # The distance may yet fall so much faster than it has.
JUDGED_FROM = 1000  # Centres. Before that, the distance may not have begun to fall.
PATIENT_SECONDS = 60.0

Tries = Sequence[tuple[int, float]]  # (centres, distance)
Timing = Callable[
    [int], tuple[float, float]
]  # The seconds of a fit on so many centres, and of the exact one.


def next_count(tries: Tries, goal: float, most: int) -> int:
    count = tries[-1][0]
    # A smooth kernel's distance falls ever faster.
    is_steepening = len(tries) > 2 and _slope(tries[-2], tries[-1]) > HOPE * _slope(tries[-3], tries[-2])
    wanted = min(
        max(_needed(tries, AIM * goal, HOPE if is_steepening else 1), LEAST_GROWTH * count),
        MOST_GROWTH * count,
    )
    return min(math.ceil(max(wanted, count + 16)), most)


def obstacle(tries: Tries, goal: float, most: int, n_rows: int, seconds: Timing) -> str | None:
    count = tries[-1][0]
    if count >= n_rows or (len(tries) > 2 and count == tries[-3][0]):
        return "float64 can tell no further row from them"
    if count >= most:
        return "no more fit in memory"
    if count < JUDGED_FROM or len(tries) < 3:
        return None
    needed = math.ceil(min(max(_needed(tries, goal, HOPE), LEAST_GROWTH * count), n_rows))
    if needed > most * LEAST_GROWTH:
        return f"at this pace it would take more than the {most:,} that fit in memory"
    on_centres, exact = seconds(needed)
    if on_centres > max(exact, PATIENT_SECONDS):
        return f"at this pace it would take {needed:,} or more, and longer than the exact fit"
    return None


def _needed(tries: Tries, goal: float, hope: float) -> float:
    """Where the steepest recent slope on a log-log plot leads."""
    count, distance = tries[-1]
    slopes = [_slope(earlier, tries[-1]) for earlier in tries[-3:-1]]
    slope = hope * max(*slopes, 0.1) if slopes else 2.0
    return count * math.exp(min(math.log(distance / goal) / slope, 30))


def _slope(earlier: tuple[int, float], later: tuple[int, float]) -> float:
    return math.log(earlier[1] / later[1]) / math.log(later[0] / earlier[0]) if earlier[0] < later[0] else 0.0
