"""Randomly pivoted Cholesky in blocks (Chen, Epperly, Tropp and Webber): K ≈ F Fᵀ.

Pivots are drawn from all rows, in proportion to weight × the diagonal that F has not yet explained. Drawing from
a subsample would miss the outliers, which are what makes a system stiff.
"""

from typing import Any

import numpy as np
from scipy.linalg import lapack

from bigkrr.arrays import EPSILON, Indices, Matrix, Vector
from bigkrr.errors import InputError
from bigkrr.kernels.engine import Engine
from bigkrr.operators.low_rank.factor import Factor
from bigkrr.operators.low_rank.panels import Step
from bigkrr.operators.tiles.tiled import NOT_FINITE
from bigkrr.rows.sources import Rows
from bigkrr.storage.fingerprints import fingerprint
from bigkrr.storage.folder import Folder
from bigkrr.storage.records import read_record, write_record

ROUGH_EPSILON = float(np.finfo(np.float32).eps)
ROUGH_SHARE = (
    0.06  # A panel may be float32 once its rounding, ε × the remaining trace, is this share of alpha.
)
NOISE = 100  # A pivot must be this many rounding errors large.
REDUNDANT = 1e-5  # A pivot that its own block explains this well adds nothing.


class PivotedCholesky:
    """Grows a factor. With a `journal`, the steps are kept there, and those of an earlier run are taken up."""

    def __init__(
        self,
        factor: Factor,
        rows: Rows,
        engine: Engine,
        weights: Vector,
        rough_below: float,
        seed: int,
        journal: Folder | None,
    ) -> None:
        """`rough_below` is the least alpha that the factor must serve, or 0 to keep it all in float64."""
        self.factor = factor
        self._rows, self._evaluator, self._weights = rows, engine, weights
        self._alpha, self._seed, self._journal = rough_below, seed, journal
        self._remaining = factor.kernel_diagonal().astype(np.float64)
        if not np.isfinite(self._remaining).all():
            raise InputError(NOT_FINITE)
        self._noise = NOISE * EPSILON * np.abs(self._remaining)
        self.traces = [(0, self._trace())]  # (rank, the weighted trace of K − F Fᵀ)

    def resume(self, most: int) -> bool:
        """Take up the next kept step, if it continues this factor, suits this alpha and stays within `most`."""
        record = None if self._journal is None else read_record(self._journal, self._record_name)
        if (
            record is None
            or str(record["after"]) != self._newest
            or self.factor.rank + len(record["indices"]) > most
        ):
            return False
        if record["inverse"].dtype == np.float32 and self._next_dtype() == np.float64:
            return False
        self._append(record["indices"], record["coupling"], record["inverse"])
        return True

    def grow(self, width: int) -> bool:
        """Add up to `width` columns; false if nothing is left to explain."""
        dtype = self._next_dtype()
        noise = self._noise_with(dtype)
        indices = self._draw(np.where(self._remaining > noise, self._weights * self._remaining, 0), width)
        if not len(indices):
            return False
        pivots, known = self._rows.take(indices), self.factor.take(indices).astype(np.float64)
        block = self._evaluator.tile(pivots, pivots) - known @ known.T
        # Duplicate rows make the block singular. Scaled so, pivoting stops where only noise is left.
        scale = np.sqrt(np.maximum(noise[indices], REDUNDANT * self._remaining[indices]))
        triangle, order, rank, _ = lapack.dpstrf(block / scale / scale[:, None], tol=1.0)
        if rank == 0 or not triangle[0, 0] > 1:
            return False
        kept = order[:rank] - 1
        inverse = lapack.dtrtri(np.triu(triangle[:rank, :rank]) * scale[kept])[0]
        step = indices[kept], np.ascontiguousarray(known[kept].T), np.ascontiguousarray(inverse, dtype)
        if self._journal is not None:
            arrays = dict(zip(("indices", "coupling", "inverse"), step, strict=True))
            write_record(self._journal, self._record_name, after=self._newest, **arrays)
        self._append(*step)
        return True

    @property
    def _newest(self) -> str:
        return self.factor.kinds[-1].name if self.factor.kinds else ""

    @property
    def _record_name(self) -> str:
        return f"step-{len(self.factor.kinds)}"

    def _append(self, indices: Indices, coupling: Matrix, inverse: Matrix) -> None:
        self._noise = self._noise_with(inverse.dtype)
        name = fingerprint(self._newest, indices, coupling, inverse)
        self._remaining -= self.factor.append(Step(self._rows.take(indices), coupling, inverse), name)
        self._remaining[indices] = 0
        self.traces.append((self.factor.rank, self._trace()))

    def _trace(self) -> float:
        return float(self._weights @ np.maximum(self._remaining, 0))

    def _next_dtype(self) -> Any:
        is_in_range = 1e-20 < self._remaining.max() < 1e20
        is_rough = is_in_range and ROUGH_EPSILON * self.traces[-1][1] < ROUGH_SHARE * self._alpha
        was_rough = any(kind.dtype == "float32" for kind in self.factor.kinds)
        return np.float32 if is_rough or was_rough else np.float64

    def _noise_with(self, dtype: Any) -> Vector:
        return np.maximum(self._noise, NOISE * np.finfo(dtype).eps * self._remaining)

    def _draw(self, odds: Vector, count: int) -> Indices:
        """A weighted sample without replacement: the earliest of exponential clocks."""
        candidates = np.flatnonzero(odds > 0)
        if len(candidates) <= count:
            return candidates
        random = np.random.default_rng([self._seed, len(self.factor.kinds)])
        clocks = random.exponential(size=len(candidates)) / (odds[candidates] / odds.max())
        return np.sort(candidates[np.argpartition(clocks, count)[:count]])
