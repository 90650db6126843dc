"""Learn the encoding of a matrix."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from bigkrr.arrays import Matrix, Vector, dense, ratio
from bigkrr.data.dataset import require_aligned
from bigkrr.data.encoding.array_encoding import ArrayEncoding, FilledRows
from bigkrr.data.encoding.encoding import Target
from bigkrr.data.staging import Part, Stage, chosen_rows, part_size
from bigkrr.data.tables.spelling import MAX_NAMED_LEVELS, NewLevels, are_among, codes_in
from bigkrr.data.training.levels import count_codes, label_codes, order_labels, sorted_levels
from bigkrr.data.training.missing_codes import cells_holding, refuse_codes
from bigkrr.data.training.moments import Moments, Scaling
from bigkrr.data.training.sampling import Sampling, describe_rows
from bigkrr.data.training.scanning import Roles
from bigkrr.data.training.training_set import Examples, TrainingSet
from bigkrr.errors import InputError
from bigkrr.kernels.columns import Names
from bigkrr.progress import Progress
from bigkrr.rows.copies import weightless_rows
from bigkrr.rows.sources import Rows
from bigkrr.runtime.budget import Budget


def learn_arrays(
    given: Examples,
    roles: Roles,
    scaling: Scaling,
    sampling: Sampling,
    budget: Budget,
    progress: Progress,
    reading: dict[str, Any],
    like: ArrayEncoding | None = None,
) -> TrainingSet:
    """Standardise X lazily. The roles' `features` name its columns, and `reading` is for the model to remember.

    An earlier encoding to be `like` gives its offsets and scales, if it has the same columns and classes.
    """
    if 0 in given.X.shape:
        raise InputError(f"{given.X.name} is empty: its shape is {given.X.shape}.")
    require_aligned(given.X, given.y, given.weights, given.groups)
    codes, columns = codes_in(reading.get("na_values", ())), tuple(roles.features)
    train, test, n_rows = given, None, len(given.X)
    # A precomputed kernel has to stay square.
    drops = roles.drops_weightless and (codes or (given.weights and len(weightless_rows(given.weights))))
    if drops or sampling.holdout or (sampling.max_rows or np.inf) < n_rows:
        parts = _counted_rows(given, codes if drops else [], roles, progress)
        train, test, n_rows = sampling.stage_and_split(parts, budget, given.X.name)
    labels = None
    if roles.labels:
        levels = NewLevels(MAX_NAMED_LEVELS)
        train, test = _coded(train, levels, budget), test and _coded(test, levels, budget)
        counts = count_codes(train.y, len(levels.spellings))
        labels = sorted_levels(levels.spellings[code] for code in np.flatnonzero(counts))
        train, test = order_labels(train, test, levels.spellings, labels, budget)
    means = _means_without(train.X, codes) if codes else None
    filled = [part.X if means is None else FilledRows(part.X, codes, means) for part in (train, test) if part]
    offset, scale, ranges = _measure(filled[0], scaling, progress)
    if scale is not None and (own := [columns.index(name) for name in roles.unscaled]):
        scale[own] = 1
        offset = None if offset is None else np.where(np.isin(np.arange(len(scale)), own), 0, offset)
    real = reading.get("real_values", ())
    if not roles.labels:
        refuse_codes(given.y, [part.y for part in (train, test) if part], real)
    if ranges is not None:
        refuse_codes(given.X, filled, real, ranges)
    # A column of a sparse matrix may have too few values to show its range, so all share one.
    ranges = np.array([[ranges.min(), ranges.max()]]) if train.X.is_sparse and ranges is not None else ranges
    target = Target.unnamed(train.y.shape[1], labels)
    encoding = ArrayEncoding(train.X.shape[1], offset, scale, target, (), ranges, columns, reading, means)
    if is_as_before := like is not None and _serves(like, encoding, train.X.is_sparse):
        encoding = replace(encoding, offset=like.offset, scale=like.scale)
    treatment = "scaled, not centred" if encoding.offset is None else "standardised"
    notes = [
        describe_rows(n_rows, train, test, sampling),
        f"Features: {train.X.shape[1]:,}, {'as they are' if encoding.scale is None else treatment}.",
    ]
    if n_rows < len(given.X):
        notes.append(f"Rows dropped for having no weight or an empty cell: {len(given.X) - n_rows:,}.")
    encoding = replace(encoding, notes=tuple(notes))

    def encoded(examples: Examples) -> Examples:
        X = copy(encoding.scaled(encoding.filled(examples.X)))
        X.names = Names.plain(columns) if columns else None
        return replace(examples, X=X)

    return TrainingSet(encoded(train), test and encoded(test), encoding, is_as_before)


def _serves(like: ArrayEncoding, fresh: ArrayEncoding, is_sparse: bool) -> bool:
    """Whether the earlier encoding has the columns and classes of the fresh one, and suits its rows."""
    if like.n_columns != fresh.n_columns or (like.names and fresh.names and like.names != fresh.names):
        return False
    if like.ranges is not None and fresh.ranges is not None:
        was_constant, is_constant = (np.ptp(ends, axis=1) == 0 for ends in (like.ranges, fresh.ranges))
        if (was_constant & ~is_constant).any():
            return False
    has_classes = set(fresh.target.labels or ()) <= set(like.target.labels or fresh.target.labels or ())
    return has_classes and not (is_sparse and like.offset is not None)


def _coded(examples: Examples, levels: NewLevels, budget: Budget) -> Examples:
    if (y := examples.y).shape[1] != 1:
        raise InputError(f"{y.name} has {y.shape[1]} columns, but labels take one.")
    stage = Stage(budget, "y")
    for span in y.spans():
        if np.abs(values := y.read(span)[:, 0]).max() >= 2**53:
            raise InputError(
                f"{y.name} has labels too long for float64. Renumber them, or give them in a table."
            )
        stage.put(span.start, label_codes(values, levels))
        if levels.overflowed:
            raise InputError(
                f"{y.name} has more than {MAX_NAMED_LEVELS:,} distinct values, too many for labels."
            )
    return replace(examples, y=stage.finish())


def _counted_rows(given: Examples, codes: list[float], roles: Roles, progress: Progress) -> Iterator[Part]:
    """The parts, without the rows that have no weight, no target, or under --missing drop an empty cell."""
    done = 0
    for part in given.parts():
        size = part_size(part)
        is_kept: Any = ~are_among(dense(part["y"]).reshape(size, -1), codes).any(axis=1)
        if "weights" in part:
            is_kept &= dense(part["weights"]).reshape(size, -1).any(axis=1)
        if codes and roles.missing != "mean":
            rows, columns = cells_holding(part["X"], codes)
            if roles.missing == "error" and is_kept[rows].any():
                at = is_kept[rows].argmax()
                raise InputError(
                    f"{given.X.name}, row {done + rows[at]}, column {columns[at]} (counting from 0) is empty.\n"
                    "Fill it in, or give --missing mean or --missing drop."
                )
            is_kept[rows] = False
        done += size
        progress.report("reading", done / len(given.X))
        yield (part if is_kept.all() else chosen_rows(part, is_kept))


def _means_without(X: Rows, codes: list[float]) -> Vector:
    sums, counts = np.zeros(X.shape[1]), np.full(X.shape[1], float(len(X)))
    zeroed = FilledRows(X, codes, sums.copy())
    for span in X.spans():
        sums += zeroed.read(span).sum(axis=0)
        counts -= np.bincount(cells_holding(X.read(span), codes)[1], minlength=len(counts))
    return ratio(sums, counts)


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
    if not scaling.scale:
        return None, None, moments.ranges
    offset, scale = scaling.of(moments)
    return offset if scaling.centre and not X.is_sparse else None, scale, moments.ranges
