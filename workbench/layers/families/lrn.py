"""Local response normalisation: each element over a power of its neighbours' squares."""

import numpy as np

from workbench.errors import require
from workbench.layers.record import Layer, Param, Params, Shapes, check_rank, sample
from workbench.programs.graph import (
    Node,
    apply,
    coefficient,
    constant,
    reduce,
)

ACROSS_CHANNELS, WITHIN_CHANNEL = 0, 1


def _shapes(p: Params, shapes: Shapes) -> Shapes:
    check_rank(shapes[0], 3)
    for name in ("alpha", "bias"):
        require(p[name] >= 0, f"{name}={p[name]} must be 0 or more: it is raised to a power.")
    return [shapes[0]]


def _reference(p: Params, x: Node) -> Node:
    reach = (p.local_size // 2, (p.local_size - 1) // 2)  # an even window leans backwards
    across = p.region_type == ACROSS_CHANNELS
    widths = [reach, (0, 0), (0, 0)] if across else [(0, 0), reach, reach]
    box = [before + 1 + after for before, after in widths]
    squares = (x * x).pad(widths)
    near = squares.move(lambda array: np.lib.stride_tricks.sliding_window_view(array, box))
    sums = reduce("sum", near, {3: "tap c", 4: "tap h", 5: "tap w"}).reshape(*x.shape)
    base = sums * (constant(p.alpha) / coefficient(np.prod(box))) + p.bias
    return x * apply("pow", np.power, base, -p.beta, ulps=16, fast=0)


LAYERS = (
    Layer(
        name="LRN",
        params=(
            Param("region_type", 0, choices=(ACROSS_CHANNELS, WITHIN_CHANNEL)),
            Param("local_size", 1, 5, least=1),
            Param("alpha", 2, 1.0, kind="float"),
            Param("beta", 3, 0.75, kind="float"),
            Param("bias", 4, 1.0, kind="float"),
        ),
        shapes=_shapes,
        reference=_reference,
        samples=(
            sample((16, 5, 7)),
            sample((13, 6, 5), region_type=1, local_size=3, alpha=2.0),
            sample((24, 3, 4), alpha=1e-4, data="large"),
            sample((12, 2, 3), local_size=4, beta=0.5, bias=2.0),
            sample((8, 5, 6), region_type=1, local_size=4, bias=0.5),
            sample((1, 1, 1)),
        ),
    ),
)
