"""The primal route: one coefficient for each explicit feature of a linear or polynomial kernel. It is exact.

Its record has the arrays "summary" and "shift" of a `Summary`, unless they would be large.
"""

from dataclasses import replace

from bigkrr.arrays import Block
from bigkrr.kernels.kernel import Kernel
from bigkrr.planning.plan import BATCH_TARGETS, Plan, memory_beside_coefficients
from bigkrr.planning.problem import Problem, Request
from bigkrr.routes.fitting import fit_streamed_loss
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.primal.fit import PrimalRoute, may_need_qr
from bigkrr.routes.primal.folds import PrimalValidation
from bigkrr.routes.primal.losses import PrimalLossRoute
from bigkrr.routes.primal.plan import plan_primal, primal_pays
from bigkrr.routes.primal.posterior import PrimalPosterior
from bigkrr.routes.route import Route, RouteDefinition
from bigkrr.routes.session import Session


class Primal(RouteDefinition):
    posterior = PrimalPosterior
    validation = PrimalValidation
    fit_loss = staticmethod(fit_streamed_loss)
    suits, plan = staticmethod(primal_pays), staticmethod(plan_primal)

    def refine_problem(self, problem: Problem, kernel: Kernel, sample: Block, fit_intercept: bool) -> Problem:
        return replace(problem, needs_qr=may_need_qr(problem, kernel, sample, fit_intercept))

    def targets_at_once(self, problem: Problem, n_targets: int, memory: int) -> int:
        memory_beside_coefficients(2 * self.n_coefficients(problem), n_targets, memory)
        return min(n_targets, BATCH_TARGETS)

    def n_coefficients(self, problem: Problem) -> int:
        return problem.width or 0

    def open(self, session: Session, data: Prepared, kernel: Kernel, request: Request, plan: Plan) -> Route:
        if request.further_vectors:  # Only `loss_request` asks for them.
            return PrimalLossRoute(session, data, kernel, plan, len(request.alphas))
        return PrimalRoute(session, data, kernel, plan)

    def loss_request(self, session: Session, shape: tuple[int, ...], alpha: float) -> Request:
        return super().loss_request(session, shape, alpha)._replace(further_vectors=1)


DEFINITION = Primal()
