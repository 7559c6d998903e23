"""Crop and Padding."""

from collections.abc import Sequence

import numpy as np

from workbench.errors import require
from workbench.layers.moves import (
    ELEMENT_TYPES,
    REST,
    move,
    named_lengths,
    refuse,
    refuse_expressions,
)
from workbench.layers.record import (
    Layer,
    Param,
    Params,
    Shapes,
    Weight,
    check_rank,
    checked_axis,
    per_channel,
    sample,
)
from workbench.numerics.arrays import Shape, axis_names
from workbench.programs.graph import (
    Node,
    joined,
)

_OFFSETS = {"woffset": 0, "hoffset": 1, "doffset": 13, "coffset": 2}
_LENGTHS = {"outw": 3, "outh": 4, "outd": 14, "outc": 5}
_END_OFFSETS = {"woffset2": 6, "hoffset2": 7, "doffset2": 15, "coffset2": 8}
_BORDERS = {"top": 0, "bottom": 1, "left": 2, "right": 3, "front": 7, "behind": 8}
_NUMPY_MODES = {1: "edge", 2: "reflect"}

Span = tuple[int, int]


def _crop_arity(p: Params) -> int:
    """Given no lengths at all, Crop takes them from the shape of a second input."""
    refuse_expressions(p)
    require(
        p.woffset != REST,
        "woffset=-233 is not accepted: the output's shape would depend on an input's values.",
    )
    return 1 if p.starts or p.ends or any(p[name] for name in _LENGTHS | _END_OFFSETS) else 2


def _sliced_spans(p: Params, shape: Shape) -> list[Span]:
    refuse(p, [*_OFFSETS, *_LENGTHS, *_END_OFFSETS], "starts and ends already give the box")
    axes = [checked_axis(axis, shape) for axis in p.axes or range(len(shape))]
    require(
        len(p.starts) == len(p.ends) == len(axes) == len(set(axes)),
        f"starts={p.starts} and ends={p.ends} need one value for each of axes {tuple(axes)},"
        " which must differ.",
    )
    spans = [(0, length) for length in shape]
    for axis, start, end in zip(axes, p.starts, p.ends, strict=True):
        length = shape[axis]
        start = 0 if start == REST else start if start >= 0 else length + start
        end = length if end == REST else min(end, length) if end > 0 else length + end
        spans[axis] = (start, end)
    return spans


def _offset_spans(p: Params, shapes: Shapes) -> list[Span]:
    shape, names = shapes[0], axis_names(len(shapes[0]))
    refuse(p, ["axes"], "it needs starts and ends")
    absent = [f"{name}offset{end}" for name in "cdhw" if name not in names for end in ("", "2")]
    refuse(p, absent, f"the input {shape} has no such axis")
    spans = []
    for name, length in zip(names, shape, strict=True):
        start, wanted = p[f"{name}offset"], p[f"out{name}"]
        if len(shapes) == 2:
            keeps_channels = name == "c" and len(shapes[1]) != len(shape)
            end = start + (length if keeps_channels else named_lengths(shapes[1])[name])
        else:
            end = length - p[f"{name}offset2"]
            end = end if wanted == REST else min(end, start + wanted)
        spans.append((start, end))
    return spans


def _crop_spans(p: Params, shapes: Shapes) -> list[Span]:
    for shape in shapes:
        check_rank(shape, 1, 2, 3, 4)
    shape = shapes[0]
    spans = _sliced_spans(p, shape) if p.starts or p.ends else _offset_spans(p, shapes)
    for name, length, (start, end) in zip(axis_names(len(shape)), shape, spans, strict=True):
        hint = f" out{name}=-233 keeps the rest." if start == end and not p.starts else ""
        require(
            0 <= start < end <= length,
            f"the box runs from {start} to {end} along {name}, but must be a part of 0 to {length}"
            f" that is not empty.{hint}",
        )
    return spans


def crop_starts(p: Params, shapes: Shapes) -> list[int]:
    return [start for start, _ in _crop_spans(p, shapes)]


def _crop(p: Params, *xs: Node) -> Node:
    return xs[0][tuple(slice(*span) for span in _crop_spans(p, [x.shape for x in xs]))]


def pad_widths(p: Params, shape: Shape) -> list[Span]:
    """front and behind pad the channels in three dimensions, and the depth in four."""
    return [(0, 0), (p.front, p.behind), (p.top, p.bottom), (p.left, p.right)][-len(shape) :]


