"""The weaker arithmetics of products in 8 and 4 bits: quantised activations, and fast accumulation."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.numerics import calibration
from workbench.numerics.catalog import scaled_format
from workbench.numerics.precision import Precision
from workbench.programs.graph import Node, Program, term_shape
from workbench.programs.quantized import activation_of, held_as
from workbench.programs.tensor_cores import has_float8_factors
from workbench.verdict import marks
from workbench.verdict.observation import Observation

# What engines quantise activations to.
_ACTIVATIONS = (
    *("q8_0", "q8_K", "int8_row", "int8_row_zp", "int8_tensor", "int8_tensor_zp"),
    *("float8_e4m3fn_row", "float8_e4m3fn_tensor", "mxfp8", "mxfp4", "nvfp4"),
    *("float8_e4m3fn", "float8_e5m2"),
)
_FAST_SUMS = "a tensor core's 22-bit accumulator throughout, as with use_fast_accum"

# A name, the fields of a Precision that it changes, and its mark.
Step = tuple[str, dict[str, Any], Callable[[Observation], bool]]


def narrower_steps(declared: Precision, program: Program) -> Iterator[Step]:
    if any(has_float8_factors(node, declared) for node in program.sums):
        if declared.accumulator == "float32":
            fast = {"operands": declared.operands, "accumulator": "fp22"}
            yield _FAST_SUMS, fast, partial(marks.resembles, Precision(**fast))  # type: ignore[arg-type]
        return
    lengths = [math.prod(term_shape(node)) for node in program.sums if _may_quantize(node, program)]
    names = [
        name
        for name in _ACTIVATIONS
        if any(length % getattr(scaled_format(name), "block", 1) == 0 for length in lengths)
    ]
    for name in (name for name in names if name != declared.operands):
        mark = partial(_is_likest, name, names)
        yield f"activations that are quantised to {name}", {"operands": name}, mark


def _may_quantize(node: Node, program: Program) -> bool:
    """Its weights are in a scaled format, or it is the only sum in a user's function."""
    if not getattr(node.op, "has_factors", False):
        return activation_of(node.operands[0]) is not None
    types = [held_as(x) for x in node.operands[:2]]
    return any(map(scaled_format, types)) or (all(types) and len(program.sums) == 1)


def _is_likest(name: str, rivals: Sequence[str], seen: Observation) -> bool:
    """Their errors are all much alike, and one of so many may resemble a fault by chance."""

    def likeness(name: str) -> float:
        ours, theirs = marks.errors_beside(Precision(operands=name), seen)
        return float(np.nan_to_num(ours @ theirs / max(ours @ ours, theirs @ theirs)))

    chance = calibration.SIGMAS / np.sqrt(seen.oracle.independent)
    least = np.clip(chance, calibration.RESEMBLANCE, 1 - calibration.LIKENESS)
    return likeness(name) > least and max(rivals, key=likeness) == name
