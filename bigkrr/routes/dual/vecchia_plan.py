"""The plan for tiles with the block Vecchia preconditioner, alone or after a low-rank part."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bigkrr.errors import BudgetError, InputError
from bigkrr.planning.plan import BLAS_EFFICIENCY, refusal
from bigkrr.planning.problem import Problem, Rates, Spectrum
from bigkrr.preconditioners.block_vecchia.block_factors import BATCH_ROWS, OWN_SHARE, BlockShape
from bigkrr.preconditioners.block_vecchia.supernodes import FLOAT32_STIFFNESS
from bigkrr.progress import format_seconds
from bigkrr.routes.dual.costs import Costs, Footprint, Trace
from bigkrr.routes.dual.plan import DualPlan, plan_iterative
from bigkrr.routes.settings import Settings
from bigkrr.runtime.rounds import Resources

SHAPES = {
    "vecchia": [BlockShape(256, 0), BlockShape(512, 0), BlockShape(1024, 0)],
    "combined": [
        BlockShape(256, 256),
        BlockShape(512, 256),
        BlockShape(512, 512),
        BlockShape(768, 384),
        BlockShape(768, 768),
        BlockShape(1024, 512),
        BlockShape(1024, 1024),
    ],
}
HALO = 4  # A batch of supernodes names about so many times its own rows.
MARGIN = 0.85  # Its count of iterations is the rougher guess.


@dataclass(frozen=True)
class BlockVecchiaCosts(Costs):
    """The seconds of a solve with block Vecchia. The rank is ignored: the low-rank factor is only a reserve."""

    shape: BlockShape = BlockShape(256, 0)  # noqa: RUF009  (It is frozen.)

    def iterations(self, rank: int, trace: Trace | None = None) -> float:
        """The iterations grow with what the landmarks leave of a row's variance, over what its neighbours would.

        They grow faster the smoother the kernel. The constants are fitted to measured solves: two in three within a
        factor of 1.5, and all within 2.5.
        """
        (width, landmarks), variance = self.shape, self.spectrum.variance
        n, noise = self.problem.n_samples, self.problem.alpha / self.problem.mean_weight
        drop = max(math.log((variance(landmarks) + noise) / (variance(n / 4) + noise)), 0)
        smoothness = min(math.log(variance(256) / variance(512)), 2)
        sizes = (n / 1e4) ** 0.25 * (512 / width) ** 0.6 * (1 + landmarks / 256) ** 0.3
        # In many dimensions, no few rows are much nearer than the rest.
        breadth = min(max(self.problem.n_features / 12, 1), 100) ** (0.15 if landmarks else 0.3)
        count = 7.7 * sizes * breadth * math.exp(0.3 * drop + 0.37 * smoothness * min(drop, 4))
        if self.spectrum.screening is not None:
            # Under the L1 distance, a far row that shares a coordinate tells as much as a near one. So what the
            # neighbours miss is measured. Fitted to 80 solves of up to 14,000 rows, all within a factor of 2.
            near, best = self.spectrum.screening
            missed = float(np.log((near + noise) / (best + noise)).mean())
            count = 27 * (n / 1e4) ** 0.8 * (512 / width) ** 0.46 * math.exp(0.13 * drop + 1.36 * missed)
        return 1 + count * math.log(self.tol) / math.log(1e-6)

    def factor(self, rank: int) -> float:
        (width, landmarks), problem = self.shape, self.problem
        is_low_precision = (
            problem.mean_weight * self.spectrum.variances[0] < FLOAT32_STIFFNESS * problem.alpha
        )
        dtype = "float32" if is_low_precision else "float64"
        flops = width * (OWN_SHARE * (width / 3 + landmarks) + width + 2 * landmarks)
        seconds = (
            OWN_SHARE * width * (self._fill(dtype) + 16 / self.rates.read_bytes)
            + flops / (BLAS_EFFICIENCY**2 * self.rates.flops[dtype])
            + HALO * landmarks * self._fill("float64")
            + (HALO + 1) * landmarks**2 / self.rates.flops["float64"]
        )
        searching = 2.5e-9 * (6 * width + problem.n_samples * OWN_SHARE / width / 2)
        each = (searching + problem.n_systems * seconds) / self.resources.threads + 4e-6
        return problem.n_samples * each + (2 + problem.n_systems) * self.rates.round_seconds

    def precondition(self, rank: int) -> float:
        rounds, entries = 1 + bool(self.shape.landmarks), self.problem.n_samples * sum(self.shape)
        reading = 4 * min(self.problem.n_systems, self._columns) / self.rates.read_bytes
        vectors = 8 * HALO * self.problem.n_samples * self._columns
        passes = (
            8 / self.rates.read_bytes + self.resources.is_cluster * (1 + rounds) / self.resources.bandwidth
        )
        return (
            rounds * entries * (reading + 1e-10 * self._columns) / self.resources.threads + vectors * passes
        )


def with_block_vecchia(
    low_rank: DualPlan,
    problem: Problem,
    resources: Resources,
    settings: Settings,
    rates: Rates,
    spectrum: Spectrum,
) -> DualPlan:
    """The quickest of the low-rank plan and those with block Vecchia, or the one that was asked for."""
    wanted = settings.preconditioner
    if wanted == "low_rank" or (wanted == "auto" and (settings.rank is not None or problem.further_vectors)):
        return low_rank
    if not (problem.has_geometry and problem.rows_in_memory):
        if wanted == "auto":
            return low_rank
        raise InputError(
            f'preconditioner="{wanted}" needs a built-in, positive definite kernel, and rows that take at most '
            'a quarter of the memory. Leave it at "auto".'
        )
    plans, shapes = [], SHAPES.get(wanted) or [shape for kind in SHAPES.values() for shape in kind]
    without_factor = replace(settings, rank=0, preconditioner="auto")
    # The low-rank factor's count errs low under the L1 distance too, so the two are compared without that measure.
    make_plan = partial(
        plan_iterative, problem, resources, without_factor, rates, replace(spectrum, screening=None)
    )
    bare = make_plan(reserved=resources.memory)
    for shape in shapes:
        kept, working = _bytes(problem, resources, shape, bare.right_sides_at_once)
        # The low-rank factor is only ever built once the Vecchia factors are freed.
        allowance = min(low_rank.memory_allowance, bare.memory_allowance - working)
        if kept <= allowance or (
            wanted != "auto" and kept <= allowance + low_rank.disk_allowance and allowance > 0
        ):
            plan = make_plan(
                partial(BlockVecchiaCosts, shape=shape), bare.memory_allowance - allowance + kept
            )
            memory = plan.memory + working + min(kept, allowance)
            plans.append(replace(plan, vecchia_shape=shape, memory=memory, memory_allowance=allowance))
    if not plans and wanted != "auto":
        raise _refusal(problem, resources, wanted, bare.right_sides_at_once, bare.memory)
    best = min(plans, key=lambda plan: plan.seconds, default=None)
    if best is None or (wanted == "auto" and best.seconds > MARGIN * low_rank.seconds):
        return low_rank
    if spectrum.screening is not None:
        costs = partial(BlockVecchiaCosts, shape=best.vecchia_shape)
        timed = plan_iterative(problem, resources, without_factor, rates, spectrum, costs, resources.memory)
        best = replace(best, iterations=timed.iterations, seconds=max(timed.seconds, best.seconds))
    name = "combined" if best.vecchia_shape.landmarks else "vecchia"
    reason = (
        f"{best.reason} Each row is conditioned on its neighbours; with a low-rank preconditioner alone it would "
        f"take {format_seconds(low_rank.seconds)}."
    )
    reserve = {field: getattr(low_rank, field) for field in ("max_rank", "growth", "rank_if_indefinite")}
    rank = sum(best.vecchia_shape)
    return replace(
        best,
        preconditioner_source="block_vecchia",
        preconditioner=name,
        reason=reason,
        rank=rank,
        precise_factor=False,
        **reserve,
    )


def require_room_for_vecchia(problem: Problem, resources: Resources, settings: Settings) -> None:
    """If block Vecchia is asked for and not even the solver fits, refuse with the memory that both need."""
    solver = Footprint(problem, resources, "cg", settings.tile_size or 16)
    if settings.preconditioner in SHAPES and solver.spare(0) < 0:
        raise _refusal(
            problem, resources, settings.preconditioner, 1, max(solver.working(0), solver.driver(0))
        )


def _refusal(
    problem: Problem, resources: Resources, kind: str, columns: int, solver_bytes: int
) -> BudgetError:
    needed = sum(_bytes(problem, resources, SHAPES[kind][0], columns)) + solver_bytes
    return refusal(f'preconditioner="{kind}"', needed, resources.memory, is_cluster=resources.is_cluster)


def _bytes(problem: Problem, resources: Resources, shape: BlockShape, columns: int) -> tuple[int, int]:
    """The bytes that a worker keeps, and those that its tasks and the driver need besides."""
    n, systems = problem.n_samples, min(problem.n_systems, columns)
    kept = 4 * n * (sum(shape) + OWN_SHARE + 1) * systems // resources.workers
    batch = min(2 * HALO * BATCH_ROWS, n) * (2 * problem.row_bytes + 8 * shape.landmarks)
    task = batch + 12 * BATCH_ROWS * sum(shape) + 48 * shape.width**2
    points = 12 * n * min(problem.n_features, 48)
    return math.ceil(1.1 * kept), resources.threads_per_worker * task + points + 8 * HALO * n * (
        2 + 2 * columns
    )
