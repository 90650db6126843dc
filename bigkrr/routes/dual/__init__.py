"""The dual route: one coefficient for each training row, from a solve with the Gram matrix. It is exact.

`planner.py` chooses among a direct solve, tiles (`plan.py`, `vecchia_plan.py`) and a tree (`tree_plan.py`). The plan
names one of the `operators.py` and one of the `preconditioners.py`, and `fit.py` solves with those.

Its record has the training rows, and their "weights" if they had any.
"""

from dataclasses import replace

from bigkrr.kernels.kernel import Kernel
from bigkrr.planning.plan import FEW_TARGETS, Plan, memory_beside_coefficients
from bigkrr.planning.problem import Problem, Rates, Request
from bigkrr.progress import logger
from bigkrr.routes.dual.fit import DualRoute
from bigkrr.routes.dual.folds import dual_validation
from bigkrr.routes.dual.losses import fit_dual_loss, request_of_steps
from bigkrr.routes.dual.operators import read_layout
from bigkrr.routes.dual.plan import DualPlan
from bigkrr.routes.dual.planner import plan_dual, plan_if_direct
from bigkrr.routes.dual.posterior import DualPosterior
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.route import Route, RouteDefinition
from bigkrr.routes.session import Session
from bigkrr.routes.settings import Settings
from bigkrr.rows.blocks import Partition, RowBlocks
from bigkrr.runtime.rounds import Resources

BATCH_BYTES = 600_000_000  # At most, for one batch of many targets.
TARGET_BYTES = 160  # For each row and each target of a batch.


class Dual(RouteDefinition):
    posterior = DualPosterior
    validation = staticmethod(dual_validation)
    takes_offers = True
    streams_losses = False
    ridge_fits_in_a_loss = 3
    plan = staticmethod(plan_dual)
    loss_request, fit_loss = staticmethod(request_of_steps), staticmethod(fit_dual_loss)

    def suits(self, problem: Problem, resources: Resources, settings: Settings) -> bool:
        return True

    def prepare_problem(
        self, session: Session, data: Prepared, kernel: Kernel, request: Request, may_write: bool
    ) -> Problem:
        """The problem as the settled rows and the work directory stand."""
        data.load_or_stage(kernel, session.resources(), may_write)
        whole = RowBlocks(data.X, Partition.even(len(data.X), len(data.X)))
        by_columns = data.is_wide(kernel) and session.runtime.reaches(whole)
        problem = replace(data.problem(kernel, request), may_read_by_columns=by_columns)
        if (workdir := session.settings.work_folder) is None:
            return problem
        if (key := data.key(kernel)) is None:
            logger.warning("the kernel states no key, so nothing is kept in the work directory")
            return problem
        others = 0 if session.runtime.budget.disk_limit is None else workdir.size() - (workdir / key).size()
        layout = read_layout(workdir / key)
        return replace(problem, is_kept=True, kept_layout=layout, disk_taken=problem.disk_taken + others)

    def plan_unmeasured(self, problem: Problem, resources: Resources, settings: Settings) -> Plan | None:
        return plan_if_direct(problem, resources, settings, Rates())

    def targets_at_once(self, problem: Problem, n_targets: int, memory: int) -> int:
        spare = memory_beside_coefficients(problem.n_samples, n_targets, memory)
        room = min(spare // 3, BATCH_BYTES) // (TARGET_BYTES * problem.n_samples)
        return min(n_targets, max(room, FEW_TARGETS))

    def open(
        self, session: Session, data: Prepared, kernel: Kernel, request: Request, plan: DualPlan
    ) -> Route:
        if other := request.other_plan:  # What that route keeps counts against the same allowance.
            memory = plan.memory_allowance + other.memory
            disk = plan.disk_allowance + other.disk // other.workers
            plan = replace(plan, memory_allowance=memory, disk_allowance=disk)
        return DualRoute(session, data, kernel, plan)


DEFINITION = Dual()
