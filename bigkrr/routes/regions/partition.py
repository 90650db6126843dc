"""Cutting points into shards and regions.

A *region* has its own rows and a *halo*, the outside rows nearest to those. A *shard* is a run of regions that one task
solves. It has its own rows and a *border*, the outside rows nearest to its cell, from which the halos are completed.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bigkrr.arrays import Indices, Matrix, Vector
from bigkrr.kernels.geometry import widest_direction
from bigkrr.model.regions import Splits

DIRECTION_POINTS = 500
TILT = 1e-4  # A slightly oblique cut parts the points of a grid evenly.
GAP_SHARE = 0.47  # Where a threshold lies between two points. A grid may have another point halfway.
# Of a point's size. Projections that differ by less may change their order when they are rounded.
RESOLUTION = 1e-14


def split(points: Matrix, most: float) -> tuple[Splits, list[Indices]]:
    """Cut points across their widest direction until at most so many are left. Returns the tree, and its leaves.

    Only points that coincide are left in a larger leaf. The points must be in random order.
    """
    tilt = TILT * np.random.default_rng(0).standard_normal(points.shape[1])
    planes: list[tuple[Vector, float]] = []
    children: list[list[int]] = []
    leaves: list[Indices] = []

    def cut(rows: Indices, own: Matrix) -> int:
        if (count := int(np.ceil(len(rows) / most))) > 1:
            some = own[:DIRECTION_POINTS]
            direction = widest_direction(some - some.mean(axis=0)) + tilt
            direction /= np.linalg.norm(direction)
            heights, slack = own @ direction, RESOLUTION * np.median(np.abs(some) @ np.abs(direction))
            if (threshold := _threshold(heights, len(rows) * (count // 2) // count, slack)) is not None:
                planes.append((direction, threshold))
                children.append(pair := [])
                number, is_above = len(children) - 1, heights > threshold
                pair += [cut(rows[side], own[side]) for side in (~is_above, is_above)]
                return number
        leaves.append(rows)
        return -len(leaves)

    cut(np.arange(len(points)), points)
    if not planes:
        return Splits.none(points.shape[1]), leaves
    nodes = np.array(children)
    directions, thresholds = map(np.array, zip(*planes, strict=True))
    return Splits(directions, thresholds, np.where(nodes < 0, len(planes) - 1 - nodes, nodes)), leaves


def _threshold(heights: Vector, below: int, slack: float) -> float | None:
    """A value in a gap, with as nearly so many heights below it as ties allow; `None` if all are tied."""
    ordered = np.sort(heights)
    if not len(gaps := np.flatnonzero(np.diff(ordered) > slack)):
        return None
    low = gaps[np.abs(gaps + 1 - below).argmin()]
    return float(ordered[low] + GAP_SHARE * (ordered[low + 1] - ordered[low]))


@dataclass(frozen=True)
class ShardTree:
    """The upper splits, with the reach of each node's border.

    A point's squared distance from a cell is taken as the sum of those from the hyperplanes that it is beyond.
    """

    splits: Splits
    reaches: Vector  # By node: the largest such distance in its border.

    @classmethod
    def of(cls, sample: Matrix, most: float) -> "ShardTree":
        """Shards of at most so many of the sample's points, whose borders have as many again."""
        splits = split(sample, most)[0]
        shards = cls(splits, np.full(2 * len(splits) + 1, np.inf))
        for node, _, squares in shards._descend(sample):
            count = 2 * np.count_nonzero(squares == 0)
            shards.reaches[node] = np.partition(squares, count)[count] if count < len(squares) else np.inf
        return shards

    def __len__(self) -> int:
        return len(self.splits) + 1

    def deal(self, points: Matrix) -> list[Indices]:
        """The points of each shard: its own, and those of its border."""
        found = {
            node: rows[squares <= self.reaches[node]]
            for node, rows, squares in self._descend(points)
            if node >= len(self.splits)
        }
        return [found[node] for node in sorted(found)]

    def _descend(self, points: Matrix) -> Iterator[tuple[int, Indices, Vector]]:
        """Each node, with the points in its parent's reach and their distances. Its own reach is read afterwards."""
        waiting = [(0, np.arange(len(points)), np.zeros(len(points)))]
        while waiting:
            yield (entry := waiting.pop())
            node, rows, squares = entry
            if node < len(self.splits):
                is_near = squares <= self.reaches[node]
                rows, squares = rows[is_near], squares[is_near]
                heights = (
                    points.take(rows, axis=0) @ self.splits.directions[node] - self.splits.thresholds[node]
                )
                for child, beyond in zip(self.splits.children[node], (heights, -heights), strict=True):
                    waiting.append((int(child), rows, squares + np.square(np.maximum(beyond, 0))))
