"""The Gaussian process whose mean is a fit on centres. It approximates the exact one."""

from functools import cached_property

import numpy as np
from scipy import linalg

from bigkrr.arrays import Block, Matrix, Vector, column_dots, spans
from bigkrr.errors import InputError
from bigkrr.kernels.engine import engine_for
from bigkrr.model.function import Fit
from bigkrr.model.model import Observations
from bigkrr.operators.centres import Centres
from bigkrr.operators.streamed.spaces import Space
from bigkrr.routes.centres.fit import STD_CENTRES
from bigkrr.routes.posterior import BLOCK_ROWS, Posterior
from bigkrr.routes.session import Session
from bigkrr.rows.sources import Rows
from bigkrr.solvers.least_squares import root_of


class CentresPosterior(Posterior):
    """The posterior of the subset-of-regressors model, plus the prior variance that the centres leave."""

    def __init__(self, fit: Fit, observations: Observations) -> None:
        super().__init__(fit, observations)
        assert fit.record.rows is not None
        if "root" not in fit.record.arrays:
            raise InputError(
                f"Standard deviations are kept for 1 to {STD_CENTRES:,} centres that the kernel is not zero at. "
                "Fit on fewer centres, or exactly."
            )
        self._centres, self._arrays, count = fit.record.rows, fit.record.arrays, len(fit.record.rows)
        self.caveat = f"Standard deviations and the like are those of the approximation on {count:,} centres."

    def _variances(self, session: Session, Z: Rows, method: str, counts: Vector | None) -> Matrix:
        """α φᵀH⁻¹φ, and what the centres leave of the prior's variance."""
        variances = np.empty((len(Z), len(self._alphas)))
        for index, alpha in enumerate(self._alphas):
            root = self._root(alpha)
            for span in spans(len(Z), min(BLOCK_ROWS, Z.block_rows())):
                session.progress.report(
                    "standard deviations", (index + span.start / len(Z)) / len(self._alphas)
                )
                block = Z.read(span).astype(np.float64, copy=False)
                features, whitened = self._whitened(root, block)
                left = np.maximum(self._fit.kernel.diagonal(block) - column_dots(features, features), 0)
                variances[span, index] = left + alpha * column_dots(whitened, whitened)
        return variances

    def _covariance(self, session: Session, Z: Block, alpha: float) -> Matrix:
        features, whitened = self._whitened(self._root(alpha), Z)
        return (
            engine_for(self._fit.kernel).tile(Z, Z) - features.T @ features + alpha * (whitened.T @ whitened)
        )

    def _log_determinant(self, session: Session, alpha: float) -> tuple[float, float]:
        return self._from_root(self._root(alpha).diagonal()[not self._fit_intercept :].astype(float), alpha)

    def _whitened(self, root: Matrix, Z: Block) -> tuple[Matrix, Matrix]:
        """φ, and R⁻ᵀ[1, φ]"""
        design = self._space.design(Z).T
        design[0] = self._fit_intercept
        return design[1:], linalg.solve_triangular(root, design, trans="T", check_finite=False)

    @cached_property
    def _space(self) -> Space:
        rows = self._centres
        return Centres.of(engine_for(self._fit.kernel), np.arange(len(rows)), rows.read()).space

    def _misfits(self) -> Vector:
        return self._arrays["misfits"]

    def _root(self, alpha: float) -> Matrix:
        further_penalty = alpha - self._alphas[0]
        side = 1 + len(self._centres)
        root = np.zeros((side, side))
        root[~np.tri(side, k=-1, dtype=bool)] = self._arrays["root"]
        if not further_penalty:
            return root
        return root_of(np.vstack([root, np.sqrt(further_penalty) * np.eye(side)[1:]]))
