"""Check every combination of cases, back ends and options."""

import itertools
import math
from collections.abc import Iterable
from concurrent.futures import Executor
from contextlib import closing
from typing import Any

from workbench.backends.base import Backend
from workbench.backends.choose import backend as choose
from workbench.errors import WorkbenchError, known_names, one_of, require
from workbench.numerics.precision import FLOAT_PRECISIONS
from workbench.options import OPTION_NAMES, PACKS, Options
from workbench.progress import progress_bar
from workbench.reports.report import Report
from workbench.reports.results import Sweep
from workbench.sweeps.scheduling import Batch, finished
from workbench.testcases.case import Case, checked_case
from workbench.testcases.case import cases as sample_cases
from workbench.verdict.check import check_settings

MAX_CELLS = 1_000_000
DEFAULT_BACKENDS = ("numba", "opencl")
_interrupted: Sweep | None = None


def sweep(
    cases: Any,
    backends: Any = DEFAULT_BACKENDS,
    *,
    keep: str = "failures",
    executor: Executor | None = None,
    memory: str | None = "guards",
    rule: str | None = None,
    epsilon: float | None = None,
    probe: bool = True,
    **options: Any,
) -> Sweep:
    """`check` each case (or a layer's samples, by name) on each back end, for each list of options.

    Full tensors are kept for "failures", "all" or "none". After an interrupt, `interrupted_sweep`
    has the finished cells.
    """
    global _interrupted
    one_of("keep", keep, ("failures", "all", "none"))
    require(
        executor is None or (hasattr(executor, "submit") and not isinstance(executor, type)),
        f"executor={executor!r} must be a concurrent.futures executor.",
    )
    known_names("option", options, OPTION_NAMES)
    settings = check_settings(memory, rule, epsilon, probe)
    chosen: list[Backend] = [choose(each) for each in _listed("backends", backends)]
    choices = {name: _listed(name, values) for name, values in options.items()}
    checked = [
        checked_case(case)
        for each in _listed("cases", cases)
        for case in (sample_cases(each) if isinstance(each, str) else [each])
    ]
    total = len(checked) * len(chosen) * math.prod(map(len, choices.values()))
    require(total <= MAX_CELLS, f"The sweep has {total:,} cells, over the limit of {MAX_CELLS:,}.")
    cells = [
        Options(**dict(zip(choices, each, strict=True)))
        for each in itertools.product(*choices.values())
    ]
    batches = [Batch(case, tuple(chosen), tuple(cells), settings, keep) for case in checked]
    reports: dict[tuple[int, int], Report] = {}

    def so_far() -> Sweep:
        return Sweep(tuple(reports[place] for place in sorted(reports)), total - len(reports))

    try:
        with progress_bar(total, "sweep") as bar, closing(finished(batches, executor)) as done:
            for place, report in done:
                reports[place] = report
                bar.update()
    except BaseException as error:
        _interrupted = so_far()
        if reports:
            error.add_note(
                f"{len(reports):,} of {total:,} cells had finished: wb.interrupted_sweep() has them."
            )
        raise
    return so_far()


def interrupted_sweep() -> Sweep:
    """The finished cells of the latest sweep that an interrupt or an error stopped."""
    if _interrupted is None:
        raise WorkbenchError("No sweep has been interrupted.")
    return _interrupted


def assert_layer(
    case: Any, backends: Any = DEFAULT_BACKENDS, *, strict: bool = False, **options: Any
) -> Sweep:
    """Raise AssertionError unless the case passes at every pack and precision, with and without hints.

    A keyword of `sweep` narrows or widens that. `warn` passes unless `strict`; nothing but skips fails.
    """
    __tracebackhide__ = True
    everything: dict[str, Any] = {
        "pack": PACKS,
        "precision": (*FLOAT_PRECISIONS, "int8"),
        "shape_hint": (False, True),
    }
    result = sweep(case, backends, **everything | options)
    if problem := result.problem(strict):
        raise AssertionError(problem)
    return result


def _listed(argument: str, value: Any) -> list[Any]:
    is_several = isinstance(value, Iterable) and not isinstance(value, str | Case)
    values = list(itertools.islice(value, MAX_CELLS + 1)) if is_several else [value]
    require(values, f"{argument} is empty, so there is nothing to sweep.")
    return values
