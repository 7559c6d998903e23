"""What all pictures share: a figure that shows itself in a notebook, and the colours of error."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import ListedColormap, Normalize, TwoSlopeNorm, to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.text import Text
from PIL import Image

from workbench.entry import entry_point
from workbench.numerics.arrays import Array, error_of, over
from workbench.numerics.formats import FORMATS
from workbench.views.lettering import fit, letter

# Blue against orange, and these three, stay apart under the common kinds of colour blindness.
SPECIAL_COLOURS = {"NaN": "#000000", "infinity": "#cc79a7", "unwritten": "#009e73"}
_CALM_THEN_LOUD = ListedColormap(
    np.vstack(
        [
            colormaps["Blues"](np.linspace(0.02, 0.55, 128)),
            colormaps["YlOrBr"](np.linspace(0.3, 0.95, 128)),
        ]
    )
)
_DECADES = (-2, 3)  # of error ÷ budget


class Picture(Figure):
    """Made without pyplot, so that it changes no global state and needs no closing."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(dpi=100, facecolor="white", **keywords)
        FigureCanvasAgg(self)

    def draw(self, renderer: Any) -> None:
        for label in self.findobj(Text):
            letter(label)
        for label in self.texts:
            if label.get_horizontalalignment() == "left":
                fit(label, self.bbox.width * (0.995 - label.get_position()[0]), renderer)
        rooms = {axes.title: axes.bbox.width for axes in self.axes}
        rooms |= {label: self.bbox.width / 3 for each in self.legends for label in each.get_texts()}
        for label, width in rooms.items():
            if not label.get_parse_math():  # it is a user's name
                fit(label, width, renderer)
        super().draw(renderer)

    savefig = entry_point(Figure.savefig)

    def png(self) -> bytes:
        self.canvas.draw()
        pixels = Image.fromarray(np.asarray(self.canvas.buffer_rgba())).convert("RGB")  # type: ignore[attr-defined]
        file = io.BytesIO()
        pixels.save(file, "png", compress_level=3)
        return file.getvalue()

    _repr_png_ = png

    def __repr__(self) -> str:
        return "<Figure>"


def _error(elements: Any) -> Array:
    return error_of(elements["expected"], elements["actual"])


def _signed(elements: Any, dtype: str) -> Array:
    return np.where(elements["actual"] < elements["expected"], -1, 1) * _error(elements)


def _ulps(elements: Any, dtype: str) -> Array:
    ulp = FORMATS[dtype].ulp(elements["expected"]) if dtype in FORMATS else np.ones(())
    return over(_error(elements), ulp)


# By name: the label, and the function of (elements, storage type).
METRICS: dict[str, tuple[str, Callable[[Any, str], Array]]] = {
    "budget": ("error ÷ budget", lambda e, dtype: over(_error(e), e["budget"])),
    "raw": ("|actual − expected|", lambda e, dtype: _error(e)),
    "relative": ("error ÷ |expected|", lambda e, dtype: over(_error(e), np.abs(e["expected"]))),
    "ulp": ("error in ulps", _ulps),
    "signed": ("actual − expected", _signed),
}


@dataclass(frozen=True)
class Scale:
    """A metric's colours. All but the signed one are logarithmic, and `norm` works on exponents."""

    metric: str
    dtype: str
    colormap: Any
    norm: Any

    @classmethod
    def fitted(cls, metric: str, dtype: str, elements: Array) -> "Scale":
        if metric == "budget":
            return cls(metric, dtype, _CALM_THEN_LOUD, TwoSlopeNorm(0, *_DECADES))
        sizes = np.abs(METRICS[metric][1](elements, dtype))
        top = sizes[np.isfinite(sizes)].max(initial=0) or 1.0
        if metric == "signed":
            return cls(metric, dtype, colormaps["PuOr_r"], Normalize(-top, top))
        highest = np.ceil(np.log10(top))
        return cls(metric, dtype, colormaps["YlGnBu"], Normalize(highest - 4, highest))

    @property
    def label(self) -> str:
        return METRICS[self.metric][0]

    @property
    def ends(self) -> tuple[float, float]:
        return self.norm.vmin, self.norm.vmax

    def ticks(self) -> tuple[list[float], list[str]]:
        low, high = self.ends
        if self.metric == "signed":
            return [low, 0, high], [f"{low:.2g}", "0", f"{high:.2g}"]
        exponents = np.arange(low, high + 1)
        return list(exponents), [f"{10.0**exponent:g}" for exponent in exponents]

    def positions(self, elements: Array) -> Array:
        values = METRICS[self.metric][1](elements, self.dtype)
        with np.errstate(divide="ignore"):
            values = values if self.metric == "signed" else np.log10(values)
        return np.clip(np.nan_to_num(values, nan=self.ends[1]), *self.ends)

    def colours(self, elements: Array) -> Array:
        positions = self.positions(elements)
        # An error of exactly the budget passes, so it must look calm.
        colours = self.colormap(np.asarray(self.norm(positions)) - 1e-6 * (positions == 0))
        wrong, actual = _error(elements) != 0, elements["actual"]
        masks = (wrong & np.isnan(actual), wrong & np.isinf(actual), elements["unwritten"])
        for mask, colour in zip(masks, SPECIAL_COLOURS.values(), strict=True):
            colours[mask] = to_rgba(colour)
        return colours

    def draw_bar(self, axes: Any) -> None:
        for image in list(axes.images):
            image.remove()
        strip = self.colormap(self.norm(np.linspace(*self.ends, 200)))[:, None]
        axes.imshow(strip, extent=(0, 1, *self.ends), origin="lower", aspect="auto")
        axes.set(xticks=[], ylim=self.ends)
        axes.set_yticks(*self.ticks())
        axes.yaxis.tick_right()
        axes.yaxis.set_label_position("right")
        axes.set_ylabel(self.label)


def special_legend(figure: Figure, **placement: Any) -> None:
    handles = [Patch(color=colour, label=name) for name, colour in SPECIAL_COLOURS.items()]
    figure.legend(handles=handles, frameon=False, fontsize=9, handlelength=1, **placement)
