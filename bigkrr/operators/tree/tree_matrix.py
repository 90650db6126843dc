"""K and predictions through multipole trees, in near-linear time, and the exactly computed rows that check them."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cached_property, partial

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, column_norms, dense, ratio, spans
from bigkrr.kernels.engine import Engine, engine_for, finite
from bigkrr.kernels.formula import Operands
from bigkrr.kernels.geometry import Radial
from bigkrr.model.bases import TreeBasis
from bigkrr.operators.kernel_matrix import KernelMatrix
from bigkrr.operators.spot_checks import SAMPLED_ROWS, estimated_errors, extreme_rows, most_extreme
from bigkrr.operators.tree.multipole import Grid, Sources, TreeProduct
from bigkrr.progress import logger
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.runtime.block_vectors import BlockVectors, ForEachBlock, Here
from bigkrr.runtime.cells import Cells, CellSpace, bounds_of, count_blocks, sample_for
from bigkrr.runtime.rounds import Runtime
from bigkrr.solvers.system import Accuracy
from bigkrr.solvers.vectors import Vectors, despite_losses, norms, space_of, zeros_like

CALIBRATION_ROWS = 32
ERROR_SHARE = 0.03  # Of tol: the verifying product's aim. Its levels' errors add up to a few times that.
COARSER = 20.0  # The solve's product is so much coarser than the verifying one, at least.
LOW_ACCURACY_ERROR = 3e-4  # Of the product: enough for one refinement cycle of the solve.

FINEST = 1e-15  # Of the kernel's peak. Below it, an expansion resolves only rounding.
TILE_ENTRIES = 2_000_000
EXACT_ROWS = 50_000  # In one part of the driver's exact sums.

FITTED_ROWS = 64  # Their fitted values set the accuracy of predictions.
CHECKED_ENTRIES = 300  # For each new row: then the check costs a fraction of the product.
CHECKED_ROWS = 16, 200
PREDICTION_SHARE = 0.2  # Of what is allowed: what the expansions aim at.
# In three dimensions, one level's expansion near the highest order takes as long as so many entries.
FINE_LEVEL_ENTRIES = 2e9
FINE = 1000  # Times the finest error.


class TreeMatrix(KernelMatrix, ExitStack):
    """K by the fast multipole method, at an accuracy that follows from `tol`.

    It multiplies the vectors of `space` where they are, and sends a matrix there and back.
    Errors are in proportion to the vector, and matter in proportion to the product. *Gain* is their ratio.
    """

    error_share = 0.2

    def __init__(self, space: CellSpace, tiles: KernelMatrix, tol: float, gain: float, seed: int) -> None:
        """`tiles` is the same matrix, to go back to. `gain` is a first guess."""
        KernelMatrix.__init__(self, tiles.rows, tiles.engine)
        ExitStack.__init__(self)
        self._space, runtime = space, space.runtime
        self._tiles, self._tol, self._seed, self._progress = tiles, tol, seed, runtime.progress
        self._peak = sum(term.factor for term in space.radial.terms)
        pool = self.enter_context(_driver_pool(runtime))
        bounds = despite_losses(lambda: space.bounds).reshape(-1, space.radial.dimensions)
        self._products = [
            self.enter_context(closing(TreeProduct(space, pool, grid)))
            for grid in Grid.for_each_field(space.radial, space.sample, bounds)
        ]
        self._extremes = despite_losses(self._build)
        self._low_accuracy_error, self._first_error = LOW_ACCURACY_ERROR / gain, ERROR_SHARE * tol / gain
        self._error: float | None = None  # Of the verifying product. It only ever falls.
        self.is_given_up = False

    @property
    def checks_every_row(self) -> bool:
        return self.is_given_up or len(self.rows) <= SAMPLED_ROWS

    @cached_property
    def diagonal(self) -> Vector:
        return np.broadcast_to(float(self._peak), len(self.rows))

    def typical(self) -> tuple[float, float]:
        return self._tiles.typical()

    def matmul(self, V: Vectors, accuracy: Accuracy = "verified") -> Vectors:
        if not self.is_given_up:
            return self._space.apply(partial(self._multiply, accuracy), V)
        space = space_of(V)
        return space.scatter(self._tiles.matmul(space.gather(V), "full" if accuracy == "low" else accuracy))

    def error_estimate(self, C: Vectors, products: Vectors) -> Vectors | None:
        if self.is_given_up:
            return None
        self._progress.report("checking exact rows")
        sampled = self._sample(SAMPLED_ROWS)

        def exactly(rows: Indices) -> Matrix:
            if isinstance(C, BlockVectors):
                return self._exactly(rows, C)
            return despite_losses(lambda: self._exactly(rows, self._space.scatter(C)))

        return estimated_errors(C, products, sampled, self._extremes, exactly)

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

    def _build(self) -> Indices:
        """Build the trees. Returns the rows that lie furthest out, in the tightest clusters, or most alone."""
        space, found = self._space, []
        for product in self._products:
            product.build()
            found.append(space.collect(_numbered, ForEachBlock(product.extremes), space.numbers(space.rows)))
        return np.concatenate([extreme_rows(space.points), *map(most_extreme, found)])

    @property
    def _finest(self) -> float:
        return FINEST * self._peak

    def _multiply(self, accuracy: Accuracy, V: BlockVectors) -> BlockVectors:
        if accuracy == "verified":
            self._calibrate(V)
        error = (self._error or self._first_error) * (1 if accuracy == "verified" else COARSER)
        product, is_low_precision = zeros_like(V), accuracy == "low"
        for each in self._products:
            each.add_to(
                product,
                V,
                max(error, self._low_accuracy_error) if is_low_precision else error,
                is_low_precision,
            )
        self._space.update(finite, product)
        return product

    def _calibrate(self, V: BlockVectors) -> None:
        """Make the verifying product fine enough for this vector."""
        rows, lengths = self._sample(CALIBRATION_ROWS), norms(V)
        sizes = column_norms(self._exactly(rows, V)) * np.sqrt(len(self.rows) / len(rows))
        gain = float(ratio(next(lengths), sizes).max())
        wanted = max(ERROR_SHARE * self._tol / gain, self._finest) if gain else self._first_error
        if self._error is None or wanted < self._error / 2:
            self._error = _rounded_down(wanted)

    def _sample(self, count: int) -> Indices:
        n = len(self.rows)
        return np.sort(np.random.default_rng([self._seed, count]).choice(n, min(count, n), replace=False))

    def _exactly(self, rows: Indices, V: BlockVectors) -> Matrix:
        """These rows of K @ V, entry by entry, from the training rows and not from the tree's points."""
        space, Z = self._space, np.asarray(dense(self.rows.take(rows)), np.float64)
        return sum(space.collect(_exact_block, Here, self.engine, Z, space.rows, V), np.zeros(1))


