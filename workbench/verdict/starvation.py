"""The check behind memory="oom": each allocation of a run is made to fail in turn."""

from dataclasses import dataclass
from functools import partial

from workbench.backends.base import Backend, Job, Result
from workbench.backends.choose import call
from workbench.backends.process.serving import guarded_call
from workbench.errors import Crashed
from workbench.reports.report import Finding
from workbench.tensors.ledger import recording
from workbench.verdict.memory import difference
from workbench.verdict.trial import Trial


@dataclass(frozen=True)
class _Starved:
    """How a run ended when one allocation failed."""

    requests: list[str]
    leaked: list[str]
    result: Result | None
    error: str | None


def _starved(backend: Backend, job: Job, fail_at: int | None) -> _Starved:
    result, error = None, None
    with recording(fail_at) as ledger:
        try:
            result = guarded_call(backend.execute, job)
        except MemoryError:
            pass
        except Crashed as crash:
            error = None if isinstance(crash.__cause__, MemoryError) else crash.cause
    return _Starved(ledger.requests, ledger.leaked(), result, error)


def failed_allocations(trial: Trial, normal: Result) -> tuple[list[Finding], int]:
    """Fail each allocation of the run in turn. Also gives how many there were."""
    backend, job = trial.backend, Job(trial.case, trial.options, trial.placement)
    assert backend is not None
    job = backend.prepared(job)[1] if backend.guarded else job

    def starve(fail_at: int | None) -> _Starved:
        return call(backend, partial(_starved, backend, job, fail_at))[0]

    requests, findings = starve(None).requests, []
    for index, what in enumerate(requests):
        when = f"when allocation {index + 1} of {len(requests)} ({what}) fails"
        try:
            outcome = starve(index)
        except Crashed as crash:
            outcome = _Starved([], [], None, crash.cause)
        if outcome.error:
            findings.append(f"{when}, the run does not end in MemoryError. {outcome.error}")
        if outcome.result:
            how = difference(trial, normal, outcome.result, ())
            findings += [f"{when}, the kernel ignores it and goes on: {how}."] * bool(how)
        if outcome.leaked:
            findings.append(f"{when}, the run leaks {', '.join(outcome.leaked)}.")
    return [Finding("out_of_memory", text) for text in findings], len(requests)
