"""Convolutions."""

import numpy as np

from workbench.backends.builtin.launches import cpu, gpu
from workbench.backends.builtin.launches.quantization import quantize, rescale
from workbench.backends.builtin.launches.scalars import activation_scalars, window_scalars
from workbench.backends.builtin.run import Run
from workbench.layers import int8_convolution as int8
from workbench.layers.families.convolution import windows
from workbench.layers.families.deconvolution import transposed_windows
from workbench.numerics.arrays import Array
from workbench.tensors.buffer import Buffer


def _is_depthwise(run: Run) -> bool:
    return "group" in run.p and run.p.group == run.p.num_output == run.x.layout.channels


def _by_tap(run: Run, weights: Array) -> Buffer:
    """(out, in, *kernel) weights as the kernels read them: (out, taps * in), packed along out."""
    rows = np.moveaxis(weights, 1, -1).reshape(len(weights), -1)
    return run.constant("weight_data", rows, run.y.layout.pack)


def _operands(run: Run, transposed: bool = False) -> dict[str, Buffer]:
    p, pack, group = run.p, run.y.layout.pack, run.p.get("group", 1)
    x = run.packed(run.x, pack) if _is_depthwise(run) else run.x
    if p.get("dynamic_weight"):
        terms, inputs = p.weight_data_size // p.num_output, x.layout.channels // group
        outputs, taps = p.num_output // group, terms // inputs
        weights = run.scratch((p.num_output, terms), pack=pack)
        steps = (taps, outputs * taps) if transposed else (terms, taps)
        buffers = {"x": run.inputs[1], "y": weights}
        run.launch("arrange_weights", buffers, outputs=outputs, inputs=inputs, steps=steps)
    else:
        weights = _by_tap(run, run.case.weights["weight_data"])
    if len(run.inputs) == 3:
        bias = run.packed(run.inputs[2], pack)
    else:
        bias = run.weight_or_zeros("bias_data", p.num_output, pack)
    return {"x": x, "weight_data": weights, "bias_data": bias, "y": run.y}


def _sums(run: Run, buffers: dict[str, Buffer], integer: bool) -> None:
    p = run.p
    geometry = windows(p, run.x.layout.shape)
    scalars = window_scalars(geometry) | activation_scalars(p)
    scalars |= {"group": p.get("group", 1), "pad_value": p.pad_value}
    if cpu.convolved(run, buffers, geometry, _is_depthwise(run), **scalars):
        return
    if gpu.convolved(run, buffers, scalars):
        return
    kernel = "depthwise" if _is_depthwise(run) else "convolution"
    run.launch(kernel, buffers, integer=integer, **scalars)


def _in_int8(run: Run) -> None:
    p, weights, layout = run.p, run.case.weights, run.y.layout
    x = quantize(run, run.x, weights[int8.INPUT_SCALE])
    buffers = {
        "x": run.packed(x, layout.pack) if _is_depthwise(run) else x,
        "weight_data": _by_tap(run, weights["weight_data"]),
        "bias_data": run.constant("bias_data", np.zeros(p.num_output, np.int32), layout.pack),
        "y": run.scratch(layout.shape, "int32", layout.pack),
    }
    _sums(run, buffers, integer=True)
    with np.errstate(all="ignore"):
        scales = weights[int8.INPUT_SCALE] * int8.per_output(p, weights[int8.WEIGHT_SCALES])
        factors = np.where(scales == 0, 0, 1 / scales)
    bias, scale_out = weights.get("bias_data", 0.0), weights.get(int8.OUTPUT_SCALE, 1.0)
    rescale(run, buffers["y"], run.y, factors, bias, scale_out, p)


def _convolution(run: Run) -> None:
    if int8.is_int8(run.p):
        _in_int8(run)
    else:
        _sums(run, _operands(run), integer=False)


def _deconvolution(run: Run) -> None:
    p = run.p
    scalars = window_scalars(transposed_windows(p, run.x.layout.shape)) | activation_scalars(p)
    buffers = _operands(run, transposed=True)
    run.launch(
        "deconvolution", buffers, group=p.get("group", 1), depthwise=_is_depthwise(run), **scalars
    )


LAUNCHES = {
    "Convolution": _convolution,
    "Convolution1D": _convolution,
    "Convolution3D": _convolution,
    "ConvolutionDepthWise": _convolution,
    "Deconvolution": _deconvolution,
    "DeconvolutionDepthWise": _deconvolution,
}
