"""A large case with fewer rows and the same sums, on which to choose the data that is worth adding."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from workbench.errors import WorkbenchError
from workbench.programs.graph import Program, term_shape
from workbench.programs.mutants import mutants
from workbench.programs.primitives import Products, Reduce
from workbench.testcases.case import Case
from workbench.testcases.oracle import Oracle, program_of
from workbench.testcases.part import resized_placement
from workbench.testcases.placement import rounded

_LARGE = 1 << 15  # elements of one node
_ROWS = 4


@dataclass(frozen=True)
class Miniature:
    oracle: Oracle
    twins: dict[Any, Any]  # for each node and mutant of the large program


def _structure(program: Program) -> Any:
    sums = [term_shape(node) for node in program.live if isinstance(node.op, Reduce | Products)]
    slips = [each.kind for each in mutants(program)]
    return [type(node.op) for node in program.live], len(program.outputs), sums, slips


def miniature(large: Oracle, base: Case) -> Miniature | None:
    """`base` is the large case on ordinary data. Axes of one length may be tied, so they shrink together."""
    case, program = base, large.program
    for length in sorted({n for shape in base.input_shapes for n in shape if n > 1}, reverse=True):
        if program.largest <= _LARGE:
            break
        fewer = _ROWS if length > 2 * _ROWS else 1
        pairs = zip(base.input_shapes, case.input_shapes, strict=True)
        shapes = [
            tuple(fewer if n == length else m for n, m in zip(*p, strict=True)) for p in pairs
        ]
        with suppress(WorkbenchError):
            smaller = case.replace(inputs=shapes)
            if _structure(program_of(smaller)) == _structure(large.program):
                case, program = smaller, program_of(smaller)
    if 2 * program.largest > large.program.largest:
        return None

    placement = resized_placement(large.placement, case)
    ours, theirs = ([*each.live, *mutants(each)] for each in (large.program, program))
    return Miniature(
        Oracle(rounded(case, placement), placement), dict(zip(ours, theirs, strict=True))
    )
