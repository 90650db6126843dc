"""The route on centres: a Nyström approximation on a few training rows, at a measured distance from the exact fit.

Its record has the centres as its rows, and two arrays. "misfits" is √(objective / alpha) for each target. "root" is
the upper triangle, row by row, of R with RᵀR = [1, φ]ᵀW[1, φ] + the least penalty; it gives standard deviations.
"""

from bigkrr.errors import InputError
from bigkrr.kernels.kernel import Kernel, Precomputed
from bigkrr.planning.problem import Problem, Request
from bigkrr.routes.centres.fit import CentresRoute
from bigkrr.routes.centres.folds import CentresValidation
from bigkrr.routes.centres.plan import CentresPlan, offer_centres, plan_centres
from bigkrr.routes.centres.posterior import CentresPosterior
from bigkrr.routes.fitting import fit_streamed_loss
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.route import Route, RouteDefinition
from bigkrr.routes.session import Session
from bigkrr.routes.settings import Settings


class OnCentres(RouteDefinition):
    posterior = CentresPosterior
    validation = CentresValidation
    fit_loss = staticmethod(fit_streamed_loss)
    plan, offer = staticmethod(plan_centres), staticmethod(offer_centres)

    def check_settings(self, settings: Settings) -> None:
        if settings.solver not in ("auto", "cg") or settings.gram in ("zarr", "tree"):
            raise InputError(
                'route="centres" has no Gram matrix, and its own solver. Leave solver and gram at "auto".'
            )

    def prepare_problem(
        self, session: Session, data: Prepared, kernel: Kernel, request: Request, may_write: bool
    ) -> Problem:
        if isinstance(kernel, Precomputed):
            data.load_or_stage(kernel, session.resources(), may_write=False)
        return data.problem(kernel, request)

    def open(
        self, session: Session, data: Prepared, kernel: Kernel, request: Request, plan: CentresPlan
    ) -> Route:
        return CentresRoute(session, data, kernel, plan)


DEFINITION = OnCentres()
