"""Which columns and targets have long tails or bounds, as a sample shows."""

from dataclasses import replace

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector, column_norms, dense, ratio
from bigkrr.kernels.kernel import Warp
from bigkrr.model.link import Link
from bigkrr.rows.sources import DerivedRows, Rows

LEAST_DISTINCT = 12  # Fewer values are a scale of grades.
LEAST_ROWS = 30
SKEWED_COLUMN = 1.5
SKEWED_TARGET = 1.0
LONG_TAILS = 1.8  # The deviation, over what the central four fifths would have as a normal.
NORMAL_DECILES = 2.563
CLIPPED_SHARE = 0.01  # Of the rows, at either end of a winsorised column.
OUTLYING = 0.75  # Beyond that quantile, in its distances from the median. A normal sample stays within that.
CROWDED_SHARE = 0.01  # A bound has at least so many rows at the very end of a target's range,
CROWDING = 3  # and so many times as many as any of the next values has; at zero, half as many.


def skewness(values: Matrix) -> Vector:
    return (standardised(values) ** 3).mean(axis=0)


def standardised(values: Matrix) -> Matrix:
    centred = values - values.mean(axis=0)
    return ratio(centred, column_norms(centred) / np.sqrt(len(values)))


def warp_for(column: int, values: Vector) -> Warp | None:
    """A warp that standardises these values, if they have a long tail. They may hold NaN."""
    values = values[~np.isnan(values)]
    if len(values) < LEAST_ROWS or len(np.unique(values)) < LEAST_DISTINCT:
        return None
    low, median, high = np.quantile(values, [0.1, 0.5, 0.9])
    skew, deviation = skewness(values[:, None])[0], column_norms((values - values.mean())[:, None])[0]
    if (
        abs(skew) < SKEWED_COLUMN
        and NORMAL_DECILES * deviation < LONG_TAILS * (high - low) * len(values) ** 0.5
    ):
        return None
    if skew > 0 and median - (least := values.min()) <= high - median:  # It rises from a floor.
        warp = Warp(column, float(least), float(np.quantile(values[values > least], 0.01) - least))
    else:
        distances = np.abs(values - median)
        warp = Warp(column, float(median), float(np.median(distances[distances > 0])))
    warped = warp.of(values)
    return warp._replace(offset=float(warped.mean()), scale=float(warped.std()))


def limits_for(column: int, values: Vector) -> tuple[int, float, float] | None:
    """Where to winsorise these values, if a few of them lie far beyond the others."""
    if len(values) < LEAST_ROWS or len(np.unique(values)) < LEAST_DISTINCT:
        return None
    least, low, median, high, greatest = np.quantile(values, [0, CLIPPED_SHARE, 0.5, 1 - CLIPPED_SHARE, 1])
    is_far = greatest - high > OUTLYING * (high - median) or low - least > OUTLYING * (median - low)
    return (column, float(low), float(high)) if is_far and low < high else None


def is_straighter(warp: Warp, values: Vector, Y: Matrix) -> bool:
    """Whether the targets follow the values themselves clearly better than they follow their warp."""
    is_filled = ~np.isnan(values)
    both = standardised(np.column_stack([values[is_filled], warp.of(values[is_filled])]))
    plain, warped = column_norms(standardised(Y[is_filled]).T @ both) / len(both)
    return bool(plain > warped + 1 / np.sqrt(len(both)))


def link_for(Y: Matrix, least: Vector, greatest: Vector) -> Link:
    """The link that suits a sample of the targets and the ends of their range. Its factor is not calibrated."""
    is_many = (np.diff(np.sort(Y, axis=0), axis=0) > 0).sum(axis=0) + 1 >= LEAST_DISTINCT
    is_log = is_many & (len(Y) >= LEAST_ROWS) & (least >= 0) & (skewness(Y) > SKEWED_TARGET)
    low, high = (
        np.where(
            [_is_bound(*pair) for pair in zip(-side * Y.T, -side * end, strict=True)], end, side * np.inf
        )
        for end, side in ((least, -1), (greatest, 1))
    )
    shift, knee = np.zeros(Y.shape[1]), Link.identity(Y.shape[1]).knee
    for target in np.flatnonzero(is_log):
        # Zeros need a shift, and a few values close to zero would otherwise become the outliers.
        unit = np.quantile(Y[Y[:, target] > 0, target], 0.25 if least[target] == 0 else 0.01)
        shift[target] = unit if least[target] < unit / 10 else 0
        knee[target] = np.log(greatest[target] + shift[target]) + np.log(Y[:, target] + shift[target]).std()
    low = np.where(shift > 0, np.maximum(low, 0), low)  # The shift alone must not make a prediction negative.
    return Link(is_log, shift, np.ones(len(shift)), low, high, knee)


def _is_bound(values: Vector, least: float) -> bool:
    """Whether values pile up at their least. Grades and rounded numbers have many rows at every value."""
    count = np.count_nonzero(values == least)
    if count < max(CROWDED_SHARE * len(values), 5):
        return False
    others = np.unique(values[values > least], return_counts=True)[1]
    return bool(len(others) <= 1 or count >= CROWDING / (1 + (least == 0)) * others[:3].max())


def bounds_of(link: Link) -> Link:
    """The same bounds, and no logarithm."""
    return replace(
        link, is_log=np.zeros_like(link.is_log), shift=0 * link.shift, factor=np.ones_like(link.factor)
    )


def mean_corrected(link: Link, Y: Matrix, F: Matrix, weights: Vector | None) -> Link:
    """The link, with the factor that gives the predictions of these function values the targets' mean."""
    unscaled = replace(link, factor=np.ones(len(link.factor))).slope(F)
    factor = ratio(*(np.average(part, axis=0, weights=weights) for part in (Y + link.shift, unscaled)))
    return replace(link, factor=np.where(link.is_log & (factor > 0), factor, 1))


def suggest_link(Y: Rows, sample: Matrix) -> Link:
    blocks = (dense(Y.read(span)) for span in Y.spans())
    ends = np.array([(block.min(axis=0), block.max(axis=0)) for block in blocks], np.float64)
    return link_for(sample, ends[:, 0].min(axis=0), ends[:, 1].max(axis=0))


def describe_link(link: Link, names: tuple[str, ...]) -> list[str]:
    notes = []
    if logs := [name for name, is_log in zip(names, link.is_log, strict=True) if is_log]:
        notes.append(f"Fitted as a logarithm, and predicted in its own units: {', '.join(logs[:30])}.")
    bounds = [
        " ≤ ".join([*[f"{low:g}"] * (low > -np.inf), name, *[f"{high:g}"] * (high < np.inf)])
        for name, low, high in zip(names, link.low.tolist(), link.high.tolist(), strict=True)
        if np.isfinite([low, high]).any()
    ]
    return notes + [f"Predictions are kept within the target's bounds: {', '.join(bounds[:30])}."] * bool(
        bounds
    )


class LinkedRows(DerivedRows):
    """Targets as the function is fitted to them."""

    def __init__(self, Y: Rows, link: Link) -> None:
        super().__init__(Y, np.float64)
        self._link, self.is_sparse = link, False

    def _read(self, rows: slice, columns: slice) -> Block:
        return self._link.to_function(dense(self._rows.read(rows)))[:, columns]


def linked(Y: Rows, link: Link) -> Rows:
    return LinkedRows(Y, link) if link.is_log.any() else Y
