"""Softmax along any axis."""

from workbench.errors import require
from workbench.layers.functions import softmax
from workbench.layers.record import Layer, Param, Params, Shapes, checked_axis, same_shape, sample
from workbench.numerics.arrays import axis_names
from workbench.programs.graph import Node


def _shapes(p: Params, shapes: Shapes) -> Shapes:
    checked_axis(p.axis, shapes[0])
    require(p.fixbug0 or p.axis == 0, f"axis={p.axis} needs fixbug0=1 (1=1 in a .param file).")
    return same_shape(p, shapes)


def _reference(p: Params, x: Node) -> Node:
    return softmax(x, {p.axis: f"input {axis_names(len(x.shape))[p.axis]}"})


LAYERS = (
    Layer(
        name="Softmax",
        params=(Param("axis", 0), Param("fixbug0", 1, 1, choices=(0, 1), in_file=0)),
        shapes=_shapes,
        reference=_reference,
        samples=(
            sample((16, 5, 7)),
            sample((1,)),
            sample((48,)),
            sample((2, 1, 3)),
            sample((24, 17), axis=1),
            sample((13, 9)),
            sample((12, 6, 5), axis=1, data="large"),
            sample((32, 3, 9), axis=-1, data="offset"),
            sample((8, 3, 4, 5), axis=1),
            sample((15, 2, 3, 4), axis=2),
        ),
    ),
)
