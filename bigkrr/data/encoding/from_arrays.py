"""Learn the encoding of a matrix."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace

import numpy as np
import pyarrow as pa

from bigkrr.arrays import Matrix, Vector
from bigkrr.data.dataset import require_aligned
from bigkrr.data.encoding.encoding import Target
from bigkrr.data.encoding.matrices import ArrayEncoding, require_width
from bigkrr.data.encoding.moments import Moments
from bigkrr.data.encoding.sampling import Examples, Part, Sampling
from bigkrr.data.encoding.training import Scaling, TrainingSet, describe_rows, order_labels
from bigkrr.data.staging import Stage
from bigkrr.data.tables.levels import Levels
from bigkrr.data.tables.limits import MAX_NAMED_LEVELS
from bigkrr.errors import InputError
from bigkrr.kernels.names import Names
from bigkrr.progress import Progress
from bigkrr.rows.sources import Rows
from bigkrr.runtime.budget import Budget


def learn_arrays(
    given: Examples,
    labels: bool,
    scaling: Scaling,
    sampling: Sampling,
    budget: Budget,
    progress: Progress,
    columns: tuple[str, ...] = (),
    like: ArrayEncoding | None = None,
) -> TrainingSet:
    """Standardise X lazily. With `labels`, the distinct values of y are classes. `columns` name those of X.

    With an earlier encoding to be `like`, its offsets and scales are kept.
    """
    if 0 in given.X.shape:
        raise InputError(f"{given.X.name} is empty: its shape is {given.X.shape}.")
    require_aligned(given.X, given.y, given.weights, given.groups)
    levels = Levels(limit=MAX_NAMED_LEVELS)
    train, test = replace(given, y=_coded(given.y, levels, budget)) if labels else given, None
    if sampling.holdout or (sampling.max_rows or np.inf) < len(given.X):
        train, test, _ = sampling.split(_reporting(train, progress), budget, given.X.name)
    names = None
    if labels:
        train, test, names = order_labels(train, test, levels.spellings, budget)
    offset, scale, ranges = _measure(train.X, scaling, progress)
    if like is not None:
        require_width(train.X, like.n_columns)
        if columns and like.names and columns != like.names:
            raise InputError(
                f"The earlier model takes these columns, in this order: {', '.join(like.names[:30])}."
            )
        if train.X.is_sparse and like.offset is not None:
            raise InputError(
                "The earlier model centres its columns, which sparse rows cannot be. Give dense ones."
            )
        offset, scale = like.offset, like.scale
    treatment = (
        "as they are" if scale is None else "scaled, not centred" if offset is None else "standardised"
    )
    notes = (
        describe_rows(len(given.X), train, test, sampling),
        f"Features: {train.X.shape[1]:,}, {treatment}.",
    )
    target = Target.unnamed(train.y.shape[1], names)
    encoding = ArrayEncoding(train.X.shape[1], offset, scale, target, notes, ranges, columns)

    def encoded(examples: Examples) -> Examples:
        X = copy(encoding.scaled(examples.X))
        X.names = Names.plain(columns) if columns else None
        return replace(examples, X=X)

    return TrainingSet(encoded(train), test and encoded(test), encoding)


def label_codes(values: Vector, levels: Levels) -> Vector:
    return levels.read(pa.array(values).cast(pa.string()))


def _coded(y: Rows, levels: Levels, budget: Budget) -> Rows:
    if y.shape[1] != 1:
        raise InputError(f"{y.name} has {y.shape[1]} columns, but labels take one.")
    stage = Stage(budget, "y")
    for span in y.spans():
        stage.put(span.start, label_codes(y.read(span)[:, 0], levels))
        if levels.overflowed:
            raise InputError(
                f"{y.name} has more than {MAX_NAMED_LEVELS:,} distinct values, too many for labels."
            )
    return stage.finish()


def _reporting(examples: Examples, progress: Progress) -> Iterator[Part]:
    done = 0
    for part in examples.parts():
        done += part["X"].shape[0]
        progress.report("reading", done / len(examples.X))
        yield part


def _measure(
    X: Rows, scaling: Scaling, progress: Progress
) -> tuple[Vector | None, Vector | None, Matrix | None]:
    """Each column's offset, scale and range."""
    if not scaling.measure:
        return None, None, None
    moments = Moments(X.shape[1], X.dtype == np.float32)
    for span in X.spans():
        moments.add(X.read(span))
        progress.report("measuring columns", span.stop / len(X))
    # A column of a sparse matrix may have too few values to show its range, so all share one.
    ranges = np.array([[moments.ranges.min(), moments.ranges.max()]]) if X.is_sparse else moments.ranges
    if not scaling.scale:
        return None, None, ranges
    offset, scale = scaling.of(moments)
    return offset if scaling.centre and not X.is_sparse else None, scale, ranges
