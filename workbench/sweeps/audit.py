"""Audit an engine: sweep every layer, shrink what fails, and group the duplicates."""

import itertools
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.backends.base import Backend
from workbench.numerics.precision import FLOAT_PRECISIONS
from workbench.options import PACKS
from workbench.progress import progress_bar
from workbench.reports.report import Report
from workbench.sweeps.shrink import shrink
from workbench.sweeps.sweep import sweep
from workbench.testcases.case import Case, case, cases
from workbench.testcases.data import GENERATORS
from workbench.testcases.variations import varied
from workbench.verdict.check import check

_SHRINK_SECONDS = 5
_CASES_AT_A_TIME = 12
_ENOUGH_CRASHES = 3


@dataclass(frozen=True)
class Fault:
    smallest: Report
    cells: int  # that failed in this way


@dataclass(frozen=True)
class Audit:
    verdicts: dict[str, dict[str, int]]  # how many cells of each layer got each
    faults: tuple[Fault, ...]
    skipped: str = ""  # why nothing ran, if nothing did

    def count(self, *verdicts: str) -> int:
        return sum(
            counts.get(verdict, 0) for counts in self.verdicts.values() for verdict in verdicts
        )


def audit(backend: Backend, layers: Sequence[str], variations: int) -> Audit:
    """Each layer's samples on every generator, and `variations` random neighbours of them."""
    trials = [
        check(case("ReLU", (pack, 2, 2)), backend, pack=pack, precision=precision)
        for pack, precision in itertools.product(PACKS, FLOAT_PRECISIONS)
    ]
    usable = [report.options for report in trials if report.verdict != "skip"]
    if not usable:
        return Audit({}, (), trials[len(FLOAT_PRECISIONS)].findings[0].message)
    # Under the widest pack, the shapes decide which of the others runs.
    packs = sorted({pick(options.pack for options in usable) for pick in (min, max)})
    precisions = list(dict.fromkeys(options.precision for options in usable))
    verdicts, faults = {}, []
    with progress_bar(len(layers), "audit") as bar:
        for layer in layers:
            bar.set_postfix_str(layer)
            samples, rng = cases(layer), np.random.default_rng(zlib.crc32(layer.encode()))
            origins = zip(range(variations), itertools.cycle(samples), itertools.cycle(GENERATORS))
            neighbours = [varied(sample, rng).replace(data=data) for _, sample, data in origins]
            everything = [sample.replace(data=data) for sample in samples for data in GENERATORS]
            with_int8 = [*precisions, "int8"] if samples[0].record.quantize else precisions
            reports = [
                report
                for precision in with_int8
                for chosen, threads in ((everything + neighbours, 1), (samples + neighbours, 2))
                for report in _swept(
                    chosen, backend, pack=packs, precision=precision, threads=threads
                )
            ]
            verdicts[layer] = dict(Counter(report.verdict for report in reports))
            faults += _grouped([report for report in reports if report.failed])
            bar.update()
    return Audit(verdicts, tuple(faults))


def _swept(chosen: list[Case], backend: Backend, **options: Any) -> list[Report]:
    """Each crash costs a new worker, so a few of them end this part of the audit."""
    reports: list[Report] = []
    parts = -(-len(chosen) // _CASES_AT_A_TIME)
    for part in range(parts):
        reports += sweep(chosen[part::parts], backend, keep="none", **options)
        if sum(report.verdict == "crash" for report in reports) >= _ENOUGH_CRASHES:
            break
    return reports


def _grouped(failures: list[Report]) -> list[Fault]:
    """One of each manner is shrunk. Shrinking drops what does not matter, so more then fall together."""
    alike: dict[Any, list[Report]] = {}
    for report in sorted(failures, key=_size):
        alike.setdefault(_manner(report), []).append(report)
    faults: dict[Any, Fault] = {}
    for group in alike.values():
        first = group[0]
        assert first.case is not None
        again = check(first.case, first.backend, **vars(first.options))
        smallest = shrink(again, seconds=_SHRINK_SECONDS) if again.failed else first
        known = faults.get(_manner(smallest), Fault(smallest, 0))
        faults[_manner(smallest)] = Fault(
            min(known.smallest, smallest, key=_size), known.cells + len(group)
        )
    return list(faults.values())


def _manner(report: Report) -> tuple[Any, ...]:
    """The parameters that choose an operation, and the precision. One bug gives many kinds of finding."""
    chosen: Case | None = report.case
    assert chosen is not None
    modes = tuple(
        chosen.params[param.name] for param in chosen.record.params if len(param.choices) > 2
    )
    return modes, report.options.precision, report.verdict


def _size(report: Report) -> tuple[int, int]:
    assert report.case is not None
    return report.options.threads, sum(
        x.size for x in (*report.case.inputs, *report.case.weights.values())
    )
