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

    def __init__(self, pool: Pool, holdouts: Sequence[Holdout], guide: Form) -> None:
        """The `guide` is learnt first, on random rows. It tells which rows are near, and where others start."""
        self._pool, self._holdouts, self._guide = pool, holdouts, guide
        self._batches: dict[tuple[int | None, bool], list[Batch]] = {}
        self._guesses: dict[tuple[int | None, bool], Learnt] = {}

    def learn(
        self,
        form: Form,
        link: Link,
        turn: int | None,
        goes_on: Callable[[], bool],
        start: Learnt | None = None,
    ) -> Learnt:
        if (key := (turn, bool(link.is_log.any()))) not in self._batches:
            guide = self._guide
            pool = self._pool if turn is None else self._pool.without(self._holdouts[turn].excluded)
            pool = pool if len(pool.rows) > 1 else self._pool
            guess = maximise(
                guide.part, pool.batches(link, None), unlearnt(guide), guide.deviation, GUIDE_STEPS, goes_on
            )
            self._guesses[key], self._batches[key] = guess, pool.batches(link, guide.part.kernel(guess.theta))
        start = start or self._start(form, self._guesses[key])
        learnt = maximise(form.part, self._batches[key], start, form.deviation, STEPS, goes_on)
        if form is self._guide:
            self._guesses[key] = learnt
        return learnt

    def _start(self, form: Form, guess: Learnt) -> Learnt:
        if form is self._guide:
            return guess
        theta, own = np.zeros(form.part.size), guess.theta[self._guide.part.is_own]
        if len(own) and (count := np.count_nonzero(form.part.is_own)) % len(own) == 0:
            theta[form.part.is_own] = np.resize(own, count)
        return Learnt(theta, FIRST_NOISE)


def unlearnt(form: Form) -> Learnt:
    return Learnt(np.zeros(form.part.size), FIRST_NOISE)
