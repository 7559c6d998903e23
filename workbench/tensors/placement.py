"""How one case's tensors are packed and stored, and the arithmetic between them."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

from workbench.numerics.formats import FORMATS
from workbench.numerics.precision import Precision
from workbench.tensors.layout import Layout


@dataclass(frozen=True)
class Placement:
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    weights: str  # the format of float weights
    precision: Precision  # as it really is for this case

    @property
    def arithmetic(self) -> str:
        return self.precision.arithmetic.name

    @property
    def rounding(self) -> str:
        return self.precision.rounding or "nearest"

    @property
    def pack(self) -> int:
        return max(layout.pack for layout in (*self.inputs, *self.outputs))

    @cached_property
    def formats(self) -> tuple[str, ...]:
        """All that decides the stored values, and nothing that only decides their places."""
        tensors = (layout.dtype for layout in (*self.inputs, *self.outputs))
        return (
            *tensors,
            self.weights,
            self.rounding,
            self.precision.storage * bool(self.precision.narrow),
        )

    @property
    def name(self) -> str:
        """The preset that says what is stored and computed in; for integers and bools, their type."""
        tensors = (*self.inputs, *self.outputs)
        if not any(layout.dtype in FORMATS for layout in tensors):
            return tensors[0].dtype
        return _name(self.precision)


@cache
def _name(precision: Precision) -> str:
    return str(replace(precision, rounding=None))
