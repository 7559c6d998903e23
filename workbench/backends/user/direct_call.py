"""Call a kernel as its reference is called, and find its outputs: returned, in `out`, or in place."""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.backends.base import Job, Ran, Result
from workbench.backends.process.serving import running
from workbench.backends.user.lending import Loan, ScaledLoan
from workbench.backends.user.stretching import stretched
from workbench.backends.user.triton_launches import Watched, watching
from workbench.errors import Crashed, Raised, WorkbenchError
from workbench.numerics.arrays import Array, as_array, type_name
from workbench.numerics.tiles import copied
from workbench.references.trees import leaves
from workbench.tensors.layout import widened
from workbench.testcases.function_case import OUT, FunctionCase
from workbench.testcases.signatures import parameters, uses
from workbench.testcases.spec import OTHER_LIBRARIES, Spec

_BAD_ACCESSES = ("illegal memory access", "misaligned address", "device-side assert")


def called(kernel: Callable[..., Any], job: Job, ran: Ran, timeout: float) -> Result:
    case = job.case
    assert isinstance(case, FunctionCase)
    library = library_for(kernel, case)
    loans = [
        (ScaledLoan if spec.scaled else Loan)(spec, x, job.fill.outside, library)
        for spec, x in zip(case.specs, case.inputs, strict=True)
    ]
    made = [Loan(spec, None, job.fill.output, library) for spec in _wanted_outputs(kernel, job)]

    def call(tensors: list[Any]) -> Any:
        given, outs = tensors[: len(loans)], tensors[len(loans) :]
        out = {OUT: outs[0] if len(outs) == 1 else tuple(outs)} if outs else {}
        return case.call(kernel, given, **out)

    start = time.perf_counter()
    try:
        with (
            watching(kernel, None if job.stretch else job.fill.output) as watched,
            running(timeout),
            np.errstate(all="ignore"),
        ):
            if job.stretch:
                result = stretched(call, [*loans, *made], job.stretch, job.fill.outside)
            else:
                result = call([each.tensor for each in (*loans, *made)])
            for device in {spec.device for spec in case.specs if spec.device.startswith("cuda")}:
                sys.modules["torch"].cuda.synchronize(device)
            if library == "cupy":
                sys.modules["cupy"].cuda.Device().synchronize()
            elif library == "jax":
                sys.modules["jax"].block_until_ready(result)
    except Raised as error:
        if any(sign in error.cause for sign in _BAD_ACCESSES):
            raise Crashed(error.cause.splitlines()[0] + ".", error.log, bad_address=True) from None
        raise
    seconds = time.perf_counter() - start
    found = replace(_collected(case, result, loans, made, ran, watched), seconds=seconds)
    return replace(found, damage=tuple(watched.damage)) if job.stretch else found


def library_for(kernel: Any, case: Any) -> str:
    """Whose arrays the kernel gets: the examples' kind, or else the kind that its code names."""
    if named := {spec.device for spec in case.specs} & set(OTHER_LIBRARIES):
        return named.pop()
    is_open = not any(spec.library for spec in case.specs)
    used = (
        each for each in ("torch", "triton", *OTHER_LIBRARIES) if is_open and uses(kernel, each)
    )
    return next(used, case.library).replace("triton", "torch")


def _wanted_outputs(kernel: Any, job: Job) -> list[Spec]:
    """Those to allocate, if the kernel needs an `out` that the case does not give."""
    case, known = job.case, parameters(kernel) or {}
    assert isinstance(case, FunctionCase)
    args, given = case.arguments
    if (
        OUT not in list(known)[len(args) :]
        or OUT in given
        or known[OUT].default is not known[OUT].empty
    ):
        return []
    first = next((spec for spec in case.specs if spec.varies), case.specs[0])
    shapes = case.output_shapes[: len(case.output_shapes) - len(case.updates)]
    usual = first.dtype if first.varies and not first.is_narrow else case.dtype
    return [
        Spec(shape=shape, dtype=cast or usual, axes=(), device=first.device, name=OUT)
        for shape, cast in zip(shapes, case.casts, strict=False)
    ]


def _collected(
    case: FunctionCase, result: Any, loans: list[Loan], made: list[Loan], ran: Ran, watched: Watched
) -> Result:
    after = {each: each.returned() for each in (*loans, *made)}
    changed = [each for each in loans if not after[each][1].all()]
    updated = [loans[i] for i in case.updates]
    count = len(case.output_shapes) - len(updated)
    returned = [y for y in leaves(result) if y is not None] * bool(count)
    holders: list[Loan] = made
    if not returned and count and not made:
        named = [each for each in loans if each.spec.name.partition("[")[0] == OUT]
        holders = named or [each for each in changed if each not in updated]
        if not holders:  # it may have had nothing to change, as a ReLU on positive values
            holders = [each for each in loans if each.spec.shape in case.output_shapes][:1]
        holders = holders[:count]
    sources = [*([] if made else returned), *holders, *updated]
    if not sources:
        raise Crashed("The kernel returned nothing, and changed none of its arguments.")
    try:
        outputs = [after[y][0] if isinstance(y, Loan) else y for y in sources]
        types = tuple(type_name(getattr(y, "dtype", np.float64)) for y in outputs)
        arrays = tuple(map(as_output, outputs))
    except WorkbenchError as error:
        raise Crashed(f"The kernel returned {type(result).__name__}: {error}") from None
    damage = [
        f"{each.spec.name} was changed by the kernel, and the reference does not change it."
        for each in changed
        if each not in (*holders, *updated) and not any(map(each.is_under, returned))
    ]
    damage += [
        f"the kernel wrote outside {each.spec.name}: past either end, or between its elements."
        for each, (_, _, is_damaged) in after.items()
        if is_damaged
    ]
    untouched = tuple(
        np.broadcast_to(after[source][1], y.shape)
        if any(source is x for x in made)
        else watched.unwritten(source, y)
        for source, y in zip(sources, arrays, strict=True)
    )
    return Result(
        arrays, ran, damage=(*watched.all_damage(), *damage), untouched=untouched, types=types
    )


def as_output(value: Any) -> Array:
    values = widened(as_array("the output", value))
    is_fetched = getattr(value, "is_cuda", False)  # and so is a copy already
    return np.atleast_1d(values if is_fetched else copied(values, values.dtype))
