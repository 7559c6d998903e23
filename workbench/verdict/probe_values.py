"""The values of an input that make a term of a sum vanish, and those that make it show."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.numerics.arrays import Array
from workbench.programs.graph import Node, ancestors
from workbench.programs.primitives import Constant, Input, Move, Opaque, Products, Quantize, Reduce
from workbench.programs.values import evaluate, value_of
from workbench.testcases.case import Case

Key = int | str

_LEVELS = (0, 1, -64, 64)  # where differences, logarithms, hinges and exponentials vanish
# It is better if a term vanishes near that value too, so that no rounding is allowed for.
_NUDGES = (1 - 2.0**-6, 1)
_MOST_TRIES = 512
_ELEMENTS = 16  # of each input that is left as it is
_NOTHING = 2.0**-40  # of a present term
_SLIGHT = 0.25  # of the largest


@dataclass(frozen=True)
class ProbeValues:
    absent: float
    present: tuple[float, ...]
    others: Mapping[Key, float] = field(default_factory=dict)  # the inputs that are made constant


# By what the terms go through.
USUAL = {
    "max": ProbeValues(-128, (-4,)),
    "min": ProbeValues(128, (4,)),
    "prod": ProbeValues(1, (-2,)),
    "exp": ProbeValues(-64, (0, -0.5)),
    "sum": ProbeValues(0, (-16, -12, 12, 16)),
}


def for_term(term: Node, key: Key, case: Case, usual: ProbeValues) -> ProbeValues:
    """A zero does not silence every term: (x − y)² needs y = 0 too, and a softplus a low x."""
    nodes = ancestors([term], for_value=True)
    if any(isinstance(node.op, Reduce | Products | Opaque | Quantize) for node in nodes):
        return usual
    keys = dict.fromkeys(node.op.key for node in nodes if isinstance(node.op, Input))
    free = [each for each in keys if each != key and case.varies(each)]

    def size(settings: Mapping[Key, float]) -> float:
        feeds = {each: _some(case.feeds[each]) for each in keys}
        for each, value in settings.items():
            values = np.full(_ELEMENTS, value, float)
            feeds[each] = case.domain(each).fit(values) if isinstance(each, int) else values
        return float(np.abs(evaluate(nodes, feeds, _of_some)[term]).max())

    levels_of_others = itertools.product((None, *_LEVELS), repeat=len(free))
    choices = ((each, x) for each in levels_of_others for x in (usual.absent, *_LEVELS))
    tries = itertools.product(_NUDGES, itertools.islice(choices, _MOST_TRIES))
    for nudge, (levels, absent) in tries:
        others = {each: x for each, x in zip(free, levels, strict=True) if x is not None}
        sizes = {x: size({**others, key: x}) for x in usual.present}
        largest = np.max(list(sizes.values()))
        if size({**others, key: absent * nudge}) < _NOTHING * largest < np.inf:
            present = tuple(x for x in sizes if sizes[x] >= _SLIGHT * largest)
            return ProbeValues(absent, present, others)
    return usual


def _some(values: Array) -> Array:
    return values.flat[np.linspace(0, values.size - 1, _ELEMENTS, dtype=int)]


def _of_some(node: Node, operands: Sequence[Any]) -> Array:
    """For a few elements that stand for all, wherever they are moved."""
    if isinstance(node.op, Constant):
        return _some(node.op.value)
    return operands[0] if isinstance(node.op, Move) else value_of(node, operands)
