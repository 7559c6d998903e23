"""A sweep's reports, as a sequence, a table and a frame."""

from __future__ import annotations

import html
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from workbench.errors import WorkbenchError, require
from workbench.options import Options
from workbench.reports.changes import Changes, changes
from workbench.reports.dependence import dependence
from workbench.reports.report import UNSAVED, VERDICTS, Report, preformatted, worst_verdict

_SHOWN = 3  # reports in a failure message
VERDICT_COLOURS = {
    "pass": "#d6e8f5",
    "warn": "#fee8a8",
    "fail": "#f0955a",
    "crash": "#d98cb8",
    "skip": "#eeeeee",
}


class NoSuchFailure(WorkbenchError, IndexError):
    """Says why there is none: most often, the cells that would have failed were skipped."""


class _Failures(list[Report]):
    def __init__(self, sweep: Sweep) -> None:
        super().__init__(report for report in sweep if report.failed)
        self._sweep = sweep

    def __getitem__(self, index: Any) -> Any:
        try:
            return super().__getitem__(index)
        except IndexError:
            remarks = " ".join(self._sweep.remarks())
            raise NoSuchFailure(f"The sweep has no failure number {index}. {remarks}") from None


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Sequence[Report]):
    """The reports, in order of case, back end and options. An interrupt leaves some `unfinished`."""

    reports: tuple[Report, ...]
    unfinished: int = 0
    versions: Mapping[str, str] = field(default_factory=dict, metadata=UNSAVED)  # from `load`

    def __getitem__(self, index: Any) -> Any:
        return self.reports[index]

    def __iter__(self) -> Iterator[Report]:
        return iter(self.reports)

    def __len__(self) -> int:
        return len(self.reports)

    @property
    def failures(self) -> list[Report]:
        """Those that failed or crashed."""
        self._require_an_answer()
        return _Failures(self)

    @property
    def verdict(self) -> str:
        """The worst one."""
        self._require_an_answer()
        return worst_verdict(report.verdict for report in self)

    def _require_an_answer(self) -> None:
        """A failure stands, finished or not. That there is none can be said only at the end."""
        require(
            not self.unfinished or any(report.failed for report in self),
            f"The sweep was interrupted, so it has no verdict: {len(self):,} cells finished without"
            f" a failure, but {self.unfinished:,} never ran.",
        )

    @cached_property
    def dependence(self) -> str:
        """Which options and shapes the failures depend on; empty if there are none."""
        return dependence(self.reports)

    def problem(self, strict: bool = False) -> str | None:
        """Why an assertion or a command should fail."""
        bad = _Failures(self) + [each for each in self if strict and each.verdict == "warn"]
        if not self.unfinished and self.verdict == "skip":
            return f"Nothing ran.\n{self}"
        shown = [each for each in bad if each.verdict != "crash"][:_SHOWN]  # the table has those
        return "\n\n".join(map(str, [self, *shown])) if bad or self.unfinished else None

    def to_frame(self) -> Any:
        """A pandas frame with a row for each report."""
        import pandas

        return pandas.DataFrame(map(as_row, self))

    def diff(self, other: Sweep) -> Changes:
        """The cells whose verdict is different in `other`, or that only one of the two has."""
        require(isinstance(other, Sweep), f"other={other!r} must be a sweep.")
        return changes(self, other)

    def grid(self) -> dict[tuple[str, int], dict[str, list[Report]]]:
        """The reports by (back end, pack), and then by precision."""
        precisions = dict.fromkeys(str(report.options.precision) for report in self)
        labels, rows = _backend_labels(self), dict[tuple[str, int], dict[str, list[Report]]]()
        for report in self:
            key = labels[id(report.backend)], report.options.pack
            rows.setdefault(key, {each: [] for each in precisions})[
                str(report.options.precision)
            ].append(report)
        return rows

    def remarks(self) -> list[str]:
        counts = Counter(report.verdict for report in self)
        tally = ", ".join(f"{counts[each]} {each}" for each in VERDICTS if counts[each])
        reasons = dict.fromkeys(str(r.findings[0]) for r in self if r.verdict == "skip")
        stopped = f"Interrupted, with {self.unfinished} cells to go." if self.unfinished else ""
        return list(
            filter(
                None,
                [
                    f"{len(self)} cell{'s' * (len(self) != 1)}: {tally or 'none finished'}.",
                    stopped,
                    self.dependence,
                    *list(reasons)[:5],
                ],
            )
        )

    def _crashes(self) -> list[Report]:
        """One for each back end and cause. A tile cannot show why, and every cell has the same log."""
        causes: dict[Any, Report] = {}
        for report in self:
            if report.verdict == "crash":
                causes.setdefault((id(report.backend), report.findings[:1]), report)
        return list(causes.values())[:_SHOWN]

    def __str__(self) -> str:
        rows = self.grid()
        table = [["", "pack", *next(iter(rows.values()), ())]]
        table += [
            [name, str(pack), *map(cell_text, row.values())] for (name, pack), row in rows.items()
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        return "\n\n".join(["\n".join([*lines, *self.remarks()]), *map(str, self._crashes())])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def cell(reports: list[Report]) -> str:
            colour = VERDICT_COLOURS[worst_verdict(each.verdict for each in reports)]
            style = f"background: {colour}; color: black; text-align: center"
            return f'<td style="{style}">{cell_text(reports)}</td>'

        rows = self.grid()
        columns = ("", "pack", *next(iter(rows.values()), ()))
        head = "".join(f"<th>{html.escape(name)}</th>" for name in columns)
        body = "".join(
            f"<tr><th>{html.escape(name)}</th><th>{pack}</th>{''.join(map(cell, row.values()))}</tr>"
            for (name, pack), row in rows.items()
        )
        remarks = "<br>".join(map(html.escape, self.remarks()))
        crashes = "".join(map(preformatted, self._crashes()))
        return f"<table><tr>{head}</tr>{body}</table><p>{remarks}</p>{crashes}"


def cell_text(reports: Sequence[Report]) -> str:
    """The worst verdict, and how many of several failed."""
    failed = sum(each.failed for each in reports)
    verdict = worst_verdict(each.verdict for each in reports)
    if not failed:
        return verdict if reports else ""
    return verdict.upper() + (f" {failed}/{len(reports)}" if len(reports) > 1 else "")


def as_row(report: Report) -> dict[str, Any]:
    case, ran, first = report.case, report.ran, next(iter(report.findings), None)
    return {
        "layer": case and case.layer,
        "case": case and repr(case),
        "backend": report.backend_name,
        **{name: getattr(report.options, name) for name in vars(Options())},
        "precision": str(report.options.precision),
        "verdict": report.verdict,
        "kind": first and first.kind,
        "message": first and first.message,
        "worst": report.worst,
        "error": report.relative_error,
        "input_rounding": report.input_rounding,
        "seconds": report.seconds,
        **{
            f"ran_{name}": getattr(ran, name, None)
            for name in ("device", "pack", "precision", "rounding")
        },
        "replay": report.replay,
    }


def _backend_labels(sweep: Sweep) -> dict[int, str]:
    """By the back end's id. Different ones of one name are told apart by their device, or numbered."""
    backends = list({id(report.backend): report for report in sweep}.values())
    labels = {}
    for report in backends:
        name = report.backend_name
        namesakes = list(dict.fromkeys(r.backend for r in backends if r.backend_name == name))
        detail = getattr(report.backend, "device", None) or namesakes.index(report.backend) + 1
        labels[id(report.backend)] = f"{name} ({detail})" if len(namesakes) > 1 else name
    return labels
