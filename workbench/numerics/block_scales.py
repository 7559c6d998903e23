"""How each block format chooses its scales and codes. Each takes blocks, one to a row.

GGUF's are worked out in float32, in ggml's order of operations: another order gives other bytes.
"""

import numpy as np

from workbench.numerics.arrays import Array
from workbench.numerics.formats import Format, whole
from workbench.numerics.scaled import Fields, divided

_SINGLE = np.float32
_NEGLIGIBLE = _SINGLE(1e-15)


def _peak(x: Array) -> Array:
    """The first value of the largest size, with its sign."""
    return np.take_along_axis(x, np.abs(x).argmax(-1, keepdims=True), -1)


def _total(terms: Array) -> Array:
    """In order, where numpy's sum would pair them."""
    return terms.cumsum(-1)[..., -1:]


def _inverse(d: Array) -> Array:
    return np.nan_to_num(divided(1, d), posinf=0, neginf=0)


def _as_half(x: Array) -> Array:
    return x.astype(np.float16).astype(_SINGLE)


def power_of_two(element: Format, x: Array) -> Fields:
    """The OCP's rule: the largest value lands in the element's top binade, and may saturate."""
    x = x.astype(np.float64)
    exponents = np.frexp(_peak(x))[1] - np.frexp(element.largest)[1]
    exponents = np.where(_peak(x) == 0, -127, exponents.clip(-127, 127))
    return {"e": exponents + 127, "codes": element.codes(x / 2.0**exponents)}


def centred(zero: int, x: Array) -> Fields:
    """The peak gets code 0, so the scale has the opposite sign."""
    d = (_peak(x) + 0) / -zero
    return {"d": d, "codes": np.trunc(x * _inverse(d) + (zero + 0.5)).clip(0, 2 * zero - 1)}


def spanning(top: int, x: Array) -> Fields:
    low = np.take_along_axis(x, x.argmin(-1, keepdims=True), -1)  # the first of 0 and -0
    d = (x.max(-1, keepdims=True) - low) / top
    return {"d": d, "m": low, "codes": np.trunc((x - low) * _inverse(d) + 0.5).clip(0, top)}


def q8_0(x: Array) -> Fields:
    d = np.abs(_peak(x)) / 127
    return {"d": d, "codes": whole(x * _inverse(d), "away")}


def q8_k(x: Array) -> Fields:
    gain = divided(-127, _peak(x))
    return {"d": divided(1, gain), "codes": np.rint(gain * x).clip(-127, 127)}


def q4_k(blocks: Array) -> Fields:
    x = blocks.reshape(-1, 8, 32)
    scales, lows, first = _best_line(x, np.sqrt(_total(x * x) / 32) + np.abs(x))

    def in_six_bits(values: Array) -> tuple[Array, Array]:
        top = np.maximum(values.max(1, keepdims=True), 0) + 0
        steps = np.rint(divided(63, top) * values).astype(np.int64).astype(np.uint8)
        return _as_half(top / 63), np.minimum(steps, 63)

    (d, scales), (dmin, mins) = in_six_bits(scales), in_six_bits(-lows)
    codes = np.where(d * scales == 0, first, np.rint((x + dmin * mins) / (d * scales)).clip(0, 15))
    return {"d": d, "dmin": dmin, "scales": scales, "mins": mins, "codes": codes}


def _best_line(x: Array, weights: Array) -> tuple[Array, Array, Array]:
    """The scale, minimum and codes with the least weighted error, among 22 trials."""
    low, high = np.minimum(x.min(-1, keepdims=True), 0), x.max(-1, keepdims=True)
    is_flat, mass, moment = high == low, _total(weights), _total(weights * x)

    def loss(scale: Array, low: Array, codes: Array) -> Array:
        return _total(weights * (scale * codes + low - x) ** 2)

    gain = divided(15, high - low)
    scale, codes = divided(1, gain), np.rint(gain * (x - low)).clip(0, 15)
    least = loss(scale, low, codes)
    for step in range(21):
        gain = (_SINGLE(0.1) * step - 1 + 15) / (high - low)
        tried = np.rint(gain * (x - low)).clip(0, 15)
        linear, square, cross = (_total(weights * tried * each) for each in (1, tried, x))
        determinant = mass * square - linear * linear
        start = (square * moment - linear * cross) / determinant
        slope = np.where(start > 0, cross / square, (mass * cross - moment * linear) / determinant)
        start = np.where(start > 0, 0, start)
        lost = loss(slope, start, tried)
        is_better = (determinant > 0) & (lost < least) & ~is_flat
        scale, low, codes, least = (
            np.where(is_better, new, old)
            for new, old in ((slope, scale), (start, low), (tried, codes), (lost, least))
        )
    return scale, low, codes


def q6_k(blocks: Array) -> Fields:
    x = blocks.reshape(-1, 16, 16)
    scales, first = _best_scale(x)
    peak = _peak(scales[..., 0])[..., None]
    is_empty = np.abs(peak) < _NEGLIGIBLE
    gain = np.where(is_empty, 0, -128 / peak)
    d, scales = _as_half(divided(1, gain)), np.minimum(np.rint(gain * scales), 127)
    codes = np.where(d * scales == 0, first, np.rint(x / (d * scales)).clip(-32, 31) + 32)
    return {"d": d, "scales": scales, "codes": np.where(is_empty, 0, codes)}


def _best_scale(x: Array) -> tuple[Array, Array]:
    """The scale and codes that fit best, weighted by x², among 19 trials."""
    peak = _peak(x)

    def trial(step: int) -> tuple[Array, Array, Array]:
        levels = np.rint(-(32 + _SINGLE(0.1) * step) / peak * x).clip(-32, 31)
        return levels, _total(x * x * x * levels), _total(x * x * levels * levels)

    levels, cross, square = trial(0)
    scale = divided(cross, square)
    best = scale * cross
    for tried, cross, square in map(trial, (*range(-9, 0), *range(1, 10))):
        is_better = (square > 0) & (cross * cross > best * square)
        levels, scale = (
            np.where(is_better, tried, levels),
            np.where(is_better, cross / square, scale),
        )
        best = np.where(is_better, scale * cross, best)
    is_empty = np.abs(peak) < _NEGLIGIBLE
    return np.where(is_empty, 0, scale), np.where(is_empty, 0, levels + 32)
