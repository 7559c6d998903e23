"""Pictures of a trace, of one of its layers, and of a plan."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator

from workbench.errors import one_of, require
from workbench.models.diffing.result import Pair
from workbench.models.plan import Plan
from workbench.models.steps import storage
from workbench.models.trace import FAULTY, Maps, Row, Trace, percent
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FLOAT16
from workbench.views.figures import SPECIAL_COLOURS, Picture
from workbench.views.lettering import legible

ERRORS = ("own", "accumulated")
BLUE, ORANGE, RED, _GREY = "#0072b2", "#e69f00", "#d00000", "#9ecae1"
_LOST = SPECIAL_COLOURS["infinity"]
_COLOURS = colormaps["YlGnBu"].with_extremes(bad="#eeeeee", over=_LOST)
_DECADES = 3  # of an error scale
_HEIGHT = 256  # cells in a layer's column of channels
LEGEND = {
    "loc": "lower right",
    "bbox_to_anchor": (1, 1),
    "ncols": 5,
    "frameon": False,
    "fontsize": 9,
    "borderaxespad": 0,
}


class TracePanels:
    """Three panels that share the layers as their x axis."""

    def __init__(self, trace: Trace, metric: str = "own", is_compact: bool = False) -> None:
        """A compact one leaves room on the screen for a layer's picture under it."""
        one_of("metric", metric, ERRORS)
        self.trace, self.figure = (
            trace,
            Picture(figsize=(10, 4.6 if is_compact else 7), layout="constrained"),
        )
        self.axes = self.figure.subplots(3, sharex=True, height_ratios=(3, 3, 2.4))
        title(self.figure, f"{trace.headline}   output error {percent(trace.error)}")
        self._errors(self.axes[0])
        self._channels(self.axes[1], metric)
        self._ranges(self.axes[2])
        name_layers(self.axes[2], [row.name for row in trace])
        if is_compact:  # pointing at a layer names it
            self.axes[2].set_xticks([])
        self._cursors = [
            axes.axvline(0, color="black", lw=1, ls=":", visible=False) for axes in self.axes
        ]

    def mark(self, index: int) -> Picture:
        for cursor in self._cursors:
            cursor.set(xdata=[index, index], visible=True)
        return self.figure

    def layer_at(self, x: float, y: float) -> int | None:
        """The row under a pixel of the drawn figure, counted from the top left."""
        point = (x, self.figure.bbox.height - y)
        for axes in self.axes:
            if axes.bbox.contains(*point):
                index = round(axes.transData.inverted().transform(point)[0])
                return min(max(index, 0), len(self.trace) - 1)
        return None

    def _column(self, name: str) -> Array:
        return np.array([getattr(row, name) for row in self.trace], np.float64)

    def _errors(self, axes: Any) -> None:
        own, total = self._column("own_error"), self._column("accumulated_error")
        low, high = _span(np.concatenate([own, total]), 4)
        x, top = np.arange(len(own)), high * 3
        axes.set(yscale="log", ylim=(low, high * 5), ylabel="relative L2 error")
        by_weights = self._column("weight_share") > 0.5
        for mask, colour, source in (
            (~by_weights, _GREY, "activations"),
            (by_weights, BLUE, "weights"),
        ):
            if mask.any():
                axes.bar(
                    x[mask],
                    np.minimum(own, top)[mask],
                    0.85,
                    color=colour,
                    label=f"own, mostly {source}",
                )
        is_drawn = (total > 0) & np.isfinite(total)
        axes.plot(
            x[is_drawn],
            total[is_drawn],
            color=ORANGE,
            lw=1.8,
            marker=".",
            ms=4,
            label="accumulated",
        )
        is_narrow = bool(self.trace.quantization) or self.trace.options.declared.is_quantized
        marks = (
            (np.isinf(total), "s", _LOST, "not finite"),
            (np.array([bool(row.overflow) for row in self.trace]), "v", "black", "overflow"),
            (
                np.array([is_narrow and bool(row.outliers) for row in self.trace]),
                "d",
                "purple",
                "outliers",
            ),
            (np.array([row.verdict in FAULTY for row in self.trace]), "X", RED, "fault"),
        )
        for mask, marker, colour, label in marks:
            if mask.any():
                axes.plot(x[mask], np.full(mask.sum(), top), marker, color=colour, label=label)
        worst = int(np.argmax(np.where(np.isfinite(own), own, 0)))
        if 0 < own[worst] < np.inf:
            text = f"own {percent(own[worst])}: {self.trace.rows[worst].name}"
            point_out(axes, worst, own[worst], text, len(own))
        axes.legend(**LEGEND)

    def _channels(self, axes: Any, metric: str) -> None:
        columns = [getattr(row, metric).channels for row in self.trace]
        image = np.stack([each[np.arange(_HEIGHT) * len(each) // _HEIGHT] for each in columns], 1)
        shown = _show(axes, image, _norm(image), (-0.5, len(columns) - 0.5, 1, 0))
        axes.set_yticks([0, 1], ["first", "last"])
        axes.set_ylabel("channel")
        self.figure.colorbar(shown, ax=axes, pad=0.01, extend="max", label=f"{metric} ÷ RMS")

    def _ranges(self, axes: Any) -> None:
        peaks, sums = self._column("peak"), self._column("accumulator")
        x, format = np.arange(len(peaks)), storage(self.trace.options)
        least = FLOAT16.smallest_normal
        axes.set(yscale="log", ylabel="magnitude")
        axes.set_ylim(least / 20, 20 * min(max(FLOAT16.largest, *peaks, *sums), 1e38))
        axes.bar(x, peaks, 0.85, color=_GREY, label="largest value or weight")
        axes.plot(x[sums > 0], sums[sums > 0], ".", color=BLUE, label="largest partial sum")
        what = "" if format == FLOAT16 else " (not this precision's)"
        axes.axhline(FLOAT16.largest, color=RED, lw=1, label=f"float16's limits{what}")
        axes.axhline(least, color=RED, lw=1)
        axes.legend(**LEGEND)


def layer_figure(row: Row | Pair, metrics: Sequence[str] = ERRORS) -> Picture:
    """One layer's own and accumulated error: by channel, channel × row, and the worst channel."""
    figure = Picture(figsize=(10, 2.5 * len(metrics)), layout="constrained")
    title(figure, row.headline)
    grid = figure.subplots(len(metrics), 3, width_ratios=(2, 3, 3), squeeze=False)
    for metric, panels in zip(metrics, grid, strict=True):
        layer_panels(figure, panels, getattr(row, metric), metric)
    return figure


def layer_panels(figure: Picture, panels: Any, maps: Maps, metric: str) -> None:
    bars, overview, plane = panels
    channels, height, width = maps.shape
    edges = np.linspace(-0.5, channels - 0.5, len(maps.channels) + 1)
    sizes = np.minimum(maps.channels, _span(maps.channels, 1)[1])
    bars.stairs(sizes, edges, orientation="horizontal", fill=True, color=BLUE)
    bars.set(ylim=(channels - 0.5, -0.5), ylabel="channel", xlabel="RMS error ÷ layer's RMS")
    bars.set_title(f"{metric} error", size=10)
    bars.xaxis.set_major_locator(MaxNLocator(3))
    norm = _norm(maps.overview)
    _show(overview, maps.overview, norm, (-0.5, height - 0.5, channels - 0.5, -0.5))
    overview.set(xlabel="row", ylabel="channel")
    overview.set_title("worst of each row", size=10)
    shown = _show(plane, maps.plane, norm, (-0.5, width - 0.5, height - 0.5, -0.5))
    plane.set(xlabel="column", ylabel="row")
    plane.set_title(f"channel {maps.worst[0]}, the worst" if maps.worst else "no error", size=10)
    figure.colorbar(shown, ax=plane, pad=0.02, extend="max", label="error ÷ layer's RMS")
    for axis in (bars.yaxis, overview.xaxis, overview.yaxis, plane.xaxis, plane.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def plan_figure(plan: Plan) -> Picture:
    require(plan.effects, "This plan needed no search, so there is nothing to draw.")
    figure = Picture(figsize=(10, 3.4), layout="constrained")
    title(figure, plan.headline)
    axes, effects = figure.add_subplot(), np.array(list(plan.effects.values()))
    what = f"change in {legible(plan.metric)}" if plan.metric else "output error"
    marks = () if plan.metric else (plan.target, plan.error_before)
    low, high = _span(np.array([*effects, *marks]), 3)
    axes.set(yscale="log", ylim=(low, high * 3), ylabel=f"{what}, this layer alone")
    kept, x = np.array([name in plan.kept_units for name in plan.effects]), np.arange(len(effects))
    for mask, colour, label in (
        (~kept, _GREY, plan.precision),
        (kept, ORANGE, "kept in fp32"),
    ):
        axes.bar(x[mask], np.minimum(effects, high * 3)[mask], 0.85, color=colour, label=label)
    worst = int(effects.argmax())
    if effects[worst] > 0:
        point_out(axes, worst, min(effects[worst], high), list(plan.effects)[worst], len(effects))
    if not plan.metric:
        axes.axhline(plan.target, color="black", lw=1, label="target")
    axes.legend(**LEGEND)
    name_layers(axes, list(plan.effects))
    return figure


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
    text = legible(text)
    is_left = place < count / 2
    axes.plot([place], [height], "o", mfc="none", mec="black", ms=9)
    axes.annotate(
        text if len(text) <= 70 else f"{text[:26]}…{text[-43:]}",
        (place, height),
        (8 if is_left else -8, 8),
        textcoords="offset points",
        ha="left" if is_left else "right",
        size=9,
        parse_math=False,
        bbox={"fc": "white", "ec": "none", "alpha": 0.85, "pad": 1},
    ).set_in_layout(False)


def _span(values: Array, decades: int) -> tuple[float, float]:
    """From the largest finite value down to the smallest, but by no more than `decades`."""
    usable = values[np.isfinite(values) & (values > 0)].astype(np.float64)
    high = float(usable.max()) if usable.size else 1.0
    return max(float(usable.min(initial=high)) / 3, high / 10**decades), high


def _norm(image: Array) -> LogNorm:
    """Usual errors are pale, so that the large ones stand out."""
    low, high = _span(image, _DECADES)
    usable = image[np.isfinite(image) & (image > 0)]
    usual = float(np.median(usable)) / 2 if usable.size else low
    return LogNorm(min(max(low, usual), high / 10), high * 1.001)


def _show(axes: Any, image: Array, norm: Any, extent: tuple[float, ...]) -> Any:
    """No error is the palest colour, and an infinite one has its own."""
    clipped = np.clip(image.astype(np.float64), norm.vmin, norm.vmax * 10)
    return axes.imshow(
        clipped, _COLOURS, norm, aspect="auto", interpolation="nearest", extent=extent
    )
