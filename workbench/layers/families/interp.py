"""Interp: nearest, bilinear and bicubic resizing, one axis at a time."""

from dataclasses import dataclass

import numpy as np

from workbench.errors import require
from workbench.layers.bounded import Bounded
from workbench.layers.record import Layer, Param, Params, Shapes, check_rank, flag, sample
from workbench.layers.sums import matmul
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FLOAT32, Format

NEAREST, BILINEAR, BICUBIC = 1, 2, 3
_CUBIC_A = -0.75
# For each number of taps. A coordinate that is off by e moves a result by up to e * _SLOPE * |x|.
_SLOPE = {2: 2.0, 4: 3.0}
# The coefficients' own error, summed over the taps, in roundoffs: (usual, worst). It is absolute,
# since the cubic's terms reach 15 before they cancel.
_COEFFICIENT_ERROR = {2: (1, 4), 4: (16, 64)}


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


def _coordinate_error(resize: Resize, format: Format) -> Array:
    """The step is rounded, and then a product and a sum. Where all of them fit, nothing is lost."""
    index = np.arange(resize.outputs)
    reach = (index + (0.5 if resize.start else 0)) * resize.step
    held = (np.full(resize.outputs, resize.step), index + 0.5, reach, reach - 0.5)
    exact = np.all([format.round(values) == values for values in held], axis=0)
    return np.where(exact, 0, 3 * format.roundoff * (reach + abs(resize.start)))


def _nearest(x: Bounded, resize: Resize) -> Bounded:
    """Within its error of an edge between two inputs, a coordinate may pick either."""
    coordinates = np.arange(resize.outputs, dtype=np.float32) * np.float32(resize.step)

    def read(shift: Array | float) -> Bounded:
        return x[np.clip(np.floor(coordinates + shift).astype(int), 0, x.shape[0] - 1)]

    def spread(error: Array, bound: str) -> Array:
        widest, reach = np.zeros(()), int(np.ceil(error.max()))
        for shift in range(-reach, reach + 1):
            other = read(np.clip(shift, -error, error))
            gap = np.where(other.value == y.value, 0, np.abs(other.value - y.value))
            widest = np.maximum(widest, gap + getattr(other, bound) - getattr(y, bound))
        return widest

    y = read(0.0)
    if x.arithmetic.mode != "bounds":
        return y
    usual, worst = (_coordinate_error(resize, f) for f in (FLOAT32, x.arithmetic.format))
    return y.loosened(spread(usual, "budget"), spread(2 * worst, "limit")) if worst.any() else y


def _filter(distance: Array, taps: int) -> Array:
    if taps == 2:
        return 1 - distance
    near = np.polyval([_CUBIC_A + 2, -_CUBIC_A - 3, 0, 1], distance)
    return np.where(distance <= 1, near, _CUBIC_A * np.polyval([1, -5, 8, -4], distance))


def _filtered(x: Bounded, resize: Resize) -> Bounded:
    taps, last = resize.taps, x.shape[0] - 1
    coordinates = np.arange(resize.outputs) * resize.step + resize.start
    below = np.floor(coordinates).astype(int)
    index = below[:, None] + np.arange(1 - taps // 2, 1 + taps // 2)
    weights = x.coefficient(_filter(np.abs(index - coordinates[:, None]), taps)[:, None]).staged()
    y = matmul(weights, x[np.clip(index, 0, last)])[:, 0]
    if x.arithmetic.mode != "bounds":
        return y
    from scipy.ndimage import maximum_filter1d

    # Coordinates are usually float32 at every precision, but may be as narrow as the arithmetic.
    format = x.arithmetic.format
    usual, worst = (_coordinate_error(resize, f)[:, None] for f in (FLOAT32, format))
    # At an edge, or a whole coordinate, a kernel may weigh a further input by about zero.
    size = np.nan_to_num(np.abs(x.value) + x.limit, nan=np.inf, posinf=np.inf)
    span = 2 * (taps - 1 + int(np.ceil(2 * worst.max()))) + 1
    nearby = maximum_filter1d(size, span, axis=0, mode="nearest")[np.clip(below, 0, last)]
    own_usual, own_worst = _COEFFICIENT_ERROR[taps]
    return y.loosened(
        nearby * (_SLOPE[taps] * usual + own_usual * FLOAT32.roundoff),
        nearby * (_SLOPE[taps] * 2 * worst + own_worst * format.roundoff),
    )


def _reference(p: Params, x: Bounded, *like: Bounded) -> Bounded:
    shapes = [each.shape for each in (x, *like)]
    x = x.reshape(x.shape[0], *(1, 1, *x.shape[1:])[-2:])
    # Each turn resizes the last axis and moves it to the front: w, and then h.
    for turn, resize in enumerate(reversed(resizes(p, shapes))):
        rows = x.transpose(2, 0, 1).reshape(x.shape[2], -1)
        rows = (_nearest if resize.taps == 1 else _filtered)(rows, resize)
        x = rows.reshape(resize.outputs, *x.shape[:2])
        if turn == 0 and resize.taps > 1:
            x = x.staged()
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
