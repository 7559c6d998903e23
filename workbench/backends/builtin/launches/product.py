"""One matrix product with strided operands, for the layers that are built on it."""

import math

import numpy as np

from workbench.backends.builtin.launches import gpu
from workbench.backends.builtin.launches.scalars import NO_ACTIVATION, activation_scalars
from workbench.backends.builtin.launches.view import View
from workbench.backends.builtin.run import Run
from workbench.layers.record import Params
from workbench.numerics.arrays import Array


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
