"""ONNX operators as our layers, on operands that are floats and not empty.

Each mapping gives None for what it cannot express exactly.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.layers.families.deconvolution import swapped
from workbench.layers.families.pooling import AVERAGE, MAX, VALID
from workbench.layers.families.reduction import MEAN, SUM
from workbench.layers.windows import SIDES
from workbench.models.graph import Outputs, Work, borrowing
from workbench.models.readers import onnx_windows
from workbench.models.readers.onnx_call import Call
from workbench.numerics.arrays import Array
from workbench.programs.convolution import Window, spatial_axes


def _each(
    items: Iterable[Any],
    layer: str,
    weights: Mapping[str, Array],
    shape: Sequence[int],
    **params: Any,
) -> Work:
    """A case for each item of a batch. `shape` is the whole output's."""
    cases = [borrowing(layer, list(item), weights, **params) for item in items]

    def assemble(outputs: Sequence[Outputs]) -> Outputs:
        return [np.stack([each[0] for each in outputs]).reshape(shape)]

    return Work(cases, assemble)


def _geometry(windows: Sequence[Window], dilated: bool = True) -> dict[str, int]:
    """As parameters. One spatial axis becomes two, since our layers have two or three."""
    params: dict[str, int] = {}
    windows = [Window(1, 1), *windows] if len(windows) == 1 else windows
    for axis, window in zip(spatial_axes(len(windows)), windows, strict=True):
        params |= {f"kernel_{axis}": window.kernel, f"stride_{axis}": window.stride}
        params |= dict(zip(SIDES[axis], (window.before, window.after), strict=True))
        params |= {f"dilation_{axis}": window.dilation} if dilated else {}
    return params


def _planar(array: Array) -> Array:
    return array[:, :, None] if array.ndim == 3 else array


def _weighted(call: Call, weight: Array) -> dict[str, Array]:
    return {"weight_data": weight} | ({} if call[2] is None else {"bias_data": call[2]})


def _conv(call: Call) -> Work | None:
    x, weight, group = call[0], call[1], call.attributes.get("group", 1)
    if (
        x.ndim not in (3, 4, 5)
        or x.shape[1] != weight.shape[1] * group
        or (x.ndim == 5 and group > 1)
    ):
        return None
    windows = onnx_windows.windows(call, weight.shape[2:])
    return _each(
        _planar(x)[:, None],
        "Convolution3D" if x.ndim == 5 else "ConvolutionDepthWise" if group > 1 else "Convolution",
        _weighted(call, _planar(weight)),
        (len(x), len(weight), *(window.outputs for window in windows)),
        num_output=len(weight),
        bias_term=int(call[2] is not None),
        **_geometry(windows),
        **({"group": group} if group > 1 else {}),
    )


def _conv_transpose(call: Call) -> Work | None:
    x, weight, group = call[0], call[1], call.attributes.get("group", 1)
    if x.ndim not in (3, 4) or x.shape[1] != len(weight):
        return None
    windows, by_output = onnx_windows.transposed_windows(call), swapped(_planar(weight), group)
    bottom, right = [0, *(max(-window.after, 0) for window in windows)][-2:]
    return _each(
        _planar(x)[:, None],
        "DeconvolutionDepthWise" if group > 1 else "Deconvolution",
        _weighted(call, by_output),
        (len(x), len(by_output), *(window.length for window in windows)),
        num_output=len(by_output),
        bias_term=int(call[2] is not None),
        output_pad_right=right,
        output_pad_bottom=bottom,
        **_geometry([replace(window, after=max(window.after, 0)) for window in windows]),
        **({"group": group} if group > 1 else {}),
    )


def _pool(kind: int) -> Callable[[Call], Work | None]:
    def mapping(call: Call) -> Work | None:
        x, given = call[0], call.attributes
        padded = onnx_windows.windows(call, given["kernel_shape"])
        windows = [onnx_windows.ceiled(call, window) for window in padded]
        counts_pads = given.get("count_include_pad", 0)
        if x.ndim not in (3, 4, 5) or any(window.dilation != 1 for window in windows):
            return None
        if counts_pads and windows != padded:  # what ceil_mode adds is not counted
            return None
        if any(max(window.before, window.after) >= window.kernel for window in windows):
            return None
        return _each(
            _planar(x)[:, None],
            "Pooling3D" if x.ndim == 5 else "Pooling",
            {},
            (*x.shape[:2], *(window.outputs for window in windows)),
            pooling_type=kind,
            pad_mode=VALID,
            avgpool_count_include_pad=counts_pads,
            **_geometry(windows, dilated=False),
        )

    return mapping


