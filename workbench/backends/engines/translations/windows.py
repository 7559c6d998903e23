"""Convolutions, pooling, resizing and LRN. ncnn's modes of padding all become explicit pads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.backends.engines.network import Network, Value
from workbench.backends.engines.translations.composed import channels
from workbench.backends.engines.translations.pointwise import activated, dequantized, to_int8
from workbench.layers import int8_convolution as int8
from workbench.layers.families import convolution, deconvolution, interp, lrn, pooling
from workbench.layers.quantization import inverse
from workbench.layers.record import Params
from workbench.numerics.arrays import Array
from workbench.programs.convolution import Window


def _geometry(windows: Sequence[Window]) -> dict[str, Any]:
    return {
        "kernel_shape": [w.kernel for w in windows],
        "strides": [w.stride for w in windows],
        "dilations": [w.dilation for w in windows],
        "pads": [*(w.before for w in windows), *(w.after for w in windows)],
    }


def _padded(n: Network, x: Value, windows: Sequence[Window], value: Value) -> tuple[Value, Any]:
    """With the border made by an operator of its own, and the windows that are left."""
    pads = (0, 0, *(w.before for w in windows), 0, 0, *(w.after for w in windows))
    bare = [replace(w, length=w.before + w.length + w.after, before=0, after=0) for w in windows]
    return (n.Pad(x, pads, value) if any(pads) else x), bare


def _convolution(
    n: Network, p: Params, x: Array, weight_data: Array, bias_data: Any = None, **scales: Array
) -> Value:
    windows = convolution.windows(p, x.shape)
    if len(windows) == 1:
        windows, weight_data = [Window(1, 1), *windows], weight_data[:, :, None]
    y, group = x.reshape(1, len(x), *(w.length for w in windows)), p.get("group", 1)
    border: Value = p.pad_value
    if int8.is_int8(p):
        y = y if x.dtype == np.int8 else to_int8(n, y, scales[int8.INPUT_SCALE])
        border = np.array(math.trunc(border), np.int8)
    if border:
        y, windows = _padded(n, y, windows, border)
    if not int8.is_int8(p):
        return activated(n, n.Conv(y, weight_data, bias_data, group=group, **_geometry(windows)), p)
    sums = n.ConvInteger(y, weight_data, group=group, **_geometry(windows))
    factors = inverse(scales[int8.INPUT_SCALE] * int8.per_output(p, scales[int8.WEIGHT_SCALES]))
    bias = None if bias_data is None else channels(bias_data)
    y = activated(n, dequantized(n, sums, channels(factors), bias), p)
    return to_int8(n, y, scales[int8.OUTPUT_SCALE]) if int8.OUTPUT_SCALE in scales else y


def _deconvolution(
    n: Network, p: Params, x: Array, weight_data: Array, bias_data: Any = None
) -> Value:
    windows, group = deconvolution.transposed_windows(p, x.shape), p.get("group", 1)
    weights = weight_data if p.dynamic_weight else deconvolution.swapped(weight_data, group)
    extra = p.output_pad_bottom, p.output_pad_right
    if all(more < w.stride for more, w in zip(extra, windows, strict=True)):
        geometry = _geometry(windows) | {"output_padding": extra}
        return activated(
            n, n.ConvTranspose(x[None], weights, bias_data, group=group, **geometry), p
        )
    # Other engines add less than a stride. Zeros at the input's end give as much as is wanted.
    zeros = [-(-more // w.stride) for more, w in zip(extra, windows, strict=True)]
    cuts = zip(windows, zeros, extra, strict=True)
    geometry = _geometry([replace(w, after=w.after + k * w.stride - more) for w, k, more in cuts])
    y = n.Pad(x[None], (0,) * 6 + tuple(zeros), 0)
    return activated(n, n.ConvTranspose(y, weights, bias_data, group=group, **geometry), p)


def _pooled(n: Network, x: Value, windows: Sequence[Window], kind: int, counts: bool) -> Value:
    """If the mean `counts` the padding, engines agree only where that is alike on both sides."""
    windows = [  # less what no window reaches
        replace(
            w,
            after=min(w.after, max(0, (w.outputs - 1) * w.stride + w.kernel - w.before - w.length)),
        )
        if not (kind and counts)
        else w
        for w in windows
    ]
    if kind == pooling.MAX:
        return n.MaxPool(x, **_geometry(windows))
    if counts and not all(w.before == w.after < w.kernel for w in windows):
        x, windows = _padded(n, x, windows, 0)
    return n.AveragePool(x, count_include_pad=int(counts), **_geometry(windows))


def _pooling(n: Network, p: Params, x: Array) -> Value:
    is_max, y = p.pooling_type == pooling.MAX, x[None]
    if p.global_pooling:
        y = x.reshape(1, len(x), -1, x.shape[-1])
        return n.GlobalMaxPool(y) if is_max else n.GlobalAveragePool(y)
    if p.adaptive_pooling:  # no engine has it, so each box is reduced, an axis at a time
        for axis, boxes in enumerate(pooling.boxes_of(p, x.shape), 2):
            spans = zip(boxes.start.tolist(), boxes.stop.tolist(), strict=True)
            parts = (n.Slice(y, (start,), (stop,), (axis,)) for start, stop in spans)
            reduce = n.ReduceMax if is_max else n.ReduceMean
            y = n.Concat(*(reduce(part, (axis,)) for part in parts), axis=axis)
        return y
    windows, how = pooling.windows(p, x.shape), (p.pooling_type, pooling.counts_padding(p))
    if len(windows) == 2 or "Pool3D" in n.native:
        return _pooled(n, y, windows, *how)
    depth, *plane = windows
    area = math.prod(w.outputs for w in plane)
    y = n.Reshape(_pooled(n, x.reshape(1, -1, *x.shape[2:]), plane, *how), (1, *x.shape[:2], area))
    return n.Reshape(_pooled(n, y, [depth, Window(area, 1)], *how), n.output_shapes[0])


def _interp(n: Network, p: Params, x: Array, *like: Array) -> Value:
    resizes = interp.resizes(p, [each.shape for each in (x, *like)])
    y = x.reshape(1, len(x), *(1, 1, *x.shape[1:])[-2:])
    taps = max(each.taps for each in resizes)
    places = "asymmetric" if taps == 1 else "align_corners" if p.align_corner else "half_pixel"
    # A given scale is the step, though the length is rounded down. Otherwise the lengths decide.
    by_lengths = places == "align_corners" or all(
        each.step in (0, length / each.outputs)
        for each, length in zip(resizes, y.shape[2:], strict=True)
    )
    if by_lengths:
        target = np.array([1, len(x), *(each.outputs for each in resizes)], np.int64)
    else:
        target = np.array([1, 1, *(1 / (each.step or 1) for each in resizes)], np.float32)
    mode = {1: "nearest", 2: "linear", 4: "cubic"}[taps]
    return n.Resize(y, target=target, mode=mode, coordinate_transformation_mode=places)


def _lrn(n: Network, p: Params, x: Array) -> Value:
    size, is_across = p.local_size, p.region_type == lrn.ACROSS_CHANNELS
    if is_across and size % 2 and p.alpha > 0 and p.beta > 0:
        return n.LRN(x[None], size=size, alpha=p.alpha, beta=p.beta, bias=p.bias)
    y = x.reshape(1, 1, len(x), -1) if is_across else x[None]
    near = [Window(length, size, 1, 1, size // 2, (size - 1) // 2) for length in y.shape[2:]]
    windows = [near[0], Window(y.shape[3], 1)] if is_across else near
    mean = _pooled(n, n.Square(y), windows, pooling.AVERAGE, counts=True)
    return n.Reshape(n.Mul(y, n.Pow(n.Add(n.Mul(mean, p.alpha), p.bias), -p.beta)), x.shape)


TRANSLATIONS: dict[str, Callable[..., Value]] = {
    **{layer.name: _convolution for layer in convolution.LAYERS},
    **{layer.name: _deconvolution for layer in deconvolution.LAYERS},
    **{layer.name: _pooling for layer in pooling.LAYERS},
    "Interp": _interp,
    "LRN": _lrn,
}
