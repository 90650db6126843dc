"""Learning and validating on a few whole regions, where fits of all the rows are too dear.

A sample of a large table is sparser than the table, so it shows neither the short scales nor the right penalty.
A region is as dense as the table itself.
"""

from dataclasses import dataclass, replace

import numpy as np

from bigkrr.arrays import Block, Indices, Vector, dense, spans
from bigkrr.data.dataset import Dataset
from bigkrr.model.function import Fit
from bigkrr.model.link import Link
from bigkrr.model.regions import Members, Regions
from bigkrr.model.segments import Segments
from bigkrr.operators.streamed.sampling import row_uniforms
from bigkrr.planning.problem import Request
from bigkrr.routes.planner import open_route
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.regions.sampling import Sample
from bigkrr.routes.session import Session
from bigkrr.rows.sources import DerivedRows, MemoryRows, Rows
from bigkrr.rows.views import RemainingRows
from bigkrr.runtime.rounds import unique_name
from bigkrr.selection.estimation import MOST_TARGETS
from bigkrr.selection.evaluator import HoldoutEvaluator, Hyperparameters
from bigkrr.selection.holdouts import MOST_ROWS, Holdout
from bigkrr.selection.likelihood import Subset
from bigkrr.selection.problem import LearningProblem
from bigkrr.storage.chunks import fingerprint

LEAST_REGIONS = 8
SUBSET_ROWS = 220
REGION_BYTES = 350_000  # Of wider regions, fewer are gathered.
# Of the free memory. They are held several times over, and solving them takes room too.
GATHERED_SHARE = 0.05
LOCATED_BYTES = 16_000_000


