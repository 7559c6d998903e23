"""The sections of the HTML page of a trace, a plan or a diff."""

from collections.abc import Iterator, Sequence
from typing import Any

from workbench.models.diffing.result import Diff
from workbench.models.plan import Plan
from workbench.models.trace import Trace
from workbench.views.heatmap import heatmap
from workbench.views.page import Section, report_section
from workbench.views.words import WORDS

_LAYERS_DRAWN = 3
_WRAPPED = "white-space: normal; overflow-wrap: anywhere; min-width: 16em"
_ERRORS = {
    "own error": "what a layer loses when its inputs are exact, as relative L2",
    "accumulated": "its error on what the earlier layers really gave",
    "effect": "the output error from one layer alone. Later layers may damp or amplify its own error.",
}
_COLUMNS = (
    "own_error", "accumulated_error", "overflow", "verdict", "layer", "weight_share", "headroom",
    "underflow", "sqnr", "low", "high", "worst_channels", "outliers",
)  # fmt: skip


def words_for(result: Trace | Plan | Diff) -> dict[str, str]:
    """A kernel's words too, if the page has a kernel's report."""
    precision = "" if isinstance(result, Diff) else result.precision
    has_reports = isinstance(result, Trace) and bool(result.reports)
    return _ERRORS | {
        word: text for word, text in WORDS.items() if has_reports or word == precision
    }


def trace_sections(trace: Trace) -> Iterator[Section]:
    yield Section("", figure=heatmap(trace), text=str(trace))
    worst = [row.name for row in sorted(trace, key=lambda row: -row.own_error)]
    names = dict.fromkeys(filter(None, [trace.first_fault, trace.first_overflow, *worst]))
    for name in list(names)[:_LAYERS_DRAWN]:
        yield Section(name, figure=heatmap(trace, layer=name), text=trace[name].finding)
    for name, report in trace.reports.items():
        yield report_section(report, f"The fault in {name}")
    yield _table("Every layer", trace.to_frame(), _COLUMNS)


def _table(heading: str, frame: Any, columns: Sequence[str]) -> Section:
    """Long names wrap and empty columns go, so that the errors are in view."""
    columns = [
        name for name in columns if frame[name].fillna("").map(bool).any() or "error" in name
    ]
    frame = frame[["name", *columns]].rename(columns=lambda name: name.replace("_", " "))
    table = frame.to_html(index=False, border=0, float_format="{:.3g}".format, na_rep="")
    style = f".layers td {{ white-space: nowrap }} .layers td:first-child {{ {_WRAPPED} }}"
    return Section(heading, f'<style>{style}</style><div class="layers">{table}</div>')


def plan_sections(plan: Plan) -> Iterator[Section]:
    yield Section("", figure=heatmap(plan) if plan.effects else None, text=str(plan))


def diff_sections(diff: Diff) -> Iterator[Section]:
    yield Section("", figure=heatmap(diff) if diff.rows else None, text=str(diff))
    for row in diff.losses[1:3]:
        yield Section(row.name, figure=heatmap(diff, layer=row.name))
    if diff.rows:
        columns = ("own_error", "accumulated_error", "effect", "layer", "source")
        yield _table("Every pair", diff.to_frame(), columns)
