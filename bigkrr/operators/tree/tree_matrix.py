"""K and predictions through multipole trees, in near-linear time, and the exactly computed rows that check them."""

import math
import threading
from contextlib import ExitStack, closing
from functools import cached_property

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, column_norms, ratio, spans
from bigkrr.kernels.engine import Engine, engine_for, finite
from bigkrr.kernels.formula import Operands
from bigkrr.kernels.geometry import Radial
from bigkrr.model.bases import TreeBasis
from bigkrr.operators.kernel_matrix import KernelMatrix
from bigkrr.operators.spot_checks import SAMPLED_ROWS, estimated_errors, extreme_rows
from bigkrr.operators.tree.multipole import ThreadPool, TreeProduct, sources_of
from bigkrr.progress import Progress, logger
from bigkrr.rows.sources import Rows
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.runtime.rounds import Runtime
from bigkrr.solvers.system import Accuracy

CALIBRATION_ROWS = 32
ERROR_SHARE = 0.03  # Of tol: the verifying product's aim. Its levels' errors add up to a few times that.
COARSER = 20.0  # The solve's product is so much coarser than the verifying one, at least.
LOW_ACCURACY_ERROR = 3e-4  # Of the product: enough for one refinement cycle of the solve.

FINEST = 1e-15  # Of the kernel's peak. Below it, an expansion resolves only rounding.
TILE_ENTRIES = 2_000_000

FITTED_ROWS = 64  # Their fitted values set the accuracy of predictions.
CHECKED_ENTRIES = 300  # For each new row: then the check costs a fraction of the product.
CHECKED_ROWS = 16, 200
PREDICTION_SHARE = 0.2  # Of what is allowed: what the expansions aim at.
# In three dimensions, one level's expansion near the highest order takes as long as so many entries.
FINE_LEVEL_ENTRIES = 2e9
FINE = 1000  # Times the finest error.


class TreeMatrix(KernelMatrix, ExitStack):
    """K by the fast multipole method, at an accuracy that follows from `tol`.

    Errors are in proportion to the vector, and matter in proportion to the product. *Gain* is their ratio.
    """

    error_share = 0.2

    def __init__(
        self,
        runtime: Runtime,
        tiles: KernelMatrix,
        radial: Radial,
        points: Matrix,
        tol: float,
        gain: float,
        seed: int,
    ) -> None:
        """`tiles` is the same matrix, to go back to. `gain` is a first guess."""
        KernelMatrix.__init__(self, tiles.rows, tiles.engine)
        ExitStack.__init__(self)
        self._tiles, self._tol, self._seed, self._progress = tiles, tol, seed, runtime.progress
        self._peak = sum(term.factor for term in radial.terms)
        self._pool = pool = self.enter_context(closing(ThreadPool.of(runtime)))
        self._progress.report("building the tree")
        self._sources = sources_of(radial, points)
        self._products = [
            self.enter_context(closing(TreeProduct(runtime, pool, one, one.tree))) for one in self._sources
        ]
        self._extremes = np.concatenate(
            [extreme_rows(points), *(one.tree.extreme_rows() for one in self._sources)]
        )
        self._low_accuracy_error, self._first_error = LOW_ACCURACY_ERROR / gain, ERROR_SHARE * tol / gain
        self._error: float | None = None  # Of the verifying product. It only ever falls.
        self.is_given_up = False

    @property
    def order(self) -> Indices:
        return self._sources[0].tree.order

    @property
    def checks_every_row(self) -> bool:
        return self.is_given_up or len(self.rows) <= SAMPLED_ROWS

    @cached_property
    def diagonal(self) -> Vector:
        return np.broadcast_to(float(self._peak), len(self.rows))

    def typical(self) -> tuple[float, float]:
        return self._tiles.typical()

    def matmul(self, V: Matrix, accuracy: Accuracy = "verified") -> Matrix:
        if self.is_given_up:
            return self._tiles.matmul(V, "full" if accuracy == "low" else accuracy)
        scale = np.abs(V).max(axis=0)  # Keeps tiny and huge columns inside float32's range.
        V, product = ratio(V, scale), np.zeros(V.shape)
        if accuracy == "verified":
            self._calibrate(V)
        error = (self._error or self._first_error) * (1 if accuracy == "verified" else COARSER)
        is_low_precision = accuracy == "low"
        for each in self._products:
            each.add_to(
                product,
                V,
                max(error, self._low_accuracy_error) if is_low_precision else error,
                is_low_precision,
            )
        if is_low_precision and not np.isfinite(product).all():
            return self.matmul(V * scale, "full")
        return np.multiply(finite(product), scale, out=product)

    def error_estimate(self, C: Matrix, products: Matrix) -> Matrix | None:
        if self.is_given_up:
            return None
        self._progress.report("checking exact rows")
        sampled = self._sample(SAMPLED_ROWS)
        return estimated_errors(C, products, sampled, self._extremes, lambda rows: self._exactly(rows, C))

    def tighten(self, factor: float, may_give_up: bool = False) -> bool:
        error = self._error or self._first_error
        if self.is_given_up or (error <= self._finest and not may_give_up):
            return False
        self.is_given_up = error <= self._finest
        if self.is_given_up:
            logger.warning("the tree disagrees with exact rows at its highest order, so tiles take over")
        self._error = max(_rounded_down(factor * error), self._finest)
        return True

    def invalidate(self) -> bool:
        return self.tighten(1e-3)

    @property
    def _finest(self) -> float:
        return FINEST * self._peak

    def _calibrate(self, V: Matrix) -> None:
        """Make the verifying product fine enough for this vector."""
        rows = self._sample(CALIBRATION_ROWS)
        sizes = column_norms(self._exactly(rows, V)) * np.sqrt(len(V) / len(rows))
        gain = float(ratio(column_norms(V), sizes).max())
        wanted = max(ERROR_SHARE * self._tol / gain, self._finest) if gain else self._first_error
        if self._error is None or wanted < self._error / 2:
            self._error = _rounded_down(wanted)

    def _sample(self, count: int) -> Indices:
        n = len(self.rows)
        return np.sort(np.random.default_rng([self._seed, count]).choice(n, min(count, n), replace=False))

    def _exactly(self, rows: Indices, V: Matrix) -> Matrix:
        return exact_sums(self.engine, self.rows.take(rows), self.rows, V, self._pool, self._progress)


