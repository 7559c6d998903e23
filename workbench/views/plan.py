"""The picture of a plan: each layer's effect on the output."""

import numpy as np

from workbench.errors import require
from workbench.models.plan import Plan
from workbench.views.along_layers import GREY, LEGEND, ORANGE, name_layers, point_out, span, title
from workbench.views.figures import Picture
from workbench.views.lettering import legible


def plan_figure(plan: Plan) -> Picture:
    require(plan.effects, "This plan needed no search, so there is nothing to draw.")
    figure = Picture(figsize=(10, 3.4), layout="constrained")
    title(figure, plan.headline)
    axes, effects = figure.add_subplot(), np.array(list(plan.effects.values()))
    what = f"change in {legible(plan.metric)}" if plan.metric else "output error"
    marks = () if plan.metric else (plan.target, plan.error_before)
    low, high = span(np.array([*effects, *marks]), 3)
    axes.set(yscale="log", ylim=(low, high * 3), ylabel=f"{what}, this layer alone")
    kept, x = np.array([name in plan.kept_units for name in plan.effects]), np.arange(len(effects))
    for mask, colour, label in (
        (~kept, GREY, plan.precision),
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
