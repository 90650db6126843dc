"""Supernodes of nearby rows, their neighbours, and the tasks that build and apply their rows of the factor.

A *supernode* is a set of nearby rows that share one Cholesky factor. Its *members* are its own rows and their nearest
among the earlier supernodes. Tasks work on *batches* of neighbouring supernodes.

With F the Nyström factor on a few landmark rows, and G = S F, the system is G Gᵀ + B, and Vecchia's factor has
UᵀU ≈ B⁻¹. So the inverse is about Uᵀ (I + H Hᵀ)⁻¹ U, where H = U G.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector
from bigkrr.kernels.engine import Engine, finite
from bigkrr.kernels.geometry import bisect
from bigkrr.preconditioners.vecchia import ByPart, frozen, held, hold
from bigkrr.runtime.worker_cache import WorkerCache
from bigkrr.solvers.nogil_lapack import (
    cholesky_in_place,
    multiply_lower_in_place,
    solve_lower_in_place,
    subtract_products,
)

# The nearest supernodes are searched until they hold so many times a supernode's members.
CANDIDATE_MEMBERS = 6
NEAR_SUPERNODE, NEAR_POINT = 2, 8  # Each point measures distances in that to its so-manyth nearest.
GROUPS = 128

FLOAT32_STIFFNESS = 2e3  # Up to this k(x, x) w / alpha, a supernode is factorised in float32.


@dataclass(frozen=True)
class Supernodes:
    """Groups of nearby points. The widest are conditioned first, much as in a maximin ordering of single rows."""

    points: Matrix
    rows: list[Indices]
    centres: Matrix
    ranks: Indices

    @classmethod
    def of(cls, points: Matrix, size: int) -> "Supernodes":
        rows = bisect(points, -(-len(points) // size))
        centres = np.array([points[own].mean(axis=0) for own in rows])
        spreads = np.array([points[own].var(axis=0).sum() for own in rows])
        return cls(points, rows, centres, np.argsort(np.argsort(-spreads, kind="stable")))

    def members(self, supernode: int, most: int) -> Indices:
        """A supernode's neighbours among the earlier rows, and then its own rows.

        Each own row has a say at its own density. The rows nearest to the supernode as a whole would leave its
        outliers without neighbours, and those decide the number of iterations.
        """
        own, centre = self.rows[supernode], self.centres[supernode]
        points, earlier = self.points[own] - centre, np.flatnonzero(self.ranks < self.ranks[supernode])
        count = CANDIDATE_MEMBERS * most // len(own) + NEAR_SUPERNODE
        earlier = earlier[_nearest(points, self.centres[earlier] - centre, count, NEAR_SUPERNODE)]
        candidates = np.concatenate([own[:0], *(self.rows[other] for other in earlier)])
        chosen = _nearest(points, self.points[candidates] - centre, most - len(own), NEAR_POINT)
        return np.concatenate([candidates[chosen], own])


def _nearest(points: Matrix, others: Matrix, count: int, near: int) -> Indices:
    if len(others) <= count:
        return np.arange(len(others))
    # (x, ‖x‖², 1)·(−2z, 1, ‖z‖²) = ‖x − z‖²
    left = np.column_stack([points, np.vecdot(points, points), np.ones(len(points), points.dtype)])
    right = np.column_stack([-2 * others, np.ones(len(others), others.dtype), np.vecdot(others, others)])
    squares = least = right @ left.T
    if len(others) >= 2 * GROUPS:  # A point's nearest few seldom share a group, and sorting them all is slow.
        least = squares[: len(others) // GROUPS * GROUPS].reshape(-1, GROUPS, len(points)).min(axis=0)
    near = min(near, len(others) - 1)
    units = np.partition(least.T, near, axis=1)[:, near]
    left /= np.maximum(units, max(1e-6 * units.max(), 1e-12))[:, None]
    return np.argpartition((left @ right.T).min(axis=0), count)[:count]


class SupernodeBatch(NamedTuple):
    """A run of neighbouring supernodes, with all the rows that they name."""

    rows: Indices
    members: Matrix  # (supernodes, width): places in `rows`, and then zeros.
    counts: Vector  # Of each supernode's members. Its own rows are the last.
    starts: Vector  # Of each supernode among the batch's rows of U.


@dataclass(frozen=True)
class Landmarks:
    """The rows of the Nyström approximation."""

    rows: Block
    inverse: Matrix  # Of their kernel matrix's lower root.


def gather(cache: WorkerCache, source: str, runs: list[range], width: int) -> list[SupernodeBatch]:
    """Find the members of these runs of supernodes."""
    supernodes: Supernodes = cache.fetch(source, 0)
    batches = []
    for run in runs:
        cache.check()
        found = [supernodes.members(supernode, width) for supernode in run]
        rows, places = np.unique(np.concatenate(found), return_inverse=True)
        counts, members = np.array(list(map(len, found))), np.zeros((len(run), width), np.int32)
        members[np.arange(width) < counts[:, None]] = places
        batches.append(
            SupernodeBatch(rows, members, counts, np.cumsum([0, *(len(supernodes.rows[one]) for one in run)]))
        )
    return batches


def build(
    cache: WorkerCache,
    engine: Engine,
    landmarks: Landmarks | None,
    name: str,
    source: str,
    indices: list[int],
) -> Matrix:
    """Make and keep these batches' rows of U and H, for a system divided by its alpha. Returns their HᵀH."""
    products = np.zeros((0 if landmarks is None else len(landmarks.inverse),) * 2)
    for index in indices:
        if (kept := held(cache, name, index)) is None:
            kept = hold(cache, name, index, _factorise(cache, engine, landmarks, *cache.fetch(source, index)))
        H = kept[-1][:, : len(products)].astype(np.float64)
        products += H.T @ H
    return products


