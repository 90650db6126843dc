"""Σ w ℓ(y, f(x)) + (α / 2) ‖f‖² for f in a `Space`: its value, gradient and curvature, each in one pass."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from bigkrr.arrays import Matrix, Vector, column_dots, spans
from bigkrr.kernels.engine import finite
from bigkrr.operators.streamed.passes import RowBatch, RowPasses, total_of
from bigkrr.operators.streamed.sampling import Sample, row_uniforms
from bigkrr.operators.streamed.spaces import PANEL, Functions, Space
from bigkrr.solvers.descent import Curvature, is_coupled
from bigkrr.solvers.losses import Loss, Softmax, Squared, checked_curvature

GRAM_ROWS = 1024
PROBES, CALIBRATING_PROBES = 8, 64
MOST_LEVERAGE = 0.9


@dataclass(frozen=True)
class ScaledLoss:
    """A loss, and the targets as it sees them: (y − offset) / unit, repeated once for each penalty."""

    loss: Loss
    offset: Vector
    unit: Vector
    repeats: int = 1

    @property
    def is_quadratic(self) -> bool:
        return type(self.loss) is Squared

    def targets(self, batch: RowBatch) -> Matrix:
        return np.tile((batch.Y - self.offset) / self.unit, self.repeats)

    def descend(
        self, batch: RowBatch, functions: Functions, B: Matrix, intercept: Vector
    ) -> tuple[Matrix, Matrix]:
        """The fitted values, and the sums of −w ℓ′ times each function."""
        Y, weights = self.targets(batch), batch.weights
        if self.is_quadratic:
            values, sums = functions.there_and_back(batch.X, B, weights * (Y - intercept), -weights)
        else:
            values, sums = functions.through(
                batch.X, B, lambda rows, f: -weights[rows] * self.loss.gradient(Y[rows], f + intercept)
            )
        return values + intercept, sums

    def curvatures(self, batch: RowBatch, values: Matrix, damping: float, width: int) -> Matrix:
        """Each row's share in each of the matrices of a `Curvature`."""
        if self.is_quadratic:
            return np.ones((len(batch), 1))
        found = checked_curvature(self.loss, Y := self.targets(batch), values)
        if not isinstance(self.loss, Softmax):
            return np.maximum(found, damping * self.loss.cautious_curvature(Y, values))
        n_classes = found.shape[1]
        found = found + damping / n_classes
        if not is_coupled(n_classes, width):
            return found * (found.sum(axis=1, keepdims=True) - found)
        return np.column_stack([found[:, a] * found[:, b] for a, b in combinations(range(n_classes), 2)])


@dataclass(frozen=True)
class Thinning:
    """Subsamples a Hessian's rows. One is kept with the chance of rate × its curvature × (its leverage + floor)."""

    probes: Matrix  # A row's leverage is about the sum of the squares of these functions there.
    floor: float
    rate: float
    seed: tuple[int, ...]


@dataclass(frozen=True)
class Risk:
    """The regularised empirical risk over streamed rows."""

    passes: RowPasses
    space: Space
    scaled_loss: ScaledLoss
    alphas: Vector  # One for each column of a point.
    fit_intercept: bool

    def evaluate(self, point: Matrix) -> tuple[Vector, Matrix]:
        """The value for each column, and the gradient."""
        space = self.space
        arguments = space.functions, self.scaled_loss, space.on_functions(point), point[0]
        losses, slopes, sums = self.passes.sum("", self.row_flops, _evaluate, *arguments)
        gradient = np.vstack([slopes * self.fit_intercept, self.alphas * point[1:] - space.on_features(sums)])
        return losses + self.alphas / 2 * column_dots(point[1:], point[1:]), gradient

    def curvature(
        self, point: Matrix, damping: float, thinning: Thinning | None = None
    ) -> tuple[Curvature, Matrix]:
        """The Hessian; and for the squared loss the right side that goes with it, Σ w [1, φ] y over its rows."""
        space, B = self.space, self._on_functions(point)
        if thinning is not None:
            B = np.hstack([B, self._on_functions(thinning.probes, True)])
        flops = self.row_flops + (2 * space.functions.width**2 if thinning is None else 0)
        light = thinning and replace(thinning, probes=thinning.probes[:0])
        arguments = space.functions, space.whitener, self.scaled_loss, B, damping, light
        grams, right = self.passes.sum("preconditioning", flops, _curve, *arguments)
        right[0] *= self.fit_intercept
        is_softmax = isinstance(self.scaled_loss.loss, Softmax)
        return Curvature(finite(grams), point.shape[1], self.fit_intercept, is_softmax), right

    def thinning(
        self, point: Matrix, damping: float, pilot: Sample, n_rows: int, seed: tuple[int, ...]
    ) -> Thinning:
        """A thinning that keeps about `n_rows` rows, by their leverage against the pilot sample."""
        design, width = self.space.design(pilot.rows.X), self.space.functions.width
        shares = self.scaled_loss.curvatures(pilot.rows, design @ point, damping, width).sum(axis=1)
        masses = pilot.masses[:, 0] * shares
        design *= np.sqrt(masses)[:, None]
        gram = np.zeros((1, 1 + width, 1 + width))
        _add_products(gram[0], design, design)
        noise = np.random.default_rng(seed).standard_normal((1 + width, CALIBRATING_PROBES))
        probes = Curvature(gram, 1, self.fit_intercept).unwhiten(noise, float(self.alphas.min()))
        own = np.square(design @ probes).mean(axis=1)
        # As it would be for a row outside the pilot.
        leverages = own / (1 - np.minimum(own, MOST_LEVERAGE)) / np.maximum(masses, np.finfo(float).tiny)
        floor = float(np.quantile(leverages, 0.5, weights=masses, method="inverted_cdf")) or 1.0
        odds = pilot.rows.weights[:, 0] * shares * (leverages + floor)
        rate = n_rows / (odds / pilot.chances).sum()
        for _ in range(20):  # Rows that are sure to be kept leave room for others.
            rate *= min(n_rows / (np.minimum(rate * odds, 1) / pilot.chances).sum(), 4)
        return Thinning(probes[:, :PROBES] / PROBES**0.5, floor, rate, seed)

    @property
    def row_flops(self) -> float:
        functions = self.space.functions
        return functions.width * (functions.entry_flops + 4 * len(self.alphas))

    def _on_functions(self, point: Matrix, is_needed: bool = False) -> Matrix:
        """A point's coefficients on the functions, below its intercept. The squared loss's curvature needs none."""
        if self.scaled_loss.is_quadratic and not is_needed:
            return point[:, :0]
        return np.vstack([point[:1], self.space.on_functions(point)])


