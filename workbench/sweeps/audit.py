"""Audit an engine: sweep every layer, shrink what fails, and group it by cause."""

import itertools
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.backends.base import Backend
from workbench.numerics.arrays import is_float
from workbench.numerics.precision import FLOAT_PRECISIONS
from workbench.options import PACKS
from workbench.progress import progress_bar
from workbench.reports.report import Report
from workbench.sweeps.causes import Fault, faults_of, merged
from workbench.sweeps.sweep import sweep
from workbench.testcases.case import Case, case, cases
from workbench.testcases.data import GENERATORS
from workbench.testcases.variations import varied, with_each_choice
from workbench.verdict.check import check

_TINY = 1e-8
_CASES_AT_A_TIME = 12
_ENOUGH_CRASHES = 3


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
    """Each layer's samples and operations on every generator and on tiny values,
    and `variations` random neighbours of them."""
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
            forms = [*samples, *with_each_choice(samples)]
            everything = [form.replace(data=data) for form in forms for data in GENERATORS]
            everything += map(_tiny, forms)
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
            faults += faults_of(report for report in reports if report.failed)
            bar.update()
    return Audit(verdicts, tuple(merged(faults)))


def _swept(chosen: list[Case], backend: Backend, **options: Any) -> list[Report]:
    """Each crash costs a new worker, so a few of them end this part of the audit."""
    reports: list[Report] = []
    parts = -(-len(chosen) // _CASES_AT_A_TIME)
    for part in range(parts):
        reports += sweep(chosen[part::parts], backend, keep="none", **options)
        if sum(report.verdict == "crash" for report in reports) >= _ENOUGH_CRASHES:
            break
    return reports


def _tiny(case: Case) -> Case:
    """No generator has values at which 1 + x is 1. As added data they would only give a warning."""
    domains = map(case.domain, range(len(case.inputs)))
    pairs = zip(case.inputs, domains, strict=True)
    return case.replace(
        inputs=[d.fit(x * _TINY).astype(x.dtype) if is_float(x) else x for x, d in pairs]
    )
