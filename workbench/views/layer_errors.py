"""The picture of one layer of a trace or a diff."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from workbench.models.diffing.result import Pair
from workbench.models.trace import Maps, Row
from workbench.views.along_layers import (
    BLUE,
    ERRORS,
    colour_scale,
    show_errors,
    span,
    title,
)
from workbench.views.figures import Picture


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
    sizes = np.minimum(maps.channels, span(maps.channels, 1)[1])
    bars.stairs(sizes, edges, orientation="horizontal", fill=True, color=BLUE)
    bars.set(ylim=(channels - 0.5, -0.5), ylabel="channel", xlabel="RMS error ÷ layer's RMS")
    bars.set_title(f"{metric} error", size=10)
    bars.xaxis.set_major_locator(MaxNLocator(3))
    norm = colour_scale(maps.overview)
    show_errors(overview, maps.overview, norm, (-0.5, height - 0.5, channels - 0.5, -0.5))
    overview.set(xlabel="row", ylabel="channel")
    overview.set_title("worst of each row", size=10)
    shown = show_errors(plane, maps.plane, norm, (-0.5, width - 0.5, height - 0.5, -0.5))
    plane.set(xlabel="column", ylabel="row")
    plane.set_title(f"channel {maps.worst[0]}, the worst" if maps.worst else "no error", size=10)
    figure.colorbar(shown, ax=plane, pad=0.02, extend="max", label="error ÷ layer's RMS")
    for axis in (bars.yaxis, overview.xaxis, overview.yaxis, plane.xaxis, plane.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
