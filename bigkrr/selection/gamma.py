"""A kernel width from the data: one over the median distance between rows."""

import numpy as np

from bigkrr.kernels import metrics
from bigkrr.kernels.builtin import Abel, Matern, Periodic
from bigkrr.kernels.formula import Formula, Metric, Profile
from bigkrr.kernels.registry import class_of, is_on_sphere
from bigkrr.kernels.sphere import in_space
from bigkrr.rows.copies import weightless_rows
from bigkrr.rows.sources import Rows
from bigkrr.rows.views import RemainingRows

SAMPLE_ROWS = 1000
SAMPLE_BYTES = 32_000_000


def median_gamma(X: Rows, kernel: str, seed: int, weights: Rows | None = None) -> float:
    """One over the median of the distance that this kernel's gamma multiplies: squared, for dot products."""
    if weights is not None:
        weightless = weightless_rows(weights)
        X, weights = RemainingRows(X, weightless), RemainingRows(weights, weightless)
    size = min(len(X), SAMPLE_ROWS, max(SAMPLE_BYTES // X.row_bytes, 16))
    chosen = np.sort(np.random.default_rng(seed).choice(len(X), size, replace=False))
    sample = in_space(X.take(chosen)) if is_on_sphere(kernel) else X.take(chosen)
    kind = class_of(kernel)
    if kind is Periodic:  # Its distances are on a circle.
        return 1.0
    metric = kind().formula.metric
    distances = metrics.measure(
        Formula(Metric.SQUARED if metric == Metric.DOT else metric, Profile.POWER), sample, sample
    )
    pairs = None if weights is None else np.outer(*[weights.take(chosen)] * 2)
    is_used = distances > 0  # Duplicate rows say nothing about scale.
    if not is_used.any():
        return 1.0
    if pairs is None or not np.ptp(pairs):
        median = np.median(distances[is_used])
    else:
        median = np.quantile(distances[is_used], 0.5, weights=pairs[is_used], method="inverted_cdf")
    return float(median ** (-0.5 if kind in (Abel, Matern) else -1))
