"""InnerProduct, Gemm and MatMul, on one matrix product with strided operands."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.backends.launches.convolution import activation_scalars
from workbench.backends.run import Run
from workbench.layers.families import gemm
from workbench.tensors.arrays import Array, Shape
from workbench.tensors.buffer import Buffer

_ALIKE, _PACKED, _GATHERED = range(3)
_NO_ACTIVATION = {"activation": 0, "alpha": 0.0, "beta": 0.0}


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
        layout, stride, terms = self.buffer.layout, self.stride("k"), self.lengths["k"]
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
    activation: dict[str, Any] = _NO_ACTIVATION,
    integer: bool = False,
) -> None:
    """y = scale * (a * b summed over the axis k) + c_scale * c."""
    if c is None:
        c, c_scale = (
            constant(run, "zero", np.zeros(1, "int32" if integer else "float32"), "_", y),
            1,
        )
    (a_run, a_step), (b_run, b_step) = a.walk(), b.walk()
    run.launch(
        "product",
        {"a": a.buffer, "b": b.buffer, "c": c.buffer, "y": y.buffer},
        integer=integer,
        terms=a.lengths["k"],
        run=math.gcd(a_run, b_run),
        share=share,
        a_strides=a.strides(y),
        b_strides=b.strides(y),
        c_strides=c.strides(y),
        a_step=a_step,
        b_step=b_step,
        a_lanes=a.lanes(y),
        b_lanes=b.lanes(y, share),
        scale=float(scale),
        c_scale=float(c_scale),
        **activation,
    )


def constant(run: Run, name: str, values: Array, axes: str, y: View) -> View:
    """Weights laid out for the kernel: packed along the output's outermost axis, if they have it."""
    order = "".join(sorted(axes, key=(y.axes + "k").find))
    pack = y.buffer.layout.pack if order[0] == y.axes[0] else 1
    return View(run.constant(name, values.transpose([*map(axes.index, order)]), pack), order)


def _weight(run: Run, name: str, axes: str, y: View) -> View | None:
    weights = run.case.weights
    return constant(run, name, weights[name], axes, y) if name in weights else None


def _inner_product(run: Run) -> None:
    shape = run.x.layout.shape
    is_batch = len(run.y.layout.shape) == 2
    x = View(run.x, "mk") if is_batch else View(run.x, "k", (math.prod(shape),))
    y = View(run.y, "mn" if is_batch else "n")
    weight = constant(run, "weight_data", run.case.weights["weight_data"], "nk", y)
    bias = _weight(run, "bias_data", "n", y)
    multiply(run, x, weight, bias, y, activation=activation_scalars(run.p))


def _gemm(run: Run) -> None:
    p = run.p
    y = View(run.y, gemm.output_axes(p))
    views = {
        name: View(run.inputs[each.source], each.axes)
        if isinstance(each.source, int)
        else constant(run, each.source, run.case.weights[each.source], each.axes, y)
        for name, each in gemm.operands(p, run.case.input_shapes).items()
    }
    c_scale = float(np.float32(p.alpha) * np.float32(p.beta))
    multiply(run, views["A"], views["B"], views.get("C"), y, scale=p.alpha, c_scale=c_scale)


def _matmul(run: Run) -> None:
    a, b, y = gemm.matmul_axes(run.p, run.case.input_shapes)
    multiply(run, View(run.x, a), View(run.inputs[1], b), None, View(run.y, y))


LAUNCHES = {"InnerProduct": _inner_product, "Gemm": _gemm, "MatMul": _matmul}
