"""The built-in kernels.

`gamma` is one number, or one for each column; equal values give the same kernel as that one number. A dictionary
gives them by the columns' names, which a fit then looks up.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from bigkrr.arrays import Block, Matrix, Vector
from bigkrr.errors import InputError
from bigkrr.kernels import metrics
from bigkrr.kernels.formula import Formula, Metric, Profile
from bigkrr.kernels.kernel import Kernel

_MATERN_PROFILES = {0.5: Profile.MATERN_1, 1.5: Profile.MATERN_3, 2.5: Profile.MATERN_5}


class Builtin(Kernel):
    """A kernel that its formula describes in full, so that it can be compiled and saved."""

    @property
    @abstractmethod
    def formula(self) -> Formula: ...

    def __call__(self, X: Block, Z: Block) -> Matrix:
        X, Z = (rows if hasattr(rows, "shape") else np.asarray(rows) for rows in (X, Z))
        formula = self.formula
        return formula.apply_profile(metrics.measure(formula, X, Z))

    def diagonal(self, X: Block) -> Vector:
        formula = self.formula
        if formula.metric != Metric.DOT:
            return formula.apply_profile(np.zeros(X.shape[0]))
        squares = metrics.squared_lengths(formula, X)
        return formula.apply_profile(np.sign(squares) if formula.unit_rows else squares)


@dataclass(frozen=True)
class _WithGamma(Builtin):
    gamma: Any = 1.0

    def __post_init__(self) -> None:
        names = list(self.gamma) if isinstance(self.gamma, Mapping) else None
        try:
            gamma = np.asarray(self.gamma if names is None else [self.gamma[name] for name in names], float)
        except (TypeError, ValueError):
            gamma = np.array(np.nan)
        are_names = all(isinstance(name, str | Integral) for name in names or ())
        if gamma.ndim > 1 or not (gamma.size and are_names and (np.isfinite(gamma) & (gamma >= 0)).all()):
            raise InputError(
                f"gamma must be a non-negative number, or one for each column, not {self.gamma!r}."
            )
        values = tuple(gamma.tolist()) if gamma.ndim else float(gamma)
        object.__setattr__(
            self, "gamma", values if names is None else dict(zip(names, gamma.tolist(), strict=True))
        )

    def _formula(
        self, metric: Metric, profile: Profile, power: int = 1, factor: float = 1, **rest: Any
    ) -> Formula:
        """The formula whose metric is multiplied by factor · gamma^power."""
        if isinstance(self.gamma, dict):
            raise InputError("gamma names its columns, but these rows have no names. Give a list of values.")
        if isinstance(self.gamma, float):
            return Formula(metric, profile, factor * self.gamma**power, **rest)
        metric_power = 2 if metric in (Metric.DOT, Metric.SQUARED) else 1
        return Formula(
            metric, profile, factor, column_scale=np.power(self.gamma, power / metric_power), **rest
        )

    def _keep_positive(self, name: str) -> None:
        self._keep_number(name)
        if getattr(self, name) <= 0:
            raise InputError(f"{name} must be a positive number, not {getattr(self, name)!r}.")

    def _keep_number(self, name: str, least: float = -math.inf) -> None:
        value = getattr(self, name)
        if not isinstance(value, Real) or not math.isfinite(value) or float(value) < least:
            kind = "non-negative" if least == 0 else "finite"
            raise InputError(f"{name} must be a {kind} number, not {value!r}.")
        object.__setattr__(self, name, float(value))


@dataclass(frozen=True)
class Linear(Builtin):
    """x·z"""

    @property
    def formula(self) -> Formula:
        return Formula(Metric.DOT, Profile.POWER)


@dataclass(frozen=True)
class Cosine(Builtin):
    """x·z / (‖x‖ ‖z‖)"""

    @property
    def formula(self) -> Formula:
        return Formula(Metric.DOT, Profile.POWER, unit_rows=True)


@dataclass(frozen=True)
class Polynomial(_WithGamma):
    """(γ x·z + coef0)^degree"""

    degree: float = 3
    coef0: float = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._keep_number("degree", least=0)
        self._keep_number("coef0")

    @property
    def formula(self) -> Formula:
        return self._formula(Metric.DOT, Profile.POWER, offset=self.coef0, degree=self.degree)

    @property
    def positive_definite(self) -> bool:
        return self.coef0 >= 0 and self.degree % 1 == 0


@dataclass(frozen=True)
class Sigmoid(_WithGamma):
    """tanh(γ x·z + coef0)"""

    coef0: float = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._keep_number("coef0")

    @property
    def formula(self) -> Formula:
        return self._formula(Metric.DOT, Profile.TANH, offset=self.coef0)

    @property
    def positive_definite(self) -> bool:
        return False


class Gaussian(_WithGamma):
    """exp(−γ ‖x − z‖₂²)"""

    @property
    def formula(self) -> Formula:
        return self._formula(Metric.SQUARED, Profile.DECAY)


class Abel(_WithGamma):
    """exp(−γ ‖x − z‖₂)"""

    @property
    def formula(self) -> Formula:
        return self._formula(Metric.SQUARED, Profile.MATERN_1, power=2)


class Laplacian(_WithGamma):
    """exp(−γ ‖x − z‖₁)"""

    @property
    def formula(self) -> Formula:
        return self._formula(Metric.ABSOLUTE, Profile.DECAY)


@dataclass(frozen=True)
class Matern(_WithGamma):
    """The Matérn kernel of smoothness ν = 0.5, 1.5 or 2.5, with length scale 1/γ."""

    nu: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._keep_number("nu")
        if self.nu not in _MATERN_PROFILES:
            raise InputError(f"The Matérn kernel's nu must be 0.5, 1.5 or 2.5, not {self.nu!r}.")

    @property
    def formula(self) -> Formula:
        return self._formula(Metric.SQUARED, _MATERN_PROFILES[self.nu], power=2, factor=2 * self.nu)


@dataclass(frozen=True)
class RationalQuadratic(_WithGamma):
    """(1 + γ ‖x − z‖₂² / alpha)^−alpha: a mixture of Gaussians of all widths, and for a large alpha one of them."""

    alpha: float = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._keep_positive("alpha")

    @property
    def formula(self) -> Formula:
        return self._formula(Metric.SQUARED, Profile.RATIONAL, factor=1 / self.alpha, exponent=self.alpha)


@dataclass(frozen=True)
class Periodic(_WithGamma):
    """exp(−2 Σ γ sin²(π (x − z) / period)): a Gaussian kernel on a circle for each column."""

    period: float = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._keep_positive("period")

    @property
    def formula(self) -> Formula:
        return self._formula(Metric.SQUARED, Profile.DECAY, factor=0.5, period=self.period)


@dataclass(frozen=True)
class Tanimoto(Builtin):
    """x·z / (‖x‖² + ‖z‖² − x·z), and 1 between rows of zeros. For bits, the share of those set that both have."""

    @property
    def formula(self) -> Formula:
        return Formula(Metric.TANIMOTO, Profile.POWER)

    def diagonal(self, X: Block) -> Vector:
        return np.ones(X.shape[0])


class Chi2(_WithGamma):
    """exp(−γ Σ (x − z)² / (x + z))"""

    @property
    def formula(self) -> Formula:
        return self._formula(Metric.CHI2, Profile.DECAY)


@dataclass(frozen=True)
class AdditiveChi2(Builtin):
    """−Σ (x − z)² / (x + z)"""

    @property
    def formula(self) -> Formula:
        return Formula(Metric.CHI2, Profile.POWER, scale=-1)

    @property
    def positive_definite(self) -> bool:
        return False


def linear_weights(kernel: Kernel) -> Any:
    """If the kernel is Σ w x z, those weights: one number, or a column of them. Otherwise `None`."""
    if type(kernel) is Polynomial and (kernel.degree, kernel.coef0) == (1, 0):
        return kernel.gamma if isinstance(kernel.gamma, float) else np.array(kernel.gamma)[:, None]
    return 1.0 if type(kernel) is Linear else None


OF_SQUARES = Gaussian, RationalQuadratic  # Their gamma multiplies a squared distance.
