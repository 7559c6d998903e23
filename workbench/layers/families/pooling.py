"""Pooling: the maximum or the mean of a box, for windows, adaptive boxes and whole channels."""

from dataclasses import dataclass, replace

import numpy as np

from workbench.errors import require
from workbench.layers.record import Layer, Param, Params, Shapes, check_rank, flag, sample
from workbench.layers.windows import axes_of, check_fit, pads, split_padding
from workbench.numerics.arrays import Array, Shape
from workbench.programs.convolution import Window
from workbench.programs.graph import Node, coefficient, constant, joined, reduce

MAX, AVERAGE = 0, 1
FULL, VALID, SAME_UPPER, SAME_LOWER = range(4)
_KEEP = -233


@dataclass(frozen=True)
class Boxes:
    """Along one axis: where each output's box starts and stops, and what its mean divides by."""

    start: Array
    stop: Array
    count: Array


def windows(p: Params, shape: Shape) -> list[Window]:
    result = []
    for axis, length in zip(axes_of(p), shape[1:], strict=True):
        kernel, stride = p[f"kernel_{axis}"], p[f"stride_{axis}"]
        require(kernel > 0, f"kernel_{axis}={kernel} must be 1 or more, unless pooling is global.")
        window, (before, after) = Window(length, kernel, stride), pads(p, axis)
        if p.pad_mode in (SAME_UPPER, SAME_LOWER):
            require(before == after == 0, f"pad_mode={p.pad_mode} (SAME) takes no pads of its own.")
            before, after = split_padding(window.same_padding, upper=p.pad_mode == SAME_UPPER)
        elif p.pad_mode == FULL and before + length + after >= kernel:
            after += -(before + length + after - kernel) % stride
        result.append(replace(window, before=before, after=after))
    check_fit(result)
    return result


def counts_padding(p: Params) -> bool:
    """In the SAME modes ncnn counts the padding, whatever avgpool_count_include_pad says."""
    return bool(p.avgpool_count_include_pad) or p.pad_mode in (SAME_UPPER, SAME_LOWER)


def boxes_of(p: Params, shape: Shape) -> list[Boxes]:
    boxes = []
    if p.global_pooling or p.adaptive_pooling:
        for axis, length in zip(axes_of(p), shape[1:], strict=True):
            count = 1 if p.global_pooling else p[f"out_{axis}"]
            count = length if count == _KEEP else count
            require(count > 0, f"out_{axis}={count} must be 1 or more, or -233 to keep the length.")
            index = np.arange(count)
            start, stop = length * index // count, -(-length * (index + 1) // count)
            boxes.append(Boxes(start, stop, stop - start))
        return boxes
    for axis, window in zip(axes_of(p), windows(p, shape), strict=True):
        first = np.arange(window.outputs) * window.stride - window.before
        start, stop = np.maximum(first, 0), np.minimum(first + window.kernel, window.length)
        require(
            (stop > start).all() or (p.pooling_type == AVERAGE and counts_padding(p)),
            f"along {axis}, a window of kernel_{axis}={window.kernel} and stride_{axis}="
            f"{window.stride} holds only padding, and has no defined result. Use less padding, a"
            " smaller stride or pad_mode=1.",
        )
        count = np.full_like(start, window.kernel) if counts_padding(p) else stop - start
        boxes.append(Boxes(start, stop, count))
    return boxes


def _shapes(p: Params, shapes: Shapes) -> Shapes:
    check_rank(shapes[0], len(axes_of(p)) + 1)
    lengths = [len(boxes.start) for boxes in boxes_of(p, shapes[0])]
    return [shapes[0][:1] if p.global_pooling else (shapes[0][0], *lengths)]


