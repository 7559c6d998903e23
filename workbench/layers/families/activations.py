"""Layers that apply one function to each element."""

from collections.abc import Callable
from typing import Any

from workbench.layers import functions
from workbench.layers.bounded import Bounded
from workbench.layers.record import Layer, Param, same_shape, sample

# One of each rank, on both sides of each pack, with and without a gap between channels.
POINTWISE_SHAPES = ((16, 5, 7), (1,), (33,), (24, 9), (13, 3, 3), (12, 2, 3, 5))


def _activation(name: str, function: Callable[..., Bounded], *params: Param, **other: Any) -> Layer:
    """`function` takes the input and then each parameter. `other` is a second set of values."""
    return Layer(
        name=name,
        params=params,
        shapes=same_shape,
        reference=lambda p, x: function(x, *p.values()),
        in_place=True,
        samples=(
            *(
                sample(shape, **(other if i % 2 else {}))
                for i, shape in enumerate(POINTWISE_SHAPES)
            ),
            sample((8, 3, 11), data="large"),
        ),
    )


def _relu(x: Bounded, slope: float) -> Bounded:
    return functions.leaky_relu(x, slope) if slope else functions.relu(x)


LAYERS = (
    _activation("ReLU", _relu, Param("slope", 0, 0.0, kind="float"), slope=0.1),
    _activation("TanH", functions.tanh),
)
