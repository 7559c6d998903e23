"""Layers with one weight for each channel."""

from typing import Any

from workbench.errors import require
from workbench.layers.bounded import Bounded
from workbench.layers.families.activations import POINTWISE_SHAPES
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

FROM_INPUT = -233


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


def _scale(p: Params, x: Bounded, scale_data: Bounded, bias_data: Bounded | None = None) -> Bounded:
    y = x * per_channel(scale_data, x)
    return y if bias_data is None else y.staged() + per_channel(bias_data, x)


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
)
