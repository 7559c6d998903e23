"""An ONNX node on its operands, for our own meaning of an operator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.numerics.arrays import Array


@dataclass(frozen=True)
class Call:
    """An operand that is left out is None. `attributes` has only those that the node gives."""

    operator: str
    operands: Sequence[Array | None]
    attributes: Mapping[str, Any]
    opset: int
    output: str  # the name of its first
    constant: Sequence[bool] = ()

    def __getitem__(self, index: int) -> Any:
        return self.operands[index] if index < len(self.operands) else None
