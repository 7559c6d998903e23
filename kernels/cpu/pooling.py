"""The maximum or the mean of a box, in up to three dimensions. x and y have the same pack.

A kernel size of 0 means adaptive boxes, which divide the input evenly among the outputs.
"""

import math
from typing import Any

from numba.extending import register_jitable

from .simd import Tensor, load, maximum, splat, store


@register_jitable
def box(i: int, length: int, outputs: int, kernel: int, stride: int, pad: int) -> tuple[int, int]:
    if kernel == 0:
        return length * i // outputs, (length * (i + 1) + outputs - 1) // outputs
    return max(i * stride - pad, 0), min(i * stride - pad + kernel, length)


def pooling(x: Tensor, y: Tensor, p: Any, first: int, last: int) -> None:
    for block in range(first, last):
        for position in range(y.size):
            od, oh, ow = position // (y.h * y.w), position // y.w % y.h, position % y.w
            d0, d1 = box(od, x.d, y.d, p.kernel_d, p.stride_d, p.pad_d)
            h0, h1 = box(oh, x.h, y.h, p.kernel_h, p.stride_h, p.pad_h)
            w0, w1 = box(ow, x.w, y.w, p.kernel_w, p.stride_w, p.pad_w)
            result = splat(y, 0.0 if p.average else -math.inf)
            for d in range(d0, d1):
                for h in range(h0, h1):
                    for w in range(w0, w1):
                        value = load(x, block * x.cstep + (d * x.h + h) * x.w + w)
                        result = result + value if p.average else maximum(result, value)
            if p.average:
                result /= p.count if p.count else (d1 - d0) * (h1 - h0) * (w1 - w0)
            store(y, block * y.cstep + position, result)
