"""The rule: which arithmetic, declared or weaker, explains what a kernel gave."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from workbench.numerics import calibration
from workbench.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Format
from workbench.numerics.precision import WINOGRAD, Precision
from workbench.options import Options
from workbench.programs.errors import Level, Model
from workbench.programs.mutants import suspects
from workbench.programs.primitives import Function, Products
from workbench.testcases.oracle import Oracle
from workbench.testcases.placement import place
from workbench.verdict.observation import Observation, in_deviations, rms


@dataclass(frozen=True)
class Arithmetic:
    """An explanation of an error. Any but the declared one has a name."""

    precision: Precision
    name: str = ""
    level: Level = Level.WORST
    emulated: Precision | None = None  # it makes this very error, and not only one as large
    holds: Format | None = None  # every result is a value of this format

    def explains(self, seen: Observation) -> bool:
        return seen.is_explained_by(self.precision, self.level)


def weaker_than(declared: Precision, oracle: Oracle) -> Iterator[Arithmetic]:
    """Those that could change this program's result, each one step away."""
    program, model = oracle.program, Model(declared, Level.WORST)
    products = [node for node in program.sums if isinstance(node.op, Products)]
    if model.staging:
        yield Arithmetic(declared, f"a {model.staging.name} intermediate", Level.SPILLING)
    if declared.rounding != "truncate":
        truncates = Precision(rounding="truncate")
        yield Arithmetic(
            replace(declared, rounding="truncate"), "a truncating store", emulated=truncates
        )
    if declared.functions != "fast" and (names := _fast_functions(oracle)):
        yield Arithmetic(replace(declared, functions="fast"), f"a fast approximation of {names}")
    for name, words, rounding in _OPERANDS if products else ():
        emulated = Precision(operands=name, rounding=rounding or declared.rounding)
        operands = Model(emulated, Level.WORST).operands
        assert operands is not None
        if name != declared.operands and operands != model.intermediates:
            weaker = replace(declared, operands=name, rounding=emulated.rounding)
            yield Arithmetic(weaker, words, emulated=emulated)
    for format in (
        each for each in (FLOAT16, BFLOAT16) if each.epsilon > model.accumulator.epsilon
    ):
        if declared.format in (FLOAT32, format) and (program.sums or declared.format == FLOAT16):
            words = f"a {format.name} accumulator" if program.sums else "float16 arithmetic"
            yield Arithmetic(replace(declared, accumulator=format.name), words)
        for accumulator in (FLOAT32, format) if format.epsilon > declared.format.epsilon else ():
            stored = Precision(storage=format.name, accumulator=accumulator.name)
            if place(oracle.case, Options(precision=stored)).precision.storage == format.name:
                what = "operands and results" if accumulator == FLOAT32 else "arithmetic throughout"
                stored = replace(stored, operands=format.name if products else None)
                yield Arithmetic(stored, f"{format.name} {what}", holds=format)
    if any(node.op.dilations for node in products):
        for tile in WINOGRAD[("direct", *WINOGRAD).index(declared.algorithm) :]:
            yield Arithmetic(replace(declared, algorithm=tile), f"Winograd {tile}")


_OPERANDS = (
    ("tf32", "operands of 11 bits, TF32 or float16", None),
    ("tf32", "operands truncated to TF32", "truncate"),
    ("float16", "float16 operands", None),
    ("bfloat16", "bfloat16 operands", None),
)


def _fast_functions(oracle: Oracle) -> str:
    functions = (node.op for node in oracle.program.live if isinstance(node.op, Function))
    return " or ".join(dict.fromkeys(op.name for op in functions if op.fast is not None))


def is_declared(declared: Precision, seen: Observation) -> bool:
    """The declared arithmetic explains it, and no weaker one leaves its very mark on it."""
    if not seen.is_explained_by(declared):
        return False
    if seen.is_within(declared, Level.USUAL) or seen.oracle.independent < 4 * calibration.FEWEST:
        return True
    marks = (each.emulated for each in weaker_than(declared, seen.oracle))
    return not any(seen.likeness(each) > calibration.LIKENESS for each in marks if each)


def tightest(
    declared: Precision, own: Observation, doubtful: Sequence[Observation]
) -> Arithmetic | None:
    """The weaker arithmetic that explains all that the declared one does not, if there is one."""
    if any(_is_a_slip(declared, seen) for seen in doubtful):
        return None
    steps = list(weaker_than(declared, own.oracle))
    fast = next((each for each in steps if each.precision.functions != declared.functions), None)
    pairs = [
        replace(
            each,
            precision=replace(each.precision, functions="fast"),
            name=f"{each.name} and {fast.name}",
        )
        for each in steps
        if fast and each is not fast
    ]

    def looseness(each: Arithmetic) -> tuple[bool, float]:
        seen = doubtful[0]
        is_usual = seen.is_within(each.precision, Level.USUAL) or not seen.oracle.program.sums
        noise = seen.oracle.allowance(each.precision, each.level)
        return not (is_usual or each.emulated or each.level is Level.SPILLING), rms(noise.deviation)

    for candidates in (steps, pairs):
        if fitting := [each for each in candidates if _excuses(each, own, doubtful)]:
            return min(fitting, key=looseness)
    return None


def _excuses(weaker: Arithmetic, own: Observation, doubtful: Sequence[Observation]) -> bool:
    if weaker.holds and not all(_holds(weaker.holds, seen) for seen in doubtful):
        return False
    if not all(map(weaker.explains, doubtful)):
        return False
    # Where it overflows, nothing is left to resemble it.
    if weaker.emulated and all(np.isfinite(seen.error).all() for seen in doubtful):
        if max(seen.likeness(weaker.emulated) for seen in doubtful) < calibration.RESEMBLANCE:
            return False
    gross = [seen for seen in doubtful if seen is not own and seen.is_gross]
    if not gross or weaker.level is Level.SPILLING:
        return True
    # On added data it may run out of range. But then it must show on the case's own data too.
    usual = rms(in_deviations(own.error, own.oracle.allowance(weaker.precision, Level.USUAL)))
    return usual > calibration.TOO_GOOD and not any(seen.is_probe for seen in gross)


def _holds(format: Format, seen: Observation) -> bool:
    return np.array_equal(format.round(seen.actual), seen.actual, equal_nan=True)


def _is_a_slip(declared: Precision, seen: Observation) -> bool:
    """A mutant in the declared arithmetic gives this very error, which noise would not."""
    independent, fitter = seen.oracle.independent, seen.fitter(declared)
    if independent < calibration.FEWEST or seen.is_within(declared):
        return False
    channels = sum(len(y) for y in seen.outputs)
    with np.errstate(all="ignore"):
        if independent >= 4 * calibration.FEWEST * channels:
            if fitter.matches(fitter.by_channel()) is not None:
                return True
    return fitter.best(suspects(seen.oracle.program)) is not None
