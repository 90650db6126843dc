"""Whether a primal fit will need its QR pass, as far as a sample shows. It only informs the forecast."""

import operator
from functools import reduce

import numpy as np

from bigkrr.arrays import Block
from bigkrr.kernels.features import feature_map
from bigkrr.kernels.kernel import Kernel
from bigkrr.planning.problem import Problem
from bigkrr.routes.primal import Design
from bigkrr.rows.conversion import as_rows
from bigkrr.solvers.least_squares import NormalEquations

ROWS_A_FEATURE = 1.25  # With fewer, the sample is ill-conditioned where all the rows are not.


def may_need_qr(problem: Problem, kernel: Kernel, sample: Block, fit_intercept: bool) -> bool:
    features, count = feature_map(kernel, problem.n_features), sample.shape[0]
    if features is None or count < ROWS_A_FEATURE * features.width:
        return False
    Y = np.zeros((count, 1))
    design = Design.of(as_rows(sample), as_rows(Y), features, fit_intercept)
    parts = (NormalEquations.of(A, design.size) for A in design.matrices(sample, Y, None, NormalEquations))
    alpha = problem.alpha * count / (problem.n_samples * problem.mean_weight)
    return reduce(operator.add, parts).solve(np.array([alpha]), fit_intercept) is None
