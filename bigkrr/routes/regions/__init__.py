"""The route by regions: many small, overlapping exact solves, in time linear in the rows. It is approximate.

A rough kernel is nearly local, so the rows far from a point hardly change the fit there. What they do change, a trend
on a few centres takes up.

`fit.py` drives three steps. A pass samples the rows (`sampling.py`), and the sample gives the trend and the cuts
between shards (`partition.py`). A second pass deals the rows to the shards (`shards.py`). Then a task for each shard
cuts it into regions, adds their halos (`halos.py`) and solves them (`local.py`). `model/regions.py` holds the result.

Its record has one array: "misfits" estimates √(objective / α) for each target.
"""

from bigkrr.errors import InputError, warn_caller
from bigkrr.kernels.kernel import Kernel
from bigkrr.planning.problem import Request
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.regions.fit import RegionsRoute
from bigkrr.routes.regions.folds import RegionsValidation
from bigkrr.routes.regions.plan import RegionsPlan, offer_regions, plan_regions
from bigkrr.routes.regions.posterior import RegionsPosterior
from bigkrr.routes.route import Route, RouteDefinition
from bigkrr.routes.session import Session
from bigkrr.routes.settings import Settings


class ByRegions(RouteDefinition):
    posterior = RegionsPosterior
    validation = RegionsValidation
    plan, offer = staticmethod(plan_regions), staticmethod(offer_regions)

    def check_settings(self, settings: Settings) -> None:
        if settings.solver not in ("auto", "direct") or settings.gram in ("zarr", "tree"):
            raise InputError(
                'route="regions" has no Gram matrix, and solves directly. Leave solver and gram at "auto".'
            )

    def open(
        self, session: Session, data: Prepared, kernel: Kernel, request: Request, plan: RegionsPlan
    ) -> Route:
        if session.settings.max_distance != Settings.max_distance and session.settings.route == "regions":
            warn_caller("max_distance has no effect on regions. A larger region_size lowers their distance.")
        return RegionsRoute(session, data, kernel, plan)

    def loss_request(self, session: Session, shape: tuple[int, ...], alpha: float) -> Request:
        raise InputError('route="regions" fits only the squared loss. For another, use route="centres".')


DEFINITION = ByRegions()
