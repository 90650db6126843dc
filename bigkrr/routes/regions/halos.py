"""The rows nearest to each region of a shard, in compiled loops.

Each of a region's own rows has a say at its own density. The rows nearest to the region as a whole would leave its
outliers without neighbours, which adds half to the excess error.
"""

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector, places_of, spans
from bigkrr.kernels.compiled.compiling import compiled

GROUP_POINTS = 64  # At most.
CANDIDATES = 6  # For each row of a halo.
DIRECTION_POINTS = 32
STRIP_POINTS = 84  # Their distances to all the candidates stay in the cache.
FARTHEST = 1e12  # In a region's radii. Float32 can square that.
LEAST_UNIT = 1e-6  # Of a region's squared radius: float32's rounding.


class Halos:
    """Finds the halos of a shard's regions. Small groups of nearby points narrow each search."""

    def __init__(self, points: Matrix, regions: list[Indices], border: Indices) -> None:
        self._points, self._regions = points, regions
        self._order = np.concatenate([*regions, border])
        ends = np.cumsum([*map(len, regions), len(border)])
        starts = np.flatnonzero(_group(points, self._order, ends))
        self._ends, self._owners = np.append(starts, len(points)), np.searchsorted(ends, starts, "right")
        self._centres = np.add.reduceat(points[self._order], starts) / np.diff(self._ends)[:, None]

    def around(self, region: int, count: int) -> Indices:
        """So many rows from outside a region, or all that there are."""
        own, groups = self._points[self._regions[region]], np.flatnonzero(self._owners != region)
        if count < 1 or not len(groups):
            return groups[:0]
        wanted = CANDIDATES * count * len(self._centres) // len(self._points) + 2
        groups = _nearest(own, self._centres, groups, wanted)
        return _nearest(own, self._points, self._order[places_of(groups, self._ends)], count)


def _nearest(own: Matrix, points: Matrix, candidates: Indices, count: int) -> Indices:
    """So many of the candidates, by their least distance from an own point, in that point's own unit.

    Its unit is the mean of its distances from the nearest in each of two halves of the candidates.
    """
    if len(candidates) <= count + 1:
        return candidates[:count]
    candidates, half = np.concatenate([candidates[::2], candidates[1::2]]), len(candidates) // 2
    left, right = (np.zeros((len(rows), own.shape[1] + 2), np.float32) for rows in (own, candidates))
    _expand(own, points, candidates, left, right)
    scores, room = np.full(len(right), np.inf, np.float32), np.empty((STRIP_POINTS, len(right)), np.float32)
    for span in spans(len(own), STRIP_POINTS):
        squares = np.matmul(left[span], right.T, out=room[: span.stop - span.start])
        units = squares[:, :half].min(axis=1) + squares[:, half:].min(axis=1)
        squares *= (LEAST_UNIT / np.maximum(units, LEAST_UNIT))[:, None]
        np.minimum(scores, squares.min(axis=0), out=scores)
    return candidates[np.sort(np.argpartition(scores, count)[:count])]


@compiled
def _expand(own: Matrix, points: Matrix, candidates: Indices, left: Matrix, right: Matrix) -> None:
    """Rows (x, ‖x‖², 1) and (−2z, 1, ‖z‖²), whose products are ‖x − z‖², about the first own point."""
    d, radii = own.shape[1], np.zeros(len(own))
    for row in range(len(own)):
        for axis in range(d):
            radii[row] = max(radii[row], abs(own[row, axis] - own[0, axis]))
    radius = np.sort(radii)[len(own) // 2]
    if radius == 0:
        for axis in range(d):
            radius = max(radius, abs(points[candidates[0], axis] - own[0, axis]), 1e-300)
    for row in range(len(own)):
        for axis in range(d):
            left[row, axis] = min(max((own[row, axis] - own[0, axis]) / radius, -FARTHEST), FARTHEST)
            left[row, d] += left[row, axis] ** 2
        left[row, d + 1] = 1
    for row in range(len(right)):
        for axis in range(d):
            value = min(max((points[candidates[row], axis] - own[0, axis]) / radius, -FARTHEST), FARTHEST)
            right[row, axis] = -2 * value
            right[row, d + 1] += value**2
        right[row, d] = 1


@compiled
def _group(points: Matrix, order: Indices, ends: Indices) -> Vector:
    """Rearrange each run of `order` into groups, by cuts through the mean. Returns whether each place starts one."""
    is_start, d = np.zeros(len(order), np.bool_), points.shape[1]
    mean, direction, earlier = np.empty(d), np.empty(d), np.empty(d)
    waiting = [(ends[run - 1] if run else 0, ends[run]) for run in range(len(ends))]
    while waiting:
        start, stop = waiting.pop()
        if stop - start <= GROUP_POINTS:
            if stop > start:
                is_start[start] = True
            continue
        some = order[start : stop : (stop - start) // DIRECTION_POINTS]
        for axis in range(d):
            mean[axis] = 0
            for row in some:
                mean[axis] += points[row, axis] / len(some)
            direction[axis] = points[some[0], axis] - mean[axis]
        for _ in range(3):  # Power iterations.
            size = 1e-300
            for axis in range(d):
                size = max(size, abs(direction[axis]))
            for axis in range(d):
                earlier[axis], direction[axis] = direction[axis] / size, 0
            for row in some:
                height = _height(points, row, mean, earlier)
                for axis in range(d):
                    direction[axis] += height * (points[row, axis] - mean[axis])
        middle = start
        for place in range(start, stop):
            if _height(points, order[place], mean, direction) < 0:
                order[place], order[middle] = order[middle], order[place]
                middle += 1
        middle = middle if start < middle < stop else (start + stop) // 2
        waiting.append((start, middle))
        waiting.append((middle, stop))
    return is_start


@compiled(inline="always")
def _height(points: Matrix, row: int, origin: Vector, direction: Vector) -> float:
    height = 0.0
    for axis in range(len(origin)):
        height += (points[row, axis] - origin[axis]) * direction[axis]
    return height
