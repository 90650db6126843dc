"""Tree Vecchia's driver and tasks. A factor's parts are branches, one for each block of the vectors.

Each block merges its own rows. The driver adds up the nodes that other branches see, and later what comes back.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from bigkrr.arrays import Matrix, release_freed_memory, spans
from bigkrr.kernels.geometry import Term
from bigkrr.preconditioners.tree_vecchia import hierarchy, regressions
from bigkrr.preconditioners.tree_vecchia.hierarchy import BranchNodes, Hierarchy
from bigkrr.preconditioners.tree_vecchia.sizing import SHAPES
from bigkrr.preconditioners.vecchia import Stage, VecchiaFactor, VecchiaFactors, frozen, held, hold
from bigkrr.runtime.block_vectors import BlockSpace, Fetched, Here
from bigkrr.runtime.rounds import Slot, unique_name
from bigkrr.runtime.worker_cache import BlockList, WorkerCache
from bigkrr.solvers.vectors import Vectors, VectorsLost

SUPERNODES_AT_ONCE = 4096


class _Top(NamedTuple):
    """What the driver keeps of a factor."""

    epoch: (
        str  # That of the space in which it was built. The workers may have lost an earlier one's branches.
    )
    root_precision: float


class TreeVecchia(VecchiaFactors):
    """Vecchia's factors for a radial kernel on `points`. The blocks of `space` are those of the hierarchy."""

    is_low_precision = False
    space: BlockSpace

    def __init__(self, space: BlockSpace, tree: Hierarchy, points: Matrix, terms: Sequence[Term]) -> None:
        super().__init__(space.runtime)
        self.space, self._tree, self._n_parts = space, tree, len(tree.branches)
        self._points, self._peak = points, sum(term.factor for term in terms) or 1.0
        terms = [
            replace(term, factor=term.factor / self._peak, stretch=tuple(term.stretch / tree.stretch))
            for term in terms
        ]
        self.width = SHAPES[points.shape[1]][0]
        self._shared = SharedPattern(unique_name("neighbours"), terms, self.width)
        self._nodes = Fetched(unique_name("nodes"))
        self._runtime.provide(self._nodes.name, BlockList(tree.nodes))

    def solve(self, problems: list[tuple[VecchiaFactor, Vectors]]) -> list[Vectors]:
        space, borders = self.space, self._tree.borders
        for factor, _ in problems:
            if factor.top.epoch != space.epoch:
                self._build(factor, None)
        places = [(Here, self._shared.name, factor.name, self._nodes) for factor, _ in problems]
        given = [space.collect(_merge, *place, R) for place, (_, R) in zip(places, problems, strict=True)]
        sums = [
            space.compute(0, _multiply, *place, R, taken, factor.top.root_precision)
            for place, (factor, R), taken in zip(
                places, problems, [*map(borders.exchange, given)], strict=True
            )
        ]
        returned = map(borders.transposed.exchange, [space.collect(itemgetter(1), one) for one in sums])
        return [
            space.compute(R.shape[1], _unmerge, *place, own, others, factor.alpha)
            for place, (factor, R), own, others in zip(places, problems, sums, returned, strict=True)
        ]

    def close(self) -> None:
        self._free({self._shared.name, self._nodes.name, *self._built})

    def _build(self, factor: VecchiaFactor, stage: Stage | None) -> None:
        tree, n_merges, epoch = self._tree, len(self._tree.children), self.space.epoch
        release_freed_memory()  # What building the trees took, which neither other threads nor large arrays reuse.
        states = np.empty((n_merges + len(tree.order), self._points.shape[1] + 1))
        for span in tree.blocks:
            rows, leaves = tree.order[span], states[n_merges:][span]
            leaves[:, :-1] = self._points.take(rows, axis=0) * tree.stretch
            leaves[:, -1] = factor.roots[rows] * np.sqrt(self._peak / factor.alpha)
        hierarchy.merge(frozen(tree.children), states, hierarchy.mean_errors(self._shared.terms))
        factor.top = _Top(epoch, 1 / (1 + states[0, -1] ** 2))

        def inputs(index: int) -> tuple[Matrix, ...]:
            children, times, supernodes, leaves = tree.branches[index]
            return children, times, supernodes, states.take(leaves, axis=0)

        self._build_parts("neighbours", _build_branches, (self._shared, factor.name), inputs, stage)

    def _assign(self, slots: list[Slot]) -> list[range]:
        return self.space.assign(slots)


