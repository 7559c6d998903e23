"""Rotary positional embedding."""

import numpy as np

from workbench.errors import require
from workbench.layers.record import Layer, Params, Shapes, check_rank, flag, sample
from workbench.programs.graph import (
    Node,
    joined,
)


def _shapes(p: Params, shapes: Shapes) -> Shapes:
    x, cosines, sines = shapes
    check_rank(x, 3)
    _, rows, features = x
    require(features % 2 == 0, f"the input {x} must have an even width: features turn in pairs.")
    widths = [features // 2] if p.interleaved else [features // 2, features]
    require(
        cosines == sines and len(sines) == 2 and sines[0] >= rows and sines[1] in widths,
        f"the cos and sin caches have shapes {cosines} and {sines}, but must both be"
        f" ({rows} or more, {' or '.join(map(str, widths))}).",
    )
    return [x]


def _reference(p: Params, x: Node, cosines: Node, sines: Node) -> Node:
    heads, rows, features = x.shape
    # The two members of each pair lie along `axis`. A half-width cache serves both.
    axis, split = (-1, (features // 2, -1)) if p.interleaved else (-2, (-1, features // 2))
    pairs = x.reshape(heads, rows, *split)
    cosines, sines = (cache[:rows].reshape(rows, *split) for cache in (cosines, sines))
    turned = joined(
        lambda minus, plus: np.stack([minus.take(1, axis), plus.take(0, axis)], axis), -pairs, pairs
    )
    return (pairs * cosines + turned * sines).reshape(*x.shape)


LAYERS = (
    Layer(
        name="RotaryEmbed",
        params=(flag("interleaved", 0),),
        arity=lambda p: 3,
        shapes=_shapes,
        reference=_reference,
        samples=(
            sample((16, 5, 24), (5, 12), (5, 12)),
            sample((1, 1, 2), (1, 1), (1, 1)),
            sample((8, 16, 34), (16, 17), (16, 17), interleaved=1),
            sample((12, 7, 16), (12, 16), (12, 16)),
            sample((3, 3, 6), (8, 3), (8, 3), interleaved=1),
        ),
    ),
)
