"""The picture of a trace: errors, channels and ranges along its layers."""

from typing import Any

import numpy as np

from workbench.errors import one_of
from workbench.models.steps import storage
from workbench.models.trace import FAULTY, Trace, percent
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FLOAT16
from workbench.views.along_layers import (
    BLUE,
    ERRORS,
    GREY,
    LEGEND,
    LOST,
    ORANGE,
    RED,
    colour_scale,
    name_layers,
    point_out,
    show_errors,
    span,
    title,
)
from workbench.views.figures import Picture

_HEIGHT = 256  # cells in a layer's column of channels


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
        low, high = span(np.concatenate([own, total]), 4)
        x, top = np.arange(len(own)), high * 2
        axes.set(yscale="log", ylim=(low, high * 20), ylabel="relative L2 error")
        by_weights = self._column("weight_share") > 0.5
        for mask, colour, source in (
            (~by_weights, GREY, "activations"),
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
            (np.isinf(total), "s", LOST, "not finite"),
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
        shown = show_errors(axes, image, colour_scale(image), (-0.5, len(columns) - 0.5, 1, 0))
        axes.set_yticks([0, 1], ["first", "last"])
        axes.set_ylabel("channel")
        bar = self.figure.colorbar(shown, ax=axes, pad=0.01, extend="max", label=f"{metric} ÷ RMS")
        bar.ax.tick_params(which="minor", labelright=False)  # they would overlap

    def _ranges(self, axes: Any) -> None:
        peaks, sums = self._column("peak"), self._column("accumulator")
        x, format = np.arange(len(peaks)), storage(self.trace.options)
        least = FLOAT16.smallest_normal
        axes.set(yscale="log", ylabel="magnitude")
        axes.set_ylim(least / 20, 20 * min(max(FLOAT16.largest, *peaks, *sums), 1e38))
        axes.bar(x, peaks, 0.85, color=GREY, label="largest value or weight")
        if sums.any():
            axes.plot(x[sums > 0], sums[sums > 0], ".", color=BLUE, label="largest partial sum")
        what = "" if format == FLOAT16 else " (not this precision's)"
        axes.axhline(FLOAT16.largest, color=RED, lw=1, label=f"float16's limits{what}")
        axes.axhline(least, color=RED, lw=1)
        axes.legend(**LEGEND)
