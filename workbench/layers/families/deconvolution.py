"""Deconvolutions: the convolution of an input spread out with zeros, by the mirrored kernel."""

from functools import partial

import numpy as np

from workbench.errors import require
from workbench.layers.families import convolution
from workbench.layers.families.convolution import SAME_UPPER
from workbench.layers.functions import activated, check_activation, fused
from workbench.layers.record import Layer, Param, Params, Sample, Shapes, flag, sample
from workbench.layers.windows import SIDES, pads, split_padding
from workbench.numerics.arrays import Array, Shape
from workbench.programs.convolution import Window, convolve
from workbench.programs.graph import (
    Node,
)


def transposed_windows(p: Params, shape: Shape) -> list[Window]:
    """The convolution that is transposed: `length` is our output's, and its pads are our cuts."""
    same = convolution.is_same_padded(p)
    require(bool(p.output_w) == bool(p.output_h), "output_w and output_h must be given together.")
    result = []
    for axis, length in zip("hw", shape[1:], strict=True):
        steps = p[f"kernel_{axis}"], p[f"stride_{axis}"], p[f"dilation_{axis}"]
        extra, wanted = p[f"output_{SIDES[axis][1]}"], p[f"output_{axis}"]
        whole = (length - 1) * steps[1] + Window(length, *steps).extent + extra
        before, after = pads(p, axis)
        if same:
            before, after = split_padding(whole - (wanted or whole), upper=before == SAME_UPPER)
        left = whole - before - after
        require(left > 0, f"the pads cut {before + after} of only {whole} outputs along {axis}.")
        require(
            wanted in (0, left),
            f"output_{axis}={wanted}, but there are {left} outputs along {axis}. With pads of -233"
            " or -234 (SAME), a longer output is cut to that size.",
        )
        result.append(Window(left, *steps, before, after))
    return result


def _shapes(p: Params, shapes: Shapes) -> Shapes:
    check_activation(p)
    return [(p.num_output, *(window.length for window in transposed_windows(p, shapes[0])))]


def swapped(weights: Array, group: int) -> Array:
    """Between (out, in / group, kh, kw) and a dynamic input's (in, out / group, kh, kw)."""
    grouped = weights.reshape(group, -1, *weights.shape[1:]).swapaxes(1, 2)
    return grouped.reshape(-1, *grouped.shape[2:])


def _spread(x: Array, geometry: list[Window]) -> Array:
    for axis, window in enumerate(geometry, 1):
        place = np.arange(window.length + window.extent - 1) + window.before - window.extent + 1
        index, between = np.divmod(place, window.stride)
        is_input = (between == 0) & (index >= 0) & (index < x.shape[axis])
        x = np.where(
            is_input[:, None] if axis == 1 else is_input, x.take(index, axis, mode="clip"), 0
        )
    return x


def _reference(p: Params, x: Node, weight_data: Node, bias_data: Node | None = None) -> Node:
    transposed, group = transposed_windows(p, x.shape), p.get("group", 1)
    if p.dynamic_weight:
        weight_data = weight_data.move(partial(swapped, group=group))
    x = x.move(partial(_spread, geometry=transposed))
    geometry = [Window(w.length + w.extent - 1, w.kernel, 1, w.dilation) for w in transposed]
    return activated(convolve(x, weight_data, bias_data, geometry, group, mirrored=True), p)


_OUTPUT = (
    Param("output_pad_right", 18, least=0),
    Param("output_pad_bottom", 19, follows="output_pad_right", least=0),
    Param("output_w", 20, least=0),
    Param("output_h", 21, follows="output_w", least=0),
    flag("dynamic_weight", 28),
)


def _layer(name: str, params: tuple[Param, ...], *samples: Sample) -> Layer:
    return Layer(
        name=name,
        params=convolution.WIDTH + convolution.HEIGHT + _OUTPUT + params,
        arity=convolution.arity,
        derive=partial(convolution.derive, transposed=True),
        shapes=_shapes,
        weights=convolution.weight_specs,
        reference=_reference,
        samples=samples,
    )


LAYERS = (
    _layer(
        "Deconvolution",
        (),
        sample((16, 5, 7), num_output=32, kernel_w=4, stride_w=2, pad_left=1, bias_term=1),
        sample((1, 1, 1), num_output=1, kernel_w=1),
        sample((13, 4, 5), num_output=24, kernel_w=2, stride_w=2, **fused(2, 0.1)),
        sample((8, 4, 3), num_output=12, kernel_w=3, stride_w=2, pad_left=1, output_pad_right=1),
        sample((4, 5, 6), num_output=15, kernel_w=3, kernel_h=2, dilation_w=2, **fused(4)),
        sample((3, 4, 4), num_output=8, kernel_w=3, stride_w=2, pad_left=-233, output_w=8),
        sample((12, 3, 4), num_output=4, kernel_w=4, pad_left=-234, output_w=4, output_h=5),
        sample((7, 6, 5), num_output=3, kernel_w=2, stride_w=3, pad_left=3, pad_top=0, **fused(1)),
        sample((5, 3, 4), (5, 8, 2, 3), (8,), dynamic_weight=1, stride_w=2, bias_term=1),
    ),
    _layer(
        "DeconvolutionDepthWise",
        (convolution.GROUP,),
        sample(
            (16, 5, 7), num_output=16, group=16, kernel_w=4, stride_w=2, pad_left=1, bias_term=1
        ),
        sample((3, 4, 5), num_output=3, group=3, kernel_w=1, stride_w=2),
        sample((24, 3, 4), num_output=24, group=24, kernel_w=3, output_pad_right=2, **fused(1)),
        sample((8, 4, 3), num_output=4, group=4, kernel_w=4, stride_w=2, pad_left=1),
        sample((12, 4, 4), num_output=32, group=2, kernel_w=2, dilation_w=2, **fused(3, 0, 6)),
        sample((15, 3, 3), num_output=15, group=15, kernel_w=3, pad_left=-233, output_w=4),
        sample((6, 3, 4), (6, 4, 3, 2), dynamic_weight=1, group=2, stride_w=2),
    ),
)
