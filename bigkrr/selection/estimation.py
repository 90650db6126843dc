"""Estimate the parameters of several kernel families on the same subsets of rows, so that likelihoods compare."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, dense, spans
from bigkrr.data.dataset import Dataset
from bigkrr.data.training.tails import standardised
from bigkrr.kernels.geometry import Geometry, bisect
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.link import Link
from bigkrr.planning.plan import USABLE, refusal
from bigkrr.routes.session import Session, is_worth_sending, side_by_side
from bigkrr.rows.sources import MemoryRows
from bigkrr.selection import leave_one_out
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
POOL_ROWS = 40_000  # That batches are drawn from.
FIRST_NOISE = 0.05
SHORT_START, SHORT_NOISE = 2.3, 0.3  # Of a second search, from scales that are ten times as short.
NOTHING_LEARNT = 0.9  # An error of so many standard deviations.
EVIDENT_GAIN = 0.02  # Nats a row.
ENTRY_FLOPS = 500  # For an entry of the kernel matrix and its gradient, in NumPy.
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


class Task(NamedTuple):
    """A family to learn without one fold's held-out rows, or with `fold=None` on all the rows."""

    family: KernelFamily
    fold: int | None
    start: Estimate | None = None


class _Search(NamedTuple):
    """One search for a family's parameters."""

    family: KernelFamily
    subsets: list[Subset]
    start: Estimate
    steps: int

    @property
    def flops(self) -> float:
        sizes = [len(one.Y) for one in self.subsets]
        sizes = sizes if self.family.is_by_likelihood else [leave_one_out.BATCH_ROWS] * 2
        return self.steps * sum(ENTRY_FLOPS * size**2 + 2 * size**3 for size in sizes)

    @property
    def nbytes(self) -> int:
        return sum(MemoryRows(one.X).nbytes + one.Y.nbytes for one in self.subsets)


def _maximise(seconds: float, session: Session, search: _Search) -> Estimate:
    (family, subsets, start, steps), deadline = search, time.monotonic() + seconds

    def goes_on() -> bool:
        session.progress.pulse()
        return time.monotonic() < deadline

    threads = session.runtime.local_threads
    optimise = maximise if family.is_by_likelihood else leave_one_out.minimise
    return optimise(family.parametrised, subsets, start, family.prior_deviation, steps, goes_on, threads)


class Learner:
    """Maximises the likelihood of kernel families on a sample, without the rows that a fold has `excluded`.

    The `pilot` family is learnt first, on random rows. It tells which rows are near, and where the others start.
    """

    def __init__(
        self, session: Session, sample: TrainingSample, excluded: Sequence[Indices], pilot: KernelFamily
    ) -> None:
        self._session, self._sample, self._excluded, self._pilot = session, sample, excluded, pilot
        # These are by the fold, and whether the link is a logarithm.
        self._chosen: dict[tuple[int | None, bool], list[Indices]] = {}
        self._pilots: dict[tuple[int | None, bool], Estimate] = {}
        self._neighbours: list[Callable[[Link], list[Subset]]] = []

    def add_neighbours(self, subsets: Callable[[Link], list[Subset]]) -> None:
        """From now on, learn on subsets of a large table's own neighbours, in place of the sample's."""
        self._neighbours.insert(0, subsets)

    def estimate(self, tasks: Sequence[Task], link: Link, seconds: float = math.inf) -> list[Estimate]:
        """Estimate the parameters for each task, in about so many seconds for all. No task waits for another's."""
        sample, pilot, is_log = self._sample, self._pilot, bool(link.is_log.any())
        deadline = time.monotonic() + seconds
        places = {
            fold: np.arange(len(sample.rows)) if fold is None else sample.places_without(self._excluded[fold])
            for _, fold, _ in tasks
        }
        new = [fold for fold in places if (fold, is_log) not in self._pilots]
        wide = (sample.subsets(places[one], sample.choose_subsets(places[one], None), link) for one in new)
        searches = [_Search(pilot, own, initial_estimate(pilot), PILOT_STEPS) for own in wide]
        for fold, first in zip(new, self._maximised(searches, deadline), strict=True):
            self._pilots[fold, is_log] = first
        near = [subset for make in self._neighbours for subset in make(link)]
        subsets = {fold: near or self._of_sample(fold, own, link) for fold, own in places.items()}

        def search(family: KernelFamily, fold: int | None, start: Estimate | None) -> _Search:
            if family.is_by_likelihood:
                start = start or self._start(family, self._pilots[fold, is_log])
                return _Search(family, subsets[fold], start, STEPS)
            pool = sample.subsets(places[fold], [places[fold][:POOL_ROWS]], link)
            return _Search(family, pool + near, start or initial_estimate(family), leave_one_out.STEPS)

        searches = [search(*task) for task in tasks]
        estimates = self._maximised(searches, deadline)
        for index, (family, fold, start) in enumerate(tasks):
            if family is pilot:
                is_doubtful = near or estimates[index].error > NOTHING_LEARNT
                if start is None and is_doubtful and len(places[fold]) > WIDE_SUBSETS * WHOLE_ROWS:
                    estimates[index] = self._from_short_scales(searches[index], estimates[index], deadline)
                self._pilots[fold, is_log] = estimates[index]
        return estimates

    def _of_sample(self, fold: int | None, places: Indices, link: Link) -> list[Subset]:
        """Subsets of the sample: random ones, and ones that the pilot first found near."""
        if (key := (fold, bool(link.is_log.any()))) not in self._chosen:
            kernel = self._pilot.parametrised.kernel(self._pilots[key].theta)
            self._chosen[key] = self._sample.choose_subsets(places, kernel)
        return self._sample.subsets(places, self._chosen[key], link)

    def _from_short_scales(self, search: _Search, found: Estimate, deadline: float) -> Estimate:
        """The better of an estimate and a second one. From long scales, quick ripples look like noise."""
        if not (is_scale := search.family.parametrised.is_column_scale).any():
            return found
        short = search._replace(start=Estimate(SHORT_START * is_scale, SHORT_NOISE), steps=PILOT_STEPS)
        (other,) = self._maximised([short], deadline)
        if other.cost < found.cost - EVIDENT_GAIN:
            return min(
                other, *self._maximised([search._replace(start=other)], deadline), key=lambda one: one.cost
            )
        return found

    def _maximised(self, searches: list[_Search], deadline: float) -> list[Estimate]:
        """The searches' results. Each has an even share of the time."""
        session, flops = self._session, sum(search.flops for search in searches)
        function = partial(_maximise, (deadline - time.monotonic()) / max(len(searches), 1))
        if searches and is_worth_sending(session, flops, sum(search.nbytes for search in searches)):
            return side_by_side(session, "learning", function, searches)
        return [function(session, search) for search in searches]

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
