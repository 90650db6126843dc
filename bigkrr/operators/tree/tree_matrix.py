"""K and predictions through multipole trees, in near-linear time, and the exactly computed rows that check them."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, column_norms, dense, ratio, spans
from bigkrr.kernels.engine import Engine, engine_for, finite
from bigkrr.kernels.formula import Operands
from bigkrr.kernels.geometry import Radial
from bigkrr.model.bases import TreeBasis
from bigkrr.operators.kernel_matrix import KernelMatrix
from bigkrr.operators.spot_checks import SAMPLED_ROWS, estimated_errors, extreme_rows
from bigkrr.operators.tree.multipole import Sources, TreeProduct, driver_pool, sources_of
from bigkrr.progress import logger
from bigkrr.rows.blocks import Partition
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.runtime.block_vectors import BlockSpace, BlockVectors, Fetched, Here, cut_into_blocks
from bigkrr.runtime.rounds import Runtime, unique_name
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

    def __init__(
        self,
        space: BlockSpace,
        tiles: KernelMatrix,
        radial: Radial,
        points: Matrix,
        threads: int,
        tol: float,
        gain: float,
        seed: int,
    ) -> None:
        """`tiles` is the same matrix, to go back to. `gain` is a first guess."""
        KernelMatrix.__init__(self, tiles.rows, tiles.engine)
        ExitStack.__init__(self)
        self._space, runtime = space, space.runtime
        self._tiles, self._tol, self._seed, self._progress = tiles, tol, seed, runtime.progress
        self._peak = sum(term.factor for term in radial.terms)
        pool = self.enter_context(driver_pool(threads, runtime))
        sources = sources_of(radial, points)
        self._products = [
            self.enter_context(closing(TreeProduct(space, pool, one, one.tree))) for one in sources
        ]
        self._extremes = np.concatenate([extreme_rows(points), *(one.tree.extreme_rows() for one in sources)])
        for one in sources:
            one.drop_points()
        self._X, self._rows_at = dense(self.rows.read()), Fetched(unique_name("rows"))
        runtime.provide(self._rows_at.name, _RowsInBlocks(self._X, space.order, space.blocks))
        self.callback(runtime.forget, self._rows_at.name)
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

    def error_estimate(self, C: Matrix, products: Matrix) -> Matrix | None:
        if self.is_given_up:
            return None
        self._progress.report("checking exact rows")
        sampled = self._sample(SAMPLED_ROWS)

        def exactly(rows: Indices) -> Matrix:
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
        parts = self._space.collect(_exact_block, Here, self.engine, self._X[rows], self._rows_at, V)
        return sum(parts, np.zeros(1))


@dataclass(frozen=True)
class _RowsInBlocks:
    """The training rows in the blocks of a space: a `BlockSource`."""

    X: Matrix
    order: Indices
    blocks: Partition
    is_reused: bool = True

    def __getitem__(self, index: int) -> Matrix:
        return self.X.take(self.order[self.blocks.span(index)], axis=0)

    def stamp(self) -> None:
        return None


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


def sums_at(
    points: Matrix,
    sources: Sources,
    C: Matrix,
    error: float,
    runtime: Runtime,
    threads: int,
    pool: ThreadPoolExecutor,
) -> Matrix:
    """One field's sums at new points, through a tree of those."""
    targets = sources.tree_of(points)
    with (
        closing(BlockSpace(runtime, targets.order, cut_into_blocks(len(points), threads))) as space,
        closing(TreeProduct(space, pool, sources, targets)) as product,
    ):

        def attempt() -> Matrix:
            sums = space.scatter(np.zeros((len(points), C.shape[1])))
            product.add_to(sums, C, error)
            return space.gather(sums)

        return despite_losses(attempt)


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
        with driver_pool(runtime.resources().threads, runtime) as pool:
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
        threads = runtime.resources().threads
        with driver_pool(threads, runtime) as pool:
            exact = self._exactly(Z[rows], pool, runtime)
            while True:
                sums, error = np.zeros((m, self._C.shape[1])), self._error
                for sources in self._sources:
                    sums += sums_at(points, sources, self._C, error, runtime, threads, pool)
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
