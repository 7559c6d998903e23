"""Layers that apply one function to each element."""

from collections.abc import Callable
from typing import Any

from workbench.layers import functions, operations
from workbench.layers.record import Layer, Param, flag, same_shape, sample
from workbench.numerics.formats import FLOAT32
from workbench.programs.graph import (
    Node,
)

# One of each rank, on both sides of each pack, with and without a gap between channels.
POINTWISE_SHAPES = ((16, 5, 7), (1,), (33,), (24, 9), (13, 3, 3), (12, 2, 3, 5))


def _activation(
    name: str, function: Callable[..., Node], *params: Param, usual: Any = None, **other: Any
) -> Layer:
    """`function` takes the input and then each parameter. The samples alternate `usual` and `other`."""
    usual = usual or {}
    return Layer(
        name=name,
        params=params,
        shapes=same_shape,
        reference=lambda p, x: function(x, *p.values()),
        in_place=True,
        samples=(
            *(
                sample(shape, **(other if i % 2 else usual))
                for i, shape in enumerate(POINTWISE_SHAPES)
            ),
            sample((8, 3, 11), data="large", **usual),
        ),
    )


def _relu(x: Node, slope: float) -> Node:
    return functions.leaky_relu(x, slope) if slope else functions.relu(x)


def _numbers(**defaults: float) -> list[Param]:
    return [Param(name, i, defaults[name], kind="float") for i, name in enumerate(defaults)]


_RAMP = _numbers(alpha=0.2, beta=0.5)

LAYERS = (
    _activation("ReLU", _relu, *_numbers(slope=0.0), slope=0.1),
    _activation("TanH", functions.tanh),
    _activation("Sigmoid", functions.sigmoid),
    _activation("Swish", operations.silu),
    _activation("HardSigmoid", functions.hard_sigmoid, *_RAMP, alpha=0.75, beta=0.4),
    _activation("HardSwish", functions.hard_swish, *_RAMP, alpha=1 / 6),
    _activation(
        "Clip",
        functions.clip,
        *_numbers(min=-FLOAT32.largest, max=FLOAT32.largest),
        usual={"min": -0.5, "max": 0.7},
        min=0.0,
    ),
    _activation("ELU", operations.elu, *_numbers(alpha=0.1), alpha=1.0),
    _activation("Mish", functions.mish),
    _activation("Softplus", functions.softplus),
    _activation("GELU", operations.gelu, flag("fast_gelu", 0), fast_gelu=1),
    _activation("Erf", operations.erf),
    _activation(
        "Dropout",
        lambda x, scale: x if scale == 1 else x * scale,
        *_numbers(scale=1.0),
        usual={"scale": 0.8},
    ),
)
