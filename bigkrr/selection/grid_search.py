"""The grid search over kernels, gammas and penalties, and the refit of the winner.

A grid that is given is tried in full. One that is not is walked: from a guess, towards better scores, for as long
as they improve. Neighbouring gammas like similar penalties, so each tries only a few, near the last best.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix, Vector
from bigkrr.data.dataset import Dataset
from bigkrr.errors import ConvergenceError, InputError, PrecisionWarning
from bigkrr.kernels.kernel import Kernel
from bigkrr.kernels.registry import takes_gamma
from bigkrr.model.calibration import HeldOut
from bigkrr.model.function import Fit
from bigkrr.planning.problem import Request
from bigkrr.progress import logger
from bigkrr.routes.fitting import fit_prepared, validation_of
from bigkrr.routes.folds import Fold, Scoring
from bigkrr.routes.planner import open_route, targets_at_once
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.session import Session, is_worth_sending, side_by_side
from bigkrr.routes.validation import Batches, CalibrationSet, FoldPredictions, Scores, Validation
from bigkrr.selection.open_routes import OpenRoutes

FIRST_ALPHA = 0.3
SAFE_ALPHA = 1e-6  # A walk goes lower only while that helps, and while float64 can solve the folds.
LEAST_ALPHA = 1e-12
ALPHA_REACH = 1  # Steps to either side in a first try; a further try adds one more than this.
GAMMA_STRIDE = 2  # Gammas are powers of two: every second one, and then the winner's neighbours.
GAMMA_REACH = 12
WALK_LENGTH = 4
CATCH_UP_STEPS = 5  # A walk is given up if so many of its last gains would not catch up with the leader.
LEAST_GAIN = 1e-10  # In R². Less is lost in the tolerance of the solves.
WORTHWHILE = 1e-3  # The share of the remaining error that a step has to gain for the walk to go on.
SHARED_ROWS, SHARED_BYTES = 10_000, 32_000_000  # With more, one kernel's tiles keep all the workers busy.


@dataclass
class Candidate:
    """A kernel and a gamma, with the scores of the penalties that were tried."""

    kernel_index: int
    gamma_index: int  # Its place in the grid, or the power of two.
    gamma: Any
    kernel: Kernel
    scores: dict[float, Matrix] = field(default_factory=dict)  # By alpha: (n_folds, n_targets or 1).
    pruned: set[float] = field(default_factory=set)

    def record(self, alphas: Vector, scores: Scores) -> None:
        if not np.isfinite(scores.values).all():
            raise InputError(
                "The score of a fold is NaN or infinite. Choose another scoring, or larger folds."
            )
        self.scores.update(zip(alphas.tolist(), scores.values, strict=True))
        self.pruned.update(alphas[scores.is_pruned].tolist())

    def mean(self, alpha: float) -> Vector:
        return self.scores[alpha].mean(axis=0)

    @property
    def best_alphas(self) -> Vector:
        """The best penalty, or one for each target. The first of equals wins."""
        alphas = self._contenders
        return np.array(alphas)[np.argmax([self.mean(alpha) for alpha in alphas], axis=0)]

    @property
    def score(self) -> float:
        return float(np.max([self.mean(alpha) for alpha in self._contenders], axis=0).mean())

    @property
    def _contenders(self) -> list[float]:
        return [alpha for alpha in self.scores if alpha not in self.pruned] or list(self.scores)

    @property
    def is_pruned(self) -> bool:
        return len(self.pruned) == len(self.scores)


@dataclass(frozen=True)
class Grid:
    """What to try. Gammas or alphas that are `None` are walked."""

    kernels: Sequence[Any]  # As the `kernel` parameter has them.
    gammas: Sequence[Any] | None
    alphas: Vector | None
    make_kernel: Callable[[Any, Any], Kernel]  # From one of `kernels` and a gamma.
    median_gamma: Callable[[Any], float]  # Of one of `kernels`. A walk of gammas starts there.
    min_alpha: float

    @cached_property
    def steps(self) -> Vector:
        """The penalties that a walk may visit: half decades from `min_alpha` to 1e6."""
        return 10 ** (np.arange(math.ceil(2 * math.log10(self.min_alpha) - 1e-9), 13) / 2)


class GridSearch:
    """`run` scores the candidates, and `refit` fits the best to all the rows."""

    def __init__(
        self,
        session: Session,
        dataset: Dataset,
        grid: Grid,
        folds: list[Fold],
        scoring: Scoring,
        fit_intercept: bool,
        prune: bool,
    ) -> None:
        self._progress, self._n_targets = session.progress, dataset.Y.shape[1]
        self._grid, self._prune = grid, prune
        self._evaluator = FoldEvaluator(session, dataset, folds, scoring, fit_intercept)
        self._is_on_cluster = session.runtime.is_cluster
        self.candidates: list[Candidate] = []
        self.edges: dict[str, list[float]] = {}  # By parameter: best values that have nothing beyond them.

    @property
    def best(self) -> Candidate:
        return max(self.candidates, key=lambda one: (not one.is_pruned, one.score))

    def run(self) -> None:
        grid, limits = self._grid, {}
        for index, kernel in enumerate(() if self._try_side_by_side() else grid.kernels):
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
        best, alphas = self.best, grid.steps if grid.alphas is None else grid.alphas
        chosen = best.best_alphas
        chosen = chosen[chosen > LEAST_ALPHA] if grid.alphas is None else chosen  # Nothing lower would help.
        edges = [alpha for alpha in set(chosen) if _is_at_edge(alpha, alphas)]
        if outermost := chosen[np.isin(chosen, edges)].tolist():
            self.edges["alpha"] = outermost
        gammas = [2.0**power for power in limits.get(best.kernel_index, ())] or grid.gammas or []
        if isinstance(best.gamma, float | int) and _is_at_edge(best.gamma, gammas):
            self.edges["gamma"] = [best.gamma]

    def refit(self) -> tuple[Fit, list[HeldOut]]:
        """The best candidate's model of all the rows, and some of its out-of-fold errors."""
        kernel, alphas = self.best.kernel, np.resize(self.best.best_alphas, self._n_targets)
        return self._evaluator.refit(kernel, alphas), self._evaluator.held_out(kernel, alphas)

    def _walk_gamma(self, index: int) -> range:
        """Try powers of two from the median gamma on, while they gain. Returns the exponents within reach."""
        first = round(math.log2(self._grid.median_gamma(self._grid.kernels[index])))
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
        note = f"best {self.best.score:.4g}" if self.candidates else None
        with self._progress.within(f"trying {_short(grid.kernels[index], gamma)}", self._fraction(), note):
            if grid.alphas is not None:
                self._score(candidate, np.array(list(dict.fromkeys(grid.alphas))))
            else:
                self._walk_alpha(candidate, near)
        self.candidates.append(candidate)
        self._evaluator.keep(self.best.kernel)
        logger.info(
            "%s: alpha %s scores %.6g", candidate.kernel, np.unique(candidate.best_alphas), candidate.score
        )
        return candidate

    def _try_side_by_side(self) -> bool:
        """Score a whole grid, with a candidate to a worker, if that pays. A walk's steps depend on each other."""
        grid = self._grid
        if grid.alphas is None or grid.gammas is None or not self._is_on_cluster:
            return False
        candidates = [
            Candidate(index, place, gamma, grid.make_kernel(kernel, gamma))
            for index, kernel in enumerate(grid.kernels)
            for place, gamma in enumerate(grid.gammas if takes_gamma(kernel) else [None])
        ]
        alphas = np.array(list(dict.fromkeys(grid.alphas)))
        with self._progress.within(f"trying {len(candidates)} kernels"):
            found = self._evaluator.scores_side_by_side([one.kernel for one in candidates], alphas)
        for candidate, scores in zip(candidates, found or (), strict=False):
            candidate.record(alphas, scores)
            self.candidates.append(candidate)
        return found is not None

    def _fraction(self) -> float:
        """The share of the candidates that have been tried. A walk's length is a guess."""
        grid, done = self._grid, len(self.candidates)
        each = WALK_LENGTH if grid.gammas is None else len(grid.gammas)
        planned = sum(each if takes_gamma(kernel) else 1 for kernel in grid.kernels)
        planned += 2 if grid.gammas is None else 0  # The winner's neighbours.
        return done / max(planned, done + 1)

    def _walk_alpha(self, candidate: Candidate, near: Candidate | None) -> None:
        """Score a few penalties around the best of `near`, and go on beyond an edge that gains."""
        grid = self._grid.steps
        centre = int(np.median(np.searchsorted(grid, FIRST_ALPHA if near is None else near.best_alphas)))
        if near is not None and self._grid.gammas is None:
            # A smoother kernel wants a smaller penalty. Too large a guess is the cheaper mistake.
            rise = candidate.gamma_index - near.gamma_index
            centre = int(np.clip(centre + max(rise, -1), 0, len(grid) - 1))
        steps = range(centre - ALPHA_REACH, centre + ALPHA_REACH + 1)
        wanted = [grid[step] for step in steps if 0 <= step < len(grid)]
        while wanted:
            if not self._score_if_solvable(candidate, np.array(wanted)):
                grid = grid[grid > min(wanted)]
                wanted = [a for a in wanted if a in grid] if candidate.scores else list(grid[: len(steps)])
                continue
            tried, wanted = sorted(candidate.scores), []
            low, high = np.searchsorted(grid, [tried[0], tried[-1]])
            for edge, inner, beyond in (
                (tried[0], tried[1], grid[:low][-ALPHA_REACH - 1 :]),
                (tried[-1], tried[-2], grid[high + 1 :][: ALPHA_REACH + 1]),
            ):
                if self._is_hopeless(candidate, np.abs(candidate.mean(edge) - candidate.mean(inner)).mean()):
                    continue
                pairs = zip(candidate.best_alphas, candidate.mean(edge), candidate.mean(inner), strict=True)
                if any(alpha == edge and _is_gain(score, other) for alpha, score, other in pairs):
                    wanted.extend(beyond)

    def _score_if_solvable(self, candidate: Candidate, alphas: Vector) -> bool:
        """Score these penalties, and say whether float64 could solve them."""
        with ExitStack() as stack:
            if alphas.min() < SAFE_ALPHA:
                if alphas.min() < self._evaluator.replanned(candidate.kernel, alphas).least_alpha:
                    return False
                stack.enter_context(suppress(ConvergenceError, PrecisionWarning))
                stack.enter_context(warnings.catch_warnings(action="error", category=PrecisionWarning))
            self._score(candidate, alphas)
            return True
        return False

    def _is_hopeless(self, candidate: Candidate, gain: float) -> bool:
        return any(candidate.score + CATCH_UP_STEPS * gain < other.score for other in self.candidates)

    def _score(self, candidate: Candidate, alphas: Vector) -> None:
        validation, is_walk = self._evaluator.validation(candidate.kernel, alphas), self._grid.alphas is None
        if is_walk and validation.has_free_alphas and not candidate.scores:
            alphas = self._grid.steps[self._grid.steps >= min(alphas.min(), SAFE_ALPHA)]
        # In a walk, each target may find its best alpha in another try, so no try can lose as a whole.
        rivals = [] if is_walk and validation.scoring.per_target else self.candidates
        bar = max((other.score for other in rivals if not other.is_pruned), default=-np.inf)
        candidate.record(alphas, validation.scores_of_all(alphas, bar if self._prune else None))


