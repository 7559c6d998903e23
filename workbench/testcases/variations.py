"""Random neighbours of a case, for audits and property tests. The layer's record says which are valid."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from numpy.random import Generator

from workbench.errors import WorkbenchError
from workbench.layers.record import Param
from workbench.numerics.arrays import Shape
from workbench.testcases.case import Case

# On both sides of each pack and of the usual tile sizes.
_LENGTHS = (1, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 32)
_FLOATS = (-2.0, -0.5, 0.1, 0.5, 1.0, 2.0, 3.0)
_LARGEST = 50_000  # elements
_CHANGES = 6


def resized(case: Case, old: int, new: int) -> dict[str, Any]:
    """The changes that give `new` to every input axis and parameter that is `old`, as they may be tied."""
    inputs = [tuple(new if n == old else n for n in shape) for shape in case.input_shapes]
    counts = (p.name for p in case.record.params if p.kind == "int" and not p.choices)
    return {"inputs": inputs} | {name: new for name in counts if case.given.get(name) == old}


def with_length(shapes: tuple[Shape, ...], index: int, axis: int, length: int) -> list[Shape]:
    return [(*s[:axis], length, *s[axis + 1 :]) if i == index else s for i, s in enumerate(shapes)]


def varied(case: Case, rng: Generator) -> Case:
    """The case after a few random changes of shapes and parameters, less those that are invalid."""
    for _ in range(_CHANGES):
        with suppress(WorkbenchError):
            other = case.replace(**_change(case, rng))
            given = sum(array.size for array in (*other.inputs, *other.weights.values()))
            # Small inputs can broadcast to gigabytes.
            if max(given, *map(math.prod, other.output_shapes)) < _LARGEST:
                case = other
    return case.replace(seed=int(rng.integers(100)))


def with_each_choice(samples: list[Case]) -> Iterator[Case]:
    """A case for each operation or mode that no sample has, from the first sample that can take it."""
    for param in (param for param in samples[0].record.params if len(param.choices) > 2):
        for choice in (c for c in param.choices if all(s.params[param.name] != c for s in samples)):
            for sample in samples:
                with suppress(WorkbenchError):
                    yield sample.replace(**{param.name: choice})
                    break


def _change(case: Case, rng: Generator) -> dict[str, Any]:
    def pick(items: Any) -> Any:
        return items[rng.integers(len(items))]

    params = [param for param in case.record.params if param.kind != "text"]
    if params and (rng.random() < 0.5 or not case.inputs):
        param = pick(params)
        return {param.name: _value(param, case.params[param.name], pick)}
    if not case.inputs:
        return {}
    index = pick(range(len(case.inputs)))
    axis, length = pick(range(case.inputs[index].ndim)), pick(_LENGTHS)
    if rng.random() < 0.5:
        return resized(case, case.input_shapes[index][axis], length)
    return {"inputs": with_length(case.input_shapes, index, axis, length)}


def _value(param: Param, value: Any, pick: Any) -> Any:
    if param.choices:
        return pick(param.choices)
    if param.kind == "float":
        return pick(_FLOATS) if abs(value) > 1e-3 or value == 0 else value * 10
    if param.kind == "floats":
        return tuple(item * pick((0.5, 1, 2)) for item in value)
    if param.kind == "ints":
        return tuple(item + pick((-1, 0, 0, 1)) for item in value)
    return pick(_LENGTHS) if value > 7 else value + pick((-2, -1, 1, 2))
