"""Run an OpenCL kernel under the Oclgrind simulator, which names the source line of a bad access."""

import os
import re
import shutil
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from workbench.backends.base import Job
from workbench.backends.builtin.opencl import OpenCL
from workbench.backends.choose import call
from workbench.backends.devices.device import DID_NOT_BUILD
from workbench.backends.process.worker import Worker
from workbench.errors import Crashed, Unsupported
from workbench.reports.report import Finding
from workbench.verdict.trial import Trial

_KINDS = {
    "Invalid read": "out_of_bounds",
    "Invalid write": "out_of_bounds",
    "data race": "nondeterministic",
    "Uninitialized": "stale_memory",
    "divergence": "nondeterministic",
}
_BEYOND_IT = re.compile(r"OCLGRIND FATAL ERROR.*\n(.*)")
_SLOWDOWN = 20  # of the time limit; it runs about 0.2 million multiply-adds a second


@cache
def _worker() -> Worker:
    """A process of its own, in which Oclgrind is the only platform."""
    program = shutil.which("oclgrind")
    prefix = Path(program).resolve().parents[1] if program else None
    libraries = (
        [each for depth in ("", "*/") for each in prefix.glob(f"lib*/{depth}liboclgrind-rt-icd.*")]
        if prefix
        else []
    )
    if not libraries:
        raise Unsupported("Oclgrind is not installed. On Debian or Ubuntu: `apt install oclgrind`.")
    switches = {"OCLGRIND_DATA_RACES": "1", "OCLGRIND_MAX_ERRORS": "50"}
    return Worker({"OCL_ICD_VENDORS": os.fspath(libraries[0]), **switches})


def simulated(trial: Trial) -> list[Finding]:
    if not isinstance(trial.backend, OpenCL):
        raise Unsupported("Oclgrind runs only OpenCL kernels")
    backend = replace(
        trial.backend, device="Oclgrind", isolate=True, timeout=trial.backend.timeout * _SLOWDOWN
    )
    job = backend.prepared(Job(trial.case, trial.options, trial.placement))[1]
    try:
        _, log = call(backend, partial(backend.execute, job), _worker())
    except Crashed as crash:
        if crash.cause == DID_NOT_BUILD:
            trial.run()  # raises, if the real device cannot build it either
            raise Unsupported(f"Oclgrind cannot build this kernel: {crash.log}") from None
        if not _BEYOND_IT.search(log := crash.log):
            raise
    if reason := _BEYOND_IT.search(log):
        raise Unsupported(f"Oclgrind cannot run this kernel, as with half variables: {reason[1]}")
    lines, findings = getattr(backend, "text", "").splitlines(), {}
    for block in re.split(r"\n(?=\S)", log):
        headline = block.strip().split("\n")[0]
        kind = next((kind for words, kind in _KINDS.items() if words in headline), None)
        numbers = sorted({int(number) for number in re.findall(r"At line (\d+)", block)})
        if kind and (kind, *numbers) not in findings:
            places = "; ".join(
                f"line {n}: {lines[n - 1].strip()}" if 0 < n <= len(lines) else f"line {n}"
                for n in numbers
            )
            what = re.sub(r" at (\w+ memory) address 0x\w+", r" in \1", headline)
            findings[kind, *numbers] = Finding(
                kind, f"Oclgrind: {what}, at {places or 'an unknown line'}"
            )
    return list(findings.values())
