"""Explicit SIMD vectors for numba.

LLVM's own vectoriser neither keeps a block of sums in registers nor sees through `exp`. So the innermost loops
are written as Python that emits vector instructions: a Python `for` unrolls, and `code.loop` makes a real loop.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]

REGISTER_BYTES = 64 if HAS_AVX512 else 32
REGISTERS = 32 if HAS_AVX512 else 16

_INDEX, _WORD = ir.IntType(64), ir.IntType(32)
_ROUNDING, _DOWNWARDS = _WORD(4), _WORD(9)  # The usual mode, and that of a floor.


class Lanes:
    """A vector of floats, one or more registers wide. Numbers that meet it are repeated in every lane."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value
        self.count = value.type.count
        self.is_double = isinstance(value.type.element, ir.DoubleType)

    def like(self, other: Any) -> "Lanes":
        """A Python number or a run-time scalar, in every lane."""
        if isinstance(other, Lanes):
            return other
        if isinstance(other, int | float):
            return self._new(ir.Constant(self.value.type, [self.value.type.element(other)] * self.count))
        return splat(self.builder, other, self.count)

    def __add__(self, other: Any) -> "Lanes":
        return self._new(self.builder.fadd(self.value, self.like(other).value))

    def __sub__(self, other: Any) -> "Lanes":
        return self._new(self.builder.fsub(self.value, self.like(other).value))

    def __mul__(self, other: Any) -> "Lanes":
        return self._new(self.builder.fmul(self.value, self.like(other).value))

    def __truediv__(self, other: Any) -> "Lanes":
        return self._new(self.builder.fdiv(self.value, self.like(other).value))

    def __neg__(self) -> "Lanes":
        return self._new(self.builder.fneg(self.value))

    def __abs__(self) -> "Lanes":
        return self._call("fabs")

    def sqrt(self) -> "Lanes":
        return self._call("sqrt")

    def quick_sqrt(self) -> "Lanes":
        """The square roots of finite, non-negative numbers. AVX-512 refines an estimate faster than it takes a root."""
        if not HAS_AVX512:
            return self.sqrt()
        inverse = self._by_register(
            "rsqrt14", lambda x, mask: [x, x, mask], [self + (1e-300 if self.is_double else 1e-37)]
        )
        root, half = self * inverse, inverse * 0.5
        if self.is_double:
            excess = (-root).times_plus(half, 0.5)
            root, half = root.times_plus(excess, root), half.times_plus(excess, half)
        return (-root).times_plus(root, self).times_plus(half, root)

    def times_plus(self, factor: Any, term: Any) -> "Lanes":
        return self._call("fmuladd", factor, term)

    def at_least(self, bound: Any) -> "Lanes":
        return self._clamp(">", bound)

    def at_most(self, bound: Any) -> "Lanes":
        return self._clamp("<", bound)

    def times_power_of_two(self, exponent: "Lanes") -> "Lanes":
        """Multiply by 2^k, where the integer k is in the lowest bits of `exponent`."""
        bits, mantissa = (64, 52) if self.is_double else (32, 23)
        integers = ir.VectorType(ir.IntType(bits), self.count)
        builder = self.builder
        shifted = builder.shl(builder.bitcast(exponent.value, integers), integers([mantissa] * self.count))
        total = builder.add(builder.bitcast(self.value, integers), shifted)
        return self._new(builder.bitcast(total, self.value.type))

    def fraction(self) -> "Lanes":
        """x − ⌊x⌋. With AVX-512 only, as is the next."""
        return self._by_register("mask.reduce", lambda x, mask: [x, _DOWNWARDS, x, mask, _ROUNDING], [self])

    def times_two_to_the_floor(self, exponent: "Lanes") -> "Lanes":
        return self._by_register(
            "mask.scalef", lambda x, k, mask: [x, k, x, mask, _ROUNDING], [self, exponent]
        )

    def split(self) -> tuple["Lanes", "Lanes"]:
        """m within √½ to √2, and the whole e, for which these positive numbers are m · 2^e."""
        bits, mantissa = (64, 52) if self.is_double else (32, 23)
        builder, integers = self.builder, ir.VectorType(ir.IntType(bits), self.count)
        own, least = (builder.bitcast(one.value, integers) for one in (self, self.like(0.5**0.5)))
        places = integers([mantissa] * self.count)
        exponent = builder.ashr(builder.sub(own, least), places)
        rest = builder.bitcast(builder.sub(own, builder.shl(exponent, places)), self.value.type)
        short = (
            builder.trunc(exponent, ir.VectorType(ir.IntType(32), self.count)) if self.is_double else exponent
        )
        return self._new(rest), self._new(builder.sitofp(short, self.value.type))

    def over_or_one(self, divisor: "Lanes") -> "Lanes":
        """The quotient, and 1 where the divisor is zero."""
        is_zero = self.builder.fcmp_ordered("==", divisor.value, self.like(0).value)
        return self._new(self.builder.select(is_zero, self.like(1).value, (self / divisor).value))

    def pick(self, other: "Lanes", lanes: list[int]) -> "Lanes":
        """These lanes of the two vectors joined."""
        mask = ir.VectorType(ir.IntType(32), len(lanes))(lanes)
        return self._new(self.builder.shuffle_vector(self.value, other.value, mask))

    def to_double(self) -> "Lanes":
        if self.is_double:
            return self
        return self._new(self.builder.fpext(self.value, ir.VectorType(ir.DoubleType(), self.count)))

    def _clamp(self, comparison: str, bound: Any) -> "Lanes":
        bound = self.like(bound).value
        keep = self.builder.fcmp_ordered(comparison, self.value, bound)
        return self._new(self.builder.select(keep, self.value, bound))

    def _call(self, name: str, *others: Any) -> "Lanes":
        kind = self.value.type
        full_name = f"llvm.{name}.v{self.count}f{64 if self.is_double else 32}"
        signature = ir.FunctionType(kind, [kind] * (1 + len(others)))
        function = cgutils.get_or_insert_function(self.builder.module, signature, full_name)
        return self._new(self.builder.call(function, [self.value, *(self.like(x).value for x in others)]))

    def _by_register(self, name: str, arguments: Callable[..., list[Any]], inputs: list["Lanes"]) -> "Lanes":
        """One of AVX-512's own instructions, which LLVM does not cut to size."""
        count, kind = (8, "pd") if self.is_double else (16, "ps")
        parts, full_name = [], f"llvm.x86.avx512.{name}.{kind}.512"
        for first in range(0, self.count, count):
            registers = (one.pick(one, list(range(first, first + count))).value for one in inputs)
            values = arguments(*registers, ir.IntType(count)(-1))
            signature = ir.FunctionType(values[0].type, [value.type for value in values])
            function = cgutils.get_or_insert_function(self.builder.module, signature, full_name)
            parts.append(self._new(self.builder.call(function, values)))
        while len(parts) > 1:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [low.pick(high, list(range(2 * low.count))) for low, high in pairs]
        return parts[0]

    def _new(self, value: Any) -> "Lanes":
        return Lanes(self.builder, value)


