"""The sections of a trace's or a plan's HTML page."""

from collections.abc import Iterator

from workbench.models.plan import Plan
from workbench.models.trace import Trace
from workbench.views.heatmap import heatmap
from workbench.views.page import Section, report_section

_LAYERS_DRAWN = 3
_COLUMNS = (
    "name", "layer", "own_error", "accumulated_error", "weight_share", "sqnr", "low", "high",
    "headroom", "underflow", "worst_channels", "overflow", "verdict",
)  # fmt: skip


def trace_sections(trace: Trace) -> Iterator[Section]:
    yield Section("", figure=heatmap(trace), text=str(trace))
    worst = [row.name for row in sorted(trace, key=lambda row: -row.own_error)]
    names = dict.fromkeys(filter(None, [trace.first_fault, trace.first_overflow, *worst]))
    for name in list(names)[:_LAYERS_DRAWN]:
        yield Section(name, figure=heatmap(trace, layer=name), text=trace[name].finding)
    for name, report in trace.reports.items():
        yield report_section(report, f"The fault in {name}")
    frame = trace.to_frame()[list(_COLUMNS)].rename(columns=lambda name: name.replace("_", " "))
    table = frame.to_html(index=False, border=0, float_format="{:.3g}".format)
    yield Section(
        "Every layer", f'<div style="overflow-x: auto; white-space: nowrap">{table}</div>'
    )


def plan_sections(plan: Plan) -> Iterator[Section]:
    yield Section("", figure=heatmap(plan) if plan.effects else None, text=str(plan))