def _evaluate(
    batches: Iterator[RowBatch], functions: Functions, scaled_loss: ScaledLoss, B: Matrix, intercept: Vector
) -> tuple[Vector, Vector, Matrix] | None:
    def each(batch: RowBatch) -> tuple[Vector, Vector, Matrix]:
        (values, sums), Y = scaled_loss.descend(batch, functions, B, intercept), scaled_loss.targets(batch)
        weights = batch.weights[:, 0]
        return (
            weights @ scaled_loss.loss.value(Y, values),
            weights @ scaled_loss.loss.gradient(Y, values),
            sums,
        )

    with np.errstate(over="ignore", invalid="ignore"):  # A step that overshoots is shortened.
        return total_of(map(each, batches))


def _curve(
    batches: Iterator[RowBatch],
    functions: Functions,
    whitener: Matrix | None,
    scaled_loss: ScaledLoss,
    B: Matrix,
    damping: float,
    thinning: Thinning | None,
) -> tuple[Matrix, Matrix] | None:
    """Lower triangles of Σ share [1, φ][1, φ]ᵀ; and Σ share [1, φ] y."""

    def kept() -> Iterator[tuple[RowBatch, Matrix]]:
        for batch in batches:
            values = functions.times(batch.X, B[1:]) + B[0] if B.size else np.zeros((len(batch), 0))
            fitted = values if thinning is None else values[:, :-PROBES]
            shares = batch.weights * scaled_loss.curvatures(batch, fitted, damping, functions.width)
            if thinning is None:
                yield batch, shares
                continue
            leverages = np.square(values[:, -PROBES:]).sum(axis=1) + thinning.floor
            chances = np.minimum(thinning.rate * shares.sum(axis=1) * leverages, 1)
            rows = np.flatnonzero(row_uniforms(batch.indices, thinning.seed) < chances)
            yield batch[rows], shares[rows] / chances[rows, None]

    space, grams = Space(functions, whitener), None
    right = np.zeros((1 + functions.width, len(scaled_loss.unit) * scaled_loss.repeats))
    for batch, shares in _regrouped(kept()):
        design = space.design(batch.X)
        if scaled_loss.is_quadratic:
            right += design.T @ (shares * scaled_loss.targets(batch))
        if grams is None:
            grams = np.zeros((shares.shape[1], design.shape[1], design.shape[1]))
        for gram, share in zip(grams, shares.T, strict=True):
            _add_products(gram, design * share[:, None], design)
    return None if grams is None else (grams, right)


def _regrouped(parts: Iterator[tuple[RowBatch, Matrix]]) -> Iterator[tuple[RowBatch, Matrix]]:
    """The batches in runs that are long enough for BLAS, and short enough for memory."""
    waiting: list[tuple[RowBatch, Matrix]] = []

    def flush() -> Iterator[tuple[RowBatch, Matrix]]:
        batches, shares = zip(*waiting, strict=True)
        rows, joined = RowBatch.joined(batches), np.concatenate(shares)
        waiting.clear()
        if len(joined):
            size = -(-len(joined) // -(-len(joined) // GRAM_ROWS))
            yield from ((rows[span], joined[span]) for span in spans(len(joined), size))

    for part in parts:
        waiting.append(part)
        if sum(len(batch) for batch, _ in waiting) >= GRAM_ROWS:
            yield from flush()
    if waiting:
        yield from flush()


def _add_products(gram: Matrix, A: Matrix, B: Matrix) -> None:
    """The lower triangle of AᵀB, and a little more. SciPy's `syrk` would hold the GIL."""
    for panel in spans(len(gram), PANEL):
        gram[panel, : panel.stop] += A[:, panel].T @ B[:, : panel.stop]
