"""The memory checks: a second run on another fill, and runs in which an allocation fails."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from workbench.backends.base import Backend, Job, Result
from workbench.backends.choose import call
from workbench.backends.worker import guarded_call
from workbench.errors import Crashed
from workbench.tensors.arrays import Array, index_text
from workbench.tensors.buffer import NAN_FILL, NUMBER_FILL
from workbench.tensors.ledger import recording
from workbench.verify.overview import error_of
from workbench.verify.report import Finding
from workbench.verify.trial import Trial

_REPEATS = 3  # on each fill, to tell a race from a stale read


@dataclass(frozen=True)
class Guarded:
    unwritten: tuple[Array, ...]
    findings: list[Finding]
    survived: bool = True


def second_run(trial: Trial, first: Result) -> Guarded:
    """`first` ran on NAN_FILL. A correct kernel does the same whatever the memory held."""
    assert trial.backend is not None
    try:
        second = trial.run(fill=NUMBER_FILL)
    except Crashed as crash:
        if not (crash.bad_address and trial.backend.guarded):
            raise
        message = (
            "the kernel hit a guard page placed right after its buffers. It reads or writes past"
            " the end of one: check the last iteration of each loop."
        )
        findings = [Finding("out_of_bounds", text) for text in first.damage or (message,)]
        return Guarded(surely_unwritten(first), findings, survived=False)
    unwritten = tuple(a & b for a, b in zip(first.untouched, second.untouched, strict=True))
    findings = [Finding("out_of_bounds", text) for text in first.damage or second.damage]
    if second.dirty_lanes:
        message = "padding lanes past the last channel are not zero. Mask them in the last block."
        findings.append(Finding("lane", message))
    if difference := _difference(trial, first, second, unwritten):
        findings.append(_cause(trial, first, second, unwritten, difference))
    return Guarded(unwritten, findings)


def surely_unwritten(result: Result) -> tuple[Array, ...]:
    """After one run. An integer may equal its fill by chance, but no float should be that NaN."""
    return tuple(mask & (y != y) for mask, y in zip(result.untouched, result.outputs, strict=False))


def _difference(trial: Trial, a: Result, b: Result, unwritten: tuple[Array, ...]) -> str | None:
    if [y.shape for y in a.outputs] != [y.shape for y in b.outputs]:
        return "the shapes differ"
    for i, (one, other) in enumerate(zip(a.outputs, b.outputs, strict=True)):
        if one.tobytes() == other.tobytes():
            continue
        expected = trial.expected("none")[i]
        # Where the limit is wide, reordering a sum still stays near the budget.
        rounding = np.where(
            np.isinf(expected.limit), np.inf, np.minimum(expected.limit, 16 * expected.budget)
        )
        differs = error_of(one, other) > 2 * rounding
        if unwritten:
            differs &= ~unwritten[i]
        if differs.any():
            flat = int(differs.argmax())
            return (
                f"{differs.sum():,} of {differs.size:,} elements differ by more than rounding, first"
                f" at {index_text(flat, differs.shape)}: {one.flat[flat]:.6g} and {other.flat[flat]:.6g}"
            )
    return None


def _cause(
    trial: Trial, first: Result, second: Result, unwritten: tuple[Array, ...], difference: str
) -> Finding:
    assert trial.backend is not None
    is_repeatable = trial.backend.guarded and not any(
        _difference(trial, before, trial.run(fill=fill), unwritten)
        for _ in range(_REPEATS)
        for before, fill in ((first, NAN_FILL), (second, NUMBER_FILL))
    )
    if is_repeatable:
        return Finding(
            "stale_memory",
            f"the result changes with what memory held before: {difference}. The kernel reads padding"
            " lanes, a gap between channels, memory next to a buffer, or an output before writing it.",
        )
    return Finding(
        "nondeterministic",
        f"between runs on the same data, {difference}. Look for a race, or for memory that is read"
        " before it is set.",
    )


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
        except Crashed as crash:
            error = None if isinstance(crash.__cause__, MemoryError) else crash.cause
    return _Starved(ledger.requests, ledger.leaked(), result, error)


def failed_allocations(trial: Trial, normal: Result) -> tuple[list[Finding], int]:
    """Fail each allocation of the run in turn. Also gives how many there were."""
    backend, job = trial.backend, Job(trial.case, trial.options, trial.placement)
    assert backend is not None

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
            how = _difference(trial, normal, outcome.result, ())
            findings += [f"{when}, the kernel ignores it and goes on: {how}."] * bool(how)
        if outcome.leaked:
            findings.append(f"{when}, the run leaks {', '.join(outcome.leaked)}.")
    return [Finding("out_of_memory", text) for text in findings], len(requests)
