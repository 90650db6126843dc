"""A regression model's standard deviations, intervals and their calibration, from its Gaussian process.

Nothing here knows an estimator: it takes a `Model`, and a session to compute on.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from scipy import special

from bigkrr.arrays import Block, Matrix, Vector, spans
from bigkrr.data.dataset import Dataset
from bigkrr.errors import InputError, suggest, warn_caller
from bigkrr.model.bases import FeatureBasis
from bigkrr.model.calibration import Calibration, HeldOut, are_autocorrelated, checked_level
from bigkrr.model.function import Fit
from bigkrr.model.model import Model, Observations
from bigkrr.routes import route_named
from bigkrr.routes.posterior import Posterior
from bigkrr.routes.prediction import predict
from bigkrr.routes.session import Session
from bigkrr.rows.copies import row_hashes
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.rows.views import Submatrix

STD_METHODS = "auto", "exact", "nearest"
DISTINCT_PER_COEFFICIENT = 20
NEW_ROWS = 100_000
NO_ERROR = 1e-3  # Of the error that the Gaussian process expects.
ONE_DEVIATION = 0.6827  # The level of an interval of one standard deviation.
NO_INTERVALS = "Intervals for this model need held-out errors. Fit it with --holdout, or call calibrate."


class Uncertainty:
    """The uncertainty of one model. Between calls it keeps the posterior, which may hold a large factor.

    If its kernel `is_learnt`, standard deviations are those of the prior with the likeliest amplitude, and calibrated
    intervals are scaled by the nearest rows alone, so that they can be served.
    """

    def __init__(self, model: Model, is_learnt: bool = False) -> None:
        self._model, self._is_learnt = model, is_learnt

    # Of the fitted function, without the noise.

    def posterior(self) -> Posterior:
        """A new posterior. Raises `InputError` if the model is no Gaussian process."""
        return self._posterior_class(self._model.fit, self._observations)

    def mean_and_std(self, session: Session, Z: Rows, method: str) -> Matrix:
        """Predictions and their standard deviations, as (rows, targets, 2)."""
        with self._kept_posterior() as posterior:
            variances = posterior.variances(session, Z, method)
            return self._pairs(posterior, predict(self._model.fit, Z, session.runtime), variances)

    def mean_and_std_at_hand(self, Z: Block) -> Matrix | None:
        """The exact `mean_and_std` of a few rows, if the kept posterior gives them without a session."""
        with self._kept_posterior(is_quiet=True) as posterior:
            variances = posterior.variances_at_hand(Z)
        if variances is None:
            return None
        if posterior.caveat:
            warn_caller(posterior.caveat)
        return self._pairs(posterior, self._model.fit.predict(Z), variances)

    def mean_and_covariances(self, session: Session, Z: Rows) -> tuple[Matrix, Matrix]:
        """The function's mean (rows, targets) and covariances (rows, rows, targets), before any link."""
        with self._kept_posterior() as posterior:
            covariances = posterior.covariances(session, Z) * self._amplitudes(posterior) ** 2
        return predict(self._model.fit, Z, session.runtime), covariances

    def log_likelihood(self, session: Session) -> tuple[float, float]:
        """The log marginal likelihood of the training targets, and its standard error."""
        with self._kept_posterior() as posterior:
            return posterior.log_likelihood(session, self._amplitudes(posterior))

    def std_scale(self) -> Vector:
        """The factor that puts each target's standard deviations in its units."""
        posterior = self.posterior()
        return posterior.amplitudes() / self._amplitudes(posterior)

    # Of a new observation, with the noise.

    def quantiles(self, level: float) -> Matrix:
        """The two ends of each target's interval, in deviations: calibrated, or else from Student's t."""
        level = checked_level(level)
        if self._model.calibration is not None:
            return self._model.calibration.quantiles(level)
        if self._model.observations is None:
            raise InputError(NO_INTERVALS)
        try:
            return np.outer([-1, 1], self._student_quantiles(level))
        except InputError as error:
            raise InputError(f"{error} {NO_INTERVALS}") from None

    def interval(self, session: Session, Z: Rows, quantiles: Matrix, method: str = "auto") -> Matrix:
        """The bounds of a new observation, as (rows, targets, 2), from the `quantiles` of their level."""
        model = self._model
        values, deviations = predict(model.fit, Z, session.runtime), np.ones(1)
        if model.calibration is None:
            deviations = self._deviations(session, Z, checked_method(method))
        elif kind := model.calibration.deviations:
            deviations = self._of_kind(kind, session, Z)
        return model.interval(values, quantiles, deviations)

    def interval_needs_solves(self, session: Session) -> bool:
        """Whether an uncalibrated interval takes a solve for each new row, with the method "auto"."""
        with self._kept_posterior(is_quiet=True) as posterior:
            return posterior.needs_solves(session)

    def calibration(self, session: Session, parts: Sequence[HeldOut]) -> Calibration | None:
        """The calibration that these held-out errors give. It is scaled if the model has quick deviations."""
        if not parts:
            return None
        kind, assumed, deviations = self._expected_errors(session, parts)
        symmetric, is_drifting = Calibration.of(parts, deviations, kind), are_autocorrelated(parts)
        # Held-out rows that the fit has seen in other rows have no error, and say nothing of new ones.
        least = assumed * (is_drifting | (np.median(symmetric.scores, axis=0) < NO_ERROR * assumed))
        if is_drifting or least.any():
            return symmetric.at_least(least)
        return symmetric.with_spreads(parts, deviations)

    @property
    def has_quick_deviations(self) -> bool:
        """Whether deviations take no longer than a fit or so."""
        return self._posterior_class.is_quick(self._model.fit)

    def _expected_errors(
        self, session: Session, parts: Sequence[HeldOut]
    ) -> tuple[str | None, Vector, Matrix]:
        """The kind of deviations, the score that the Gaussian process expects, and each held-out row's deviation."""
        has_rows = not isinstance(self._model.fit.basis, FeatureBasis)
        kind = "neighbours" if self._is_learnt and has_rows else "posterior"
        with suppress(InputError):
            if self.has_quick_deviations:
                assumed = self._student_quantiles(ONE_DEVIATION)
                deviations = [self._of_kind(kind, session, MemoryRows(one.X), one.counts) for one in parts]
                return kind, assumed, np.vstack(deviations)
        return None, np.zeros(self._model.n_targets), np.ones(1)

    def _deviations(self, session: Session, Z: Rows, method: str, counts: Vector | None = None) -> Matrix:
        """The deviation of a new observation about the function, up to one factor for each target."""
        with self._kept_posterior(is_quiet=True) as posterior:
            return np.sqrt(posterior.variances(session, Z, method, counts) + self._model.noise)

    def _of_kind(self, kind: str, session: Session, Z: Rows, counts: Vector | None = None) -> Matrix:
        """The deviations that a calibration's scores are divided by. They hold for no others."""
        if kind == "posterior":
            return self._deviations(session, Z, "quick", counts)
        if counts is not None and (kept := self._posterior_class.rows_of_fold(counts)) is not None:
            return self._model.neighbour_deviations(Z.read(), kept)
        parts = []
        for span in spans(len(Z), min(NEW_ROWS, Z.block_rows())):
            session.progress.report("standard deviations", span.start / len(Z))
            parts.append(self._model.neighbour_deviations(Z.read(span)))
        return np.vstack(parts)

    def _student_quantiles(self, level: float) -> Vector:
        freedom = self._observations.degrees_of_freedom
        return special.stdtrit(freedom, (1 + level) / 2) * self.posterior().amplitudes()

    def _amplitudes(self, posterior: Posterior) -> Vector:
        """The amplitude of the prior that standard deviations are given for."""
        if self._is_learnt:
            return np.maximum(posterior.amplitudes(), 1e-300)
        return np.ones(self._model.n_targets)

    def _pairs(self, posterior: Posterior, mean: Matrix, variances: Matrix) -> Matrix:
        std = np.sqrt(variances) * self._amplitudes(posterior)
        if link := self._model.link:
            mean, std = link.to_target(mean), std * link.slope(mean)
        return np.stack([mean, std], axis=2)

    @property
    def _posterior_class(self) -> type[Posterior]:
        return route_named(self._model.fit.report.route).posterior

    @property
    def _observations(self) -> Observations:
        if self._model.observations is None:
            raise InputError("Only a model of the squared loss is a Gaussian process.")
        return self._model.observations

    @contextmanager
    def _kept_posterior(self, is_quiet: bool = False) -> Iterator[Posterior]:
        # Taken while in use, so that no other thread shares it, and no failure leaves it half done.
        posterior = vars(self).pop("_kept", None) or self.posterior()
        if posterior.caveat and not is_quiet:
            warn_caller(posterior.caveat)
        yield posterior
        self._kept = posterior

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": None}


