"""The fully connected layer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.layers.functions import activated, activation_params, check_activation, fused
from workbench.layers.quantization import (
    USUAL_SCALES,
    dequantized,
    descale,
    int8_weight,
    quantized_rows,
    row_scales,
    scale_weight,
    summing_integers,
    to_int8,
)
from workbench.layers.record import Layer, Param, Params, Shapes, Weight, check_rank, flag, sample
from workbench.numerics.arrays import Array, Shape
from workbench.programs.graph import (
    Node,
    matmul,
)


def _is_batch(p: Params, shape: Shape) -> bool:
    """A matrix is a batch of rows, unless there are weights for all of it, flattened."""
    return len(shape) == 2 and (
        shape[0] == 1 or p.weight_data_size != p.num_output * math.prod(shape)
    )


def _derive(p: Params, shapes: Shapes) -> dict[str, Any]:
    shape = shapes[0]
    check_rank(shape, 1, 2, 3, 4)
    terms = shape[1] if _is_batch(p, shape) else math.prod(shape)
    return {"weight_data_size": p.num_output * terms}


def _shapes(p: Params, shapes: Shapes) -> Shapes:
    check_activation(p)
    return [(shapes[0][0], p.num_output) if _is_batch(p, shapes[0]) else (p.num_output,)]


def _weights(p: Params) -> dict[str, Weight]:
    shape = (p.num_output, p.weight_data_size // p.num_output)
    weights = {
        "weight_data": int8_weight(shape) if p.int8_scale_term else Weight(shape, tagged=True)
    }
    if p.bias_term:
        weights["bias_data"] = Weight((p.num_output,), narrowed=not p.int8_scale_term)
    if p.int8_scale_term:
        weights["weight_data_int8_scales"] = scale_weight(p.num_output, *USUAL_SCALES)
        weights["bottom_blob_int8_scales"] = scale_weight(1, *USUAL_SCALES)
    return weights


def _reference(p: Params, x: Node, dtype: str, **weights: Node) -> Node:
    matrix, bias = weights["weight_data"].transpose(1, 0), weights.get("bias_data")
    rows = x.reshape(-1, matrix.shape[0])
    if p.int8_scale_term:
        scale = weights["bottom_blob_int8_scales"]
        sums = matmul(
            rows if dtype == "int8" else to_int8(rows, scale), matrix, None, "input", integer=True
        )
        y = dequantized(sums, descale(scale, weights["weight_data_int8_scales"]), bias)
    else:
        y = matmul(rows, matrix, bias, "input")
    return activated(y if _is_batch(p, x.shape) else y[0], p)


def _quantize(p: Params, inputs: Sequence[Array], weights: Mapping[str, Array]) -> dict[str, Any]:
    if p.int8_scale_term:
        return {}
    matrix, scales = quantized_rows(weights["weight_data"])
    quantized = {
        "weight_data": matrix,
        "weight_data_int8_scales": scales,
        "bottom_blob_int8_scales": row_scales(inputs[0].reshape(1, -1)),
    }
    return {"int8_scale_term": 1, "weights": {**weights, **quantized}}


LAYERS = (
    Layer(
        name="InnerProduct",
        params=(
            Param("num_output", 0, least=1),
            flag("bias_term", 1),
            Param("weight_data_size", 2),
            Param("int8_scale_term", 8, choices=(0, 1, 2)),
            *activation_params(),
        ),
        derive=_derive,
        shapes=_shapes,
        weights=_weights,
        reference=_reference,
        typed=True,
        dtypes=lambda p: ("float32", "int8") if p.int8_scale_term else ("float32",),
        output_dtype=lambda p, dtype: "float32",
        place=lambda p, placement: (
            summing_integers(p, placement) if p.int8_scale_term else placement
        ),
        quantize=_quantize,
        samples=(
            sample((16, 3, 5), num_output=32, bias_term=1),
            sample((1,), num_output=1),
            sample((48,), num_output=24, **fused(1)),
            sample((12, 17), num_output=9, **fused(2, 0.1)),
            sample((8, 2, 3, 3), num_output=16, **fused(3, 0, 6)),
            sample((13, 3, 3), num_output=32, **fused(4)),
            sample((8, 5), num_output=15, weight_data_size=600, **fused(5)),
            sample((16, 24), num_output=8, **fused(6, 0.2, 0.5)),
            sample((1, 7), num_output=12),
            sample((8, 3, 3), num_output=16, int8_scale_term=2, **fused(1)),
            sample((16, 13), num_output=7, int8_scale_term=1, dtype="int8"),
        ),
    ),
)
