"""The translations' operators as MNN's, in the layouts that its converter gives them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from workbench.backends.engines.mnn_file import OP_TYPES, Table, byte, table
from workbench.backends.engines.network import Network, Value
from workbench.errors import Unsupported
from workbench.numerics.arrays import Array

NCHW, NC4HW4 = byte(0), byte(2)
_FROM_ONNX = byte(3)
_TYPES = {"float32": 1, "int32": 3, "bool": 3, "int8": 6}
_IN_ORDER = (
    "Abs Neg Floor Ceil Square Sqrt Rsqrt Exp Log Sin Cos Tan Asin Acos Atan Reciprocal Log1p Bnll"
    " Acosh Sinh Asinh Atanh Sign RoundAway Cosh Erf Erfc Erfinv Expm1 Sigmoid Tanh HardSwish"
    " GeluTanh GeluErf Silu"
)
_UNARY = {name: code for code, name in enumerate(_IN_ORDER.split())}
_BINARY = {
    "Add": 0, "Sub": 1, "Mul": 2, "Pow": 6, "Div": 7, "Min": 8, "Max": 9, "Greater": 10, "Less": 12,
    "FloorDiv": 13, "IntFloorDiv": 13, "Equal": 15, "LessOrEqual": 16, "FloorMod": 17, "Fmod": 19,
    "Atan2": 20, "Or": 21, "NotEqual": 22, "And": 23, "Xor": 26, "LeftShift": 27, "RightShift": 28,
}  # fmt: skip
_REDUCTIONS = {"Sum": 0, "Mean": 3, "Max": 4, "Min": 5, "Prod": 6}


@dataclass
class Net:
    """An MNN network in the making. `packed` names its tensors that are in NC4HW4."""

    dtype: str
    ops: list[Table] = field(default_factory=list)
    tensors: list[str] = field(default_factory=list)
    packed: set[str] = field(default_factory=set)
    used: list[str] = field(default_factory=list)  # for the report

    def op(
        self,
        kind: str,
        main: Table | None,
        *xs: Value,
        layout: Any = NCHW,
        rest: Sequence[Value] = (),
        outputs: int = 0,
        label: str = "",
    ) -> Value:
        """`xs` take the `layout`; with None they keep NC4HW4 if all have it. The `rest` are plain."""
        if layout is None:
            tensors = [x for x in xs if isinstance(x, str) or x.ndim]
            is_packed = tensors and all(isinstance(x, str) and x in self.packed for x in tensors)
            layout = NC4HW4 if is_packed else NCHW
        inputs = [*(self.laid_out(x, layout) for x in xs), *(self.laid_out(x, NCHW) for x in rest)]
        names = self._append(kind, main, inputs, outputs or 1, layout)
        self.used.append(label or kind)
        return names if outputs else names[0]

    def _append(
        self, kind: str, main: Table | None, inputs: Sequence[str], outputs: int, layout: Any
    ) -> list[str]:
        indices = list(range(len(self.tensors), len(self.tensors) + outputs))
        names = [f"t{index}" for index in indices]
        self.tensors += names
        self.packed.update(names if layout == NC4HW4 else ())
        self.ops.append(
            table(
                "Op",
                inputIndexes=[self.tensors.index(name) for name in inputs],
                main_type=main and main.union_type,
                main=main,
                name=names[0],
                outputIndexes=indices,
                type=OP_TYPES[kind],
                defaultDimentionFormat=NCHW,
            )
        )
        return names

    def input(self, x: Array) -> str:
        main = table("Input", dims=x.shape, dtype=element_type(x.dtype.name), dformat=NCHW)
        return self._append("Input", main, (), 1, NCHW)[0]

    def laid_out(self, x: Value, layout: Any) -> str:
        if not isinstance(x, str):
            is_float = x.dtype.kind == "f"
            data = (
                {"dataType": 1, "float32s": x.ravel()}
                if is_float
                else {"dataType": 3, "int32s": x.ravel()}
            )
            blob = table("Blob", dims=x.shape, dataFormat=NCHW, **data)
            name = self._append("Const", blob, (), 1, NCHW)[0]
            return self.laid_out(name, layout) if x.ndim else name
        source = NC4HW4 if x in self.packed else NCHW
        if source == layout:
            return x
        main = table("TensorConvertInfo", source=source, dest=layout)
        return self._append("ConvertTensor", main, [x], 1, layout)[0]


def element_type(dtype: str) -> int:
    if dtype not in _TYPES:
        raise Unsupported(f"MNN has no {dtype} tensors")
    return _TYPES[dtype]


def _unary(name: str, net: Net, x: Value) -> Value:
    if net.dtype != "float32" and name not in ("Abs", "Neg", "Square", "Sign"):
        raise Unsupported(f"MNN has no {name} of {net.dtype}")
    return net.op("UnaryOp", table("UnaryOp", opType=_UNARY[name]), x, layout=None, label=name)


def _binary(name: str, net: Net, a: Value, b: Value) -> Value:
    # Only floats are packed, and a comparison gives integers.
    layout = NCHW if name in ("Greater", "Less", "Equal", "LessOrEqual", "NotEqual") else None
    main = table("BinaryOp", opType=_BINARY[name])
    return net.op("BinaryOp", main, a, b, layout=layout, label=name)


def _relu(net: Net, x: Value, alpha: float = 0.0) -> Value:
    if net.dtype != "float32":
        return _binary("Max", net, x, np.array(0))
    return net.op("ReLU", table("Relu", slope=float(alpha)), x, layout=None)


def _clip(net: Net, x: Value, low: Array, high: Array) -> Value:
    if net.dtype != "float32":
        return _binary("Min", net, _binary("Max", net, x, low), high)
    return net.op(
        "ReLU6", table("Relu6", minValue=float(low), maxValue=float(high)), x, layout=None
    )


def _softplus(net: Net, x: Value) -> Value:
    """As MNN.expr.softplus and its converter make it."""
    return _unary("Log", net, _binary("Add", net, _unary("Exp", net, x), np.array(1.0)))


def _eltwise(net: Net, *xs: Value, how: str) -> Value:
    main = table("Eltwise", type=byte(("Mul", "Add", "Max").index(how)))
    return net.op("Eltwise", main, *xs, layout=None, label=f"Eltwise {how}")


def _scale(net: Net, x: Value, scale: Array, bias: Array | None = None) -> Value:
    bias = np.zeros(len(scale)) if bias is None else bias
    main = table("Scale", channels=len(scale), scaleData=scale, biasData=bias)
    return net.op("Scale", main, x, layout=NC4HW4)


def _convolution(
    kind: str, net: Net, x: Value, weight: Value, bias: Value = None, *, shape: Any, **a: Any
) -> Value:
    """`shape` is that of the weights."""
    group, is_transposed = a["group"], kind == "Deconvolution"
    inputs, outputs = (shape[1] * group, shape[0])[:: -1 if is_transposed else 1]
    counts = {"inputCount": inputs, "outputCount": outputs}
    bias = np.zeros(outputs) if bias is None else bias
    is_fed = isinstance(weight, str)
    if len(shape) == 5:
        window = {"dilates": a["dilations"], "strides": a["strides"], "kernels": a["kernel_shape"]}
        common = table("Convolution3DCommon", **window, pads=a["pads"], **counts)
        main = table("Convolution3D", common=common, weight=weight.ravel(), bias=bias)
        return net.op("Convolution3D", main, x, layout=NC4HW4)
    is_depthwise = 1 < group == inputs == outputs
    if group > 1 and (is_fed or is_transposed) and not is_depthwise:  # its converter splits these
        parts = (
            _split(net, each, np.full(group, length // group), axis, group)
            if isinstance(each, str)
            else np.split(each, group)
            for each, length, axis in ((x, inputs, 1), (weight, shape[0], 0), (bias, outputs, 0))
        )
        a |= {"group": 1, "shape": (shape[0] // group, *shape[1:])}
        return _concat(
            net, *(_convolution(kind, net, *each, **a) for each in zip(*parts, strict=True)), axis=1
        )
    names = {"kernel": "kernel_shape", "stride": "strides", "dilate": "dilations"}
    window = {f"{k}{axis}": int(a[v][i]) for k, v in names.items() for i, axis in enumerate("YX")}
    window |= {"pads": a["pads"], "outPads": a.get("output_padding")}
    common = table("Convolution2DCommon", **window, group=group, **counts)
    stored = {} if is_fed else {"weight": weight.ravel(), "bias": bias}
    main, kind = table("Convolution2D", common=common, **stored), kind + "Depthwise" * is_depthwise
    return net.op(kind, main, x, layout=NC4HW4, rest=(weight, bias) if is_fed else ())


def _dense(net: Net, x: Value, weight: Array, bias: Value = None) -> Value:
    """Its converter makes a convolution of it."""
    rows = _reshape(net, x, (-1, weight.shape[1], 1, 1))
    window = dict.fromkeys(("kernel_shape", "strides", "dilations"), (1, 1))
    y = _convolution(
        "Convolution", net, rows, weight, bias, shape=weight.shape, group=1, pads=(0,) * 4, **window
    )
    return _reshape(net, y, (-1, len(weight)))


def _pool(kind: int, net: Net, x: Value, count_include_pad: int = 0, **a: Any) -> Value:
    fields: dict[str, Any] = {"isGlobal": True}
    if a:
        (height, width), (down, across) = a["kernel_shape"], a["strides"]
        fields = {"kernelX": width, "kernelY": height, "strideX": across, "strideY": down}
        fields |= {"pads": a["pads"], "ceilModel": False, "countType": byte(2 - count_include_pad)}
    label = f"{'Global' * (not a)}{('Max', 'Average')[kind]}Pool"
    return net.op(
        "Pooling", table("Pool", type=byte(kind), **fields), x, layout=NC4HW4, label=label
    )


def _resize(
    net: Net, x: Value, target: Array, mode: str, coordinate_transformation_mode: str
) -> Value:
    places = {"align_corners": 1, "half_pixel": 2, "asymmetric": 4}[coordinate_transformation_mode]
    main = table(
        "Interp",
        resizeType=1 + ("nearest", "linear", "cubic").index(mode),
        alignCorners=places == 1,
        halfPixelCenters=places == 2,
        ctm=byte(places),
    )
    return net.op("Interp", main, x, layout=NC4HW4, rest=[target], label=f"Interp {mode}")


def _layer_norm(net: Net, x: Value, gamma: Array, beta: Any = None, *, epsilon: float) -> Value:
    is_rms = beta is None
    weights = {"gamma": gamma, "beta": np.zeros(len(gamma)) if is_rms else beta}
    main = table("LayerNorm", axis=[-1], epsilon=epsilon, **weights, useRMSNorm=is_rms)
    return net.op("LayerNorm", main, x, label="RMSNorm" if is_rms else "")


def _reduce(name: str, net: Net, x: Value, axes: Array) -> Value:
    main = table("ReductionParam", operation=byte(_REDUCTIONS[name]), dim=axes, keepDims=True)
    return net.op("Reduction", main, x, label=f"Reduce{name}")


def _pad(net: Net, x: Value, pads: Array, *value: Array, mode: str = "constant") -> Value:
    main = table("PadParam", mode=byte({"constant": 0, "reflect": 1, "edge": 3}[mode]))
    return net.op("Padding", main, x, layout=None, rest=[pads.reshape(2, -1).T.ravel(), *value])


def _reshape(net: Net, x: Value, shape: Any) -> Value:
    return net.op("Reshape", table("Reshape", dims=shape, dimType=NCHW), x)


def _split(net: Net, x: Value, lengths: Array, axis: int, outputs: int) -> Value:
    if outputs == 1:
        return [net.op("Identity", None, x, layout=None)]
    main = table("Slice", axis=axis, slicePoints=lengths, sourceType=byte(1))  # 1: they are lengths
    return net.op("Slice", main, x, layout=None, outputs=outputs)


def _concat(net: Net, *xs: Value, axis: int) -> Value:
    return net.op("Concat", table("Axis", axis=axis), *xs, layout=None)


def _slice(net: Net, x: Value, starts: Array, ends: Array, axes: Array) -> Value:
    main = table("StridedSliceParam", fromType=1)
    return net.op("StridedSlice", main, x, layout=None, rest=[starts, ends, axes, axes * 0 + 1])


def _cast(net: Net, x: Value, to: str) -> Value:
    return net.op("Cast", table("CastParam", dstT=element_type(to)), x)


def _matmul(net: Net, a: Value, b: Value, transA: int = 0, transB: int = 0) -> Value:
    return net.op("MatMul", table("MatMul", transposeA=bool(transA), transposeB=bool(transB)), a, b)


OPERATORS: dict[str, Callable[..., Value]] = {
    **{name: partial(_unary, name) for name in _UNARY},
    **{name: partial(_binary, name) for name in _BINARY},
    **{f"Reduce{name}": partial(_reduce, name) for name in _REDUCTIONS},
    **dict.fromkeys(("Relu", "LeakyRelu"), _relu),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
    **dict.fromkeys(("MaxPool", "GlobalMaxPool"), partial(_pool, 0)),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool"), partial(_pool, 1)),
    "Not": lambda net, x: _binary("Equal", net, x, np.array(0)),
    "Mod": lambda net, a, b, fmod: _binary("Fmod" if fmod else "FloorMod", net, a, b),
    "Gelu": lambda net, x, approximate: _unary(
        "GeluErf" if approximate == "none" else "GeluTanh", net, x
    ),
    "Clip": _clip,
    "Softplus": _softplus,
    "Elu": lambda net, x, alpha: net.op("ELU", table("ELU", alpha=alpha), x, layout=None),
    "ChannelRelu": lambda net, x, slope: net.op(
        "PReLU", table("PRelu", slopeCount=len(slope), slope=slope), x, layout=NC4HW4
    ),
    "Where": lambda net, *xs: net.op("Select", None, *xs),
    "Eltwise": _eltwise,
    "Scale": _scale,
    "Cast": _cast,
    "Conv": partial(_convolution, "Convolution"),
    "ConvTranspose": partial(_convolution, "Deconvolution"),
    "Dense": _dense,
    "MatMul": _matmul,
    "Resize": _resize,
    "LRN": lambda net, x, size, **a: net.op(
        "LRN", table("LRN", localSize=size, **a), x, layout=NC4HW4
    ),
    "Softmax": lambda net, x, axis: net.op("Softmax", table("Axis", axis=axis), x, layout=None),
    "Identity": lambda net, x: net.op("Identity", None, x, layout=None),
    "Reshape": _reshape,
    "Transpose": lambda net, x, perm: net.op(
        "Permute", table("Permute", dims=perm), x, layout=None
    ),
    "Tile": lambda net, x, repeats: net.op("Tile", None, x, layout=None, rest=[repeats]),
    "DepthToSpace": lambda net, x, blocksize, mode: net.op(
        "DepthToSpace",
        table("DepthSpaceParam", blockSize=blocksize, mode=byte(mode == "CRD")),
        x,
        layout=None,
    ),
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "Concat": _concat,
}


def built(network: Network, names: Sequence[str], pack: bool) -> tuple[Net, list[str], list[str]]:
    """The net, with its names for the inputs and outputs. With `pack`, images come in NC4HW4."""
    net, values = Net(network.dtype), {}
    inputs = [net.input(x) for x in network.feeds.values()]
    for (name, x), fed in zip(network.feeds.items(), inputs, strict=True):
        is_image = x.dtype == np.float32 and x.ndim > 1 and len(x) == 1
        values[name] = net.laid_out(fed, NC4HW4) if pack and is_image else fed
    for step in network.steps:
        extra: dict[str, Any] = {"outputs": len(step.outputs)} if step.operator == "Split" else {}
        if step.operator.startswith("Conv"):
            weight = step.operands[1]
            extra["shape"] = (network.feeds[weight] if isinstance(weight, str) else weight).shape
        operands = (values[x] if isinstance(x, str) else x for x in step.operands)
        made = OPERATORS[step.operator](net, *operands, **step.attributes, **extra)
        values.update(zip(step.outputs, [made] if isinstance(made, str) else made, strict=True))
    return net, inputs, [net.laid_out(values[name], NCHW) for name in names]


def as_table(net: Net, outputs: Sequence[str]) -> Table:
    return table(
        "Net", oplists=net.ops, outputName=outputs, sourceType=_FROM_ONNX, tensorName=net.tensors
    )
