"""An ncnn layer that is evaluated as a whole, in float64: it has no program, and gets no verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError
from workbench.layers.record import Param, Params, Weight
from workbench.models.graph import Node, Outputs
from workbench.numerics.arrays import Array, Shape


@dataclass(frozen=True)
class WholeLayer:
    name: str
    params: tuple[Param, ...]
    shapes: Callable[[Params, Sequence[Shape], int], list[Shape]]  # given the number of outputs
    compute: Callable[[Params, Outputs, Mapping[str, Array]], Outputs]
    weights: Callable[[Params], dict[str, Weight]] = lambda p: {}
    is_narrowed: bool = True  # otherwise it has no 16-bit form


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WholeNode(Node):
    record: WholeLayer

    @property
    def stored_weights(self) -> list[Array]:
        return list(self.weights.values())

    def shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return self.record.shapes(Params(self.params), shapes, len(self.outputs))

    def work(self, operands: Outputs) -> None:
        return None

    def case(self, operands: Outputs) -> Any:
        raise WorkbenchError("it is only evaluated within a model, so it has no case.")

    def evaluate(
        self, operands: Outputs, store: Callable[[Array], Array], only_weights: bool = False
    ) -> Outputs:
        def held(x: Array) -> Array:
            if x.dtype.kind != "f":
                return x
            return np.asarray(x if only_weights else store(x), np.float64)

        self.shapes([x.shape for x in operands])
        weights = {name: np.asarray(store(w), np.float64) for name, w in self.weights.items()}
        made = self.record.compute(Params(self.params), list(map(held, operands)), weights)
        return list(map(held, made[: len(self.outputs)]))


def expit(x: Array) -> Array:
    from scipy import special  # which `import workbench` does without

    return special.expit(x)
