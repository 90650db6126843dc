"""Fit a skewed or bounded target through a link."""

from dataclasses import replace
from typing import Any

import numpy as np

from bigkrr.arrays import Indices, dense
from bigkrr.data.encoding.sampling import Examples
from bigkrr.data.encoding.tails import bounds_of, calibrated, suggest_link
from bigkrr.model.link import Link

SAMPLE_ROWS = 5000
SAMPLE_BYTES = 32_000_000


def link_for_fit(train: Examples, seed: int, may_take_logs: bool) -> Link | None:
    link = suggest_link(train.y, dense(train.y.take(_sample(train, seed))).astype(np.float64))
    link = link if may_take_logs else bounds_of(link)
    return None if link.is_identity else link


def attach(estimator: Any, link: Link, train: Examples, seed: int) -> None:
    """To an estimator that was fitted to the link's function."""
    if link.is_log.any():
        rows = _sample(train, seed)
        values = estimator.predict_encoded(train.X.take(rows)).reshape(len(rows), -1)
        weights = None if train.weights is None else train.weights.take(rows)[:, 0] + 1e-300
        link = calibrated(link, dense(train.y.take(rows)), values, weights)
    estimator.model_ = replace(estimator.model_, link=link)


def _sample(train: Examples, seed: int) -> Indices:
    most = min(SAMPLE_ROWS, max(SAMPLE_BYTES // (train.X.row_bytes + train.y.row_bytes), 100))
    return np.sort(
        np.random.default_rng([seed, 8]).choice(len(train.X), min(len(train.X), most), replace=False)
    )
