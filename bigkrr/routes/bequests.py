"""What a dual fit leaves in this process for a warm start on its rows and some more. It only ever saves time."""

from dataclasses import dataclass, replace
from operator import methodcaller
from typing import Protocol

import numpy as np

from bigkrr.arrays import Matrix, Vector, column_norms, spans
from bigkrr.kernels.kernel import Kernel
from bigkrr.kernels.registry import is_builtin
from bigkrr.model.function import DualRecord, Model
from bigkrr.planning.problem import Built, Demand
from bigkrr.routes.session import Session
from bigkrr.routes.warm_starts import checksum
from bigkrr.rows.sources import Rows
from bigkrr.runtime.shelf import IN_CASE, ON_REQUEST, SHELVES

MOST_GROWTH = 1.05  # Past this, adding the rows to a factor costs about as much as a new one.
SAME = 1e-13  # Coefficients that differ by rounding alone.


class FactorBequest(Protocol):
    """A preconditioner for the first rows."""

    @property
    def nbytes(self) -> int: ...

    def suits(self, n_rows: int, alphas: Vector) -> bool: ...


@dataclass(frozen=True)
class Bequest:
    kernel: Kernel
    block_rows: int
    checksum: int  # Of the rows, in such blocks.
    coefficients: Matrix
    products: Matrix  # K times those.
    factor: FactorBequest | None
    built: Built | None  # The factor, as the planner sees it.
    n_iter: int  # Of the fit that built it.

    @classmethod
    def of(
        cls,
        model: Model,
        X: Rows,
        products: Matrix,
        factor: FactorBequest | None,
        built: Built | None,
        n_iter: int,
    ) -> "Bequest":
        assert model.record.dual_coef is not None
        total = _checksum(X, len(X), X.block_rows())
        return cls(
            model.kernel, X.block_rows(), total, model.record.dual_coef, products, factor, built, n_iter
        )

    @property
    def n_rows(self) -> int:
        return len(self.products)

    @property
    def nbytes(self) -> int:
        return self.products.nbytes + (0 if self.factor is None else self.factor.nbytes)

    def without_factor(self) -> "Bequest":
        return replace(self, factor=None, built=None)

    def is_from(self, model: Model) -> bool:
        """Or from a copy of it."""
        return np.array_equal(self.coefficients, model.record.dual_coef) and self.kernel == model.kernel  # type: ignore[arg-type]

    def comes_first_in(self, X: Rows) -> bool:
        return self.checksum == _checksum(X, self.n_rows, self.block_rows)

    def is_product_of(self, C: Matrix) -> bool:
        """Whether these are its coefficients, and then zeros."""
        if C.shape[1] != self.coefficients.shape[1]:
            return False
        gap = column_norms(np.vstack([C[: self.n_rows] - self.coefficients, C[self.n_rows :]]))
        return bool((gap <= SAME * column_norms(C)).all())


class Succession:
    """One fit's place between an earlier fit and a later one."""

    def __init__(self, session: Session, kernel: Kernel, is_repeated: bool) -> None:
        """A fit `is_repeated` if later ones are known to start from it."""
        settings = session.settings
        # Workers' memory is theirs again after a fit, a limit covers the next fit too, and a work directory must
        # hold all that a solve needs to resume.
        is_barred = any(
            one is not None for one in (session.client, settings.budget.memory_limit, settings.workdir)
        )
        is_barred |= not is_builtin(kernel)  # Another may change, and still be equal to itself.
        self._kernel = kernel
        self._shelf = None if is_barred else ON_REQUEST if is_repeated else IN_CASE
        self._passes_factor = settings.rank is None
        self._invests = is_repeated and self._passes_factor
        self.inherited: Bequest | None = None

    @property
    def is_possible(self) -> bool:
        return self._shelf is not None

    def follow(self, start: Model, n_rows: int, alphas: Vector) -> None:
        """Inherit as much as is still there, and may serve so many rows and these penalties."""
        n_earlier = start.report.n_samples
        is_near = isinstance(start.record, DualRecord) and n_earlier <= n_rows <= MOST_GROWTH * n_earlier
        if not (self.is_possible and is_near and is_builtin(start.kernel) and start.kernel == self._kernel):
            self._invests = False  # The next fit is likely to differ as much.
            return
        self._invests &= np.array_equal(start.alphas, alphas)
        found: Bequest | None = next(
            filter(None, (shelf.find(methodcaller("is_from", start)) for shelf in SHELVES)), None
        )
        if found is not None:
            is_useful = (
                self._passes_factor and found.factor is not None and found.factor.suits(n_rows, alphas)
            )
            self.inherited = found if is_useful else found.without_factor()

    def demand(self, alphas: Vector) -> Demand:
        built = None if self.inherited is None else self.inherited.built
        room = self._shelf.room if self._shelf is not None and self._invests else 0
        return Demand(alphas, built=built, lasting_bytes=room)

    def leave(self, model: Model, bequest: Bequest | None) -> None:
        if self._shelf is not None and bequest is not None:
            if not (self._passes_factor and bequest.nbytes <= self._shelf.room):
                bequest = bequest.without_factor()
            self._shelf.put(model.record, bequest, bequest.nbytes)


def _checksum(X: Rows, n_rows: int, block_rows: int) -> int:
    return checksum(map(X.read, spans(n_rows, block_rows)))