def splat(builder: Any, scalar: Any, count: int) -> Lanes:
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, ir.IntType(32)(0))
    return Lanes(builder, single).pick(Lanes(builder, single), [0] * count)


def lane_sums(vectors: list[Lanes]) -> Lanes:
    """One vector whose lane i is the sum of vectors[i]. Halving them in pairs takes the fewest shuffles."""
    run = vectors[0].count
    while run > 1:
        joined = vectors[0].count * min(len(vectors), 2)
        low = [lane for lane in range(joined) if lane % run < run // 2]
        high = [lane + run // 2 for lane in low]
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [first.pick(second, low) + first.pick(second, high) for first, second in pairs]
        run //= 2
    return vectors[0]


class Variable:
    """Lanes that a loop updates. LLVM keeps them in registers."""

    def __init__(self, initial: Lanes) -> None:
        self._builder = initial.builder
        self._slot = cgutils.alloca_once_value(self._builder, initial.value)

    def get(self) -> Lanes:
        return Lanes(self._builder, self._builder.load(self._slot))

    def set(self, lanes: Lanes) -> None:
        self._builder.store(lanes.value, self._slot)


class Array:
    """A C-ordered array argument. Vectors lie along its last axis, and nothing checks the bounds."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self._context, self._builder, self._kind = context, builder, kind
        self._array = context.make_array(kind)(context, builder, value)
        self._item_bytes = kind.dtype.bitwidth // 8
        self.shape = cgutils.unpack_tuple(builder, self._array.shape)
        self.register_lanes = REGISTER_BYTES // self._item_bytes

    def zeros(self, count: int) -> Lanes:
        element = self._context.get_value_type(self._kind.dtype)
        return Lanes(self._builder, ir.VectorType(element, count)(None))

    def load(self, count: int, *index: Any) -> Lanes:
        pointer = self._builder.bitcast(self._pointer(index), self.zeros(count).value.type.as_pointer())
        return Lanes(self._builder, self._builder.load(pointer, align=self._item_bytes))

    def load_repeated(self, count: int, *index: Any) -> Lanes:
        return splat(self._builder, self._builder.load(self._pointer(index)), count)

    def store(self, lanes: Lanes, *index: Any) -> None:
        pointer = self._builder.bitcast(self._pointer(index), lanes.value.type.as_pointer())
        self._builder.store(lanes.value, pointer, align=self._item_bytes)

    def prefetch(self, *index: Any) -> None:
        """Prefetch a place into the L2 cache. It may lie outside the array."""
        pointer = self._builder.bitcast(self._pointer(index), cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [pointer.type, _WORD, _WORD, _WORD])
        function = cgutils.get_or_insert_function(self._builder.module, signature, "llvm.prefetch.p0")
        self._builder.call(function, [pointer, _WORD(0), _WORD(2), _WORD(1)])

    def _pointer(self, index: tuple[Any, ...]) -> Any:
        return cgutils.get_item_pointer(
            self._context, self._builder, self._kind, self._array, [_as_index(i) for i in index]
        )


class Code:
    """Control flow and index arithmetic in the code being emitted."""

    def __init__(self, builder: Any) -> None:
        self._builder = builder

    @contextmanager
    def loop(self, stop: Any, step: int = 1) -> Iterator[Any]:
        with cgutils.for_range_slice(self._builder, _INDEX(0), _as_index(stop), _INDEX(step)) as (index, _):
            yield index

    def when(self, selector: Any, value: int) -> Any:
        return self._builder.if_then(self._builder.icmp_signed("==", selector, selector.type(int(value))))

    def remainder(self, number: Any, divisor: int) -> Any:
        return self._builder.urem(number, _INDEX(divisor))

    def index(self, start: Any, count: Any, stride: int = 1) -> Any:
        """start + count · stride"""
        return self._builder.add(_as_index(start), self._builder.mul(_as_index(count), _INDEX(stride)))


def emitted(emit: Callable[..., None]) -> Any:
    """Make `emit(code, *arguments)` callable from numba, as `function((*arguments,))`."""

    def declare(_typing: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
            wrapped = [
                Array(context, builder, kind, value) if isinstance(kind, types.Array) else value
                for kind, value in zip(arguments, cgutils.unpack_tuple(builder, values[0]), strict=True)
            ]
            emit(Code(builder), *wrapped)
            return context.get_dummy_value()

        if all(getattr(kind, "layout", "C") == "C" for kind in arguments):
            return types.void(arguments), generate
        return None

    return intrinsic(declare)


def _as_index(value: Any) -> Any:
    return _INDEX(value) if isinstance(value, int) else value
