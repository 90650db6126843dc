"""When the exact fit would take too long: the better of some centres for all the rows, and all of some rows."""

import math
import time
from collections.abc import Callable

from bigkrr.tuning.learning.exams import Outcome
from bigkrr.tuning.learning.ledger import Ledger

FIRST_CENTRES = 128
PROBE_SHARE = 0.08  # Of the time left, for the last fit by which each way is judged.
LAST_SHARE = 0.6


def improvise(ledger: Ledger, leader: Outcome) -> None:
    """The time of either grows at most with the square of its size. The ledger keeps the best."""
    n_rows, deadline, examine = ledger.examiner.n_training, ledger.deadline, ledger.examine

    def on_centres(size: int) -> Outcome | None:
        return examine(leader.setting, n_rows, route="centres", n_centres=size, solver="auto", gram="auto")

    def on_rows(size: int) -> Outcome | None:
        return examine(leader.setting, size)

    def grown(way: Callable[[int], Outcome | None], outcome: Outcome, share: float) -> Outcome:
        while True:
            size = outcome.model.report.n_centres or outcome.model.report.n_samples
            growth = math.sqrt(max(share * (deadline - time.monotonic()), 0) / outcome.seconds)
            if (
                growth < 1.2
                or size >= n_rows
                or (larger := way(min(int(size * min(growth, 4)), n_rows))) is None
            ):
                return outcome
            if larger.error > outcome.error or (larger.model.report.n_centres or math.inf) <= size:
                return outcome
            outcome = larger

    ways = [(on_rows, grown(on_rows, leader, PROBE_SHARE))]
    if first := on_centres(FIRST_CENTRES):
        ways.append((on_centres, grown(on_centres, first, PROBE_SHARE)))
    for way, outcome in sorted(
        ways, key=lambda pair: pair[1].error
    ):  # The other gets what time is then left.
        grown(way, outcome, LAST_SHARE)
