"""The plan for a fit on centres.

Whatever shapes the model, such as the sizes of samples, follows from counts of operations and never from a
measurement. So the same seed gives the same model on any machine that has room for it.
"""

import math
from dataclasses import dataclass, field, replace

from bigkrr.errors import InputError
from bigkrr.kernels.engine import WORTH_COMPILING
from bigkrr.operators.centres import NOT_DEFINITE
from bigkrr.operators.streamed.risk import GRAM_ROWS
from bigkrr.planning.plan import BLAS_EFFICIENCY, DISK_BYTES, FIXED_SECONDS, USABLE, Plan, largest, refusal
from bigkrr.planning.problem import Problem, Rates, Spectrum
from bigkrr.progress import format_seconds
from bigkrr.routes.settings import Settings
from bigkrr.rows.sources import BLOCK_BYTES
from bigkrr.runtime.rounds import Resources
from bigkrr.solvers.descent import MOST_FACTORS, count_grams

MAX_CENTRES = 30_000
FIRST_CENTRES = 128
MOST_GROWTH = 2.5
CHECKED_ROWS = 500  # Of each kind, at least.
CHEAP_FLOPS = 3e10  # A Hessian that costs less is summed over all the rows.
SERIAL_SHARE = 0.03  # Of all the processor time on a cluster, as the suite `hosts` measures it.
NOISE = 1.0  # Of the target's deviation, as planned for.


