"""The Gaussian process behind a fit by regions: at each row, that of its region's rows alone."""

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, dense, spans
from bigkrr.errors import InputError
from bigkrr.kernels.engine import Engine, engine_for
from bigkrr.model.function import Fit
from bigkrr.model.model import Observations
from bigkrr.model.regions import Members, RegionBasis
from bigkrr.routes.posterior import BLOCK_ROWS, DenseProcess, Posterior
from bigkrr.routes.prediction import ROUNDS, rows_at_once
from bigkrr.routes.regions.local import noise_of
from bigkrr.routes.session import Session
from bigkrr.rows.sources import Rows
from bigkrr.runtime.rounds import SENT_BYTES, Call, Slot
from bigkrr.runtime.worker_cache import WorkerCache

MOST_REGIONS = 50  # In one task.
NO_FOLDS = "Regions do not know their rows by number, so they cannot leave a fold out."
NOT_JOINT = 'Regions are solved apart, so they give no {}. Fit exactly, or with route="centres".'


class RegionsPosterior(Posterior):
    """Variances given the rows of one region. Fewer rows never tell more, so each is an upper bound."""

    def __init__(self, fit: Fit, observations: Observations) -> None:
        super().__init__(fit, observations)
        assert isinstance(fit.basis, RegionBasis)
        self._basis = fit.basis
        if len(fit.basis.regions.splits):
            self.caveat = (
                "Standard deviations are those of each row's region: upper bounds on the exact ones."
            )

    @staticmethod
    def rows_of_fold(counts: Vector) -> Indices:
        raise InputError(NO_FOLDS)

    def _variances(self, session: Session, Z: Rows, method: str, counts: Vector | None) -> Matrix:
        if counts is not None:
            raise InputError(NO_FOLDS)
        basis, variances = self._basis, np.empty((len(Z), len(self._alphas)))
        regions, size = basis.regions, int(basis.regions.tables.sizes.max())
        entries = min(len(Z), len(regions.splits) + 1) * size**2 + len(Z) * size
        engine = engine_for(self._fit.kernel, entries)
        runtime = session.runtime.for_work(entries * size, Z.nbytes, ROUNDS)
        resources, process = runtime.resources(), (engine, self._alphas, self._fit_intercept)
        threads = max(resources.memory // (32 * size * (size + BLOCK_ROWS)), 1)
        each = int(
            np.clip(SENT_BYTES // (size * regions.tables.row_bytes * resources.threads), 1, MOST_REGIONS)
        )

        def make_calls(slots: list[Slot]) -> list[Call]:
            busy = [slot for slot in slots if slot.thread < threads]
            taken[:] = waiting[: each * len(busy)]
            pairs = [(regions.tables.segment(region)[:-1], block[places]) for region, places in taken]
            shares = spans(len(pairs), -(-len(pairs) // len(busy)))
            return [
                Call(slot, _variances, (*process, pairs[own]))
                for slot, own in zip(busy, shares, strict=False)
            ]

        taken: list[tuple[int, Indices]] = []
        for span in spans(len(Z), rows_at_once(Z, len(self._alphas), resources.driver_memory)):
            block = Z.read(span)
            count = len(waiting := list(regions.group(block).items()))
            while waiting:
                done = span.stop - (span.stop - span.start) * len(waiting) / count
                session.progress.report("standard deviations", done / len(Z))
                found = np.vstack(runtime.run("variances", make_calls))
                variances[span][np.concatenate([places for _, places in taken])] = found
                del waiting[: len(taken)]
        return variances

    def _covariance(self, session: Session, Z: Block, alpha: float) -> Matrix:
        raise InputError(NOT_JOINT.format("covariances between rows"))

    def _log_determinant(self, session: Session, alpha: float) -> tuple[float, float]:
        raise InputError(NOT_JOINT.format("likelihood of all the rows"))

    def _misfits(self) -> Vector:
        return self._fit.record.arrays["misfits"]


def _variances(
    cache: WorkerCache, engine: Engine, alphas: Vector, has_intercept: bool, pairs: list[tuple[Matrix, Block]]
) -> Matrix:
    """The task that gives the variances at some rows, each group of which comes with the table of its region."""
    parts = []
    for table, Z in pairs:
        cache.check()
        (X, weights, _), Z = Members.of(table, Z.shape[1]), dense(Z).astype(np.float64)
        parts.append(part := np.empty((len(Z), len(alphas))))
        for index, alpha in enumerate(alphas):
            noise = noise_of(alpha, weights)
            process = DenseProcess.with_jitter(engine, np.ascontiguousarray(X), noise, has_intercept)
            for span in spans(len(Z), BLOCK_ROWS):
                part[span, index] = process.variances(Z[span])
    return np.vstack(parts)
