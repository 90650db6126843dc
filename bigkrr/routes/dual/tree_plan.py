"""The plan for products through a tree, with the Vecchia preconditioner or the low-rank one."""

import math
from dataclasses import replace

from bigkrr.errors import BudgetError
from bigkrr.operators.spot_checks import SAMPLED_ROWS
from bigkrr.operators.tree import multipole
from bigkrr.planning.plan import USABLE, refusal
from bigkrr.planning.problem import Problem, Rates, Spectrum
from bigkrr.preconditioners.low_rank.pivoted_cholesky import FLOAT32_EPSILON
from bigkrr.preconditioners.tree_vecchia import sizing as vecchia
from bigkrr.progress import format_bytes
from bigkrr.routes.dual.costs import FLOAT32_LIMIT, SLACK, Costs, Footprint
from bigkrr.routes.dual.plan import DualPlan, plan_iterative
from bigkrr.routes.settings import Settings
from bigkrr.runtime.cells import count_blocks
from bigkrr.runtime.rounds import Resources
from bigkrr.solvers.krylov import ConjugateGradient, Minres

# By dimension. The work for each row is in float64 kernel entries, which scales it to the machine and the kernel.
FLOAT32_ENTRIES = {1: 150, 2: 350, 3: 2000}
FINE_ENTRIES = {1: 250, 2: 900, 3: 9000}
SETUP_SECONDS = {1: 0.05, 2: 0.3, 3: 4.0}  # The expansions of both orders, on one thread.
SORTING_SECONDS = 7e-7  # For each row: shuffling it and sorting it into the trees, on one thread.
DRIVER_SECONDS = 1e-6  # For each row on a cluster, beside the rounds, as the suite `hosts` measures it.
STEP_ROUNDS = 8  # Of a step whose vectors stay on the workers.
DIRECT_ROUND_SHARE = 0.2  # Of the time of a round of Dask tasks.
BORDER_BYTES = 3500  # That a block sends in a step, for each row on one of its sides.
MESSAGE_SECONDS = 3e-5  # For one block's message to another.
WORKER_VECTORS = 4  # For each column, beside the solver's: the charges at points and nodes, and the weights.
LEAST_TILE = 1024  # Room is kept for such tiles, to go back to.
FURTHER_COLUMN = 0.45  # Of the first column's time.
FLOAT32_GAIN, PRECISE_GAIN = (
    30.0,
    1e4,
)  # The most that the coefficients are first taken to exceed the targets.


class TreeCosts(Costs):
    """The seconds of a solve whose products go through a tree."""

    def computed_sweep(self, dtype: str) -> float:
        entries = (FLOAT32_ENTRIES if dtype == "float32" else FINE_ENTRIES)[self._dimensions]
        return entries * self._entry_of_each_row * (1 + FURTHER_COLUMN * (self._columns - 1))

    @property
    def checks(self) -> float:
        cycles = math.ceil(math.log(self.tol) / math.log(5e-4)) if self.dtype == "float32" else 1
        return cycles * self.computed_sweep("float64") + SAMPLED_ROWS * self._entry_of_each_row

    @property
    def build(self) -> float:
        expansions = SETUP_SECONDS[self._dimensions] / min(self.resources.threads_per_worker, 4)
        each = SORTING_SECONDS / self.resources.threads + DRIVER_SECONDS * self.resources.is_cluster
        return expansions + each * self.problem.n_samples

    @property
    def exchanges(self) -> float:
        """The seconds of one step's rounds and borders, and of its arithmetic on vectors that stay on the workers."""
        resources, n, d = self.resources, self.problem.n_samples, self._dimensions
        arithmetic = 480 * n * self._columns / self.rates.read_bytes / resources.threads
        if not resources.is_cluster:
            return STEP_ROUNDS * self.rates.round_seconds + arithmetic
        n_blocks = count_blocks(n, resources.threads)
        borders = BORDER_BYTES * (n_blocks - 1) * (n / n_blocks) ** (1 - 1 / d) * self._columns
        rounds = STEP_ROUNDS * DIRECT_ROUND_SHARE * self.rates.round_seconds
        messages = 3 * MESSAGE_SECONDS * n_blocks**2
        return rounds + arithmetic + (borders / resources.bandwidth + messages) / resources.workers

    @property
    def _dimensions(self) -> int:
        assert self.problem.radial is not None
        return self.problem.radial.dimensions

    @property
    def _entry_of_each_row(self) -> float:
        assert self.problem.radial is not None
        # A sum is measured through whole tiles, which are far slower than the tree's loops.
        seconds = min(self.rates.entry_seconds["float64"], 1.5e-9 * len(self.problem.radial.terms))
        return self.problem.n_samples * seconds / self.resources.threads


