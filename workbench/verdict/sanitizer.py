"""Run a CUDA kernel under compute-sanitizer, which names the source line of a bad access or a race."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import partial

from workbench.backends.base import Backend, Job
from workbench.backends.choose import device_of
from workbench.backends.devices.cuda_device import WITHOUT_GUARDS
from workbench.backends.process.pickling import pickled
from workbench.backends.process.serving import guarded_call
from workbench.backends.user.cuda_kernel import CUDAKernel
from workbench.errors import Crashed, Unsupported
from workbench.reports.report import Finding
from workbench.verdict.trial import Trial

_TOOLS = {
    "memcheck": ("Invalid __", "out_of_bounds"),
    "racecheck": ("Race reported", "nondeterministic"),
}
_SLOWDOWN = 20  # of the time limit
_SCRIPT = "import pickle, sys; sys.path[:] = sys.argv[1:]; pickle.load(sys.stdin.buffer)()"
_RAN = "The run has ended."


def sanitized(trial: Trial) -> list[Finding]:
    backend = trial.backend
    if not isinstance(backend, CUDAKernel):
        raise Unsupported("compute-sanitizer runs only CUDA kernels")
    device_of(backend)
    folder = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=folder)
    if program is None:
        raise Unsupported("compute-sanitizer is not installed. It comes with the CUDA toolkit.")
    job = backend.prepared(Job(trial.case, trial.options, trial.placement))[1]
    task = pickled(partial(_run, backend, job), *backend.functions())
    for tool in _TOOLS:
        command = [program, "--tool", tool, "--print-limit", "50", "--show-backtrace", "device"]
        try:
            done = subprocess.run(
                [*command, sys.executable, "-c", _SCRIPT, *map(str, sys.path)],
                input=task,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | {WITHOUT_GUARDS: "1"},
                timeout=backend.timeout * _SLOWDOWN,
                check=False,
            )
        except subprocess.TimeoutExpired as late:
            raise Crashed(
                f"The kernel ran out of time: it was stopped after {late.timeout:g} s."
            ) from None
        log = done.stdout.decode(errors="replace")
        if findings := read_log(log, tool, backend.file, backend.text):
            return findings
        if _RAN not in log or "not supported" in log:
            raise Unsupported(f"compute-sanitizer does not work here: {log[-500:].strip()}")
    return []


def _run(backend: Backend, job: Job) -> None:
    with suppress(Crashed, Unsupported):  # the ordinary run will say so
        guarded_call(backend.execute, job)
    print(_RAN, flush=True)


def read_log(log: str, tool: str, file: str, text: str) -> list[Finding]:
    (sign, kind), lines, findings = _TOOLS[tool], text.splitlines(), {}
    for block in re.split(r"^========= (?=\S)", log, flags=re.MULTILINE):
        if sign not in block.partition("\n")[0]:
            continue
        places = dict.fromkeys(re.findall(r" in (\S+):(\d+)", block))
        where = "; ".join(
            f"line {n}: {lines[int(n) - 1].strip()}"
            if os.path.basename(name) == os.path.basename(file) and int(n) <= len(lines)
            else f"{name}:{n}"
            for name, n in places
        )
        what = block.partition("\n")[0] if tool == "memcheck" else "a race in shared memory"
        findings[where] = Finding(
            kind, f"compute-sanitizer: {what}, at {where or 'an unknown line'}"
        )
    return list(findings.values())
