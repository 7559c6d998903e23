"""The memory check: a second run on another fill, against a guard page."""

from dataclasses import dataclass, replace

import numpy as np

from workbench.backends.base import Result
from workbench.errors import Crashed
from workbench.numerics.arrays import Array, error_of, index_text
from workbench.numerics.cut import Cut
from workbench.numerics.tiles import in_tiles
from workbench.programs.errors import Level
from workbench.reports.report import Finding
from workbench.tensors.buffer import FRONT_FILL, NAN_FILL, NUMBER_FILL, Fill
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.part import Part
from workbench.verdict.trial import Trial

_REPEATS = 3  # on each fill, to tell a race from a stale read


@dataclass(frozen=True)
class Guarded:
    unwritten: tuple[Array, ...]
    findings: list[Finding]


def second_run(trial: Trial, first: Result) -> Guarded:
    """`first` ran on NAN_FILL. A correct kernel does the same whatever the memory held."""
    fill = NUMBER_FILL
    second = _unless_bad_address(trial, fill)
    # To end at the guard page, a buffer may start unaligned. OpenCL promises kernels otherwise.
    if second is None and _unless_bad_address(trial, replace(fill, flush=False)) is None:
        fill = replace(fill, aligned=True)
        second = _unless_bad_address(trial, fill)
    if second is None:
        message = (
            "the kernel hit a guard page placed right after its buffers. It reads or writes past"
            " the end of one: check the last iteration of each loop."
        )
        findings = [Finding("out_of_bounds", text) for text in first.damage or (message,)]
        return Guarded(surely_unwritten(first), findings)
    unwritten = tuple(a & b for a, b in zip(first.untouched, second.untouched, strict=True))
    findings = [Finding("out_of_bounds", text) for text in first.damage or second.damage]
    looks = trial.backend and trial.backend.guards_starts and not findings
    if looks and _unless_bad_address(trial, FRONT_FILL) is None:
        message = (
            "the kernel hit a guard page placed right before its buffers. It reads before the"
            " start of one: check the first iteration of each loop."
        )
        findings.append(Finding("out_of_bounds", message))
    if second.dirty_lanes:
        message = "padding lanes past the last channel are not zero. Mask them in the last block."
        findings.append(Finding("lane", message))
    if how := difference(trial, first, second, unwritten):
        findings.append(_cause(trial, {NAN_FILL: first, fill: second}, unwritten, how))
    return Guarded(unwritten, findings)


def _unless_bad_address(trial: Trial, fill: Fill) -> Result | None:
    try:
        return trial.run(fill=fill)
    except Crashed as crash:
        if crash.bad_address and trial.backend and trial.backend.guarded:
            return None
        raise


def surely_unwritten(result: Result) -> tuple[Array, ...]:
    """After one run. An integer may equal its fill by chance, but no float should be that NaN."""
    pairs = zip(result.untouched, result.outputs, strict=False)
    return tuple(mask & (y != y) if mask.any() else mask for mask, y in pairs)


def difference(trial: Trial, a: Result, b: Result, unwritten: tuple[Array, ...]) -> str | None:
    if [y.shape for y in a.outputs] != [y.shape for y in b.outputs]:
        return "the shapes differ"
    for i, (one, other) in enumerate(zip(a.outputs, b.outputs, strict=True)):
        if one.dtype == other.dtype and _are_equal(one, other):
            continue
        oracle, cut = trial.oracle, Cut(one.shape, {})
        gaps = np.where(unwritten[i] if unwritten else False, 0, error_of(one, other))
        if trial.sampling:  # only where they differ most
            part = Part(oracle, trial.sampling.around(i, int(np.nan_to_num(gaps).argmax())))
            oracle, cut = part.oracle, part.slice.outputs[i]
        budget, limit = (
            oracle.split(oracle.allowance(trial.declared, level).bound)[i]
            for level in (Level.USUAL, Level.WORST)
        )
        # Where the limit is wide, reordering a sum still stays near the budget.
        rounding = np.where(np.isinf(limit), np.inf, np.minimum(limit, 16 * budget))
        differs = cut.of(gaps) > 2 * rounding
        if differs.any():
            flat = cut.in_whole(int(differs.argmax()))
            place = index_text(flat, one.shape, trial.case.axis_names(one.shape))
            return (
                f"{differs.sum():,} of {differs.size:,} elements differ by more than rounding, first"
                f" at {place}: {one.flat[flat]:.6g} and {other.flat[flat]:.6g}"
            )
    return None


def _are_equal(one: Array, other: Array) -> bool:
    a, b = (values.view(f"u{values.itemsize}") for values in (one, other))
    return all(in_tiles(lambda tile: np.array_equal(a[tile], b[tile]), a.shape))


def _cause(
    trial: Trial, runs: dict[Fill, Result], unwritten: tuple[Array, ...], how: str
) -> Finding:
    assert trial.backend is not None
    is_filled = trial.backend.guarded or isinstance(trial.case, FunctionCase)
    is_repeatable = is_filled and not any(
        difference(trial, before, trial.run(fill=fill), unwritten)
        for _ in range(_REPEATS)
        for fill, before in runs.items()
    )
    if is_repeatable:
        return Finding(
            "stale_memory",
            f"the result changes with what memory held before: {how}. The kernel reads padding"
            " lanes, a gap between channels, memory next to a buffer, or an output before writing it.",
        )
    return Finding(
        "nondeterministic",
        f"between runs on the same data, {how}. Look for a race, or for memory that is read"
        " before it is set.",
    )
