"""The picture of a diff."""

import numpy as np

from workbench.errors import require
from workbench.models.diffing.result import Diff
from workbench.views.along_layers import (
    BLUE,
    LEGEND,
    ORANGE,
    RED,
    name_layers,
    point_out,
    title,
)
from workbench.views.figures import Picture
from workbench.views.layer_errors import layer_panels

_LEAST = 1e-9  # float64 against float64 is often exact, which a logarithmic axis cannot show


def diff_figure(diff: Diff) -> Picture:
    """The error along the depth, and under it the layer that diverges or loses most."""
    require(diff.rows, f"No layer of {diff.name} could be paired, so there is nothing to draw.")
    shown = diff.shown or next((row.name for row in diff.losses), None)
    figure = Picture(figsize=(10, 6.8 if shown else 4), layout="constrained")
    title(figure, diff.headline)
    grid = figure.add_gridspec(2 if shown else 1, height_ratios=(4, 3) if shown else None)
    axes, names = figure.add_subplot(grid[0]), [row.name for row in diff]
    own = np.array([row.own_error or 0 for row in diff])
    total = np.clip([row.accumulated_error for row in diff], _LEAST, 10)
    limits = max(_LEAST, total.min() / 30), 100 * total.max()
    axes.set(yscale="log", ylim=limits, ylabel="relative L2 error")
    axes.bar(range(len(own)), own, 0.85, color=BLUE, label="own, on the source's values")
    axes.plot(total, color=ORANGE, lw=1.8, marker=".", ms=4, label="accumulated")
    name_layers(axes, names)
    if shown:
        what = "first divergence" if diff.shown else "costs the output most"
        place = names.index(shown)
        axes.axvline(place, color=RED, lw=1)
        point_out(axes, place, total[place], f"{what}: {diff.first_divergence or shown}", len(own))
        panels = grid[1].subgridspec(1, 3, width_ratios=(2, 3, 3)).subplots()
        layer_panels(figure, panels, diff[shown].own, "own")
    axes.legend(**LEGEND)
    return figure
