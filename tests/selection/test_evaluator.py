"""A route that stays open along the walk for alpha scores as a fresh one does."""

import logging
import math
from dataclasses import replace

import numpy as np
import pytest

from bigkrr import AutoKernelRidge
from bigkrr.kernels import Matern
from bigkrr.model.link import Link
from bigkrr.selection.candidates import families_for
from bigkrr.selection.estimation import initial_estimate
from bigkrr.selection.evaluator import HoldoutEvaluator, Hyperparameters, OutOfTime
from bigkrr.selection.holdouts import make_holdouts
from tests import oracle

N_ROWS, N_FOLDS = 300, 5


@pytest.fixture
def opened():
    """An evaluator whose solves are iterative, and hyperparameters for it."""
    X, Y, _ = oracle.sample(N_ROWS, targets=2)
    family = families_for({"matern": Matern()}, X, Y, N_ROWS, may_warp=False)[0]
    with AutoKernelRidge(solver="cg")._opened(X, Y, None) as (session, dataset):
        holdouts = make_holdouts(dataset, None, "shuffled", 0)
        with HoldoutEvaluator(session, dataset, holdouts, True, None, 1.0) as evaluator:
            yield evaluator, Hyperparameters(family, Link.identity(2), (initial_estimate(family),) * N_FOLDS)


def test_nearby_penalties_share_each_folds_route(opened, caplog):
    evaluator, first = opened
    walk = [replace(first, alpha_factor=factor) for factor in (1.0, 3.0, 1 / 3, 1 / 9)]
    others = [replace(first, alpha_factor=1e-2), replace(first, alpha_factor=np.array([1e-2, 1]))]
    others.append(replace(others[-1], scale_factor=2.0))
    fresh = [evaluator.evaluate(one, N_ROWS, math.inf).error for one in walk + others]
    errors, plans = [], []
    with caplog.at_level(logging.INFO, "bigkrr"), evaluator.keeping_routes():
        for one in walk + others:
            caplog.clear()
            errors.append(evaluator.evaluate(one, N_ROWS, math.inf).error)
            plans.append(sum(message.startswith("plan:") for message in caplog.messages))
    assert plans == [N_FOLDS, 0, 0, 0, N_FOLDS, N_FOLDS, N_FOLDS]
    assert errors == pytest.approx(fresh, rel=0.02)


def test_it_serves_again_after_the_time_was_up(opened):
    evaluator, hyperparameters = opened
    with evaluator.keeping_routes():
        error = evaluator.evaluate(hyperparameters, N_ROWS, math.inf).error
        with pytest.raises(OutOfTime):
            evaluator.evaluate(hyperparameters, N_ROWS, -math.inf)
        assert evaluator.evaluate(hyperparameters, N_ROWS, math.inf).error == pytest.approx(error, rel=0.02)
