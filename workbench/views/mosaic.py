"""A whole sweep in one picture."""

import itertools
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from workbench.errors import one_of, require
from workbench.reports.overview import Overview
from workbench.reports.report import VERDICTS, Report
from workbench.reports.results import VERDICT_COLOURS, Sweep, cell_text
from workbench.views.figures import METRICS, Picture, Scale, special_legend

_MARKERS = "osD^vP*X"


def worst_report(reports: Sequence[Report]) -> Report:
    return max(reports, key=lambda each: (VERDICTS.index(each.verdict), np.nan_to_num(each.worst)))


def _worst_overview(reports: Sequence[Report]) -> Overview | None:
    overviews = worst_report(reports).shown.overviews if reports else ()
    return max(overviews, key=lambda each: each.worst, default=None)


def mosaic(sweep: Sweep, metric: str) -> Picture:
    """For each back end, a pack × precision grid of tiles. A tile is its worst case's overview."""
    one_of("metric", metric, (*METRICS, "time"))
    require(len(sweep), "The sweep has no finished cells to draw.")
    if metric == "time":
        return _error_against_time(sweep)
    rows = sweep.grid()
    backends, precisions = (
        list(dict.fromkeys(name for name, _ in rows)),
        list(next(iter(rows.values()))),
    )
    packs = list(dict.fromkeys(pack for _, pack in rows))
    tiles = {
        (key, name): _worst_overview(row[name]) for key, row in rows.items() for name in precisions
    }
    drawn = [tile for tile in tiles.values() if tile]
    across = min(len(backends), 2)
    down = -(-len(backends) // across)
    width = max(7.5, 1.9 + across * (0.5 + 0.85 * len(precisions)))
    figure = Picture(figsize=(width, 1.7 + down * (0.4 + 0.95 * len(packs))), layout="constrained")
    cases = list(dict.fromkeys(report.case for report in sweep))
    subject = str(cases[0]) if len(cases) == 1 else f"The worst of {len(cases)} cases"
    remarks = textwrap.fill(" ".join(sweep.remarks()[:2]), int(width * 12), max_lines=2)
    figure.suptitle(f"{subject}\n{remarks}", x=0.01, ha="left", size=11, parse_math=False)
    figure.supxlabel(
        "Each tile: channels down, rows or depth across; the worst element of each.", size=9
    )
    places = figure.add_gridspec(down, across + 1, width_ratios=[1] * across + [0.02 * across])
    everything = np.concatenate([tile.grid.ravel() for tile in drawn]) if drawn else None
    for number, backend in enumerate(backends):
        axes = figure.add_subplot(places[divmod(number, across)])
        for y, pack in enumerate(packs):
            for x, precision in enumerate(precisions):
                if reports := rows.get((backend, pack), {}).get(precision):
                    if (tile := tiles[(backend, pack), precision]) and everything is not None:
                        colours = Scale.fitted(metric, tile.dtype, everything).colours(tile.grid)
                        extent = (x - 0.45, x + 0.45, y + 0.46, y - 0.24)
                        axes.imshow(colours, extent=extent, aspect="auto", interpolation="nearest")
                    _label(axes, x, y, reports)
        axes.set(
            xlim=(-0.5, len(precisions) - 0.5),
            ylim=(len(packs) - 0.5, -0.52),
            xlabel="precision",
            ylabel="pack",
        )
        axes.set_xticks(range(len(precisions)), precisions)
        axes.set_yticks(range(len(packs)), list(map(str, packs)))
        axes.set_title(backend, size=10, parse_math=False)
    if everything is not None:
        Scale.fitted(metric, drawn[0].dtype, everything).draw_bar(
            figure.add_subplot(places[0, across])
        )
        special_legend(figure, loc="outside right lower")
    return figure


def _label(axes: Any, x: int, y: int, reports: Sequence[Report]) -> None:
    box = {"facecolor": VERDICT_COLOURS[worst_report(reports).verdict], "pad": 1.2, "linewidth": 0}
    axes.text(x, y - 0.36, cell_text(reports), ha="center", va="center", size=8.5, bbox=box)


def _error_against_time(sweep: Sweep) -> Picture:
    require(
        any(each.seconds and np.isfinite(each.relative_error) for each in sweep),
        "No cell of this sweep has both a time and an error to draw.",
    )
    figure = Picture(figsize=(8.5, 4.5), layout="constrained")
    axes, rows = figure.add_subplot(), sweep.grid()
    backends = list(dict.fromkeys(name for name, _ in rows))
    for (backend, pack), row in rows.items():
        for colour, reports in enumerate(row.values()):
            timed = [each for each in reports if each.seconds and np.isfinite(each.relative_error)]
            if timed:
                point = (
                    1e3 * sum(each.seconds or 0 for each in timed),
                    max(np.hypot(each.relative_error, each.input_rounding or 0) for each in timed),
                )
                marker = _MARKERS[backends.index(backend) % len(_MARKERS)]
                axes.plot(*point, marker, color=f"C{colour}")
                axes.annotate(str(pack), point, (4, 4), textcoords="offset points", size=8)
    axes.set(
        xscale="log",
        xlabel="kernel time (ms)",
        ylabel="relative L2 error, with the inputs' rounding",
    )
    axes.set_yscale("symlog", linthresh=1e-8)
    axes.set_title("Error against speed; the numbers are packs", size=11)
    axes.set_ylim(0, 4 * max(1e-8, axes.dataLim.ymax))
    keys: list[Any] = [
        Patch(color=f"C{i}", label=name) for i, name in enumerate(next(iter(rows.values())))
    ]
    keys += [
        Line2D(
            [], [], marker=marker, color="#555555", linestyle="none", label=textwrap.fill(name, 28)
        )
        for name, marker in zip(backends, itertools.cycle(_MARKERS))
    ]
    legend = figure.legend(handles=keys, loc="outside right center", frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure
