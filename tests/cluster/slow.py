"""A kernel that holds a fit back, so that a test need not race it."""

import time

import numpy as np
from scipy.spatial.distance import cdist

from bigkrr.kernels import Kernel


class SlowRBF(Kernel):
    """exp(−0.8 ‖x − z‖²), with a pause for each block."""

    key = "slow rbf"

    def __init__(self, seconds):
        self.seconds = seconds

    def __call__(self, X, Z):
        time.sleep(self.seconds)
        return np.exp(-0.8 * cdist(X, Z, "sqeuclidean"))
