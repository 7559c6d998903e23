"""The outcome of one check, as a plain record."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from typing import Any

from workbench.backends.base import Backend, Ran
from workbench.errors import require
from workbench.files.paths import as_path, write_file
from workbench.numerics.arrays import Array
from workbench.numerics.precision import Precision
from workbench.options import Options
from workbench.reports.overview import Overview, Tensors, summarize
from workbench.testcases.case import Case
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.literals import keywords

VERDICTS = ("skip", "pass", "warn", "fail", "crash")  # from best to worst
UNSAVED = {"saved": False}  # the metadata of a field that `save` leaves out
_LOG_LINES = 30
_DEFAULTS = Options()


@dataclass(frozen=True)
class Finding:
    """What was seen, and its likely cause. `marks` pairs an axis with the indices that it names."""

    kind: str
    message: str
    marks: tuple[tuple[int, tuple[int, ...]], ...] = ()

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Report:
    """`expected`, `actual`, `budget` and `limit` have one array for each output.

    They are empty if nothing ran, and in a sweep's cells that did not fail.
    """

    verdict: str
    findings: tuple[Finding, ...] = ()
    summary: str = ""
    case: Case | None = None
    options: Options = _DEFAULTS
    ran: Ran | None = None
    backend: Backend | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # those of `check` that were given
    tensors: tuple[Tensors, ...] = ()
    kept: tuple[Overview, ...] = ()  # the overviews, once the tensors are gone
    input_rounding: float | None = None  # the relative L2 error that rounding the inputs costs
    arithmetic: Precision | None = None  # the tightest that explains the error
    survivors: tuple[str, ...] = ()  # the slips that this check could not have seen
    refused: tuple[str, ...] = ()  # the sizes and views for which the kernel raised
    counterexample: Report | None = None  # on added data, if that is what showed the fault
    notes: tuple[str, ...] = ()
    log: str = ""
    seconds: float | None = None
    versions: Mapping[str, str] = field(default_factory=dict, metadata=UNSAVED)  # from `load`

    @property
    def expected(self) -> tuple[Array, ...]:
        return tuple(each.expected for each in self.tensors)

    @property
    def actual(self) -> tuple[Array, ...]:
        return tuple(each.actual for each in self.tensors)

    @property
    def budget(self) -> tuple[Array, ...]:
        return tuple(each.budget for each in self.tensors)

    @property
    def limit(self) -> tuple[Array, ...]:
        return tuple(each.limit for each in self.tensors)

    @property
    def failed(self) -> bool:
        return self.verdict in ("fail", "crash")

    @cached_property
    def overviews(self) -> tuple[Overview, ...]:
        return self.kept or tuple(map(summarize, self.tensors))

    @property
    def worst(self) -> float:
        """The largest error ÷ budget, or NaN if nothing was compared."""
        return max((overview.worst for overview in self.overviews), default=float("nan"))

    @property
    def relative_error(self) -> float:
        """The largest relative L2 error of an output, or NaN if nothing was compared."""
        return max((overview.relative_error for overview in self.overviews), default=float("nan"))

    def without_tensors(self) -> Report:
        return replace(self, tensors=(), kept=self.overviews, counterexample=None)

    @property
    def shown(self) -> Report:
        """The one whose tensors a picture should show."""
        return self.counterexample or self

    @property
    def backend_name(self) -> str:
        return self.backend.name if self.backend else "outputs"

    @property
    def subject(self) -> str:
        """What was checked, where, and how."""
        if self.case is None:
            return "two arrays"
        options, others = self.options, self.options.changed()
        parts = [self.backend.name] if self.backend else []
        if isinstance(self.case, FunctionCase):
            parts += [f"{name}={value}" for name, value in others.items()]
            return f"{self.case}   {', '.join(parts)}"
        parts += [
            f"pack {others.pop('pack', options.pack)}",
            str(others.pop("precision", options.precision)),
        ]
        parts += [f"{name}={value}" for name, value in others.items()]
        text = f"{self.case}   {', '.join(parts)}"
        if self.ran and (self.ran.pack, self.ran.precision) != (
            options.pack,
            str(options.precision),
        ):
            text += f" (ran as pack {self.ran.pack}, {self.ran.precision})"
        return text

    @property
    def headline(self) -> str:
        return f"{self.verdict.upper()}  {self.subject}"

    @property
    def replay(self) -> str:
        """A line of Python that gives this report again. What has no source is taken from `report`."""
        rest = "".join(f", {each}" for each in keywords(self.options.changed() | self.settings))
        if self.case is None:
            return f"wb.compare(report.expected, report.actual{rest})"
        case = self.case.source() or "report.case"
        if self.backend is None:
            return f"wb.judge({case}, report.actual{rest})"
        return f"wb.check({case}, {self.backend.source()}{rest})"

    def to_test(self, path: str | PathLike[str] | None = None) -> str:
        """A pytest module that fails until the kernel is mended. It is written to a new file at `path`."""
        from workbench.reports.as_test import as_test

        require(self.case, "This report has no case to run again.")
        assert self.case is not None
        text = as_test(
            self.case, self.backend, self.options.changed() | self.settings, self.verdict
        )
        if path is not None:
            require(
                not as_path("path", path).exists(), f"{path} exists already. Choose another name."
            )
            write_file(as_path("path", path), text.encode())
        return text

    def __str__(self) -> str:
        lines = [self.summary, *map(str, self.findings), *self.notes]
        log = self.log.rstrip().splitlines()
        lines += [f"| {line}" for line in log[:_LOG_LINES]]
        if len(log) > _LOG_LINES:
            lines.append(f"| ... and {len(log) - _LOG_LINES} more lines in report.log")
        body = "\n".join(filter(None, [*lines, f"replay: {self.replay}"]))
        return f"{self.headline}\n{textwrap.indent(body, '  ')}"

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return preformatted(self)


def worst_verdict(verdicts: Any) -> str:
    return max(verdicts, key=VERDICTS.index, default="skip")


def preformatted(result: object) -> str:
    return f'<pre style="white-space: pre-wrap; word-break: break-word">{html.escape(str(result))}</pre>'
