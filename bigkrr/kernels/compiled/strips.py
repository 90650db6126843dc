"""The three innermost loops. Each works on a strip of a tile, a few rows high, that stays in the L1 cache."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bigkrr.kernels.compiled.simd import (
    HAS_AVX512,
    REGISTERS,
    Array,
    Code,
    Lanes,
    Variable,
    emitted,
    lane_sums,
)
from bigkrr.kernels.formula import Metric, Profile

STRIP_ROWS = REGISTERS // 4  # Times two registers a row: half of the registers hold sums.
GROUP_REGISTERS = 2
PROFILE_REGISTERS = 4  # Independent chains, to hide the latency of the polynomial.

LOG2_E = math.log2(math.e)


EXPANDED = len(Metric)  # The squared distance as ‖x‖² + ‖z‖² − 2x·z, in half the operations.
SCALED = EXPANDED + 1  # Added to a metric whose differences are each multiplied by their column's scale.
FIRST_SCALE = 3  # The place of those scales among the constants.


def _power_of_two_coefficients(nodes: Any) -> list[float]:
    """The coefficients of the polynomial that is 2^r at the nodes and exactly 1 at 0, highest power first."""
    nodes = nodes.astype(np.longdouble)
    slopes, powers = np.expm1(nodes * np.log(np.longdouble(2))) / nodes, np.vander(nodes, len(nodes))
    coefficients = np.zeros(len(nodes), np.longdouble)
    for _ in range(2):  # The second step polishes it, in extended precision.
        coefficients += np.linalg.solve(powers.astype(float), (slopes - powers @ coefficients).astype(float))
    return [*map(float, coefficients), 1.0]


def _chebyshev_nodes(count: int) -> Any:
    return np.cos(np.pi * (np.arange(count) + 0.5) / count)


def _power_of_two(fraction: Lanes, nodes: Any) -> Lanes:
    first, *others = _power_of_two_coefficients(nodes)
    power = fraction.like(first)
    for coefficient in others:
        power = power.times_plus(fraction, coefficient)
    return power


def _exp2(x: Lanes) -> Lanes:
    """2^x to a few units in the last place, for x not far above 0."""
    # The floor keeps later products out of the slow denormal range.
    degree, floor, rounder = (10, -900.0, 1.5 * 2**52) if x.is_double else (5, -80.0, 1.5 * 2**23)
    x = x.at_least(floor)
    if HAS_AVX512 and not x.is_double:  # Three operations fewer, for twice the rounding just below 0.
        nodes = _chebyshev_nodes(degree + 1)
        return _power_of_two(x.fraction(), (1 + nodes[:-1] / nodes[0]) / 2).times_two_to_the_floor(x)
    whole = x + rounder
    return _power_of_two(x - (whole - rounder), _chebyshev_nodes(degree) / 2).times_power_of_two(whole)


def _matern(polynomial: Callable[[Lanes], Lanes]) -> Callable[[Lanes], Lanes]:
    def profile(s: Lanes) -> Lanes:
        r = s.at_most(1e6).at_least(0).quick_sqrt()  # An expanded square may round to below 0.
        return polynomial(r) * _exp2(r * -LOG2_E)

    return profile


def _tanh(s: Lanes) -> Lanes:
    growth = _exp2((s * (2 * LOG2_E)).at_most(80.0))
    return (growth - 1) / (growth + 1)


def _log2_of_one_plus(s: Lanes) -> Lanes:
    """log₂(1 + s) by the series of atanh, with what the sum has rounded away put back."""
    whole = s.at_most(1e300 if s.is_double else 1e37) + 1
    mantissa, exponent = whole.split()
    t = (mantissa - 1) / (mantissa + 1)
    series = t.like(0)
    for power in range(21 if s.is_double else 9, 0, -2):
        series = series.times_plus(t * t, 2 / power)
    return series.times_plus(t, (s.at_most(whole) - (whole - 1)) / whole).times_plus(LOG2_E, exponent)


def _chi2_term(total: Lanes, x: Lanes, z: Lanes) -> Lanes:
    return (x - z).times_plus((x - z) / (x + z).at_least(1e-300 if x.is_double else 1e-37), total)


_TERMS: dict[int, Callable[[Lanes, Lanes, Lanes], Lanes]] = {
    Metric.DOT: lambda total, x, z: x.times_plus(z, total),
    Metric.SQUARED: lambda total, x, z: (x - z).times_plus(x - z, total),
    Metric.ABSOLUTE: lambda total, x, z: total + abs(x - z),
    Metric.CHI2: _chi2_term,
    Metric.TANIMOTO: lambda total, x, z: x.times_plus(z, total),
    EXPANDED: lambda total, x, z: x.times_plus(z, total),
}
_SCALED_TERMS: dict[int, Callable[[Lanes, Lanes, Lanes, Lanes], Lanes]] = {
    SCALED + Metric.SQUARED: lambda total, x, z, scale: (d := (x - z) * scale).times_plus(d, total),
    SCALED + Metric.ABSOLUTE: lambda total, x, z, scale: abs(x - z).times_plus(scale, total),
    SCALED + Metric.CHI2: lambda total, x, z, scale: _chi2_term(x.like(0), x, z).times_plus(scale, total),
}
_PROFILES: dict[Profile, Callable[[Lanes], Lanes]] = {
    Profile.DECAY: _exp2,  # The caller has folded −log₂e into the scale.
    Profile.MATERN_1: _matern(lambda r: r.like(1)),
    Profile.MATERN_3: _matern(lambda r: r + 1),
    Profile.MATERN_5: _matern(lambda r: r.times_plus(1 / 3, 1).times_plus(r, 1)),
    Profile.TANH: _tanh,
}


@emitted
def measure_strip(
    code: Code, metric: Any, constants: Array, rows: Array, groups: Array, strip: Array
) -> None:
    """strip = metric(rows, columns), from rows (p, STRIP_ROWS) and columns in groups (n_groups, p, lanes).

    For Tanimoto's and the expanded one, the last of the p holds the squared lengths. The latter takes −2x for x.
    """
    lanes = GROUP_REGISTERS * strip.register_lanes

    def squares(group: Any, place: Any, row: int) -> Lanes:
        return groups.load(lanes, group, place, 0) + rows.load_repeated(lanes, place, row)

    terms: dict[int, Callable[..., Lanes]] = _TERMS | _SCALED_TERMS
    for kind, add_term in terms.items():
        with code.when(metric, kind), code.loop(groups.shape[0]) as group:
            count = code.index(rows.shape[0], -(kind in (Metric.TANIMOTO, EXPANDED)))
            sums = [
                Variable(squares(group, count, row) if kind == EXPANDED else strip.zeros(lanes))
                for row in range(STRIP_ROWS)
            ]
            with code.loop(count) as feature:
                z = groups.load(lanes, group, feature, 0)
                scale = (
                    [constants.load_repeated(lanes, code.index(FIRST_SCALE, feature))]
                    if kind > SCALED
                    else []
                )
                for row, total in enumerate(sums):
                    total.set(add_term(total.get(), rows.load_repeated(lanes, feature, row), z, *scale))
            for row, total in enumerate(sums):
                if kind == Metric.TANIMOTO:
                    total.set(total.get().over_or_one(squares(group, count, row) - total.get()))
                strip.store(total.get(), row, code.index(0, group, lanes))


@emitted
def profile_strip(code: Code, profile: Any, constants: Array, degree: Any, strip: Array, width: Any) -> None:
    """strip = profile(constants[0] · strip + constants[1]), over its first `width` columns."""
    lanes = PROFILE_REGISTERS * strip.register_lanes
    scale, offset = (constants.load_repeated(lanes, i) for i in range(2))

    def power(s: Lanes) -> Lanes:
        result = Variable(s.like(1))
        with code.loop(degree):
            result.set(result.get() * s)
        return result.get()

    def rational(s: Lanes) -> Lanes:
        return _exp2(_log2_of_one_plus(s) * constants.load_repeated(lanes, 2))

    for kind, function in {**_PROFILES, Profile.POWER: power, Profile.RATIONAL: rational}.items():
        with code.when(profile, kind), code.loop(STRIP_ROWS) as row, code.loop(width, lanes) as column:
            strip.store(function(strip.load(lanes, row, column).times_plus(scale, offset)), row, column)


def _multiply_strip(
    looks_ahead: bool,
    code: Code,
    both_sides: Any,
    strip: Array,
    start: Any,
    width: Any,
    right: Array,
    row_sums: Array,
    left: Array,
    column_sums: Array,
) -> None:
    """With S = strip[:, start : start + width]: row_sums += right Sᵀ, and column_sums += left S.

    Each operand has one row for each target. If it `looks_ahead`, each target fetches a row of the strip below, or
    else only the first would use the memory's bandwidth.
    """
    lanes = strip.register_lanes
    for two_sided in (False, True):
        with code.when(both_sides, two_sided), code.loop(right.shape[0]) as target:
            sums = [Variable(strip.zeros(lanes)) for _ in range(STRIP_ROWS)]
            weights = [left.load_repeated(lanes, target, row) for row in range(STRIP_ROWS * two_sided)]
            with code.loop(width, lanes) as column:
                if looks_ahead:
                    strip.prefetch(
                        code.index(STRIP_ROWS, code.remainder(target, STRIP_ROWS)), code.index(start, column)
                    )
                entries = [strip.load(lanes, row, code.index(start, column)) for row in range(STRIP_ROWS)]
                vector = right.load(lanes, target, column)
                for entry, total in zip(entries, sums, strict=True):
                    total.set(entry.times_plus(vector, total.get()))
                if two_sided:
                    down = entries[0] * weights[0]  # Summed apart from the running total, which rounds less.
                    for entry, weight in zip(entries[1:], weights[1:], strict=True):
                        down = entry.times_plus(weight, down)
                    column_sums.store(column_sums.load(lanes, target, column) + down, target, column)
            across = lane_sums([total.get() for total in sums]).to_double()
            row_sums.store(row_sums.load(STRIP_ROWS, target, 0) + across, target, 0)


multiply_strip = emitted(partial(_multiply_strip, False))
multiply_stored_strip = emitted(partial(_multiply_strip, True))
