"""Interp: nearest, bilinear and bicubic resizing, one axis at a time."""

from dataclasses import dataclass

import numpy as np

from workbench.errors import require
from workbench.layers.record import Layer, Param, Params, Shapes, check_rank, flag, sample
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FLOAT16
from workbench.programs.graph import (
    Node,
    apply,
    coefficient,
    either,
    matmul,
    reduce,
    select,
)

NEAREST, BILINEAR, BICUBIC = 1, 2, 3
_CUBIC_A = -0.75
# For each number of taps. A coordinate that is off by e moves a result by up to e * _SLOPE * |x|.
_SLOPE = {2: 2.0, 4: 3.0}
# The coefficients' own error is an ulp of a number of this size, which may be half its epsilon. The
# cubic's terms reach 15 before they cancel: written out in powers, its four lose up to 43 epsilons.
_COEFFICIENTS = {2: 2.0, 4: 2 * 43.0}


@dataclass(frozen=True)
class Resize:
    """Along one axis: output i is read at the coordinate i * step + start, through `taps` inputs."""

    outputs: int
    taps: int
    step: float
    start: float = 0.0


def _target(p: Params, shapes: Shapes) -> tuple[int, int]:
    if p.dynamic_target_size:
        check_rank(shapes[1], 1, 2, 3, 4)
        return (1, *shapes[1])[-2], shapes[1][-1]
    height, width = (1, 1, *shapes[0][1:])[-2:]
    if p.output_height and p.output_width:
        return p.output_height, p.output_width
    require(
        not (p.output_height or p.output_width),
        "output_height and output_width must be given together, even for an input of one row.",
    )
    lengths = []
    for name, length in (("height_scale", height), ("width_scale", width)):
        with np.errstate(over="ignore"):
            scaled = np.float32(length) * np.float32(p[name])
        if name == "height_scale" and len(shapes[0]) == 2:
            scaled = np.float32(1)
        require(1 <= scaled < 2**31, f"{name}={p[name]} makes a length of {length} into {scaled}.")
        lengths.append(int(scaled))
    return lengths[0], lengths[1]


def resizes(p: Params, shapes: Shapes) -> list[Resize]:
    """Along h and w. A vector's elements become planes, and a matrix keeps its rows."""
    rank, lengths = len(shapes[0]), (1, 1, *shapes[0][1:])[-2:]
    height, width = _target(p, shapes)
    target = (1 if rank == 2 else height, width)
    by_scale = not (p.dynamic_target_size or p.output_width)

    def along(length: int, outputs: int, scale: float, is_absent: bool) -> Resize:
        if is_absent or target == lengths:
            return Resize(outputs, 1, float(not is_absent))
        # As in PyTorch, a given scale is the step, though the output's length is rounded down.
        step = 1 / float(np.float32(scale)) if by_scale else length / outputs
        if p.resize_type == NEAREST:
            return Resize(outputs, 1, step)
        if p.resize_type == BILINEAR and outputs == length:
            step = 1.0
        taps = 2 if p.resize_type == BILINEAR else 4
        if p.align_corner:
            return Resize(outputs, taps, (length - 1) / (outputs - 1) if outputs > 1 else 0.0)
        return Resize(outputs, taps, step, step / 2 - 0.5)

    scales, absent = (p.height_scale, p.width_scale), (rank < 3, rank < 2)
    return list(map(along, lengths, target, scales, absent))


def _shapes(p: Params, shapes: Shapes) -> Shapes:
    check_rank(shapes[0], 1, 2, 3)
    require(not p.size_expr, f"size_expr={p.size_expr!r} is not supported: give the sizes.")
    lengths = [resize.outputs for resize in resizes(p, shapes)]
    return [(shapes[0][0], *lengths[len(shapes[0]) == 2 :])]


def _reach(resize: Resize) -> Array:
    """Each coordinate is off by a rounding of this: the step's, a product's and a sum's together.

    A step of few bits gives exact coordinates in every format. A filter may divide by the step's
    reciprocal instead, as ONNX does, which is exact only for a power of two.
    """
    index = np.arange(resize.outputs)
    reach = (index + (0.5 if resize.start else 0)) * resize.step
    held = (np.full(resize.outputs, resize.step), index + 0.5, reach, reach - 0.5)
    exact = np.all([FLOAT16.round(values) == values for values in held], axis=0)
    exact &= resize.taps == 1 or np.frexp(resize.step)[0] in (0, 0.5)
    return np.where(exact, 0, 3 * (reach + abs(resize.start)))[:, None]


