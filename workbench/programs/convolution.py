"""A grouped convolution in any number of dimensions, as one node of products."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.numerics.arrays import Array
from workbench.programs.graph import Node
from workbench.programs.primitives import Products

_COLUMN_ELEMENTS = 1 << 20  # of the im2col matrix, at a time


@dataclass(frozen=True)
class Window:
    length: int  # of the input
    kernel: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def outputs(self) -> int:
        return (self.before + self.length + self.after - self.extent) // self.stride + 1

    @property
    def same_padding(self) -> int:
        """The padding that makes ceil(length / stride) outputs. It is negative if none is needed."""
        return self.extent + (self.length - 1) // self.stride * self.stride - self.length


def spatial_axes(rank: int) -> str:
    return "dhw"[-rank:]


def patches(padded: Array, windows: Sequence[Window]) -> Array:
    """A (channel, *kernel, *output) view of an input that has its padding."""
    padded = np.ascontiguousarray(padded)
    axes = list(zip(windows, padded.shape[1:], padded.strides[1:], strict=True))
    taps = [(w.kernel, w.dilation * step) for w, _, step in axes]
    places = [((n - w.extent) // w.stride + 1, w.stride * step) for w, n, step in axes]
    shape, strides = zip((len(padded), padded.strides[0]), *taps, *places, strict=True)
    return np.ndarray(shape, padded.dtype, padded.data, 0, strides)


def _by_im2col(
    geometry: list[Window], group: int, weight: Array, padded: Array, bias: Any, product: Any
) -> Array:
    """Multiply the weights by the im2col matrix, a few rows of the output at a time."""
    outputs, rank, view = len(weight), len(geometry), patches(padded, geometry)
    matrix = weight.reshape(group, outputs // group, -1)
    start = None if bias is None else bias.reshape(group, -1, 1)
    rows = view.shape[rank + 1]
    step = max(1, _COLUMN_ELEMENTS * rows // view.size)
    parts = []
    for first in range(0, rows, step):
        columns = view[(slice(None),) * (rank + 1) + (slice(first, first + step),)]
        parts.append(product(matrix, columns.reshape(group, matrix.shape[-1], -1), start))
    sums = np.concatenate(parts, -1) if len(parts) > 1 else parts[0]
    return sums.reshape(outputs, *view.shape[rank + 1 :])


def convolve(
    padded: Node,
    weight: Node,
    bias: Node | None,
    geometry: list[Window],
    group: int,
    mirrored: bool = False,
    **traits: Any,
) -> Node:
    """The input may have a batch axis before its channels."""

    def function(weights: Array, x: Array, *rest: Any) -> Array:
        if x.ndim == weights.ndim:
            return np.stack([function(weights, sample, *rest) for sample in x])
        taps = tuple(range(2, weights.ndim))
        return _by_im2col(
            geometry, group, np.flip(weights, taps) if mirrored else weights, x, *rest
        )

    terms = ("input channel", *(f"tap {axis}" for axis in spatial_axes(len(geometry))))
    batch = padded.shape[: -1 - len(geometry)]
    shape = (*batch, weight.shape[0], *(window.outputs for window in geometry))
    start = () if bias is None else (bias.reshape(-1, *[1] * len(geometry)),)
    op = Products(function, dict(enumerate(terms, 1)), has_samples=bool(batch), **traits)
    return Node(op, (weight, padded, *start), shape)
