"""The arithmetics that are one step weaker than a declared one, and the mark that each must leave."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from workbench.numerics.formats import ARITHMETIC_FORMATS, BFLOAT16, FLOAT16, FLOAT32
from workbench.numerics.precision import WINOGRAD, Precision
from workbench.options import Options
from workbench.programs.errors import Level, Model
from workbench.programs.primitives import Function, Opaque, Products
from workbench.testcases.oracle import Oracle
from workbench.testcases.placement import place
from workbench.verdict import marks
from workbench.verdict.narrow_arithmetic import narrower_steps
from workbench.verdict.observation import Observation

_OPERANDS = (
    ("operands of 11 bits, TF32 or float16", "tf32", None),
    ("operands truncated to TF32", "tf32", "truncate"),
    ("float16 operands", "float16", None),
    ("bfloat16 operands", "bfloat16", None),
    ("operands truncated to bfloat16", "bfloat16", "truncate"),
)


@dataclass(frozen=True)
class Arithmetic:
    """An explanation of an error. Any but the declared one has a name."""

    precision: Precision
    name: str = ""
    mark: Callable[[Observation], bool] = lambda seen: True
    emulated: Precision | None = None  # it makes this very error, and not only one as large

    def explains(self, seen: Observation) -> bool:
        """An excuse does not get the worst order of summation on top."""
        return seen.is_explained_by(self.precision, Level.UNSORTED if self.name else Level.WORST)


def weaker_than(declared: Precision, oracle: Oracle) -> Iterator[Arithmetic]:
    """Those that could change this program's result, each one step away."""
    model = Model(declared, Level.WORST)
    if model.staging == FLOAT16 and not model.may_spill:
        yield Arithmetic(replace(declared, intermediates="float16"), "a float16 intermediate")
    if declared.rounding != "truncate":
        yield _emulable(declared, "a truncating store", rounding="truncate")
    for kind in (_functions, _operands, _sums_and_stores, _transforms):
        yield from kind(model, oracle)


def _emulable(declared: Precision, name: str, **changes: Any) -> Arithmetic:
    emulated = Precision(**changes)
    return Arithmetic(
        replace(declared, **changes), name, partial(marks.resembles, emulated), emulated
    )


def _products(oracle: Oracle) -> list[Products]:
    return [node.op for node in oracle.program.sums if getattr(node.op, "has_factors", False)]


def _functions(model: Model, oracle: Oracle) -> Iterator[Arithmetic]:
    ops, declared = [node.op for node in oracle.program.live], model.precision
    inexact = [op.name for op in ops if isinstance(op, Function) and op.fast is not None]
    inexact += [op.name or "a function" for op in ops if isinstance(op, Opaque)]
    if inexact and declared.functions != "fast":
        name = f"a fast approximation of {' or '.join(dict.fromkeys(inexact))}"
        yield Arithmetic(replace(declared, functions="fast"), name)


def _operands(model: Model, oracle: Oracle) -> Iterator[Arithmetic]:
    declared, held = model.precision, model.intermediates
    for name, operands, rounding in _OPERANDS if _products(oracle) else ():
        format = ARITHMETIC_FORMATS[operands]
        loses = format.epsilon > held.epsilon or format.largest < held.largest / 2
        if operands != declared.operands and loses:
            yield _emulable(
                declared, name, operands=operands, rounding=rounding or declared.rounding
            )
    for name, changes, mark in narrower_steps(declared, oracle.program):
        yield Arithmetic(replace(declared, **changes), name, mark, Precision(**changes))


def _sums_and_stores(model: Model, oracle: Oracle) -> Iterator[Arithmetic]:
    declared = model.precision
    for format in (f for f in (FLOAT16, BFLOAT16) if f.epsilon > model.accumulator.epsilon):
        narrow = replace(declared, accumulator=format.name)
        mark = partial(marks.is_in_the_sums, narrow)
        # bfloat16 is so noisy that it would excuse most things, unless the results are of it.
        if format == BFLOAT16 != declared.format:
            mark = partial(marks.is_held_in, format)
        if oracle.program.sums:
            yield Arithmetic(narrow, f"a {format.name} accumulator", mark)
        elif narrow.arithmetic == FLOAT16:
            yield Arithmetic(narrow, "float16 arithmetic")
        for accumulator in (FLOAT32, format) if format.epsilon > declared.format.epsilon else ():
            stored = Precision(storage=format.name, accumulator=accumulator.name)
            if place(oracle.case, Options(precision=stored)).precision.storage == format.name:
                what = "operands and results" if accumulator == FLOAT32 else "throughout"
                stored = replace(stored, operands=format.name if _products(oracle) else None)
                yield Arithmetic(
                    stored, f"{format.name} {what}", partial(marks.is_stored_as, stored)
                )


def _transforms(model: Model, oracle: Oracle) -> Iterator[Arithmetic]:
    declared, known = model.precision, ("direct", *WINOGRAD)
    if any(op.dilations for op in _products(oracle)) and declared.algorithm in known:
        for tile in WINOGRAD[known.index(declared.algorithm) :]:
            mark = partial(marks.has_tiles, int(tile[2]))
            yield Arithmetic(replace(declared, algorithm=tile), f"Winograd {tile}", mark)
        if model.intermediates == FLOAT32:  # it loses too little for its tiles to stand out
            yield Arithmetic(replace(declared, algorithm=WINOGRAD[-1]), "a Winograd transform")
