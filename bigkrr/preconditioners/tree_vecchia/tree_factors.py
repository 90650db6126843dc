"""Tree Vecchia's driver and tasks. A factor's parts are branches, one for each block of the vectors.

Each block merges its own rows, and sends the others the nodes that their branches see. Later their sums come back.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter, itemgetter

import numpy as np

from bigkrr.arrays import Matrix, Vector, spans
from bigkrr.kernels.geometry import Term
from bigkrr.preconditioners.tree_vecchia import hierarchy, regressions
from bigkrr.preconditioners.tree_vecchia.hierarchy import Branch, Grown
from bigkrr.preconditioners.tree_vecchia.sizing import SHAPES
from bigkrr.preconditioners.vecchia import Stage, VecchiaFactor, VecchiaFactors, held, hold
from bigkrr.runtime.block_vectors import BlockVectors, Here
from bigkrr.runtime.cells import CellSpace
from bigkrr.runtime.rounds import unique_name
from bigkrr.solvers.vectors import Vectors, VectorsLost, despite_losses

SUPERNODES_AT_ONCE = 4096


@dataclass(frozen=True)
class SharedPattern:
    """What all the factors share. The workers keep the neighbours under `name`."""

    name: str
    terms: Sequence[Term]  # Of stretched points, with a peak of 1.
    stretch: Vector  # Near is measured as the kernel does, where it falls fastest.
    width: int


class TreeVecchia(VecchiaFactors):
    """Vecchia's factors for the rows and the radial kernel of a space. A factor's `top` is the root's precision."""

    is_low_precision = False
    space: CellSpace

    def __init__(self, space: CellSpace) -> None:
        super().__init__(space.runtime)
        radial, stretch = space.radial, space.radial.stretch
        self.space, self.width = space, SHAPES[radial.dimensions][0]
        self._peak = sum(term.factor for term in radial.terms) or 1.0
        terms = [
            replace(term, factor=term.factor / self._peak, stretch=tuple(term.stretch / stretch))
            for term in radial.terms
        ]
        self._shared = SharedPattern(unique_name("neighbours"), terms, stretch, self.width)

    def solve(self, problems: list[tuple[VecchiaFactor, Vectors]]) -> list[Vectors]:
        space = self.space
        for factor, _ in problems:
            if not space.holds(factor.top):
                self._queue_build(factor)
        places = [(Here, self._branches, factor.name) for factor, _ in problems]
        taken = [space.exchange(_merge, *place, R) for place, (_, R) in zip(places, problems, strict=True)]
        sums = [
            space.compute(0, _multiply, *place, self._shared.name, R, others, factor.top)
            for place, (factor, R), others in zip(places, problems, taken, strict=True)
        ]
        returned = [space.exchange(itemgetter(1), one) for one in sums]
        return [
            space.compute(R.shape[1], _unmerge, *place, own, others, factor.alpha)
            for place, (factor, R), own, others in zip(places, problems, sums, returned, strict=True)
        ]

    def close(self) -> None:
        self._free({self._shared.name, *self._built})

    @property
    def _branches(self) -> BlockVectors:
        def build() -> BlockVectors:
            self._runtime.forget(self._shared.name, *self._built)  # Parts of blocks that may have moved.
            bounds = space.bounds * self._shared.stretch
            grown = space.compute(0, _grow, Here, space.points, self._shared.stretch, bounds)
            return space.compute(0, Branch.of, grown, space.exchange(attrgetter("pruned"), grown), bounds)

        return (space := self.space).kept(self, build)

    def _build(self, factor: VecchiaFactor, stage: Stage) -> None:
        def build() -> None:
            self._queue_build(factor)
            self.space.run()

        self._runtime.progress.report("preconditioning", stage[0])
        despite_losses(build)

    def _queue_build(self, factor: VecchiaFactor) -> None:
        space, roots = self.space, self.space.scatter(factor.roots[:, None])
        leaves = self._branches, self._shared, space.points, np.sqrt(self._peak / factor.alpha) * roots
        taken = space.exchange(_given_states, *leaves)
        factor.top = space.compute(0, _build_branch, Here, factor.name, taken, *leaves)


def _grow(here: Here, points: Matrix, stretch: Vector, bounds: Matrix) -> Grown:
    return Grown.of(np.multiply(points, stretch, order="C"), here.block, bounds)


