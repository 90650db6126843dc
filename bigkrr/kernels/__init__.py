"""Kernels. Subclass `Kernel` for your own, and combine any with `+`, `*` and scaling."""

from bigkrr.kernels.builtin import (
    Abel,
    AdditiveChi2,
    Chi2,
    Cosine,
    Gaussian,
    Laplacian,
    Linear,
    Matern,
    Periodic,
    Polynomial,
    RationalQuadratic,
    Sigmoid,
    Tanimoto,
)
from bigkrr.kernels.kernel import Clipped, Kernel, On, Product, Scaled, Sum, Warped
from bigkrr.kernels.sphere import Sphere

__all__ = [
    "Abel",
    "AdditiveChi2",
    "Chi2",
    "Clipped",
    "Cosine",
    "Gaussian",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern",
    "On",
    "Periodic",
    "Polynomial",
    "Product",
    "RationalQuadratic",
    "Scaled",
    "Sigmoid",
    "Sphere",
    "Sum",
    "Tanimoto",
    "Warped",
]
