"""The factor's sizes, and what the planner needs to know of its cost. Importing this does not load numba."""

from collections.abc import Sequence

from bigkrr.arrays import Matrix
from bigkrr.kernels.radial import Term

# By dimension: a family's members, and how many of them may be its own.
SHAPES = {1: (16, 10), 2: (48, 24), 3: (64, 24)}
BRANCH_ROWS = 1 << 17
LEAST_BRANCH_ROWS = 1 << 12
BRANCHES = 8  # At least, so that threads have equal shares.


def branch_rows(n_rows: int) -> int:
    return min(max(n_rows // BRANCHES, LEAST_BRANCH_ROWS), BRANCH_ROWS)


def driver_bytes(n: int, d: int, n_columns: int) -> int:
    """The tree and each system's rotations, and the most of what building and applying need for a moment."""
    return n * (36 + 16 * n_columns + max(24 * d + 32, 44 * n_columns))


def task_bytes(n: int, d: int, n_columns: int) -> int:
    """One thread's, for a branch and its halo."""
    return min(2 * branch_rows(n), n) * max(200 + 4 * SHAPES[d][0], 48 * n_columns)


def kept_bytes(n: int, d: int, n_systems: int) -> int:
    """What all the sites together keep, or spill. A system is one penalty with one set of weights."""
    width, family_size = SHAPES[d]
    return n * (20 + 13 * width // family_size + n_systems * (4 * width + 10))


def build_seconds(n: int, n_systems: int) -> float:
    """On one thread."""
    return n * (0.9e-6 + 2e-6 * n_systems)


def apply_seconds(n: int, n_columns: int) -> float:
    """On one thread."""
    return n * (0.02e-6 + 0.03e-6 * n_columns)


def expected_iterations(sample: Matrix, n: int, terms: Sequence[Term], noise: float, tol: float) -> int:
    """For n rows spread as the sample is, where `noise` is alpha over the mean weight."""
    return 14
