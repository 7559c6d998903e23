"""One matrix product with strided operands, for the layers that are built on it."""

import math
from dataclasses import dataclass

import numpy as np

from workbench.backends.builtin.launches import gpu
from workbench.backends.builtin.launches.scalars import NO_ACTIVATION, activation_scalars
from workbench.backends.builtin.run import Run
from workbench.layers.record import Params
from workbench.numerics.arrays import Array, Shape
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


def multiply(
    run: Run,
    a: View,
    b: View,
    c: View | None,
    y: View,
    *,
    scale: float = 1.0,
    c_scale: float = 1.0,
    share: int = 1,
    activation: Params = NO_ACTIVATION,
    integer: bool = False,
) -> None:
    """y = scale * a * b + c_scale * c, with a * b summed over the axis k if they have one."""
    if c is None:
        c, c_scale = constant(run, "zero", np.zeros(1), "_", y, "int32" if integer else None), 1
    finish = {"scale": float(scale), "c_scale": float(c_scale), **activation_scalars(activation)}
    if share == 1 and gpu.multiplied(run, a, b, c, y, finish):
        return
    (a_run, a_step), (b_run, b_step) = a.walk(), b.walk()
    run.launch(
        "product",
        {"a": a.buffer, "b": b.buffer, "c": c.buffer, "y": y.buffer},
        integer=integer,
        terms=a.lengths.get("k", 1),
        run=math.gcd(a_run, b_run),
        share=share,
        a_strides=a.strides(y),
        b_strides=b.strides(y),
        c_strides=c.strides(y),
        a_step=a_step,
        b_step=b_step,
        a_lanes=a.lanes(y),
        b_lanes=b.lanes(y, share),
        **finish,
    )


def constant(
    run: Run, name: str, values: Array, axes: str, y: View, dtype: str | None = None
) -> View:
    """Weights laid out for the kernel: packed along the output's outermost axis, if they have it."""
    order = sorted(range(len(axes)), key=lambda i: (y.axes + "k").find(axes[i]))
    pack = y.buffer.layout.pack if axes[order[0]] == y.axes[0] else 1
    buffer = run.constant(name, values.transpose(order), pack, dtype)
    return View(buffer, "".join(axes[i] for i in order))
