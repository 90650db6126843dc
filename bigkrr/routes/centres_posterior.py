"""Standard deviations of a model on centres: those of the process whose mean it is, which is not the exact one."""

import numpy as np
from scipy import linalg

from bigkrr.arrays import Matrix, Vector, column_dots, spans
from bigkrr.errors import InputError, warn_caller
from bigkrr.kernels.engine import Engine
from bigkrr.kernels.foreign import Precomputed
from bigkrr.model.function import CentresRecord, Model
from bigkrr.operators.centres.chosen import Centres
from bigkrr.routes.on_centres import STD_CENTRES
from bigkrr.routes.posterior import Posterior
from bigkrr.routes.session import Session
from bigkrr.rows.sources import Rows
from bigkrr.solvers.least_squares import root_of

BLOCK_ROWS = 1024


class CentresPosterior(Posterior):
    def __init__(self, model: Model, fit_intercept: bool) -> None:
        super().__init__(model, fit_intercept)
        assert isinstance(model.record, CentresRecord)
        if isinstance(model.kernel, Precomputed):
            raise InputError("A standard deviation needs k(z, z), which a precomputed kernel does not give.")
        if model.record.root is None:
            raise InputError(
                f"Standard deviations are kept for 1 to {STD_CENTRES:,} centres that the kernel is not zero at. "
                "Fit on fewer centres, or exactly."
            )
        self._record = model.record

    def _variances(self, session: Session, Z: Rows, alphas: Vector) -> Matrix:
        """α φᵀH⁻¹φ, and what the centres leave of the prior's variance."""
        kernel, rows = self._model.kernel, self._record.rows
        warn_caller(f"These standard deviations are those of the approximation on {len(rows):,} centres.")
        space = Centres.of(Engine(kernel), np.arange(len(rows)), rows.read()).space
        variances = np.empty((len(Z), len(alphas)))
        for index, alpha in enumerate(alphas):
            root = self._root(alpha - alphas.min())
            for span in spans(len(Z), min(BLOCK_ROWS, Z.block_rows())):
                session.progress.report("standard deviations", (index + span.start / len(Z)) / len(alphas))
                block = Z.read(span).astype(np.float64, copy=False)
                design = space.design(block).T
                design[0] = self._fit_intercept
                left = np.maximum(kernel.diagonal(block) - column_dots(design[1:], design[1:]), 0)
                whitened = linalg.solve_triangular(root, design, trans="T", check_finite=False)
                variances[span, index] = left + alpha * column_dots(whitened, whitened)
        return variances

    def _misfits(self) -> Vector:
        return self._record.misfits

    def _root(self, further_penalty: float) -> Matrix:
        side = 1 + len(self._record.rows)
        root = np.zeros((side, side))
        root[~np.tri(side, k=-1, dtype=bool)] = self._record.root
        if not further_penalty:
            return root
        return root_of(np.vstack([root, np.sqrt(further_penalty) * np.eye(side)[1:]]))
