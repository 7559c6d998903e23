"""onnx.reference, with our own version of each operator that it lacks or gets wrong.

It mostly knows an operator's latest meaning. tests/files/test_onnx_operators.py holds every
version of every operator against onnxruntime.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from onnx import helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from scipy.special import erf, log_softmax, softmax

from workbench.errors import require
from workbench.models.readers.onnx_call import Call
from workbench.models.readers.onnx_fused import FUSED
from workbench.models.readers.onnx_loops import Loop, Scan
from workbench.models.readers.onnx_quantized import RUNTIME, STANDARD
from workbench.models.readers.onnx_recurrent import recurrent
from workbench.models.readers.onnx_resize import resize
from workbench.models.readers.onnx_windows import average_pool, conv_transpose, lp_pool, max_pool
from workbench.numerics.arrays import Array

Operator = Callable[[Call], Any]
RUNTIME_DOMAIN = "com.microsoft"


def _stock(call: Call, opset: int, outputs: int = 1, **attributes: Any) -> tuple[Any, ...]:
    """What onnx.reference makes of the call at that opset. `attributes` are defaults."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(call.operands)]
    made = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(call.operator, names, made, **{**attributes, **call.attributes})
    feeds = dict(zip(names, call.operands, strict=True))
    graph = helper.make_graph([node], "node", [], [])
    return tuple(ReferenceEvaluator(graph, opsets={"": opset}).run(made, feeds))


def _over_the_rest(function: Callable[[Array, int], Array]) -> Operator:
    """Over all the axes from `axis` on, and not along that one alone."""

    def operator(call: Call) -> Array:
        x, axis = call[0], call.attributes.get("axis", 1)
        rows = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
        return function(rows, 1).reshape(x.shape) if x.size else x

    return operator


def _hardmax(x: Array, axis: int) -> Array:
    return (np.arange(x.shape[axis]) == x.argmax(axis, keepdims=True)).astype(x.dtype)


def _from_axis(operand: Array, axis: int, x: Array) -> Array:
    """Lined up with x from that axis on, where numpy would line up their last axes."""
    return operand.reshape(operand.shape + (1,) * (x.ndim - axis - operand.ndim))


def _early_broadcast(call: Call) -> Any:
    a, b = call[0], call[1]
    if "axis" in call.attributes or (call.operator == "PRelu" and b.ndim == 1):
        b = _from_axis(b, call.attributes.get("axis", 1) % a.ndim, a)
    return _stock(replace(call, operands=[a, b], attributes={}), 7)


def _batch_norm(call: Call) -> Any:
    x = call[0]
    if call.attributes.get("training_mode"):
        return _stock(call, call.opset, outputs=3)
    scale, bias, mean, variance = (_from_axis(call[i], 1, x) for i in range(1, 5))
    return scale * (x - mean) / np.sqrt(variance + call.attributes.get("epsilon", 1e-5)) + bias


def _group_norm(call: Call) -> Array:
    x, given = call[0], call.attributes
    groups = x.reshape(len(x), given["num_groups"], -1)
    deviation = np.sqrt(groups.var(2, keepdims=True) + given.get("epsilon", 1e-5))
    y = ((groups - groups.mean(2, keepdims=True)) / deviation).reshape(x.shape)
    # Before opset 21 there is a scale and a bias for each group, not for each channel.
    repeats = x.shape[1] // given["num_groups"] if call.opset < 21 else 1
    scale, bias = (_from_axis(call[i].repeat(repeats), 1, x) for i in (1, 2))
    return y * scale + bias


def _grid_sample(call: Call) -> Any:
    """At a border onnx.reference clamps a cubic's centre, not its taps. A wider border hides that."""
    x, grid, given = call[0], call[1], call.attributes
    if given.get("padding_mode") == "border" and "cubic" in given.get("mode", ""):
        spans = np.array(x.shape[:1:-1], grid.dtype) - given.get("align_corners", 0)
        x = np.pad(x, [(0, 0)] * 2 + [(2, 2)] * len(spans), "edge")
        grid = grid * spans / (spans + 4)
    return _stock(replace(call, operands=[x, grid]), call.opset)


