"""One line in place of a test with a tolerance."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from workbench.backends.choose import backend
from workbench.errors import require, short_traceback
from workbench.reports.report import Report
from workbench.testcases.function_case import function_case
from workbench.testcases.signatures import accepts
from workbench.verdict.check import check

_OF_CHECK = ("precision", "probe", "stretch")
_OF_BACKEND = ("contiguous", "isolate", "timeout")


def assert_matches(
    kernel: Any, reference: Callable[..., Any], /, *args: Any, **keywords: Any
) -> Report:
    """Raise AssertionError if `kernel(*args, **keywords)` differs from the reference by more than rounding.

    Arguments are as for `case`. Unless the reference takes them itself, `precision`, `probe` and
    `stretch` go to `check`, and `contiguous`, `isolate` and `timeout` to `backend`. A `warn` is a
    Python warning, or with `strict=True` an error. The error has the `report`.
    """
    __tracebackhide__ = True
    require(callable(reference), f"reference={reference!r} is not a function or a module.")

    def taken(*names: str) -> dict[str, Any]:
        return {n: keywords.pop(n) for n in names if n in keywords and not accepts(reference, n)}

    strict, options = taken("strict").get("strict"), taken(*_OF_CHECK)
    chosen = backend(kernel, **taken(*_OF_BACKEND))
    report = check(function_case(reference, *args, **keywords), chosen, **options)
    if report.verdict == "pass":
        return report
    if report.verdict == "warn" and not strict:
        warnings.warn(str(report), stacklevel=3)
        return report
    error = AssertionError(str(report))
    vars(error).update(report=report, _render_traceback_=partial(short_traceback, error))
    raise error
