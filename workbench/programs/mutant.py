"""A program with one slip in it. mutants.py lists the likely ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.numerics.arrays import Array
from workbench.numerics.formats import FLOAT32, Format
from workbench.numerics.precision import Precision
from workbench.programs.graph import Node, Program
from workbench.programs.values import Values, evaluate, value_of


@dataclass(frozen=True, eq=False)
class Mutant:
    """`change` gives the node's wrong value. With `says`, the slip comes in any amount."""

    node: Node
    kind: str | None  # of the finding, or None if it only chooses data
    slip: str
    change: Callable[[Values], Array]
    advice: str = ""
    says: Callable[[float], str] | None = None
    is_rough: bool = False  # it lives on rounding or overflow, so a kernel's error is only like it
    within: float = 100  # the factor by which the two may then differ
    drops: bool = False  # it leaves out terms of its node
    applies: Callable[[Precision], bool] = lambda precision: True
    is_likely: Callable[[float], bool] = lambda amount: amount != 0  # may a fit end at this amount
    also: tuple["Mutant", ...] = ()  # the same slip at other nodes

    def outputs(self, program: Program, values: Values, amount: float = 1.0) -> list[Array]:
        changed = {}
        with np.errstate(all="ignore"):
            for each in (self, *self.also):
                right, wrong = (
                    values[each.node],
                    np.broadcast_to(each.change(values), each.node.shape),
                )
                changed[each.node] = wrong if amount == 1 else right + amount * (wrong - right)
        later = dict.fromkeys(changed)
        for node in program.live:
            if not later.keys().isdisjoint(node.operands):
                later[node] = None
        changed = evaluate(list(later)[len(changed) :], {}, _in_range, values | changed)
        return [changed[node] for node in program.outputs]


def ranged(values: Array, format: Format) -> Array:
    size = np.abs(values)
    return np.where(size > format.largest, values * np.inf, values * (size >= format.smallest))


def _in_range(node: Node, operands: Sequence[Any]) -> Array:
    """A kernel's exp overflows and underflows where float32 does."""
    value = value_of(node, operands)
    return ranged(value, FLOAT32) if getattr(node.op, "name", "") == "exp" else value
