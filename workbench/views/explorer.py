"""`explore`: the widget for any result. The widget code loads on first use."""

from functools import singledispatch
from typing import Any

from workbench.errors import WorkbenchError, require
from workbench.models.trace import Trace
from workbench.reports.report import Report
from workbench.reports.results import Sweep
from workbench.testcases.case import Case


@singledispatch
def explore(thing: Any, /, *backends: Any) -> Any:
    """An interactive view of a case, a report, a sweep or a trace.

    `backends` adds kernels of your own to its list; with a case, it opens on the first of them.
    """
    raise WorkbenchError(
        f"explore takes a case, a report, a sweep or a trace, not {type(thing).__name__}."
    )


@explore.register(Case)
@explore.register(Report)
@explore.register(Sweep)
def _kernels(thing: Case | Report | Sweep, /, *backends: Any) -> Any:
    from workbench.views.kernel_explorer import KernelExplorer

    return KernelExplorer(thing, backends)


@explore.register
def _trace(trace: Trace, /, *backends: Any) -> Any:
    from workbench.views.trace_explorer import TraceExplorer

    require(
        not backends,
        "A trace takes no back ends. Explore trace.case(name) to try kernels on a layer.",
    )
    return TraceExplorer(trace)
