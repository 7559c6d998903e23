"""Quantisation, for the three layers that do only that and for the int8 forms of others."""

from typing import Any

import numpy as np

from workbench.backends.builtin.launches.scalars import NO_ACTIVATION, activation_scalars
from workbench.backends.builtin.run import Run
from workbench.layers.record import Params
from workbench.tensors.buffer import Buffer


def rescale(
    run: Run,
    x: Buffer,
    y: Buffer,
    scale_in: Any,
    bias: Any = 0.0,
    scale_out: Any = 1.0,
    activation: Params = NO_ACTIVATION,
) -> None:
    """y = activation(x * scale_in + bias) * scale_out, rounded and saturated if y is int8.

    Each factor is a number, or an array with one value or one for each channel.
    """
    channels, pack = y.layout.channels, y.layout.pack
    factors = {
        name: run.constant(name, np.broadcast_to(np.float32(values), channels), pack, "float32")
        for name, values in (("scale_in", scale_in), ("bias", bias), ("scale_out", scale_out))
    }
    run.launch(
        "rescale",
        {"x": run.packed(x, pack), **factors, "y": y},
        saturate=y.layout.dtype == "int8",
        **activation_scalars(activation),
    )


def quantize(run: Run, x: Buffer, scale: Any) -> Buffer:
    """An int8 copy of x, in its pack; or x, if it is int8 already."""
    if x.layout.dtype == "int8":
        return x
    y = run.scratch(x.layout.shape, "int8", x.layout.pack)
    rescale(run, x, y, scale)
    return y


def _layer(run: Run) -> None:
    weights = run.case.weights
    rescale(
        run,
        run.x,
        run.y,
        weights.get("scale_data", weights.get("scale_in_data")),
        weights.get("bias_data", 0.0),
        weights.get("scale_out_data", 1.0),
        run.p if "activation_type" in run.p else NO_ACTIVATION,
    )


LAUNCHES = dict.fromkeys(("Quantize", "Dequantize", "Requantize"), _layer)
