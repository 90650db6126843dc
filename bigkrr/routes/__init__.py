"""The routes from training rows to a fitted function, and the planner that chooses among them.

A fit begins in `fitting.py`. It takes a `Session`, which holds the `Settings`, and rows that are `Prepared`.
`planner.py` chooses a route and opens it as a `Route`, which gives the `Fit`. `prediction.py` and `uncertainty.py`
then use that fit, and `validation.py` scores the `folds.py` on an open route.

Each route is a package with its `plan`, `fit`, `folds` and `posterior`. It offers them as `DEFINITION`, a
`RouteDefinition`. To add one, add its name to `ROUTES`.
"""

from importlib import import_module
from typing import Any

ROUTES = ("primal", "dual", "centres", "regions")  # route="auto" takes the first that suits the problem.
LOSS_ROUTE = (
    "dual"  # What "auto" is for any other loss than the squared one, even if the kernel has few features.
)


def route_named(name: str) -> Any:
    """The `RouteDefinition` of this name. Its package is imported now, so that the list of names costs nothing."""
    return import_module(f"{__name__}.{name}").DEFINITION
