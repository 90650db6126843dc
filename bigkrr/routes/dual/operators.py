"""The forms of K that the dual route can be given: dense, in tiles, or through a tree."""

import json
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from bigkrr.kernels.geometry import Radial
from bigkrr.kernels.kernel import Clipped, Kernel, Piecewise, Warped, without_maps
from bigkrr.operators.kernel_matrix import KernelMatrix
from bigkrr.operators.tiles.tiled import DenseMatrix, SampledTiles, TiledMatrix
from bigkrr.planning.problem import KeptLayout
from bigkrr.routes.dual.plan import DualPlan
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.session import Session
from bigkrr.rows.blocks import Partition, RowBlocks
from bigkrr.rows.sources import MemoryRows
from bigkrr.runtime.blas import blas_for
from bigkrr.runtime.cells import CellSpace, count_blocks
from bigkrr.runtime.worker_cache import ChunkDirectory
from bigkrr.solvers.direct import Factorisations, solve_directly
from bigkrr.solvers.solution import DualSolution
from bigkrr.solvers.system import RidgeSystem
from bigkrr.storage.folder import Folder
from bigkrr.storage.workdir import LAYOUT

if TYPE_CHECKING:  # It loads the compiler, which small fits never do.
    from bigkrr.operators.tree.tree_matrix import TreeMatrix

WARPED_BYTES = 32_000_000  # With more rows, tiles are so large that warping their rows costs little.


class Workspace(ExitStack):
    """What an operator and a preconditioner share: the rows, their tiles, and a place in the work directory.

    Each part is built on first use, and closed with the workspace.
    """

    def __init__(self, session: Session, data: Prepared, kernel: Kernel, plan: DualPlan) -> None:
        super().__init__()
        self.runtime, self.seed, self.tol = session.runtime, session.seed, session.settings.tol
        self.source = data.source
        self.kernel, self.plan, self.rows, key = kernel, plan, data.rows_for(kernel), data.key(kernel)
        self.place = None if key is None else ChunkDirectory(key, session.workdir)
        is_held = self.rows.in_memory and not self.rows.is_sparse and self.rows.nbytes <= WARPED_BYTES
        warps = Piecewise, Warped, Clipped
        if is_held and plan.gram != "tree" and isinstance(kernel, warps):
            self.kernel, X = without_maps(kernel, self.rows.read(), warps)  # Once, and not for each tile.
            self.rows = MemoryRows(X)

    @cached_property
    def tiles(self) -> TiledMatrix:
        plan, place = self.plan, None
        if self.place is not None:
            _keep_layout(self.place, plan)
            place = self.place / f"gram-{plan.tile_size}-{plan.tile_dtype}"
        blocks = RowBlocks(self.rows, Partition.even(plan.n_samples, plan.tile_size), plan.by_columns)
        engine = replace(plan.engine(self.kernel), dtype=np.dtype(plan.tile_dtype), reach=plan.reach)
        make = partial(SampledTiles, self.seed) if plan.is_sampled else TiledMatrix
        matrix = make(
            self.runtime, blocks, engine, place, plan.stored_tiles, plan.typical_entries, plan.held_tiles
        )
        return self.enter_context(closing(matrix))


class Operator(Protocol):
    """One form of K."""

    @property
    def matrix(self) -> KernelMatrix: ...

    def report(self) -> dict[str, Any]:
        """The fields of the fit's `Report` that describe the operator."""


@dataclass
class TiledOperator:
    """K in tiles on the workers, stored or recomputed."""

    workspace: Workspace

    @property
    def matrix(self) -> TiledMatrix:
        return self.workspace.tiles

    def report(self) -> dict[str, Any]:
        return _tile_report(self.workspace.tiles)


@dataclass
class DenseOperator:
    """All of K in the driver's memory, where a system can be solved directly."""

    workspace: Workspace

    @cached_property
    def matrix(self) -> DenseMatrix:
        return DenseMatrix(self.workspace.tiles)

    @cached_property
    def factorisations(self) -> Factorisations:
        wait = partial(self.workspace.runtime.progress.wait, "finding the eigenvalues")
        return Factorisations(
            self.matrix.values, self.matrix.sizes, self.workspace.kernel.positive_definite, wait
        )

    def solve(self, system: RidgeSystem, tol: float) -> DualSolution:
        """Solve directly. If that fails on tiles of an earlier run, they are computed anew for a second try."""
        matrix, tiles = self.matrix, self.workspace.tiles
        self.workspace.runtime.progress.report("factorising")
        with blas_for(len(self.workspace.rows)):
            solution = solve_directly(system, matrix, self.factorisations, tol)
        if not (self.factorisations.has_failed and tiles.tiles_reused and tiles.invalidate()):
            return solution
        del matrix, self.matrix, self.factorisations
        return self.solve(system, tol)

    def report(self) -> dict[str, Any]:
        return _tile_report(self.workspace.tiles)


@dataclass
class TreeOperator:
    """Products with K by a fast multipole method, for a radial kernel on one to three columns."""

    workspace: Workspace

    @cached_property
    def matrix(self) -> "TreeMatrix":
        from bigkrr.operators.tree.tree_matrix import TreeMatrix

        work = self.workspace
        work.runtime.progress.report("building the tree")
        return work.enter_context(TreeMatrix(self.space, work.tiles, work.tol, work.plan.gain, work.seed))

    @cached_property
    def space(self) -> CellSpace:
        work, n_blocks = self.workspace, count_blocks(len(self.workspace.rows), self.workspace.plan.threads)
        radial = Radial.of(work.kernel, work.rows.shape[1])
        space = CellSpace(work.runtime, work.rows, radial, n_blocks, work.source)
        return work.enter_context(closing(space))

    def report(self) -> dict[str, Any]:
        verified = "all rows" if self.matrix.checks_every_row else "sampled rows"
        return {"gram": "recompute" if self.matrix.is_given_up else "tree", "verified": verified}


OPERATORS: dict[str, Callable[[Workspace], Operator]] = {
    "dense": DenseOperator,
    "tiles": TiledOperator,
    "tree": TreeOperator,
}


def _tile_report(tiles: TiledMatrix) -> dict[str, Any]:
    verified = "all rows" if tiles.checks_every_row else "sampled rows"
    return {"tiles_computed": tiles.tiles_computed, "tiles_reused": tiles.tiles_reused, "verified": verified}


def _keep_layout(place: ChunkDirectory, plan: DualPlan) -> None:
    """Record how the tiles in a work directory are cut and rounded. Later runs follow that, whatever they measure."""
    folder = place.folder
    assert folder is not None
    layout = KeptLayout(int(plan.tile_size), plan.tile_dtype, bool(plan.stored_tiles))
    if layout.stored or read_layout(folder) is None:
        folder.write(LAYOUT, json.dumps(layout._asdict()).encode())


def read_layout(folder: Folder) -> KeptLayout | None:
    with suppress(ValueError, TypeError):
        layout = KeptLayout(**json.loads(folder.read(LAYOUT) or b""))
        if (
            layout.dtype in ("float32", "float64")
            and isinstance(layout.tile_size, int)
            and layout.tile_size > 0
        ):
            return layout
    return None
