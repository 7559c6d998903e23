"""Operators on quantised tensors, ONNX's and onnxruntime's: dequantise, compute, quantise."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from workbench.errors import require
from workbench.models.readers.onnx_call import Call
from workbench.models.readers.onnx_layers import MAPPINGS
from workbench.models.readers.onnx_windows import average_pool
from workbench.numerics.arrays import Array
from workbench.testcases.oracle import values

Operator = Callable[[Call], Any]

# For each operator with a quantised output, the place of its scale. The zero point comes next.
OUTPUT_SCALES = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"), 3),
    **dict.fromkeys(("QLinearGlobalAveragePool", "QLinearAveragePool"), 3),
    "QLinearConcat": 0,
    "QGemm": 7,
}


def dequantized(x: Array, scale: Any, zero: Any, axis: int = -1) -> Array:
    def along(each: Any) -> Array:
        each = np.asarray(each, np.float64)
        return each.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if each.ndim == 1 else each

    if not x.ndim:
        return dequantized(x[None], scale, zero)[0]
    return (x.astype(np.float64) - along(0 if zero is None else zero)) * along(scale)


def quantized(y: Array, scale: Any, zero: Any, dtype: Any) -> Array:
    levels = np.rint(y / np.float64(scale.item())) + (0 if zero is None else zero.item())
    return np.nan_to_num(levels).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def _operand(call: Call, place: int, axis: int = -1) -> Array:
    return dequantized(call[place], call[place + 1], call[place + 2], axis)


def _requantizing(function: Operator) -> Operator:
    def operator(call: Call) -> Array:
        y, place = function(call), OUTPUT_SCALES[call.operator]
        if call[place] is None:
            return y
        like = call[0] if call[place + 1] is None else call[place + 1]
        return quantized(y, call[place], call[place + 1], like.dtype)

    return operator


def _convolved(call: Call, *operands: Array | None) -> Array:
    work = MAPPINGS["Conv"](replace(call, operator="Conv", operands=operands))
    require(work, "this form of convolution is not supported.")
    assert work
    return work.assemble([values(case) for case in work.cases])[0]


def _linear_conv(call: Call) -> Array:
    bias = None if call[8] is None else call[8] * (call[1] * call[4]).ravel()
    return _convolved(call, _operand(call, 0), _operand(call, 3, 0), bias)


def _conv_integer(call: Call) -> Array:
    x, w = dequantized(call[0], 1, call[2]), dequantized(call[1], 1, call[3], 0)
    return np.rint(_convolved(call, x, w)).astype(np.int32)


def _matmul_integer(call: Call) -> Array:
    a, b = dequantized(call[0], 1, call[2], -2), dequantized(call[1], 1, call[3])
    return np.asarray(a @ b).astype(np.int32)


def _gemm(call: Call) -> Array:
    given = call.attributes
    a, b = _operand(call, 0), _operand(call, 3, 0 if given.get("transB") else 1)
    y = (a.T if given.get("transA") else a) @ (b.T if given.get("transB") else b)
    return given.get("alpha", 1.0) * (y if call[6] is None else y + call[6] * call[1] * call[4])


def _pooled(call: Call) -> Array:
    x, is_last = _operand(call, 0), call.attributes.get("channels_last")
    x = np.moveaxis(x, -1, 1) if is_last else x
    if call.operator == "QLinearAveragePool":
        y = average_pool(replace(call, operands=[x]))
    else:
        y = x.mean(tuple(range(2, x.ndim)), keepdims=True)
    return np.moveaxis(y, 1, -1) if is_last else y


def _softmax(call: Call) -> Array:
    x, axis = _operand(call, 0), call.attributes.get("axis", -1)
    is_one_axis = call.attributes.get("opset", 13) >= 13
    return softmax(x, axis if is_one_axis else tuple(range(axis % x.ndim, x.ndim)))


def _leaky(call: Call) -> Array:
    x = _operand(call, 0)
    return np.where(x < 0, x * call.attributes.get("alpha", 0.01), x)


def _concat(call: Call) -> Array:
    parts = [_operand(call, place) for place in range(2, len(call.operands), 3)]
    return np.concatenate(parts, call.attributes["axis"])


def _plus(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + bias


def _dynamic_matmul(call: Call) -> Array:
    x = call[0].astype(np.float32)
    low, high = min(x.min(), 0), max(x.max(), 0)
    scale = np.float32((high - low) / 255 or 1)
    zero = np.rint(-low / scale)
    a = dequantized(quantized(x, scale, zero, np.uint8), scale, zero)
    return _plus(a @ _operand(call, 1), call[4])


def _integers_to_float(call: Call) -> Array:
    a, b = dequantized(call[0], call[2], call[4]), dequantized(call[1], call[3], call[5])
    return _plus(a @ b, call[6])


def _matmul_n_bits(call: Call) -> Array:
    """With exact activations, as at accuracy_level 0. At level 4 onnxruntime rounds them to int8."""
    k, n, block = (call.attributes[name] for name in ("K", "N", "block_size"))
    bits = call.attributes.get("bits", 4)
    require(
        bits in (2, 4, 8) and call[4] is None, "only 2, 4 or 8 bits with no g_idx are supported."
    )

    def unpacked(data: Array) -> Array:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        return ((data.reshape(n, -1, 1) >> shifts) & (2**bits - 1)).reshape(n, -1)

    codes, scales, zeros = (
        unpacked(call[1]).reshape(n, -1, block),
        call[2].reshape(n, -1, 1),
        call[3],
    )
    if zeros is None:
        zeros = 2 ** (bits - 1)
    else:
        zeros = unpacked(zeros) if zeros.dtype == np.uint8 else zeros.reshape(n, -1)
        zeros = zeros[:, : codes.shape[1], None]
    weights = ((codes.astype(np.float64) - zeros) * scales).reshape(n, -1)[:, :k]
    return _plus(call[0] @ weights.T, call[5])


STANDARD: dict[str, Operator] = {
    "QLinearConv": _requantizing(_linear_conv),
    "ConvInteger": _conv_integer,
    "MatMulInteger": _matmul_integer,
}
RUNTIME: dict[str, Operator] = {
    "QLinearAdd": _requantizing(lambda call: _operand(call, 0) + _operand(call, 3)),
    "QLinearMul": _requantizing(lambda call: _operand(call, 0) * _operand(call, 3)),
    "QLinearSigmoid": _requantizing(lambda call: expit(_operand(call, 0))),
    "QLinearLeakyRelu": _requantizing(_leaky),
    "QLinearSoftmax": _requantizing(_softmax),
    "QLinearGlobalAveragePool": _requantizing(_pooled),
    "QLinearAveragePool": _requantizing(_pooled),
    "QLinearConcat": _requantizing(_concat),
    "QGemm": _requantizing(_gemm),
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "MatMulIntegerToFloat": _integers_to_float,
    "MatMulNBits": _matmul_n_bits,
}
QUANTIZED = {
    *(*STANDARD, *RUNTIME, *OUTPUT_SCALES),
    *("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"),
}
