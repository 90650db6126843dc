"""The search over kernels, gammas and penalties, and the refit of the winner.

A grid that is given is tried in full. One that is not is walked: from a guess, towards better scores, for as long
as they improve. Neighbouring gammas like similar penalties, so each tries only a few, near the last best.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix, Vector
from bigkrr.data.dataset import Dataset
from bigkrr.errors import InputError
from bigkrr.kernels.kernel import Kernel
from bigkrr.kernels.registry import takes_gamma
from bigkrr.model.function import Model
from bigkrr.progress import logger
from bigkrr.routes.dual import blas_for_many_solves
from bigkrr.routes.route import dual_model, fit_ridge, open_solver
from bigkrr.routes.session import Session
from bigkrr.routes.task import plan_task
from bigkrr.solvers.system import RidgeSystem
from bigkrr.tuning.dual_folds import Batches, DualValidation, Scores
from bigkrr.tuning.folds import Fold, Scoring
from bigkrr.tuning.gamma import median_gamma
from bigkrr.tuning.primal_folds import PrimalValidation

ALPHAS = 10 ** (np.arange(-12, 13) / 2)  # The walk's steps.
FIRST_ALPHA = 11
ALPHA_REACH = 1  # Steps to either side in a first try; a further try adds one more than this.
GAMMA_STRIDE = 2  # Gammas are powers of two: every second one, and then the winner's neighbours.
GAMMA_REACH = 12
HOPE = 5  # A walk is given up if so many of its last gains would not catch up with the leader.
WORTHWHILE = 1e-3  # The share of the remaining error that a step has to gain for the walk to go on.


@dataclass
class Candidate:
    """A kernel and a gamma, with the scores of the penalties that were tried."""

    kernel_index: int
    gamma_index: int  # Its place in the grid, or the power of two.
    gamma: Any
    kernel: Kernel
    scores: dict[float, Matrix] = field(default_factory=dict)  # By alpha: (n_folds, n_targets or 1).
    pruned: set[float] = field(default_factory=set)

    def mean(self, alpha: float) -> Vector:
        return self.scores[alpha].mean(axis=0)

    @property
    def best_alphas(self) -> Vector:
        """One, or one for each target. The first of equals wins."""
        alphas = [alpha for alpha in self.scores if alpha not in self.pruned] or list(self.scores)
        return np.array(alphas)[np.argmax([self.mean(alpha) for alpha in alphas], axis=0)]

    @property
    def score(self) -> float:
        return float(np.mean([self.mean(alpha)[target] for target, alpha in enumerate(self.best_alphas)]))

    @property
    def is_pruned(self) -> bool:
        return len(self.pruned) == len(self.scores)


@dataclass(frozen=True)
class Grid:
    kernels: Sequence[Any]  # As the `kernel` parameter has them.
    gammas: Sequence[Any] | None
    alphas: Vector | None
    make_kernel: Callable[[Any, Any], Kernel]  # From one of `kernels` and a gamma.


class Search(ExitStack):
    """A context manager, since the last kernel's tiles and factor stay open for the refit."""

    def __init__(
        self,
        session: Session,
        dataset: Dataset,
        grid: Grid,
        folds: Sequence[Fold],
        scoring: Scoring,
        fit_intercept: bool,
        prune: bool,
    ) -> None:
        super().__init__()
        self._session, self._dataset, self._grid, self._folds = session, dataset, grid, folds
        self._scoring, self._fit_intercept, self._prune = scoring, fit_intercept, prune
        self.candidates: list[Candidate] = []
        self.edges: list[str] = []  # The parameters whose best value has nothing beyond it.
        self._ready: tuple[Candidate, Callable[[Vector], Model]] | None = None

    @property
    def best(self) -> Candidate:
        return max(self.candidates, key=lambda one: (not one.is_pruned, one.score))

    def run(self) -> None:
        grid, limits = self._grid, {}
        for index, kernel in enumerate(grid.kernels):
            if not takes_gamma(kernel):
                self._try(index, 0, None, None)
            elif grid.gammas is None:
                limits[index] = self._walk_gamma(index)
            else:
                near = None
                for place, gamma in enumerate(grid.gammas):
                    near = self._try(index, place, gamma, near)
        if (best := self.best).kernel_index in limits:
            for power in (best.gamma_index - 1, best.gamma_index + 1):
                if power in limits[best.kernel_index]:
                    self._try(best.kernel_index, power, 2.0**power, best)
        best, alphas = self.best, ALPHAS if grid.alphas is None else grid.alphas
        if any(_is_at_edge(alpha, alphas) for alpha in best.best_alphas):
            self.edges.append("alpha")
        gammas = [2.0**power for power in limits.get(best.kernel_index, ())] or grid.gammas or []
        if isinstance(best.gamma, float | int) and _is_at_edge(best.gamma, gammas):
            self.edges.append("gamma")

    def refit(self) -> Model:
        best = self.best
        alphas = np.resize(best.best_alphas, self._dataset.Y.shape[1])
        if self._ready is not None and self._ready[0] is best:
            return self._ready[1](alphas)
        self.close()
        return fit_ridge(
            plan_task(self._session, self._dataset, best.kernel, alphas, fit_intercept=self._fit_intercept),
            alphas,
            self._fit_intercept,
        )

    def _walk_gamma(self, index: int) -> range:
        """Returns the powers of two that were within reach."""
        dataset, kernel = self._dataset, self._grid.kernels[index]
        first = round(math.log2(median_gamma(dataset.X, kernel, self._session.seed, dataset.weights)))
        reach = range(first - GAMMA_REACH, first + GAMMA_REACH + 1)
        leader = self._try(index, first, 2.0**first, None)
        for stride in (-GAMMA_STRIDE, GAMMA_STRIDE):  # Smoother kernels first: they are cheaper.
            while (power := leader.gamma_index + stride) in reach:
                other = self._try(index, power, 2.0**power, leader)
                if not _is_gain(other.score, leader.score):
                    break
                gain, leader = other.score - leader.score, other
                if self._is_hopeless(leader, gain):
                    break
            if leader.gamma_index != first:
                break
        return reach

    def _try(self, index: int, place: int, gamma: Any, near: Candidate | None) -> Candidate:
        grid = self._grid
        candidate = Candidate(index, place, gamma, grid.make_kernel(grid.kernels[index], gamma))
        if grid.alphas is not None:
            self._score(candidate, np.array(list(dict.fromkeys(grid.alphas))))
        else:
            self._walk_alpha(candidate, near)
        self.candidates.append(candidate)
        logger.info("%s: alpha %s scores %.6g", candidate.kernel, candidate.best_alphas, candidate.score)
        return candidate

    def _walk_alpha(self, candidate: Candidate, near: Candidate | None) -> None:
        centre = FIRST_ALPHA if near is None else int(np.median(np.searchsorted(ALPHAS, near.best_alphas)))
        if near is not None and self._grid.gammas is None:
            # A smoother kernel wants a smaller penalty. Too large a guess is the cheaper mistake.
            rise = candidate.gamma_index - near.gamma_index
            centre = int(np.clip(centre + max(rise, -1), 0, len(ALPHAS) - 1))
        steps = range(centre - ALPHA_REACH, centre + ALPHA_REACH + 1)
        wanted = [ALPHAS[step] for step in steps if 0 <= step < len(ALPHAS)]
        while wanted:
            self._score(candidate, np.array(wanted))
            tried, wanted = sorted(candidate.scores), []
            low, high = np.searchsorted(ALPHAS, [tried[0], tried[-1]])
            for edge, inner, beyond in (
                (tried[0], tried[1], ALPHAS[:low][-ALPHA_REACH - 1 :]),
                (tried[-1], tried[-2], ALPHAS[high + 1 :][: ALPHA_REACH + 1]),
            ):
                if self._is_hopeless(candidate, np.abs(candidate.mean(edge) - candidate.mean(inner)).mean()):
                    continue
                pairs = zip(candidate.best_alphas, candidate.mean(edge), candidate.mean(inner), strict=True)
                if any(alpha == edge and _is_gain(score, other) for alpha, score, other in pairs):
                    wanted.extend(beyond)

    def _is_hopeless(self, candidate: Candidate, gain: float) -> bool:
        return any(candidate.score + HOPE * gain < other.score for other in self.candidates)

    def _score(self, candidate: Candidate, alphas: Vector) -> None:
        session, dataset, folds = self._session, self._dataset, self._folds
        self.close()
        self._ready = None
        session.progress.report(
            f"trying {_short(self._grid.kernels[candidate.kernel_index], candidate.gamma)}"
        )
        batches = Batches.within(session.resources().driver_memory, dataset.Y.shape, len(folds), len(alphas))
        columns = np.resize(
            np.sort(alphas)[: batches.alphas], batches.alphas * batches.folds * dataset.Y.shape[1]
        )
        task = plan_task(session, dataset, candidate.kernel, columns, batches.folds, self._fit_intercept)
        scores: Scores
        if task.plan.route == "primal":
            alphas = ALPHAS if self._grid.alphas is None else alphas  # They all come with the one pass.
            primal = PrimalValidation(task, folds, self._scoring, self._fit_intercept)
            scores, self._ready = primal.scores(alphas), (candidate, primal.refit)
        else:
            solver = self.enter_context(open_solver(task))
            rivals = [other.score for other in self.candidates if not other.is_pruned]
            # In a walk, each target may find its best alpha in another try, so no try can lose as a whole.
            is_partial = self._grid.alphas is None and self._scoring.per_target
            bar = -np.inf if is_partial else max(rivals, default=-np.inf)
            validation = DualValidation(solver, folds, self._scoring, self._fit_intercept, batches)
            with blas_for_many_solves(task):
                scores = validation.scores(alphas, self._prune, bar)

            def refit(alphas: Vector) -> Model:
                solver.history, solver.resumed_from = [], 0
                system = RidgeSystem.of(
                    dataset.read_targets(), alphas, dataset.read_weights(), self._fit_intercept
                )
                return dual_model(solver, solver.solve(system), alphas)

            self._ready = candidate, refit
        if not np.isfinite(scores.values).all():
            raise InputError(
                "The score of a fold is NaN or infinite. Choose another scoring, or larger folds."
            )
        candidate.scores.update(zip(alphas.tolist(), scores.values, strict=True))
        candidate.pruned.update(alphas[scores.is_pruned].tolist())


def _is_gain(score: float, earlier: float) -> bool:
    """A perfect score is 1, as for R², or 0, as for a negated error."""
    return score - earlier > WORTHWHILE * (abs(1 - earlier) if earlier > 0 else -earlier)


def _is_at_edge(value: float, grid: Any) -> bool:
    values = {one for one in grid if isinstance(one, float | int)}
    return len(values) > 1 and value in (min(values), max(values)) and value != 0


def _short(kernel: Any, gamma: Any) -> str:
    name = kernel if isinstance(kernel, str) else type(kernel).__name__
    return f"{name}, gamma {gamma:g}" if isinstance(gamma, float) else name
