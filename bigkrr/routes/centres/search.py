"""Centres for one set of targets: fit on a few, measure the distance, and add more until they will do."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bigkrr.arrays import Matrix, Vector
from bigkrr.kernels.engine import Engine
from bigkrr.operators.centres import Centres, distances, survey
from bigkrr.operators.streamed.minimising import InitialPoint, Minimiser
from bigkrr.operators.streamed.passes import RowPasses
from bigkrr.operators.streamed.risk import Risk
from bigkrr.operators.streamed.sampling import Reservoir, Sample, TargetStatistics
from bigkrr.progress import logger
from bigkrr.routes.centres.plan import FIRST_CENTRES, MOST_GROWTH, CentreCosts
from bigkrr.routes.route import State
from bigkrr.routes.settings import Settings
from bigkrr.runtime.blas import blas_for
from bigkrr.solvers.descent import Descent
from bigkrr.solvers.losses import Loss
from bigkrr.solvers.solution import Solution

LEAST_RESIDUAL = 1e-9  # Below it, the rounding of the coefficients on the centres counts for more.
LOOSE_SHARE = 0.02  # Of max_distance: the residual at which a fit that may yet grow is measured.
LEAST_GROWTH = 1.25
GOAL_SHARE = 0.75  # Of max_distance, so that the next try is likely to be the last.
HOPE = 1.5  # The distance may yet fall so much faster than it has.
JUDGED_FROM = 1000  # Centres. Before that, the distance may not have begun to fall.
PATIENT_SECONDS = 60.0

Tries = Sequence[tuple[int, float]]  # (centres, distance)
# The seconds of a fit on so many centres, and of the exact one.
Timing = Callable[[int], tuple[float, float]]


class Shortfall(NamedTuple):
    """Why a search stopped before it came within `max_distance`."""

    n_centres: int
    distance: float
    goal: float
    cause: str

    def __str__(self) -> str:
        return (
            f"On {self.n_centres:,} centres the distance from the exact model is {self.distance:.3g}, and "
            f"max_distance is {self.goal:g}: {self.cause}."
        )


@dataclass(frozen=True)
class SearchState:
    """How far a search has come. Each step follows from this and the seed, so a resumed one ends the same."""

    centres: Centres
    pool: Sample  # The rows that the latest centres were chosen among.
    point: Matrix
    tries: tuple[tuple[int, float], ...] = ()  # (centres, distance)
    n_draws: int = 0
    n_iter: int = 0
    is_final: bool = False  # Whether the centres are.


class CentreSearch:
    """Grows a set of centres for one set of targets. Its state can be saved and restored."""

    def __init__(
        self,
        passes: RowPasses,
        engine: Engine,
        costs: CentreCosts,
        settings: Settings,
        seed: int,
        loss: Loss,
        fit_intercept: bool,
    ) -> None:
        self._passes, self._engine, self._costs, self._settings = passes, engine, costs, settings
        self._seed, self._fit_intercept = seed, fit_intercept
        self.statistics = TargetStatistics.take(passes, seed)
        self.initial = InitialPoint.of(self.statistics, loss, fit_intercept)
        rows = self.statistics.sample.rows[:0]
        none = Centres.of(engine, rows.indices, rows.X, costs.problem.entry_flops)
        self.current = SearchState(none, self.statistics.sample, self.initial.start(0))
        self._latest: Minimiser | None = None

    def begin(self, alphas: Vector) -> None:
        """Start on these penalties. Centres that were chosen for other penalties stay."""
        self._alphas, self._latest = alphas, None
        self.current = replace(self.current, tries=(), n_iter=0, is_final=False)

    def fill(self, count: int, save: Callable[[], None]) -> None:
        """Grow to `count` centres in stages. The rows that the centres cover worst are the next candidates."""
        if not self.current.n_draws:
            self._extend(self.current, self.current.pool, min(max(count // 6, FIRST_CENTRES), count, 1000))
        while not self.current.is_final:
            if (earlier := len(self.current.centres)) < count:
                wanted = min(int(MOST_GROWTH * max(earlier, FIRST_CENTRES)) + 16, count)
                self._extend(self.current, self._survey(self.current.point, wanted).sample(), wanted)
            self.current = replace(self.current, is_final=len(self.current.centres) in (earlier, count))
            save()

    def grow(self, most: int, timing: Timing, save: Callable[[], None]) -> Shortfall | None:
        """Add centres until the distance is within `max_distance`, or return why it cannot be."""
        goal, settings = self._settings.max_distance, self._settings
        if not self.current.n_draws:
            self._extend(self.current, self.current.pool, min(FIRST_CENTRES, most))
        while not (current := self.current).is_final:
            state = Descent(current.point, self.initial.scale, current.n_iter)
            self.minimiser.run(state, max(settings.tol, LOOSE_SHARE * min(goal, 0.1)), settings.max_iter)
            count = len(current.centres)
            distance, reservoir = self.measure(state, min(int(MOST_GROWTH * count) + 16, most))
            logger.info("%d centres: distance %.3g", count, distance)
            tries = (*current.tries, (count, distance))
            current = replace(current, point=state.point, tries=tries, n_iter=state.n_iter)
            if distance <= goal:
                self.current = replace(current, is_final=True)
            elif cause := obstacle(tries, goal, most, self._passes.n_rows, timing):
                return Shortfall(count, distance, goal, cause)
            else:
                count = next_count(tries, goal, most)
                self._extend(current, reservoir.sample(self._costs.pool_rows(count)), count)
            save()
        return None

    def finish(self, save: Callable[[], None]) -> tuple[Solution, Descent]:
        """Solve to `tol` on the final centres."""
        state = Descent(self.current.point, self.initial.scale, self.current.n_iter)

        def observe() -> None:
            self.current = replace(self.current, point=state.point, n_iter=state.n_iter)
            save()

        return self.minimiser.run(state, self._settings.tol, self._settings.max_iter, observe), state

    def measure(self, state: Descent, next_centres: int = 0) -> tuple[float, Reservoir]:
        """The distance from the exact fit, and rows among which to choose `next_centres` centres."""
        centres, reservoir = self.current.centres, self._survey(state.point, next_centres)
        checked = reservoir.sample(self._costs.checked_rows(len(centres)))
        found = distances(self.minimiser.risk, centres, state, self.statistics, checked)
        return float(found.max()) + 2 * max(state.worst, LEAST_RESIDUAL), reservoir

    @property
    def minimiser(self) -> Minimiser:
        if self._latest is None:
            self._latest = self.minimiser_of(self.initial, self._alphas, self.current.pool)
        return self._latest

    def minimiser_of(self, initial: InitialPoint, alphas: Vector, pool: Sample) -> Minimiser:
        centres = self.current.centres
        risk = Risk(self._passes, centres.space, initial.scaled_loss, alphas, self._fit_intercept)
        n_rows = self._costs.hessian_rows(len(centres))
        is_sampled = n_rows < self._passes.n_rows and pool.rows.weights.any()
        return Minimiser(
            risk, initial, pool if is_sampled else None, n_rows, (self._seed, 1, self.current.n_draws)
        )

    def state(self) -> State:
        current = self.current
        return {
            "n_iter": current.n_iter + current.n_draws + current.is_final,
            "counts": np.array([current.n_iter, current.n_draws, current.is_final]),
            "centres": current.centres.indices,
            "pool": current.pool.rows.indices,
            "chances": current.pool.chances,
            "point": current.point,
            "tries": np.reshape(current.tries, (-1, 2)),
        }

    def restore(self, saved: State) -> None:
        rows = self._passes.take(np.concatenate([saved["centres"], saved["pool"]]))
        count = len(saved["centres"])
        centres = Centres.of(
            self._engine, saved["centres"], rows.X[:count].copy(), self._costs.problem.entry_flops
        )
        tries = tuple((int(count), distance) for count, distance in saved["tries"].tolist())
        n_iter, n_draws, is_final = saved["counts"].tolist()
        pool = Sample(rows[count:], saved["chances"])
        self.current = SearchState(centres, pool, saved["point"], tries, n_draws, n_iter, bool(is_final))

    def _survey(self, point: Matrix, next_centres: int) -> Reservoir:
        centres, costs = self.current.centres, self._costs
        size = max(costs.pool_rows(next_centres), costs.checked_rows(len(centres)))
        return survey(
            self.minimiser.risk, centres, point, self.statistics, size, [self._seed, 2, self.current.n_draws]
        )

    def _extend(self, current: SearchState, pool: Sample, count: int) -> None:
        self._latest = None  # Its memory is needed.
        with blas_for(count):
            centres = current.centres.extended(
                pool, count, [self._seed, 3, current.n_draws], self._passes.runtime.progress
            )
        point = self.initial.start(len(centres), current.point)
        self.current = replace(current, centres=centres, pool=pool, point=point, n_draws=current.n_draws + 1)


def next_count(tries: Tries, goal: float, most: int) -> int:
    """The number of centres to try next, from the distances so far."""
    count = tries[-1][0]
    # A smooth kernel's distance falls ever faster.
    is_steepening = len(tries) > 2 and _slope(tries[-2], tries[-1]) > HOPE * _slope(tries[-3], tries[-2])
    wanted = min(
        max(_needed(tries, GOAL_SHARE * goal, HOPE if is_steepening else 1), LEAST_GROWTH * count),
        MOST_GROWTH * count,
    )
    return min(math.ceil(max(wanted, count + 16)), most)


def obstacle(tries: Tries, goal: float, most: int, n_rows: int, seconds: Timing) -> str | None:
    """The reason to stop adding centres, or `None`."""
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
    """The number of centres at which the steepest recent slope on a log-log plot reaches the goal."""
    count, distance = tries[-1]
    slopes = [_slope(earlier, tries[-1]) for earlier in tries[-3:-1]]
    slope = hope * max(*slopes, 0.1) if slopes else 2.0
    return count * math.exp(min(math.log(distance / goal) / slope, 30))


def _slope(earlier: tuple[int, float], later: tuple[int, float]) -> float:
    return math.log(earlier[1] / later[1]) / math.log(later[0] / earlier[0]) if earlier[0] < later[0] else 0.0
