"""The geometry that convolutions and pooling share: one Window for each spatial axis."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from workbench.errors import require
from workbench.layers.record import Params
from workbench.numerics.arrays import Array

SIDES = {
    "d": ("pad_front", "pad_behind"),
    "h": ("pad_top", "pad_bottom"),
    "w": ("pad_left", "pad_right"),
}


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


def axes_of(p: Params) -> str:
    return "".join(axis for axis in "dhw" if f"kernel_{axis}" in p)


def pads(p: Params, axis: str) -> tuple[int, int]:
    before, after = SIDES[axis]
    return p[before], p[after]


def split_padding(total: int, upper: bool) -> tuple[int, int]:
    """SAME padding. The odd element goes after (upper) or before."""
    less = max(total, 0) // 2
    more = max(total, 0) - less
    return (less, more) if upper else (more, less)


def check_fit(windows: Sequence[Window]) -> None:
    for axis, window in zip(spatial_axes(len(windows)), windows, strict=True):
        require(
            window.outputs > 0,
            f"kernel_{axis}={window.kernel} spans {window.extent} elements, but the padded input"
            f" has only {window.before + window.length + window.after} along {axis}.",
        )


def patches(padded: Array, windows: Sequence[Window]) -> Array:
    """A (channel, *kernel, *output) view of an input that has its padding."""
    rank = len(windows)
    axes = tuple(range(1, rank + 1))
    view = np.lib.stride_tricks.sliding_window_view(padded, [w.extent for w in windows], axes)
    steps = [*(w.stride for w in windows), *(w.dilation for w in windows)]
    view = view[(slice(None), *(slice(None, None, step) for step in steps))]
    return view.transpose(0, *range(rank + 1, 2 * rank + 1), *axes)
