"""Convolutions: one grouped, N-dimensional sum of products."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from workbench.errors import require
from workbench.layers import int8_convolution as int8
from workbench.layers.functions import activated, activation_params, check_activation, fused
from workbench.layers.quantization import dequantized, descale, to_int8
from workbench.layers.record import (
    Layer,
    Param,
    Params,
    Sample,
    Shapes,
    Weight,
    check_rank,
    flag,
    per_channel,
    sample,
)
from workbench.layers.windows import axes_of, check_fit, pads, split_padding
from workbench.numerics.arrays import Shape
from workbench.programs.convolution import Window, convolve
from workbench.programs.graph import (
    Node,
)

SAME_UPPER, SAME_LOWER = -233, -234
_OPERANDS = ("weight_data", "bias_data")


def _kernel(p: Params) -> Shape:
    return tuple(p[f"kernel_{axis}"] for axis in axes_of(p))


def is_same_padded(p: Params) -> bool:
    given = {pad for axis in axes_of(p) for pad in pads(p, axis)}
    same = given in ({SAME_UPPER}, {SAME_LOWER})
    require(
        same or min(given) >= 0,
        f"the pads {sorted(given)} must all be 0 or more, or all -233 or all -234 (SAME).",
    )
    return same


def windows(p: Params, shape: Shape) -> list[Window]:
    same = is_same_padded(p)
    result = []
    for axis, length in zip(axes_of(p), shape[1:] or (1, 1), strict=True):
        window = Window(length, p[f"kernel_{axis}"], p[f"stride_{axis}"], p[f"dilation_{axis}"])
        before, after = pads(p, axis)
        if same:
            before, after = split_padding(window.same_padding, upper=before == SAME_UPPER)
        result.append(replace(window, before=before, after=after))
    return result


def derive(p: Params, shapes: Shapes, transposed: bool = False) -> dict[str, Any]:
    """The sizes that follow from the inputs. Dynamic weights give the kernel and num_output too."""
    axes, channels, group = axes_of(p), shapes[0][0], p.get("group", 1)
    if not _is_vector(p, shapes[0]):
        check_rank(shapes[0], len(axes) + 1)
    sizes = {name: p[name] for name in ("num_output", *(f"kernel_{axis}" for axis in axes))}
    if p.get("dynamic_weight"):
        check_rank(shapes[1], len(axes) + 2)
        outputs = shapes[1][1] * group if transposed else shapes[1][0]
        sizes = dict(zip(sizes, (outputs, *shapes[1][2:]), strict=True))
    for name, size in sizes.items():
        require(size > 0, f"{name}={size} must be 1 or more.")
    outputs, *kernel = sizes.values()
    require(
        channels % group == 0 and outputs % group == 0,
        f"group={group} must divide the {channels} input channels and num_output={outputs}.",
    )
    front = (channels, outputs // group) if transposed else (outputs, channels // group)
    needed = ((*front, *kernel), (outputs,))
    for name, shape, wanted in zip(_OPERANDS, shapes[1:], needed, strict=False):
        require(shape == wanted, f"with dynamic_weight=1, {name} must be {wanted}, not {shape}.")
    return sizes | {"weight_data_size": math.prod(needed[0])}


def _is_vector(p: Params, shape: Shape) -> bool:
    """ncnn lets a 1x1 Convolution follow a global pooling, and treats it as an InnerProduct."""
    is_plain = "pad_value" in p and "group" not in p and not p.get("dynamic_weight")
    is_pointwise = _kernel(p) == (1, 1) and not any(max(pads(p, axis)) > 0 for axis in "hw")
    return len(shape) == 1 and is_plain and is_pointwise


def _shapes(p: Params, shapes: Shapes) -> Shapes:
    check_activation(p)
    if int8.is_int8(p):
        int8.check(p)
    geometry = windows(p, shapes[0])
    check_fit(geometry)
    return [(p.num_output, *(window.outputs for window in geometry))[: len(shapes[0])]]


def weight_specs(p: Params) -> dict[str, Weight]:
    if p.get("dynamic_weight"):
        return {}
    require(min(p.num_output, *_kernel(p)) > 0, "num_output and kernel_w must be 1 or more.")
    channels = p.weight_data_size // p.num_output // math.prod(_kernel(p))
    weights = {"weight_data": Weight((p.num_output, channels, *_kernel(p)), tagged=True)}
    if p.bias_term:
        weights["bias_data"] = Weight((p.num_output,))
    return int8.weight_specs(p, weights) if int8.is_int8(p) else weights


def _reference(
    p: Params,
    x: Node,
    weight_data: Node,
    bias_data: Node | None = None,
    dtype: str = "float32",
    **scales: Node,
) -> Node:
    if len(x.shape) == 1:
        y = _reference(p, x.reshape(-1, 1, 1), weight_data, bias_data, dtype, **scales)
        return y.reshape(-1)
    geometry, group = windows(p, x.shape), p.get("group", 1)
    widths = [(0, 0), *((w.before, w.after) for w in geometry)]
    if int8.is_int8(p):
        x = x if dtype == "int8" else to_int8(x, scales[int8.INPUT_SCALE])
        padded = x.pad(widths, math.trunc(p.pad_value))
        sums = convolve(padded, weight_data, None, geometry, group, integer=True)
        return _rescaled(p, sums, bias_data, scales)
    padded = x.pad(widths, p.pad_value)
    has_tiles = max(_kernel(p)) > 1 and all(w.stride == 1 for w in geometry)
    dilations = tuple(w.dilation for w in geometry) if has_tiles else None
    y = convolve(padded, weight_data, bias_data, geometry, group, dilations=dilations)
    return activated(y, p)


def _rescaled(p: Params, sums: Node, bias: Node | None, scales: dict[str, Node]) -> Node:
    rows = scales[int8.WEIGHT_SCALES].move(partial(int8.per_output, p))
    factors = per_channel(descale(scales[int8.INPUT_SCALE], rows), sums)
    y = activated(dequantized(sums, factors, bias and per_channel(bias, sums)), p)
    return to_int8(y, scales[int8.OUTPUT_SCALE]) if int8.OUTPUT_SCALE in scales else y


def arity(p: Params) -> int:
    return 2 + p.bias_term if p.get("dynamic_weight") else 1


WIDTH = (
    Param("num_output", 0, least=0),
    Param("kernel_w", 1, least=0),
    Param("dilation_w", 2, 1, least=1),
    Param("stride_w", 3, 1, least=1),
    Param("pad_left", 4),
    Param("pad_right", 15, follows="pad_left"),
    flag("bias_term", 5),
    Param("weight_data_size", 6),
    *activation_params(),
)
HEIGHT = (
    Param("kernel_h", 11, follows="kernel_w", least=0),
    Param("dilation_h", 12, follows="dilation_w", least=1),
    Param("stride_h", 13, follows="stride_w", least=1),
    Param("pad_top", 14, follows="pad_left"),
    Param("pad_bottom", 16, follows="pad_top"),
)
_DEPTH = (
    Param("kernel_d", 21, follows="kernel_w", least=0),
    Param("dilation_d", 22, follows="dilation_w", least=1),
    Param("stride_d", 23, follows="stride_w", least=1),
    Param("pad_front", 24, follows="pad_left"),
    Param("pad_behind", 17, follows="pad_front"),
)
GROUP = Param("group", 7, 1, least=1)
_DYNAMIC = flag("dynamic_weight", 19)


def _layer(name: str, params: tuple[Param, ...], *samples: Sample) -> Layer:
    return Layer(
        name=name,
        params=(*WIDTH, Param("pad_value", 18, 0.0, kind="float"), *params),
        arity=arity,
        derive=derive,
        shapes=_shapes,
        weights=weight_specs,
        reference=_reference,
        samples=samples,
        **(int8.HOOKS if int8.TERM in params else {}),
    )


LAYERS = (
    _layer(
        "Convolution",
        (*HEIGHT, _DYNAMIC, int8.TERM),
        sample((16, 9, 7), num_output=32, kernel_w=3, pad_left=1, bias_term=1),
        sample((1, 1, 1), num_output=1, kernel_w=1),
        sample((13, 9, 7), num_output=24, kernel_w=3, **fused(1)),
        sample((8, 6, 5), num_output=15, kernel_w=1, **fused(2, 0.1)),
        sample((3, 15, 17), num_output=16, kernel_w=7, stride_w=2, pad_left=3, **fused(3, 0, 6)),
        sample((12, 9, 10), num_output=4, kernel_w=3, dilation_w=2, pad_left=-233, **fused(4)),
        sample((4, 8, 9), num_output=17, kernel_w=2, stride_w=2, pad_left=-234, **fused(5)),
        sample((17, 5, 8), num_output=8, kernel_w=5, kernel_h=1, **fused(6, 0.2, 0.5)),
        sample((7, 4, 6), num_output=12, kernel_w=3, pad_left=2, pad_top=0, pad_value=-0.75),
        sample((24,), num_output=8, kernel_w=1, **fused(1)),
        sample((5, 6, 7), (8, 5, 2, 3), (8,), dynamic_weight=1, pad_left=1, bias_term=1),
        sample((16, 6, 7), num_output=24, kernel_w=3, pad_left=1, int8_scale_term=2, bias_term=1),
        sample((3, 7, 9), num_output=16, kernel_w=3, stride_w=2, int8_scale_term=102, **fused(1)),
        sample((8, 5, 4), num_output=7, kernel_w=1, int8_scale_term=1, dtype="int8", **fused(4)),
    ),
    _layer(
        "ConvolutionDepthWise",
        (*HEIGHT, GROUP, _DYNAMIC, int8.TERM),
        sample((16, 9, 7), num_output=16, group=16, kernel_w=3, pad_left=1, bias_term=1),
        sample((3, 7, 6), num_output=3, group=3, kernel_w=5, bias_term=1),
        sample((24, 8, 9), num_output=24, group=24, kernel_w=3, stride_w=2, pad_left=-233),
        sample((12, 7, 7), num_output=12, group=12, kernel_w=2, dilation_w=2, **fused(3, 0, 6)),
        sample((15, 1, 5), num_output=15, group=15, kernel_w=3, pad_left=1, pad_value=0.5),
        sample((8, 5, 6), num_output=32, group=2, kernel_w=3, **fused(1)),
        sample((12, 5, 4), num_output=24, group=4, kernel_w=1, bias_term=1),
        sample((4, 6, 5), num_output=8, group=4, kernel_w=3, pad_left=1),
        sample((8, 6, 5), (8, 1, 3, 3), dynamic_weight=1, group=8, stride_w=2),
        sample((16, 6, 7), num_output=16, group=16, kernel_w=3, int8_scale_term=1, bias_term=1),
        sample((7, 5, 6), num_output=7, group=7, kernel_w=3, int8_scale_term=101, **fused(1)),
        sample((4, 5, 5), num_output=6, group=2, kernel_w=2, int8_scale_term=2, dtype="int8"),
    ),
    _layer(
        "Convolution1D",
        (_DYNAMIC,),
        sample((16, 25), num_output=32, kernel_w=3, pad_left=1, bias_term=1),
        sample((1, 1), num_output=1, kernel_w=1),
        sample((13, 19), num_output=24, kernel_w=4, stride_w=2, pad_left=-233, **fused(1)),
        sample((8, 17), num_output=12, kernel_w=3, dilation_w=3, pad_left=-234, **fused(4)),
        sample((4, 9), num_output=7, kernel_w=5, pad_left=3, pad_right=0, pad_value=0.5),
        sample((12, 11), (8, 12, 3), (8,), dynamic_weight=1, bias_term=1),
    ),
    _layer(
        "Convolution3D",
        HEIGHT + _DEPTH,
        sample((8, 6, 5, 7), num_output=16, kernel_w=3, pad_left=1, bias_term=1),
        sample((1, 1, 1, 1), num_output=1, kernel_w=1),
        sample((3, 7, 6, 5), num_output=12, kernel_w=2, stride_w=2, pad_left=-233, **fused(1)),
        sample((16, 5, 4, 3), num_output=7, kernel_w=1, kernel_d=3, dilation_d=2, bias_term=1),
        sample((4, 3, 5, 5), num_output=24, kernel_w=3, pad_front=2, pad_behind=0, pad_value=1.0),
    ),
)
