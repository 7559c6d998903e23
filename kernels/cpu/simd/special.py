"""The functions of the table of operations that take more than a line."""

import math
from typing import Any

from .maths import exp, libm, log, maximum, minimum, sqrt, where
from .vector import I64, Vec, llvm_type, traced

_HALLEY_STEPS = 3  # from a guess that is good to 1%


def whole(name: str, x: Vec) -> Vec:
    """LLVM's floor, ceil, trunc, round or rint."""
    return x.holding(x.intrinsic(name))


@traced
def round_away(x: Vec) -> Vec:
    return whole("round", x)


def _divided(a: Vec, b: Vec) -> tuple[Vec, Vec]:
    """Python's divmod. The processor traps on 0, which padding lanes hold, and on -2**31 / -1."""
    safe = where((b == 0) | (b == -1), 1, b)
    quotient, rest = where(b == -1, -a, a // safe), a % safe
    below = (rest != 0) & ((rest ^ b) < 0)
    return where(below, quotient - 1, quotient), where(below, rest + b, rest)


def floor_div(a: Vec, b: Vec) -> Vec:
    return whole("floor", a / b) if a.is_float else _divided(a, b)[0]


def modulo(a: Vec, b: Vec) -> Vec:
    return libm("fmodf", a, b) if a.is_float else _divided(a, b)[1]


def rmulh(a: Vec, b: Vec, digits: Any) -> Vec:
    """The rounded high half of 2ab, for a type with `digits` bits after its sign."""
    builder = a.builder

    def wide(x: Vec) -> Any:
        return builder.sext(x.value, llvm_type(I64, a.width))

    product = builder.add(builder.mul(wide(a), wide(b)), wide(1 << (digits - 1)))
    high = a.holding(builder.trunc(builder.ashr(product, wide(digits)), a.value.type))
    least = -1 << digits
    return where((a == least) & (b == least), ~least, high)


def normal_cdf(x: Vec) -> Vec:
    return 0.5 * libm("erfcf", x * -math.sqrt(0.5))


def h_sigmoid(x: Vec) -> Vec:
    return minimum(maximum(x + 3, 0), 6) / 6


def h_swish(x: Vec) -> Vec:
    return x * h_sigmoid(x)


def fast_tanh_slope(x: Vec) -> Vec:
    square = x * x
    return (square * -48 / (square + 3) + 27 + square) / ((square + 3) * 9)


def _inverse_erf(x: Vec, rest: Vec) -> Vec:
    """The y with erf(y) = x. `rest` is 1 - |x|, and holds the digits that x lacks near 1."""
    size = abs(x)
    w = log(rest * (1 + size))
    middle = 4.33074675 + 0.5 * w  # Winitzki's approximation
    y = where(size < 0.1, size * 0.886226925, sqrt(sqrt(middle * middle - w / 0.147) - middle))
    for _ in range(_HALLEY_STEPS):
        excess = where(size < 0.5, libm("erff", y) - size, rest - libm("erfcf", y))
        newton = excess * 0.886226925 / exp(-y * y)
        y = y - newton / (1 + y * newton)
    y = where(rest == 0, math.inf, y)
    return where(x < 0, -y, where(x == 0, x, y))


def erfinv(x: Vec) -> Vec:
    single = x.to("float")
    return x.result(_inverse_erf(single, 1 - abs(single)).value)


def erfcinv(x: Vec) -> Vec:
    single = x.to("float")
    return x.result(_inverse_erf(1 - single, minimum(single, 2 - single)).value)
