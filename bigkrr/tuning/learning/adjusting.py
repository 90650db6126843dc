"""Choose the penalty and the common scale again on all the rows, since a sample's are often wrong for those."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from bigkrr.arrays import Vector
from bigkrr.tuning.learning.exams import Outcome, OutOfTime, Setting
from bigkrr.tuning.learning.ledger import ALPHAS, EVIDENT, Ledger, winner

BOOST, STRETCH = 3.0, 1.6
MOST_STRETCHES = 5


def adjusted(ledger: Ledger, finalists: list[Outcome], is_thorough: bool) -> Outcome:
    """Unless it `is_thorough`, only the first finalist's penalty is."""
    leader = ledger.best = finalists[0]
    rows = ledger.examiner.n_training
    with suppress(OutOfTime):
        if (raced := leader.model.report.n_samples) < rows:
            ledger.require_time(leader.seconds * (rows / raced) ** 2 / 2)
            leader = ledger.best = ledger.enter(leader.setting, rows)
            for rival in finalists[1:] * is_thorough:
                ledger.best = winner([leader, _tried(ledger, rival.setting) or leader])
        _walk_alpha(ledger)
        if is_thorough and _walk_stretch(ledger):
            _walk_alpha(ledger)
    return ledger.best


def _walk_alpha(ledger: Ledger) -> None:
    """Each target walks alone. Classes walk together, since their functions are compared."""
    is_unmoved = np.ones(ledger.best.errors.shape[1], bool)
    for factor in (BOOST, 1 / BOOST):
        is_walking = is_unmoved.copy()
        while True:
            leader = ledger.best
            alphas = factor * leader.setting.boost * leader.setting.learnt[0].noise
            is_walking &= (alphas >= ALPHAS[0]) & (alphas <= ALPHAS[1])
            if not is_walking.any() or not (trial := _tried(ledger, _boosted(leader, factor, is_walking))):
                break
            gains = trial.gains_on(leader, EVIDENT)
            gains = is_walking & (gains[0] if ledger.examiner.has_classes else gains[1:])
            if gains.any() and (gains != is_walking).any():
                trial = _tried(ledger, _boosted(leader, factor, gains))
            if not (trial and gains.any()):
                break
            ledger.best, is_walking, is_unmoved = trial, gains, is_unmoved & ~gains


def _walk_stretch(ledger: Ledger) -> bool:
    first = ledger.best
    if first.setting.kernel() == replace(first.setting, stretch=STRETCH).kernel():
        return False
    for factor in (1 / STRETCH, STRETCH):
        for _ in range(MOST_STRETCHES):
            leader = ledger.best
            trial = _tried(ledger, replace(leader.setting, stretch=leader.setting.stretch * factor))
            if not (trial and trial.gains_on(leader, EVIDENT)[0]):
                break
            ledger.best = trial
        if ledger.best is not first:
            return True
    return False


def _tried(ledger: Ledger, setting: Setting) -> Outcome | None:
    """On all the rows. A lower error alone does not make it the best."""
    leader = ledger.best
    ledger.require_time(leader.seconds)
    outcome, ledger.best = ledger.examine(setting, ledger.examiner.n_training), leader
    return outcome


def _boosted(outcome: Outcome, factor: float, is_changed: Vector) -> Setting:
    return replace(outcome.setting, boost=outcome.setting.boost * np.where(is_changed, factor, 1))