@dataclass(frozen=True)
class SharedPattern:
    """What all the factors share. The workers keep the neighbours under `name`."""

    name: str
    terms: Sequence[Term]
    width: int


def _build_branches(
    cache: WorkerCache, shared: SharedPattern, name: str, source: str, indices: list[int]
) -> int:
    """Make these branches of one system's factor, and keep them under its name. Returns their number."""
    errors, terms = hierarchy.mean_errors(shared.terms), regressions.term_table(shared.terms)
    for index in indices:
        cache.check()
        if held(cache, name, index) is not None:
            continue
        children, times, supernodes, leaves = cache.fetch(source, index)
        children = frozen(children)
        states = np.concatenate([np.empty((len(children), leaves.shape[1])), leaves])
        rotations = hierarchy.merge(children, states, errors)
        if (pattern := held(cache, shared.name, index)) is None:
            members, starts, details = regressions.search(
                children, frozen(times), frozen(supernodes), states, shared.width
            )
            pattern = hold(cache, shared.name, index, [children, members, starts[None], details.copy()])
        _, members, (starts,), details = pattern
        values = np.empty((len(details), shared.width), np.float32)
        for few in spans(len(members), SUPERNODES_AT_ONCE):
            cache.check()
            regressions.regress(members[few], starts[few.start :], details, states, rotations, terms, values)
        hold(cache, name, index, [rotations, values])
    return len(indices)


def _branch(here: Here, pattern_name: str, name: str) -> list[Matrix]:
    """The children, members and starts of this block's branch, and one factor's rotations and values for it."""
    pattern, factor = (held(here.cache, one, here.block) for one in (pattern_name, name))
    if pattern is None or factor is None:
        raise VectorsLost
    children, members, (starts,), _ = pattern
    return [children, members, starts, *factor]


def _at_nodes(children: Matrix, nodes: Matrix, values: Matrix) -> Matrix:
    """Values at some nodes of a branch, and zero at the others and at the spare one."""
    placed = np.zeros((len(values), 2 * len(children) + 2))
    for row, own in zip(placed, values, strict=True):
        row[nodes] = own
    return placed


def _merge(here: Here, pattern_name: str, name: str, nodes: BranchNodes, R: Matrix) -> Matrix:
    """What the block's own rows give to the nodes that other branches see."""
    children, _, _, rotations, _ = _branch(here, pattern_name, name)
    merged = _at_nodes(children, nodes.own, R.T)
    hierarchy.climb(children, rotations, merged)
    return merged.take(nodes.given, axis=1)


def _multiply(
    here: Here,
    pattern_name: str,
    name: str,
    nodes: BranchNodes,
    R: Matrix,
    taken: Matrix,
    root_precision: float,
) -> tuple[Matrix, Matrix]:
    """UᵀU R for the branch's rows of U: at the block's own rows, and at the other leaves."""
    children, members, starts, rotations, values = _branch(here, pattern_name, name)
    merged = _at_nodes(children, nodes.own, R.T)
    merged[:, nodes.taken] = taken
    hierarchy.climb(children, rotations, merged)
    sums = np.zeros(merged.shape)
    if not here.block:
        sums[:, 0] = root_precision * merged[:, 0]
    regressions.multiply(members, starts, values, merged, sums)
    hierarchy.descend(children, rotations, sums)
    return sums.take(nodes.own, axis=1), sums.take(nodes.taken, axis=1)


def _unmerge(
    here: Here,
    pattern_name: str,
    name: str,
    nodes: BranchNodes,
    own: tuple[Matrix, Matrix],
    returned: Matrix,
    alpha: float,
) -> Matrix:
    """The block's rows of the result: its own branch's sums, and what the others return to its nodes."""
    children, _, _, rotations, _ = _branch(here, pattern_name, name)
    sums = _at_nodes(children, nodes.given, returned)
    hierarchy.descend(children, rotations, sums)
    result = sums.take(nodes.own, axis=1)
    result += own[0]
    result /= alpha
    return np.ascontiguousarray(result.T)
