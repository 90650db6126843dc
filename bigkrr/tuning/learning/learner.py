"""Learn several kernels on the same batches of rows, so that their likelihoods can be compared."""

from collections.abc import Callable, Sequence

import numpy as np

from bigkrr.model.link import Link
from bigkrr.tuning.learning.forms import Form
from bigkrr.tuning.learning.holdouts import Holdout
from bigkrr.tuning.learning.likelihood import Batch, Learnt, maximise
from bigkrr.tuning.learning.pools import Pool

FIRST_NOISE = 0.05
GUIDE_STEPS, STEPS = 20, 40


class Learner:
    """A `turn` is the holdout whose rows are left out, or `None` for all the rows."""

    def __init__(
        self, pool: Pool, holdouts: Sequence[Holdout], guide: Form, goes_on: Callable[[], bool]
    ) -> None:
        """The `guide` is learnt first, on random rows. It tells which rows are near, and where others start."""
        self._pool, self._holdouts, self._guide, self._goes_on = pool, holdouts, guide, goes_on
        self._batches: dict[tuple[int | None, bool], list[Batch]] = {}
        self._guesses: dict[tuple[int | None, bool], Learnt] = {}

    def learn(self, form: Form, link: Link, turn: int | None, start: Learnt | None = None) -> Learnt:
        if (key := (turn, bool(link.is_log.any()))) not in self._batches:
            pool = self._pool if turn is None else self._pool.without(self._holdouts[turn].excluded)
            guess = self._maximise(self._guide, pool.batches(link, None), unlearnt(self._guide), GUIDE_STEPS)
            self._guesses[key] = guess
            self._batches[key] = pool.batches(link, self._guide.part.kernel(guess.theta))
        learnt = self._maximise(
            form, self._batches[key], start or self._start(form, self._guesses[key]), STEPS
        )
        if form is self._guide:
            self._guesses[key] = learnt
        return learnt

    def _maximise(self, form: Form, batches: list[Batch], start: Learnt, steps: int) -> Learnt:
        return maximise(form.part, batches, start, form.deviation, steps, self._goes_on)

    def _start(self, form: Form, guess: Learnt) -> Learnt:
        if form is self._guide:
            return guess
        theta, own = np.zeros(form.part.size), guess.theta[self._guide.part.is_own]
        if len(own) and (count := np.count_nonzero(form.part.is_own)) % len(own) == 0:
            theta[form.part.is_own] = np.resize(own, count)
        return Learnt(theta, FIRST_NOISE)


def unlearnt(form: Form) -> Learnt:
    return Learnt(np.zeros(form.part.size), FIRST_NOISE)