def apply(cache: WorkerCache, corrections: dict[str, Matrix], is_final: bool, vectors: ByPart) -> ByPart:
    """Apply `whiten` for each factor's name and batch. It leaves out the batches that this worker lacks."""
    from bigkrr.preconditioners.block_vecchia.whitening import whiten

    results = {}
    for (name, index), R in vectors.items():
        cache.check()
        if (kept := held(cache, name, index)) is not None:
            (members, (starts,), U, H), C = kept, corrections[name]
            results[name, index] = out = np.zeros(R.shape if is_final else C.shape)
            whiten(frozen(members), frozen(starts), frozen(U), frozen(H), frozen(R), frozen(C), out, is_final)
    return results


def _factorise(
    cache: WorkerCache,
    engine: Engine,
    landmarks: Landmarks | None,
    batch: SupernodeBatch,
    X: Block,
    roots: Vector,
) -> list[Matrix]:
    G = np.zeros((X.shape[0], 0))
    if landmarks is not None:
        G = multiply_lower_in_place(landmarks.inverse, finite(engine.tile(X, landmarks.rows)).T).T
        G *= roots[:, None]
    stiffness = roots**2 * np.abs(engine.kernel.diagonal(X))
    G = G.astype(np.float32) if stiffness.max() < FLOAT32_STIFFNESS else G
    U = np.zeros((batch.starts[-1], batch.members.shape[1]), np.float32)
    H = np.zeros((len(U), max(G.shape[1], 1)), np.float32)  # A store takes no empty array.
    for members, count, start, stop in zip(
        batch.members, batch.counts, batch.starts, batch.starts[1:], strict=False
    ):
        cache.check()
        members = members[:count]
        dtype = np.float32 if stiffness[members].max() < FLOAT32_STIFFNESS else np.float64
        own = G[members].astype(dtype, copy=False)
        L = _root(replace(engine, dtype=dtype), X[members], roots[members], own, stiffness[members])
        last = np.eye(count, stop - start, stop - start - count, dtype, order="F")
        U[start:stop, :count] = solve_lower_in_place(L, last, transposed=True).T
        H[start:stop, : G.shape[1]] = U[start:stop, :count].astype(dtype, copy=False) @ own
    return [batch.members, batch.starts[None], U, H]


def _root(engine: Engine, X: Block, roots: Vector, G: Matrix, stiffness: Vector) -> Matrix:
    """The Cholesky factor of S K S − G Gᵀ + I, with a larger diagonal if rounding or an indefinite kernel needs it."""
    roots = roots.astype(engine.dtype)
    for share in (10 * np.finfo(engine.dtype).eps, 1e-10, 1e-4, 1.0):
        B = engine.tile(X, X)
        B *= roots[0] ** 2 if (roots == roots[0]).all() else np.outer(roots, roots)
        B.flat[:: len(B) + 1] += 1 + share * stiffness
        subtract_products(B.T, G.T)
        if cholesky_in_place(B.T) and np.isfinite(B.diagonal()).all():
            return B.T
    return np.diag(np.sqrt(1 + stiffness)).astype(engine.dtype).T