def _global_pool(kind: int) -> Callable[[Call], Work | None]:
    def mapping(call: Call) -> Work | None:
        x = call[0]
        planes = x.reshape(len(x), 1, x.shape[1], -1, x.shape[-1] if x.ndim > 2 else 1)
        shape = (*x.shape[:2], *[1] * (x.ndim - 2))
        return _each(planes, "Pooling", {}, shape, pooling_type=kind, global_pooling=1)

    return mapping


def _reduce(operation: int) -> Callable[[Call], Work | None]:
    def mapping(call: Call) -> Work | None:
        x, given = call[0], call.attributes
        listed = list(given.get("axes", ()) if call[1] is None else call[1].ravel())
        if not x.ndim or (not listed and given.get("noop_with_empty_axes", 0)):
            return None
        axes = sorted({int(axis) % x.ndim for axis in listed or range(x.ndim)})
        rows = np.moveaxis(x, axes, range(-len(axes), 0)).reshape(
            -1, math.prod(x.shape[i] for i in axes)
        )
        shape = [
            1 if i in axes else n
            for i, n in enumerate(x.shape)
            if i not in axes or given.get("keepdims", 1)
        ]
        return _each([[rows]], "Reduction", {}, shape, operation=operation, reduce_all=0, axes=(1,))

    return mapping


def _softmax(call: Call) -> Work | None:
    x = call[0]
    axis = call.attributes.get("axis", -1 if call.opset >= 13 else 1) % x.ndim
    outer = math.prod(x.shape[:axis])
    # Before opset 13 it runs over all the axes from that one on.
    is_last = call.opset < 13 or axis == x.ndim - 1
    rows = x.reshape(outer, -1) if is_last else x.reshape(outer, x.shape[axis], -1)
    return _each([[rows]], "Softmax", {}, x.shape, axis=1)


def _gemm(call: Call) -> Work | None:
    a, b, c, given = call[0], call[1], call[2], call.attributes
    if a.ndim != 2 or b.ndim != 2:
        return None
    a, b = (m.T if given.get(flag, 0) else m for m, flag in ((a, "transA"), (b, "transB")))
    alpha, beta = given.get("alpha", 1.0), given.get("beta", 1.0)
    is_bias = c is None or (call.constant[2] and c.shape in ((b.shape[1],), (1, b.shape[1])))
    if call.constant[1] and is_bias and alpha == beta == 1:
        return _inner_product(a, b, c)
    if c is None:
        return _each([[a, b]], "Gemm", {}, (len(a), b.shape[1]), alpha=alpha)
    if not alpha:
        return None
    # ncnn scales C by alpha too.
    c = np.broadcast_to(c, (len(a), b.shape[1]))
    return _each([[a, b, c]], "Gemm", {}, c.shape, alpha=alpha, beta=beta / alpha)


def _inner_product(a: Array, b: Array, bias: Array | None) -> Work:
    rows, weights = a.reshape(-1, a.shape[-1]), {"weight_data": b.T}
    weights |= {} if bias is None else {"bias_data": bias.ravel()}
    return _each(
        [[rows[0] if len(rows) == 1 else rows]],
        "InnerProduct",
        weights,
        (*a.shape[:-1], b.shape[1]),
        num_output=b.shape[1],
        bias_term=int(bias is not None),
        weight_data_size=b.size,
    )


def _matmul(call: Call) -> Work | None:
    a, b = call[0], call[1]
    if call.constant[1] and b.ndim == 2:
        return _inner_product(a, b, None)
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    a, b = np.atleast_2d(a), b[:, None] if b.ndim == 1 else b
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (np.broadcast_to(m, batch + m.shape[-2:]).reshape(-1, *m.shape[-2:]) for m in (a, b))
    return _each([[a, b]], "MatMul", {}, (*batch, *rows, *columns))


MAPPINGS: dict[str, Callable[[Call], Work | None]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _pool(MAX),
    "AveragePool": _pool(AVERAGE),
    "GlobalMaxPool": _global_pool(MAX),
    "GlobalAveragePool": _global_pool(AVERAGE),
    "ReduceSum": _reduce(SUM),
    "ReduceMean": _reduce(MEAN),
    "Softmax": _softmax,
    "Gemm": _gemm,
    "MatMul": _matmul,
}
