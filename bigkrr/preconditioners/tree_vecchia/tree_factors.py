"""Tree Vecchia's driver and tasks. A factor's parts are branches, and its top is the whole tree's rotations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bigkrr.arrays import Indices, Matrix, spans
from bigkrr.kernels.geometry import Term
from bigkrr.preconditioners.tree_vecchia import hierarchy, regressions
from bigkrr.preconditioners.tree_vecchia.sizing import SHAPES, branch_rows
from bigkrr.preconditioners.vecchia import ByPart, Stage, VecchiaFactor, VecchiaFactors, frozen, held, hold
from bigkrr.runtime.rounds import Runtime, Slot, unique_name
from bigkrr.runtime.worker_cache import WorkerCache

SUPERNODES_AT_ONCE = 4096


class TreeVecchia(VecchiaFactors):
    """Vecchia's factors for a radial kernel on `points`, which `order` lists along a space-filling curve."""

    is_low_precision = False

    def __init__(self, runtime: Runtime, points: Matrix, terms: Sequence[Term], order: Indices) -> None:
        super().__init__(runtime)
        self._points, self._peak = points, sum(term.factor for term in terms) or 1.0
        # Near is measured as the kernel does, where it falls fastest.
        falls = np.sqrt(sum(term.factor * term.scale * np.square(term.stretch) for term in terms))
        self._stretch = np.maximum(falls / falls.max(), 1e-9) if falls.any() else np.ones(len(falls))
        terms = [
            replace(term, factor=term.factor / self._peak, stretch=tuple(term.stretch / self._stretch))
            for term in terms
        ]
        self.width, supernode_size = SHAPES[points.shape[1]]
        self._shared = SharedPattern(unique_name("neighbours"), terms, self.width)
        stretched = points.take(order, axis=0)
        stretched *= self._stretch
        self._tree = hierarchy.Hierarchy(stretched, order, supernode_size, branch_rows(len(points)))
        self._children, self._n_parts = frozen(self._tree.children), len(self._tree.branches)

    def solve(self, problems: list[tuple[VecchiaFactor, Matrix]]) -> list[Matrix]:
        children, order, branches = self._children, self._tree.order, self._tree.branches
        nodes = {}
        for factor, R in problems:
            values = nodes[factor.name] = np.empty((R.shape[1], len(children) + len(order)))
            for column, row in zip(R.T, values, strict=True):
                column.take(order, out=row[len(children) :], mode="clip")
            rotations, _ = factor.top
            hierarchy.climb(children, rotations, values)
        products = self._apply_parts(
            [factor for factor, _ in problems],
            _apply_branches,
            (self._shared,),
            lambda name, index: nodes[name].take(branches[index].leaves, axis=1),
        )
        solutions = []
        for factor, R in problems:
            sums, (rotations, root_precision) = nodes.pop(factor.name), factor.top
            sums[:, 0] *= root_precision
            sums[:, 1:] = 0
            for index, branch in enumerate(branches):
                hierarchy.add_at(sums, branch.leaves, frozen(products.pop((factor.name, index))))
            hierarchy.descend(children, rotations, sums)
            solutions.append(np.empty(R.shape))
            hierarchy.unsort(sums, order, 1 / factor.alpha, solutions[-1])
        return solutions

    def close(self) -> None:
        self._free({self._shared.name, *self._built})

    def _build(self, factor: VecchiaFactor, stage: Stage | None) -> None:
        order, n_merges = self._tree.order, len(self._children)
        states = np.empty((n_merges + len(order), self._points.shape[1] + 1))
        for axis, stretch in enumerate(self._stretch):
            states[n_merges:, axis] = self._points[order, axis] * stretch
        states[n_merges:, -1] = factor.roots[order] * np.sqrt(self._peak / factor.alpha)
        rotations = hierarchy.merge(self._children, states, hierarchy.mean_errors(self._shared.terms))
        factor.top = frozen(rotations), 1 / (1 + states[0, -1] ** 2)

        def inputs(index: int) -> tuple[Matrix, ...]:
            children, times, supernodes, leaves = self._tree.branches[index]
            return children, times, supernodes, states.take(leaves, axis=0)

        self._build_parts("neighbours", _build_branches, (self._shared, factor.name), inputs, stage)

    def _assign(self, slots: list[Slot]) -> list[list[int]]:
        """The branches of each slot: the largest goes first, to the slot that has least."""
        loads = np.zeros(len(slots))
        assigned: list[list[int]] = [[] for _ in slots]
        sizes = np.array([len(branch.supernodes) for branch in self._tree.branches])
        for index in np.argsort(-sizes, kind="stable").tolist():
            assigned[least := loads.argmin()].append(index)
            loads[least] += sizes[index]
        return assigned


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


def _apply_branches(cache: WorkerCache, shared: SharedPattern, vectors: ByPart) -> ByPart:
    """UᵀU times the leaves' values, for each factor's name and branch that this worker has."""
    products = {}
    for (name, index), leaves in vectors.items():
        cache.check()
        pattern, factor = held(cache, shared.name, index), held(cache, name, index)
        if pattern is None or factor is None:
            continue
        (children, members, (starts,), _), (rotations, values) = pattern, factor
        nodes, sums = (np.zeros((len(leaves), 2 * len(children) + 2)) for _ in range(2))
        nodes[:, len(children) : -1] = leaves
        hierarchy.climb(children, rotations, nodes)
        regressions.multiply(members, starts, values, nodes, sums)
        hierarchy.descend(children, rotations, sums)
        products[name, index] = sums[:, len(children) : -1].copy()
    return products