def _slice(call: Call) -> Array:
    x, starts, ends, given = call[0], call[1], call[2], call.attributes
    axes, steps = call[3], call[4]
    if call.opset < 10:
        starts, ends, axes = given["starts"], given["ends"], given.get("axes")
    spans = [slice(None)] * x.ndim
    for i, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis = i if axes is None else axes[i]
        # Going backward from before the first element, ONNX takes that element and Python none.
        spans[axis] = slice(
            max(int(start), -x.shape[axis]), end, None if steps is None else steps[i]
        )
    return x[*spans]


def _seeded(call: Call) -> Any:
    """Every run must draw the same numbers, or the draw would count as the precision's error."""
    return _stock(call, call.opset, seed=float(zlib.crc32(call.output.encode()) >> 8))


def _axes(call: Call) -> Any:
    return tuple(call.attributes.get("axes", ())) or None


_EARLY_BINARY = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater")
_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")

# Ours is used before the opset that heads its table.
_BEFORE: dict[float, dict[str, Operator]] = {
    7: dict.fromkeys((*_EARLY_BINARY, "PRelu"), _early_broadcast),
    13: {
        "Softmax": _over_the_rest(softmax),
        "LogSoftmax": _over_the_rest(log_softmax),
        "Hardmax": _over_the_rest(_hardmax),
        "Squeeze": lambda call: np.squeeze(call[0], _axes(call)),
        "Unsqueeze": lambda call: np.expand_dims(call[0], _axes(call)),
    },
    16: {
        "RoiAlign": lambda call: _stock(
            call, 16, coordinate_transformation_mode="output_half_pixel"
        )
    },
    19: {"DequantizeLinear": lambda call: _stock(call, 19)},
    math.inf: {
        "AveragePool": average_pool,
        "BatchNormalization": _batch_norm,
        "ConvTranspose": conv_transpose,
        "GridSample": _grid_sample,
        "GroupNormalization": _group_norm,
        "LpPool": lp_pool,
        "MaxPool": max_pool,
        "Scatter": lambda call: _stock(replace(call, operator="ScatterElements"), 11),
        "Slice": _slice,
        "Erf": lambda call: erf(call[0]).astype(call[0].dtype),  # onnx's is slow, and in float32
        "Softsign": lambda call: call[0] / (1 + np.abs(call[0])),
        **dict.fromkeys(("Resize", "Upsample"), resize),
        **dict.fromkeys(("RNN", "GRU", "LSTM"), recurrent),
        **dict.fromkeys(_RANDOM, _seeded),
        **STANDARD,
    },
}


class _Ours(OpRun):
    op_schema = None  # which would add the latest version's default attributes
    function: Operator

    def _run(self, *operands: Any, **attributes: Any) -> tuple[Array, ...]:
        given = {name: value for name, value in attributes.items() if value is not None}
        call = Call(self.op_type, operands, given, self.run_params["opsets"][""], self.output[0])
        made = type(self).function(call)
        made = made if isinstance(made, tuple) else (made,)
        require(
            not any(self.output[len(made) :]),
            "its outputs for training, or its state, are not supported.",
        )
        return tuple(map(np.asarray, made[: len(self.output)]))


@cache
def _operators(opset: int) -> list[type[OpRun]]:
    runtimes: list[type[OpRun]] = [
        type(name, (_Ours,), {"function": function, "op_domain": RUNTIME_DOMAIN})
        for name, function in (FUSED | RUNTIME).items()
    ]
    standard: list[type[OpRun]] = [
        type(name, (_Ours,), {"function": function})
        for before, table in _BEFORE.items()
        for name, function in table.items()
        if opset < before
    ]
    return [Loop, Scan, *runtimes, *standard]


class Evaluator(ReferenceEvaluator):
    """Subgraphs and functions get an evaluator of the same class, and so our operators too."""

    def __init__(self, proto: Any, opsets: Any = None, **keywords: Any) -> None:
        versions = opsets or {each.domain: each.version for each in proto.opset_import}
        keywords["new_ops"] = _operators(versions.get("", 1))
        super().__init__(proto, opsets, **keywords)