def _rounded_down(error: float) -> float:
    """The error rounded down to a power of two, so that near accuracies share their expansions."""
    return 2.0 ** math.floor(math.log2(max(error, 1e-300)))


def exact_sums(engine: Engine, Z: Block, X: Rows, V: Matrix, pool: ThreadPool, progress: Progress) -> Matrix:
    """k(Z, X) @ V, entry by entry, on this machine's threads."""

    def part(rows: slice) -> Matrix:
        sums, block, vectors = np.zeros((Z.shape[0], V.shape[1])), X.read(rows), np.ascontiguousarray(V[rows])
        for span in spans(len(vectors), TILE_ENTRIES // Z.shape[0]):
            engine.multiply(Z, block[span], Operands(vectors[span], sums))
        progress.pulse()
        return sums

    with single_threaded_blas():
        size = min(-(-len(X) // pool.own_threads), 100_000)
        return sum(pool.executor.map(part, spans(len(X), size)), np.zeros(1))


class TreePredictor:
    """One model's training rows in their trees. It is made once, and serves any runtime and any thread."""

    _making = threading.Lock()

    @classmethod
    def of(cls, basis: TreeBasis, coefficients: Matrix, runtime: Runtime) -> "TreePredictor":
        with cls._making:
            if cls not in basis.kept:
                basis.kept[cls] = cls(basis, coefficients, runtime)
        return basis.kept[cls]

    def __init__(self, basis: TreeBasis, coefficients: Matrix, runtime: Runtime) -> None:
        logger.debug("sorting the training rows into a tree")
        self._X, self._C, self._engine = basis.rows, coefficients, engine_for(basis.kernel, np.inf)
        X, n = self._X.read(), len(self._X)
        self._radial = Radial.of(basis.kernel, basis.n_features).about(X)
        self._sources = sources_of(self._radial, self._radial.points(X))
        self._finest = FINEST * sum(term.factor for term in self._radial.terms)
        sample = self._X.take(np.random.default_rng(0).choice(n, min(FITTED_ROWS, n), replace=False))
        with closing(ThreadPool.of(runtime)) as pool:
            fitted = exact_sums(self._engine, sample, self._X, coefficients, pool, runtime.progress)
        # Against the spread of the ordinary fitted values, as far as float64 resolves that.
        spread = np.quantile(np.abs(fitted - np.median(fitted, axis=0)), 0.75, axis=0)
        self._allowed = np.maximum(basis.tolerance * spread, 100 * self._finest * column_norms(coefficients))
        wanted = ratio(self._allowed, column_norms(coefficients) / np.sqrt(n))
        self._error = _rounded_down(PREDICTION_SHARE * wanted[wanted > 0].min(initial=1e-4))

    def evaluate(self, Z: Block, runtime: Runtime) -> Matrix | None:
        """k(Z, X) @ C; `None` if even the highest order disagrees with exact rows, or direct sums are quicker."""
        points, m = self._radial.points(Z), Z.shape[0]
        is_fine = self._radial.dimensions == 3 and self._error < FINE * self._finest
        n_levels = sum(int(np.ptp(one.tree.boxes.levels)) for one in self._sources)
        if is_fine and m * len(self._X) < FINE_LEVEL_ENTRIES * n_levels:
            return None
        count = min(int(np.clip(CHECKED_ENTRIES * m // len(self._X), *CHECKED_ROWS)), m)
        rows = np.union1d(np.random.default_rng(0).choice(m, count, replace=False), extreme_rows(points))
        with closing(ThreadPool.of(runtime)) as pool:
            exact = exact_sums(self._engine, Z[rows], self._X, self._C, pool, runtime.progress)
            while True:
                sums, error = np.zeros((m, self._C.shape[1])), self._error
                for sources in self._sources:
                    with closing(TreeProduct(runtime, pool, sources, sources.tree_of(points))) as product:
                        product.add_to(sums, self._C, error)
                excess = ratio(column_norms(sums[rows] - exact) / np.sqrt(len(rows)), self._allowed).max()
                if excess <= 1:
                    return sums
                if not (error > self._finest and np.isfinite(excess)):
                    return None
                self._error = _rounded_down(error / (4 * excess))
