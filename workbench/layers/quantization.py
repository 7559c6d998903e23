"""ncnn's int8 arithmetic, for every layer that has a quantised form."""

from dataclasses import replace

import numpy as np

from workbench.layers.domain import Domain, Stretched
from workbench.layers.functions import clip
from workbench.layers.record import Params, Weight
from workbench.numerics.arrays import Array, Shape
from workbench.numerics.formats import FLOAT16
from workbench.programs.graph import (
    Node,
    apply,
)
from workbench.tensors.placement import Placement

LARGEST = 127  # ncnn never makes -128
USUAL_SCALES = (90.0, 110.0)  # between int8 and the values that the generators draw


def scale_weight(length: int, low: float, high: float) -> Weight:
    """Scales stay in float32 at every precision. Generated ones are from `low` to `high`."""
    return Weight((length,), narrowed=False, domain=Stretched(low, high))


def int8_weight(shape: Shape) -> Weight:
    return Weight(shape, tagged=True, dtype="int8", domain=Domain(-LARGEST, LARGEST))


def summing_integers(p: Params, placement: Placement) -> Placement:
    """A `place` hook. An int32 sum does not fit float16, so only the storage can be narrow."""
    if placement.precision.arithmetic != FLOAT16:
        return placement
    return replace(placement, precision=replace(placement.precision, accumulator="float32"))


def _nearest(values: Array) -> Array:
    """Ties go away from zero, and NaN to zero."""
    values = np.nan_to_num(values).astype(np.float64)
    return np.copysign(np.floor(np.abs(values) + 0.5), values) + 0.0


def nearest_int8(values: Array) -> Array:
    return _nearest(np.clip(values, -LARGEST, LARGEST))


def row_scales(rows: Array) -> Array:
    """127 / the largest finite magnitude of each index of the first axis; 1 for a row of zeros."""
    sizes = np.abs(np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0))
    largest = sizes.reshape(len(rows), -1).max(1)
    usable = largest > LARGEST / np.finfo(np.float32).max
    return (LARGEST / np.where(usable, largest, LARGEST)).astype(np.float32)


def quantized_rows(rows: Array) -> tuple[Array, Array]:
    """Float weights as int8, and the scale of each row."""
    scales = row_scales(rows)
    return scaled_rows(rows, scales), scales


def scaled_rows(weights: Array, scales: Array) -> Array:
    """Float weights as int8, with one scale for each of as many equal parts."""
    with np.errstate(all="ignore"):
        scaled = weights.reshape(scales.size, -1) * scales.reshape(-1, 1)
    return nearest_int8(scaled).astype(np.int8).reshape(weights.shape)


def to_int8(x: Node, scale: Node) -> Node:
    """x * scale, rounded and saturated. Within an ulp of a tie, the limit admits either side."""
    return apply("rounding to int8", _nearest, clip(x * scale, -LARGEST, LARGEST))


def inverse(x: Array) -> Array:
    return np.where(x == 0, 0, 1 / x)


def descale(input_scale: Node, weight_scales: Node) -> Node:
    """What undoes both scales. As in ncnn, it is zero where a weight's scale is."""
    return apply("division", inverse, input_scale * weight_scales, ulps=2.5)


def dequantized(sums: Node, scale: Node, bias: Node | None = None) -> Node:
    """sums * scale + bias. The last two must already broadcast against the sums."""
    y = sums * scale
    return (y if bias is None else y + bias).wide()