class FoldEvaluator:
    """Scores kernels on the same folds. The current kernel's route is open, and so is the leader's, for the refit."""

    def __init__(
        self, session: Session, dataset: Dataset, folds: list[Fold], scoring: Scoring, fit_intercept: bool
    ) -> None:
        self._session, self._Y, self._folds, self._scoring = session, dataset.Y, folds, scoring
        self._data = Prepared.of(session, dataset, fit_intercept)
        self._calibration_set = CalibrationSet(dataset, folds, session.seed)
        # These are by the kernel's id.
        self._routes = OpenRoutes()
        self._validations: dict[int, Validation] = {}
        self._out_of_fold: dict[int, FoldPredictions] = defaultdict(dict)

    def validation(self, kernel: Kernel, alphas: Vector) -> Validation:
        """The validation on this kernel's route. The first alphas that a kernel is tried with decide its plan."""
        if id(kernel) not in self._routes:
            self._open(kernel, alphas)
        return self._validations[id(kernel)]

    def scores_side_by_side(self, kernels: Sequence[Kernel], alphas: Vector) -> list[Scores] | None:
        """Each kernel's scores, from one worker each; `None` if the rows are too many, or not worth sending."""
        session, (X, Y, weights) = self._session, (self._data.X, self._Y, self._data.weight_rows)
        flops = len(kernels) * self._data.problem(kernels[0], Request(alphas)).dual_flops * len(self._folds)
        is_small = len(X) <= SHARED_ROWS and X.nbytes + Y.nbytes <= SHARED_BYTES
        if (
            len(kernels) < 2
            or not is_small
            or session.workdir
            or not is_worth_sending(session, flops, X.nbytes)
        ):
            return None
        dataset = Dataset(X.load(), Y.load(), weights and weights.load())
        arguments = dataset, self._folds, self._scoring, self._data.fit_intercept
        found = side_by_side(session, "trials", partial(_scores_alone, arguments, alphas), kernels)
        self._out_of_fold.update({id(kernel): own for kernel, (_, own) in zip(kernels, found, strict=True)})
        return [scores for scores, _ in found]

    def replanned(self, kernel: Kernel, alphas: Vector) -> Validation:
        """`validation`, with an iterative route planned again: near float64's limit, each alpha needs its own plan."""
        if (old := self._validations.get(id(kernel))) and old.least_alpha and old.route.is_iterative:
            self._routes.pop(id(kernel)).close()
            del self._validations[id(kernel)], old
        return self.validation(kernel, alphas)

    def refit(self, kernel: Kernel, alphas: Vector) -> Fit:
        """Fit all the rows, with one penalty for each target."""
        if id(kernel) in self._routes:
            return self._validations[id(kernel)].refit(alphas)
        return fit_prepared(self._session, self._data, kernel, self._Y, alphas)

    def held_out(self, kernel: Kernel, alphas: Vector) -> list[HeldOut]:
        """Out-of-fold errors of some rows, to calibrate intervals."""
        return self._calibration_set.held_out(self._out_of_fold[id(kernel)], alphas)

    def keep(self, kernel: Kernel) -> None:
        """Close all the other kernels' routes."""
        self._routes.close(but=id(kernel))
        self._forget_closed()

    def _open(self, kernel: Kernel, alphas: Vector) -> None:
        session, resources = self._session, self._session.resources()
        leader = self._routes.make_room(resources)
        self._forget_closed()
        shape = len(self._Y), targets_at_once(session, self._data, kernel, self._Y.shape[1])
        batches = Batches.within(resources.driver_memory, shape, len(self._folds), len(alphas))
        columns = np.resize(
            np.sort(alphas)[: batches.alphas], batches.alphas * batches.folds * batches.targets
        )
        route = open_route(session, self._data, kernel, Request(columns, batches.folds, other_plan=leader))
        self._routes[id(kernel)] = route
        self._validations[id(kernel)] = validation_of(
            route,
            self._Y,
            self._folds,
            self._scoring,
            batches,
            self._calibration_set,
            self._out_of_fold[id(kernel)],
        )

    def _forget_closed(self) -> None:
        self._validations = {key: self._validations[key] for key in self._routes}


def _scores_alone(
    arguments: tuple[Any, ...], alphas: Vector, session: Session, kernel: Kernel
) -> tuple[Scores, FoldPredictions]:
    """One kernel's scores and out-of-fold predictions, by an evaluator of its own."""
    validation = FoldEvaluator(session, *arguments).validation(kernel, alphas)
    with validation.route:
        return validation.scores_of_all(alphas, None), validation.fold_predictions


def _is_gain(score: float, earlier: float) -> bool:
    """Whether a score gains enough of the way to a perfect one: 1 as for R², or 0 as for a negated error."""
    return score - earlier > (
        max(WORTHWHILE * abs(1 - earlier), LEAST_GAIN) if earlier > 0 else -WORTHWHILE * earlier
    )


def _is_at_edge(value: float, grid: Any) -> bool:
    values = {one for one in grid if isinstance(one, float | int)}
    return len(values) > 1 and value in (min(values), max(values)) and value != 0


def _short(kernel: Any, gamma: Any) -> str:
    name = kernel if isinstance(kernel, str) else type(kernel).__name__
    return f"{name}, gamma {gamma:g}" if isinstance(gamma, float) else name
