"""Self-contained HTML reports."""

import base64
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from workbench.files.paths import check_replaceable, start_of, write_file
from workbench.reports.report import Report
from workbench.reports.results import Sweep
from workbench.views.heatmap import heatmap
from workbench.views.words import WORDS

_MOST_REPORTS = 12
_IN_EVERY_REPORT = b"font: 15px/1.45 system-ui"  # of every release, from page.html


@dataclass(frozen=True)
class Section:
    """`table` is HTML whose text has been escaped already. All else is escaped here."""

    heading: str = ""
    table: str = ""
    figure: Any = None
    text: str = ""


def check_page(path: Path) -> None:
    check_replaceable(path, "a report of ours", lambda old: _IN_EVERY_REPORT in start_of(old))


def write_page(
    path: Path, title: str, sections: Iterable[Section], words: Mapping[str, str] = WORDS
) -> None:
    from jinja2 import Template

    template = Template(
        (files("workbench.views") / "page.html").read_text("utf-8"), autoescape=True
    )
    page = template.render(
        title=title,
        sections=sections,
        words=words,
        encoded=lambda figure: base64.b64encode(figure.png()).decode(),
    )
    write_file(path, page.encode())


def report_section(report: Report, heading: str = "") -> Section:
    figure = heatmap(report) if report.overviews else None
    return Section(heading or report.headline, figure=figure, text=str(report))


def sweep_sections(sweep: Sweep, heading: str) -> Iterator[Section]:
    """The table, the mosaic, and one report for each layer and kind of failure, or else the worst."""
    from workbench.views.mosaic import worst_report

    yield Section(heading, sweep._repr_html_(), heatmap(sweep) if len(sweep) else None)
    kinds = {
        (each.case and each.case.layer, each.findings[0].kind): each
        for each in reversed(sweep.failures)
    }
    shown = list(kinds.values())[:_MOST_REPORTS] or ([worst_report(sweep)] if len(sweep) else [])
    yield from map(report_section, shown)
