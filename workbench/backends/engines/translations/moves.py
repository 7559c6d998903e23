"""Layers that only move data."""

from typing import Any

import numpy as np

from workbench.backends.engines.network import Network, Value
from workbench.backends.engines.translations.composed import channels
from workbench.layers.families import borders, reshaping
from workbench.layers.record import Params
from workbench.numerics.arrays import Array


def _crop(n: Network, p: Params, *xs: Array) -> Value:
    starts = borders.crop_starts(p, [x.shape for x in xs])
    ends = [start + length for start, length in zip(starts, n.output_shapes[0], strict=True)]
    return n.Slice(xs[0][None], starts, ends, list(range(1, len(starts) + 1)))


def _padding(n: Network, p: Params, x: Array, per_channel_pad_data: Any = None) -> Value:
    widths = [(0, 0), *borders.pad_widths(p, x.shape)]
    pads = [width[side] for side in (0, 1) for width in widths]
    if p.type:
        return n.Pad(x[None], pads, mode=("edge", "reflect")[p.type - 1])
    y = n.Pad(x[None], pads, p.value)
    if per_channel_pad_data is None:
        return y
    inside = np.pad(np.ones((1, *x.shape), bool), widths)
    return n.Where(
        inside, y, np.broadcast_to(channels(per_channel_pad_data, inside.ndim), inside.shape)
    )


def _tile(n: Network, p: Params, x: Array) -> Value:
    shape, repeats = reshaping.tiled_shape(p, x.shape)
    return n.Tile(x.reshape(1, *shape), (1, *repeats))


def _shuffle_channel(n: Network, p: Params, x: Array) -> Value:
    rows = len(x) // p.group if p.reverse else p.group
    grid = n.Reshape(x[None], (1, rows, len(x) // rows, -1))
    return n.Reshape(n.Transpose(grid, perm=(0, 2, 1, 3)), (1, *x.shape))


def _slice(n: Network, p: Params, x: Array) -> Value:
    axis = p.axis % x.ndim
    lengths = [shape[axis] for shape in n.output_shapes]
    rest = x.shape[axis] - sum(lengths)
    parts = [*lengths, rest] if rest else lengths
    return n.Split(x[None], parts, axis=1 + axis, outputs=len(parts))[: len(lengths)]


def _reshape(n: Network, p: Params, x: Array) -> Value:
    return n.Reshape(x[None], (1, *n.output_shapes[0]))


TRANSLATIONS: dict[str, Any] = {
    "Reshape": _reshape,
    "Flatten": _reshape,
    "Squeeze": _reshape,
    "ExpandDims": _reshape,
    "Input": lambda n, p, x: n.Identity(x[None]),
    "Split": lambda n, p, x: tuple(n.Identity(x[None]) for _ in range(p.outputs)),
    "Noop": lambda n, p, *xs: tuple(n.Identity(x[None]) for x in xs[: p.outputs]),
    "MemoryData": lambda n, p, data: n.Identity(data[None]),
    "Crop": _crop,
    "Padding": _padding,
    "Permute": lambda n, p, x: n.Transpose(
        x[None], perm=(0, *(1 + axis for axis in reshaping.permutation(p, x.shape)))
    ),
    "Tile": _tile,
    "ShuffleChannel": _shuffle_channel,
    "PixelShuffle": lambda n, p, x: n.DepthToSpace(
        x[None], blocksize=p.upscale_factor, mode="DCR" if p.mode else "CRD"
    ),
    "Concat": lambda n, p, *xs: n.Concat(*(x[None] for x in xs), axis=1 + p.axis % xs[0].ndim),
    "Slice": _slice,
}
