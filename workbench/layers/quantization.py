"""ncnn's int8 arithmetic, for every layer that has a quantised form."""

from dataclasses import replace

import numpy as np

from workbench.layers.bounded import Bounded, computed, step
from workbench.layers.record import Params, Weight
from workbench.numerics.arrays import Array, Shape
from workbench.testcases.data import Domain, Stretched
from workbench.testcases.placement import Placement

LARGEST = 127  # ncnn never makes -128
USUAL_SCALES = (90.0, 110.0)  # between int8 and the values that the generators draw


def scale_weight(length: int, low: float, high: float) -> Weight:
    """Scales stay in float32 at every precision. Generated ones are from `low` to `high`."""
    return Weight((length,), narrowed=False, domain=Stretched(low, high))


def int8_weight(shape: Shape) -> Weight:
    return Weight(shape, tagged=True, dtype="int8", domain=Domain(-LARGEST, LARGEST))


def in_float32(p: Params, placement: Placement) -> Placement:
    """A `place` hook. An int32 sum does not fit float16, so only the storage can be narrow."""
    return replace(placement, precision="fp16s") if placement.precision == "fp16a" else placement


def nearest_int8(values: Array) -> Array:
    """Ties go away from zero, and NaN to zero."""
    size = np.minimum(np.abs(np.nan_to_num(values), dtype=np.float64), LARGEST)
    return np.copysign(np.floor(size + 0.5), values) + 0.0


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


def to_int8(x: Bounded, scale: Bounded) -> Bounded:
    """x * scale, rounded and saturated. Within an ulp of a tie, the limit admits either side."""
    return step(nearest_int8, x * _converted(scale))


def integer_matmul(a: Bounded, b: Bounded) -> Bounded:
    """a @ b in int32, which is exact. Only the doubt about quantised operands carries over."""
    value = a.value @ b.value
    if a.is_exact and b.is_exact:
        return Bounded(value, a.arithmetic)

    def carried(error_a: Array, error_b: Array) -> Array:
        error_a, error_b = np.broadcast_to(error_a, a.shape), np.broadcast_to(error_b, b.shape)
        return error_a @ np.abs(b.value) + (np.abs(a.value) + error_a) @ error_b

    return Bounded(value, a.arithmetic, carried(a.budget, b.budget), carried(a.limit, b.limit))


def descale(input_scale: Bounded, weight_scales: Bounded) -> Bounded:
    """What undoes both scales. As in ncnn, it is zero where a weight's scale is."""
    product = input_scale * weight_scales
    is_zero = product.value == 0
    inverse = 1 / product.move(lambda array: np.where(is_zero, 1, array))
    return inverse.move(lambda array: np.where(is_zero, 0, array))


def dequantized(sums: Bounded, scale: Bounded, bias: Bounded | None = None) -> Bounded:
    """sums * scale + bias. The last two must already broadcast against the sums."""
    y = _converted(sums) * scale
    return y if bias is None else y + bias


def _converted(x: Bounded) -> Bounded:
    """Rounded to the format of the arithmetic."""
    return computed(x.value, x.arithmetic, x.budget, x.limit)