@dataclass(frozen=True)
class GatheredRegions:
    """The regions of the training rows that some held-out rows lie in, as one kernel cuts them.

    Equal rows are merged after any link is applied. So the targets are gathered both as they are and through it.
    """

    training: Dataset
    sample: Sample
    regions: Regions
    numbers: Indices  # Of the regions of random held-out rows, so a crowded one is there many times.
    holdout: Holdout  # Its scored rows are those in these regions.
    homes: Indices  # The region of each scored row.
    shares: Vector  # Of the held-out rows, in each region.

    @classmethod
    def of(
        cls, session: Session, dataset: Dataset, holdout: Holdout, leader: Hyperparameters, count: int
    ) -> "GatheredRegions":
        X, link, excluded = dataset.X, leader.link, holdout.excluded
        weights = dataset.weights and RemainingRows(dataset.weights, excluded)
        training = Dataset(RemainingRows(X, excluded), RemainingRows(dataset.Y, excluded), weights)
        Y = _BothWays(training.Y, link) if link.is_log.any() else training.Y
        size = 8 * session.settings.region_size * (X.shape[1] + Y.shape[1])
        affordable = int(GATHERED_SHARE * session.resources().driver_memory) // size
        count = max(min(count, count * REGION_BYTES // size, affordable), LEAST_REGIONS)
        random = np.random.default_rng([session.seed, 16, count])
        anchors = dense(X.take(random.permutation(holdout.scored)[:count])).astype(np.float64)
        data = Prepared.of(session, training, True)
        with open_route(session, data, leader.kernel(), Request(np.ones(Y.shape[1]))) as route:
            sample, regions = route.gather(Y, anchors)
        height, homes = max(LOCATED_BYTES // X.row_bytes, 1), np.empty(len(excluded), np.int32)
        for span in spans(len(excluded), height):
            session.progress.pulse()
            homes[span] = regions.locate(X.take(excluded[span]))
        shares = np.bincount(homes, minlength=len(regions.tables.sizes)) / len(homes)
        inside = np.flatnonzero(regions.tables.sizes[homes])
        inside = inside[_evenly(excluded[inside], _chances(shares[homes[inside]], len(anchors)), 0)]
        inside = np.sort(random.permutation(inside)[: min(2 * MOST_ROWS, height)])
        numbers, scored = regions.locate(anchors), replace(holdout, scored=excluded[inside])
        return cls(training, sample, regions, numbers, scored, homes[inside].astype(np.intp), shares)

    def first(self, count: int) -> "GatheredRegions":
        """Only the regions of the first so many draws."""
        tables, kept = self.regions.tables, self.numbers[:count]
        segments = [self.sample.table[:0]] * len(tables.sizes)
        for number in kept:
            segments[number] = tables.segment(number)
        regions, is_scored = replace(self.regions, tables=Segments.of(segments)), np.isin(self.homes, kept)
        shares = self.shares[self.homes[is_scored]]
        chances = _chances(shares, len(kept)) / _chances(shares, len(self.numbers))
        is_scored[is_scored] = _evenly(self.holdout.scored[is_scored], chances, len(kept))
        holdout = replace(self.holdout, scored=self.holdout.scored[is_scored])
        return replace(self, regions=regions, numbers=kept, holdout=holdout, homes=self.homes[is_scored])

    def under(self, link: Link) -> tuple[Sample, Regions]:
        """The route's sample and the regions, with the targets as this link gives them."""
        sample, tables, n_targets = self.sample, self.regions.tables, self.training.Y.shape[1]
        if len(sample.targets.spread) == n_targets:
            return sample, self.regions
        targets, width = np.arange(n_targets) + n_targets * link.is_log, self.training.X.shape[1] + 1
        columns = np.append(np.arange(width), width + targets)
        squares = replace(
            sample.targets, spread=sample.targets.spread[targets], mean=sample.targets.mean[targets]
        )
        tables = Segments(MemoryRows(tables.read().take(columns, axis=1)), tables.starts, tables.checksums)
        sample = replace(sample, table=sample.table[:, columns], targets=squares)
        return sample, replace(self.regions, tables=tables)

    def subsets(self, mean_weight: float, link: Link) -> list[Subset]:
        """Subsets of rows that are as close as the table's neighbours are: one from each region."""
        (sample, regions), found = self.under(link), []
        targets = np.flatnonzero(sample.targets.spread)
        targets = targets[:: 1 + (len(targets) - 1) // MOST_TARGETS] if len(targets) else np.arange(1)
        for region in np.flatnonzero(regions.tables.sizes > 1).tolist():
            X, weights, Y = Members.of(regions.tables.segment(region), self.training.X.shape[1])
            points = regions.geometry.place(X, float)
            near = np.argsort(np.square(points - points[0]).sum(axis=1), kind="stable")[:SUBSET_ROWS]
            standardised = ((Y[near] - sample.targets.mean) / sample.deviations)[:, targets]
            found.append(Subset(X[near], standardised, np.maximum(weights[near] / mean_weight, 1e-9)))
        return found


def _chances(shares: Vector, n_draws: int) -> Vector:
    """The chance that a region with this share of the rows is among those of so many random rows."""
    return 1 - (1 - shares) ** n_draws


def _evenly(rows: Indices, chances: Vector, seed: int) -> Vector:
    """Which rows to keep, so that those that were drawn with a higher chance are not scored more often.

    Many rows with equal features crowd one region, which is then always drawn.
    """
    usual = np.quantile(np.unique(chances), 0.75) if len(rows) else 0
    return row_uniforms(rows, [seed, 17]) * chances <= usual


class _BothWays(DerivedRows):
    """Targets, and beside them the same through a link."""

    def __init__(self, Y: Rows, link: Link) -> None:
        super().__init__(Y, np.float64, (len(Y), 2 * Y.shape[1]))
        self._link, self.is_sparse = link, False

    def _read(self, rows: slice, columns: slice) -> Block:
        return np.hstack([Y := dense(self._rows.read(rows)), self._link.to_function(Y)])[:, columns]


class RegionEvaluator(HoldoutEvaluator):
    """Scores hyperparameters by solving only some regions. Other routes are scored on the same rows."""

    def __init__(self, session: Session, problem: LearningProblem, gathered: GatheredRegions) -> None:
        intercept, class_weights = problem.settings.fit_intercept, problem.settings.class_weights
        super().__init__(
            session, problem.dataset, [gathered.holdout], intercept, class_weights, problem.mean_weight
        )
        self._gathered, self._name = gathered, unique_name("gathered")

    def is_worth_sharing(self, n_trials: int, most_rows: int) -> bool:
        """No: the regions of a single trial keep all the workers busy."""
        return False

    def _fit(
        self, session: Session, hyperparameters: Hyperparameters, fold: int, most_rows: int
    ) -> Fit | None:
        if session.settings.route != "regions":
            return super()._fit(session, hyperparameters, fold, most_rows)
        sample, regions = self._gathered.under(link := hyperparameters.link)
        name = f"{self._name}-{fingerprint(link.is_log)}"
        alphas = hyperparameters.alphas(self._mean_weight, self._dataset.Y.shape[1])
        data = Prepared.of(session, self._gathered.training, self._fit_intercept)
        with open_route(session, data, hyperparameters.kernel(), Request(alphas)) as route:
            solution = route.solve_gathered(name, sample, regions, alphas)
            # The final fit has to reach the caller's tol, which float64 must allow.
            is_sound = solution.residual.max() <= max(self._session.settings.tol, 1e-9) / 10
            return route.to_fit(solution) if is_sound else None
