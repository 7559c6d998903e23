"""`heatmap`: the picture of any result. The drawing code, and matplotlib, load on first use."""

from functools import singledispatch
from typing import Any

from workbench.errors import WorkbenchError, known_names, require
from workbench.models.diffing.result import Diff
from workbench.models.plan import Plan
from workbench.models.trace import Trace
from workbench.reports.report import Report
from workbench.reports.results import Sweep
from workbench.tensors.mat import Mat


def heatmap(result: Any, /, **choices: Any) -> Any:
    """A matplotlib figure of a report, sweep, trace, plan or diff; or of one or several Mats' memory.

    `metric` is "budget", "raw", "relative", "ulp" or "signed"; for a sweep, "time" plots error against
    speed. For a report, `output`, `channel` and `depth` choose the plane, which is otherwise the worst.
    An axis's name for `channel` or `depth` says which axis is drawn as that.
    For a trace, `metric` is "own" or "accumulated". For a trace or a diff, `layer` opens one layer.
    """
    draw = _drawing.dispatch(type(result))
    known_names("choice for this heatmap", choices, draw.__kwdefaults__ or ())
    return draw(result, **choices)


@singledispatch
def _drawing(result: Any, /) -> Any:
    raise WorkbenchError(
        f"heatmap draws a report, sweep, trace, plan, diff or Mat, not {type(result).__name__}."
    )


@_drawing.register
def _report(
    report: Report,
    /,
    *,
    metric: str = "budget",
    output: int | None = None,
    channel: int | str | None = None,
    depth: int | str | None = None,
) -> Any:
    from workbench.views.panels import Panels, chosen_overview

    report = report.shown
    overview = chosen_overview(report, output, metric, channel, depth) if report.overviews else None
    return Panels().draw(report, overview, metric)


@_drawing.register
def _sweep(sweep: Sweep, /, *, metric: str = "budget") -> Any:
    from workbench.views.mosaic import mosaic

    return mosaic(sweep, metric)


@_drawing.register
def _mats(mats: Mat | list, /) -> Any:
    from workbench.views.memory_map import memory_map

    return memory_map(mats if isinstance(mats, list) else [mats])


@_drawing.register
def _trace(trace: Trace, /, *, layer: str | None = None, metric: str = "own") -> Any:
    from workbench.views.layer_errors import layer_figure
    from workbench.views.trace import TracePanels

    require(
        layer is None or metric == "own",
        "A layer's picture shows both errors, so it takes no metric.",
    )
    return TracePanels(trace, metric).figure if layer is None else layer_figure(trace[layer])


@_drawing.register
def _plan(plan: Plan, /) -> Any:
    from workbench.views.plan import plan_figure

    return plan_figure(plan)


@_drawing.register
def _diff(diff: Diff, /, *, layer: str | None = None) -> Any:
    from workbench.views.diff import diff_figure
    from workbench.views.layer_errors import layer_figure

    return diff_figure(diff) if layer is None else layer_figure(diff[layer])
