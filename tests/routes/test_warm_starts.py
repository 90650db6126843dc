"""A dual fit that starts from an earlier model still gives the exact answer."""

import pickle
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from bigkrr import KernelRidge
from bigkrr.kernels import Kernel
from bigkrr.operators.tiles.tiled import TiledMatrix
from tests import oracle

X, Y, Z = oracle.sample(1500, 4, targets=2)
y, OLD = Y[:, 0], 1470
KERNEL = {"kernel": "matern", "gamma": 1.5}
K = oracle.gram(X, X, **KERNEL)
KINDS = ["low_rank", "vecchia", "combined"]


def ridge(kind, alpha=0.05, **options):
    usual = {"solver": "cg", "gram": "recompute", "precision": "mixed", "tile_size": 128}
    return KernelRidge(alpha, preconditioner=kind, **KERNEL | usual | options)


def test_a_kernel_that_cannot_be_compared_starts_too():
    @dataclass(frozen=True)
    class Stretched(Kernel):
        scales: np.ndarray

        def __call__(self, A, B):
            return oracle.gram(A * self.scales, B * self.scales, **KERNEL)

    earlier = KernelRidge(0.05, kernel=Stretched(np.ones(4))).fit(X[:295], y[:295])
    model = KernelRidge(0.05, kernel=Stretched(np.ones(4))).fit(X[:300], y[:300], start=earlier)
    assert oracle.residual(K[:300, :300], y[:300], 0.05, model.dual_coef_) <= 1e-6


CHANGES = {
    "a cell": lambda fit: fit["X"].__setitem__((700, 2), 9),
    "a target": lambda fit: fit["y"].__setitem__(700, 9),
    "a weight": lambda fit: fit["sample_weight"].__setitem__(700, 0),
    "a new row's weight": lambda fit: fit["sample_weight"].__setitem__(-1, 1000),
    "alpha": lambda fit: fit["options"].update(alpha=0.01),
    "gamma": lambda fit: fit["options"].update(gamma=0.7),
    "the intercept": lambda fit: fit["options"].update(fit_intercept=True),
    "the tiles": lambda fit: fit["options"].update(tile_size=200),
    "the precision": lambda fit: fit["options"].update(precision="float64"),
}


@settings(max_examples=25)
@given(st.sampled_from(KINDS), st.sampled_from(KINDS), st.sets(st.sampled_from(list(CHANGES)), max_size=2))
@pytest.mark.slow
def test_whatever_has_changed_the_answer_is_exact(earlier_kind, kind, changes):
    fit = {"X": X.copy(), "y": y.copy(), "sample_weight": np.ones(len(X)), "options": {}}
    fit["start"] = ridge(earlier_kind).fit(X[:OLD], y[:OLD])
    for change in changes:
        CHANGES[change](fit)
    model = ridge(kind, **fit.pop("options")).fit(**fit)
    own, cross = (oracle.gram(rows, fit["X"], "matern", gamma=model.gamma) for rows in (fit["X"], Z))
    c, b = oracle.solve(own, fit["y"], model.alpha, fit["sample_weight"], model.fit_intercept)
    assert_allclose(model.predict(Z), cross @ c + b, atol=3e-5)


def test_the_first_residual_takes_a_float32_sweep(where, monkeypatch):
    noisy = y + np.random.default_rng(1).normal(size=len(y))
    stored = pickle.dumps(ridge("combined").fit(X[:OLD], noisy[:OLD]))
    assert len(stored) < 3 * X.nbytes
    work, matmul = Counter(), TiledMatrix.matmul

    def counted(matrix, V, accuracy="verified"):
        work[accuracy] += 1
        return matmul(matrix, V, accuracy)

    monkeypatch.setattr(TiledMatrix, "matmul", counted)
    model = ridge("combined", client=where).fit(X, noisy, start=pickle.loads(stored))
    assert (work["verified"], work["low"]) == (2, model.n_iter_ + 1)
    assert oracle.residual(K, noisy, 0.05, model.dual_coef_) <= 1e-6
