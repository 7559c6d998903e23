"""The usual large depthwise convolution: three taps wide, undilated, with a stride_w of 1 or 2.

Seven neighbours in a row share their loads. The border is at most one column wide, so only the first
and last of those loads can fall on it. The arguments, and the order of each sum, are depthwise.py's.
"""

from typing import Any

from .simd import Tensor, Vec, fma, load, maximum, minimum, splat, where
from .simd.neighbours import POSITIONS, Vecs, finish, repeated
from .simd.vector import traced

TAPS = 3


@traced
def taps_of(weight_data: Any, first: Vec, kh: Vec) -> Vecs:
    return tuple(load(weight_data, first + kh * TAPS + tap) for tap in range(TAPS))


def slide(totals: Vecs, values: list[Vec], weights: Vecs, stride: int) -> Vecs:
    for tap, weight in enumerate(weights):
        totals = tuple(fma(values[i * stride + tap], weight, t) for i, t in enumerate(totals))
    return totals


def row_adder(stride: int) -> Any:
    span = (POSITIONS - 1) * stride + TAPS

    def add_row(totals: Vecs, weights: Vecs, border: Vec, x: Any, row: Vec, w: Vec) -> Vecs:
        left = where(w < 0, border, load(x, row + maximum(w, 0)))
        right = where(w + span > x.w, border, load(x, row + minimum(w + span, x.w) - 1))
        inner = (load(x, row + w + i) for i in range(1, span - 1))
        return slide(totals, [left, *inner, right], weights, stride)

    return traced(add_row)


add_row_by_1, add_row_by_2 = row_adder(1), row_adder(2)


@traced
def add_border(totals: Vecs, weights: Vecs, border: Vec) -> Vecs:
    return slide(totals, [border] * TAPS, weights, 0)


def sliding_depthwise(
    x: Tensor, weight_data: Tensor, bias_data: Tensor, y: Tensor, p: Any, first: int, last: int
) -> None:
    border, activation, alpha, beta = splat(y, p.pad_value), p.activation, p.alpha, p.beta
    stride, pad, rows = p.stride_w, p.pad_w, p.kernel_h
    for block in range(first, last):
        bias, taps = load(bias_data, block), block * weight_data.cstep
        for oh in range(y.h):
            top = oh * p.stride_h - p.pad_h
            begin, end = min(max(-top, 0), rows), min(max(x.h - top, 0), rows)  # the rows inside x
            row = block * x.cstep + top * x.w
            for start in range(0, y.w, POSITIONS):
                ow = min(start, y.w - POSITIONS)  # the last tile overlaps the one before
                totals, w = repeated(bias), ow * stride - pad
                # As branches of one loop, LLVM would merge these and run out of registers.
                for kh in range(begin):
                    totals = add_border(totals, taps_of(weight_data, taps, kh), border)
                if stride == 1:
                    for kh in range(begin, end):
                        weights = taps_of(weight_data, taps, kh)
                        totals = add_row_by_1(totals, weights, border, x, row + kh * x.w, w)
                else:
                    for kh in range(begin, end):
                        weights = taps_of(weight_data, taps, kh)
                        totals = add_row_by_2(totals, weights, border, x, row + kh * x.w, w)
                for kh in range(end, rows):
                    totals = add_border(totals, taps_of(weight_data, taps, kh), border)
                finish(totals, y, block, oh * y.w + ow, activation, alpha, beta)
