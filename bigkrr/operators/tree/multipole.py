"""One field's sums over its sources, by the fast multipole method.

Each block of rows has a tree of its own, and all the trees lie on one grid. A block takes its charges up its tree, and
sends each other block those that it needs: the points along their border, and ever larger boxes further in. Then
each block finishes its sums. So the driver sees only the expansions.
"""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bigkrr.arrays import EPSILON, Indices, Matrix, Vector, column_peaks, places_of, spans
from bigkrr.kernels.compiled.compiling import compiled
from bigkrr.kernels.geometry import Radial
from bigkrr.operators.tree import summing
from bigkrr.operators.tree.boxes import Tree
from bigkrr.operators.tree.expansions import Expansion, Field
from bigkrr.operators.tree.interactions import BoxLevel, Piece, box_levels
from bigkrr.operators.tree.summing import Groups
from bigkrr.runtime.blas import single_threaded_blas
from bigkrr.runtime.block_vectors import BlockVectors, Fetched, Here
from bigkrr.runtime.cells import MOST_ROWS, CellSpace, bounds_of
from bigkrr.runtime.rounds import unique_name
from bigkrr.runtime.worker_cache import BlockList

SHIFT_ROUNDING = 1000  # Times the field's resolution.
FARTHEST = 2.0**1000  # The root's side must be finite.


