"""The pointwise operations, one line each. Operands that a line does not name are ignored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numba.extending import NativeValue, models, register_model, unbox

from .simd.maths import fma, maximum, tanh, where
from .simd.vector import Traceable, Vec, traced

OPERATIONS: dict[str, Callable[..., Vec]] = {
    "relu": lambda a: maximum(a, 0),
    "leaky_relu": lambda a, b: where(a < 0, a * b, a),
    "tanh": lambda a: tanh(a),
    "mul": lambda a, b: a * b,
    "mul_add": lambda a, b, c: fma(a, b, c),
}


class OperationType(Traceable):
    def __init__(self, operation: str) -> None:
        self.operation = operation
        super().__init__(f"Operation({operation})")

    def enter(self, builder: Any, value: Any) -> Callable[..., Vec]:
        return OPERATIONS[self.operation]


@dataclass
class Operation:
    """A kernel's argument that picks a line of the table while the kernel compiles."""

    _numba_type_: OperationType


register_model(OperationType)(models.OpaqueModel)
unbox(OperationType)(lambda type_, operation, c: NativeValue(c.context.get_dummy_value()))


@traced
def evaluate(operation: Callable[..., Vec], *operands: Vec) -> Vec:
    return operation(*operands[: operation.__code__.co_argcount])
