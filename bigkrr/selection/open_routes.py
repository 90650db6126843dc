"""The routes that the grid search and the learning keep open from one penalty to the next.

An open route keeps its tiles and its preconditioner, so a further penalty costs little more than the iterations.
"""

from bigkrr.planning.plan import Plan
from bigkrr.routes.route import Route
from bigkrr.runtime.rounds import Resources

KEPT_SHARE = 0.25  # Of the free memory and disk, at most, stays with open routes while another is opened.


class OpenRoutes(dict[int, Route]):
    """Routes that are kept for further penalties, for as long as they leave room for other work."""

    def make_room(self, resources: Resources, share: float = KEPT_SHARE) -> Plan | None:
        """Close all the routes if they take more than this share. Returns the plan of one that stays open."""
        plans = [route.plan for route in self.values()]
        memory, disk = sum(plan.memory for plan in plans), sum(plan.disk / plan.workers for plan in plans)
        if memory > share * min(resources.memory, resources.driver_memory) or disk > share * resources.disk:
            self.close()
        return plans[0] if self else None

    def close(self, but: int | None = None) -> None:
        for key in [key for key in self if key != but]:
            self.pop(key).close()
