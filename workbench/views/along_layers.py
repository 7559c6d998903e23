"""What the pictures of a model share: colours, scales, and an axis of layers."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm

from workbench.numerics.arrays import Array
from workbench.views.figures import SPECIAL_COLOURS, Picture
from workbench.views.lettering import fit, legible, letter

ERRORS = ("own", "accumulated")
BLUE, ORANGE, RED, GREY = "#0072b2", "#e69f00", "#d00000", "#9ecae1"
LOST = SPECIAL_COLOURS["infinity"]
_COLOURS = colormaps["YlGnBu"].with_extremes(bad="#eeeeee", over=LOST)
_AXES = 0.8  # of a picture's width
_DECADES = 3  # of an error scale
LEGEND = {
    "loc": "lower right",
    "bbox_to_anchor": (1, 1),
    "ncols": 5,
    "frameon": False,
    "fontsize": 9,
    "borderaxespad": 0,
}


def title(figure: Picture, text: str) -> None:
    figure.suptitle(
        textwrap.fill(text, 120, max_lines=2), x=0.01, ha="left", size=11, parse_math=False
    )


def name_layers(axes: Any, names: Sequence[str]) -> None:
    def label(name: str) -> str:
        name = legible(name)
        return (name if len(name) <= 14 else f"…{name[-13:]}").replace("$", r"\$")

    places = range(0, len(names), -(-len(names) // 50))
    axes.set(xlim=(-0.5, len(names) - 0.5), xlabel="layer, in running order")
    axes.set_xticks(places, [label(names[place]) for place in places])
    axes.tick_params("x", labelrotation=90, labelsize=8)


def point_out(axes: Any, place: int, height: float, text: str, count: int) -> None:
    """In a large model a bar is a pixel or two wide, and most have no name under them."""
    is_left = place < count / 2
    axes.plot([place], [height], "o", mfc="none", mec="black", ms=9)
    label = axes.annotate(
        legible(text),
        (place, height),
        (place, 0.97),
        textcoords=axes.get_xaxis_transform(),
        ha="left" if is_left else "right",
        va="top",
        arrowprops={"arrowstyle": "-", "lw": 0.8, "relpos": (0 if is_left else 1, 0), "shrinkB": 5},
        size=9,
        parse_math=False,
        bbox={"fc": "white", "ec": "none", "alpha": 0.85, "pad": 1},
    )
    label.set_in_layout(False)
    letter(label)
    room = max(place, count - 1 - place) + 0.5  # in layers, towards the farther end
    figure = axes.figure
    fit(label, _AXES * figure.bbox.width * room / count, figure.canvas.get_renderer(), ending=0.6)


def span(values: Array, decades: int) -> tuple[float, float]:
    """From the largest finite value down to the smallest, but by no more than `decades`."""
    usable = values[np.isfinite(values) & (values > 0)].astype(np.float64)
    high = float(usable.max()) if usable.size else 1.0
    return max(float(usable.min(initial=high)) / 3, high / 10**decades), high


def colour_scale(image: Array) -> LogNorm:
    """Usual errors are pale, so that the large ones stand out."""
    low, high = span(image, _DECADES)
    usable = image[np.isfinite(image) & (image > 0)]
    usual = float(np.median(usable)) / 2 if usable.size else low
    return LogNorm(min(max(low, usual), high / 10), high * 1.001)


def show_errors(axes: Any, image: Array, norm: Any, extent: tuple[float, ...]) -> Any:
    """No error is the palest colour, and an infinite one has its own."""
    clipped = np.clip(image.astype(np.float64), norm.vmin, norm.vmax * 10)
    return axes.imshow(
        clipped, _COLOURS, norm, aspect="auto", interpolation="nearest", extent=extent
    )
