"""One field's sums over its sources, for each block of rows on its worker.

Each block takes its own charges up the tree. The driver adds up those that several blocks need, which lie along
their borders and near the root. Then each block finishes its sums.
"""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bigkrr.arrays import EPSILON, Indices, Matrix, Vector, column_peaks, places_of, spans
from bigkrr.kernels.compiled.compiling import compiled
from bigkrr.kernels.geometry import Radial
from bigkrr.operators.tree import summing
from bigkrr.operators.tree.boxes import Tree
from bigkrr.operators.tree.expansions import Expansion, Field
from bigkrr.operators.tree.interactions import BoxLevel, InteractionLists, Piece
from bigkrr.operators.tree.summing import Groups
from bigkrr.runtime.blas import allowed_threads, single_threaded_blas
from bigkrr.runtime.block_vectors import MOST_ROWS, BlockSpace, BlockVectors, Borders, Fetched, Here
from bigkrr.runtime.rounds import Runtime, unique_name
from bigkrr.runtime.worker_cache import BlockList

SHIFT_ROUNDING = 1000  # Times the field's resolution.


def columns_at_once(n_rows: int) -> int:
    return int(np.clip(2_000_000 // n_rows, 1, 16))


def driver_bytes(n_rows: int, dimensions: int) -> int:
    """The driver's memory for one tree with its pieces. Charges and sums count among the solver's vectors."""
    return n_rows * (16 + 20 * dimensions) + 10**6 * {1: 1, 2: 10, 3: 200}[dimensions]


def task_bytes(n_rows: int, dimensions: int, n_columns: int) -> int:
    return (
        min(n_rows, 3 * MOST_ROWS // 2) * (16 * dimensions + 64 * min(n_columns, columns_at_once(n_rows)))
        + 2 * 10**7
    )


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


def driver_pool(threads: int, runtime: Runtime) -> ThreadPoolExecutor:
    """Threads for the driver's own share of the work. Without a cluster, they are the runtime's `threads`."""
    return ThreadPoolExecutor(allowed_threads() if runtime.is_cluster else threads, "bigkrr-tree")


def sources_of(radial: Radial, points: Matrix) -> list["Sources"]:
    """One tree for each stretch among the terms: an expansion converges quickly only where the kernel is round."""
    stretches = dict.fromkeys(term.stretch for term in radial.terms)
    return [
        Sources(Field([term for term in radial.terms if term.stretch == one]), points) for one in stretches
    ]


class Sources:
    """A field's points in their tree. It holds nothing on any runtime, so it may outlast one."""

    def __init__(self, field: Field, points: Matrix) -> None:
        self.field = field
        # A shift is exact if all the points lie this close to it, and harmless if it rounds far below a length.
        middle = np.median(points[:: 1 + len(points) // 1000], axis=0)
        is_harmless = EPSILON * np.abs(middle) * field.terms[0].stretch < SHIFT_ROUNDING * field.resolution
        self._origin = middle * (is_harmless | (column_peaks(points - middle) < np.abs(middle) / 4))
        self._root = -2000
        self.tree = tree = self.tree_of(points)
        levels = tree.boxes.levels
        self._root = int(levels[0])
        # Level by level from the root, the first in which two boxes can lie apart is the third.
        self.top = min(self._root - 2, math.floor(math.log2(field.reach)))
        self._crowds = np.maximum.reduceat(
            tree.boxes.counts, np.flatnonzero(np.diff(levels, prepend=levels[0] + 1))
        )
        self._expansions: dict[tuple[float, int], Expansion] = {}
        self._lock = threading.Lock()

    def tree_of(self, points: Matrix) -> Tree:
        """A tree of other points, on the same grid and with a root that is no smaller."""
        moved = np.subtract(points, self._origin, order="C")
        moved *= self.field.terms[0].stretch
        return Tree.of(moved, self.field.resolution, self._root)

    def expansions(self, error: float, lowest: int, executor: ThreadPoolExecutor) -> Expansions:
        def expansion(level: int) -> Expansion:
            depth = min(self._root - level, len(self._crowds) - 1)
            return self.field.expansion(level, self._crowds[depth::-1], error)

        levels = range(self.top, min(lowest, int(self.tree.boxes.levels[-1])) - 1, -1)
        with self._lock:
            new = [level for level in levels if (error, level) not in self._expansions]
            self._expansions.update(
                zip([(error, level) for level in new], executor.map(expansion, new), strict=True)
            )
        return Expansions(self.top, tuple(self._expansions[error, level] for level in levels))

    def drop_points(self) -> None:
        """Free the points and their rows, once pieces hold them. Only `charges` and new products need them here."""
        self.tree = replace(
            self.tree, points=self.tree.points[:, :0].copy(), slots=self.tree.slots[:0].copy()
        )

    def groups(self, expansions: Expansions) -> Groups:
        tree = self.tree
        return expansions.groups(tree.points, tree.leaf_ends, tree.boxes.centres, tree.boxes.levels)

    def charges(self, V: Matrix, expansions: Expansions) -> Matrix:
        """The charges at every point and node."""
        everywhere = np.ones(len(self.tree.boxes.levels), bool)
        box_levels = InteractionLists.of(self.tree, self.tree, self.top).box_levels(everywhere)
        with single_threaded_blas():
            return _ascend(self.groups(expansions), box_levels, self.tree.slots, expansions, V)


class TreeProduct:
    """Σ k(z, x) v(x) at targets z, which are the rows of `space`.

    If they are the sources, v is a vector of that space too. Otherwise it is a matrix, which goes up the tree here.
    """

    def __init__(self, space: BlockSpace, pool: ThreadPoolExecutor, sources: Sources, targets: Tree) -> None:
        self._space, self._pool, self._sources = space, pool, sources
        self._lowest, self._is_square = int(targets.boxes.levels[-1]), targets is sources.tree
        lists = InteractionLists.of(sources.tree, targets, sources.top)
        made = list(pool.map(lambda span: lists.piece(space.order[span], sources.field.reach), space.blocks))
        users, givers = np.zeros((2, sources.tree.n_leaves + len(sources.tree.boxes.levels)), np.int32)
        for piece, numbers in made if self._is_square else ():
            users[numbers[piece.taken]] += 1
            givers[numbers[piece.given]] += 1
        self._is_shared = users > 1 if self._is_square else np.ones(len(users), bool)
        pieces, self._given, self._taken = BlockList(), list[Indices](), list[Indices]()
        for piece, numbers in made:
            given, taken = piece.given[:0], piece.taken
            if self._is_square:
                given = piece.given[self._is_shared[numbers[piece.given]]]
                taken = np.setdiff1d(
                    taken, piece.given[givers[numbers[piece.given]] == 1], assume_unique=True
                )
            pieces.append(piece._replace(given=given, taken=taken))
            self._given.append(numbers[given])
            self._taken.append(numbers[taken])
        self._expansions, self._borders = BlockList(), dict[float, tuple[int, Borders]]()
        self._names = unique_name("pieces"), unique_name("expansions")
        space.runtime.provide(self._names[0], pieces)
        space.runtime.provide(self._names[1], self._expansions)

    def add_to(self, out: BlockVectors, V: Any, error: float, is_low_precision: bool = False) -> None:
        """Add the sums to `out`. `error` is about that of a sum over random unit charges."""
        space, (number, borders) = self._space, self._at_accuracy(error)
        geometry = Fetched(self._names[0]), Fetched(self._names[1], number)
        for columns in spans(V.shape[1], columns_at_once(max(V.shape[0], out.shape[0]))):
            if self._is_square:
                own = space.compute(0, _own_charges, *geometry, V[:, columns])
                taken = borders.exchange(space.collect(_given_charges, *geometry, own))
            else:
                own = None
                taken = borders.deal(self._sources.charges(V[:, columns], self._expansions[number]))
            arguments = self._sources.field, *geometry, own, taken, is_low_precision, out[:, columns]
            space.update(_finish, Here, *arguments)
            del own, taken, arguments  # The workers free these charges before they make the next.

    def close(self) -> None:
        self._space.runtime.forget(*self._names)

    def _at_accuracy(self, error: float) -> tuple[int, Borders]:
        """The number of the expansions for this error, and the borders among their charges."""
        if error not in self._borders:
            with single_threaded_blas():
                expansions = self._sources.expansions(error, self._lowest, self._pool)
            ends = np.append(0, np.cumsum(np.diff(self._sources.groups(expansions).ends) * self._is_shared))
            given, taken = ([places_of(one, ends) for one in lists] for lists in (self._given, self._taken))
            self._borders[error] = len(self._expansions), Borders(int(ends[-1]), given, taken)
            self._expansions.append(expansions)
        return self._borders[error]


def _groups_of(piece: Piece, expansions: Expansions) -> Groups:
    return Groups(*map(_plain, expansions.groups(*piece[:4])))


def _ascend(
    groups: Groups, box_levels: list[BoxLevel], slots: Indices, expansions: Expansions, V: Matrix
) -> Matrix:
    """The charges that stand for V at the points in `slots`, and at the nodes of the boxes above them."""
    charges = np.zeros((V.shape[1], groups.ends[-1]))
    _scatter(_plain(V), _plain(slots), charges)
    for level, *box_level in reversed(box_levels):
        degree, nodes, weights = expansions[level]
        if nodes.size:
            summing.ascend(groups, *map(_plain, box_level), 2.0**level, degree, _plain(weights), charges)
    return charges


def _own_charges(piece: Piece, expansions: Expansions, V: Matrix) -> Matrix:
    return _ascend(_groups_of(piece, expansions), piece.box_levels, piece.slots, expansions, V)


def _given_charges(piece: Piece, expansions: Expansions, charges: Matrix) -> Matrix:
    return charges.take(places_of(piece.given, _groups_of(piece, expansions).ends), axis=1)


def _finish(
    here: Here,
    field: Field,
    piece: Piece,
    expansions: Expansions,
    own: Matrix | None,
    taken: Matrix,
    is_low_precision: bool,
    out: Matrix,
) -> None:
    """Add one piece's sums to `out`: near pairs, far pairs, and then down the tree. It takes over its `own` charges."""
    groups = _groups_of(piece, expansions)
    charges = np.zeros((len(taken), groups.ends[-1])) if own is None else own
    charges[:, places_of(piece.taken, groups.ends)] = taken
    scale = column_peaks(charges.T)  # Keeps tiny and huge columns inside float32's range.
    charges /= np.where(scale > 0, scale, 1)[:, None]
    for dtype in (np.float32, np.float64)[not is_low_precision :]:
        sums = np.zeros(charges.shape)
        for term in field.terms:
            summing.add_near(term, groups, _plain(piece.near), charges, sums, dtype)
        if np.isfinite(sums).all():
            break
    for term in field.terms:
        for level, pairs in piece.far:
            here.cache.check()
            summing.add_far(
                term, expansions[level].nodes, 2.0**level, groups.ends, _plain(pairs), charges, sums
            )
    for level, *box_level in piece.box_levels:
        degree, nodes, weights = expansions[level]
        if nodes.size:
            summing.descend(groups, *map(_plain, box_level), 2.0**level, degree, _plain(weights), sums)
    _gather(sums, _plain(piece.slots), scale, out)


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
