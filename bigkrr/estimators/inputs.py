"""What an estimator takes as X and y: scikit-learn's checks, and rows that are encoded already."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import column_or_1d, validate_data

from bigkrr.arrays import Indices, Matrix, dense
from bigkrr.data.tables.containers import is_frame, is_labelled_array
from bigkrr.data.training.tails import bounds_of, mean_corrected, suggest_link
from bigkrr.errors import BigKRRError, InputError
from bigkrr.model.link import Link
from bigkrr.rows.conversion import is_lazy
from bigkrr.rows.sources import Rows

LINK_ROWS, LINK_BYTES = 5000, 32_000_000  # The most in the sample that a link is chosen and fitted on.


@dataclass(frozen=True)
class Encoded:
    """An X that holds features already. Every method of an estimator takes it, and skips the model's encoding.

    A fit gives its model this `encoding`. With a `link`, the rows, y and the weights must be `Rows`, and the
    function is fitted to the linked y.
    """

    rows: Any
    encoding: Any = None
    link: Link | None = None


def as_encoded(X: Any) -> Encoded:
    return X if isinstance(X, Encoded) else Encoded(X)


def choose_link(X: Rows, y: Rows, seed: int, may_take_logs: bool) -> Link | None:
    """The link that a sample of skewed or bounded targets suggests, or `None` if they need none."""
    link = suggest_link(y, dense(y.take(_link_sample(X, y, seed))).astype(np.float64))
    link = link if may_take_logs else bounds_of(link)
    return None if link.is_identity else link


def with_mean_factor(
    link: Link, function: Callable[[Any], Matrix], X: Rows, y: Rows, weights: Rows | None, seed: int
) -> Link:
    """The link, with the factor that gives the fitted function's predictions the mean of the targets."""
    if not link.is_log.any():
        return link
    rows = _link_sample(X, y, seed)
    sampled = None if weights is None else weights.take(rows)[:, 0] + 1e-300
    return mean_corrected(link, dense(y.take(rows)), function(X.take(rows)), sampled)


def _link_sample(X: Rows, y: Rows, seed: int) -> Indices:
    most = min(LINK_ROWS, max(LINK_BYTES // (X.row_bytes + y.row_bytes), 100))
    return np.sort(np.random.default_rng([seed, 8]).choice(len(X), min(len(X), most), replace=False))


def flattened(y: Any) -> Any:
    """A single column as a vector, with scikit-learn's warning, for an estimator that has one target."""
    if y is None or is_lazy(y) or sparse.issparse(y) or np.ma.is_masked(y):
        return y
    return column_or_1d(y, warn=True) if np.asarray(y).shape[1:] == (1,) else y


def column_names(X: Any) -> Any:
    """The names of a frame's columns, if all are text."""
    X = X[:0].to_pandas() if is_labelled_array(X) else X
    names = list(getattr(X, "column_names", None) or getattr(X, "columns", ()))
    return np.array(names, object) if names and all(isinstance(name, str) for name in names) else None


def checked_rows(X: Any, reset: bool, estimator: BaseEstimator | None = None) -> Any:
    """X after scikit-learn's checks; for lazy data, only those that read no rows.

    `reset` is for training rows. New rows are compared with the columns of a fitted `estimator`, if one is given.
    """
    estimator = _Columns() if estimator is None else estimator
    is_table = reset and is_frame(X)
    try:
        if not is_lazy(X) and not np.ma.is_masked(X):
            # Training rows are checked for NaN as they are read, which saves a pass and names the place.
            X = validate_data(
                estimator,
                X,
                reset=reset,
                accept_sparse="csr",
                ensure_all_finite=not reset,
                ensure_min_samples=int(reset),
            )
            X = X.astype(np.float64) if X.dtype == object else X
        elif hasattr(X, "columns"):
            validate_data(estimator, X._meta, reset=reset, skip_check_array=True)
    except BigKRRError:
        raise
    except (ValueError, TypeError) as error:
        has_text = is_table and ("convert" in str(error) or isinstance(error, TypeError))
        advice = " An estimator takes numbers; bigkrr.Job encodes a raw table's text and dates." * has_text
        raise (_WrongType if isinstance(error, TypeError) else InputError)(f"{error}{advice}") from None
    return X


class _WrongType(InputError, TypeError):
    """scikit-learn expects a `TypeError` here."""


class _Columns(BaseEstimator):
    """Takes what `validate_data` records, in place of an estimator whose fit may yet fail."""
