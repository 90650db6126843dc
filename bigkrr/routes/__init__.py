"""The routes from training rows to a fitted function, and the planner that chooses among them.

Each route is a package that offers a `RouteDefinition` as `DEFINITION`. To add one, add its name to `ROUTES`.
"""

from importlib import import_module
from typing import Any

ROUTES = ("primal", "dual", "centres", "regions")  # route="auto" takes the first that suits the problem.


def route_named(name: str) -> Any:
    """The `RouteDefinition` of this name. Its package is imported now, so that the list of names costs nothing."""
    return import_module(f"{__name__}.{name}").DEFINITION
