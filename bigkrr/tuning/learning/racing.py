"""Learn each kernel, and compare them on a few thousand rows."""

from bigkrr.data.encoding.tails import bounds_of
from bigkrr.model.link import Link
from bigkrr.tuning.learning.exams import Outcome
from bigkrr.tuning.learning.forms import Form
from bigkrr.tuning.learning.ledger import EVIDENT, Ledger, winner

UNLIKELY = 0.1  # Nats a row behind the likeliest kernel.
CLOSE = 1.04  # Of the winner's squared error.


def race(
    ledger: Ledger, guide: Form, forms: list[Form], link: Link, rows: int, is_trusted: bool
) -> list[Outcome]:
    """The winner, and any close rival.

    If the likelihood `is_trusted`, it decides where validation cannot, and an unlikely kernel is not validated.
    """
    links = [link, bounds_of(link)] if link.is_log.any() else [link]
    first = winner([ledger.enter(ledger.setting(guide, one), rows) for one in links], 1.5 * EVIDENT)
    link, outcomes = first.setting.link, []
    learnt = [first.setting.learnt[0] if form is guide else ledger.learn(form, link, 0) for form in forms]
    likeliest = min(one.cost for one in learnt)
    pairs = list(zip(forms, learnt, strict=True))
    for form, own in sorted(pairs, key=lambda pair: pair[1].cost) if is_trusted else pairs:
        if form is guide:
            outcomes.append(first)
        elif not (is_trusted and own.cost > likeliest + UNLIKELY):
            outcomes.append(ledger.enter(ledger.setting(form, link, own), rows))
    best = winner(outcomes)
    rivals = sorted((one for one in outcomes if one is not best), key=lambda one: one.error)
    return [best, *(one for one in rivals[:1] if one.error < CLOSE * best.error)]
