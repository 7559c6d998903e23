"""Layers that only move data: each is one or more strided copies."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from workbench.backends.builtin.launches import cpu, gpu
from workbench.backends.builtin.run import Run
from workbench.layers.families.borders import crop_starts, pad_widths
from workbench.layers.families.reshaping import permutation, tiled_shape
from workbench.numerics.arrays import Array, Shape
from workbench.numerics.formats import FORMATS
from workbench.tensors.buffer import Buffer

_CHANNEL_DIGITS, _POSITION_DIGITS = 2, 4


class Border(IntEnum):
    """What lies beyond an axis's extent. The first three are Padding's `type`."""

    CONSTANT = 0
    REPLICATE = 1
    REFLECT = 2
    WRAP = 3
    KEEP = 4  # the output keeps what it holds


class Digit(NamedTuple):
    """Part of an output index. Its value i reads the input `start + i` strides along."""

    length: int
    stride: int
    extent: int
    start: int = 0


def whole(length: int, stride: int) -> Digit:
    return Digit(length, stride, length)


def _dense_strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def strided_copy(
    run: Run,
    x: Buffer,
    y: Buffer,
    channel: Sequence[Digit],
    position: Sequence[Digit],
    border: Border = Border.CONSTANT,
    fill: Array | float = 0.0,
) -> None:
    """`channel` and `position` split y's indices, outermost first. `fill` may be per channel."""
    unused, integer = [whole(1, 0)], y.layout.dtype not in FORMATS
    digits = [
        *unused * (_CHANNEL_DIGITS - len(channel)),
        *channel,
        *unused * (_POSITION_DIGITS - len(position)),
        *position,
    ]
    # Wide whatever the precision, so that the kernel's store is what rounds it.
    dtype = "int32" if integer else "float32"
    with np.errstate(over="ignore"):
        values = np.full(y.layout.channels, np.float32(fill), dtype)
    run.launch(
        "strided_copy",
        {"x": x, "fill": run.constant("the border", values, y.layout.pack, dtype), "y": y},
        integer=integer,
        border=int(border),
        **dict(zip(Digit._fields, zip(*digits, strict=True), strict=True)),  # type: ignore[arg-type]
    )


def copy(run: Run, x: Buffer, y: Buffer) -> None:
    """The same elements in the same order, in y's shape."""
    if cpu.copied(run, x, y) or gpu.copied(run, x, y):
        return
    size = y.layout.size
    strided_copy(run, x, y, [whole(y.layout.channels, size)], [whole(size, 1)])


def permute(run: Run, x: Buffer, y: Buffer, axes: Sequence[int]) -> None:
    shape, strides = x.layout.shape, _dense_strides(x.layout.shape)
    channel, *position = (whole(shape[axis], strides[axis]) for axis in axes)
    strided_copy(run, x, y, [channel], position)


def window(
    run: Run,
    x: Buffer,
    y: Buffer,
    starts: Sequence[int],
    border: Border = Border.CONSTANT,
    fill: Array | float = 0.0,
    shape: Shape | None = None,
) -> None:
    """y[i] = x[starts + i], with x seen as `shape`."""
    shape = shape or x.layout.shape
    channel, *position = map(Digit, y.layout.shape, _dense_strides(shape), shape, starts)
    strided_copy(run, x, y, [channel], position, border, fill)


def _offsets(parts: Sequence[Buffer], axis: int) -> list[list[int]]:
    """Where each part starts in the whole."""
    offsets, start = [], [0] * len(parts[0].layout.shape)
    for part in parts:
        offsets.append(start.copy())
        start[axis] += part.layout.shape[axis]
    return offsets


def _concat(run: Run) -> None:
    for x, offset in zip(run.inputs, _offsets(run.inputs, run.p.axis), strict=True):
        window(run, x, run.y, [-n for n in offset], Border.KEEP)


def _slice(run: Run) -> None:
    for y, offset in zip(run.outputs, _offsets(run.outputs, run.p.axis), strict=True):
        window(run, run.x, y, offset)


def _to_every_output(run: Run) -> None:
    for y in run.outputs:
        copy(run, run.x, y)


def _noop(run: Run) -> None:
    for x, y in zip(run.inputs, run.outputs, strict=False):
        copy(run, x, y)


def _memory_data(run: Run) -> None:
    copy(run, run.constant("data", run.case.weights["data"], run.y.layout.pack), run.y)


def _padding(run: Run) -> None:
    starts = [-before for before, _ in pad_widths(run.p, run.x.layout.shape)]
    fill = run.case.weights.get("per_channel_pad_data", run.p.value)
    window(run, run.x, run.y, starts, Border(run.p.type), fill)


def _tile(run: Run) -> None:
    shape, _ = tiled_shape(run.p, run.x.layout.shape)
    window(run, run.x, run.y, [0] * len(shape), Border.WRAP, shape=shape)


def _shuffle_channel(run: Run) -> None:
    channels, size = run.x.layout.channels, run.x.layout.size
    groups = channels // run.p.group if run.p.reverse else run.p.group
    members = channels // groups
    channel = [whole(members, size), whole(groups, members * size)]
    strided_copy(run, run.x, run.y, channel, [whole(size, 1)])


def _pixel_shuffle(run: Run) -> None:
    (_, h, w), channels, factor = run.x.layout.shape, run.y.layout.channels, run.p.upscale_factor
    per_channel, per_pixel = (h * w, channels * h * w) if run.p.mode else (factor**2 * h * w, h * w)
    rows = [whole(h, w), whole(factor, factor * per_pixel)]
    columns = [whole(w, 1), whole(factor, per_pixel)]
    strided_copy(run, run.x, run.y, [whole(channels, per_channel)], rows + columns)


LAUNCHES = {
    **dict.fromkeys(
        ("Input", "Split", "Packing", "Reshape", "Flatten", "Squeeze", "ExpandDims"),
        _to_every_output,
    ),
    "Noop": _noop,
    "MemoryData": _memory_data,
    "Concat": _concat,
    "Slice": _slice,
    "Crop": lambda run: window(run, run.x, run.y, crop_starts(run.p, run.case.input_shapes)),
    "Padding": _padding,
    "Tile": _tile,
    "Permute": lambda run: permute(run, run.x, run.y, permutation(run.p, run.x.layout.shape)),
    "ShuffleChannel": _shuffle_channel,
    "PixelShuffle": _pixel_shuffle,
}
