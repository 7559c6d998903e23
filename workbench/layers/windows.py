"""The geometry that convolutions and pooling share: one Window for each spatial axis."""

from collections.abc import Sequence

from workbench.errors import require
from workbench.layers.record import Params
from workbench.programs.convolution import Window, spatial_axes

SIDES = {
    "d": ("pad_front", "pad_behind"),
    "h": ("pad_top", "pad_bottom"),
    "w": ("pad_left", "pad_right"),
}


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
