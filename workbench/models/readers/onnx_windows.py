"""The geometry of ONNX's convolutions and pools, and the forms of them that our layers lack."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.errors import one_of, require
from workbench.layers.windows import split_padding
from workbench.models.readers.onnx_call import Call
from workbench.numerics.arrays import Array, checked_shape
from workbench.programs.convolution import Window


def _auto_pad(call: Call) -> str:
    mode = call.attributes.get("auto_pad") or "NOTSET"
    return one_of("auto_pad", mode, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


def windows(call: Call, kernel: Sequence[int]) -> list[Window]:
    given, rank, mode = call.attributes, len(kernel), _auto_pad(call)
    strides, dilations = (given.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads = given.get("pads") or [0] * 2 * rank
    result = []
    for i, sizes in enumerate(zip(call[0].shape[2:], kernel, strides, dilations, strict=True)):
        sides = (pads[i], pads[rank + i]) if mode == "NOTSET" else (0, 0)
        if mode.startswith("SAME"):
            sides = split_padding(Window(*sizes).same_padding, upper=mode == "SAME_UPPER")
        result.append(Window(*sizes, *sides))
    return result


def ceiled(call: Call, w: Window) -> Window:
    """With ceil_mode, the padding for one more window, unless that would start beyond the input."""
    if not call.attributes.get("ceil_mode"):
        return w
    longer = replace(w, after=w.after + -(w.before + w.length + w.after - w.extent) % w.stride)
    return longer if (longer.outputs - 1) * w.stride < w.before + w.length else w


def transposed_windows(call: Call) -> list[Window]:
    """The convolution that is transposed: `length` is our output's, and its pads are our cuts.

    `after` is negative where the output goes on beyond the last tap.
    """
    given, mode, rank = call.attributes, _auto_pad(call), call[0].ndim - 2
    extras = given.get("output_padding") or [0] * rank
    result = []
    for i, w in enumerate(windows(call, call[1].shape[2:])):
        reached = (w.length - 1) * w.stride + w.extent
        whole = reached + extras[i]
        before, length = w.before, whole - w.before - w.after
        if given.get("output_shape") or mode.startswith("SAME"):
            same = min(whole, w.length * w.stride)
            length = given["output_shape"][i - rank] if given.get("output_shape") else same
            before = split_padding(whole - length, upper=mode == "SAME_UPPER")[0]
        result.append(replace(w, length=length, before=before, after=reached - before - length))
    return result


def _taps(geometry: Sequence[Window]) -> Iterator[tuple[tuple[int, ...], tuple[Any, ...]]]:
    """Each place in the kernel, and the slice of the padded tensor that it meets."""
    for tap in np.ndindex(*(w.kernel for w in geometry)):
        spans = (
            slice(k * w.dilation, k * w.dilation + (w.outputs - 1) * w.stride + 1, w.stride)
            for k, w in zip(tap, geometry, strict=True)
        )
        yield tap, (..., *spans)


def conv_transpose(call: Call) -> Array:
    x, weight, group = call[0], call[1], call.attributes.get("group", 1)
    geometry, channels = transposed_windows(call), weight.shape[1] * group
    padded = [w.before + w.length + max(w.after, 0) for w in geometry]
    y = np.zeros(checked_shape("the output", (max(len(x), 1), channels, *padded)), x.dtype)[
        : len(x)
    ]
    grouped = x.reshape(len(x), group, len(weight) // group, math.prod(x.shape[2:]))
    for tap, met in _taps(geometry):
        matrices = weight[..., *tap].reshape(group, -1, weight.shape[1]).swapaxes(1, 2)
        y[met] += (matrices @ grouped).reshape(len(x), channels, *x.shape[2:])
    y = y[(slice(None), slice(None), *(slice(w.before, w.before + w.length) for w in geometry))]
    return y if call[2] is None else y + call[2].reshape(-1, *[1] * len(geometry))


def _gathered(call: Call, x: Array, padding: Any, beyond: Any) -> Array:
    """What each window holds, along a new first axis. ceil_mode may reach `beyond` the padding."""
    given = windows(call, call.attributes["kernel_shape"])
    geometry, batch = [ceiled(call, w) for w in given], [(0, 0)] * (x.ndim - len(given))
    require(all(w.outputs > 0 for w in geometry), "its kernel is larger than its padded input.")
    x = np.pad(x, [*batch, *((w.before, w.after) for w in given)], constant_values=padding)
    more = ((0, longer.after - w.after) for longer, w in zip(geometry, given, strict=True))
    x = np.pad(x, [*batch, *more], constant_values=beyond)
    return np.stack([x[met] for _, met in _taps(geometry)])


def max_pool(call: Call) -> tuple[Array, Array]:
    x = call[0]
    least = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    places = np.arange(x.size).reshape(x.shape)
    if call.attributes.get("storage_order"):
        backward = places.reshape(*x.shape[:2], *x.shape[:1:-1])
        places = backward.transpose(0, 1, *range(x.ndim - 1, 1, -1))
    values, places = _gathered(call, x, least, least), _gathered(call, places, -1, -1)
    y = values.max(0)
    first = ((values == y) & (places >= 0)).argmax(0)
    return y, np.take_along_axis(places, first[None], 0)[0]


def average_pool(call: Call) -> Array:
    x, counts_pads = call[0], call.attributes.get("count_include_pad", 0)
    counted = _gathered(call, np.ones(x.shape[2:], x.dtype), counts_pads, 0)
    return _gathered(call, x, 0, 0).sum(0) / counted.sum(0)


def lp_pool(call: Call) -> Array:
    p = call.attributes.get("p", 2)
    return _gathered(call, np.abs(call[0]) ** p, 0, 0).sum(0) ** (1 / p)
