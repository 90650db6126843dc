"""Learn several kernels on the same batches of rows, so that their likelihoods can be compared."""

from collections.abc import Callable, Sequence

import numpy as np

from bigkrr.arrays import Indices
from bigkrr.model.link import Link
from bigkrr.tuning.learning.forms import Form
from bigkrr.tuning.learning.holdouts import Holdout
from bigkrr.tuning.learning.likelihood import Learnt, maximise
from bigkrr.tuning.learning.pools import Pool

FIRST_NOISE = 0.05
GUIDE_STEPS, STEPS = 20, 40


class Learner:
    """A `turn` is the holdout whose rows are left out, or `None` for all the rows."""

    def __init__(self, pool: Pool, holdouts: Sequence[Holdout], guide: Form) -> None:
        """The `guide` is learnt first, on random rows. It tells which rows are near, and where others start."""
        self._pool, self._holdouts, self._guide = pool, holdouts, guide
        self._chosen: dict[tuple[int | None, bool], list[Indices]] = {}
        self._guesses: dict[tuple[int | None, bool], Learnt] = {}

    def learn(
        self,
        form: Form,
        link: Link,
        turn: int | None,
        goes_on: Callable[[], bool],
        start: Learnt | None = None,
    ) -> Learnt:
        pool, guide, key = self._pool, self._guide, (turn, bool(link.is_log.any()))
        places = np.arange(len(pool.rows))
        if turn is not None and len(others := pool.places_without(self._holdouts[turn].excluded)) > 1:
            places = others

        def learnt_on(chosen: list[Indices], form: Form, start: Learnt, steps: int) -> Learnt:
            return maximise(
                form.part, pool.batches(places, chosen, link), start, form.deviation, steps, goes_on
            )

        if key not in self._chosen:
            self._guesses[key] = guess = learnt_on(
                pool.choose(places, None), guide, unlearnt(guide), GUIDE_STEPS
            )
            self._chosen[key] = pool.choose(places, guide.part.kernel(guess.theta))
        learnt = learnt_on(self._chosen[key], form, start or self._start(form, self._guesses[key]), STEPS)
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
