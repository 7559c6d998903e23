"""What the int8 form adds to a convolution: its scales, its types, and the way in from floats."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.errors import Unsupported, require
from workbench.layers.domain import Domain
from workbench.layers.quantization import (
    LARGEST,
    nearest_int8,
    row_scales,
    scale_weight,
    scaled_rows,
    summing_integers,
)
from workbench.layers.record import Param, Params, Weight
from workbench.numerics.arrays import Array

WEIGHT_SCALES = "weight_data_int8_scales"
INPUT_SCALE = "bottom_blob_int8_scales"
OUTPUT_SCALE = "top_blob_int8_scales"
# Above 100, the output is int8 too. 2 and 102 give ConvolutionDepthWise one scale for all groups.
TERM = Param("int8_scale_term", 8, choices=(0, 1, 2, 101, 102))


def is_int8(p: Params) -> bool:
    return bool(p.get("int8_scale_term"))


def check(p: Params) -> None:
    require(not p.dynamic_weight, "int8_scale_term needs stored weights, not dynamic_weight=1.")
    require(
        abs(p.pad_value) <= LARGEST,
        f"pad_value={p.pad_value} pads the quantised input, so it must be from -127 to 127.",
    )


def _scale_count(p: Params, term: int) -> int:
    if "group" not in p:
        return p.num_output
    return p.group if term % 100 == 1 else 1


def _quantized(weights: Array, others: Mapping[str, Array]) -> Array:
    return scaled_rows(weights, others[WEIGHT_SCALES])


def weight_specs(p: Params, floats: Mapping[str, Weight]) -> dict[str, Weight]:
    specs = {name: replace(spec, narrowed=False) for name, spec in floats.items()}
    specs["weight_data"] = replace(
        specs["weight_data"], dtype="int8", domain=Domain(-LARGEST, LARGEST), from_floats=_quantized
    )
    count = _scale_count(p, p.int8_scale_term)
    specs[WEIGHT_SCALES] = scale_weight(count, 60, 160)  # a neighbour's shows in 16 bits
    specs[INPUT_SCALE] = scale_weight(1, 90, 110)
    if p.int8_scale_term > 100:
        # Generated sums grow with the root of their length, and should seldom saturate.
        usual = 80 / math.sqrt(p.weight_data_size // p.num_output + 1)
        specs[OUTPUT_SCALE] = scale_weight(1, usual, usual * 1.5)
    return specs


def per_output(p: Params, scales: Array) -> Array:
    return np.repeat(scales, p.num_output // scales.size)


def quantize(p: Params, inputs: Sequence[Array], weights: Mapping[str, Array]) -> dict[str, Any]:
    """A row of weights is an output channel's, or a group's in ConvolutionDepthWise."""
    if is_int8(p):
        return {}
    if p.dynamic_weight:
        raise Unsupported("a convolution has no int8 form with dynamic_weight=1")
    rows = weights["weight_data"].reshape(_scale_count(p, 1), -1)
    scale = row_scales(inputs[0].reshape(1, -1))
    weights = {**weights, WEIGHT_SCALES: row_scales(rows), INPUT_SCALE: scale}
    pad_value = float(nearest_int8(p.pad_value * scale.astype(np.float64))[0])
    return {"int8_scale_term": 1, "weights": weights, "pad_value": pad_value}


# The fields of a Layer that has an int8 form.
HOOKS: dict[str, Any] = {
    "dtypes": lambda p: ("float32", "int8") if is_int8(p) else ("float32",),
    "output_dtype": lambda p, dtype: "int8" if p.int8_scale_term > 100 else "float32",
    "place": lambda p, placement: summing_integers(p, placement) if is_int8(p) else placement,
    "quantize": quantize,
    "typed": True,
}
