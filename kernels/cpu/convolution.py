"""Grouped convolution in up to three dimensions. The lanes are output channels.

weight_data is (out, taps * inputs), packed along out. x may have any pack.
"""

from typing import Any

from .simd import Tensor, activate, fma, gather, get, lane_ids, load, offset, splat, store, where


def convolution(
    x: Tensor, weight_data: Tensor, bias_data: Tensor, y: Tensor, p: Any, first: int, last: int
) -> None:
    inputs, outputs = x.c // p.group, y.c // p.group  # in each group
    one_group = p.group == 1 or outputs % y.pack == 0  # all lanes read the same input channels
    for block in range(first, last):
        channels = lane_ids(y) + block * y.pack
        first_inputs = where(channels < y.c, channels // outputs * inputs, 0)
        first_input = block * y.pack // outputs * inputs
        for position in range(y.size):
            od, oh, ow = position // (y.h * y.w), position // y.w % y.h, position % y.w
            total = load(bias_data, block)
            term = block * weight_data.cstep
            for tap in range(p.kernel_d * p.kernel_h * p.kernel_w):
                kd, kh, kw = (
                    tap // (p.kernel_h * p.kernel_w),
                    tap // p.kernel_w % p.kernel_h,
                    tap % p.kernel_w,
                )
                d = od * p.stride_d + kd * p.dilation_d - p.pad_d
                h = oh * p.stride_h + kh * p.dilation_h - p.pad_h
                w = ow * p.stride_w + kw * p.dilation_w - p.pad_w
                inside = 0 <= d < x.d and 0 <= h < x.h and 0 <= w < x.w
                source = (d * x.h + h) * x.w + w
                for i in range(inputs):
                    if not inside:
                        value = splat(y, p.pad_value)
                    elif one_group:
                        value = splat(y, get(x, offset(x, first_input + i, source)))
                    else:
                        value = gather(x, (first_inputs + i) * x.size + source)
                    total = fma(value, load(weight_data, term + i), total)
                term += inputs
            store(y, block * y.cstep + position, activate(total, p.activation, p.alpha, p.beta))
