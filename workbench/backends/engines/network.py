"""A layer as a few operators under ONNX's names, for an engine that does not have ncnn's layers."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from workbench.errors import Unsupported
from workbench.numerics.arrays import Array, Shape

# A tensor's name; or an array or a number, which is a constant unless it is `Fed`.
Value = Any


class Fed(np.ndarray):
    """An input. It stays one when it is reshaped, so that needs no operator."""


@dataclass(frozen=True)
class Step:
    operator: str
    operands: tuple[str | Array, ...]  # names, and constants
    attributes: Mapping[str, Any]
    outputs: tuple[str, ...]


@dataclass
class Network:
    """`n.Add(a, b)` adds a step. An operator that the engine lacks is `composed` of others."""

    engine: str
    native: Container[str]
    composed: Mapping[str, Callable[..., Value]]
    dtype: str  # of the layer's numbers, and so of constants
    output_shapes: tuple[Shape, ...]
    steps: list[Step] = field(default_factory=list)
    feeds: dict[str, Array] = field(default_factory=dict)

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return partial(self.add, operator)

    def add(self, operator: str, *operands: Value, outputs: int = 0, **attributes: Any) -> Value:
        """Gives a name, or a tuple of them if the number of `outputs` is given."""
        if operator not in self.native:
            if operator not in self.composed:
                raise Unsupported(f"{self.engine} has no operator {operator}")
            return self.composed[operator](self, *operands, **attributes)
        given = tuple(self._operand(x) for x in operands if x is not None)
        names = tuple(f"t{len(self.steps)}_{i}" for i in range(outputs or 1))
        self.steps.append(Step(operator, given, attributes, names))
        return names if outputs else names[0]

    def _operand(self, x: Value) -> str | Array:
        if isinstance(x, Fed):
            name = next((k for k, fed in self.feeds.items() if fed is x), f"in{len(self.feeds)}")
            self.feeds[name] = x
            return name
        if isinstance(x, str) or (isinstance(x, np.ndarray) and x.dtype.kind in "iub"):
            return x
        if isinstance(x, tuple | list):  # axes, lengths and the like
            return np.array(x, np.int64)
        with np.errstate(over="ignore"):
            return np.asarray(x).astype(self.dtype)
