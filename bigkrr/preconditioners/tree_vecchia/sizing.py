"""The factor's sizes, and what the planner needs to know of its cost. Importing this does not load numba."""

import math
from collections.abc import Sequence

import numpy as np

from bigkrr.arrays import Matrix
from bigkrr.kernels.formula import Profile
from bigkrr.kernels.geometry import Term
from bigkrr.runtime.cells import MOST_ROWS

# By dimension: a supernode's members, and how many of them may be its own.
SHAPES = {1: (16, 10), 2: (64, 24), 3: (64, 24)}
# How fast the iterations grow with the digits resolved, and the power of the distance at which smoothness ends.
SMOOTHNESS = {
    Profile.MATERN_1: (0.046, 1),
    Profile.MATERN_3: (0.08, 3),
    Profile.MATERN_5: (0.105, 5),
    Profile.DECAY: (0.21, None),
}


def branch_bytes(n: int) -> int:
    """What all the workers together hold of the tree, which they cannot spill."""
    return 24 * n


def task_bytes(n: int, d: int, n_columns: int) -> int:
    """One thread's memory, for a branch and its halo."""
    return min(MOST_ROWS * 9 // 8, n) * max(200 + 4 * SHAPES[d][0], 48 * n_columns)


def kept_bytes(n: int, d: int, n_systems: int) -> int:
    """What all the workers together keep, or spill. A system is one penalty with one set of weights."""
    width, supernode_size = SHAPES[d]
    return n * (16 + 13 * width // supernode_size + n_systems * (4 * width + 10))


def build_seconds(n: int, n_systems: int) -> float:
    """The time to build the factors, on one thread."""
    return n * (0.9e-6 + 0.9e-6 * n_systems)


def apply_seconds(n: int, n_columns: int) -> float:
    """The time to apply a factor once, on one thread."""
    return n * (0.02e-6 + 0.03e-6 * n_columns)


def expected_iterations(sample: Matrix, n: int, terms: Sequence[Term], noise: float, tol: float) -> int:
    """CG's iterations for n rows that are spread as the sample is. `noise` is alpha over the mean weight.

    Neighbours hide the other rows less well the smoother the kernel, and the more digits of it the rows resolve.
    The constants are fitted to measured solves, nine in ten within a factor of 2. The worst are Gaussians.
    """
    counts = []
    for term in terms:
        spacing, dimension = _spacing(sample * term.stretch * math.sqrt(term.scale), n)
        if term.factor and spacing:
            length = -math.log10(spacing)  # In spacings, as a power of ten.
            slope, order = SMOOTHNESS[term.profile]
            above_noise = math.log10(term.factor / max(noise, 1e-300)) + 0.23 * dimension * max(length, 0)
            smooth = order * (length + 0.8) if order else 1.6 * 100 ** min(length, 1)
            digits = min(max(min(above_noise, smooth), 0), 14)
            least = 5.5 * dimension**0.9 * (n / 1e5) ** (0.067 * dimension)
            counts.append(least * 10 ** (slope * dimension**0.32 * digits))
    return math.ceil(max(counts, default=4) * math.log(max(tol, 1e-16)) / math.log(1e-6)) + 1


def _spacing(sample: Matrix, n: int) -> tuple[float, float]:
    """The typical distance between neighbours among n such points, and the dimension that they fill."""
    from scipy.spatial import KDTree

    distinct = np.unique(sample, axis=0)
    if len(distinct) <= 16:
        return 0.0, 1.0
    near, far = np.median(KDTree(distinct).query(distinct, [5, 17])[0], axis=0)
    if not 0 < near < far < math.inf:
        return 0.0, 1.0
    dimension = min(max(math.log(4) / math.log(far / near), 1), sample.shape[1])
    return near * (len(sample) / n) ** (1 / dimension), dimension
