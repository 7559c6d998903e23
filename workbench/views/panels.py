"""The four panels of one report. The figure is built once and redrawn, which keeps the explorer quick."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator

from workbench.errors import one_of, require
from workbench.numerics.arrays import Array, index_text
from workbench.reports.overview import Overview, as_volume, grid_columns, lane_count, summarize
from workbench.reports.report import Report
from workbench.views.figures import METRICS, Picture, Scale, special_legend

_MARK = "#d00000"
_MOST_BOUNDARIES = 32


def chosen_overview(
    report: Report, output: int | None, metric: str, channel: Any, depth: Any
) -> Overview:
    """By default the worst output and its worst plane. Another plane needs the full tensors."""
    one_of("metric", metric, METRICS)
    overviews = report.overviews
    if output is None:
        output = int(np.argmax([each.worst for each in overviews]))
    overview = overviews[one_of("output", output, range(len(overviews)))]
    is_default = channel is None and depth is None
    if is_default and (metric == "budget" or not report.tensors):
        return overview
    require(
        report.tensors,
        'This report has kept only its worst plane. Sweep with keep="all", or check the cell again.',
    )
    tensors = report.tensors[output]
    if isinstance(channel, str) or isinstance(depth, str):
        tensors = tensors.with_first(_first_axes(overview.names, channel, depth))
        channel, depth = (None if isinstance(each, str) else each for each in (channel, depth))
        overview, is_default = summarize(tensors), channel is None and depth is None
    c, d, _, _ = as_volume(overview.shape)
    score = None
    if metric != "budget":
        score = np.nan_to_num(np.abs(METRICS[metric][1](vars(tensors), tensors.dtype)), nan=np.inf)
    if is_default:
        return summarize(tensors, score)
    worst = plane_of(overview)
    plane = (worst[0] if channel is None else channel, worst[1] if depth is None else depth)
    for name, index, length in zip(("channel", "depth"), plane, (c, d), strict=True):
        require(index in range(length), f"{name}={index!r} must be from 0 to {length - 1}.")
    return summarize(tensors, score, plane)


def _first_axes(names: Sequence[str], channel: Any, depth: Any) -> list[int]:
    """The channel's axis, and the depth's if that is named."""
    chosen = [
        names.index(one_of(what, name, names)) if isinstance(name, str) else None
        for what, name in (("channel", channel), ("depth", depth))
    ]
    require(chosen[0] != chosen[1], "channel and depth must be different axes.")
    first = int(chosen[1] == 0 and len(names) > 1) if chosen[0] is None else chosen[0]
    return [first, *(axis for axis in chosen[1:] if axis not in (None, first))]


def plane_of(overview: Overview) -> tuple[int, int]:
    channel, depth, _, _ = np.unravel_index(
        overview.plane["index"].flat[0], as_volume(overview.shape)
    )
    return int(channel), int(depth)


def _marks(report: Report, overview: Overview) -> dict[int, tuple[int, ...]]:
    """The first finding's, on the axes as the picture orders them."""
    own = [each.names for each in report.overviews if {*each.names} == {*overview.names}]
    marks = report.findings[0].marks if report.findings and own else ()
    return {overview.names.index(own[0][axis]): at for axis, at in marks if axis < len(own[0])}


