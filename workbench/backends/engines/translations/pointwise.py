"""Layers that work on each element, or each channel, by itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from workbench.backends.engines.network import Network, Value
from workbench.backends.engines.translations.composed import channels, times
from workbench.errors import Unsupported
from workbench.layers.families import cast, elemwise
from workbench.layers.families.channelwise import FROM_INPUT, ZERO_DEVIATION
from workbench.layers.quantization import LARGEST
from workbench.layers.record import Params
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FORMATS


def image(x: Array) -> Array:
    """(1, c, h, w), whatever the rank."""
    return x.reshape(1, len(x), -1, x.shape[-1] if x.ndim > 1 else 1)


def _hard_swish(n: Network, x: Value, alpha: float, beta: float) -> Value:
    if (np.float32(alpha), beta) == (np.float32(1 / 6), 0.5):
        return n.HardSwish(x)
    return n.Mul(x, n.HardSigmoid(x, alpha=alpha, beta=beta))


def _clip(n: Network, x: Value, low: float, high: float) -> Value:
    """Engines disagree on bounds that cross."""
    return n.Clip(x, low, high) if low <= high else n.Min(n.Max(x, low), high)


# Each takes the input, and then the layer's parameters.
_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "ReLU": lambda n, x, slope=0: n.LeakyRelu(x, alpha=slope) if slope else n.Relu(x),
    "TanH": lambda n, x: n.Tanh(x),
    "Sigmoid": lambda n, x: n.Sigmoid(x),
    "Swish": lambda n, x: n.Silu(x),
    "HardSigmoid": lambda n, x, alpha, beta: n.HardSigmoid(x, alpha=alpha, beta=beta),
    "HardSwish": _hard_swish,
    "Clip": _clip,
    "ELU": lambda n, x, alpha: n.Elu(x, alpha=alpha),
    "Mish": lambda n, x: n.Mish(x),
    "Softplus": lambda n, x: n.Softplus(x),
    "GELU": lambda n, x, fast: n.Gelu(x, approximate="tanh" if fast else "none"),
    "Erf": lambda n, x: n.Erf(x),
    "Dropout": lambda n, x, scale: n.Identity(x) if scale == 1 else n.Mul(x, scale),
}
# By activation_type from 1, with the number of activation_params.
_FUSED = (("ReLU", 0), ("ReLU", 1), ("Clip", 2), ("Sigmoid", 0), ("Mish", 0), ("HardSwish", 2))


def activated(n: Network, x: Value, p: Params) -> Value:
    if not p.activation_type:
        return x
    layer, count = _FUSED[p.activation_type - 1]
    return _ACTIVATIONS[layer](n, x, *p.activation_params[:count])


def _activation(layer: str, n: Network, p: Params, x: Array) -> Value:
    return _ACTIVATIONS[layer](n, x[None], *p.values())


def _log_sum_exp(n: Network, a: Value, b: Value) -> Value:
    gap = n.Where(n.Equal(a, b), 0, n.Neg(n.Abs(n.Sub(a, b))))
    return n.Add(n.Max(a, b), n.Softplus(gap))


def _test(operator: str) -> Callable[..., Value]:
    return lambda n, *xs: n.Cast(n.add(operator, *xs), to=n.dtype)


# By the names of Elemwise's modes and of UnaryOp's and BinaryOp's operations.
_SAME_NAME = (
    "Relu Abs Acos Asin Atan Ceil Cos Exp Expm1 Floor Log Log10 Log1p Sigmoid Sin Tanh Add Max Min "
    "Mul Pow Sub Atan2 Erf Erfinv Erfc Not And Or Xor Silu Sinh Cosh Asinh Acosh Atanh Tan Softplus "
    "Sqrt Square Sign Rsqrt Reciprocal Trunc Remainder"
)
_RENAMED = {name.lower(): name for name in _SAME_NAME.split()} | {
    "negate": "Neg",
    "true_div": "Div",
    "rint": "Round",
    "round": "RoundAway",
    "h_swish": "HardSwish",
    "shl": "LeftShift",
    "shr": "RightShift",
}
_FORMULAS: dict[str, Callable[..., Value]] = {
    "floor_div": lambda n, a, b: n.add("FloorDiv" if n.dtype in FORMATS else "IntFloorDiv", a, b),
    "mod": lambda n, a, b: n.Mod(a, b, fmod=int(n.dtype in FORMATS)),
    "gelu": lambda n, a: n.Gelu(a, approximate="none"),
    "relu6": lambda n, a: n.Clip(a, 0, 6),
    "hsigmoid": lambda n, a: n.HardSigmoid(a, alpha=1 / 6, beta=0.5),
    "logsigmoid": lambda n, a: n.Neg(n.Softplus(n.Neg(a))),
    "log_sum_exp": _log_sum_exp,
    "lt": _test("Less"),
    "leq": _test("LessOrEqual"),
    "eq": _test("Equal"),
    "neq": _test("NotEqual"),
    "isnan": _test("IsNaN"),
    "isinf": _test("IsInf"),
    "abs_grad": lambda n, a, b: n.Where(n.Greater(a, 0), b, n.Neg(b)),
    "switch_gt0": lambda n, a, b: n.Where(n.Greater(a, 0), b, 0),
    "cond_leq_mov": lambda n, a, b, c: n.Where(n.LessOrEqual(a, b), c, 0),
    "cond_lt_mov": lambda n, a, b, c: n.Where(n.Less(a, b), c, 0),
    "prelu": lambda n, a, b: n.Where(n.Greater(a, 0), a, n.Mul(a, b)),
    "clip": lambda n, a, b, c: n.Where(n.LessOrEqual(a, b), b, n.Min(a, c)),
    "sigmoid_grad": lambda n, a, b: n.Mul(n.Mul(a, n.Sub(1, a)), b),
    "tanh_grad": lambda n, a, b: n.Mul(n.Sub(1, n.Mul(a, a)), b),
    "softplus_grad": lambda n, a, b: n.Mul(n.Sigmoid(a), b),
    "fuse_mul_add3": lambda n, a, b, c: n.Add(n.Mul(a, b), c),
    "fuse_mul_add4": lambda n, a, b, c, d: n.Add(n.Mul(a, b), n.Mul(c, d)),
    "fuse_add_relu": lambda n, a, b: n.Relu(n.Add(a, b)),
    "fuse_add_sigmoid": lambda n, a, b: n.Sigmoid(n.Add(a, b)),
    "fuse_add_tanh": lambda n, a, b: n.Tanh(n.Add(a, b)),
    "fuse_add_h_swish": lambda n, a, b: n.HardSwish(n.Add(a, b)),
}


def _operation(n: Network, name: str, *xs: Value) -> Value:
    if n.dtype == "bool" and name not in ("not", "and", "or", "xor", "eq"):
        raise Unsupported(f"{n.engine} has no {name.upper()} of bools")
    if name in _FORMULAS:
        return _FORMULAS[name](n, *xs)
    return n.add(_RENAMED.get(name, name.upper()), *xs)


def _lined_up(xs: Any, align: Callable[..., Any]) -> list[Array]:
    return [x.reshape(1, *shape) for x, shape in zip(xs, align([x.shape for x in xs]), strict=True)]


def _binary(n: Network, p: Params, *xs: Array) -> Value:
    name, order = elemwise.binary_operation(p)
    operands: list[Value] = [*_lined_up(xs, elemwise.ncnn_aligned), *[p.b] * p.with_scalar]
    return _operation(n, name, *operands[::order])


def _eltwise(n: Network, p: Params, *xs: Array) -> Value:
    terms = [times(n, x[None], c) for x, c in zip(xs, p.coeffs or [1] * len(xs), strict=True)]
    return n.Eltwise(*terms, how=("Mul", "Add", "Max")[p.op_type])


def _shaped(n: Network, y: Value) -> Value:
    """Back from an `image`, which joins the middle axes of four."""
    return n.Reshape(y, n.output_shapes[0]) if len(n.output_shapes[0]) == 4 else y


def _scale(n: Network, p: Params, x: Array, scale_data: Array, bias_data: Any = None) -> Value:
    if p.scale_data_size == FROM_INPUT:
        return n.Mul(x[None], channels(scale_data, x.ndim + 1))
    return _shaped(n, n.Scale(image(x), scale_data, bias_data))


def _batch_norm(n: Network, p: Params, x: Array, **w: Array) -> Value:
    variance = np.where(w["var_data"] + p.eps == 0, ZERO_DEVIATION**2 - p.eps, w["var_data"])
    weights = w["slope_data"], w["bias_data"], w["mean_data"], variance
    return _shaped(n, n.BatchNormalization(image(x), *weights, epsilon=p.eps))


def _prelu(n: Network, p: Params, x: Array, slope_data: Array) -> Value:
    return _shaped(n, n.ChannelRelu(image(x), np.resize(slope_data, len(x))))


def to_int8(n: Network, x: Value, scale: Value) -> Value:
    """ncnn multiplies, rounds ties away and stops at −127. QuantizeLinear does none of the three."""
    scaled = n.Mul(x, scale)
    number = n.Where(n.Equal(scaled, scaled), scaled, 0)
    return n.Cast(n.RoundAway(n.Clip(number, -LARGEST, LARGEST)), to="int8")


def dequantized(n: Network, sums: Value, scale: Value, bias: Value) -> Value:
    y = n.Mul(n.Cast(sums, to=n.dtype), scale)
    return y if bias is None else n.Add(y, bias)


def _dequantize(n: Network, p: Params, x: Array, scale_data: Array, bias_data: Any = None) -> Value:
    bias = None if bias_data is None else channels(bias_data, x.ndim + 1)
    return dequantized(n, x[None], channels(scale_data, x.ndim + 1), bias)


def _requantize(n: Network, p: Params, x: Array, **w: Array) -> Value:
    y = activated(n, _dequantize(n, p, x, w["scale_in_data"], w.get("bias_data")), p)
    return to_int8(n, y, channels(w["scale_out_data"], x.ndim + 1))


TRANSLATIONS: dict[str, Callable[..., Value]] = {
    **{layer: partial(_activation, layer) for layer in _ACTIVATIONS},
    "Elemwise": lambda n, p, *xs: _operation(
        n, p.mode.lower(), *_lined_up(xs, elemwise.numpy_aligned)
    ),
    "UnaryOp": lambda n, p, x: _operation(n, elemwise.UNARY[p.op_type], x[None]),
    "BinaryOp": _binary,
    "Eltwise": _eltwise,
    "Scale": _scale,
    "Bias": lambda n, p, x, bias_data: n.Add(x[None], channels(bias_data, x.ndim + 1)),
    "PReLU": _prelu,
    "BatchNorm": _batch_norm,
    "Cast": lambda n, p, x: n.Cast(x[None], to=cast.TYPES[p.type_to] or n.dtype),
    "Quantize": lambda n, p, x, scale_data: to_int8(n, x[None], channels(scale_data, x.ndim + 1)),
    "Dequantize": _dequantize,
    "Requantize": _requantize,
}
