"""MNN's copies: from the host to a device, to the device again, and back, each in its own layout."""

from dataclasses import replace

from workbench.layers.moves import move
from workbench.layers.record import Param, Params, sample
from workbench.numerics.arrays import Shape
from workbench.numerics.formats import FORMATS
from workbench.programs.graph import (
    Node,
)
from workbench.tensors.convert import LAYOUTS, convert_layout, logical_shape, stored_shape
from workbench.tensors.placement import Placement


def copied_shape(p: Params, shape: Shape) -> Shape:
    return logical_shape(shape, p.source, p.channels or None)


def _converted(p: Params, x: Node) -> Node:
    channels = p.channels or None
    return x.move(lambda array: convert_layout(array, p.source, p.target, channels=channels))


def _place(p: Params, placement: Placement) -> Placement:
    """The layouts decide the packs. The host gives float32, so the upload is what rounds."""
    (x,), (y,) = placement.inputs, placement.outputs
    host = replace(x, pack=1, dtype="float32" if x.dtype in FORMATS else x.dtype)
    return replace(placement, inputs=(host,), outputs=(replace(y, pack=1),))


LAYERS = (
    move(
        name="CopyBuffer",
        params=(
            Param("source", None, "NCHW", kind="text", choices=LAYOUTS),
            Param("first_device", None, "NC4HW4", kind="text", choices=LAYOUTS),
            Param("second_device", None, follows="first_device", kind="text", choices=LAYOUTS),
            Param("target", None, follows="source", kind="text", choices=LAYOUTS),
            Param("channels", None, least=0),  # of a source in blocks
        ),
        shapes=lambda p, shapes: [stored_shape(copied_shape(p, shapes[0]), p.target)],
        reference=_converted,
        place=_place,
        in_ncnn=False,
        samples=(
            sample((2, 7, 3, 5), target="NC4HW4"),
            sample((2, 12, 32), first_device="NCHW", target="NHWC"),
            sample((3, 2, 3, 9), source="NHWC", second_device="NC8HW8", target="NCHW"),
            sample((2, 2, 3, 5, 4), source="NC4HW4", channels=6, first_device="NHWC"),
            sample((4, 17, 2, 3, 2), first_device="NC16HW16", target="NC8HW8"),
        ),
    ),
)
