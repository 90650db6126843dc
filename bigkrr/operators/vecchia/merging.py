"""The orthogonal change of basis under the factor: rows merge in pairs, up a binary tree.

With m merges, nodes 0 to m − 1 are the merges, each before its children, and the leaves follow. A node stands for
strength · f(position) + unit noise. A merge rotates its two children into a parent and a detail. Where noise
dominates, the parent is their weighted mean, and so has less of it. Elsewhere it is just one of the two.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bigkrr.arrays import Matrix, Vector
from bigkrr.kernels.compiled.compiling import compiled
from bigkrr.kernels.geometry import Term

Nodes = NDArray[np.int32]

MEAN_ERROR = 0.1  # The variance, in units of the noise, that placing a mean at its centroid may get wrong.
STRONGER = 2.0  # A child this much stronger is kept, though the other is more central.
OCTAVES = 300  # Of squared distance, on either side of 1.


def mean_errors(terms: Sequence[Term]) -> Vector:
    """By octave of ‖a − b‖², the variance of the mean of f(a) and f(b), less f half way."""
    squares = 2.0 ** np.arange(-OCTAVES, OCTAVES + 1)
    at_zero, half_way, across = (
        sum(term.of_squares(squares * share * max(term.stretch) ** 2) for term in terms)
        for share in (0, 0.25, 1)
    )
    return np.maximum(1.5 * at_zero + 0.5 * across - 2 * half_way, 0) / MEAN_ERROR


@compiled
def merge(children: Nodes, states: Matrix, errors: Vector) -> Matrix:
    """Fill in the merges' states, which are a position and then a strength. Return each one's cosine and sine."""
    rotations = np.empty((len(children), 2), np.float32)
    last = states.shape[1] - 1
    for node in range(len(children) - 1, -1, -1):
        left, right = children[node, 0], children[node, 1]
        first, second = states[left, last], states[right, last]
        square = 2.0**-OCTAVES
        for axis in range(last):
            square += (states[left, axis] - states[right, axis]) ** 2
        total = first * first + second * second
        error = errors[min(math.frexp(square)[1], OCTAVES) + OCTAVES]
        if total > 0 and error * 4 * (first * second) ** 2 <= total:
            strength = math.sqrt(total)
            cosine, sine = first / strength, second / strength
        elif second > STRONGER * first:
            strength, cosine, sine = second, 0.0, 1.0
        else:
            strength, cosine, sine = first, 1.0, 0.0
        for axis in range(last):
            states[node, axis] = states[left, axis] + sine * sine * (states[right, axis] - states[left, axis])
        states[node, last], rotations[node, 0], rotations[node, 1] = strength, cosine, sine
    return rotations


@compiled
def climb(children: Nodes, rotations: Matrix, values: Matrix) -> None:
    """Fill in the merges' values from the leaves', for each row of `values`."""
    for column in range(len(values)):
        for node in range(len(children) - 1, -1, -1):
            values[column, node] = (
                rotations[node, 0] * values[column, children[node, 0]]
                + rotations[node, 1] * values[column, children[node, 1]]
            )


@compiled
def descend(children: Nodes, rotations: Matrix, values: Matrix) -> None:
    """The transpose of `climb`: add the merges' values into the leaves'."""
    for column in range(len(values)):
        for node in range(len(children)):
            value = values[column, node]
            values[column, children[node, 0]] += rotations[node, 0] * value
            values[column, children[node, 1]] += rotations[node, 1] * value


@compiled
def add_at(values: Matrix, nodes: Nodes, terms: Matrix) -> None:
    for column in range(len(values)):
        for place in range(len(nodes)):
            values[column, nodes[place]] += terms[column, place]


@compiled
def place(values: Matrix, order: Nodes, scale: float, out: Matrix) -> None:
    """Put the leaves' values, scaled, in their rows of `out`."""
    n_merges = len(order) - 1
    for leaf in range(len(order)):
        for column in range(len(values)):
            out[order[leaf], column] = scale * values[column, n_merges + leaf]
