"""Layers with one weight for each channel."""

from dataclasses import replace
from typing import Any

import numpy as np

from workbench.errors import require
from workbench.layers.domain import Domain
from workbench.layers.families.activations import POINTWISE_SHAPES
from workbench.layers.operations import less
from workbench.layers.record import (
    Layer,
    Param,
    Params,
    Shapes,
    Weight,
    flag,
    per_channel,
    same_shape,
    sample,
)
from workbench.numerics.arrays import Array
from workbench.programs.graph import (
    Node,
    apply,
    either,
    select,
)

FROM_INPUT = -233
ZERO_DEVIATION = 1e-4  # what BatchNorm divides by instead of zero


def _scale_size(p: Params, shapes: Shapes) -> dict[str, Any]:
    if p.scale_data_size != FROM_INPUT:
        return {"scale_data_size": shapes[0][0]}
    require(not p.bias_term, "bias_term=1 needs weights, which scale_data_size=-233 does not load.")
    require(shapes[1] == shapes[0][:1], f"the scales have shape {shapes[1]}, not {shapes[0][:1]}.")
    return {}


def _scale_weights(p: Params) -> dict[str, Weight]:
    if p.scale_data_size == FROM_INPUT:
        return {}
    return dict.fromkeys(
        ("scale_data", "bias_data")[: 1 + p.bias_term], Weight((p.scale_data_size,))
    )


def _scale(p: Params, x: Node, scale_data: Node, bias_data: Node | None = None) -> Node:
    y = x * per_channel(scale_data, x)
    return y if bias_data is None else y + per_channel(bias_data, x)


def _batch_norm_weights(p: Params) -> dict[str, Weight]:
    # They are folded in float32 when a model loads, so none is ever stored in 16 bits.
    weight = Weight((p.channels,), narrowed=False)
    variance = replace(weight, domain=Domain(0.01))
    return {"slope_data": weight, "mean_data": weight, "var_data": variance, "bias_data": weight}


def _deviation(variance: Array) -> Array:
    return np.where(variance == 0, ZERO_DEVIATION, np.sqrt(variance))


def _batch_norm(p: Params, x: Node, **weights: Node) -> Node:
    columns = (per_channel(weights[name], x) for name in _batch_norm_weights(p))
    slope, mean, variance, bias = (w.via(w) for w in columns)  # a kernel may narrow them itself
    deviation = apply("sqrt", _deviation, variance + p.eps, ulps=3)
    gain, shift = (slope / deviation).wide(), (bias - slope * mean / deviation).wide()
    return either(x * gain + shift, (x - mean.wide()) * gain + bias.wide())


LAYERS = (
    Layer(
        name="Scale",
        params=(Param("scale_data_size", 0), flag("bias_term", 1)),
        arity=lambda p: 2 if p.scale_data_size == FROM_INPUT else 1,
        derive=_scale_size,
        shapes=same_shape,
        weights=_scale_weights,
        reference=_scale,
        in_place=True,
        samples=(
            *(sample(shape, bias_term=1 - i % 2) for i, shape in enumerate(POINTWISE_SHAPES)),
            sample((8, 3, 5), (8,), scale_data_size=FROM_INPUT),
        ),
    ),
    Layer(
        name="Bias",
        params=(Param("bias_data_size", 0),),
        # To ncnn's Bias, a vector or a matrix is a single channel.
        derive=lambda p, shapes: {"bias_data_size": shapes[0][0] if len(shapes[0]) > 2 else 1},
        shapes=same_shape,
        weights=lambda p: {"bias_data": Weight((p.bias_data_size,))},
        reference=lambda p, x, bias_data: x + per_channel(bias_data, x),
        in_place=True,
        samples=tuple(map(sample, POINTWISE_SHAPES)),
    ),
    Layer(
        name="PReLU",
        params=(Param("num_slope", 0),),
        derive=lambda p, shapes: {} if p.num_slope == 1 else {"num_slope": shapes[0][0]},
        shapes=same_shape,
        weights=lambda p: {"slope_data": Weight((p.num_slope,))},
        reference=lambda p, x, slope_data: select(less(x, 0), x * per_channel(slope_data, x), x),
        in_place=True,
        samples=(*map(sample, POINTWISE_SHAPES), sample((8, 3, 5), num_slope=1)),
    ),
    Layer(
        name="BatchNorm",
        params=(Param("channels", 0), Param("eps", 1, 0.0, kind="float")),
        derive=lambda p, shapes: {"channels": shapes[0][0]},
        shapes=same_shape,
        weights=_batch_norm_weights,
        reference=_batch_norm,
        in_place=True,
        samples=tuple(
            sample(shape, eps=(1e-3, 0.0)[i % 2]) for i, shape in enumerate(POINTWISE_SHAPES)
        ),
    ),
)
