"""An operand of a matrix product, and how a kernel walks it."""

import math
from dataclasses import dataclass

from workbench.numerics.arrays import Shape
from workbench.tensors.buffer import Buffer

_ALIKE, _PACKED, _GATHERED = range(3)


@dataclass(frozen=True)
class View:
    """A buffer with a letter for each axis, as in einsum. An axis of length 1 broadcasts."""

    buffer: Buffer
    axes: str
    reshaped: Shape | None = None

    @property
    def lengths(self) -> dict[str, int]:
        return dict(zip(self.axes, self.reshaped or self.buffer.layout.shape, strict=True))

    def stride(self, axis: str) -> int:
        lengths = self.lengths
        if lengths.get(axis, 1) == 1:
            return 0
        return math.prod(lengths[inner] for inner in self.axes.partition(axis)[2])

    def strides(self, y: "View") -> tuple[int, ...]:
        """Along the output's c, d, h and w, and along the summed axis, k."""
        return tuple(map(self.stride, y.axes[0] + y.axes[1:].rjust(3) + "k"))

    def walk(self) -> tuple[int, int]:
        """How many terms in a row are evenly spaced in the buffer, and that spacing."""
        layout, stride, terms = self.buffer.layout, self.stride("k"), self.lengths.get("k", 1)
        if stride * terms <= layout.size:
            return terms, stride * layout.pack
        if stride < layout.size:  # the terms are the whole tensor, flattened
            return layout.size, layout.pack
        return (terms, layout.cstep) if layout.pack == 1 else (math.gcd(terms, layout.pack), 1)

    def lanes(self, y: "View", share: int = 1) -> int:
        layout, pack, stride = self.buffer.layout, y.buffer.layout.pack, self.stride(y.axes[0])
        if stride == 0 or pack == 1 or share % pack == 0:
            return _ALIKE
        return _PACKED if (stride, layout.pack, share) == (layout.size, pack, 1) else _GATHERED
