"""The Gaussian process behind a fit by regions: at each row, that of its region's rows alone."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, dense, spans
from bigkrr.errors import InputError
from bigkrr.kernels.engine import engine_for
from bigkrr.model.function import Fit
from bigkrr.model.regions import Members, RegionBasis
from bigkrr.routes.dual.dense_variances import BLOCK_ROWS, DenseProcess
from bigkrr.routes.posterior import Posterior, WeightSummary
from bigkrr.routes.prediction import rows_at_once
from bigkrr.routes.regions.local import MOST_NOISE
from bigkrr.routes.session import Session
from bigkrr.rows.sources import Rows
from bigkrr.runtime.blas import allowed_threads, single_threaded_blas

NOT_JOINT = 'Regions are solved apart, so they give no {}. Fit exactly, or with route="centres".'


class RegionsPosterior(Posterior):
    """Variances given the rows of one region. Fewer rows never tell more, so each is an upper bound."""

    def __init__(self, model: Fit, fit_intercept: bool) -> None:
        super().__init__(model, fit_intercept)
        assert isinstance(model.basis, RegionBasis)
        self._basis = model.basis
        if len(model.basis.regions.splits):
            self.caveat = (
                "Standard deviations are those of each row's region: upper bounds on the exact ones."
            )

    def _variances(self, session: Session, Z: Rows, method: str, counts: Vector | None) -> Matrix:
        if counts is not None:
            raise InputError("Regions do not know their rows by number, so they cannot leave a fold out.")
        basis, variances = self._basis, np.empty((len(Z), len(self._alphas)))
        regions, size = basis.regions, int(basis.regions.tables.sizes.max())
        engine = engine_for(
            self._model.kernel, min(len(Z), len(regions.splits) + 1) * size**2 + len(Z) * size
        )

        def fill(block: Block, out: Matrix, region: int, places: Indices) -> None:
            X, weights, _ = Members.of(regions.tables.segment(region)[:-1], basis.n_features)
            for index, alpha in enumerate(self._alphas):
                noise = alpha / np.maximum(weights, alpha / MOST_NOISE)
                process = DenseProcess.with_jitter(
                    engine, np.ascontiguousarray(X), noise, self._fit_intercept
                )
                for own in (places[span] for span in spans(len(places), BLOCK_ROWS)):
                    out[own, index] = process.variances(dense(block[own]).astype(np.float64))

        memory = session.runtime.budget.free_memory()
        threads = int(np.clip(memory // (32 * size * (size + BLOCK_ROWS)), 1, allowed_threads()))
        with single_threaded_blas(), ThreadPoolExecutor(threads) as pool:
            for span in spans(len(Z), rows_at_once(Z, len(self._alphas), memory)):
                block, out = Z.read(span), variances[span]
                groups = regions.group(block)
                for done, _ in enumerate(pool.map(lambda pair: fill(block, out, *pair), groups.items())):  # noqa: B023
                    share = (span.start + len(out) * done / len(groups)) / len(Z)
                    session.progress.report("standard deviations", share)
        return variances

    def _covariance(self, session: Session, Z: Block, alpha: float) -> Matrix:
        raise InputError(NOT_JOINT.format("covariances between rows"))

    def _log_determinant(self, session: Session, alpha: float, weights: WeightSummary) -> tuple[float, float]:
        raise InputError(NOT_JOINT.format("likelihood of all the rows"))

    def _misfits(self) -> Vector:
        return self._model.record.arrays["misfits"]