def _own_states(branch: Branch, shared: SharedPattern, points: Matrix, strengths: Matrix) -> Matrix:
    """A branch's states, with only those of the block's own leaves filled in."""
    states = np.zeros((2 * len(branch.children) + 1, points.shape[1] + 1))
    for column, values in zip(states.T, [*(points * shared.stretch).T, strengths[:, 0]], strict=True):
        column[branch.own] = values
    return states


def _given_states(branch: Branch, shared: SharedPattern, points: Matrix, strengths: Matrix) -> list[Matrix]:
    states = _own_states(branch, shared, points, strengths)
    hierarchy.merge(branch.children, states, hierarchy.mean_errors(shared.terms))
    return [states.take(nodes, axis=0) for nodes in branch.given]


def _build_branch(
    here: Here,
    name: str,
    taken: list[Matrix],
    branch: Branch,
    shared: SharedPattern,
    points: Matrix,
    strengths: Matrix,
) -> float:
    """Make this block's branch of one factor, and keep it under its name. Returns its share of the root's precision."""
    cache, states = here.cache, _own_states(branch, shared, points, strengths)
    for nodes, others in zip(branch.taken, taken, strict=True):
        states[nodes] = others
    rotations = hierarchy.merge(branch.children, states, hierarchy.mean_errors(shared.terms))
    if (pattern := held(cache, shared.name, here.block)) is None:
        members, starts, details = regressions.search(*branch[:3], states, shared.width)
        pattern = hold(cache, shared.name, here.block, [members, starts[None], details.copy()])
    members, (starts,), details = pattern
    values, terms = (
        np.empty((len(details), shared.width), np.float32),
        regressions.term_table(shared.terms),
    )
    for few in spans(len(members), SUPERNODES_AT_ONCE):
        cache.check()
        regressions.regress(members[few], starts[few.start :], details, states, rotations, terms, values)
    hold(cache, name, here.block, [rotations, values])
    return 0.0 if here.block else 1 / (1 + states[0, -1] ** 2)


def _arrays(here: Here, name: str) -> list[Matrix]:
    if (arrays := held(here.cache, name, here.block)) is None:
        raise VectorsLost
    return arrays


def _at_own_leaves(branch: Branch, R: Matrix) -> Matrix:
    """A row for each column of R, with zero at the branch's other nodes and at the spare one."""
    placed = np.zeros((R.shape[1], 2 * len(branch.children) + 2))
    for row, own in zip(placed, R.T, strict=True):
        row[branch.own] = own
    return placed


def _merge(here: Here, branch: Branch, name: str, R: Matrix) -> list[Matrix]:
    """The values at the nodes that each other branch sees."""
    merged = _at_own_leaves(branch, R)
    hierarchy.climb(branch.children, _arrays(here, name)[0], merged)
    return [merged.take(nodes, axis=1) for nodes in branch.given]


def _multiply(
    here: Here,
    branch: Branch,
    name: str,
    pattern_name: str,
    R: Matrix,
    taken: list[Matrix],
    root_precision: float,
) -> tuple[Matrix, list[Matrix]]:
    """UᵀU R for the branch's rows of U: at the block's own rows, and at each other block's leaves."""
    (members, (starts,), _), (rotations, values) = _arrays(here, pattern_name), _arrays(here, name)
    merged = _at_own_leaves(branch, R)
    for nodes, others in zip(branch.taken, taken, strict=True):
        merged[:, nodes] = others
    hierarchy.climb(branch.children, rotations, merged)
    sums = np.zeros(merged.shape)
    sums[:, 0] = root_precision * merged[:, 0]
    regressions.multiply(members, starts, values, merged, sums)
    hierarchy.descend(branch.children, rotations, sums)
    return sums.take(branch.own, axis=1), [sums[:, nodes].copy() for nodes in branch.taken]


def _unmerge(
    here: Here,
    branch: Branch,
    name: str,
    own: tuple[Matrix, list[Matrix]],
    returned: list[Matrix],
    alpha: float,
) -> Matrix:
    """The block's rows of the result: its own branch's sums, and what the others return to its nodes."""
    sums = np.zeros((len(own[0]), 2 * len(branch.children) + 2))
    for nodes, others in zip(branch.given, returned, strict=True):
        sums[:, nodes] += others
    hierarchy.descend(branch.children, _arrays(here, name)[0], sums)
    result = sums.take(branch.own, axis=1)
    result += own[0]
    result /= alpha
    return np.ascontiguousarray(result.T)
