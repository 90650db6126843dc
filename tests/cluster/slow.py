"""A kernel that holds a fit back, so that a test need not race it."""

import os
import time

import numpy as np
from scipy.spatial.distance import cdist

from bigkrr.kernels import Kernel

_calls = []


class SlowRBF(Kernel):
    """exp(−0.8 ‖x − z‖²), with a pause for each block: everywhere, or `only_on` the process with this id."""

    key = "slow rbf"

    def __init__(self, seconds, only_on=None):
        self.seconds, self.only_on = seconds, only_on

    def __call__(self, X, Z):
        _calls.append(1)
        if self.only_on in (None, os.getpid()):
            time.sleep(self.seconds)
        return np.exp(-0.8 * cdist(X, Z, "sqeuclidean"))

    @staticmethod
    def calls():
        """How many blocks this process has evaluated."""
        return len(_calls)
