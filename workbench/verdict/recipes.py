"""The data that a check may add. A set is used only if it shows a slip that would otherwise pass."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from workbench.numerics.arrays import Array, is_float
from workbench.programs.graph import Program
from workbench.programs.primitives import Add, Input, Move
from workbench.testcases.case import Case
from workbench.testcases.data import GENERATORS
from workbench.testcases.filling import aliased
from workbench.testcases.oracle import program_of

# From an ordinary case of the same layer and shapes.
Recipe = Callable[[Case], Case]


def ordinary(case: Case) -> Case:
    """Nothing of the case's own data is kept, so what is worked out for it serves its like too."""
    if case.reference:  # its program rests on its integers and its fixed data
        return _inputs(lambda x, rng, i: GENERATORS["uniform"](rng, x.shape))(case)
    return case.replace(
        inputs=list(case.input_shapes), weights=None, data="uniform", seed=1, dtype=case.dtype
    )


def only_added(program: Program) -> set[int | str]:
    """The inputs and weights that are nothing but offsets or masks."""
    sources: dict[object, set[int | str]] = {}
    others: set[int | str] = set()
    for node in program.live:
        keys = set().union(*(sources.get(x, ()) for x in node.operands))
        if isinstance(node.op, Input | Move):
            sources[node] = {node.op.key} if isinstance(node.op, Input) else keys
        else:
            added = (
                node.operands[1:]
                if node.op.__class__ is Add and node.op.sign > 0
                else node.operands[2:]
            )
            others.update(*(sources.get(x, ()) for x in node.operands if x not in added))
    return set().union(*sources.values()) - others


def _inputs(change: Callable[[Array, Generator, int], Array]) -> Recipe:
    """Each float input is changed, and then fitted to its domain."""

    def recipe(case: Case) -> Case:
        rng, inputs = np.random.default_rng(2), list(case.inputs)
        for i, x in enumerate(inputs):
            if case.varies(i):
                values = case.domain(i).fit(change(x.astype(float), rng, i))
                inputs[i] = aliased(x.shape, values.astype(x.dtype), case.strides[i])
        return case.holding(inputs, case.weights)

    return recipe


def _between(low: float, high: float) -> Recipe:
    return _inputs(lambda x, rng, i: rng.uniform(low, high, x.shape))


def _sparse(x: Array, rng: Generator, index: int) -> Array:
    """About two elements in 128, and at least two."""
    return (
        np.abs(x) * 4 * (index > 0 or rng.permutation(x.size).reshape(x.shape) < 2 + x.size // 64)
    )


def _levels(x: Array, rng: Generator, index: int) -> Array:
    """Along whichever axis the rows run, each has its own level."""
    steps = (rng.permutation(np.linspace(-200, 200, n)) / x.ndim for n in x.shape)
    return x + sum(np.ix_(*steps))


def _spiked(end: int) -> Recipe:
    """At that end of the last axis, where it outweighs the rest of its row."""

    def change(x: Array, rng: Generator, index: int) -> Array:
        x[..., end] = 4 + np.sqrt(x.shape[-1])
        return x

    return _inputs(change)


def _loud(end: int) -> Recipe:
    """That row outweighs all the others, in a sum over the rows such as a loss's."""

    def change(x: Array, rng: Generator, index: int) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        rows[end] *= min(len(rows), 2**13)
        return rows.reshape(x.shape)

    return _inputs(change)


def _masked(case: Case) -> Case:
    """The first row is hidden whole, and the next all but its end, as in an online softmax's first tile."""
    inputs = list(case.inputs)
    for i in (key for key in only_added(program_of(case)) if isinstance(key, int)):
        if inputs[i].ndim > 1 and case.varies(i) and not case.strides[i]:
            inputs[i] = inputs[i].copy()
            inputs[i][..., 0, :] = inputs[i][..., 1:2, :-1] = -np.inf
    return case.holding(inputs, case.weights)


def _integers(case: Case) -> Case:
    return case if case.reference or all(map(is_float, case.inputs)) else case.replace(data="large")


def _tiny_weights(case: Case) -> Case:
    weights = {
        name: w * np.float32(2**-16) if case.varies(name) else w for name, w in case.weights.items()
    }
    return case.holding(case.inputs, weights)


# The mildest first.
RECIPES: dict[str, Recipe] = {
    "ordinary values": lambda case: case,
    "values from -3 to 3": _between(-3, 3),
    "values from -16 to 16": _between(-16, 16),
    "values near 0.001": _inputs(lambda x, rng, i: x * 2**-10),
    "values near 0.0002": _inputs(lambda x, rng, i: (np.sign(x) + x) * 2**-13),
    "values from 0 to 2": _between(0, 2),
    "values from -5 to -3": _between(-5, -3),
    "mostly zeros": _inputs(_sparse),
    "a spike at the end of each row": _spiked(-1),
    "a spike at the start of each row": _spiked(0),
    "whole and half numbers": _inputs(lambda x, rng, i: np.rint(4 * x) / 2),
    "values from -200 to 200": _between(-200, 200),
    "values from 100 to 200": _between(100, 200),
    "values from -300 to -200": _between(-300, -200),
    "rows at levels from -200 to 200": _inputs(_levels),
    "inputs of opposite signs": _inputs(lambda x, rng, i: (0.5 + np.abs(x)) * (-1 if i else 1)),
    "a fully masked row": _masked,
    "values near 1e-6": _inputs(lambda x, rng, i: x * 2**-20),
    "inputs of zero": _between(0, 0),
    "values of 16,384 ± 4": _between(16380, 16388),
    "values of −16,384 ± 4": _between(-16388, -16380),
    "values of up to 2,000": _between(-2e3, 2e3),
    "values of up to 200,000": _between(-2e5, 2e5),
    "a last row far larger than the rest": _loud(-1),
    "a first row far larger than the rest": _loud(0),
    "weights near 1e-5": _tiny_weights,
    "integers of their type's whole range": _integers,
    "NaN and infinities": _inputs(lambda x, rng, i: np.resize([np.nan, np.inf, -np.inf], x.shape)),
}
