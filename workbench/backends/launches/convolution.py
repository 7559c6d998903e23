"""Convolutions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.backends.run import Run
from workbench.layers.families.convolution import windows
from workbench.layers.record import Params
from workbench.layers.windows import Window


def window_scalars(geometry: Sequence[Window]) -> dict[str, Any]:
    """Kernels work in three dimensions; the axes that a layer lacks have length 1."""
    scalars = {}
    for axis, window in zip("dhw", [*[Window(1, 1)] * 3, *geometry][-3:], strict=True):
        scalars[f"kernel_{axis}"], scalars[f"stride_{axis}"] = window.kernel, window.stride
        scalars[f"dilation_{axis}"], scalars[f"pad_{axis}"] = window.dilation, window.before
    return scalars


def activation_scalars(p: Params) -> dict[str, Any]:
    alpha, beta = (*p.activation_params, 0.0, 0.0)[:2]
    return {"activation": p.activation_type, "alpha": alpha, "beta": beta}


def _convolution(run: Run) -> None:
    p, pack, group = run.p, run.y.layout.pack, run.p.get("group", 1)
    is_depthwise = "group" in p and group == p.num_output == run.x.layout.channels
    weights = np.moveaxis(run.case.weights["weight_data"], 1, -1).reshape(p.num_output, -1)
    buffers = {
        "x": run.packed(run.x, pack) if is_depthwise else run.x,
        "weight_data": run.constant("weight_data", weights, pack),
        "bias_data": run.weight_or_zeros("bias_data", p.num_output, pack),
        "y": run.y,
    }
    scalars = window_scalars(windows(p, run.x.layout.shape)) | activation_scalars(p)
    kernel = "depthwise" if is_depthwise else "convolution"
    run.launch(kernel, buffers, group=group, pad_value=p.pad_value, **scalars)


LAUNCHES = dict.fromkeys(("Convolution", "ConvolutionDepthWise", "Convolution3D"), _convolution)
