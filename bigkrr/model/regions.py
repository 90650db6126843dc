"""The basis of a fit by regions: a trend on a few centres, plus the local model of the region that a row lies in.

A region is a table with a line for each of its rows: the features, the weight, and a coefficient for each target.
A last line holds its intercepts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector, dense, spans
from bigkrr.kernels.engine import engine_for
from bigkrr.kernels.formula import Operands
from bigkrr.kernels.geometry import Geometry
from bigkrr.kernels.gradients import gradient
from bigkrr.kernels.kernel import Kernel
from bigkrr.kernels.metrics import FEW_ROWS
from bigkrr.model.bases import TILE_ROWS, Basis, RowBasis
from bigkrr.model.segments import Segments
from bigkrr.rows.sources import MemoryRows

REGIONS = "regions"  # The name of their array in a saved model.
LOCATED_NUMBERS = 200_000  # Of the rows that go down the splits together.


class Members(NamedTuple):
    """The columns of a table of rows. The values are targets before a solve, and coefficients after it."""

    X: Matrix
    weights: Vector
    values: Matrix

    @classmethod
    def of(cls, table: Matrix, n_features: int) -> "Members":
        return cls(table[:, :n_features], table[:, n_features], table[:, n_features + 1 :])


@dataclass(frozen=True)
class Splits:
    """A binary tree of hyperplanes. Its nodes are numbered from the root, and its leaves after all the splits."""

    directions: Matrix  # Of length 1.
    thresholds: Vector
    children: Matrix  # For each split: the node below the threshold, and the one above.

    @classmethod
    def none(cls, n_axes: int) -> "Splits":
        return cls(np.zeros((0, n_axes)), np.zeros(0), np.zeros((0, 2), np.intp))

    def __len__(self) -> int:
        return len(self.thresholds)

    def locate(self, points: Matrix) -> Indices:
        """Each point's leaf, from 0."""
        nodes, active = np.zeros(len(points), np.intp), np.arange(len(points) if len(self) else 0)
        while len(active):
            own = nodes[active]
            is_above = np.einsum("ij,ij->i", points[active], self.directions[own]) > self.thresholds[own]
            nodes[active] = own = self.children[own, is_above.astype(np.intp)]
            active = active[own < len(self)]
        return nodes - len(self)

    def extended(self, subtrees: Sequence["Splits"]) -> "Splits":
        """This tree with a subtree in place of each leaf."""
        first_splits = np.cumsum([len(self), *map(len, subtrees)])
        first_leaves = first_splits[-1] + np.cumsum([0, *(len(tree) + 1 for tree in subtrees)])
        numbers = [
            np.append(split + np.arange(len(tree)), leaf + np.arange(len(tree) + 1))
            for tree, split, leaf in zip(subtrees, first_splits, first_leaves, strict=False)
        ]
        numbers.insert(0, np.append(np.arange(len(self)), [own[0] for own in numbers]))
        trees = [self, *subtrees]
        return Splits(
            np.concatenate([tree.directions for tree in trees]),
            np.concatenate([tree.thresholds for tree in trees]),
            np.concatenate([own[tree.children] for tree, own in zip(trees, numbers, strict=True)]),
        )


@dataclass(frozen=True)
class Regions:
    """A partition of the rows' space, with a table for each of its cells."""

    geometry: Geometry
    splits: Splits
    tables: Segments

    def locate(self, Z: Block) -> Indices:
        """The number of each row's region."""
        blocks = (Z[span] for span in spans(Z.shape[0], max(LOCATED_NUMBERS // Z.shape[1], 1)))
        found = (self.splits.locate(self.geometry.place(dense(block), float)) for block in blocks)
        return np.concatenate([np.zeros(0, np.intp), *found])

    def group(self, Z: Block) -> dict[int, Indices]:
        """The places of these rows, by the number of their region."""
        regions = self.locate(Z)
        order = np.argsort(regions, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(regions[order])) + 1)
        return {int(regions[own[0]]): own for own in groups if len(own)}


@dataclass(frozen=True)
class RegionBasis(Basis):
    """The kernel's functions at some centres, which a fit's coefficients weigh. Each region adds its own model."""

    centres: RowBasis
    regions: Regions

    @property
    def n_features(self) -> int:  # type: ignore[override]
        return self.centres.n_features

    def evaluate(self, Z: Block, coefficients: Matrix) -> Matrix:
        sums = self.centres.evaluate(Z, coefficients)
        engine = engine_for(self.centres.kernel, Z.shape[0] * self.region_size)
        for region, places in self.regions.group(Z).items():
            X, C, intercept = self._local(region)
            if Z.shape[0] <= FEW_ROWS:  # Without SciPy, whose import would outlast the answer.
                sums[places] += engine.prepare(X)(dense(Z[places])) @ C + intercept
                continue
            for own in (places[span] for span in spans(len(places), TILE_ROWS // 2)):
                local = np.tile(intercept, (len(own), 1))
                engine.multiply(dense(Z[own]), X, Operands(C, local))
                sums[own] += local
        return sums

    def gradient(self, Z: Matrix, coefficients: Matrix) -> Matrix:
        G = self.centres.gradient(Z, coefficients)
        for region, own in self.regions.group(Z).items():
            X, C, _ = self._local(region)
            G[:, own] += gradient(self.centres.kernel, Z[own], X, C.T[:, None])
        return G

    def _local(self, region: int) -> tuple[Matrix, Matrix, Vector]:
        """A region's rows, coefficients and intercepts."""
        X, _, values = Members.of(self.regions.tables.segment(region), self.n_features)
        return np.ascontiguousarray(X[:-1]), np.ascontiguousarray(values[:-1]), values[-1]

    @property
    def region_size(self) -> int:
        """The mean number of lines in a region."""
        return len(self.regions.tables) // len(self.regions.tables.checksums)

    def standalone(self) -> "RegionBasis":
        return replace(self, regions=replace(self.regions, tables=self.regions.tables.load()))

    def to_arrays(self) -> dict[str, Any]:
        geometry, tables = self.regions.geometry, self.regions.tables
        arrays = {REGIONS: tables, "starts": tables.starts, "checksums": tables.checksums}
        axes = {"origin": geometry.centre, "unit": np.array([geometry.unit]), "axes": geometry.axes}
        return arrays | {"centres": self.centres.rows} | axes | vars(self.regions.splits)

    @classmethod
    def take(cls, kernel: Kernel, arrays: dict[str, Any]) -> "RegionBasis":
        """The basis that `to_arrays` gave. Its arrays are removed."""
        take, centres = arrays.pop, MemoryRows(arrays.pop("centres"))
        geometry = Geometry(kernel, take("origin"), float(take("unit")[0]), take("axes", None))
        splits = Splits(take("directions"), take("thresholds"), take("children"))
        tables = Segments(take(REGIONS), take("starts"), take("checksums"))
        return cls(RowBasis(kernel, centres, centres.shape[1]), Regions(geometry, splits, tables))
