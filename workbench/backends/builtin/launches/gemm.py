"""InnerProduct, Gemm and MatMul, and the int8 forms of the first two."""

import math
from dataclasses import replace

import numpy as np

from workbench.backends.builtin.launches.product import constant, multiply
from workbench.backends.builtin.launches.quantization import quantize
from workbench.backends.builtin.launches.view import View
from workbench.backends.builtin.run import Run
from workbench.layers.families import gemm
from workbench.numerics.arrays import Array


def _weight(run: Run, name: str, axes: str, y: View) -> View:
    is_wide = not run.case.record.weights(run.p)[name].narrowed
    return constant(run, name, run.case.weights[name], axes, y, "float32" if is_wide else None)


def _scratch_like(run: Run, like: View, dtype: str = "float32") -> View:
    layout = like.buffer.layout
    return replace(like, buffer=run.scratch(layout.shape, dtype, layout.pack))


def _integer_sums(run: Run, a: View, b: View, y: View) -> View:
    sums = _scratch_like(run, y, "int32")
    multiply(run, a, b, None, sums, integer=True)
    return sums


def _inverse(run: Run, scales: Array, axis: str, y: View) -> View:
    with np.errstate(all="ignore"):
        values = np.where(scales == 0, 0, 1 / scales).astype(np.float32)
    return constant(run, "the inverse scales", values, axis, y, "float32")


def _inner_product(run: Run) -> None:
    is_batch, weights = len(run.y.layout.shape) == 2, run.case.weights
    x = View(run.x, "mk") if is_batch else View(run.x, "k", (math.prod(run.x.layout.shape),))
    y = View(run.y, "mn" if is_batch else "n")
    weight = _weight(run, "weight_data", "nk", y)
    if run.p.int8_scale_term:
        scale = weights["bottom_blob_int8_scales"]
        x = _integer_sums(run, replace(x, buffer=quantize(run, run.x, scale)), weight, y)
        weight = _inverse(run, np.float64(scale) * weights["weight_data_int8_scales"], "n", y)
    bias = _weight(run, "bias_data", "n", y) if run.p.bias_term else None
    multiply(run, x, weight, bias, y, activation=run.p)


def _in_int8(run: Run, name: str, x: View, y: View) -> tuple[View, View]:
    """Gemm's A or B, and its inverse scales: one for each row of A, and one for all of B."""
    if run.p[f"constant{name}"]:
        return x, _inverse(run, run.case.weights[f"{name}_data_int8_scales"], "m", y)
    rows = x.lengths.get("m", 1)
    scales, inverse = (View(run.scratch((rows,), pack=y.buffer.layout.pack), "m") for _ in range(2))
    run.launch(
        "row_scales",
        {"x": x.buffer, "inverse": inverse.buffer, "y": scales.buffer},
        terms=math.prod(x.buffer.layout.shape) // rows,
        row_stride=x.stride("m"),
        term_stride=x.stride("k") if name == "A" else 1,
    )
    # k is called j here, so that it is not summed over.
    unsummed = replace(x, axes=x.axes.replace("k", "j"))
    scaled = run.scratch(x.buffer.layout.shape, pack=y.buffer.layout.pack)
    multiply(run, unsummed, scales, None, replace(unsummed, buffer=scaled))
    return replace(x, buffer=quantize(run, scaled, 1.0)), inverse


def _gemm(run: Run) -> None:
    p, y = run.p, View(run.y, gemm.output_axes(run.p))
    views = {
        name: View(run.inputs[each.source], each.axes)
        if isinstance(each.source, int)
        else _weight(run, each.source, each.axes, y)
        for name, each in gemm.operands(p, run.case.input_shapes).items()
    }
    a, b = views["A"], views["B"]
    if p.quantize_term:
        (a, a_inverse), (b, b_inverse) = _in_int8(run, "A", a, y), _in_int8(run, "B", b, y)
        descale = View(run.scratch(a_inverse.buffer.layout.shape, pack=run.y.layout.pack), "m")
        multiply(run, a_inverse, b_inverse, None, descale)
        a, b = _integer_sums(run, a, b, y), descale
    multiply(run, a, b, views.get("C"), y, scale=p.alpha, c_scale=p.alpha * p.beta)


def _matmul(run: Run) -> None:
    a, b, y = gemm.matmul_axes(run.p, run.case.input_shapes)
    multiply(run, View(run.x, a), View(run.inputs[1], b), None, View(run.y, y))


LAUNCHES = {"InnerProduct": _inner_product, "Gemm": _gemm, "MatMul": _matmul}
