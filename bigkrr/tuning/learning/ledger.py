"""The steps of a selection: what each may take, what it found, and the best model so far."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from bigkrr.errors import ConvergenceError
from bigkrr.model.link import Link
from bigkrr.progress import Progress
from bigkrr.tuning.learning.exams import RACE_ROWS, Examiner, Outcome, OutOfTime, Setting
from bigkrr.tuning.learning.forms import Form
from bigkrr.tuning.learning.learner import Learner
from bigkrr.tuning.learning.likelihood import Learnt

ALPHAS = 1e-12, 1e5  # For a row of mean weight.
LEARNING_SHARE = 0.3  # Of the time allowed.
EVIDENT = 1.2  # Standard errors by which a change must gain. One wild row alone makes about 1.


class Ledger:
    best: Outcome

    def __init__(
        self,
        progress: Progress,
        learner: Learner,
        examiner: Examiner,
        deadline: float,
        n_steps: int,
        scoring: str,
    ) -> None:
        self.examiner, self.deadline = examiner, deadline  # The deadline may be brought forward.
        self._score_name = "R²" if scoring == "r2" else scoring.replace("_", " ")
        self.trials: list[dict[str, Any]] = []
        self._progress, self._learner, self._began = progress, learner, time.monotonic()
        self._seconds, self._steps, self._planned_steps = max(deadline - self._began, 1e-9), 0, n_steps
        self._learning_seconds = LEARNING_SHARE * self._seconds

    def learn(self, form: Form, link: Link, turn: int | None, start: Learnt | None = None) -> Learnt:
        self.require_time(0)
        began = time.monotonic()

        def goes_on() -> bool:
            self._progress.pulse()
            return time.monotonic() - began < self._learning_seconds / 2

        with self.step(f"learning {form.name}", is_counted=not turn):
            learnt = self._learner.learn(form, link, turn, goes_on, start)
        self._learning_seconds -= time.monotonic() - began
        return learnt

    def setting(self, form: Form, link: Link, first: Learnt | None = None) -> Setting:
        """Learnt without each holdout. That without the `first` may be known."""
        later = range(1, len(self.examiner.holdouts))
        return Setting(
            form, link, (first or self.learn(form, link, 0), *(self.learn(form, link, t) for t in later))
        )

    def examine(
        self, setting: Setting, rows: int, deadline: float | None = None, **changes: Any
    ) -> Outcome | None:
        """The outcome becomes the best if its error is the least."""
        with self.step(f"validating {setting.form.name}"):
            outcome = self.examiner.examine(setting, rows, deadline or self.deadline, **changes)
        if outcome is not None:
            if not self.trials or outcome.error < self.best.error:
                self.best = outcome
            self.trials.append(
                {
                    "kernel": str(setting.form),
                    "logarithm": bool(setting.link.is_log.any()),
                    "stretch": setting.stretch,
                    "alpha": float(np.median(outcome.model.alphas)),
                    "rows": outcome.model.report.n_samples,
                    "centres": outcome.model.report.n_centres,
                    "score": outcome.score,
                }
            )
        return outcome

    def enter(self, setting: Setting, rows: int, deadline: float | None = None) -> Outcome:
        """`examine`, with the penalty raised until it can be solved well."""
        while (outcome := self.examine(setting, rows, deadline)) is None:
            if np.min(setting.boost) * setting.learnt[0].noise > ALPHAS[1]:
                raise ConvergenceError(
                    f"The kernel {setting.form} cannot be solved with any alpha. Choose another."
                )
            setting = replace(setting, boost=30 * setting.boost)
        return outcome

    def require_time(self, seconds: float) -> None:
        if time.monotonic() + seconds > self.deadline:
            raise OutOfTime("The time is up.")

    @contextmanager
    def step(self, phase: str, is_counted: bool = True) -> Iterator[None]:
        note = f"best {self._score_name} {self.best.score:.4g}" if self.trials else None
        used = 0 if math.isinf(self._seconds) else min((time.monotonic() - self._began) / self._seconds, 0.99)
        fraction = max(self._steps / max(self._planned_steps, self._steps + 2), used)
        # With more rows than the kernels are compared on, the last steps take nearly all the time.
        with self._progress.within(phase, fraction, note, is_even=self.examiner.n_training <= RACE_ROWS):
            yield
        self._steps += is_counted


def winner(outcomes: list[Outcome], standard_errors: float = EVIDENT / 2) -> Outcome:
    """The earlier stand, unless a later one is evidently better."""
    best = min(outcomes, key=lambda one: one.error)
    return next(one for one in outcomes if not best.gains_on(one, standard_errors)[0])
