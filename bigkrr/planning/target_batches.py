"""How many targets are solved at once."""

from bigkrr.planning.problem import Problem
from bigkrr.planning.room import USABLE, refusal

FEW_TARGETS = 256  # So many are never parted.
PRIMAL_TARGETS = 2048
BATCH_BYTES = 600_000_000
COLUMN_BYTES = 160  # For each row.


def batch_width(problem: Problem, n_targets: int, is_primal: bool, memory: int) -> int:
    """The coefficients of all the targets stay in memory, and a batch gets a share of the rest."""
    kept = 8 * n_targets * (2 * (problem.width or 0) if is_primal else problem.n_samples)
    if kept > USABLE * memory:
        raise refusal(f"A model of {n_targets:,} targets", kept, memory, ", or fit fewer targets")
    room = min((int(USABLE * memory) - kept) // 3, BATCH_BYTES) // (COLUMN_BYTES * problem.n_samples)
    return min(n_targets, PRIMAL_TARGETS if is_primal else max(room, FEW_TARGETS))
