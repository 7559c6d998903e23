"""MegEngine's element-wise modes. ncnn's UnaryOp and BinaryOp use the same references."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np

from workbench.layers import functions as fused
from workbench.layers import operations as op
from workbench.layers.domain import Domain
from workbench.layers.operations import Function, exact, library, special
from workbench.numerics.arrays import Array
from workbench.programs.graph import (
    Node,
    apply,
    select,
)

FLOATS, INTEGERS, BOOL = ("float32", "float16"), ("int32", "int16", "int8"), ("bool",)
NUMBERS = FLOATS + INTEGERS

ANY, NONZERO, POSITIVE = Domain(), Domain(gap=0.01), Domain(0, gap=1e-3)
UNIT, EXPONENT, POWER = Domain(-1, 1), Domain(-80, 80), Domain(-4, 4)
# These stay clear of their poles even when they are rounded to bfloat16.
_INSIDE_UNIT, _ABOVE_ONE = Domain(-0.99, 0.99), Domain(1.01)
_COUNT = Domain(0, below_width=True)


@dataclass(frozen=True)
class Mode:
    """`domains` has the values that each input is drawn from, and `dtypes` the default first."""

    domains: tuple[Domain, ...]
    dtypes: tuple[str, ...]
    on_floats: Function | None = field(default=None, repr=False)
    # On int64 arrays, and then the bits of the type. The result is wrapped afterwards.
    on_integers: Callable[..., Array] | None = field(default=None, repr=False)
    commutable: bool = False

    @property
    def arity(self) -> int:
        return len(self.domains)

    def evaluate(self, dtype: str, *inputs: Node) -> Node:
        """The reference, on inputs of one shape."""
        if dtype in FLOATS:
            assert self.on_floats
            return self.on_floats(*inputs)
        return apply("the operation", partial(self._wrapped, dtype), *inputs)

    def _wrapped(self, dtype: str, *inputs: Array) -> Array:
        """NaN where C leaves the result undefined."""
        assert self.on_integers
        bits, arrays = 8 * np.dtype(dtype).itemsize, [x.astype(np.int64) for x in inputs]
        value = self.on_integers(*arrays, bits).astype(dtype).astype(np.float64)
        for x, domain in zip(arrays, self.domains, strict=True):
            if domain.below_width:
                value = np.where((x < 0) | (x >= bits), np.nan, value)
            elif domain.gap:
                value = np.where(x == 0, np.nan, value)
        return value


def floats(function: Function, *domains: Domain, commutable: bool = False) -> Mode:
    return Mode(domains or (ANY,), FLOATS, function, None, commutable)


def _formula(
    arity: int, function: Callable[..., Any], dtypes: tuple[str, ...] = NUMBERS, **traits: bool
) -> Mode:
    """Sums and products, which read the same on Node values and on integers."""
    return Mode((ANY,) * arity, dtypes, function, lambda *xs: function(*xs[:-1]), **traits)


def _choice(
    arity: int, function: Callable[..., Array], dtypes: tuple[str, ...] = NUMBERS, **traits: bool
) -> Mode:
    """A comparison or a selection, which does not round."""
    return Mode(
        (ANY,) * arity,
        dtypes,
        exact(function, "the choice"),
        lambda *xs: function(*xs[:-1]),
        **traits,
    )


def _rmulh(a: Array, b: Array, bits: int) -> Array:
    return np.minimum((a * b + (1 << bits - 2)) >> bits - 1, (1 << bits - 1) - 1)


def _add_relu(a: Array, b: Array, bits: int) -> Array:
    return np.maximum((a + b).astype(np.int32), 0)  # C compares the sum before it is narrowed


_MODES = {
    "RELU": _choice(1, lambda a: np.where(a <= 0, 0, a)),
    "ABS": _choice(1, np.abs),
    "ACOS": floats(library(np.arccos, 4, 1), UNIT),
    "ASIN": floats(library(np.arcsin, 4, 1), UNIT),
    "CEIL": floats(exact(np.ceil)),
    "COS": floats(library(np.cos, 4, 1)),
    "EXP": floats(fused.exp, EXPONENT),
    "EXPM1": floats(library(np.expm1, 3, 0.5), EXPONENT),
    "FLOOR": floats(exact(np.floor)),
    "LOG": floats(op.log, POSITIVE),
    "LOG1P": floats(library(np.log1p, 2, 0.5), Domain(-0.99)),
    "NEGATE": _choice(1, np.negative),
    "SIGMOID": floats(fused.sigmoid),
    "SIN": floats(library(np.sin, 4, 1)),
    "TANH": floats(fused.tanh),
    "ABS_GRAD": _choice(2, lambda a, b: np.where(a > 0, b, -b)),
    "ADD": _formula(2, lambda a, b: a + b, commutable=True),
    "FLOOR_DIV": Mode(
        (ANY, NONZERO), NUMBERS, lambda a, b: exact(np.floor)(a / b), lambda a, b, _: a // b
    ),
    "MAX": _choice(2, np.maximum, commutable=True),
    "MIN": _choice(2, np.minimum, commutable=True),
    "MOD": Mode((ANY, NONZERO), NUMBERS, op.fmod, lambda a, b, _: a % b),
    "MUL": _formula(2, lambda a, b: a * b, commutable=True),
    "POW": floats(library(np.power, 16), POSITIVE, POWER),
    "SIGMOID_GRAD": _formula(2, lambda a, b: a * (1 - a) * b),
    "SUB": _formula(2, lambda a, b: a - b),
    "SWITCH_GT0": _choice(2, lambda a, b: np.where(a > 0, b, 0)),
    "TANH_GRAD": _formula(2, lambda a, b: (1 - a * a) * b),
    "TRUE_DIV": floats(lambda a, b: a / b, ANY, NONZERO),
    "LOG_SUM_EXP": floats(op.log_sum_exp, ANY, ANY, commutable=True),
    "LT": _choice(2, np.less, NUMBERS + BOOL),
    "LEQ": _choice(2, np.less_equal, NUMBERS + BOOL),
    "EQ": _choice(2, np.equal, NUMBERS + BOOL, commutable=True),
    "SHL": Mode((ANY, _COUNT), INTEGERS, on_integers=lambda a, b, _: a << b),
    "SHR": Mode((ANY, _COUNT), INTEGERS, on_integers=lambda a, b, _: a >> b),
    "COND_LEQ_MOV": _choice(3, lambda a, b, c: np.where(a <= b, c, 0)),
    "FUSE_MUL_ADD3": _formula(3, lambda a, b, c: a * b + c, NUMBERS + BOOL),
    "FUSE_MUL_ADD4": _formula(4, lambda a, b, c, d: a * b + c * d, NUMBERS + BOOL),
    "FUSE_ADD_RELU": Mode((ANY, ANY), NUMBERS, lambda a, b: fused.relu(a + b), _add_relu, True),
    "FUSE_ADD_SIGMOID": floats(lambda a, b: fused.sigmoid(a + b), ANY, ANY, commutable=True),
    "FUSE_ADD_TANH": floats(lambda a, b: fused.tanh(a + b), ANY, ANY, commutable=True),
    "FAST_TANH": floats(op.fast_tanh),
    "FAST_TANH_GRAD": floats(lambda a, b: op.fast_tanh_slope(a) * b, ANY, ANY),
    "ROUND": floats(exact(op.round_away)),
    "RMULH": Mode((ANY, ANY), INTEGERS, on_integers=_rmulh, commutable=True),
    "ATAN2": floats(library(np.arctan2, 6, 1), NONZERO, NONZERO),
    "ERF": floats(op.erf),
    "ERFINV": floats(library(special("erfinv"), 16), _INSIDE_UNIT),
    "ERFC": floats(library(special("erfc"), 16, 0.5)),
    "ERFCINV": floats(library(special("erfcinv"), 16), Domain(0.001, 1.99)),
    "H_SWISH": floats(op.h_swish),
    "H_SWISH_GRAD": floats(op.h_swish_grad, ANY, ANY),
    "FUSE_ADD_H_SWISH": floats(lambda a, b: op.h_swish(a + b), ANY, ANY),
    "NOT": _choice(1, np.logical_not, BOOL),
    "AND": _choice(2, np.logical_and, BOOL),
    "OR": _choice(2, np.logical_or, BOOL),
    "XOR": _choice(2, np.logical_xor, BOOL),
    "SILU": floats(op.silu),
    "SILU_GRAD": floats(lambda a, b: op.silu_slope(a) * b, ANY, ANY),
    "GELU": floats(op.gelu),
    "GELU_GRAD": floats(lambda a, b: op.gelu_slope(a) * b, ANY, ANY),
    "COND_LT_MOV": _choice(3, lambda a, b, c: np.where(a < b, c, 0)),
    "NEQ": _choice(2, np.not_equal, FLOATS),
    "ISNAN": floats(op.classified(np.isnan)),
    "ISINF": floats(op.classified(np.isinf)),
    "SINH": floats(library(np.sinh, 4, 0.5), EXPONENT),
    "COSH": floats(library(np.cosh, 4), EXPONENT),
    "ASINH": floats(library(np.arcsinh, 4, 0.5)),
    "ACOSH": floats(library(np.arccosh, 4, 0.5), Domain(1)),
    "ATANH": floats(library(np.arctanh, 5, 0.5), _INSIDE_UNIT),
    "TAN": floats(op.tan),
    "ASINH_GRAD": floats(lambda a, b: b / op.sqrt(a * a + 1), ANY, ANY),
    "ACOSH_GRAD": floats(lambda a, b: b / op.sqrt(a * a - 1), _ABOVE_ONE, ANY),
    "ATANH_GRAD": floats(lambda a, b: b / (1 - a * a), _INSIDE_UNIT, ANY),
    "PRELU": Mode(
        (ANY, ANY),
        NUMBERS,
        lambda a, b: select(op.less(0, a), a, a * b),
        lambda a, b, _: np.where(a > 0, a, a * b),
    ),
    "CLIP": _choice(3, lambda a, b, c: np.where(a <= b, b, np.where(a <= c, a, c))),
    "PRELU_GRAD": floats(lambda a, b, c: select(op.less_equal(0, a), b, b * c), ANY, ANY, ANY),
    "SOFTPLUS": floats(fused.softplus),
    "SOFTPLUS_GRAD": floats(lambda a, b: fused.sigmoid(a) * b, ANY, ANY),
    "RELU6": _choice(1, lambda a: np.where(a <= 0, 0, np.minimum(a, 6))),
    "RELU6_GRAD": floats(lambda a, b: select(op.between(a, 0, 6), b, 0), ANY, ANY),
    "HSIGMOID": floats(op.h_sigmoid),
    "HSIGMOID_GRAD": floats(lambda a, b: select(op.between(a, -3, 3), b / 6, 0), ANY, ANY),
    "LOGSIGMOID": floats(lambda a: -fused.softplus(-a)),
    "SQRT": floats(op.sqrt, Domain(0)),
    "SQUARE": _formula(1, lambda a: a * a),
    "SIGN": _choice(1, np.sign),
}
MODES: Mapping[str, Mode] = MappingProxyType(_MODES)


def elemwise_modes() -> Mapping[str, Mode]:
    """Elemwise's modes in MegEngine's order, each with its arity, commutable, dtypes and domains."""
    return MODES