def observations_of(fit: Fit, dataset: Dataset, has_intercept: bool) -> Observations:
    """What the Gaussian process of this fit needs to know of its training set."""
    n_rows, mean, log_sum = len(dataset.X), 1.0, 0.0
    if (weights := dataset.weights) is not None:
        n_rows, total = 0, 0.0
        for block in map(weights.read, weights.spans()):
            used = block[block > 0].astype(np.float64)
            n_rows, total, log_sum = n_rows + len(used), total + used.sum(), log_sum + np.log(used).sum()
        mean = float(total / n_rows)
    multiplicity = _multiplicity(dataset, len(fit.coefficients))
    return Observations(bool(has_intercept), n_rows, mean, float(log_sum), multiplicity)


def _multiplicity(dataset: Dataset, n_coefficients: int) -> float:
    """The number of weighted rows for each distinct one. Copies are one observation with their summed weight.

    Among far more distinct rows than coefficients they hardly change an interval, so the count stops there.
    """
    enough = DISTINCT_PER_COEFFICIENT * n_coefficients

    def among(*members: Rows) -> float:
        count, distinct = 0, np.zeros(0, np.uint64)
        for span in spans(len(dataset.X), max(2 * enough, 10_000)):
            hashes = row_hashes(*(Submatrix(rows, span) for rows in members))
            if (weights := dataset.read_weights(span)) is not None:
                hashes = hashes[weights > 0]
            count, distinct = count + len(hashes), np.sort(np.append(distinct, hashes))
            repeats = np.flatnonzero(distinct[1:] == distinct[:-1])  # Quicker than `unique`.
            distinct = np.delete(distinct, repeats)
            if len(distinct) > enough:
                return 1.0
        return count / len(distinct)

    # The targets alone mostly show that there are no copies.
    return 1.0 if among(dataset.Y) == 1 else among(dataset.X, dataset.Y)


def calibration_of(
    session: Session, fit: Fit, observations: Observations, parts: Sequence[HeldOut], is_learnt: bool = False
) -> Calibration | None:
    """The calibration of a new fit, from the errors at the rows that it was validated on."""
    with session.progress.within("calibrating the intervals"):
        return Uncertainty(Model(fit, observations=observations), is_learnt).calibration(session, parts)


def checked_method(method: Any) -> str:
    if not isinstance(method, str) or method not in STD_METHODS:
        raise InputError(f'Unknown std_method "{method}". {suggest(method, STD_METHODS)}')
    return method
