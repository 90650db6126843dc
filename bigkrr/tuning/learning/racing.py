"""Learn each kernel, and compare them on a few thousand rows."""

from dataclasses import replace
from typing import Any

from bigkrr.data.encoding.tails import bounds_of
from bigkrr.kernels.builtin import Abel, Laplacian
from bigkrr.kernels.kernel import within
from bigkrr.model.link import Link
from bigkrr.tuning.learning.exams import Outcome
from bigkrr.tuning.learning.forms import Form
from bigkrr.tuning.learning.learner import unlearnt
from bigkrr.tuning.learning.ledger import EVIDENT, Ledger, winner

UNLIKELY = 0.1  # Nats a row behind the likeliest kernel.
TAIL_PRICE = 0.01  # Nats a row that winsorising may cost.
CLOSE = 1.04  # Of the winner's squared error.


def race(
    ledger: Ledger, guide: Form, forms: list[Form], link: Link, limits: list[Any], rows: int, is_trusted: bool
) -> list[Outcome]:
    """The winner, and any close rival.

    If the likelihood `is_trusted`, it decides where validation cannot, and an unlikely kernel is not validated.
    It also decides for a forecast, where a kernel with a rough term goes first: a smooth one continues every slope.
    """
    links = [link, bounds_of(link)] if link.is_log.any() else [link]
    first = winner([ledger.enter(ledger.setting(guide, one), rows) for one in links], 1.5 * EVIDENT)
    link, outcomes = first.setting.link, []
    if link.is_log.any() and limits and (clipped := _clipped(ledger, first, limits, rows)):
        forms = [clipped.setting.form if form is guide else form.clipped(limits) for form in forms]
        first, guide = clipped, clipped.setting.form
    learnt = [first.setting.learnt[0] if form is guide else ledger.learn(form, link, 0) for form in forms]
    likeliest = min(one.cost for one in learnt)
    pairs = list(zip(forms, learnt, strict=True))
    if is_trusted or first.is_run:
        pairs.sort(key=lambda pair: pair[1].cost - UNLIKELY * (first.is_run and _has_rough_term(pair[0])))
    for form, own in pairs:
        if form is guide:
            outcomes.append(first)
        elif not (is_trusted and own.cost > likeliest + UNLIKELY):
            outcomes.append(ledger.enter(ledger.setting(form, link, own), rows))
    best = winner(outcomes)
    rivals = sorted((one for one in outcomes if one is not best), key=lambda one: one.error)
    return [best, *(one for one in rivals[:1] if one.error < CLOSE * best.error)]


def _clipped(ledger: Ledger, plain: Outcome, limits: list[Any], rows: int) -> Outcome | None:
    """On winsorised columns, unless the target evidently follows their tails.

    Through a logarithm, a row that is extreme in several columns has their effects multiplied. Validation seldom
    meets such a row, so this does not have to win.
    """
    setting, form = plain.setting, plain.setting.form.clipped(limits)
    learnt = [ledger.learn(form, setting.link, 0, setting.learnt[0]), *setting.learnt[1:]]
    if learnt[0].cost > setting.learnt[0].cost + TAIL_PRICE:
        return None
    clipped = ledger.enter(replace(setting, form=form, learnt=tuple(learnt)), rows)
    return clipped if winner([clipped, plain], 2 * EVIDENT) is clipped else None


def _has_rough_term(form: Form) -> bool:
    return any(isinstance(part, Laplacian | Abel) for part in within(form.part.kernel(unlearnt(form).theta)))
