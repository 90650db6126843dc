"""One field's sums over its sources: charges go up the tree on the driver, and workers each finish a piece.

Going up is a small part of the work. Done here, it leaves one round a product, and tasks that need only their own
points, their neighbours' and a few nodes.
"""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bigkrr.arrays import EPSILON, Indices, Matrix, column_peaks, spans
from bigkrr.kernels.compiled.compiling import compiled
from bigkrr.kernels.geometry import Radial
from bigkrr.operators.tree import summing
from bigkrr.operators.tree.boxes import Tree
from bigkrr.operators.tree.expansions import Expansion, Field
from bigkrr.operators.tree.interactions import InteractionLists, Piece, gather
from bigkrr.operators.tree.summing import Groups
from bigkrr.runtime.blas import allowed_threads, single_threaded_blas
from bigkrr.runtime.rounds import Call, Runtime, Slot, unique_name
from bigkrr.runtime.worker_cache import BlockList, WorkerCache

PIECE_POINTS = 400_000  # At most. A piece's points, charges and sums then take a few tens of MB.
LEAST_POINTS = 4000
SHARED_PARENTS = 64  # Fewer boxes are not worth another thread.
SHIFT_ROUNDING = 1000  # Times the field's resolution.


def columns_at_once(n_rows: int) -> int:
    return int(np.clip(2_000_000 // n_rows, 1, 16))


def driver_bytes(n_rows: int, dimensions: int) -> int:
    """The driver's memory for one tree with its pieces. Charges and sums count among the solver's vectors."""
    return n_rows * (12 + 20 * dimensions) + 10**6 * {1: 1, 2: 10, 3: 200}[dimensions]


def task_bytes(n_rows: int, dimensions: int, n_columns: int) -> int:
    return (
        min(n_rows, PIECE_POINTS) * (16 * dimensions + 64 * min(n_columns, columns_at_once(n_rows)))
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


class ThreadPool(NamedTuple):
    """A pool for the driver's own share of the work, and the number of threads on all the workers."""

    threads: int
    own_threads: int
    executor: ThreadPoolExecutor

    @classmethod
    def of(cls, runtime: Runtime) -> "ThreadPool":
        resources = runtime.resources()
        own = allowed_threads() if resources.is_cluster else resources.threads
        return cls(resources.threads, own, ThreadPoolExecutor(own, "bigkrr-tree"))

    def close(self) -> None:
        self.executor.shutdown(cancel_futures=True)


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
        self._box_levels = InteractionLists.of(tree, tree, self.top).box_levels(0, tree.n_leaves)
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

    def charges(self, V: Matrix, expansions: Expansions, pool: ThreadPool) -> tuple[Matrix, Indices]:
        """The charges at every point and node, and where each group's charges end."""
        tree = self.tree
        groups = expansions.groups(tree.points, tree.leaf_ends, tree.boxes.centres, tree.boxes.levels)
        charges = np.zeros((V.shape[1], groups.ends[-1]))
        _scatter(_plain(V), tree.slots, charges)
        for level, parents, ends, members in reversed(self._box_levels):
            degree, nodes, weights = expansions[level]
            parts = spans(
                len(parents) * bool(nodes.size), max(-(-len(parents) // pool.own_threads), SHARED_PARENTS)
            )
            assignments = [(parents[part], ends[part.start : part.stop + 1]) for part in parts]
            rest = members, 2.0**level, degree, weights, charges
            others = [
                pool.executor.submit(summing.ascend, groups, *assigned, *rest) for assigned in assignments[1:]
            ]
            for assigned in assignments[:1]:
                summing.ascend(groups, *assigned, *rest)
            for other in others:
                other.result()
        return charges, groups.ends


class TreeProduct:
    """Σ k(z, x) v(x) at some targets, which may be the sources themselves."""

    def __init__(self, runtime: Runtime, pool: ThreadPool, sources: Sources, targets: Tree) -> None:
        self._runtime, self._pool, self._sources, self._targets = runtime, pool, sources, targets
        n, interactions = targets.points.shape[1], InteractionLists.of(sources.tree, targets, sources.top)
        each = max(
            -(-n // (PIECE_POINTS * pool.threads)), 2 if pool.threads > 1 else 1
        )  # Two even out their costs.
        cuts = targets.cut(min(each * pool.threads, 1 + n // LEAST_POINTS))
        made = list(
            pool.executor.map(lambda cut: interactions.piece(cut[0], cut[1], sources.field.reach), cuts)
        )
        self._pieces, self._numbers = BlockList(piece for piece, _ in made), [numbers for _, numbers in made]
        self._expansion_sets, self._errors = BlockList(), list[float]()
        self._names = unique_name("pieces"), unique_name("expansions")
        runtime.provide(self._names[0], self._pieces)
        runtime.provide(self._names[1], self._expansion_sets)

    def add_to(self, out: Matrix, V: Matrix, error: float, is_low_precision: bool = False) -> None:
        """Add the sums to `out`. `error` is about that of a sum over random unit charges."""
        for columns in spans(V.shape[1], columns_at_once(max(len(V), len(out)))):
            _collect(
                self._sums(V[:, columns], error, np.float32 if is_low_precision else np.float64),
                self._targets.slots,
                out,
                columns.start,
            )

    def _sums(self, V: Matrix, error: float, dtype: Any) -> Matrix:
        with single_threaded_blas():
            if error not in self._errors:
                self._expansion_sets.append(
                    self._sources.expansions(error, int(self._targets.boxes.levels[-1]), self._pool.executor)
                )
                self._errors.append(error)
            number = self._errors.index(error)
            expansions = self._expansion_sets[number]
            charges, ends = self._sources.charges(V, expansions, self._pool)
        shares = []
        for piece, numbers in zip(self._pieces, self._numbers, strict=True):
            own_ends = expansions.groups(*piece[:4]).ends
            shares.append(np.zeros((len(charges), own_ends[-1])))
            gather(charges, ends, numbers, own_ends, shares[-1])
        del charges

        def make_calls(slots: list[Slot]) -> list[Call]:
            needs = [[(self._names[0], index), (self._names[1], number)] for index in range(len(shares))]
            field = self._sources.field
            return [
                Call(slots[index % len(slots)], _finish, (field, *needs[index], share, dtype), needs[index])
                for index, share in enumerate(shares)
            ]

        sums = self._runtime.run("tree", make_calls)
        shares.clear()
        return np.hstack(sums)

    def close(self) -> None:
        self._runtime.forget(*self._names)


def _finish(
    cache: WorkerCache,
    field: Field,
    piece_at: tuple[str, int],
    expansions_at: tuple[str, int],
    charges: Matrix,
    dtype: Any,
) -> Matrix:
    """One piece's sums: far pairs, near pairs, and then down the tree."""
    piece: Piece = cache.fetch(*piece_at)
    expansions: Expansions = cache.fetch(*expansions_at)
    groups, charges = Groups(*map(_plain, expansions.groups(*piece[:4]))), _plain(charges)
    sums = np.zeros(charges.shape)
    for term in field.terms:
        for level, pairs in piece.far:
            cache.check()
            summing.add_far(
                term, expansions[level].nodes, 2.0**level, groups.ends, _plain(pairs), charges, sums
            )
        summing.add_near(term, groups, _plain(piece.near), charges, sums, dtype)
    for level, *box_level in piece.box_levels:
        degree, nodes, weights = expansions[level]
        if nodes.size:
            summing.descend(groups, *map(_plain, box_level), 2.0**level, degree, _plain(weights), sums)
    return sums[:, piece.own].copy()


def _plain(array: Any) -> Any:
    """The array, contiguous and writable. One from the network may be read-only, and numba would compile again."""
    return np.require(array, requirements=["C", "W"])


@compiled
def _scatter(V: Matrix, slots: Indices, charges: Matrix) -> None:
    for column in range(len(charges)):
        for row in range(len(slots)):
            charges[column, slots[row]] += V[row, column]


@compiled
def _collect(sums: Matrix, slots: Indices, out: Matrix, first: int) -> None:
    for column in range(len(sums)):
        for row in range(len(slots)):
            out[row, first + column] += sums[column, slots[row]]