def _nearest(x: Node, resize: Resize) -> Node:
    """Within its error of an edge between two inputs, a coordinate may pick either."""
    places = np.arange(resize.outputs, dtype=np.float32)[:, None] * np.float32(resize.step)
    below, last = np.floor(places[:, 0]).astype(int), x.shape[0] - 1
    y, reach = x[np.clip(below, 0, last)], _reach(resize)
    if not reach.any():
        return y
    # Only the doubt matters here, so the coordinate is taken from the edge below it.
    past = coefficient(0 * places).via(reach, stored=False)
    before, after = (x[np.clip(below + step, 0, last)] for step in (-1, 1))
    fraction = places - np.floor(places)
    is_early = apply("the coordinate", lambda moved: moved + fraction < 0, past)
    is_late = apply("the coordinate", lambda moved: moved + fraction >= 1, past)
    return either(y, select(is_early, before, select(is_late, after, y)))


def _filter(distance: Array, taps: int) -> Array:
    if taps == 2:
        return 1 - distance
    near = np.polyval([_CUBIC_A + 2, -_CUBIC_A - 3, 0, 1], distance)
    return np.where(distance <= 1, near, _CUBIC_A * np.polyval([1, -5, 8, -4], distance))


def _filtered(x: Node, resize: Resize) -> Node:
    taps, last = resize.taps, x.shape[0] - 1
    coordinates = np.arange(resize.outputs) * resize.step + resize.start
    below = np.floor(coordinates).astype(int)
    index = below[:, None] + np.arange(1 - taps // 2, 1 + taps // 2)
    weights = coefficient(_filter(np.abs(index - coordinates[:, None]), taps)[:, None])
    y = matmul(weights, x[np.clip(index, 0, last)], term="tap")[:, 0]
    # At an edge, or a whole coordinate, a kernel may weigh a further input by about zero.
    around = abs(x)[np.clip(below[:, None] + np.arange(1 - taps, taps + 1), 0, last)]
    nearby = reduce("max", around, {1: "tap"})[:, 0]
    sizes = _SLOPE[taps] * _reach(resize) + _COEFFICIENTS[taps]
    return y.via(nearby * coefficient(sizes), stored=False)


def _reference(p: Params, x: Node, *like: Node) -> Node:
    shapes = [each.shape for each in (x, *like)]
    x = x.reshape(x.shape[0], *(1, 1, *x.shape[1:])[-2:])
    # Each turn resizes the last axis and moves it to the front: w, and then h.
    for resize in reversed(resizes(p, shapes)):
        rows = x.transpose(2, 0, 1).reshape(x.shape[2], -1)
        rows = (_nearest if resize.taps == 1 else _filtered)(rows, resize)
        x = rows.reshape(resize.outputs, *x.shape[:2])
    return x.transpose(2, 0, 1).reshape(*_shapes(p, shapes)[0])


LAYERS = (
    Layer(
        name="Interp",
        params=(
            Param("resize_type", 0, choices=(NEAREST, BILINEAR, BICUBIC)),
            Param("height_scale", 1, 1.0, kind="float"),
            Param("width_scale", 2, 1.0, kind="float"),
            Param("output_height", 3, least=0),
            Param("output_width", 4, least=0),
            flag("dynamic_target_size", 5),
            flag("align_corner", 6),
            Param("size_expr", 9, "", kind="text"),
        ),
        arity=lambda p: 1 + p.dynamic_target_size,
        shapes=_shapes,
        reference=_reference,
        samples=(
            sample((16, 7, 9), resize_type=2, height_scale=2.0, width_scale=2.0),
            sample((3, 5, 40), resize_type=3, output_height=7, output_width=67),
            sample((8, 6, 40), resize_type=2, output_height=4, output_width=67),
            sample((12, 5, 7), resize_type=1, height_scale=3.0, width_scale=1.5),
            sample((24, 9, 8), resize_type=3, output_height=5, output_width=11, align_corner=1),
            sample((13, 4, 6), resize_type=2, output_height=9, output_width=4, align_corner=1),
            sample((4, 12, 14), resize_type=1, output_height=6, output_width=6),
            sample((16,), resize_type=2, output_height=3, output_width=5),
            sample((8, 9), resize_type=3, width_scale=2.5),
            sample((17, 6), resize_type=1, output_height=1, output_width=15),
            sample((8, 5, 6), (3, 8, 7), resize_type=2, dynamic_target_size=1),
            sample((1, 1, 1), resize_type=3),
        ),
    ),
)