def _reference(p: Params, x: Node) -> Node:
    shape = _shapes(p, [x.shape])[0]
    outside = constant(-np.inf if p.pooling_type == MAX else 0.0)
    all_boxes, count = boxes_of(p, x.shape), np.ones(())
    # Each spatial axis becomes two: the output, and the place in its box.
    for done, boxes in enumerate(all_boxes):
        axis = 1 + 2 * done
        index = boxes.start[:, None] + np.arange((boxes.stop - boxes.start).max(initial=1))
        inside = (index < boxes.stop[:, None]).reshape(
            index.shape + (1,) * (len(x.shape) - axis - 1)
        )

        def gather(
            array: Array,
            fill: Array,
            index: Array = index,
            inside: Array = inside,
            axis: int = axis,
        ) -> Array:
            return np.where(inside, array.take(index, axis, mode="clip"), fill)

        x = joined(gather, x, outside)
        count = np.multiply.outer(count, boxes.count[:, None])
    name = "input" if p.global_pooling else "tap"
    taps = {2 + 2 * i: f"{name} {axis}" for i, axis in enumerate(axes_of(p))}
    if p.pooling_type == MAX:
        return reduce("max", x, taps).reshape(*shape)
    y = reduce("sum", x, taps, running=True) / coefficient(count)
    return y.reshape(*shape)


_PARAMS = (
    Param("pooling_type", 0, choices=(MAX, AVERAGE)),
    Param("kernel_w", 1, least=0),
    Param("kernel_h", 11, follows="kernel_w", least=0),
    Param("stride_w", 2, 1, least=1),
    Param("stride_h", 12, follows="stride_w", least=1),
    Param("pad_left", 3, least=0),
    Param("pad_right", 14, follows="pad_left", least=0),
    Param("pad_top", 13, follows="pad_left", least=0),
    Param("pad_bottom", 15, follows="pad_top", least=0),
    flag("global_pooling", 4),
    Param("pad_mode", 5, choices=(FULL, VALID, SAME_UPPER, SAME_LOWER)),
    flag("avgpool_count_include_pad", 6),
    flag("adaptive_pooling", 7),
    Param("out_w", 8),
    Param("out_h", 18, follows="out_w"),
)
_DEPTH = (
    Param("kernel_d", 21, follows="kernel_w", least=0),
    Param("stride_d", 22, follows="stride_w", least=1),
    Param("pad_front", 23, follows="pad_left", least=0),
    Param("pad_behind", 16, follows="pad_front", least=0),
    Param("out_d", 28, follows="out_w"),
)

LAYERS = (
    Layer(
        name="Pooling",
        params=_PARAMS,
        shapes=_shapes,
        reference=_reference,
        samples=(
            sample((16, 9, 7), pooling_type=1, kernel_w=3, stride_w=2, pad_left=1),
            sample((1, 1, 1), kernel_w=1),
            sample((24, 8, 7), kernel_w=2, stride_w=2),
            sample((13, 9, 10), kernel_w=3, stride_w=2, pad_left=1, pad_mode=1),
            sample((8, 6, 7), pooling_type=1, kernel_w=3, pad_left=1, avgpool_count_include_pad=1),
            sample((12, 7, 6), pooling_type=1, kernel_w=3, kernel_h=2, stride_w=2, pad_mode=2),
            sample((4, 5, 8), kernel_w=2, pad_mode=3),
            sample((32, 7, 7), pooling_type=1, global_pooling=1),
            sample((15, 3, 5), global_pooling=1),
            sample((16, 7, 10), pooling_type=1, adaptive_pooling=1, out_w=4, out_h=3),
            sample((3, 5, 9), adaptive_pooling=1, out_w=2, out_h=-233),
            sample((4, 3, 4), pooling_type=1, kernel_w=2, pad_left=2, avgpool_count_include_pad=1),
        ),
    ),
    Layer(
        name="Pooling3D",
        params=_PARAMS + _DEPTH,
        shapes=_shapes,
        reference=_reference,
        samples=(
            sample((16, 5, 6, 7), pooling_type=1, kernel_w=3, stride_w=2, pad_left=1),
            sample((1, 1, 1, 1), kernel_w=1),
            sample((24, 5, 4, 7), kernel_w=2, stride_w=2),
            sample((12, 4, 5, 6), kernel_w=3, kernel_d=2, pad_front=1, pad_behind=0, pad_mode=1),
            sample((8, 5, 4, 6), pooling_type=1, kernel_w=2, stride_d=2, pad_mode=3),
            sample((13, 3, 4, 5), pooling_type=1, global_pooling=1),
            sample((4, 7, 5, 6), adaptive_pooling=1, out_w=4, out_h=-233, out_d=3),
        ),
    ),
)
