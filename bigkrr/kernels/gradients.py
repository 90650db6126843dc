"""The gradient in z of Σⱼ W[i, j] k(zᵢ, xⱼ). At a kink, such as a training row under `Abel`, that row adds nothing."""

import numpy as np

from bigkrr.arrays import Matrix, ratio
from bigkrr.errors import InputError
from bigkrr.kernels import metrics
from bigkrr.kernels.builtin import Builtin
from bigkrr.kernels.engine import engine_for
from bigkrr.kernels.formula import Formula, Metric
from bigkrr.kernels.kernel import Kernel, Mapped, Precomputed, Product, Scaled, Sum
from bigkrr.kernels.registry import is_builtin

WIDEST_CENTRED = 1e4  # In the kernel's lengths. Rows that span more share no centre that keeps their digits.


def gradient(kernel: Kernel, Z: Matrix, X: Matrix, W: Matrix) -> Matrix:
    """The gradient (targets, len(Z), columns) of the weighted sums. W is (targets, len(Z) or 1, len(X))."""
    if not is_builtin(kernel) or isinstance(kernel, Precomputed):
        raise InputError("A gradient needs a kernel that is made of those in bigkrr.kernels.")
    if isinstance(kernel, Sum):
        return gradient(kernel.left, Z, X, W) + gradient(kernel.right, Z, X, W)
    if isinstance(kernel, Product):
        left, right = (W * engine_for(part).tile(Z, X) for part in kernel.parts)
        return gradient(kernel.left, Z, X, right) + gradient(kernel.right, Z, X, left)
    if isinstance(kernel, Scaled):
        return kernel.factor * gradient(kernel.kernel, Z, X, W)
    if isinstance(kernel, Mapped):
        return kernel.pull(Z, gradient(kernel.kernel, kernel.map(Z), kernel.map(X), W))
    assert isinstance(kernel, Builtin)
    formula = kernel.formula
    U, V = (metrics.transformed(formula, rows) for rows in (Z, X))
    values = metrics.measure(formula, Z, X)
    G = _of_metric(formula, U, V, values, W * formula.slope(values))
    return _through_transform(formula, Z, U, G)


def _of_metric(formula: Formula, U: Matrix, V: Matrix, values: Matrix, H: Matrix) -> Matrix:
    metric = formula.metric
    if metric == Metric.DOT:
        return H @ V
    if metric == Metric.SQUARED and metrics.spread(formula, U) <= WIDEST_CENTRED:
        centre = U.mean(axis=0)
        return 2 * (H.sum(axis=2)[..., None] * (U - centre) - H @ (V - centre))
    if metric == Metric.TANIMOTO:
        H = H * ratio(1 + values, np.add.outer(*(np.square(rows).sum(axis=1) for rows in (U, V))))
        return (H * (1 + values)) @ V - 2 * (H * values).sum(axis=2)[..., None] * U

    def term(z: Matrix, x: Matrix) -> Matrix:
        if metric == Metric.SQUARED:
            return 2 * (z - x)
        return np.sign(z - x) if metric == Metric.ABSOLUTE else ratio((z - x) * (z + 3 * x), (z + x) ** 2)

    return np.stack([(H * term(z[:, None], x)).sum(axis=2) for z, x in zip(U.T, V.T, strict=True)], axis=2)


def _through_transform(formula: Formula, Z: Matrix, U: Matrix, G: Matrix) -> Matrix:
    if formula.unit_rows:
        return (G - U * (G * U).sum(axis=2, keepdims=True)) / metrics.lengths(formula, Z)[:, None]
    if formula.period is not None:
        G = (G[..., ::2] * U[:, 1::2] - G[..., 1::2] * U[:, ::2]) * (2 * np.pi / formula.period)
    elif formula.column_scale is not None:
        G = G * formula.column_scale ** (2 if formula.metric == Metric.SQUARED else 1)
    return G