class Panels:
    def __init__(self) -> None:
        figure = self.figure = Picture(figsize=(10, 5.8))
        self.title = figure.text(
            0.012, 0.98, "", va="top", weight="bold", size=11, parse_math=False
        )
        self.caption = figure.text(0.012, 0.935, "", va="top", size=9.5, parse_math=False)
        self.grid = figure.add_axes((0.06, 0.085, 0.23, 0.7))
        self.plane = figure.add_axes((0.355, 0.085, 0.23, 0.7))
        self.lanes = figure.add_axes((0.69, 0.525, 0.185, 0.26))
        self.points = figure.add_axes((0.69, 0.085, 0.185, 0.28))
        self.bar = figure.add_axes((0.89, 0.24, 0.015, 0.545))
        special_legend(figure, loc="lower left", bbox_to_anchor=(0.878, 0.06))
        self.shown: dict[Any, tuple[Array, tuple[int, int]]] = {}
        self.overview: Overview | None = None
        for axes in figure.axes:
            axes.tick_params(labelsize=8.5)
            axes.set_title("", size=10, y=1)  # a fixed y saves measuring the axes on each draw
        for axis in (
            *(a for each in (self.grid, self.plane) for a in (each.xaxis, each.yaxis)),
            self.lanes.xaxis,
        ):
            axis.set_major_locator(
                MaxNLocator(6, integer=True, steps=[1, 2, 4, 8, 10], min_n_ticks=1)
            )
            axis.set_major_formatter(lambda n, _: f"{n:g}" if n < 1e4 else EngFormatter(sep="")(n))
        self.points.xaxis.set_major_locator(MaxNLocator(4))
        self.points.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))

    def draw(self, report: Report, overview: Overview | None, metric: str = "budget") -> Picture:
        self.title.set_text(textwrap.shorten(report.headline, 115, placeholder="…"))
        lines = textwrap.wrap(report.summary, 145)[:1]
        lines += [
            line
            for each in report.findings[:1]
            for line in textwrap.wrap(str(each), 145, max_lines=2)
        ]
        self.caption.set_text("\n".join(lines))
        self.overview, self.shown = overview, {}
        self.figure.legends[0].set_visible(overview is not None)
        for axes in self.figure.axes:
            axes.set_visible(overview is not None)
            for artist in (*axes.images, *axes.collections, *axes.lines):
                artist.remove()
        if overview is not None:
            everything = np.concatenate([overview.grid.ravel(), overview.plane.ravel()])
            scale = Scale.fitted(metric, overview.dtype, everything)
            self._maps(overview, scale, _marks(report, overview))
            self._charts(overview, scale)
            scale.draw_bar(self.bar)
        return self.figure

    def element_at(self, x: float, y: float) -> Any:
        """The element under a pixel, counted from the top left, or None."""
        point = (x, self.figure.bbox.height - y)
        for axes, (elements, lengths) in self.shown.items():
            if self.overview is not None and axes.bbox.contains(*point):
                across, up = axes.transAxes.inverted().transform(point)
                places = zip((1 - up, across), lengths, elements.shape, strict=True)
                return elements[
                    tuple(min(int(at * n), n - 1) // -(-n // cells) for at, n, cells in places)
                ]
        return None

    def describe(self, element: Any) -> str:
        assert self.overview is not None
        actual = "unwritten" if element["unwritten"] else f"{element['actual']:.7g}"
        place = index_text(element["index"], self.overview.shape, self.overview.axes)
        return (
            f"{place}: expected {element['expected']:.7g},"
            f" actual {actual}, budget {element['budget']:.2g}, limit {element['limit']:.2g}"
        )

    def _maps(self, overview: Overview, scale: Scale, marks: dict[int, tuple[int, ...]]) -> None:
        shape, rank = overview.shape, len(overview.shape)
        (c, _, h, w), names = as_volume(shape), overview.names
        channel, depth = plane_of(overview)
        rows = {"c": "channel c", "h": "h (packed)", "w": "w (packed)"}.get(names[0], names[0])
        depths = " × ".join(names[1 : max(rank - 2, 2)])
        columns = {"": "(a vector has one axis)", "h": "row h", "d": "depth d"}.get(depths, depths)
        self._map(
            self.grid,
            overview.grid,
            (c, grid_columns(shape)),
            scale,
            marks,
            0,
            1 if rank > 1 else None,
        )
        self.grid.set(xlabel=columns, ylabel=rows)
        self.grid.title.set_text(
            "Worst in each " + ("plane" if rank > 3 else "row" if rank == 3 else "place")
        )
        if 1 < overview.pack < c <= overview.pack * _MOST_BOUNDARIES:
            edges = np.arange(overview.pack, c, overview.pack) - 0.5
            self.grid.hlines(edges, -0.5, grid_columns(shape) - 0.5, color="#333333", linewidth=0.8)
        # A vector has no planes, so its map takes their room.
        self.grid.set_position((0.06, 0.085, 0.23 if rank > 1 else 0.525, 0.7))
        self.grid.tick_params(bottom=rank > 1, labelbottom=rank > 1)
        self.plane.set_visible(rank > 1)
        if rank > 1:
            self._map(self.plane, overview.plane, (h, w), scale, marks, rank - 2 or None, rank - 1)
            self.plane.set(xlabel=names[-1], ylabel=names[-2] if rank > 2 else "(one row)")
            self.plane.title.set_text(
                f"Plane {names[0]}={channel}" + f" {depths}={depth}" * (rank > 3)
            )

    def _map(
        self,
        axes: Any,
        elements: Array,
        lengths: tuple[int, int],
        scale: Scale,
        marks: dict[int, tuple[int, ...]],
        down: int | None,
        across: int | None,
    ) -> None:
        # A cell may stand for several indices, so the last one can reach past the axis.
        bottom, right = (
            -(-n // cells) * cells - 0.5 for n, cells in zip(lengths, elements.shape, strict=True)
        )
        axes.imshow(
            scale.colours(elements),
            extent=(-0.5, right, bottom, -0.5),
            aspect="auto",
            interpolation="nearest",
        )
        self.shown[axes] = elements, lengths
        style = {
            "color": _MARK,
            "linestyle": "none",
            "markersize": 7,
            "markeredgecolor": "white",
            "clip_on": False,
        }
        if down in marks:
            axes.plot(
                [1.03] * len(marks[down]),
                marks[down],
                marker="<",
                transform=axes.get_yaxis_transform(),
                **style,
            )
        if across in marks:
            axes.plot(
                marks[across],
                [0.008] * len(marks[across]),
                marker="^",
                transform=axes.get_xaxis_transform(),
                **style,
            )
        axes.set(xlim=(-0.5, lengths[1] - 0.5), ylim=(lengths[0] - 0.5, -0.5))

    def _charts(self, overview: Overview, scale: Scale) -> None:
        low, high = scale.ends
        margin, base = (high - low) * 0.05, 0 if scale.metric == "signed" else low
        bars = [
            [(i - 0.4, base), (i - 0.4, top), (i + 0.4, top), (i + 0.4, base)]
            for i, top in enumerate(scale.positions(overview.lanes))
        ]
        outline: dict[str, Any] = {"edgecolors": "#555555", "linewidths": 0.4}
        self.lanes.add_collection(
            PolyCollection(bars, facecolors=scale.colours(overview.lanes), **outline)
        )
        outer = overview.names[0]
        self.lanes.set(
            xlim=(-0.7, len(bars) - 0.3), xlabel=f"{outer} mod {lane_count(overview.pack)}"
        )
        self.lanes.title.set_text("Worst in each " + ("lane" if overview.pack > 1 else "remainder"))
        points = overview.points
        along = points["input" if overview.has_input else "expected"]
        points, along = points[np.isfinite(along)], along[np.isfinite(along)].astype(float)
        self.points.scatter(
            along, scale.positions(points), s=12, c=scale.colours(points), **outline
        )
        left, right = (along.min(), along.max()) if along.size else (0, 0)
        room = (right - left) * 0.05 or abs(left) * 0.1 or 1
        self.points.set(
            xlim=(left - room, right + room),
            xlabel="input value" if overview.has_input else "expected value",
        )
        self.points.title.set_text("Error against value")
        for axes in (self.lanes, self.points):
            axes.set_yticks(*scale.ticks())
            axes.set(ylim=(low - margin, high + margin), ylabel=scale.label)
            if scale.metric in ("budget", "signed"):
                line = LineCollection(
                    [[(0, 0), (1, 0)]],
                    colors="#333333",
                    linewidths=0.8,
                    linestyles="dashed",
                    transform=axes.get_yaxis_transform(),
                )
                axes.add_collection(line, autolim=False)
