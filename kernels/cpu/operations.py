"""The pointwise operations, one line each. Operands that a line does not name are ignored."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numba.extending import NativeValue, models, register_model, unbox

from .simd.maths import exp, fma, libm, log, maximum, minimum, sigmoid, softplus, sqrt, tanh, where
from .simd.special import (
    erfcinv,
    erfinv,
    fast_tanh_slope,
    floor_div,
    h_sigmoid,
    h_swish,
    modulo,
    normal_cdf,
    rmulh,
    whole,
)
from .simd.vector import Traceable, Vec, traced

OPERATIONS: dict[str, Callable[..., Vec]] = {
    "relu": lambda a: maximum(a, 0),
    "leaky_relu": lambda a, b: where(a < 0, a * b, a),
    "tanh": lambda a: tanh(a),
    "mul": lambda a, b: a * b,
    "mul_add": lambda a, b, c: fma(a, b, c),
    "identity": lambda a: a,
    "clamp": lambda a, b, c: minimum(maximum(a, b), c),
    "hard_sigmoid": lambda a, b, c: minimum(maximum(fma(a, b, c), 0), 1),
    "hard_swish": lambda a, b, c: a * minimum(maximum(fma(a, b, c), 0), 1),
    "elu": lambda a, b: where(a < 0, libm("expm1f", a) * b, a),
    "mish": lambda a: a * tanh(softplus(a)),
    "fast_gelu": lambda a: a * sigmoid(a * fma(a * a, 0.0713548163, 1.59576912)),
    "rsqrt": lambda a: 1 / sqrt(a),
    "reciprocal": lambda a: 1 / a,
    "atan": lambda a: libm("atanf", a),
    "log10": lambda a: libm("log10f", a),
    "rint": lambda a: whole("rint", a),
    "trunc": lambda a: whole("trunc", a),
    "remainder": lambda a, b: libm("remainderf", a, b),
    # MegEngine's modes, in its order. Its relu, tanh and mul are above.
    "abs": lambda a: abs(a),
    "acos": lambda a: libm("acosf", a),
    "asin": lambda a: libm("asinf", a),
    "ceil": lambda a: whole("ceil", a),
    "cos": lambda a: libm("cosf", a),
    "exp": lambda a: exp(a),
    "expm1": lambda a: libm("expm1f", a),
    "floor": lambda a: whole("floor", a),
    "log": lambda a: log(a),
    "log1p": lambda a: libm("log1pf", a),
    "negate": lambda a: -a,
    "sigmoid": lambda a: sigmoid(a),
    "sin": lambda a: libm("sinf", a),
    "abs_grad": lambda a, b: where(a > 0, b, -b),
    "add": lambda a, b: a + b,
    "floor_div": lambda a, b: floor_div(a, b),
    "max": lambda a, b: maximum(a, b),
    "min": lambda a, b: minimum(a, b),
    "mod": lambda a, b: modulo(a, b),
    "pow": lambda a, b: libm("powf", a, b),
    "sigmoid_grad": lambda a, b: a * (1 - a) * b,
    "sub": lambda a, b: a - b,
    "switch_gt0": lambda a, b: where(a > 0, b, 0),
    "tanh_grad": lambda a, b: (1 - a * a) * b,
    "true_div": lambda a, b: a / b,
    "log_sum_exp": lambda a, b: maximum(a, b) + softplus(where(a == b, 0, -abs(a - b))),
    "lt": lambda a, b: a < b,
    "leq": lambda a, b: a <= b,
    "eq": lambda a, b: a == b,
    "shl": lambda a, b: a << (b & 31),
    "shr": lambda a, b: a >> (b & 31),
    "cond_leq_mov": lambda a, b, c: where(a <= b, c, 0),
    "fuse_mul_add3": lambda a, b, c: fma(a, b, c),
    "fuse_mul_add4": lambda a, b, c, d: fma(a, b, c * d),
    "fuse_add_relu": lambda a, b: maximum(a + b, 0),
    "fuse_add_sigmoid": lambda a, b: sigmoid(a + b),
    "fuse_add_tanh": lambda a, b: tanh(a + b),
    "fast_tanh": lambda a: a * fma(a, a, 27) / fma(a * a, 9, 27),
    "fast_tanh_grad": lambda a, b: fast_tanh_slope(a) * b,
    "round": lambda a: whole("round", a),
    "rmulh": lambda a, b, c: rmulh(a, b, c),
    "atan2": lambda a, b: libm("atan2f", a, b),
    "erf": lambda a: libm("erff", a),
    "erfinv": lambda a: erfinv(a),
    "erfc": lambda a: libm("erfcf", a),
    "erfcinv": lambda a: erfcinv(a),
    "h_swish": lambda a: h_swish(a),
    "h_swish_grad": lambda a, b: where(a < -3, 0, where(a > 3, b, fma(a, 2, 3) / 6 * b)),
    "fuse_add_h_swish": lambda a, b: h_swish(a + b),
    "not": lambda a: a == 0,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "silu": lambda a: a * sigmoid(a),
    "silu_grad": lambda a, b: sigmoid(a) * fma(a, sigmoid(-a), 1) * b,
    "gelu": lambda a: a * normal_cdf(a),
    "gelu_grad": lambda a, b: fma(a, exp(a * a * -0.5) * 0.39894228, normal_cdf(a)) * b,
    "cond_lt_mov": lambda a, b, c: where(a < b, c, 0),
    "neq": lambda a, b: a != b,
    "isnan": lambda a: a != a,
    "isinf": lambda a: abs(a) == math.inf,
    "sinh": lambda a: libm("sinhf", a),
    "cosh": lambda a: libm("coshf", a),
    "asinh": lambda a: libm("asinhf", a),
    "acosh": lambda a: libm("acoshf", a),
    "atanh": lambda a: libm("atanhf", a),
    "tan": lambda a: libm("tanf", a),
    "asinh_grad": lambda a, b: b / sqrt(fma(a, a, 1)),
    "acosh_grad": lambda a, b: b / sqrt(fma(a, a, -1)),
    "atanh_grad": lambda a, b: b / fma(-a, a, 1),
    "prelu": lambda a, b: where(a > 0, a, a * b),
    "clip": lambda a, b, c: where(a <= b, b, where(a <= c, a, c)),
    "prelu_grad": lambda a, b, c: where(a >= 0, b, b * c),
    "softplus": lambda a: softplus(a),
    "softplus_grad": lambda a, b: sigmoid(a) * b,
    "relu6": lambda a: minimum(maximum(a, 0), 6),
    "relu6_grad": lambda a, b: where((a > 0) & (a < 6), b, 0),
    "hsigmoid": lambda a: h_sigmoid(a),
    "hsigmoid_grad": lambda a, b: where(abs(a) < 3, b / 6, 0),
    "logsigmoid": lambda a: -softplus(-a),
    "sqrt": lambda a: sqrt(a),
    "square": lambda a: a * a,
    "sign": lambda a: where(a > 0, 1, where(a < 0, -1, a)),
}


class OperationType(Traceable):
    def __init__(self, operation: str) -> None:
        self.operation = operation
        super().__init__(f"Operation({operation})")

    def enter(self, builder: Any, value: Any) -> Callable[..., Vec]:
        return OPERATIONS[self.operation]


@dataclass
class Operation:
    """A kernel's argument that picks a line of the table while the kernel compiles."""

    _numba_type_: OperationType
    words: bytes = bytes(8)  # in memory it is a pointer, which nothing reads


register_model(OperationType)(models.OpaqueModel)
unbox(OperationType)(lambda type_, operation, c: NativeValue(c.context.get_dummy_value()))


@traced
def evaluate(operation: Callable[..., Vec], *operands: Vec) -> Vec:
    return operation(*operands[: operation.__code__.co_argcount])