def plan_tree(
    problem: Problem, resources: Resources, settings: Settings, rates: Rates, spectrum: Spectrum
) -> DualPlan:
    """The plan for a tree. `plan_iterative` shares out the memory that the trees leave, and sizes a low-rank factor."""
    radial, n = problem.radial, problem.n_samples
    assert radial is not None
    sizes, n_trees = (n, radial.dimensions, problem.n_columns), len({term.stretch for term in radial.terms})
    driver = n_trees * multipole.expansion_bytes(radial.dimensions)
    trees = n_trees * multipole.piece_bytes(n, radial.dimensions) + vecchia.branch_bytes(n)
    rows = n * (20 + 8 * radial.dimensions)  # With their numbers, their places in the shuffle, and a target.
    held = driver + (trees + rows) // resources.workers
    tasks = resources.threads_per_worker * max(
        multipole.task_bytes(*sizes), vecchia.task_bytes(n, radial.dimensions, 1)
    )
    solver = Footprint(problem, resources, "cg", LEAST_TILE)
    taken = tasks - solver.tasks(0) + held  # Its tasks replace the tiles'.
    memory = resources.memory - int(taken / USABLE)
    driver_memory = resources.driver_memory - int(driver / USABLE)
    if min(USABLE * memory - solver.working(0), USABLE * driver_memory - solver.driver(0)) < 0:
        needed = max(taken + solver.working(0), driver + solver.driver(0))
        raise refusal(
            f"A tree of {n:,} rows",
            needed,
            min(resources.memory, resources.driver_memory),
            "",
            resources.is_cluster,
        )
    left = replace(resources, memory=memory, driver_memory=driver_memory)
    # Only the near sums are rounded to float32, and those are short.
    stiffness = problem.mean_weight * spectrum.variances[0] / problem.alpha
    is_low_precision = (
        FLOAT32_EPSILON * math.sqrt(FLOAT32_ENTRIES[radial.dimensions]) * stiffness < FLOAT32_LIMIT
    )
    precision = (
        settings.precision if settings.precision != "auto" else "mixed" if is_low_precision else "float64"
    )
    inner = replace(settings, gram="recompute", precision=precision, preconditioner="auto")
    plans = []
    if settings.rank is None and settings.preconditioner != "low_rank":
        no_factor = replace(inner, rank=0, tile_size=settings.tile_size or LEAST_TILE)
        bare = plan_iterative(problem, left, no_factor, rates, spectrum, TreeCosts)
        costs = TreeCosts(problem, resources, rates, spectrum, problem.tol or settings.tol, bare.tile_dtype)
        plans += _with_vecchia(bare, costs)
    try:
        low_rank = plan_iterative(problem, left, inner, rates, spectrum, TreeCosts)
        plans.append(replace(low_rank, operator="tree"))
    except BudgetError:
        if not plans:
            raise
    plan = (
        plans[0]
        if settings.preconditioner in ("vecchia", "combined")
        else min(plans, key=lambda one: one.seconds)
    )
    helper = "each row's nearest neighbours" if plan.preconditioner == "vecchia" else "a low-rank factor"
    reason = (
        f"The Gram matrix would take {format_bytes(8 * n**2)}. A tree multiplies by it in near-linear time, "
        f"preconditioned by {helper}; {min(n, SAMPLED_ROWS):,} exact rows check it."
    )
    gain = min(max(stiffness, 1), FLOAT32_GAIN if precision == "mixed" else PRECISE_GAIN) / (
        spectrum.variances[0] or 1
    )
    return replace(plan, gram="tree", reason=reason, memory=plan.memory + taken, tiles=0, gain=gain)


def _with_vecchia(bare: DualPlan, costs: TreeCosts) -> list[DualPlan]:
    """The plan with the tree Vecchia preconditioner; none if the workers have no room for it and the vectors."""
    problem, resources, n = costs.problem, costs.resources, costs.problem.n_samples
    assert problem.radial is not None
    method = Minres if bare.solver == "minres" else ConjugateGradient
    # On threads, the vectors are counted as the driver's already.
    column = 8 * n * (method.VECTORS + WORKER_VECTORS) * resources.is_cluster // resources.workers
    if column > bare.memory_allowance:
        return []
    columns = min(bare.right_sides_at_once, max(bare.memory_allowance // max(2 * column, 1), 1))
    bare = replace(
        bare,
        right_sides_at_once=columns,
        memory=bare.memory + columns * column,
        memory_allowance=bare.memory_allowance - columns * column,
    )
    at_once = min(problem.n_systems, columns)
    kept = vecchia.kept_bytes(n, problem.radial.dimensions, at_once) // resources.workers
    spilled = max(kept - bare.memory_allowance, 0)
    if spilled > bare.disk_allowance:
        return []
    alpha = problem.alpha / problem.mean_weight
    iterations = vecchia.expected_iterations(
        problem.radial.points(costs.spectrum.sample), n, problem.radial.terms, alpha, costs.tol
    )
    building = vecchia.build_seconds(n, problem.n_systems) / resources.threads
    applying = iterations * vecchia.apply_seconds(n, problem.n_columns) / resources.threads
    shares = {
        "arithmetic": costs.build + costs.checks + iterations * costs.sweep,
        "the preconditioner": building + applying,
        "the exchanges of each step": iterations * costs.exchanges,
    }
    plan = replace(
        bare,
        operator="tree",
        preconditioner_source="tree_vecchia",
        preconditioner="vecchia",
        iterations=round(iterations),
        seconds=SLACK * sum(shares.values()),
    )
    limit = max(shares, key=shares.__getitem__)
    return [
        replace(plan, memory=bare.memory + kept - spilled, disk=spilled * resources.workers, limited_by=limit)
    ]
