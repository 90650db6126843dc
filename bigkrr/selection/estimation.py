"""Estimate the parameters of several kernel families on the same subsets of rows, so that likelihoods compare."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, dense, spans
from bigkrr.data.dataset import Dataset
from bigkrr.data.encoding.tails import standardised
from bigkrr.kernels.geometry import Geometry, bisect
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.link import Link
from bigkrr.planning.plan import USABLE, refusal
from bigkrr.routes.session import Session
from bigkrr.selection.candidates import KernelFamily
from bigkrr.selection.likelihood import Estimate, Subset, maximise

SAMPLE_ROWS = 200_000
SAMPLE_BYTES = 128_000_000
LEAST_ROWS = 100
SAMPLE_COPIES, MATRIX_BYTES = 10, 50_000_000
MOST_TARGETS = 64
WHOLE_ROWS = 600  # So few are one subset.
WIDE_ROWS, WIDE_SUBSETS = 400, 2
NEAR_ROWS, NEAR_SUBSETS = 200, 24
FIRST_NOISE = 0.05
SHORT_START, SHORT_NOISE = 2.3, 0.3  # Of a second search, from scales that are ten times as short.
NOTHING_LEARNT = 0.9  # An error of so many standard deviations.
EVIDENT_GAIN = 0.02  # Nats a row.
PILOT_STEPS, STEPS = 20, 40


def rows_in_memory(dataset: Dataset, session: Session) -> int:
    """How many rows a sample may have. The learning holds several copies of one, beside its matrices."""
    row_bytes, free = dataset.X.row_bytes + dataset.Y.row_bytes, session.resources().driver_memory
    if (needed := MATRIX_BYTES + SAMPLE_COPIES * row_bytes * min(LEAST_ROWS, len(dataset.X))) > USABLE * free:
        raise refusal("Learning a kernel", needed, free)
    return int(USABLE * free - MATRIX_BYTES) // (SAMPLE_COPIES * row_bytes)


@dataclass(frozen=True)
class TrainingSample:
    """A sample of the training rows, in memory and in random order. A "place" is an index into it."""

    rows: Indices
    X: Block
    Y: Matrix
    weights: Vector

    @classmethod
    def of(cls, dataset: Dataset, most_rows: int, seed: int) -> "TrainingSample":
        X, Y, random = dataset.X, dataset.Y, np.random.default_rng([seed, 5])
        most = min(max(SAMPLE_BYTES // (X.row_bytes + Y.row_bytes), LEAST_ROWS), SAMPLE_ROWS, most_rows)
        rows, weights = random.choice(len(X), min(len(X), most), replace=False), dataset.weights
        own = np.ones(len(rows)) if weights is None else weights.take(rows)[:, 0].astype(np.float64)
        return cls(
            rows, X.take(rows).astype(np.float64, copy=False), dense(Y.take(rows)).astype(np.float64), own
        )

    def places_without(self, rows: Indices) -> Indices:
        """The places of all the other rows; or all the places, if fewer than two would remain."""
        others = np.flatnonzero(~np.isin(self.rows, rows))
        return others if len(others) > 1 else np.arange(len(self.rows))

    def choose_subsets(self, places: Indices, kernel: Kernel | None) -> list[Indices]:
        """Subsets of random places, and with a kernel also subsets of places that it finds near each other.

        Random rows show the long scales. Only neighbours show the short ones and the noise.
        """
        count = len(places)
        if count <= WHOLE_ROWS:
            return [places]
        if count <= WIDE_SUBSETS * WHOLE_ROWS:
            return np.array_split(places, WIDE_SUBSETS) if kernel is None else self._near(places, kernel, 2)
        chosen = list(places[: WIDE_SUBSETS * WIDE_ROWS].reshape(WIDE_SUBSETS, -1))
        if kernel is not None:
            near = self._near(places, kernel, -(-count // NEAR_ROWS))
            wanted = min(NEAR_SUBSETS, len(near))
            chosen += [near[index] for index in (np.arange(wanted) * 2 + 1) * len(near) // (2 * wanted)]
        return chosen

    def subsets(self, places: Indices, chosen: list[Indices], link: Link) -> list[Subset]:
        """The rows of the `chosen` subsets, with targets and weights standardised over all the `places`."""
        Y = standardised(link.to_function(self.Y[places])[:, :: 1 + (self.Y.shape[1] - 1) // MOST_TARGETS])
        weights = np.maximum(self.weights / self.weights[places].mean(), 1e-9)
        Y = Y[:, Y.any(axis=0) | ~Y.any()]
        return [Subset(self.X[own], Y[np.searchsorted(places, own)], weights[own]) for own in chosen]

    def _near(self, places: Indices, kernel: Kernel, count: int) -> list[Indices]:
        geometry = Geometry.of(kernel, self.X[places[:1000]])
        points = np.vstack([geometry.place(self.X[places[span]]) for span in spans(len(places), 2000)])
        return [places[own] for own in bisect(points, count)]


class Learner:
    """Maximises the likelihood of kernel families on a sample, without the rows that a fold has `excluded`.

    The `pilot` family is learnt first, on random rows. It tells which rows are near, and where the others start.
    """

    def __init__(self, sample: TrainingSample, excluded: Sequence[Indices], pilot: KernelFamily) -> None:
        self._sample, self._excluded, self._pilot = sample, excluded, pilot
        # Where a large table's own neighbours are at hand, these stand in for the sample's.
        self.near_subsets: Callable[[Link], list[Subset]] | None = None
        # These are by the fold, and whether the link is a logarithm.
        self._chosen: dict[tuple[int | None, bool], list[Indices]] = {}
        self._pilots: dict[tuple[int | None, bool], Estimate] = {}

    def learn(
        self,
        family: KernelFamily,
        link: Link,
        fold: int | None,
        goes_on: Callable[[], bool],
        start: Estimate | None = None,
    ) -> Estimate:
        """Estimate a family's parameters without one fold's held-out rows, or with `fold=None` on all the rows."""
        sample, pilot, key = self._sample, self._pilot, (fold, bool(link.is_log.any()))
        places = np.arange(len(sample.rows)) if fold is None else sample.places_without(self._excluded[fold])

        def estimated(subsets: list[Subset], family: KernelFamily, start: Estimate, steps: int) -> Estimate:
            return maximise(family.parametrised, subsets, start, family.prior_deviation, steps, goes_on)

        if key not in self._chosen:
            subsets = sample.subsets(places, sample.choose_subsets(places, None), link)
            first = self._pilots[key] = estimated(subsets, pilot, initial_estimate(pilot), PILOT_STEPS)
            self._chosen[key] = sample.choose_subsets(places, pilot.parametrised.kernel(first.theta))
        near = self.near_subsets and self.near_subsets(link)
        subsets = near or sample.subsets(places, self._chosen[key], link)
        estimate = estimated(subsets, family, start or self._start(family, self._pilots[key]), STEPS)
        if family is pilot:
            is_scale, is_doubtful = (
                pilot.parametrised.is_column_scale,
                near or estimate.error > NOTHING_LEARNT,
            )
            if start is None and is_doubtful and is_scale.any() and len(places) > WIDE_SUBSETS * WHOLE_ROWS:
                # From long scales, quick ripples look like noise, and that is a local optimum.
                other = estimated(subsets, pilot, Estimate(SHORT_START * is_scale, SHORT_NOISE), PILOT_STEPS)
                if other.cost < estimate.cost - EVIDENT_GAIN:
                    estimate = estimated(subsets, pilot, other, STEPS)
            self._pilots[key] = estimate
        return estimate

    def _start(self, family: KernelFamily, pilot: Estimate) -> Estimate:
        """A starting point that has the pilot's scales for the columns."""
        if family is self._pilot:
            return pilot
        start, is_scale = initial_estimate(family), family.parametrised.is_column_scale
        scales = pilot.theta[self._pilot.parametrised.is_column_scale]
        if len(scales) and (count := np.count_nonzero(is_scale)) % len(scales) == 0:
            start.theta[is_scale] = np.resize(scales, count)
        return start


def initial_estimate(family: KernelFamily) -> Estimate:
    return Estimate(np.zeros(family.parametrised.size), FIRST_NOISE)
