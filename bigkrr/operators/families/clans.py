"""What a worker does with its clans. A clan is a run of neighbouring families, with all the rows that they name.

With F the Nyström factor on a few anchor rows, and G = S F, the system is G Gᵀ + B, and Vecchia's factor has
UᵀU ≈ B⁻¹. So the inverse is about Uᵀ (I + H Hᵀ)⁻¹ U, where H = U G.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bigkrr.arrays import Block, Indices, Matrix, Vector
from bigkrr.kernels.engine import Engine, finite
from bigkrr.operators.families.grouping import Families
from bigkrr.operators.holding import frozen, held, hold
from bigkrr.runtime.site import Site
from bigkrr.solvers.nogil_lapack import (
    cholesky_in_place,
    multiply_lower_in_place,
    solve_lower_in_place,
    subtract_products,
)

ROUGH_STIFFNESS = 2e3  # Up to this k(x, x) w / alpha, a family is factorised in float32.


class Clan(NamedTuple):
    rows: Indices
    members: Matrix  # (families, width): places in `rows`, and then zeros.
    counts: Vector  # Of each family's members. Its own rows are the last.
    starts: Vector  # Of each family among the clan's rows of U.


@dataclass(frozen=True)
class Anchors:
    rows: Block
    inverse: Matrix  # Of their kernel matrix's lower root.


def gather(site: Site, supply: str, runs: list[range], width: int) -> list[Clan]:
    families: Families = site.fetch(supply, 0)
    clans = []
    for run in runs:
        site.check()
        found = [families.members(family, width) for family in run]
        rows, places = np.unique(np.concatenate(found), return_inverse=True)
        counts, members = np.array(list(map(len, found))), np.zeros((len(run), width), np.int32)
        members[np.arange(width) < counts[:, None]] = places
        clans.append(Clan(rows, members, counts, np.cumsum([0, *(len(families.rows[one]) for one in run)])))
    return clans


def build(
    site: Site, engine: Engine, anchors: Anchors | None, name: str, supply: str, indices: list[int]
) -> Matrix:
    """Make and keep these clans' rows of U and H, for a system divided by its alpha. Returns their HᵀH."""
    products = np.zeros((0 if anchors is None else len(anchors.inverse),) * 2)
    for index in indices:
        if (kept := held(site, name, index)) is None:
            kept = hold(site, name, index, _factorise(site, engine, anchors, *site.fetch(supply, index)))
        H = kept[-1][:, : len(products)].astype(np.float64)
        products += H.T @ H
    return products


def apply(
    site: Site, vectors: dict[tuple[str, int], Matrix], corrections: dict[str, Matrix], is_final: bool
) -> dict[tuple[str, int], Matrix]:
    """For each system's name and clan, as `whiten` says. It leaves out what this site lacks."""
    from bigkrr.operators.families.whitening import whiten

    results = {}
    for (name, index), R in vectors.items():
        site.check()
        if (kept := held(site, name, index)) is not None:
            (members, (starts,), U, H), C = kept, corrections[name]
            results[name, index] = out = np.zeros(R.shape if is_final else C.shape)
            whiten(frozen(members), frozen(starts), frozen(U), frozen(H), frozen(R), frozen(C), out, is_final)
    return results


def _factorise(
    site: Site, engine: Engine, anchors: Anchors | None, clan: Clan, X: Block, roots: Vector
) -> list[Matrix]:
    G = np.zeros((X.shape[0], 0))
    if anchors is not None:
        G = multiply_lower_in_place(anchors.inverse, finite(engine.tile(X, anchors.rows)).T).T
        G *= roots[:, None]
    stiffness = roots**2 * np.abs(engine.kernel.diagonal(X))
    G = G.astype(np.float32) if stiffness.max() < ROUGH_STIFFNESS else G
    U = np.zeros((clan.starts[-1], clan.members.shape[1]), np.float32)
    H = np.zeros((len(U), max(G.shape[1], 1)), np.float32)  # A store takes no empty array.
    for members, count, start, stop in zip(
        clan.members, clan.counts, clan.starts, clan.starts[1:], strict=False
    ):
        site.check()
        members = members[:count]
        dtype = np.float32 if stiffness[members].max() < ROUGH_STIFFNESS else np.float64
        own = G[members].astype(dtype, copy=False)
        L = _root(replace(engine, dtype=dtype), X[members], roots[members], own, stiffness[members])
        last = np.eye(count, stop - start, stop - start - count, dtype, order="F")
        U[start:stop, :count] = solve_lower_in_place(L, last, transposed=True).T
        H[start:stop, : G.shape[1]] = U[start:stop, :count].astype(dtype, copy=False) @ own
    return [clan.members, clan.starts[None], U, H]


def _root(engine: Engine, X: Block, roots: Vector, G: Matrix, stiffness: Vector) -> Matrix:
    """Of S K S − G Gᵀ + I, with a larger diagonal if rounding, or a kernel that is not definite, calls for it."""
    roots = roots.astype(engine.dtype)
    for share in (10 * np.finfo(engine.dtype).eps, 1e-10, 1e-4, 1.0):
        B = engine.tile(X, X)
        B *= roots[0] ** 2 if (roots == roots[0]).all() else np.outer(roots, roots)
        B.flat[:: len(B) + 1] += 1 + share * stiffness
        subtract_products(B.T, G.T)
        if cholesky_in_place(B.T) and np.isfinite(B.diagonal()).all():
            return B.T
    return np.diag(np.sqrt(1 + stiffness)).astype(engine.dtype).T
