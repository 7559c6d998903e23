"""`save_page`: any result as the HTML page that the command line writes."""

from collections.abc import Iterable
from typing import Any

from workbench.errors import WorkbenchError
from workbench.files.paths import as_path
from workbench.models.diffing.result import Diff
from workbench.models.plan import Plan
from workbench.models.trace import Trace
from workbench.reports.report import Report
from workbench.reports.results import Sweep
from workbench.views.model_pages import diff_sections, plan_sections, trace_sections, words_for
from workbench.views.page import Section, check_page, report_section, sweep_sections, write_page
from workbench.views.words import WORDS


def save_page(result: Any, path: Any) -> None:
    """Write a report, sweep, trace, plan or diff as one HTML file, with its pictures in it."""
    path = as_path("path", path)
    check_page(path)
    write_page(path, *page_of(result))


def page_of(result: Any) -> tuple[str, Iterable[Section], dict[str, str]]:
    """Its title, its sections, and the words that it explains."""
    match result:
        case Trace():
            return f"Trace of {result.name}", trace_sections(result), words_for(result)
        case Plan():
            return f"Plan for {result.name}", plan_sections(result), words_for(result)
        case Diff():
            return (
                f"{result.name} against {result.source}",
                diff_sections(result),
                words_for(result),
            )
        case Report():
            return "Report", [report_section(result)], WORDS
        case Sweep():
            return "Sweep", sweep_sections(result, ""), WORDS
    raise WorkbenchError(
        f"save_page takes a report, sweep, trace, plan or diff, not {type(result).__name__}."
    )
