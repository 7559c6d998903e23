"""Batched tensors in MNN's layouts: channels first, channels last, or channels in blocks."""

from typing import Any

import numpy as np

from workbench.errors import one_of, require, whole_number
from workbench.numerics.arrays import Array, Shape, as_array, checked_shape

LANES = {"NC4HW4": 4, "NC8HW8": 8, "NC16HW16": 16}
LAYOUTS = ("NCHW", "NHWC", *LANES)


def logical_shape(shape: Shape, layout: str, channels: int | None) -> Shape:
    """(n, c, ...) of a tensor that has `shape` in `layout`."""
    lanes = LANES.get(layout)
    require(
        3 <= len(shape) - bool(lanes) <= 5 and (not lanes or shape[-1] == lanes),
        f"the shape {shape} is not {layout}, which has a batch, channels and 1 to 3 more axes"
        + (f", and then {lanes} lanes." if lanes else "."),
    )
    if not lanes:
        n, c, *rest = shape if layout == "NCHW" else (shape[0], shape[-1], *shape[1:-1])
        require(channels in (None, c), f"channels={channels}, but {layout} {shape} has {c}.")
        return (n, c, *rest)
    n, blocks, *rest, _ = shape
    least, most = (blocks - 1) * lanes + 1, blocks * lanes
    require(
        channels is not None and least <= channels <= most,
        f"channels={channels} must be from {least} to {most}: {layout} {shape} does not say how many"
        " of its lanes are padding.",
    )
    assert channels is not None
    return (n, channels, *rest)


def stored_shape(logical: Shape, layout: str) -> Shape:
    n, c, *rest = logical
    if layout in LANES:
        return (n, -(-c // LANES[layout]), *rest, LANES[layout])
    return logical if layout == "NCHW" else (n, *rest, c)


def convert_layout(x: Any, source: str, target: str, *, channels: int | None = None) -> Array:
    """A copy of `x`, of the same type, in another of NCHW, NHWC, NC4HW4, NC8HW8 and NC16HW16.

    "HW" stands for one to three axes. NC4HW4 has shape (n, ceil(c / 4), h, w, 4), and zeros past
    the last channel. To come back from it, give `channels`.
    """
    x, source = as_array("x", x), one_of("source", source, LAYOUTS)
    target = one_of("target", target, LAYOUTS)
    channels = None if channels is None else whole_number("channels", channels, 1)
    logical = logical_shape(checked_shape("x", x.shape), source, channels)
    n, c, *rest = logical
    if source in LANES:
        x = np.moveaxis(x, -1, 2).reshape(n, -1, *rest)[:, :c]
    elif source == "NHWC":
        x = np.moveaxis(x, -1, 1)
    if target in LANES:
        x = np.pad(x, [(0, 0), (0, -c % LANES[target]), *[(0, 0)] * len(rest)])
        x = np.moveaxis(x.reshape(n, -1, LANES[target], *rest), 2, -1)
    elif target == "NHWC":
        x = np.moveaxis(x, 1, -1)
    return x.copy(order="C")