def _numbered(extremes: tuple[Indices, Indices], numbers: Matrix) -> tuple[Indices, Matrix]:
    rows, levels = extremes
    return numbers[rows, 0], levels[:, None]


def _driver_pool(runtime: Runtime) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(runtime.local_threads, "bigkrr-tree")


def _rounded_down(error: float) -> float:
    """The error rounded down to a power of two, so that near accuracies share their expansions."""
    return 2.0 ** math.floor(math.log2(max(error, 1e-300)))


def _exact_sums(engine: Engine, Z: Block, X: Block, V: Matrix, check: Callable[[], None]) -> Matrix:
    """k(Z, X) @ V, entry by entry."""
    sums, vectors = np.zeros((Z.shape[0], V.shape[1])), np.ascontiguousarray(V)
    for span in spans(len(vectors), TILE_ENTRIES // Z.shape[0]):
        check()
        engine.multiply(Z, X[span], Operands(vectors[span], sums))
    return sums


def _exact_block(here: Here, engine: Engine, Z: Block, X: Block, V: Matrix) -> Matrix:
    return _exact_sums(engine, Z, X, V, here.cache.check)


def sources_of(radial: Radial, points: Matrix) -> list[Sources]:
    return [Sources(grid, points) for grid in Grid.for_each_field(radial, points, bounds_of(points))]


def sums_at(
    points: Matrix,
    radial: Radial,
    fields: list[Sources],
    C: Matrix,
    error: float,
    runtime: Runtime,
    pool: ThreadPoolExecutor,
) -> Matrix:
    """The fields' sums at new points, a compact cell of those in each thread."""
    count, check = count_blocks(len(points), runtime.local_threads), runtime.progress.pulse
    sample = sample_for(len(points), count)
    cells = Cells.of(points[sample], sample, count, radial.stretch).divide(points, np.arange(len(points)))
    sums, parts = np.zeros((len(points), C.shape[1])), [points.take(rows, axis=0) for rows in cells]
    for sources in fields:
        for rows, part in zip(cells, sources.sums_at(parts, C, error, pool, check), strict=True):
            sums[rows] += part
    return sums


class TreePredictor:
    """One model's training rows in their trees. It is made once, and serves any thread.

    It predicts in this process: sending the rows and their trees to workers would take as long as the sums.
    """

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
        with _driver_pool(runtime) as pool:
            fitted = self._exactly(sample, pool, runtime)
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
        with _driver_pool(runtime) as pool:
            exact = self._exactly(Z[rows], pool, runtime)
            while True:
                error = self._error
                sums = sums_at(points, self._radial, self._sources, self._C, error, runtime, pool)
                excess = ratio(column_norms(sums[rows] - exact) / np.sqrt(len(rows)), self._allowed).max()
                if excess <= 1:
                    return sums
                if not (error > self._finest and np.isfinite(excess)):
                    return None
                self._error = _rounded_down(error / (4 * excess))

    def _exactly(self, Z: Block, pool: ThreadPoolExecutor, runtime: Runtime) -> Matrix:
        def part(rows: slice) -> Matrix:
            return _exact_sums(self._engine, Z, self._X.read(rows), self._C[rows], runtime.progress.pulse)

        with single_threaded_blas():
            return sum(pool.map(part, spans(len(self._X), EXACT_ROWS)), np.zeros(1))