def columns_at_once(n_rows: int) -> int:
    return int(np.clip(2_000_000 // n_rows, 1, 16))


def expansion_bytes(dimensions: int) -> int:
    """The memory for one field's expansions, on the driver and on each worker."""
    return 10**6 * {1: 1, 2: 10, 3: 200}[dimensions]


def piece_bytes(n_rows: int, dimensions: int) -> int:
    """What all the workers together hold of one field's trees. Charges and sums count among the solver's vectors."""
    return n_rows * (20 + 12 * dimensions)


def task_bytes(n_rows: int, dimensions: int, n_columns: int) -> int:
    return (
        min(n_rows, 3 * MOST_ROWS // 2) * (16 * dimensions + 64 * min(n_columns, columns_at_once(n_rows)))
        + 2 * 10**7
    )


@dataclass(frozen=True)
class Grid:
    """A field with the coordinates of its trees, in which its terms are round."""

    field: Field
    origin: Vector
    root: int  # The level of a box that holds all the sources.

    @classmethod
    def for_each_field(cls, radial: Radial, sample: Matrix, bounds: Matrix) -> list["Grid"]:
        """One grid for each stretch among the terms: an expansion converges quickly only where the kernel is round."""
        middle, grids = np.median(sample[:: 1 + len(sample) // 1000], axis=0), []
        for stretch in dict.fromkeys(term.stretch for term in radial.terms):
            field = Field([term for term in radial.terms if term.stretch == stretch])
            # A shift is exact if all the points lie this close to it, and harmless if it rounds far below a length.
            is_harmless = EPSILON * np.abs(middle) * stretch < SHIFT_ROUNDING * field.resolution
            origin = middle * (is_harmless | (column_peaks(bounds - middle) < np.abs(middle) / 4))
            grids.append(cls(field, origin, -2000).holding(bounds))
        return grids

    @property
    def top(self) -> int:
        """The highest level that has nodes. From the root, the first in which two boxes can lie apart is the third."""
        return min(self.root - 2, math.floor(math.log2(self.field.reach)))

    def holding(self, bounds: Matrix) -> "Grid":
        """The same grid, with a root that also holds the points within these bounds."""
        extent = max(np.abs(self.place(bounds)).max(), self.field.resolution)
        return replace(self, root=max(math.frexp(extent)[1] + 1, self.root))

    def place(self, points: Matrix) -> Matrix:
        moved = np.subtract(points, self.origin, order="C")
        moved *= self.field.terms[0].stretch
        return np.clip(moved, -FARTHEST, FARTHEST, out=moved)

    def tree_of(self, points: Matrix) -> Tree:
        return Tree.of(self.place(points), self.field.resolution, self.root)

    def prune(self, tree: Tree, bounds: Matrix) -> tuple[Tree, Indices]:
        return tree.pruned(self.place(bounds), self.top, self.field.reach)


@dataclass(frozen=True)
class Expansions:
    """The expansions of one accuracy, for each level from `top` down."""

    top: int
    by_level: tuple[Expansion, ...]

    def __getitem__(self, level: int) -> Expansion:
        return self.by_level[self.top - level]

    def groups(self, points: Matrix, leaf_ends: Indices, centres: Matrix, levels: Indices) -> Groups:
        ranks = np.array([*(one.nodes.shape[1] for one in self.by_level), 0])  # The last is for levels above.
        nodes = np.zeros((len(ranks), len(points), ranks.max()))
        for shape, one in enumerate(self.by_level):
            nodes[shape, :, : ranks[shape]] = one.nodes
        shapes = np.where(levels <= self.top, self.top - levels, len(self.by_level))
        return Groups(
            points, np.append(leaf_ends, leaf_ends[-1] + ranks[shapes].cumsum()), centres, shapes, nodes
        )

    def __sizeof__(self) -> int:
        return sum(one.weights.nbytes for one in self.by_level)


class ExpansionCache:
    """A grid's expansions for some sources, whose fullest boxes have these `crowds`, level by level from the root."""

    def __init__(self, grid: Grid, crowds: Vector) -> None:
        self._grid, self._crowds, self._lock = grid, crowds, threading.Lock()
        self._made: dict[tuple[float, int], Expansion] = {}

    def at(self, error: float, pool: ThreadPoolExecutor, lowest: float = math.inf) -> Expansions:
        """Those for this error, for all the sources' levels, and at least down to the `lowest`."""
        grid, crowds = self._grid, self._crowds

        def expansion(level: int) -> Expansion:
            return grid.field.expansion(level, crowds[min(grid.root - level, len(crowds) - 1) :: -1], error)

        levels = range(grid.top, int(min(lowest - 1, grid.root - len(crowds))), -1)
        with self._lock, single_threaded_blas():
            new = [level for level in levels if (error, level) not in self._made]
            self._made.update(zip([(error, level) for level in new], pool.map(expansion, new), strict=True))
        return Expansions(grid.top, tuple(self._made[error, level] for level in levels))


class _Part(NamedTuple):
    """What a block holds of a product."""

    piece: Piece
    given: list[Indices]  # For each block, the groups whose charges that one needs.


class TreeProduct:
    """Σ k(z, x) v(x) over the rows x of a space, at the same rows z."""

    _cache: ExpansionCache

    def __init__(self, space: CellSpace, pool: ThreadPoolExecutor, grid: Grid) -> None:
        self._space, self._pool, self._grid = space, pool, grid
        self._name, self._expansions, self._errors = unique_name("expansions"), BlockList(), list[float]()
        # Of each block, the places of some rows in its smallest and its largest leaves, and the levels of those.
        self.extremes: list[tuple[Indices, Indices]] = []
        space.runtime.provide(self._name, self._expansions)

    def build(self) -> BlockVectors:
        """The blocks' parts. They are built again if the workers have lost them."""
        return self._space.kept(self, self._build)

    def add_to(
        self, out: BlockVectors, V: BlockVectors, error: float, is_low_precision: bool = False
    ) -> None:
        """Add the sums to `out`. `error` is about that of a sum over random unit charges."""
        space, part = self._space, self.build()
        if error not in self._errors:
            self._expansions.append(self._cache.at(error, self._pool))
            self._errors.append(error)
        geometry = part, Fetched(self._name, self._errors.index(error))
        for columns in spans(V.shape[1], columns_at_once(V.shape[0])):
            own = space.compute(0, _own_charges, *geometry, V[:, columns])
            taken = space.exchange(_given_charges, *geometry, own)
            arguments = self._grid.field, *geometry, own, taken, is_low_precision, out[:, columns]
            space.update(_add_sums, Here, *arguments)
            del own, taken, arguments  # The workers free these charges before they make the next.

    def close(self) -> None:
        self._space.runtime.forget(self._name)

    def _build(self) -> BlockVectors:
        space, grid = self._space, self._grid
        tree = space.compute(0, grid.tree_of, space.points)
        pruned = space.compute(0, _pruned_for_others, Here, grid, tree, space.bounds)
        crowds, extremes = space.collect(getattr, tree, "crowds"), space.collect(Tree.extreme_rows, tree)
        part = space.compute(0, _part, grid, tree, pruned, space.exchange(_trees, pruned))
        if not self.extremes:
            self._cache, self.extremes = ExpansionCache(grid, _joined([*crowds])), [*extremes]
        return part


def _joined(crowds: Sequence[Indices]) -> Vector:
    """About the crowds of all the trees together. The more of a block that a box holds, the likelier it is shared."""
    table = np.zeros((len(crowds), max(map(len, crowds))))
    for row, own in zip(table, crowds, strict=True):
        row[: len(own)] = own
    return np.maximum(table.max(axis=0), (table**2 / table[:, :1]).sum(axis=0))


def _pruned_for_others(here: Here, grid: Grid, tree: Tree, bounds: Matrix) -> list[Any]:
    own = None, np.zeros(0, np.intp)
    return [own if block == here.block else grid.prune(tree, one) for block, one in enumerate(bounds)]


def _trees(pruned: list[Any]) -> list[Tree | None]:
    return [tree for tree, _ in pruned]


def _part(grid: Grid, tree: Tree, pruned: list[Any], others: list[Tree | None]) -> _Part:
    piece = Piece.of(tree, [one for one in others if one], grid.top, grid.field.reach, is_source=True)
    others_leaves = len(piece.leaf_ends) - 1 - tree.n_leaves
    return _Part(piece, [groups + others_leaves * (groups >= tree.n_leaves) for _, groups in pruned])


def _own_charges(part: _Part, expansions: Expansions, V: Matrix) -> Matrix:
    piece = part.piece
    return _ascend(expansions.groups(*piece[:4]), piece.box_levels, piece.slots, expansions, V)


def _given_charges(part: _Part, expansions: Expansions, charges: Matrix) -> list[Matrix]:
    ends = expansions.groups(*part.piece[:4]).ends
    return [charges.take(places_of(groups, ends), axis=1) for groups in part.given]


def _add_sums(
    here: Here,
    field: Field,
    part: _Part,
    expansions: Expansions,
    own: Matrix,
    taken: list[Matrix],
    is_low_precision: bool,
    out: Matrix,
) -> None:
    _finish(field, part.piece, expansions, own, np.hstack(taken), is_low_precision, out, here.cache.check)


class Sources:
    """A field's points in one tree in this process, for sums at new points."""

    def __init__(self, grid: Grid, points: Matrix) -> None:
        self._grid, self.tree = grid, grid.tree_of(points)
        self._cache = ExpansionCache(grid, self.tree.crowds)

    def sums_at(
        self,
        cells: list[Matrix],
        C: Matrix,
        error: float,
        pool: ThreadPoolExecutor,
        check: Callable[[], None],
    ) -> list[Matrix]:
        """The sums at the points of each of these compact cells."""
        grid, tree, bounds = self._grid, self.tree, np.array([bounds_of(points) for points in cells])
        wider = grid.holding(bounds.reshape(-1, len(tree.points)))

        def piece_for(points: Matrix, bounds: Matrix) -> tuple[Piece, Indices]:
            check()
            pruned, needed = grid.prune(tree, bounds)
            return Piece.of(wider.tree_of(points), [pruned], grid.top, grid.field.reach, False), needed

        pieces, needed = zip(*pool.map(piece_for, cells, bounds), strict=True)
        expansions = self._cache.at(error, pool, min(piece.levels.min() for piece in pieces))
        groups = expansions.groups(tree.points, tree.leaf_ends, tree.boxes.centres, tree.boxes.levels)
        levels = box_levels(tree.boxes, tree.n_leaves, grid.top)
        sums = [np.zeros((len(points), C.shape[1])) for points in cells]

        def finish(piece: Piece, needed: Indices, out: Matrix) -> None:
            taken = charges.take(places_of(needed, groups.ends), axis=1)
            _finish(grid.field, piece, expansions, None, taken, False, out, check)

        with single_threaded_blas():
            for columns in spans(C.shape[1], columns_at_once(max(len(C), sum(map(len, cells))))):
                charges = _ascend(groups, levels, tree.slots, expansions, C[:, columns])
                list(pool.map(finish, pieces, needed, (out[:, columns] for out in sums)))
        return sums


def _ascend(
    groups: Groups, box_levels: list[BoxLevel], slots: Indices, expansions: Expansions, V: Matrix
) -> Matrix:
    """The charges that stand for V at the points in `slots`, and at the nodes of the boxes above them."""
    charges = np.zeros((V.shape[1], groups.ends[-1]))
    _scatter(_plain(V), slots, charges)
    for level, *box_level in reversed(box_levels):
        degree, nodes, weights = expansions[level]
        if nodes.size:
            summing.ascend(groups, *box_level, 2.0**level, degree, _plain(weights), charges)
    return charges


def _finish(
    field: Field,
    piece: Piece,
    expansions: Expansions,
    own: Matrix | None,
    taken: Matrix,
    is_low_precision: bool,
    out: Matrix,
    check: Callable[[], None],
) -> None:
    """Add one piece's sums to `out`: near pairs, far pairs, and then down the tree. It takes over its `own` charges."""
    groups = expansions.groups(*piece[:4])
    charges = np.zeros((len(taken), groups.ends[-1])) if own is None else own
    charges[:, places_of(piece.taken, groups.ends)] = taken
    scale = column_peaks(charges.T)  # Keeps tiny and huge columns inside float32's range.
    charges /= np.where(scale > 0, scale, 1)[:, None]
    for dtype in (np.float32, np.float64)[not is_low_precision :]:
        sums = np.zeros(charges.shape)
        for term in field.terms:
            summing.add_near(term, groups, piece.near, charges, sums, dtype)
        if np.isfinite(sums).all():
            break
    for term in field.terms:
        for level, pairs in piece.far:
            check()
            summing.add_far(term, expansions[level].nodes, 2.0**level, groups.ends, pairs, charges, sums)
    for level, *box_level in piece.box_levels:
        degree, nodes, weights = expansions[level]
        if nodes.size:
            summing.descend(groups, *box_level, 2.0**level, degree, _plain(weights), sums)
    _gather(sums, piece.slots, scale, out)


def _plain(array: Any) -> Any:
    """The array, contiguous and writable. One from the network may be read-only, and numba would compile again."""
    return np.require(array, requirements=["C", "W"])


@compiled
def _scatter(V: Matrix, slots: Indices, charges: Matrix) -> None:
    for column in range(len(charges)):
        for row in range(len(slots)):
            charges[column, slots[row]] += V[row, column]


@compiled
def _gather(sums: Matrix, slots: Indices, scale: Vector, out: Matrix) -> None:
    """NumPy would make three temporaries, and a Dask worker's allocator maps new pages for each."""
    for column in range(len(sums)):
        for row in range(len(slots)):
            out[row, column] += sums[column, slots[row]] * scale[column]