@dataclass(frozen=True)
class CentreCosts:
    """The sample sizes, time and memory of a fit, as functions of the number of centres."""

    problem: Problem
    tol: float

    def pool_rows(self, count: int) -> int:
        """The rows that a survey draws of each of its three kinds. With overlaps, they are 2 to 3 times this."""
        return 1024 + count

    def checked_rows(self, count: int) -> int:
        return max(CHECKED_ROWS, count // 3)

    def hessian_rows(self, count: int) -> int:
        """The number of sampled rows in the Hessian. More rows cost 2 r² each, and save passes."""
        n = self.problem.n_samples
        if 2 * n * count**2 <= CHEAP_FLOPS:
            return n
        choices = [n, *(count * 2**power for power in range(3, 30) if count * 2**power < n / 2)]
        return min(choices, key=lambda rows: self._solve_flops(count, rows, self.tol))

    def passes(self, count: int, rows: int, tol: float) -> float:
        """The passes that a solve takes. A sample of m rows leaves CG the rate √(r / m)."""
        return 3 if rows == self.problem.n_samples else 2.5 + 2 * math.log(tol) / math.log(count / rows / 2)

    def round_seconds(self, count: int, tol: float, rates: Rates, resources: Resources) -> float:
        """The time to choose so many centres, solve on them, and measure the distance."""
        n, rows = self.problem.n_samples, self.hessian_rows(count)
        passes = self.passes(count, rows, tol) + 2
        flops = BLAS_EFFICIENCY * rates.flops["float64"]
        entry = 1.1 * rates.entry_seconds["float64"] + 4 * (self.problem.n_columns - 1) / flops
        entries = n * (passes * count + min(2.5 * self.checked_rows(count), n))
        shared = (entries * entry + (1 + self._n_grams(count)) * rows * count**2 / flops) / resources.threads
        reading = passes * n * self.problem.row_bytes / DISK_BYTES / resources.workers
        alone = (3 * min(2.5 * self.pool_rows(count), n) + 2 * count) * count**2 / flops
        alone /= min(resources.threads, resources.threads_per_worker + resources.is_cluster)
        return shared + alone + reading * (not self.problem.rows_in_memory) + passes * rates.round_seconds

    def memory(self, count: int, resources: Resources) -> tuple[int, int]:
        """The bytes needed in the driver, and in a worker. With threads, both are their sum."""
        problem, square = self.problem, 8 * (count + 1) ** 2
        pool = min(3 * self.pool_rows(count), problem.n_samples)
        row = problem.row_bytes + 8 * problem.n_columns + 64
        n_grams, n_factors = self._n_grams(count), min(problem.n_systems, MOST_FACTORS + 1)
        solving = square * (1 + n_grams * (1 + n_factors)) + 8 * count * problem.n_columns * 12
        driver = 2 * pool * row + max(3 * square + 8 * pool * count, solving)
        summing = n_grams * square + 8 * 3 * GRAM_ROWS * count
        task = max(summing, 3 * pool * row) + 2 * count * problem.row_bytes + 4 * BLOCK_BYTES
        worker = resources.threads_per_worker * task + square * (n_grams + resources.is_cluster)
        if resources.is_cluster:
            return driver, worker
        return (max(driver, worker + 2 * square + 2 * pool * row),) * 2

    def _n_grams(self, count: int) -> int:
        return count_grams(self.problem.n_classes, count)

    def _solve_flops(self, count: int, rows: int, tol: float) -> float:
        entry = self.problem.entry_flops + 4 * self.problem.n_columns
        return 2 * rows * count**2 + self.passes(count, rows, tol) * self.problem.n_samples * count * entry


@dataclass(frozen=True, kw_only=True)
class CentresPlan(Plan):
    """A plan with the cost model that sizes the samples of the search. `max_rank` is the most centres that fit."""

    costs: CentreCosts = field(repr=False, compare=False)

    def _method(self) -> dict[str, str]:
        return {"centres": f"about {self.n_centres:,}, for about {self.iterations:,} passes over the rows"}


def plan_centres(
    problem: Problem, resources: Resources, settings: Settings, rates: Rates, spectrum: Spectrum | None
) -> CentresPlan:
    """The plan of a fit on centres. Rates and a spectrum affect only the expected time and number."""
    if not problem.positive_definite:
        raise InputError(NOT_DEFINITE)
    if not problem.alpha:
        raise InputError('route="centres" needs a positive alpha: without one, its distance has no bound.')
    if (settings.n_centres or 0) > MAX_CENTRES and problem.n_samples > MAX_CENTRES:
        raise InputError(f"n_centres is {settings.n_centres:,}, and the limit is {MAX_CENTRES:,}.")
    n, costs = problem.n_samples, CentreCosts(problem, settings.tol)

    def fits(count: int) -> bool:
        driver, worker = costs.memory(count, resources)
        return driver <= USABLE * resources.driver_memory and worker <= USABLE * resources.memory

    least = min(settings.n_centres or FIRST_CENTRES, n)
    if not fits(least):
        needed, free = max(costs.memory(least, resources)), min(resources.memory, resources.driver_memory)
        raise refusal(
            f"A fit on {least:,} centres",
            needed,
            free,
            ", or lower n_centres" * bool(settings.n_centres),
            resources.is_cluster,
        )
    if settings.n_centres:
        count = most = least
        rounds = 1.15
        reason = f"{count:,} centres were asked for; the distance from the exact model is reported."
    else:
        most = largest(least, min(n, MAX_CENTRES), fits)
        count = least if spectrum is None else _expected_count(problem, settings, spectrum, least, most)
        rounds = 1.0 if count == least else 1.6
        reason = (
            f"Centres were asked for. They grow, to at most {most:,}, until the distance from the exact model is "
            f"within {settings.max_distance:g}; how many that takes depends on the target too."
        )
    worker = costs.memory(most, resources)[1]
    alone = replace(resources, workers=1, threads=1, is_cluster=False)
    work = rounds * costs.round_seconds(count, settings.tol, replace(rates, round_seconds=0), alone)
    return CentresPlan(
        **problem.sizes_on(resources),
        route="centres",
        solver="cg",
        reason=reason,
        seconds=FIXED_SECONDS + rounds * costs.round_seconds(count, settings.tol, rates, resources),
        memory=costs.memory(count, resources)[1],
        iterations=round(rounds * (costs.passes(count, costs.hessian_rows(count), settings.tol) + 3)),
        n_centres=count,
        max_rank=most,
        compiled=10 * n * (least + CHECKED_ROWS) > WORTH_COMPILING,
        memory_allowance=max(int(USABLE * resources.memory) - worker, resources.memory // 8),
        disk_allowance=resources.disk,
        costs=costs,
    ).with_serial(SERIAL_SHARE * work * resources.is_cluster)


def offer_centres(
    problem: Problem, resources: Resources, settings: Settings, rates: Rates, spectrum: Spectrum
) -> str:
    """A sentence on what centres would cost in place of an exact fit."""
    plan = plan_centres(problem, resources, settings, rates, spectrum)
    seconds = format_seconds(plan.seconds)
    offer = f'An approximation, route="centres", would take about {seconds} on {plan.n_centres:,} centres'
    if settings.n_centres:
        return f"{offer}."
    if plan.n_centres == plan.max_rank:
        return f"{offer}, the most that fit, which may not come within {settings.max_distance:g} of the exact model."
    return f"{offer} or so, to come within {settings.max_distance:g} standard deviations of the exact model."


def _expected_count(problem: Problem, settings: Settings, spectrum: Spectrum, least: int, most: int) -> int:
    """The number of centres that `max_distance` is likely to need.

    Noise in the targets meets about r eigenvalues of the size that the centres leave; each above α costs 1/n.
    """

    def is_too_few(count: int) -> bool:
        eigenvalue = problem.n_samples * problem.mean_weight * spectrum.variance(count) / count
        share = min(eigenvalue / problem.alpha, math.sqrt(eigenvalue / problem.alpha))
        return NOISE * share * math.sqrt(count / problem.n_samples) > settings.max_distance

    return largest(least, most, is_too_few)