def _padding_shapes(p: Params, shapes: Shapes) -> Shapes:
    shape = shapes[0]
    check_rank(shape, 1, 2, 3, 4)
    absent = ["front", "behind", "per_channel_pad_data_size"] * (len(shape) < 3)
    refuse(p, absent + ["top", "bottom"] * (len(shape) < 2), f"the input {shape} has no such axis")
    widths = pad_widths(p, shape)
    for name, length, pair in zip(axis_names(len(shape)), shape, widths, strict=True):
        require(
            p.type != 2 or max(pair) < length,
            f"type=2 reflects, so the borders {pair} must be narrower than {name}={length}.",
        )
    padded = tuple(length + sum(pair) for length, pair in zip(shape, widths, strict=True))
    require(
        p.per_channel_pad_data_size in (0, padded[0]),
        f"per_channel_pad_data_size={p.per_channel_pad_data_size} must be 0, or the output's"
        f" {padded[0]} channels.",
    )
    return [padded]


def _padding_weights(p: Params) -> dict[str, Weight]:
    size = p.per_channel_pad_data_size
    return {"per_channel_pad_data": Weight((size,))} if size else {}


def _padding_types(p: Params) -> Sequence[str]:
    """Integer types too, where they can hold the border."""

    def holds(dtype: str) -> bool:
        info, is_whole = np.iinfo(dtype), p.value.is_integer() and abs(p.value) <= 2**24
        return is_whole and info.min <= p.value <= info.max and not p.per_channel_pad_data_size

    return [dtype for dtype in ELEMENT_TYPES if dtype == "float32" or holds(dtype)]


def _padding(p: Params, x: Node, per_channel_pad_data: Node | None = None) -> Node:
    widths = pad_widths(p, x.shape)
    if p.type:
        return x.move(lambda array: np.pad(array, widths, _NUMPY_MODES[p.type]))  # type: ignore[call-overload]
    if per_channel_pad_data is None:
        return x.pad(widths, p.value)
    inside = np.pad(np.ones(x.shape, bool), widths)
    return joined(
        lambda array, fill: np.where(inside, np.pad(array, widths), fill),
        x,
        per_channel(per_channel_pad_data, x),
    )


LAYERS = (
    move(
        name="Crop",
        params=(
            *(Param(name, id) for name, id in (_OFFSETS | _LENGTHS | _END_OFFSETS).items()),
            Param("starts", 9, (), kind="ints"),
            Param("ends", 10, (), kind="ints"),
            Param("axes", 11, (), kind="ints"),
            Param("starts_expr", 19, "", kind="text"),
            Param("ends_expr", 20, "", kind="text"),
            Param("axes_expr", 21, "", kind="text"),
        ),
        arity=_crop_arity,
        shapes=lambda p, shapes: [tuple(end - start for start, end in _crop_spans(p, shapes))],
        reference=_crop,
        samples=(
            sample((16, 7, 9), woffset=2, hoffset=1, outw=5, outh=4, outc=REST),
            sample((13,), woffset=3, outw=REST, woffset2=2),
            sample((24, 5, 3), starts=(3,), ends=(19,), axes=(0,)),
            sample((12, 4, 5, 6), doffset=1, coffset=4, outw=5, outh=REST, outd=2, outc=8),
            sample((24, 9), starts=(8, -7), ends=(REST, -1)),
            sample((8, 9, 11), starts=(2, 2), ends=(-2, 2**31 - 1), axes=(-2, -1)),
            sample((16, 7, 9), (8, 4, 5), woffset=1, hoffset=2, coffset=4),
            sample((5, 7, 9), (3, 4), woffset=1),
            sample((8, 4, 5, 6), (4, 2, 3, 3), doffset=2, hoffset=1),
            sample((9, 6, 7), outw=REST, outh=REST, outc=REST, hoffset2=2, coffset2=1),
        ),
    ),
    Layer(
        name="Padding",
        params=(
            *(Param(name, id, least=0) for name, id in _BORDERS.items()),
            Param("type", 4, choices=(0, 1, 2)),  # constant, replicate, reflect
            Param("value", 5, 0.0, kind="float"),
            Param("per_channel_pad_data_size", 6, least=0),
        ),
        shapes=_padding_shapes,
        weights=_padding_weights,
        dtypes=_padding_types,
        reference=_padding,
        samples=(
            sample((16, 5, 7), top=1, bottom=2, left=2, right=1, value=0.3),
            sample((13,), left=3, right=8, type=2),
            sample((8, 3, 5), top=2, left=1, front=3, behind=5, type=1),
            sample((12, 4, 5), bottom=3, right=2, front=4, behind=4, type=2),
            sample((16, 9), top=4, bottom=4, left=1, value=-2.0),
            sample((12, 3, 3), behind=4),
            sample((8, 3, 4), top=1, right=2, front=8, per_channel_pad_data_size=16),
            sample((8, 3, 4, 5), top=1, left=2, front=1, behind=2, per_channel_pad_data_size=8),
            sample((5, 3, 4, 5), top=1, bottom=3, left=2, front=2, behind=1, type=2),
            sample((4, 2, 3, 3), bottom=1, right=4, front=3, type=1),
            sample((7, 6), top=2, bottom=3, right=1, type=1),
        ),
    ),
)
