"""Grouped transposed convolution: each output collects the inputs that reach it.

The lanes are output channels. weight_data is (out, taps * inputs), packed along out. x may have
any pack, but has y's if p.depthwise.
"""

from typing import Any

from .simd import Tensor, activate, fma, gather, get, lane_ids, load, minimum, offset, splat, store


def deconvolution(
    x: Tensor, weight_data: Tensor, bias_data: Tensor, y: Tensor, p: Any, first: int, last: int
) -> None:
    inputs, outputs = x.c // p.group, y.c // p.group  # in each group
    one_group = p.group == 1 or outputs % y.pack == 0  # all lanes read the same input channels
    for block in range(first, last):
        first_inputs = minimum(lane_ids(y) + block * y.pack, y.c - 1) // outputs * inputs
        first_input = block * y.pack // outputs * inputs
        for position in range(y.size):
            total = load(bias_data, block)
            for tap in range(p.kernel_h * p.kernel_w):
                h = position // y.w + p.pad_h - tap // p.kernel_w * p.dilation_h
                w = position % y.w + p.pad_w - tap % p.kernel_w * p.dilation_w
                inside = 0 <= h < x.h * p.stride_h and 0 <= w < x.w * p.stride_w
                if not inside or h % p.stride_h or w % p.stride_w:
                    continue
                source = h // p.stride_h * x.w + w // p.stride_w
                term = block * weight_data.cstep + tap * inputs
                for i in range(inputs):
                    if p.depthwise:
                        value = load(x, block * x.cstep + source)
                    elif one_group:
                        value = splat(y, get(x, offset(x, first_input + i, source)))
                    else:
                        value = gather(x, (first_inputs + i) * x.size + source)
                    total = fma(value, load(weight_data, term + i), total)
            store(y, block * y.cstep + position, activate(total, p.activation, p.alpha, p.beta))
